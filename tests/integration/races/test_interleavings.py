"""One machine's command is suspended or killed at a write, while another machine runs a complete command.

`make test` runs a seeded sample. `make test-all` interleaves each pair of commands at every write.
A file is represented as a tuple of its path and its content.
"""

import gc
import itertools
import posixpath
import random
from pathlib import Path
from typing import NamedTuple

import pytest
from concurrency import DAY_SECONDS, InProcessUser, create_isolated_context, is_interleaving_point, is_visible_write
from fake_drive.direct import bypass_http
from support import IS_EXHAUSTIVE, make_run, make_torch_file, write_files

from artsync._destination import is_parts_folder
from artsync._repository import history, object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.part_index import get_base_names

STORES = ("local", "drive", "lagging_drive")
SCENARIOS = ("parts", "dated_copy", "whole")
COMMANDS = ("push", "clean", "trim", "rm", "mv", "rollback", "layout", "rm_copy")
PUSH_COMMANDS = ("push", "layout")
INTERRUPTIONS = ("suspended", "killed")
TRIMMED_PATHS = {"ckpt-1.pt", "ckpt-2.pt"}
SAMPLE_SIZE = 12  # Enough to include every store, scenario, command and interruption.
MAX_SAMPLED_STEP = 7


class Race(NamedTuple):
    """The parameters of one race. `interruption` applies to `first_command`."""

    store: str
    scenario: str
    first_command: str
    second_command: str
    interruption: str


class ArchiveSnapshot(NamedTuple):
    """The paths in the archive when the second command starts, which its `rm` or `trim` may delete."""

    paths: set
    only_copy_paths: set


def read_files(directory):
    return {(path.name, path.read_bytes()) for path in Path(directory).glob("*") if path.is_file()}


def exclude_paths(files, paths):
    return {(path, content) for path, content in files if path not in paths}


def is_removal_committed(head):
    return object_metadata.is_removal_committed(head.object_info)


class DestinationInspector:
    """Reads the destination with separate state and with no search lag. `drive` is None for a local destination."""

    def __init__(self, drive):
        self.drive = drive
        self.destination = "drive:artsync" if drive else Path("nas").absolute()
        self.context = create_isolated_context(self.destination)
        # The parts that any head has listed so far.
        self.listed_part_names = set()

    def set_search_lag(self, seconds):
        if self.drive:
            self.drive.settings.list_lag_seconds = seconds

    def list_heads(self):
        lag_seconds = self.drive.settings.list_lag_seconds if self.drive else 0
        self.set_search_lag(0)
        store = self.context.store
        objects = store.list_objects(skip_folder=is_parts_folder)
        heads = [Archive(store, self.context.clock, object_info) for object_info in objects]
        self.set_search_lag(lag_seconds)
        for head in heads:
            self.listed_part_names.update(head.part_index.listed_names)
        return heads

    def list_primary_heads(self):
        return [head for head in self.list_heads() if head.role is not ArchiveRole.DATED_COPY]

    def take_snapshot(self):
        snapshot = ArchiveSnapshot(set(), set())
        for head in self.list_primary_heads():
            snapshot.paths.update(head.entries)
            snapshot.only_copy_paths.update(head.get_version().only_copy_paths)
        return snapshot

    def assert_files_are_archived(self, required_files):
        """Assert that the archives contain `required_files`, and that every version in a history is readable."""
        archived_files = set()
        for head in self.list_heads():
            if is_removal_committed(head):
                continue
            file_paths = [path for path, entry in head.entries.items() if entry.kind == "file"]
            for entry, blocks in head.read_files(file_paths):
                archived_files.add((entry.path, b"".join(blocks)))
            for history_entry in head.part_index.history:
                version = history.open_version(head, history_entry.version_id)
                changed_paths = [path for path, entry in version.entries.items() if head.entries.get(path) != entry]
                assert version.find_unreadable_paths(changed_paths) == []
        assert sorted(path for path, _ in required_files - archived_files) == []

    def find_orphaned_parts(self):
        """Return the names of the files in parts folders that no head references."""
        referenced_names = set()
        for head in self.list_heads():
            referenced_names.update(get_base_names(head.part_index.live_parts))
            if head.role is ArchiveRole.DATED_COPY:
                referenced_names.add("pins.json")
        stored_names = set()
        for path in self._list_file_paths():
            folder, name = posixpath.split(path)
            if is_parts_folder(posixpath.basename(folder)):
                stored_names.add(name)
        return stored_names - referenced_names

    def _list_file_paths(self):
        if self.drive:
            return self.drive.list_paths()
        paths = [str(path) for path in self.destination.rglob("[!.]*") if path.is_file()]
        return [path for path in paths if ".artsync-" not in path]


