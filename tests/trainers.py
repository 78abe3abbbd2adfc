"""Simulates how common trainers name and rotate checkpoints.

Each style takes the run's directory, the number of the save and its data, and returns the path to resume from.
"""

import itertools
import shutil
import time

from checkpoint_fixtures import writers
from support import append_text, make_random_bytes

TRAINERS = {}
_save_times = itertools.count(int(time.time()) - 10**6, 60)


def train_step(style, run, save_number, job=0):
    """Log and write save `save_number` in `style`, a minute after the last save. Return its path relative to `run`."""
    run.mkdir(parents=True, exist_ok=True)
    metrics_path = run / "metrics.csv"
    if not metrics_path.exists():
        append_text(metrics_path, "step,loss\n")
    append_text(metrics_path, f"{save_number * 100},{job + 1 / (save_number % 3 + 1)}\n")
    previous_mtimes = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    checkpoint_path = TRAINERS[style](run, save_number, make_random_bytes(100, 100 * job + save_number))
    save_time = next(_save_times)
    for path in run.rglob("*"):
        if path.is_file() and previous_mtimes.get(path) != path.stat().st_mtime_ns:
            writers.set_mtime(path, save_time)
    return checkpoint_path.absolute().relative_to(run.absolute())


def register_trainer(save):
    """Add the function `save` to TRAINERS. Its name is the style that tests select."""
    TRAINERS[save.__name__] = save
    return save


def remove_paths(*paths):
    """Delete each file or directory of `paths` that exists."""
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@register_trainer
def lightning_top_k(run, save_number, data):
    """Keep the second save as the best. Later saves with an odd number are not in the top k."""
    directory = run / "checkpoints"
    best = {
        "val_loss": (directory / f"epoch={min(save_number, 2) - 1}-step={min(save_number, 2) * 100}.ckpt").absolute()
    }
    if save_number < 3 or save_number % 2 == 0:
        writers.write_lightning(
            directory / f"epoch={save_number - 1}-step={save_number * 100}.ckpt", save_number * 100, best
        )
    if save_number == 4:
        remove_paths(*directory.glob("epoch=0-*"))
    elif save_number == 6:
        remove_paths(*directory.glob("epoch=3-*"))
    return writers.write_lightning(directory / "last.ckpt", save_number * 100, best)


@register_trainer
def renamed_best(run, save_number, data):
    if save_number % 2:
        remove_paths(*run.glob("best*"))
        writers.write_torch(run / f"best_acc_0.{save_number}1_epoch_{save_number}.pth", data, epoch=save_number)
    return writers.write_torch(run / "latest.pth", data, epoch=save_number)


@register_trainer
def ultralytics_stripped_final(run, save_number, data):
    last = writers.write_ultralytics(run, save_number, data, is_best=save_number < 4)
    if save_number == 6:
        for name in ("last.pt", "best.pt"):
            writers.write_torch(run / "weights" / name, data, epoch=-1)
    return last


@register_trainer
def steps_within_epochs(run, save_number, data):
    def get_path(save_number):
        return run / f"epoch_{save_number // 3}_step_{save_number % 3 * 100 + 100}.pt"

    checkpoint_path = writers.write_torch(
        get_path(save_number), data, epoch=save_number // 3, step=save_number % 3 * 100 + 100
    )
    remove_paths(get_path(save_number - 2))
    return checkpoint_path


@register_trainer
def one_file_with_steps_within_epochs(run, save_number, data):
    return writers.write_torch(run / "checkpoint.pt", data, epoch=save_number // 3, step=save_number % 3 * 100 + 100)


@register_trainer
def warm_restarts(run, save_number, data):
    scheduler = {
        "T_cur": save_number % 3,
        "last_epoch": save_number % 3,
        "_step_count": save_number % 3,
        "step": save_number % 3,
    }
    if save_number % 3 == 2:
        writers.write_torch(run / f"snapshot_{save_number // 3}.pt", data, epoch=save_number)
    return writers.write_torch(run / "last.pt", data, scheduler=scheduler, epoch=save_number)


@register_trainer
def cycles_in_the_name(run, save_number, data):
    checkpoint_path = writers.write_torch(
        run / f"cycle{save_number // 3}_epoch{save_number % 3}.pt", data, cycle=save_number // 3, epoch=save_number % 3
    )
    remove_paths(run / f"cycle{(save_number - 2) // 3}_epoch{(save_number - 2) % 3}.pt")
    return checkpoint_path


@register_trainer
def stages_in_folders(run, save_number, data):
    stage, step = ("pretrain", save_number * 1000) if save_number < 4 else ("finetune", (save_number - 3) * 10)
    checkpoint_path = writers.write_torch(run / stage / f"ckpt-{step}.pt", data, step=step)
    remove_paths(*sorted((run / stage).glob("ckpt-*"))[:-2])
    return checkpoint_path


@register_trainer
def stages_in_the_name(run, save_number, data):
    stage, epoch = (1, save_number * 10) if save_number < 4 else (2, save_number - 3)
    checkpoint_path = writers.write_torch(run / f"stage{stage}_epoch{epoch}.pt", data, epoch=epoch)
    remove_paths(*sorted(run.glob("stage*"))[:-2])
    return checkpoint_path


@register_trainer
def stages_with_last_file(run, save_number, data):
    stage, epoch = (1, save_number * 10) if save_number < 4 else (2, save_number - 3)
    return writers.write_torch(run / f"stage{stage}" / "last.pt", data, epoch=epoch)


@register_trainer
def previous_as_backup(run, save_number, data):
    if (run / "model.pt").exists():
        (run / "model.pt").rename(run / "model_prev.pt")
    return writers.write_torch(run / "model.pt", data, step=save_number * 100)


@register_trainer
def milestones_stay(run, save_number, data):
    checkpoint_path = writers.write_distributed(run / f"step-{save_number * 100}", data)
    if (save_number - 1) % 3 != 0:
        remove_paths(run / f"step-{(save_number - 1) * 100}")
    return checkpoint_path


@register_trainer
def hugging_face(run, save_number, data):
    checkpoint_path = writers.write_huggingface(
        run, save_number * 100, data, best=run / f"checkpoint-{min(save_number, 2) * 100}"
    )
    if save_number != 3:  # The second save is the best, and is kept.
        remove_paths(run / f"checkpoint-{(save_number - 1) * 100}")
    return checkpoint_path


@register_trainer
def orbax(run, save_number, data):
    checkpoint_path = writers.write_orbax(run, save_number * 100, data)
    remove_paths(run / str((save_number - 2) * 100))
    return checkpoint_path


@register_trainer
def tensorflow(run, save_number, data):
    checkpoint_path = writers.write_tensorflow(run / f"ckpt-{save_number}", data)
    remove_paths(*run.glob(f"ckpt-{save_number - 3}.*"))
    writers.write_tensorflow_state(run, *sorted(path.stem for path in run.glob("ckpt-*.index")))
    return checkpoint_path


@register_trainer
def megatron(run, save_number, data):
    return writers.write_megatron(run, save_number * 100, data)


@register_trainer
def mmengine(run, save_number, data):
    checkpoint_path = writers.write_mmengine(run.absolute(), save_number, data)
    remove_paths(run / f"epoch_{save_number - 3}.pth")
    return checkpoint_path


@register_trainer
def keras(run, save_number, data):
    return writers.write_keras(run / f"model.{save_number:02d}-{1 / save_number:.2f}.keras", data)
