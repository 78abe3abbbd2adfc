"""The public Python interface."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pytest
from support import hash_files, make_run, make_torch_file, run_cli_json, wait_until, write_files
from toy_trainer import save_checkpoint
from training import list_archived_steps, list_local_steps

import artsync
from artsync import compat


def test_push_clean_and_pull_round_trip(drive):
    run = make_run()
    result = artsync.push(run, name="named")
    assert result.action == "created"
    assert result.name == "named.zip"
    assert result.url.startswith("https://")

    expected_hashes = hash_files(run)
    write_files(".", {"c.ini": "[watch]\nsettle = 0"})
    assert artsync.clean(run, keep_last=1, config="c.ini").removed == []
    assert artsync.clean(run, all=True, dry_run=False, config="c.ini").bytes_freed > 0

    assert artsync.pull("named", "partial", only="*.yaml").files == 1
    assert hash_files(artsync.pull("named").dir) == expected_hashes


def test_failures_raise_artsync_error():
    for call in (
        lambda: artsync.push("absent", to="nas"),
        lambda: artsync.pull("a", to="s3:x"),
        lambda: artsync.clean("."),
        lambda: artsync.push(make_run()),
    ):
        with pytest.raises(artsync.ArtsyncError):
            call()


def test_archives_match_ls_and_only_missing_archive_raises_no_such_archive(drive):
    assert artsync.archives() == []
    with pytest.raises(artsync.NoSuchArchive):
        artsync.pull("run")
    artsync.push(make_run(), snapshot=True, layout="parts")
    assert [(archive.name, archive.snapshot, archive.layout) for archive in artsync.archives()] == [
        ("run.zip", True, "parts")
    ]
    assert list(map(asdict, artsync.archives())) == run_cli_json("ls")
    drive.api.revoked = True
    with pytest.raises(artsync.ArtsyncError) as raised:
        artsync.pull("absent")
    assert not isinstance(raised.value, artsync.NoSuchArchive)


def test_pull_selects_checkpoints_and_force_overrides_refusals(local_destination):
    os.unlink(make_run() / "DONE")
    artsync.push("runs/run")
    assert artsync.pull("run", resume=True).checkpoint == Path("run/ckpt-3.pt")
    assert list_local_steps("run") == [3]
    assert len(artsync.pull("run", "restored", checkpoint=[1, "latest"]).checkpoints) == 2

    unrelated_run = make_run("elsewhere/run", seed=1)
    live_run = save_checkpoint("runs/run", 4)
    artsync.push(live_run)
    for call in (
        lambda **options: artsync.clean(live_run, keep_last=1, dry_run=False, **options),
        lambda **options: artsync.push(unrelated_run, **options),
        lambda **options: artsync.pull("run", "restored", **options),
    ):
        with pytest.raises(artsync.ArtsyncError, match="force"):
            call()
        call(force=True)
    assert list_local_steps() == [4]
    assert hash_files("restored") == hash_files(unrelated_run)


@pytest.mark.parametrize("invalid_options", [{"layout": "zip"}, {"keep_last": 0}, {"snapshot_every": "often"}])
def test_invalid_option_is_named_in_error(local_destination, invalid_options):
    with pytest.raises(artsync.ArtsyncError, match=next(iter(invalid_options))):
        artsync.track("run", **invalid_options)


def test_track_snapshots_cleans_and_resumes_on_any_thread(local_client, switch_home):
    def train_step(directory, step):
        with artsync.track(directory, name="run", resume=True, keep_last=1) as run:
            save_checkpoint(directory, step)
            wait_until(lambda: step in list_archived_steps(local_client) and list_local_steps(directory) == [step])
        return run

    with ThreadPoolExecutor() as pool:
        assert pool.submit(train_step, "first/run", 1).result().checkpoint is None
    switch_home()
    run = train_step("second/run", 2)

    assert run.checkpoint == Path("second/run/ckpt-1.pt").absolute()
    assert run.result.snapshot is False
    assert local_client.list_archives() == ["run.zip"]
    assert list_archived_steps(local_client) == [1, 2]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert signal.set_wakeup_fd(-1) == -1


@pytest.mark.parametrize(("error", "ending"), [(ZeroDivisionError, "crashed"), (KeyboardInterrupt, "preempted")])
def test_track_pushes_on_an_exception(local_client, error, ending):
    def save_and_raise():
        save_checkpoint("run", 1)
        os.chdir("run")
        raise error

    with pytest.raises(error), artsync.track("run", snapshot_every="1h"):
        save_and_raise()
    assert [archive.ending for archive in artsync.archives()] == [ending]
    assert list_archived_steps(local_client) == [1]


def test_failed_snapshot_does_not_raise_in_training_loop(drive_client, drive, caplog):
    drive.set_faults(
        {"on": "start,write", "do": "error", "status": 403, "reason": "storageQuotaExceeded", "times": 999}
    )
    with artsync.track("run"):
        save_checkpoint("run", 1)
        wait_until(lambda: "The snapshot of run failed" in caplog.text)
        drive.set_faults()
    assert list_archived_steps(drive_client) == [1]


@pytest.mark.parametrize("variable", ["RANK", "LOCAL_RANK", "SLURM_PROCID"])
def test_other_ranks_only_get_the_checkpoint(local_client, monkeypatch, caplog, variable):
    local_client.push(make_run())
    monkeypatch.setenv(variable, "1")
    with caplog.at_level("INFO"), artsync.track("run", name="run", resume=True) as run:
        save_checkpoint("run", 4)
    assert run.checkpoint.name == "ckpt-3.pt"
    assert run.result is None
    assert caplog.text == ""
    assert list_archived_steps(local_client) == [1, 2, 3]


SIGTERM_CASES = {
    "with no handler": ("raise_sigterm(); time.sleep(150)", 143, "preempted"),
    "to a handler that is set later": (
        "signal.signal(signal.SIGTERM, lambda *_: None); raise_sigterm()",
        0,
        "preempted",
    ),
    "to a forked worker": ("worker = os.fork() or raise_sigterm() or os._exit(1); os.waitpid(worker, 0)", 0, ""),
    "in the last push": ("sys.addaudithook(lambda event, _: event == 'os.rename' and raise_sigterm())", 143, ""),
}


@pytest.mark.parametrize("case", SIGTERM_CASES)
def test_track_pushes_on_sigterm(local_client, case):
    body, status, ending = SIGTERM_CASES[case]
    script = (
        "import artsync, os, signal, sys, time\n"
        "def raise_sigterm(): signal.raise_signal(signal.SIGTERM)\n"
        f"with artsync.track('run', snapshot_every='1h'): {body}"
    )
    save_checkpoint("run", 1)
    assert subprocess.run([sys.executable, "-c", script]).returncode == status
    assert [(archive.ending, archive.snapshot) for archive in artsync.archives()] == [(ending, bool(ending))]


def test_checkpoints_are_path_like():
    run = write_files(make_run(), {"ckpt-4.pt": make_torch_file()[:99]})
    completeness = [(checkpoint.step, checkpoint.complete) for checkpoint in artsync.find_checkpoints(run)]
    assert completeness == [(1, True), (2, True), (3, True), (4, False)]
    assert Path(artsync.latest_checkpoint(run)) == run / "ckpt-3.pt"
    assert artsync.best_checkpoint(run) is None
    assert artsync.latest_checkpoint("absent") is None


@pytest.mark.parametrize(
    "code", ["import artsync.compat", "run_main('--help')", "run_main('status', '.')", "run_main('checkpoints', '.')"]
)
def test_google_libraries_are_imported_lazily(code):
    script = (
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print([name for name in sys.modules if name.startswith(('google', 'requests'))]))\n"
        "def run_main(*arguments): sys.argv[1:] = arguments; runpy.run_module('artsync')\n"
    )
    assert subprocess.check_output([sys.executable, "-c", script + code], text=True).endswith("[]\n")


def test_push_and_pull_work_without_posix_only_modules():
    script = (
        "import os, sys, psutil, subprocess, pathlib, shutil\n"
        "sys.modules.update(dict.fromkeys(['fcntl', 'pwd', 'grp', 'resource', 'termios']))\n"
        "for name in ('pread', 'posix_fadvise', 'sched_getaffinity', 'killpg'): vars(os).pop(name, 0)\n"
        "import artsync; artsync.push('runs/run', to='nas'); artsync.pull('run', to='nas')"
    )
    run = make_run()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert hash_files("run") == hash_files(run)


def test_upload_gdrive_keeps_the_name_and_reads_the_trainers_config(drive):
    write_files("..", {"config.ini": "[artsync]\nto = drive:flow"})
    compat.upload_gdrive(make_run(), "exact")
    assert drive.list_paths() == ["flow/exact"]
    with pytest.raises(artsync.ArtsyncError):
        compat.upload_gdrive("absent", "x")


def test_config_dict_converts_value_types():
    write_files("..", {"config.ini": "[a]\ni = 1\nf = 1.0e-2\nb = off\ns = 50%\nr = %(i)s0\nl = 1,2"})
    assert compat.config_dict() == {"a": {"i": 1, "f": 0.01, "b": False, "s": "50%", "r": 10, "l": "1,2"}}
    with pytest.raises(artsync.ArtsyncError, match=r"absent\.ini"):
        compat.config_dict("absent.ini")


def test_convert_input_strings_parses_lists_and_resolves_checkpoints(sample_runs):
    dirs = {name: str(sample_runs / "tf1-saver" / name) for name in ("log", "checkpoints")}
    os.rename(f"{dirs['checkpoints']}/flow-a", "purged")
    config = {"manual_decay_iters": "10, 20", "manual_decay_lrs": 0.5, "finetune": "flow-a,flow-b"}
    for _ in range(2):
        compat.convert_input_strings(config, dirs)
    assert config["manual_decay_iters"] == [10, 20]
    assert config["manual_decay_lrs"] == [0.5]
    assert config["num_iters"] == 30
    first_state, second_state = config["finetune"]
    assert first_state.model_checkpoint_path == f"{dirs['log']}/ex/flow-a/model.ckpt-150"
    assert second_state.all_model_checkpoint_paths == [
        f"{dirs['checkpoints']}/flow-b/model.ckpt-{step}" for step in (50, 100)
    ]
    with pytest.raises(artsync.ArtsyncError, match="'typo'"):
        compat.convert_input_strings({"finetune": "typo"}, dirs)


def test_tryremove_is_idempotent():
    write_files(".", {"tree/a": "", "file": ""})
    for _ in range(2):
        compat.tryremove("tree")
        compat.tryremove("file", file=True)
    assert os.listdir() == []