class Participant:
    """A machine that runs `command`. A push from it adds the checkpoint of `step` and a file called `name`."""

    def __init__(self, destination, name, command, step):
        self.user = InProcessUser(destination)
        self.name = name
        self.command = command
        self.step = step
        self.run = Path(name, "run")
        self.initial_files = set()
        self.result = None

    def prepare_command(self, scenario, dated_copy):
        """Change the run directory as the command requires, and return the command's arguments."""
        if self.command == "push":
            write_files(self.run, {f"ckpt-{self.step}.pt": make_torch_file(self.step)})
            (self.run / "ckpt-1.pt").unlink()
        if self.command in PUSH_COMMANDS:
            write_files(self.run, {self.name: self.name, "DONE": ""})
        self.initial_files = read_files(self.run)
        arguments_by_command = {
            "push": ("push", self.run),
            "layout": ("push", self.run, "--layout", "parts" if scenario == "whole" else "whole"),
            "clean": ("clean", self.run, "--all", "--yes", "--force"),
            "trim": ("trim", "run", "--keep-last", 1, "--yes"),
            "rm": ("rm", "run", "--permanent", "--yes"),
            "rm_copy": ("rm", dated_copy, "--permanent", "--yes"),
            "mv": ("mv", "run", f"by-{self.name}"),
            "rollback": ("rollback", "run", "--checkpoint", 2, "--yes"),
        }
        return arguments_by_command[self.command]

    def get_pushed_files(self):
        if self.command in PUSH_COMMANDS and self.result.status == 0:
            return self.initial_files
        return set()

    def get_cleaned_files(self):
        return self.initial_files - read_files(self.run)


def is_archive_removed(first, second, is_removal_committed_after_second):
    """Return whether the `rm` of `first` or `second` may have deleted the original archive."""
    if second.command == "rm":
        return first.command == "rm" or second.result.status == 0 or is_removal_committed_after_second
    has_second_written = second.result.status == 0 and second.command != "rm_copy"
    has_first_succeeded_or_died = first.result.status <= 0
    return first.command == "rm" and has_first_succeeded_or_died and not has_second_written


def compute_required_files(surviving_files, first, second, snapshot):
    """Return the files that must be archived after both commands. `surviving_files` were archived before them."""
    first_pushed_files = first.get_pushed_files()
    first_cleaned_files = first.get_cleaned_files()
    if second.command == "rm":
        if first.name in snapshot.paths:
            first_pushed_files = set()
        first_cleaned_files = exclude_paths(first_cleaned_files, snapshot.only_copy_paths)

    commands = (first.command, second.command)
    droppable_paths = set()
    if "push" in commands:
        droppable_paths.add("ckpt-1.pt")
    if "trim" in commands:
        droppable_paths |= TRIMMED_PATHS
    if second.command == "trim":
        if "ckpt-4.pt" in snapshot.paths:
            droppable_paths.add("ckpt-3.pt")
        first_cleaned_files = exclude_paths(first_cleaned_files, snapshot.only_copy_paths & TRIMMED_PATHS)

    archived_files = surviving_files | first_pushed_files | second.get_pushed_files()
    return exclude_paths(archived_files, droppable_paths) | first_cleaned_files | second.get_cleaned_files()


def set_up_scenario(scenario, first, second):
    """Push a run with three checkpoints from `first`, and return its files.

    In parts, the archive has a history. In the scenario `dated_copy`, a dated copy shares most of its parts.
    """
    run = write_files(make_run(first.run), {"best.pt": make_torch_file(10), "DONE": ""})
    first.user("push", run, "--layout", "whole" if scenario == "whole" else "parts")
    if scenario == "dated_copy":
        first.user("clean", run, "--keep-last", 2, "--yes", "--force")
        write_files(run, {"ckpt-1.pt": make_torch_file(12)})
    if scenario != "whole":
        write_files(run, {"best.pt": make_torch_file(11), "DONE": ""})
        first.user("push", run)
    if second.command in (*PUSH_COMMANDS, "clean"):
        second.user("pull", "run", second.run)
    return read_files(run)


def push_from_new_machine(user, heads):
    """Pull and push each of `heads` as `user`. If an archive was removed, push a new run under its name."""
    heads_by_name = {head.name: head for head in heads} or {"run.zip": None}
    for name, head in heads_by_name.items():
        if head and not is_removal_committed(head):
            user("pull", name, f"third/{name}")
        else:
            write_files(f"third/{name}", {"DONE": ""})
        print("third:", user("push", f"third/{name}", "--name", name))


