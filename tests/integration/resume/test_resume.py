"""The same command, repeated on any machine after any kill, resumes from the last checkpoint."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from integration.resume.helpers import resume_into
from support import (
    MB,
    InProcessClient,
    append_text,
    hash_files,
    make_torch_file,
    run_cli,
    run_cli_json,
    wait_until,
    write_files,
)
from toy_trainer import save_checkpoint
from trainers import remove_paths
from training import (
    RESUME_FLAGS,
    build_trainer_arguments,
    finish_training,
    list_archived_steps,
    list_local_steps,
    list_logged_steps,
    start_training,
    take_step,
)

from artsync._errors import ArtsyncError, RefusedError

RUN = "runs/run"
PRINT_COMMAND = [sys.executable, "-c", "import os, sys; print(sys.argv[1:], os.environ.get('ARTSYNC_CHECKPOINT'))"]
TRUNCATED_CHECKPOINT = make_torch_file()[:99]


@pytest.fixture
def switch_machine(tmp_path, switch_home):
    """Return a function that switches to an empty home directory and an empty working directory."""

    def switch_directories():
        switch_home()
        working_directory = tmp_path / f"machine-{os.urandom(4).hex()}"
        working_directory.mkdir()
        os.chdir(working_directory)

    return switch_directories


def save_steps(*steps, run=RUN, **options):
    """Save each of `steps` in `run`, and return its path. `options` are those of `save_checkpoint`."""
    for step in steps:
        save_checkpoint(run, step, **options)
    return Path(run)


def make_directory_outdated(client, switch_machine):
    """Push step 1 from RUN and step 2 from another machine, and return to the first working directory."""
    first_directory = Path.cwd()
    client.push(save_steps(1))
    switch_machine()
    resume_into(client, RUN)
    client.push(save_steps(2))
    os.chdir(first_directory)


def test_training_continues_across_three_machines(drive_client, drive, spawn_cli, switch_machine):
    artsync_flags = [*RESUME_FLAGS, "--archive-keep", 2]
    trainer_flags = ["--size", MB]
    first_job = start_training(spawn_cli, RUN, artsync_flags, trainer_flags)
    take_step(first_job, 1)
    take_step(first_job, 2)
    first_job.terminate()
    assert first_job.wait() == 0

    switch_machine()
    second_job = start_training(spawn_cli, RUN, artsync_flags, trainer_flags)
    assert list_local_steps() == [3]
    take_step(second_job, 4)
    wait_until(lambda: 4 in list_archived_steps(drive_client))
    os.killpg(second_job.pid, signal.SIGKILL)

    switch_machine()
    third_job = start_training(spawn_cli, RUN, artsync_flags, trainer_flags)
    for step in (5, 6, 7):
        take_step(third_job, step)
    finish_training(third_job)

    [archive] = run_cli_json("ls")
    assert (archive["name"], archive["snapshot"], archive["ending"]) == ("run.zip", False, "")
    drive_client.pull("run", "restored")
    assert list_local_steps("restored") == [6, 7]
    assert list_logged_steps("restored") == [1, 2, 3, 4, 5, 6, 7]
    assert sum(drive.get_blob_path(path).stat().st_size for path in drive.list_paths()) < 2.1 * MB


def test_checkpoint_placeholder_is_substituted_or_its_argument_is_dropped(local_destination, monkeypatch):
    monkeypatch.setenv("ARTSYNC_CHECKPOINT", "another run's")
    write_files(RUN, {"job.out": ""})
    arguments = ["run", RUN, "--resume", "--", *PRINT_COMMAND, "--from={checkpoint}", "{step}"]
    assert run_cli(*arguments).stdout.startswith("['{step}'] None\n")

    save_steps(1, 2)
    write_files(RUN, {"ckpt-3.pt": TRUNCATED_CHECKPOINT})
    latest_path = os.path.abspath(f"{RUN}/ckpt-2.pt")
    assert run_cli(*arguments).stdout.startswith(f"['--from={latest_path}', '{{step}}'] {latest_path}\n")


def test_unreachable_destination_requires_complete_local_checkpoint(drive):
    drive.api.revoked = True
    write_files(RUN, {"ckpt-1.pt": TRUNCATED_CHECKPOINT})
    arguments = ["run", RUN, "--resume", *build_trainer_arguments(RUN)]
    process = run_cli(*arguments, status=3)
    assert "was not started" in process.stderr
    assert process.stdout == ""

    save_steps(1)
    assert "training from step 1" in run_cli(*arguments, status=1).stdout


@pytest.mark.parametrize("operation", ["list", "download"])
def test_outage_is_not_treated_as_missing_archive(drive_client, drive, switch_machine, operation):
    drive_client.push(save_steps(1))
    switch_machine()
    drive.set_faults({"on": operation, "do": "error", "status": 503, "times": 999})
    with pytest.raises(ArtsyncError):
        resume_into(drive_client, RUN)

    drive.set_faults()
    assert resume_into(drive_client, RUN) == "ckpt-1.pt"


def test_download_outage_does_not_block_up_to_date_directory(drive_client, drive):
    drive_client.push(save_steps(1))
    save_steps(2)
    drive.set_faults({"on": "download", "do": "error", "status": 503, "times": 999})
    assert resume_into(drive_client, RUN) == "ckpt-2.pt"


def test_download_outage_blocks_outdated_directory(drive_client, drive, switch_machine):
    make_directory_outdated(drive_client, switch_machine)
    drive.set_faults({"on": "download", "do": "error", "status": 503, "times": 999})
    with pytest.raises(ArtsyncError, match="was not started"):
        resume_into(drive_client, RUN)


def test_archive_without_recognized_checkpoint_is_restored_with_warning(local_client, switch_machine, caplog):
    write_files(RUN, {"state-5.json": "{}"})
    local_client.push(RUN)
    switch_machine()
    assert resume_into(local_client, RUN) is None
    assert list(hash_files(RUN)) == ["state-5.json"]
    assert "no complete checkpoint of a known kind" in caplog.text

    local_client.settings["checkpoints"] = ("state-{step}.json",)
    assert resume_into(local_client, RUN) == "state-5.json"


def test_placeholder_without_resume_flag_causes_warning(local_destination):
    save_steps(1)
    assert "add --resume" in run_cli("run", RUN, "--", "true", "{checkpoint}").stderr


def test_unmounted_destination_is_not_treated_as_empty(local_client, local_destination):
    local_client.settings["to"] = local_destination / "backups"
    with pytest.raises(ArtsyncError, match="was not started"):
        resume_into(local_client, RUN)

    local_destination.mkdir()
    assert resume_into(local_client, RUN) is None


@pytest.mark.parametrize("own_archive_name", [None, "other.zip"])
def test_unrelated_run_is_refused_unless_it_has_own_archive(local_client, switch_machine, own_archive_name):
    local_client.push(save_steps(1, 2))
    switch_machine()
    write_files(RUN, {"ckpt-9.pt": make_torch_file(99), "metrics.csv": "step,loss\n9,1\n"})
    original_hashes = hash_files(RUN)

    if own_archive_name:
        local_client.push(RUN, name=own_archive_name)
        assert resume_into(local_client, RUN) == "ckpt-9.pt"
    else:
        with pytest.raises(RefusedError, match="another run"):
            resume_into(local_client, RUN)
    assert hash_files(RUN) == original_hashes


def test_scheduler_output_is_not_treated_as_unrelated_run(local_client, switch_machine):
    local_client.push(save_steps(1, 2), snapshot=True)
    switch_machine()
    write_files(RUN, {"slurm-2.out": "started"})
    assert resume_into(local_client, RUN) == "ckpt-2.pt"


def test_directory_ahead_of_archive_is_unchanged(client):
    client.push(save_steps(1, 2), snapshot=True)
    save_steps(3, 4, keep_count=2)
    original_hashes = hash_files(RUN)

    assert resume_into(client, RUN) == "ckpt-4.pt"
    assert hash_files(RUN) == original_hashes


@pytest.mark.parametrize("has_unpushed_step", [False, True])
@pytest.mark.alternate_encryption
def test_outdated_directory_resumes_from_archive(client, switch_machine, has_unpushed_step):
    first_directory = Path.cwd()
    client.push(save_steps(1, 2), snapshot=True)
    if has_unpushed_step:
        append_text(f"{RUN}/metrics.csv", "3,9.999\n")
        write_files(RUN, {"ckpt-3.pt": make_torch_file(99)})
    switch_machine()
    resume_into(client, RUN)
    client.push(save_steps(3, 4), snapshot=True)

    os.chdir(first_directory)
    assert resume_into(client, RUN) == "ckpt-4.pt"
    client.push(save_steps(5))
    assert client.list_archives() == ["run.zip"]
    assert list_logged_steps(RUN) == [1, 2, 3, 4, 5]
    uninterrupted_run = save_steps(1, 2, 3, 4, 5, run="uninterrupted")
    assert client.restore_hashes() == hash_files(uninterrupted_run)


def test_truncated_local_checkpoint_is_downloaded_again(client):
    write_files(RUN, {"last.pt": make_torch_file(1)})
    client.push(RUN, snapshot=True)
    write_files(RUN, {"last.pt": make_torch_file(2)[:99]})

    assert resume_into(client, RUN) == "last.pt"
    assert Path(RUN, "last.pt").read_bytes() == make_torch_file(1)


def test_replacing_interrupted_save_creates_no_dated_copy(client, switch_machine):
    save_steps(1)
    write_files(RUN, {"ckpt-2.pt": TRUNCATED_CHECKPOINT})
    client.push(RUN, from_trainer=True)
    switch_machine()
    assert resume_into(client, RUN) == "ckpt-1.pt"

    client.push(save_steps(2))
    assert client.list_archives() == ["run.zip"]
    assert list_archived_steps(client) == [1, 2]


@pytest.mark.parametrize(
    ("marker_path", "weights_path"), [("ckpt-2/.incomplete", "ckpt-2/model.pt"), ("ckpt-2-unfinished", "ckpt-2.pt")]
)
@pytest.mark.parametrize("machine", ["same", "other"])
def test_incomplete_save_is_not_restored_and_its_marker_is_dropped(
    client, switch_machine, marker_path, weights_path, machine
):
    as_directory = "/" in weights_path
    save_steps(1, as_directory=as_directory)
    write_files(RUN, {marker_path: "", weights_path: make_torch_file(9)})
    client.push(RUN, from_trainer=True)
    if machine == "other":
        switch_machine()
    remove_paths(*Path(RUN).glob("ckpt-2*"))
    assert resume_into(client, RUN).startswith("ckpt-1")
    assert list_local_steps() == [1]

    client.push(save_steps(2, as_directory=as_directory), snapshot=True)
    switch_machine()
    assert resume_into(client, RUN).startswith("ckpt-2")
    assert client.list_archives() == ["run.zip"]


def test_outdated_directory_retries_through_transient_outage(drive_client, drive, switch_machine):
    make_directory_outdated(drive_client, switch_machine)
    faults = [{"on": operation, "do": "error", "status": 503, "times": 4} for operation in ("get", "list")]
    drive.set_faults(*faults)
    assert resume_into(drive_client, RUN) == "ckpt-2.pt"


def test_archive_name_is_tracked_per_destination(local_client, local_destination):
    other_client = InProcessClient(to=local_destination.with_name("other"))
    local_client.push(save_steps(1))
    other_client.push(RUN, name="paper.zip")
    for client in (local_client, other_client):
        client.push(save_steps(2))

    assert local_client.list_archives() == ["run.zip"]
    assert other_client.list_archives() == ["paper.zip"]
    assert list_archived_steps(local_client) == [1, 2]


@pytest.mark.alternate_encryption
def test_purged_directory_is_restored(client):
    client.push(save_steps(1, 2), snapshot=True)
    for path in Path(RUN).glob("[!.]*"):
        path.unlink()
    assert resume_into(client, RUN) == "ckpt-2.pt"

    client.push(save_steps(3))
    assert client.list_archives() == ["run.zip"]
    assert list_archived_steps(client) == [1, 2, 3]
    assert list_logged_steps(RUN) == [1, 2, 3]


def test_pull_resume_skips_only_older_checkpoints(local_client):
    run = save_steps(1, 2, 3, 4)
    write_files(run, {"notes.xyz": "?"})
    (run / "best.pt").symlink_to("ckpt-2.pt")
    local_client.push(run)

    run_cli("pull", "run", "a", "--resume")
    assert sorted(hash_files("a")) == ["best.pt", "ckpt-2.pt", "ckpt-4.pt", "metrics.csv", "notes.xyz"]
    run_cli("pull", "run", "b", "--checkpoint", 1, "--checkpoint", "latest")
    assert list_local_steps("b") == [1, 4]


def test_concurrent_ranks_download_checkpoint_once(drive_client, drive, spawn_cli):
    drive_client.push(save_steps(1, size=4 * MB))
    shutil.rmtree("runs")

    processes = [spawn_cli("resolve", "run", "--pull") for _ in range(4)]
    for process in processes:
        assert process.wait() == 0
        assert process.read_output().splitlines()[-1] == os.path.abspath("run/ckpt-1.pt")
    assert drive.stats["bytes_down"] < 6 * MB
