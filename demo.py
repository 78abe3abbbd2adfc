"""Demonstrates artsync with a local destination.

It restores a real Hugging Face run, resumes a killed run, and rolls back a diverged run.
"""

import filecmp
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

SAMPLE_RUNS_PATH = Path(__file__).parent / "tests/data/sample-runs.tar.gz"
TRAINER_PATH = Path(__file__).parent / "examples/train.py"
POLL_INTERVAL_SECONDS = 0.1
PUSH_AND_RESTORE_COMMANDS = (
    "push logs/ex/run1",
    "push logs/ex/run1",
    "checkpoints run1",
    "clean logs/ex/run1 --keep-last 1",
    "pull run1 best --checkpoint best",
    "pull run1 again",
    "verify logs/ex/run1 --deep",
)
TRAIN_COMMAND = """run runs/toy --resume --snapshot-every checkpoint --keep-last 2 \\
    -- python train.py --resume-from={checkpoint} --pause 0"""


def start_artsync(
    command: str, working_directory: Path, destination: Path, output: int | None = None
) -> subprocess.Popen[bytes]:
    """Start artsync with `command` and `destination` in `working_directory`, isolated from the user's settings.

    Its stdout and stderr go to `output`.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ARTSYNC_", "XDG_"))}
    environment["HOME"] = str(working_directory)
    environment["ARTSYNC_TO"] = str(destination)
    arguments = [sys.executable, "-m", "artsync"]
    for argument in shlex.split(command.replace("\\\n", "")):
        arguments.append(sys.executable if argument == "python" else argument)
    return subprocess.Popen(
        arguments, cwd=working_directory, env=environment, stdout=output, stderr=output, start_new_session=True
    )


def run_artsync(command: str, working_directory: Path, destination: Path) -> None:
    """Print and run artsync's `command` with `destination` in `working_directory`. Exit if it fails."""
    print("\n$ artsync", command, flush=True)
    exit_code = start_artsync(command, working_directory, destination).wait()
    if exit_code:
        sys.exit(f"The command failed with exit code {exit_code}.")


def create_machine(directory: Path) -> Path:
    """Create and return `directory`, which simulates a new machine that has only the trainer."""
    print(f"\n# On the {directory.name} machine, whose disk is empty:")
    directory.mkdir()
    shutil.copy(TRAINER_PATH, directory)
    return directory


def read_losses(machine_directory: Path) -> list[tuple[int, float]]:
    """Return each step and loss that the trainer has logged in `machine_directory`."""
    _header, *rows = (machine_directory / "runs/toy/metrics.csv").read_text().split()
    losses = []
    for row in rows:
        step, loss = row.split(",")
        losses.append((int(step), float(loss)))
    return losses


def is_checkpoint_archived(checkpoint_name: str, machine_directory: Path, destination: Path) -> bool:
    """Return whether `artsync ls`, run in `machine_directory`, lists `checkpoint_name` at `destination`."""
    listing, _ = start_artsync("ls toy", machine_directory, destination, subprocess.PIPE).communicate()
    return checkpoint_name.encode() in listing


def push_and_restore(root_directory: Path, destination: Path) -> bool:
    """Push a sample run in `root_directory` to `destination` and pull it. Return whether the files are identical."""
    with tarfile.open(SAMPLE_RUNS_PATH) as samples:
        samples.extractall(root_directory, filter="tar")
    run_directory = root_directory / "logs/ex/run1"
    os.renames(root_directory / "given/hf-trainer", run_directory)
    (root_directory / "artsync.ini").write_text("[watch]\nsettle = 0s\n")
    for command in PUSH_AND_RESTORE_COMMANDS:
        run_artsync(command, root_directory, destination)

    paths = []
    for path in run_directory.rglob("*"):
        if path.is_file() and ".artsync" not in path.parts:
            paths.append(path.relative_to(run_directory))
    identical_paths, _, _ = filecmp.cmpfiles(run_directory, root_directory / "again", paths, shallow=False)
    print(f"\n{len(identical_paths)} of {len(paths)} files were restored byte for byte.")
    return len(identical_paths) == len(paths)


def kill_and_resume(root_directory: Path, destination: Path) -> bool:
    """Kill a trainer in `root_directory`, and resume it from `destination`. Return whether its log has every step."""
    first_machine = create_machine(root_directory / "first")
    command = f"{TRAIN_COMMAND} --hang-at 3"
    print("\n$ artsync", command, flush=True)
    process = start_artsync(command, first_machine, destination)
    try:
        while process.poll() is None and not is_checkpoint_archived("ckpt-3", first_machine, destination):
            time.sleep(POLL_INTERVAL_SECONDS)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    print("The job is killed with SIGKILL.")

    second_machine = create_machine(root_directory / "second")
    run_artsync(f"{TRAIN_COMMAND} --steps 6", second_machine, destination)
    run_artsync("checkpoints toy", second_machine, destination)
    steps = [step for step, _ in read_losses(second_machine)]
    print(f"\nThe log has steps {', '.join(map(str, steps))}.")
    return steps == [1, 2, 3, 4, 5, 6]


def diverge_and_roll_back(root_directory: Path, destination: Path) -> bool:
    """Make the resumed run in `root_directory` diverge, and roll it back at `destination`.

    Return whether training then repeats the last three steps with the expected losses.
    """
    print("\n# The run continues, and diverges:")
    second_machine = root_directory / "second"
    run_artsync(f"{TRAIN_COMMAND} --steps 9 --diverge-at 8", second_machine, destination)
    run_artsync("compare toy", second_machine, destination)
    run_artsync("rollback toy --checkpoint 6 --yes", second_machine, destination)

    third_machine = create_machine(root_directory / "third")
    run_artsync(f"{TRAIN_COMMAND} --steps 9", third_machine, destination)
    run_artsync("compare toy", third_machine, destination)
    run_artsync("ls", third_machine, destination)
    repeated_losses = read_losses(third_machine)[9:]  # The log still has the nine rows from before the rollback.
    first_step, _ = repeated_losses[0]
    _, final_loss = repeated_losses[-1]
    print(f"\nIt resumed from step {first_step - 1}, and ended with a loss of {final_loss}.")
    return repeated_losses == [(step, round(0.5**step, 4)) for step in (7, 8, 9)]


def main() -> None:
    """Run the scenarios in a temporary directory, and exit with code 1 at the first that fails."""
    with tempfile.TemporaryDirectory(prefix="artsync-demo-") as temporary_directory:
        root_directory = Path(temporary_directory)
        for run_scenario in (push_and_restore, kill_and_resume, diverge_and_roll_back):
            if not run_scenario(root_directory, root_directory / "backup"):
                sys.exit(1)


if __name__ == "__main__":
    main()
