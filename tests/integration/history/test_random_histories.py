"""Seeded state machines of three directories, two homes and two destinations, which use only the command line.

The oracle knows nothing of artsync's internals. It sees which files leave a disk, what `log` lists, and what a pull
restores. In node mode, each push and pull has `--node 0/1`.

HISTORIES sets the number of histories, and SEED the first seed.
"""

import itertools
import os
import random
import re
import shutil
from pathlib import Path

import pytest
from concurrency import DAY_SECONDS, KILLED_STATUS, InProcessUser, is_any_write
from fake_drive.direct import bypass_http
from support import USE_LONG_HISTORIES, append_text, make_torch_file, write_files
from trainers import remove_paths

HISTORY_COUNT = int(os.environ.get("HISTORIES", 2))
FIRST_SEED = int(os.environ.get("SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + HISTORY_COUNT)
ACTION_COUNT = 24 if USE_LONG_HISTORIES else 15
BUCKET_ACTION_COUNT = 24 if USE_LONG_HISTORIES else 6  # Each action is slow in a bucket.
DRIVE_DESTINATION = "drive:artsync"
DIRECTORIES = (Path("a/exp"), Path("b/exp"), Path("c/tuned"))
OVERWRITTEN_PATHS = ("best.pt", "results.csv", "checkpoints/step-1.pt", "checkpoints/step-2.pt")
SUPERSEDED_MESSAGE = "Another job has taken over"
ROLLED_BACK_MESSAGE = "has been rolled back"


def read_files(root):
    """Return the content of each file under `root`, by relative path, without artsync's metadata."""
    files = {}
    for path in root.rglob("*"):
        if ".artsync" not in path.parts and path.is_file():
            files[path.relative_to(root).as_posix()] = path.read_bytes()
    return files


def parse_step(path):
    return int(Path(path).stem.removeprefix("step-"))


def list_checkpoints(run):
    """Return the paths of the checkpoints in `run`, ordered by step."""
    return sorted(run.glob("checkpoints/step-*.pt"), key=parse_step)


def is_dated_copy(name):
    return bool(re.search(r"\.\d{8}T\d{6}Z$", name))


class DestinationModel:
    """The content of one destination, as a separate user observes it after each command.

    A set of files holds pairs of a path and its content. `written_files` has all that were ever on a disk.
    """

    def __init__(self, destination, written_files):
        self.observer = InProcessUser(destination)
        self.written_files = written_files
        self.only_copies = set()
        # By archive name.
        self.listing = {}
        self.files = {}
        self.version_ids = {}
        # By version id.
        self.version_files = {}  # As first observed.
        self.freed_paths = {}  # The paths that have been permanently deleted since.

    def pull(self, name, *flags):
        """Pull the archive `name` with `flags`, and return its files and the command's output."""
        output_directory = self.observer.home / "pulled"
        result = self.observer("pull", name, output_directory, "--detach", *flags)
        files = read_files(output_directory)
        shutil.rmtree(output_directory, ignore_errors=True)
        assert files.items() <= self.written_files
        return files, result.output

    def refresh(self, may_free=lambda path: False):
        """Read each archive that has changed. `may_free` says whether a removed path may also leave the history."""
        result = self.observer("ls", "--json", status=None)
        archives = result.json if result.status == 0 else []
        listing = {archive["name"].removesuffix(".zip"): archive for archive in archives}
        for name, archive in listing.items():
            if archive != self.listing.get(name):
                self._refresh_archive(name, may_free)
        self.listing = listing
        self.files = {name: self.files[name] for name in listing}
        self.version_ids = {name: ids for name, ids in self.version_ids.items() if name in listing}

    def _refresh_archive(self, name, may_free):
        previous_files = self.files.get(name, {})
        files, _ = self.pull(name)
        self.files[name] = files
        if is_dated_copy(name):
            return
        self.record_freed_paths({path for path in previous_files.keys() - files.keys() if may_free(path)})
        version_ids = [entry["version"] for entry in self.observer("log", name, "--json").json]
        self.version_ids[name] = version_ids
        self.version_files.setdefault(version_ids[0], files)
        self.freed_paths.setdefault(version_ids[0], set())
        assert self.version_files[version_ids[0]] == files
        self.check_versions(name, version_ids[1:2])

    def record_freed_paths(self, paths):
        """Allow every version so far to lack `paths`."""
        for freed_paths in self.freed_paths.values():
            freed_paths.update(paths)

    def check_versions(self, name, version_ids):
        """Check that each of `version_ids` of the archive `name` restores its files, except freed ones."""
        for version_id in version_ids:
            files, output = self.pull(name, "--at", version_id)
            expected_files = self.version_files.get(version_id, files)  # One command may create two versions.
            missing_paths = expected_files.keys() - files.keys()
            assert files.items() <= expected_files.items()
            assert missing_paths <= self.freed_paths.get(version_id, set()), (name, version_id, output)
            assert not missing_paths or "freed" in output

    def check_all_versions(self):
        """Pull every archive and version again, because a listing does not show that a part is missing."""
        self.listing = {}
        self.refresh()
        for name, version_ids in self.version_ids.items():
            self.check_versions(name, version_ids[2:])
        self.check_only_copies()

    def find_missing_files(self, expected_files):
        """Return the `expected_files` that no archive holds. A log that has grown still holds its earlier content."""
        missing_files = set()
        for path, content in expected_files:
            if not any(path in files and files[path].startswith(content) for files in self.files.values()):
                missing_files.add((path, content))
        return missing_files

    def check_only_copies(self, additional_files=()):
        """Check that the archives hold every only copy, and `additional_files`."""
        missing_files = self.find_missing_files({*self.only_copies, *additional_files})
        assert [path for path, _ in missing_files] == []


class Simulation:
    """The users, the trainer and the command runner that both state machines share."""

    def __init__(self, seed, destination, layout, advance_clock, is_node=False):
        self.random = random.Random(f"{layout} {seed}")
        self.serial_numbers = itertools.count(1)
        self.advance_clock = advance_clock
        self.destinations = [destination, Path.home().with_name("second")]
        self.layout = layout
        self.is_node = is_node
        self.users = [InProcessUser(destination, layout=layout) for _ in range(2)]
        self.written_files = set()
        self.unsent_files = set()  # No push has been started with these.
        self.models = {location: DestinationModel(location, self.written_files) for location in self.destinations}
        self.trace = []

    def run_history(self, action_count):
        """Perform `action_count` random actions, and then check every version. Print the trace."""
        try:
            self.perform_actions(action_count)
            for model in self.models.values():
                model.check_all_versions()
        finally:
            print(*self.trace, sep="\n")

    def record(self, *values):
        self.trace.append(" ".join(map(str, values)))

    def choose(self, *options):
        return self.random.choice(options)

    def draw_boolean(self, probability):
        return self.random.random() < probability

    def choose_user(self, run):
        """Return the usual user of the directory `run`, or occasionally the other."""
        offset = 1 if self.draw_boolean(0.1) else 0
        return self.users[(DIRECTORIES.index(run) + offset) % 2]

    def choose_archive_name(self, destination):
        return self.choose("exp", *self.models[destination].files)

    def run_command(self, run, destination, command, *arguments, may_kill=True, user=None, **settings):
        """Run `command` as a user of `run`, perhaps killing it, and refresh the model of `destination`."""
        user = user or self.choose_user(run)
        kill_step = self.random.randrange(25) if may_kill and self.draw_boolean(0.15) else None
        if self.is_node and command in ("push", "pull"):
            arguments = (*arguments, "--node", "0/1")
        for directory in DIRECTORIES:
            files = read_files(directory).items()
            self.written_files.update(files)
            if command == "sync" or (command == "push" and directory == run):
                self.unsent_files.difference_update(files)

        self.record(f"{user.home.name}: artsync", command, *arguments, f"to={destination} {settings} {kill_step=}")
        if kill_step is None:
            result = user(command, *arguments, to=destination, status=None, **settings)
        else:
            result = user.start(command, *arguments, to=destination, step=kill_step, **settings).kill()
        self.record(f"  -> {result.status} {result.output}")

        is_pruning = "--prune" in arguments
        may_rotate = command in ("push", "sync") and "exclude" not in settings
        if command != "pull":
            self.models[destination].refresh(
                lambda path: is_pruning or (may_rotate and path.startswith("checkpoints/"))
            )
        return result

    def record_offloaded_files(self, run, destination, previous_files):
        """Record that the `previous_files` which `run` no longer has are only copies at `destination`."""
        self.models[destination].only_copies |= previous_files.items() - read_files(run).items()

    def write_file(self, run, path):
        """Write new content at `path` in `run`, and mark the run as finished."""
        number = next(self.serial_numbers)
        content = make_torch_file(number) if path.endswith(".pt") else f"{number}\n".encode()
        write_files(run, {path: content, "DONE": ""})
        self.unsent_files.add((path, content))
        self.record(run, "writes", path)

    def save_checkpoint(self, run):
        step = max(map(parse_step, list_checkpoints(run)), default=0) + 1
        append_text(run / "train.log", f"{step}\n")
        self.write_file(run, f"checkpoints/step-{step}.pt")

    def rotate_checkpoint(self, run, keep_count):
        """Delete the oldest checkpoint of `run` if it has more than `keep_count`."""
        checkpoints = list_checkpoints(run)
        if len(checkpoints) > keep_count:
            self.record(run, "rotates", checkpoints[0].name)
            checkpoints[0].unlink()

    def create_run(self, run):
        files = {
            "config.yaml": "lr: 0.1\n",
            "train.log": f"run {next(self.serial_numbers)}\n",
            "best.pt": make_torch_file(next(self.serial_numbers)),
            "results.csv": f"{next(self.serial_numbers)}\n",
        }
        write_files(run, files)
        for _ in range(3):
            self.save_checkpoint(run)

    def advance_one_month(self):
        self.record("a month passes")
        self.advance_clock(31 * DAY_SECONDS)


class ArbitraryActions(Simulation):
    """What `clean` has deleted stays restorable from that destination, until a command that names it discards it."""

    def perform_actions(self, action_count):
        self.create_run(DIRECTORIES[0])
        self.push(DIRECTORIES[0], self.destinations[0])
        weights = {
            self.train: 5,
            self.overwrite_file: 4,
            self.delete_files: 1,
            self.copy_directory: 2,
            self.reuse_directory: 1,
            self.delete_state: 2,
            self.push: 8,
            self.sync: 2,
            self.clean: 6,
            self.pull: 4,
            self.push_during_clean: 2,
            self.discard_files: 1,
            self.rename_archive: 0.5,
            self.corrupt_latest_checkpoint: 1.5,
            self.roll_back: 2,
            self.expire_history: 0.5,
        }
        for action in self.random.choices(list(weights), list(weights.values()), k=action_count):
            existing_runs = [run for run in DIRECTORIES if read_files(run)]
            if not existing_runs and action != self.reuse_directory:
                action = self.pull
            creates_run = action in (self.pull, self.reuse_directory)
            run = self.random.choice(DIRECTORIES if creates_run else existing_runs)
            destination = self.destinations[1 if self.draw_boolean(0.2) else 0]
            action(run, destination)

    def train(self, run, destination):
        self.save_checkpoint(run)
        if self.draw_boolean(0.6):
            self.rotate_checkpoint(run, keep_count=1)
        if self.draw_boolean(0.6):
            self.push(run, destination)

    def overwrite_file(self, run, destination):
        self.write_file(run, self.choose(*OVERWRITTEN_PATHS))
        if self.draw_boolean(0.6):
            self.push(run, destination)

    def delete_files(self, run, destination):
        for path in read_files(run):
            if self.draw_boolean(0.5):
                self.record(run, "deletes", path)
                (run / path).unlink()

    def copy_directory(self, run, destination):
        target = self.random.choice([directory for directory in DIRECTORIES if directory != run])
        command = self.choose("cp -r", "cp -a", "mv")
        self.record(command, run, target)
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(exist_ok=True)
        if command == "mv":
            run.rename(target)
        else:
            shutil.copytree(run, target, copy_function=shutil.copy if command == "cp -r" else shutil.copy2)

    def reuse_directory(self, run, destination):
        retained_name = self.choose(None, ".artsync")
        self.record("empties", run, "except for", retained_name)
        remove_paths(*[path for path in run.glob("*") if path.name != retained_name])
        self.create_run(run)

    def delete_state(self, run, destination):
        state_directory = self.choose(run / ".artsync", *[user.home / ".local" for user in self.users])
        self.record("deletes", state_directory)
        shutil.rmtree(state_directory, ignore_errors=True)

    def push(self, run, destination):
        """Push `run` with random options. Return the archive's name if that succeeded without exclusions."""
        flags = []
        settings = {}
        if self.draw_boolean(0.2):
            flags += ["--force"]
        if self.draw_boolean(0.05):
            flags += ["--name", "other"]
        if self.draw_boolean(0.15):
            settings["exclude"] = self.choose("*.pt", "checkpoints/")
        if self.draw_boolean(0.1):
            settings["layout"] = self.choose("whole", "parts")
        model = self.models[destination]
        new_files = self.unsent_files & read_files(run).items()
        previous_files = dict(model.files)

        result = self.run_command(run, destination, "push", run, "--json", *flags, **settings)

        model.check_only_copies()
        if result.status not in (0, KILLED_STATUS):
            self.check_refusal(result.output, is_forced="--force" in flags)
            assert model.files == previous_files
        if result.status != 0 or "exclude" in settings:
            return None
        name = result.json[0]["name"].removesuffix(".zip")
        # Only new files must arrive. An older one may be skipped if another directory has advanced the run.
        for path, _ in new_files - model.files[name].items():
            assert self.is_node, f"{path} was not sent"
            assert re.search(f"{path}.* is left out, because an earlier job has completed that step", result.output)
        return name

    def check_refusal(self, output, is_forced):
        """Check that `output` gives a documented reason to refuse a push, which had --force if `is_forced`."""
        if "nothing to push" in output:
            return
        expected_messages = ["--force"]  # The archive holds another run.
        if self.is_node:
            expected_messages += [SUPERSEDED_MESSAGE, ROLLED_BACK_MESSAGE]
        assert not is_forced, output
        assert any(message in output for message in expected_messages), output

    def sync(self, run, destination):
        roots = [directory.parent for directory in DIRECTORIES if directory.parent.exists()]
        self.run_command(run, destination, "sync", *roots)
        self.models[destination].check_only_copies()

    def choose_clean_arguments(self, run):
        selection = self.choose(["--all"], ["--keep-last", 1])
        return ["clean", run, *selection, "--yes", "--force"]

    def clean(self, run, destination):
        if self.draw_boolean(0.7):
            self.push(run, destination)
        previous_files = read_files(run)
        self.run_command(run, destination, *self.choose_clean_arguments(run))
        self.record_offloaded_files(run, destination, previous_files)
        self.models[destination].check_only_copies()

    def pull(self, run, destination):
        if self.draw_boolean(0.6):
            self.record("removes", run)
            shutil.rmtree(run, ignore_errors=True)
        name = self.choose_archive_name(destination)
        flags = self.choose([], [], ["--checkpoint", "latest"], ["--only", "best.pt"], ["--force"], ["--resume"])
        self.run_command(run, destination, "pull", name, run, *flags)

    def push_during_clean(self, run, destination):
        """Suspend a `clean` of `run` while another directory pushes."""
        other_runs = [directory for directory in DIRECTORIES if directory != run and read_files(directory)]
        previous_files = read_files(run)
        arguments = self.choose_clean_arguments(run)
        suspend_step = self.random.randrange(8)
        self.record(f"{self.users[0].home.name}: artsync", *arguments, f"to={destination} {suspend_step=}")

        clean_command = self.users[0].start(*arguments, to=destination, step=suspend_step, is_step=is_any_write)
        if other_runs:
            other_run = self.random.choice(other_runs)
            self.write_file(other_run, self.choose(*OVERWRITTEN_PATHS))
            self.run_command(other_run, destination, "push", other_run, user=self.users[1], may_kill=False)
        self.record("  the clean ->", clean_command.finish())

        self.record_offloaded_files(run, destination, previous_files)
        self.models[destination].check_only_copies()

    def rename_archive(self, run, destination):
        name = self.choose_archive_name(destination)
        self.run_command(run, destination, "mv", name, self.choose("exp", "other", "old/exp"))
        self.models[destination].check_only_copies()

    def corrupt_latest_checkpoint(self, run, destination):
        """Overwrite the latest checkpoint with one that fails its own checksums. The valid one must stay archived."""
        name = self.push(run, destination)
        checkpoints = list_checkpoints(run)
        if not name or not checkpoints:
            return
        model = self.models[destination]
        archived_files = model.files[name]
        path = checkpoints[-1].relative_to(run).as_posix()
        content = checkpoints[-1].read_bytes()
        zero_block = bytes(500)
        if archived_files.get(path) != content or zero_block in content:
            return
        archived_steps = [parse_step(archived) for archived in archived_files if archived.startswith("checkpoints/")]
        if max(archived_steps) != parse_step(path):
            return

        self.record(run, "corrupts", path)
        write_files(run, {path: content[:500] + zero_block + content[1000:], "DONE": ""})
        self.run_command(run, destination, "push", run)
        model.check_only_copies([(path, content)])

    def roll_back(self, run, destination):
        model = self.models[destination]
        name = self.choose_archive_name(destination)
        previous_files = model.files.get(name, {})
        version_id = self.choose(*model.version_ids.get(name, ["1h"]))
        flag, value = self.choose(("--at", version_id), ("--checkpoint", self.choose(2, 3, "best")))

        result = self.run_command(run, destination, "rollback", name, flag, value, "--yes")

        model.check_only_copies(previous_files.items())
        if flag == "--at" and version_id in model.version_files and result.status != KILLED_STATUS:
            expected_files = model.version_files[version_id]
            assert result.status == 0
            assert model.files[name].items() <= expected_files.items()
            assert expected_files.keys() - model.files[name].keys() <= model.freed_paths[version_id]

    def expire_history(self, run, destination):
        self.advance_one_month()
        self.sync(run, destination)

    def discard_files(self, run, destination):
        """Run `push --prune` or `trim`, which must name each only copy that they discard."""
        model = self.models[destination]
        name = self.choose_archive_name(destination)
        is_pruning = self.choose(True, False)
        previous_files = dict(model.files)
        arguments = ("push", run, "--prune") if is_pruning else ("trim", name, "--keep-last", 1, "--yes")

        output = self.run_command(run, destination, *arguments, may_kill=False).output

        if is_pruning and self.is_node:
            assert "--prune does not go with --node" in output
            assert model.files == previous_files
        if not is_pruning:
            model.record_freed_paths(previous_files.get(name, {}).keys() - model.files.get(name, {}).keys())
        discarded_files = model.find_missing_files(model.only_copies)
        for path, _ in discarded_files:
            assert path in output
            assert not is_pruning or path not in read_files(run)
        model.only_copies -= discarded_files


class OrdinaryTraining(Simulation):
    """One run that trains, rotates, is cleaned and moves between machines leaves one archive and no dated copy."""

    def perform_actions(self, action_count):
        run = DIRECTORIES[0]
        destination = self.destinations[0]
        keep_count = self.choose(1, 2, 99)
        self.create_run(run)
        for _ in range(action_count // 3):
            self.train(run, destination, keep_count)
            if self.draw_boolean(0.3):
                self.clean(run, destination)
            if self.draw_boolean(0.25):
                run = self.move_run(run, destination)
            if self.draw_boolean(0.1):
                self.expire_history(run, destination)
        self.push(run, destination)

        model = self.models[destination]
        assert list(model.files) == ["exp"]
        model.check_only_copies(read_files(run).items())

    def train(self, run, destination, keep_count):
        """Save and rotate in either order, with a push possible after each, and then update the results."""
        for is_saving in self.random.sample((True, False), 2):
            if is_saving:
                self.save_checkpoint(run)
            else:
                self.rotate_checkpoint(run, keep_count)
            if self.draw_boolean(0.6):
                assert self.run_command(run, destination, "push", run).status in (0, KILLED_STATUS)
        self.write_file(run, "results.csv")
        if self.draw_boolean(0.4):
            self.write_file(run, "best.pt")

    def push(self, run, destination):
        """Push `run`, and check that the previous version stays in the history where the layout allows that."""
        model = self.models[destination]
        previous_version_ids = model.version_ids.get("exp", [])[:1]
        assert self.run_command(run, destination, "push", run, may_kill=False).status == 0
        # A Drive revision that was pinned for the files that only it held is deleted afterwards.
        carried_paths = model.files["exp"].keys() - read_files(run).keys()
        if self.layout == "parts" or (destination == DRIVE_DESTINATION and not carried_paths):
            assert set(previous_version_ids) <= set(model.version_ids["exp"])

    def clean(self, run, destination):
        self.push(run, destination)
        previous_files = read_files(run)
        self.run_command(run, destination, "clean", run, "--keep-last", 2, "--yes", "--force")
        self.record_offloaded_files(run, destination, previous_files)

    def expire_history(self, run, destination):
        self.push(run, destination)
        self.advance_one_month()
        self.push(run, destination)
        if self.layout == "parts":
            assert len(self.models[destination].observer("log", "exp", "--json").json) == 1

    def move_run(self, run, destination):
        """Push `run`, resume it in the other machine's directory, and return that."""
        self.push(run, destination)
        if self.draw_boolean(0.5):
            self.record("removes", run)
            shutil.rmtree(run)
        new_run = DIRECTORIES[1 - DIRECTORIES.index(run)]
        result = self.run_command(new_run, destination, "pull", "exp", new_run, "--resume", may_kill=False)
        assert result.status == 0
        return new_run


def prepare_destination(request, client_fixture_name):
    """Return the destination of the client fixture `client_fixture_name`, and start its server if it has one."""
    if client_fixture_name == "drive_client":
        bypass_http(request.getfixturevalue("drive"), request.getfixturevalue("monkeypatch"))
        return DRIVE_DESTINATION
    return request.getfixturevalue("tmp_path") / "nas"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("simulation_class", [ArbitraryActions, OrdinaryTraining])
@pytest.mark.alternate_encryption
def test_random_history_loses_no_only_copy(request, pairing, advance_clock, simulation_class, seed):
    client_fixture_name, layout = pairing
    destination = prepare_destination(request, client_fixture_name)
    simulation_class(seed, destination, layout, advance_clock).run_history(ACTION_COUNT)


@pytest.mark.parametrize("seed", SEEDS[:-1])
@pytest.mark.parametrize(("simulation_class", "layout"), [(ArbitraryActions, "parts"), (OrdinaryTraining, "whole")])
@pytest.mark.alternate_encryption
def test_random_history_in_bucket_loses_no_only_copy(bucket, advance_clock, simulation_class, layout, seed):
    simulation_class(seed, bucket, layout, advance_clock).run_history(BUCKET_ACTION_COUNT)


@pytest.mark.default_cases("local_client-ArbitraryActions-0", "local_client-OrdinaryTraining-1")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("simulation_class", [ArbitraryActions, OrdinaryTraining])
@pytest.mark.parametrize("client_fixture_name", ["local_client", "drive_client"])
@pytest.mark.alternate_encryption
def test_random_history_of_node_loses_no_only_copy(request, advance_clock, client_fixture_name, simulation_class, seed):
    destination = prepare_destination(request, client_fixture_name)
    simulation_class(seed, destination, "parts", advance_clock, is_node=True).run_history(ACTION_COUNT)
