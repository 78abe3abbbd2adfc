"""What each release does to produce its fixture. Together the scenarios make it write every key that it has."""

import json
import os
import random
import shutil
import time
import zipfile
from pathlib import Path

from checkpoint_fixtures import writers
from support import append_text, corrupt_file, make_run, make_torch_file, write_files

MIB = 2**20
WEIGHT_BYTES = 100
SCENARIOS = []


def scenario(since, stores=("folder", "drive", "s3")):
    """Register a scenario for the releases from `since` on, and for these `stores`."""

    def register(function):
        SCENARIOS.append((function, since, stores))
        return function

    return register


def make_compressible_bytes(size, seed):
    return (random.Random(seed).randbytes(61) * (size // 61 + 1))[:size]


def write_large_checkpoint(path, tensor_seeds):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), b"\x80\x02}q\x00.")
        for index, seed in enumerate(tensor_seeds):
            archive.writestr(zipfile.ZipInfo(f"archive/data/{index}"), make_compressible_bytes(2 * MIB, seed))


def create_run(name, **options):
    return make_run(f"runs/{name}", seed=sum(name.encode()), size=WEIGHT_BYTES, **options)


def push_in_parts(session, name):
    run = create_run(name)
    session.run("push", run, "--layout", "parts")
    return run


def save_checkpoint(run, step, seed=0):
    return write_files(run, {f"ckpt-{step}.pt": make_torch_file(seed + step, WEIGHT_BYTES)})


def train(session, run, step):
    """Under `artsync run`, save a checkpoint and replace the log."""
    staged = write_files(save_checkpoint(f"staged/{step}", step), {"train.log": f"step {step}\n"})
    session.run("run", run, "--", "cp", *sorted(staged.iterdir()), run)


def overwrite_only_copy(session, run, **options):
    """Offload ckpt-1.pt and push other bytes under its name, which makes a dated copy."""
    session.run("clean", run, "--keep-last", 2, "--yes")
    session.run("push", save_checkpoint(run, 1, seed=500), **options)


@scenario("0.1.0")
def write_whole_zip(session):
    run = create_run("whole")
    config = "lr: 0.1\npassword: not-a-real-one\n"
    write_files(run, {"config.yaml": config, "metrics.csv": "step,loss\n1,0.9\n2,0.5\n3,0.7\n"})
    write_files(run, {os.fsdecode(b"caf\xe9.txt"): "latin-1 name", "large.dat": make_compressible_bytes(MIB + 1, 1)})
    (run / "empty").mkdir()
    (run / "latest").symlink_to("ckpt-3.pt")
    with (run / "sparse.dat").open("wb") as file:
        file.write(b"data before a hole")
        file.truncate(2 * MIB)
    session.run("run", run, "--", "true")
    overwrite_only_copy(session, run)
    session.run("clean", run, "--keep-last", 1, "--yes")
    session.run("push", save_checkpoint(run, 4))
    session.run("clean", run, "--keep-last", 1, "--yes")
    session.run("pull", "whole", "partial-pull", "--checkpoint", 2)


@scenario("0.1.0")
def write_checkpoint_facts(session):
    run = write_files("runs/facts", {"metrics.csv": "step,loss\n1,0.5\n2,0.9\n"})
    write_files(run, {"config.py": "lr = 0.1\nfor step in steps():\n    lr = decay(lr)\n"})
    writers.write_tensorflow_state(run / "tensorflow", writers.write_tensorflow(run / "tensorflow/model.ckpt-3").name)
    writers.write_orbax(run / "orbax", 4, loss=0.5)
    writers.write_distributed(run / "distributed/step-5")
    writers.write_mxnet(run / "mxnet/model", 6)
    writers.write_lightning(run / "lightning/last.ckpt", 8)
    writers.write_torch(run / "last.pt", step=7)
    for step in (1, 2):
        writers.write_deepspeed(run / "deepspeed", step)
    session.run("push", run, best_metric="loss:min")
    session.run("pull", "facts", "pointer-pull", "--checkpoint", 1)


