"""Directories with the same name get separate archives under `run` and `track`, and each resumes its own."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import DATA_DIRECTORY, make_torch_file, run_cli, run_cli_json, wait_until, write_files
from training import RESUME_FLAGS

import artsync
from artsync._sync.archive_identity import IdentityDecision, OriginEvidence, decide_identity
from artsync._sync.origin import Origin, compute_command_digest

BASELINE = "runs/baseline/seed0"
ABLATION = "runs/ablation/seed0"
# The label comes from the environment, so that the commands of different runs are equal apart from DIR.
TRAINER = """
test -z "$ARTSYNC_CHECKPOINT" || echo "resumed $(cat "$1/label.txt") from $(basename "$ARTSYNC_CHECKPOINT")"
echo ready
read line
mkdir -p "$1" && echo "$LABEL" > "$1/label.txt" && cp "$WEIGHTS" "$1/ckpt-$STEP.pt"
"""


def make_command(directory, *flags, arguments=()):
    return ["run", directory, *flags, "--", "sh", "-c", TRAINER, "trainer", directory, *arguments]


def make_environment(label, step=1):
    checkpoint = Path.home() / f"weights-{os.urandom(4).hex()}"
    checkpoint.write_bytes(make_torch_file(f"{label} {step}"))
    return os.environ | {"LABEL": label, "STEP": str(step), "WEIGHTS": str(checkpoint)}


def run_trainer(directory, label, step=1, flags=RESUME_FLAGS, arguments=(), status=0):
    command = make_command(directory, *flags, arguments=arguments)
    return run_cli(*command, env=make_environment(label, step), status=status)


def assert_resumes(directory, label, step=1, **options):
    result = run_trainer(directory, label, step + 1, **options)
    assert f"resumed {label} from ckpt-{step}.pt" in result.stdout, result.stderr
    assert Path(directory, f"ckpt-{step}.pt").read_bytes() == make_torch_file(f"{label} {step}")
    return result


def list_archive_names():
    return sorted(archive["name"] for archive in run_cli_json("ls"))


def read_origin(archive):
    with zipfile.ZipFile(archive) as head:
        (member,) = (name for name in head.namelist() if name.endswith("/manifest.json"))
        return json.loads(head.read(member))["origin"]


@pytest.fixture
def switch_machine(tmp_path, monkeypatch):
    """Return a function that switches to a new home and a new project root, and returns that root."""

    def switch_to_new_machine(has_git=False):
        machine = tmp_path / f"machine-{os.urandom(4).hex()}"
        (machine / "project" / (".git" if has_git else "")).mkdir(parents=True)
        monkeypatch.setenv("HOME", str(machine))
        monkeypatch.chdir(machine / "project")
        return machine / "project"

    return switch_to_new_machine


@pytest.mark.parametrize(
    ("layout", "machine_count", "has_git"),
    [("whole", 1, False), ("parts", 1, True), ("whole", 2, True), ("parts", 2, False)],
)
def test_same_named_directories_get_separate_archives(
    local_destination, switch_machine, layout, machine_count, has_git
):
    flags = [*RESUME_FLAGS, "--layout", layout]
    switch_machine(has_git)
    run_trainer(BASELINE, "baseline", flags=flags)
    if machine_count == 2:
        switch_machine(has_git)
    second_result = run_trainer(ABLATION, "ablation", flags=flags)
    assert "resumed" not in second_result.stdout
    assert "is archived as ablation/seed0.zip" in second_result.stderr

    project = switch_machine(has_git)
    prefix = ""
    if has_git:  # The project root is then independent of the working directory.
        os.chdir(write_files(project / "scripts", {"train.sh": ""}))
        prefix = "../"
    assert_resumes(prefix + ABLATION, "ablation", flags=flags)
    assert_resumes(prefix + BASELINE, "baseline", flags=flags)
    assert list_archive_names() == ["ablation/seed0.zip", "seed0.zip"]


def test_path_suffix_in_git_repository_is_a_different_run(local_destination, switch_machine):
    switch_machine(has_git=True)
    run_trainer("old/runs/seed0", "old")
    switch_machine(has_git=True)
    assert "resumed" not in run_trainer("runs/seed0", "new").stdout
    switch_machine(has_git=True)
    assert_resumes("runs/seed0", "new")
    assert_resumes("old/runs/seed0", "old")


@pytest.mark.parametrize(("layout", "is_new_machine"), [("whole", True), ("parts", True), ("whole", False)])
def test_resume_finds_what_sync_archived(local_destination, switch_machine, layout, is_new_machine):
    for sweep in ("sweep", "other"):
        write_files(f"runs/{sweep}/x", {"label.txt": sweep, "ckpt-1.pt": make_torch_file(f"{sweep} 1"), "DONE": ""})
    original = Path("runs/sweep/x").resolve()
    run_cli("sync", "runs/*/*", "--settle", "0s", "--layout", layout)
    shutil.rmtree("runs")
    if is_new_machine:
        switch_machine(has_git=layout == "parts")
    result = assert_resumes("runs/sweep/x", "sweep")
    assert (f":{original}." in result.stderr) == is_new_machine
    assert list_archive_names() == ["other/x.zip", "sweep/x.zip"]


@pytest.mark.parametrize("is_in_project", [True, False])
def test_nested_sweep_gets_separate_archives(local_destination, tmp_path, switch_machine, is_in_project):
    parent = Path() if is_in_project else tmp_path / "scratch"
    for label in "abc":
        run_trainer(parent / label / "x/seed0", label)
    assert list_archive_names() == ["c/x/seed0.zip", "seed0.zip", "x/seed0.zip"]
    switch_machine()
    for label in "abc":
        assert_resumes((parent if is_in_project else tmp_path / "mount") / label / "x/seed0", label)


def test_sweep_behind_symlink_gets_separate_archives(local_destination, tmp_path, switch_machine):
    for index, (directory, label) in enumerate([(BASELINE, "baseline"), (ABLATION, "ablation")]):
        switch_machine()
        os.symlink(write_files(tmp_path / f"scratch-{index}", {".keep": ""}), "runs")
        assert "resumed" not in run_trainer(directory, label).stdout
    switch_machine()
    assert_resumes(BASELINE, "baseline")


def start_jobs(spawn, switch_machine, directories, has_shared_home=False):
    """Start one job for each directory, and let them all save once every job has found no archive."""
    jobs = []
    for directory in directories:
        if not has_shared_home:
            switch_machine()
        command = make_command(directory, *RESUME_FLAGS)
        jobs.append(spawn(*command, env=make_environment(directory), stdin=subprocess.PIPE, bufsize=0))
    wait_until(lambda: all("ready" in job.read_output() for job in jobs))
    for job in jobs:
        job.stdin.write(b"\n")
    return jobs


def wait_for_success(jobs):
    for job in jobs:
        assert job.wait() == 0, job.read_output()


@pytest.mark.default_cases("local_destination-separate_homes")
@pytest.mark.parametrize("homes", ["separate_homes", "shared_home"])
@pytest.mark.parametrize("destination", ["local_destination", "bucket", "drive"])
def test_eight_concurrent_runs_get_separate_archives(
    request, monkeypatch, spawn_cli, switch_machine, destination, homes
):
    store = request.getfixturevalue(destination)
    if destination == "bucket":
        monkeypatch.setenv("ARTSYNC_TO", store)
    directories = [f"runs/variant{index}/seed0" for index in range(8)]
    wait_for_success(start_jobs(spawn_cli, switch_machine, directories, homes == "shared_home"))
    switch_machine()
    names = list_archive_names()
    assert len(set(names)) == 8
    for directory in directories:
        assert_resumes(directory, directory)
    assert list_archive_names() == names
    if destination == "local_destination":
        assert len(list(store.rglob("*.parts-*"))) <= 8


def list_drive_heads(drive):
    return sorted(path for path in drive.list_paths() if ".parts-" not in path)


@pytest.mark.alternate_encryption
@pytest.mark.default_cases("2")
@pytest.mark.parametrize("run_count", [2, 4])
def test_duplicates_from_search_lag_are_separated(drive, spawn_cli, switch_machine, run_count):
    drive.settings.list_lag_seconds = 3600
    directories = [f"runs/variant{index}/x/seed0" for index in range(run_count)]
    jobs = start_jobs(spawn_cli, switch_machine, directories)
    wait_until(lambda: all("Waiting until Drive's search" in job.read_output() for job in jobs))
    drive.settings.list_lag_seconds = 2 if run_count > 2 else 0  # With lag, the renamed archives collide again.
    wait_for_success(jobs)
    drive.settings.list_lag_seconds = 0
    switch_machine()
    for directory in directories:
        assert_resumes(directory, directory)
    assert len(set(list_drive_heads(drive))) == len(list_drive_heads(drive)) == run_count


@pytest.mark.default_cases("True")
@pytest.mark.parametrize("is_new_machine", [True, False])
def test_duplicate_of_a_killed_job_is_separated_at_its_resume(drive, spawn_cli, switch_machine, is_new_machine):
    drive.settings.list_lag_seconds = 3600
    for directory in (BASELINE, ABLATION):
        (job,) = start_jobs(spawn_cli, switch_machine, [directory])
        wait_until(lambda job=job: "Waiting until Drive's search" in job.read_output())
        job.kill()
        job.wait()
    drive.settings.list_lag_seconds = 0
    if is_new_machine:
        switch_machine()
    assert_resumes(ABLATION, ABLATION)
    assert_resumes(BASELINE, BASELINE)
    assert list_archive_names() == ["ablation/seed0.zip", "seed0.zip"]


@pytest.mark.default_cases("False")
@pytest.mark.parametrize("is_below_project_root", [False, True])
def test_run_under_tmpdir_resumes_at_another_path(
    local_destination, tmp_path, monkeypatch, switch_machine, is_below_project_root
):
    def start_job(name):
        project = switch_machine()
        temporary_directory = write_files((project if is_below_project_root else tmp_path) / name, {"data": ""})
        monkeypatch.setenv("TMPDIR", str(temporary_directory))
        return temporary_directory / "run", [f"--data={temporary_directory}/data"]

    first_directory, arguments = start_job("job-1")
    run_trainer(first_directory, "first", arguments=arguments)
    write_files(first_directory, {"notes.txt": "A plain push keeps the command digest."})
    run_cli("push", first_directory)
    directory, arguments = start_job("job-2")
    assert f":{first_directory}" in assert_resumes(directory, "first", arguments=arguments).stderr

    directory, arguments = start_job("job-3")
    rejected_result = run_trainer(directory, "other", arguments=[*arguments, "--lr=1"], status=1)
    assert "--name run.zip" in rejected_result.stderr
    assert rejected_result.stdout == ""
    assert not directory.exists()
    assert_resumes(directory, "first", step=2, flags=[*RESUME_FLAGS, "--name", "run.zip"], arguments=["--lr=1"])
    assert list_archive_names() == ["run.zip"]


def test_later_commands_use_the_same_archive(local_destination):
    run_trainer(BASELINE, "baseline")
    run_trainer(ABLATION, "ablation")
    expected = {str(Path(BASELINE).resolve()): "seed0.zip", str(Path(ABLATION).resolve()): "ablation/seed0.zip"}

    def get_names(rows):
        return {str(Path(row["run"]).resolve()): row["name"] for row in rows}

    assert get_names(run_cli_json("status", "runs/*/*")["runs"]) == expected
    for directory in (BASELINE, ABLATION):
        write_files(directory, {"ckpt-2.pt": make_torch_file(directory)})
    assert get_names(run_cli_json("push", BASELINE, ABLATION)) == expected
    for directory in (BASELINE, ABLATION):
        write_files(directory, {"DONE": ""})
    assert get_names(run_cli_json("sync", "runs/*/*", "--settle", "0s")) == expected
    run_cli("clean", ABLATION, "--keep-last", 1, "--yes", "--force")
    assert not Path(ABLATION, "ckpt-1.pt").exists()
    Path(ABLATION, "ckpt-2.pt").unlink()
    assert "holds the run of ablation/seed0.zip" in run_cli("pull", "seed0", ABLATION, "--resume", status=1).stderr
    run_cli("pull", "ablation/seed0", ABLATION, "--resume")
    assert Path(ABLATION, "ckpt-2.pt").read_bytes() == make_torch_file(ABLATION)
    assert list_archive_names() == ["ablation/seed0.zip", "seed0.zip"]


def test_renamed_directory_releases_its_archive_name(local_destination):
    run_trainer("runs/first", "first")
    os.rename("runs/first", "runs/second")
    assert run_cli_json("push", "runs/second")[0]["name"] == "second.zip"


def test_explicit_name_resumes_into_any_directory(local_destination, switch_machine):
    flags = [*RESUME_FLAGS, "--name", "paper/final"]
    run_trainer("runs/a", "named", flags=flags)
    switch_machine()
    assert_resumes("output", "named", flags=flags)
    assert_resumes("output", "named", step=2)
    assert list_archive_names() == ["paper/final.zip"]


@pytest.mark.parametrize(
    "name", ["", "../x", "/x", " ", ".zip", "--resume", "a\nb", "x.20270101T000000Z", ".artsync/x"]
)
def test_invalid_name_is_a_usage_error(local_destination, name):
    result = run_trainer("run", "invalid", flags=["--name", name], status=2)
    assert "cannot name an archive" in result.stderr
    assert result.stdout == ""
    assert not local_destination.exists()
    with pytest.raises(artsync.ArtsyncError, match="cannot name an archive"), artsync.track("run", name=name):
        pytest.fail("The block was entered.")


def test_track_separates_runs_and_takes_a_name(local_destination, switch_machine, monkeypatch):
    names = {BASELINE: None, ABLATION: None, "runs/third/seed0": "chosen"}
    for directory, name in names.items():
        with artsync.track(directory, resume=True, name=name) as run:
            assert run.checkpoint is None
            write_files(directory, {"ckpt-1.pt": make_torch_file(directory)})
    assert list_archive_names() == ["ablation/seed0.zip", "chosen.zip", "seed0.zip"]
    for rank in ("0", "1"):
        switch_machine()
        monkeypatch.setenv("RANK", rank)
        for directory, name in names.items():
            with artsync.track(directory, resume=True, name=name) as run:
                assert run.checkpoint.read_bytes() == make_torch_file(directory)


def test_node_is_refused_where_another_directory_has_its_index(local_destination, switch_machine):
    flags = ["--resume", "--node", "0/1"]
    run_trainer(BASELINE, "baseline", flags=flags)
    rejected_result = run_trainer(ABLATION, "ablation", flags=flags, status=1)
    assert rejected_result.stdout == ""
    assert "--name" in rejected_result.stderr
    assert "resumed" not in run_trainer(ABLATION, "ablation", flags=[*flags, "--name", "ablation"]).stdout
    switch_machine()
    assert_resumes("another/path/seed0", "baseline", flags=flags)
    assert_resumes(ABLATION, "ablation", flags=[*flags, "--name", "ablation"])
    assert list_archive_names() == ["ablation.zip", "seed0.zip"]


def test_archive_with_only_host_and_path_resumes(local_destination, tmp_path, switch_machine):
    """Version 0.3.0 wrote this origin, and so does a plain push from outside the project."""
    directory = write_files(tmp_path / "old" / BASELINE, {"label.txt": "old", "ckpt-1.pt": make_torch_file("old 1")})
    run_cli("push", directory)
    assert read_origin(local_destination / "seed0.zip").keys() == {"host", "path"}
    backup = shutil.copytree(local_destination, tmp_path / "backup")
    switch_machine()
    assert "--name" in run_trainer(ABLATION, "ablation", status=1).stderr
    assert_resumes(BASELINE, "old")
    switch_machine()
    assert_resumes(tmp_path / "job-7/seed0", "old", flags=[*RESUME_FLAGS, "--to", backup])


@pytest.mark.parametrize("directory", ["runs/run", "../job-7/run"])
def test_released_archive_resumes(local_destination, directory):
    shutil.copytree(DATA_DIRECTORY / "format-3/destination", local_destination)
    assert read_origin(local_destination / "run.zip") == {"host": "host", "path": "/runs/run"}
    result = run_cli("run", directory, "--resume", "--", "echo", "{checkpoint}")
    assert result.stdout.splitlines()[0] == os.path.abspath(f"{directory}/model-3.safetensors")
    assert "run.zip was last pushed from host:/runs/run." in result.stderr


def test_manifest_has_a_digest_and_not_the_command(local_destination):
    run_trainer(BASELINE, "baseline", flags=[], arguments=["hunter2-made-up"])
    origin = read_origin(local_destination / "seed0.zip")
    assert origin["relative_path"] == BASELINE
    assert len(origin["command_digest"]) == 32
    with zipfile.ZipFile(local_destination / "seed0.zip") as archive:
        assert not any(b"hunter2" in archive.read(member) for member in archive.namelist())


def test_command_digest_ignores_only_the_directory():
    def compute_digest(directory, *arguments):
        return compute_command_digest([sys.executable, *arguments], Path(directory))

    expected = compute_digest("/a/r", "--out=/a/r/logs", "train", "/a/r")
    assert compute_digest("r", "--out=./r/logs", "train", f"{Path.cwd()}/r/") == expected
    assert compute_digest("/b/r", "--out=/b/r2/logs", "train", "/b/r") != expected
    assert compute_command_digest(["train", "/a/r"], Path("/a/r")) == "1054bb6f403133f321a7fffb745c5eb5"


SAME, ANOTHER, UNDECIDED = IdentityDecision


@pytest.mark.parametrize(
    ("local", "archived", "flags", "expected"),
    [
        (("/p/a/s", "a/s"), ("/q/b/s", "b/s"), {"has_explicit_name": True, "has_other_owner": True}, SAME),
        (("/p/a/s", "a/s"), ("/q/a/s", "a/s"), {"has_other_owner": True}, ANOTHER),
        (("/p/a/s", "a/s"), ("/q/runs/a/s", "runs/a/s"), {}, SAME),
        (("/p/a/s", "a/s", "1"), ("/q/data/s", "data/s", "1"), {}, ANOTHER),
        (("/t/s", "", "1"), ("/t/s", "", "2"), {}, SAME),
        (("/t/s", "", "1"), ("/q/a/s", "a/s", "1"), {}, SAME),
        (("/t/s", "", "1"), ("/u/s", "", "1"), {"is_concurrent": True}, ANOTHER),
        (("/t/s", "", "1"), ("/u/s",), {}, SAME),
        (("/t/s", "", "1"), ("/u/s", "", "2"), {}, UNDECIDED),
        (("/p/a/s", "a/s", "1"), ("/u/s",), {}, UNDECIDED),
        (("/p/a/s", "a/s"), ("/q/b/s", "b/s"), {"is_node": True}, SAME),
    ],
)
def test_identity_is_decided_from_origin_evidence(local, archived, flags, expected):
    assert (
        decide_identity(OriginEvidence(Origin("local-host", *local), Origin("remote-host", *archived), **flags))
        is expected
    )