def assert_orphans_are_collected(race, inspector, first, second, required_files, advance_clock):
    """Assert that later pushes delete the orphaned parts of `race`, and lose none of `required_files`."""

    def verify_and_find_orphans():
        inspector.assert_files_are_archived(required_files)
        return inspector.find_orphaned_parts()

    third_user = InProcessUser(inspector.destination)
    heads = inspector.list_primary_heads()
    push_from_new_machine(third_user, heads)
    # Another thread of a suspended push may have held the lock of a local directory.
    if race.store == "local" and "until you `artsync trim`" in second.result.output:
        for head in heads:
            third_user("trim", head.name, "--yes")
    orphans = verify_and_find_orphans()
    assert orphans & inspector.listed_part_names == set()

    for participant in (first, second):
        if orphans and participant.command in PUSH_COMMANDS:
            print(f"{participant.name}, repeated:", participant.user("push", participant.run))
            orphans = verify_and_find_orphans()
    if not orphans:
        return
    # A head that releases its parts folder finds such uploads only by search.
    # They are deleted with the last dated copy.
    if race.store == "lagging_drive" and first.command == "rollback" and second.command in ("rm", "layout"):
        return

    advance_clock(8 * DAY_SECONDS)
    for head in heads:
        run = write_files(f"third/{head.name}", {"note": "", "DONE": ""})
        print("third, after 8 days:", third_user("push", run, "--name", head.name))
    assert verify_and_find_orphans() == set()


def run_race(race, step, drive, advance_clock):
    """Run and verify `race`, interrupted at write number `step`. Return False if there are not that many writes."""
    inspector = DestinationInspector(drive)
    first = Participant(inspector.destination, "first", race.first_command, step=4)
    second = Participant(inspector.destination, "second", race.second_command, step=5)
    original_files = set_up_scenario(race.scenario, first, second)
    dated_copy = next((head.name for head in inspector.list_heads() if head.role is ArchiveRole.DATED_COPY), None)
    assert bool(dated_copy) == (race.scenario == "dated_copy")
    if race.store == "lagging_drive":
        drive.store.indexed_at = dict.fromkeys(drive.store.indexed_at, -DAY_SECONDS)
        inspector.set_search_lag(DAY_SECONDS / 2)

    is_step = is_interleaving_point if race.interruption == "suspended" else is_visible_write
    first_arguments = first.prepare_command(race.scenario, dated_copy)
    first_process = first.user.start(*first_arguments, step=step, is_step=is_step)
    if first_process.result:
        assert first_process.result.status == 0, first_process.result.output
        return False
    if race.interruption == "killed":
        first_process.kill()
    snapshot = inspector.take_snapshot()
    second_arguments = second.prepare_command(race.scenario, dated_copy)
    second.result = second.user(*second_arguments, status=None)
    is_committed = any(is_removal_committed(head) for head in inspector.list_heads())
    first.result = first_process.finish()
    print(f"Step {step}\nfirst: {first.result}\nsecond: {second.result}")

    surviving_files = set() if is_archive_removed(first, second, is_committed) else original_files
    required_files = compute_required_files(surviving_files, first, second, snapshot)
    inspector.set_search_lag(0)
    inspector.assert_files_are_archived(required_files)

    # The reference list that a removed head leaves for its dated copies can be found only by search.
    output = first.result.output + second.result.output
    is_reference_list_missed = race.store == "lagging_drive" and "no list was found" in output
    if inspector.find_orphaned_parts() and not is_reference_list_missed:
        assert_orphans_are_collected(race, inspector, first, second, required_files, advance_clock)
    return True


def build_cases():
    """Return the races to run, each with its step. A step of None stands for every step."""
    races = []
    for values in itertools.product(STORES, SCENARIOS, COMMANDS, COMMANDS, INTERRUPTIONS):
        race = Race(*values)
        if race.scenario == "dated_copy" or "rm_copy" not in (race.first_command, race.second_command):
            races.append(race)
    if IS_EXHAUSTIVE:
        return [pytest.param(race, None, id="-".join(race)) for race in races]

    generator = random.Random(0)
    cases = []
    for race in generator.sample(races, SAMPLE_SIZE):
        step = generator.randrange(MAX_SAMPLED_STEP + 1)
        cases.append(pytest.param(race, step, id="-".join([*race, str(step)])))
    return cases


@pytest.mark.parametrize(("race", "sampled_step"), build_cases())
def test_interleaved_commands_lose_no_file_and_leave_no_orphan(request, monkeypatch, advance_clock, race, sampled_step):
    drive = None
    if race.store != "local":
        drive = request.getfixturevalue("drive")
        bypass_http(drive, monkeypatch)
    root_directory = Path.cwd()

    def run_isolated_race(step):
        working_directory = root_directory / str(step)
        working_directory.mkdir()
        monkeypatch.chdir(working_directory)
        was_interrupted = run_race(race, step, drive, advance_clock)
        if drive:
            drive.settings.list_lag_seconds = 0
            drive.store.delete(drive.get_file("artsync")["id"])
        return was_interrupted

    if sampled_step is None:
        for step in itertools.count():
            if not run_isolated_race(step):
                break
            gc.collect()
    else:
        # If the first command has fewer writes, interrupt it at its last.
        for step in range(sampled_step, -1, -1):
            if run_isolated_race(step):
                break
            gc.collect()