@scenario("0.1.0")
def write_crashed_run(session):
    run = create_run("crashed", steps=())
    state = {"global_step": 5, "max_steps": 9, "train_batch_size": 4, "log_history": [{"step": 5, "loss": 0.5}]}
    files = {
        "trainer_state.json": json.dumps(state),
        "pytorch_model.bin": make_torch_file(5),
        "training_args.bin": "damaged",
    }
    write_files(run / "checkpoint-5", files | {"config.json": '{"model_type": "bert"}'})
    (run / "outside").symlink_to(write_files("outside", {"model.pt": make_torch_file(1)}).absolute())
    session.run("run", run, "--", "false", status=1)


@scenario("0.1.0")
def write_snapshot(session):
    run = make_run("live/snapshot")
    (run / "DONE").unlink()
    for _ in range(2):
        session.run("sync", "live", "--snapshot-every", "1s")
        time.sleep(1.1)


@scenario("0.1.0")
def interrupt_push(session):
    session.run("push", run := create_run("attempt"))
    session.run("push", save_checkpoint(run, 4), kill_after=r'"attempts": \[\{"destination|"pending": \{')


@scenario("0.1.0")
def interrupt_clean(session):
    session.run("push", run := create_run("cleaning"))
    session.run("clean", run, "--keep-last", 1, "--yes", kill_after=r'"cleaning": true|"removing": \["')


@scenario("0.1.0")
def interrupt_trainer(session):
    session.run("push", run := create_run("held"))
    resume = ["--resume"] if session.release >= "0.2.0" else []
    session.run("run", run, *resume, "--", "true", kill_after=r'^\{"format": 1, "until"')


@scenario("0.2.0")
def write_parts(session):
    run = create_run("parts")
    write_files(run, {"train.log": b"step 1\n" * 300_000, "last.pt": (run / "ckpt-3.pt").read_bytes()})
    write_files(run, {f"samples/{index}.dat": make_compressible_bytes(100_000, index) for index in range(6)})
    session.run("push", run, "--layout", "parts")
    overwrite_only_copy(session, run)
    for step in (4, 5):
        append_text(run / "train.log", f"step {step}\n")
        write_large_checkpoint(run / f"ckpt-{step}.pt", (0, step))
        write_files(run, {"samples/0.dat": make_compressible_bytes(100_000, 10 + step)})
        session.run("push", run)
    (run / "samples/1.dat").unlink()
    session.run("push", run, "--prune")


@scenario("0.2.0")
def write_dated_copy_with_only_copy(session):
    """Afterwards, the first ckpt-1.pt lies in a part that only the dated copy needs."""
    overwrite_only_copy(session, push_in_parts(session, "pinned"))


@scenario("0.2.0")
def write_duplicate_file(session):
    run = push_in_parts(session, "duplicate")
    write_large_checkpoint(run / "ckpt-4.pt", [4])
    shutil.copy(run / "ckpt-4.pt", run / "last.pt")
    (run / "ckpt-1.pt").unlink()
    session.run("push", run)


@scenario("0.2.0")
def interrupt_first_push_in_parts(session):
    run = create_run("draft")
    session.run("push", run, "--layout", "parts", kill_after=r'"salt": "\w+", "parts": \{"')


@scenario("0.2.0")
def interrupt_dated_copy(session):
    label = "copy_id" if session.release >= "0.3.0" else "copied"
    overwrite_only_copy(session, push_in_parts(session, "copying"), kill_after=f'{label}": ?"')


@scenario("0.2.0")
def move_archives(session):
    push_in_parts(session, "before-move")
    session.run("mv", "before-move", "moved")
    if session.release >= "0.3.0":
        push_in_parts(session, "moving")
        session.run("mv", "moving", "half-moved", kill_after='moved_from": ?"[0-9a-f]')


@scenario("0.2.0")
def remove_archives(session):
    session.run("push", create_run("tombstone"))
    session.run("rm", "tombstone", "--permanent", "--yes")
    overwrite_only_copy(session, push_in_parts(session, "headless"))
    session.run("rm", "headless", "--yes", *([] if session.store == "drive" else ["--permanent"]))


@scenario("0.3.0")
def interrupt_removals(session):
    for label in ("removing", "doomed"):
        session.run("push", create_run(label))
        session.run("rm", label, "--permanent", "--yes", kill_after=f'{label}": ?"')
    overwrite_only_copy(session, push_in_parts(session, "repin"))
    (dated_copy,) = (name for name in session.list_archives() if name.startswith("repin.2"))
    session.run("rm", dated_copy, "--permanent", "--yes", kill_after='repin": ?"')


@scenario("0.2.0", stores=["folder"])
def copy_head_manually(session):
    push_in_parts(session, "original")
    shutil.copy(f"{session.destination}/original.zip", f"{session.destination}/manual-copy.zip")
    session.run("pull", "manual-copy", "runs/manual-copy")
    session.run("clean", "runs/manual-copy", "--keep-last", 1, "--yes")


@scenario("0.2.0", stores=["folder"])
def mark_damaged_file(session):
    """The damage is undone afterwards, so that the label stays on an archive that opens."""
    push_in_parts(session, "damaged")
    (part,) = Path(session.destination).glob("damaged.parts-*/*ckpt-2*")
    corrupt_file(part, 150)
    session.run("verify", "damaged", "--deep", status=1)
    corrupt_file(part, 150)


@scenario("0.3.0")
def expire_history(session):
    run = make_run("expiring/expired")
    session.run("push", run, "--layout", "parts")
    session.run("push", save_checkpoint(run, 4))
    time.sleep(2.1)
    session.run("sync", "expiring", history="1s")


@scenario("0.3.0")
def mirror_archive(session):
    source = Path("mirror-source").absolute()
    session.run("push", create_run("mirrored"), "--layout", "parts", to=source)
    session.run("copy", "--from", source)


@scenario("0.3.0")
def roll_back_and_resume(session):
    run = push_in_parts(session, "lineage")
    session.run("rollback", "lineage", "--checkpoint", 2, "--yes")
    staged = save_checkpoint("staged/resumed", 4)
    session.run("run", run, "--resume", "--", "cp", staged / "ckpt-4.pt", run)
    session.run("run", "resumed/lineage", "--resume", "--", "true", kill_after=r'"watch": \[')
    session.run("run", "runs/branch", "--resume", "--start-from", "lineage", "--", "cp", "-r", staged, "runs/branch")


@scenario("0.3.0")
def write_conflict_copies(session):
    for name in ("behind", "overtaken"):
        first_run = push_in_parts(session, name)
        second_run = Path("second-job", name)
        session.run("pull", name, second_run, "--resume")
        for run, step in ((first_run, 6), (second_run, 4)):
            train(session, run, step)
    train(session, second_run, 9)


@scenario("0.3.0")
def write_from_two_nodes(session):
    for step, node in ((1, 0), (1, 1), (2, 0)):
        files = {f"step_{step}/model_rank{node}.pt": make_torch_file(10 * step + node), "train.log": f"node {node}\n"}
        session.run("push", write_files(f"node{node}/nodes", files), "--node", f"{node}/2")


@scenario("0.3.0")
def follow_archive(session):
    session.run("follow", "crashed", "followed", "--", "true", kill_after=r'"waiting": \[\[')


@scenario("0.3.0")
def write_encrypted_archives(session):
    session.run("keygen", "key.txt")
    settings = {"to": session.encrypted_destination, "key_file": Path("key.txt").absolute()}
    session.run("push", create_run("encrypted-whole"), **settings)
    run = create_run("encrypted-parts")
    session.run("push", run, "--layout", "parts", **settings)
    session.run("clean", run, "--keep-last", 2, "--yes", **settings)
    session.run("push", save_checkpoint(run, 1, seed=500), **settings)


@scenario("0.3.0", stores=["s3"])
def interrupt_s3_intents(session):
    session.run("push", run := create_run("arriving"))
    session.run("push", save_checkpoint(run, 4), kill_after=r"^POST \S+/arriving.zip\?uploadId")
    session.run("push", create_run("departing"))
    session.run("mv", "departing", "departed", kill_after=r"^POST \S+/departed.zip\?uploadId")


@scenario("0.2.0", stores=["drive"])
def interrupt_drive_commit(session):
    run = push_in_parts(session, "leased")
    session.run("push", save_checkpoint(run, 4), kill_after=r'artsync_lease_\w+": ?"')
