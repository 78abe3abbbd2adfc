"""Guarantees of the parts layout. Those that both layouts share are tested in the other modules."""

import bisect
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import pytest
from pairings import PARTS_PAIRINGS
from support import (
    MB,
    InProcessClient,
    append_text,
    corrupt_file,
    decrypt_if_encrypted,
    get_stored_name,
    hash_files,
    iterate_kill_steps,
    make_random_bytes,
    make_run,
    make_torch_file,
    run_and_kill_at,
    run_cli,
    run_cli_json,
    write_files,
)

from artsync._commands.move import move_archive
from artsync._commands.remove import remove_archive
from artsync._commands.trim import trim_archive
from artsync._commands.verify import verify_archive
from artsync._config import Config
from artsync._context import Context, create_null_progress
from artsync._errors import ArtsyncError, CorruptArchiveError
from artsync._state import StateCache

FILE_BYTES = 300_000  # Large enough for deduplication, and for a whole zip to be reused as a part.
MAX_HEAD_BYTES = 20_000
HOUR_SECONDS = 3600
MAX_KILL_STEPS = 63  # Every push in this module writes its head in fewer steps.

requires_unzip = pytest.mark.skipif(not shutil.which("unzip"), reason="unzip is not installed")


class LocalBackend:
    """Direct access to the files of a local destination."""

    def __init__(self, root):
        self.root = root
        self.client = InProcessClient(to=root, layout="parts")

    def list_files(self):
        """Return the file names, with unfinished uploads and without metadata sidecars."""
        paths = [path for path in self.root.rglob("*") if path.is_file() and not path.name.startswith(".artsync-")]
        return sorted(str(path.relative_to(self.root)).removesuffix(".age") for path in paths)

    def list_directories(self):
        return sorted(str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_dir())

    def get_used_bytes(self):
        return sum((self.root / name).stat().st_size for name in self.list_files())

    def read_file(self, name):
        return decrypt_if_encrypted((self.root / get_stored_name(name)).read_bytes())

    def get_file_id(self, name):
        return self.client.create_context().store.stat(name).id

    def replace_file(self, name, content):
        (self.root / name).unlink()
        (self.root / name).write_bytes(content)

    def create_file(self, name, content):
        write_files(self.root, {name: content})

    def rename_file(self, name, new_basename):
        path = self.root / name
        path.rename(path.with_name(new_basename))

    def delete_file(self, name):
        (self.root / name).unlink()

    def trash_file(self, name):
        (self.root / name).rename(self.root.with_name("trashed"))

    def enable_search_lag(self):
        """Do nothing, because a local listing is always consistent."""


class DriveBackend:
    """Direct access to the files of the fake Drive."""

    def __init__(self, drive):
        self.drive = drive
        self.client = InProcessClient(layout="parts")

    def list_files(self):
        return [path.removeprefix("artsync/").removesuffix(".age") for path in self.drive.list_paths()]

    def list_directories(self):
        return [path.removeprefix("artsync/") for path in self.drive.list_paths(folders=True) if path != "artsync"]

    def get_used_bytes(self):
        return self.drive.store.get_used_bytes()

    def read_file(self, name):
        return decrypt_if_encrypted(self.drive.get_blob_path(f"artsync/{get_stored_name(name)}").read_bytes())

    def get_file_id(self, name):
        return self.drive.get_file(f"artsync/{name}")["id"]

    def replace_file(self, name, content):
        self.drive.update_file(f"artsync/{name}", content)

    def create_file(self, name, content):
        self.drive.create_file(name, content, self.drive.get_file("artsync"))

    def rename_file(self, name, new_basename):
        self.drive.update_file(f"artsync/{name}", name=new_basename)

    def delete_file(self, name):
        self.drive.store.delete(self.get_file_id(name))

    def trash_file(self, name):
        self.drive.update_file(f"artsync/{name}", trashed=True)

    def enable_search_lag(self):
        """Hide every file that is created after this call from searches."""
        self.drive.store.indexed_at.update(dict.fromkeys(self.drive.store.indexed_at, -HOUR_SECONDS))
        self.drive.settings.list_lag_seconds = HOUR_SECONDS / 2


class SecondMachineClient(InProcessClient):
    """A client with a separate state cache."""

    def create_context(self):
        state = StateCache(Path("second-machine-state").absolute())
        return Context(Config(**self.settings), state, self.clock, self.progress)


@pytest.fixture(params=PARTS_PAIRINGS)
def pairing(request):
    return request.param.split("-")


@pytest.fixture
def backend(request, pairing):
    if pairing[0] == "local_client":
        return LocalBackend(request.getfixturevalue("local_destination"))
    return DriveBackend(request.getfixturevalue("drive"))


@pytest.fixture
def client(backend):
    return backend.client


@pytest.fixture
def second_client(client):
    # The clients of one process share a connection pool if their `transfers` are equal.
    return SecondMachineClient(**client.settings, transfers=7)


@pytest.fixture
def drive_requests(drive):
    """Return a list that receives each request to the fake Drive, in order of arrival."""
    requests = []
    take_fault = drive.server.take_fault

    def record_request(request):
        requests.append(request)
        return take_fault(request)

    drive.server.take_fault = record_request
    return requests


def copy_client(client, layout):
    return InProcessClient(**client.settings | {"layout": layout})


def read_manifest(backend, name="run.zip"):
    with zipfile.ZipFile(io.BytesIO(backend.read_file(name))) as archive:
        return json.loads(archive.read(archive.namelist()[-1]))


def list_current_parts(backend, name="run.zip"):
    return [part["name"] for part in read_manifest(backend, name).get("parts", ())]


def list_referenced_parts(backend, name):
    """Return the names of the current and the retained parts of the head `name`."""
    manifest = read_manifest(backend, name)
    return [part["name"] for part in (*manifest.get("parts", ()), *manifest.get("retired", ()))]


def hash_archived_files(backend, name):
    """Return the hash of each file of the archive `name`, read with zipfile alone."""
    manifest = read_manifest(backend, name)
    hashes = {}
    for entry in manifest["entries"]:
        if entry["type"] != "file":
            continue
        zip_name = manifest["parts"][entry["part"]]["name"] if "part" in entry else name
        with zipfile.ZipFile(io.BytesIO(backend.read_file(zip_name))) as archive:
            prefix = archive.namelist()[0].partition("/")[0]
            content = archive.read(f"{prefix}/{entry.get('from', entry['path'])}")
        hashes[entry["path"]] = hashlib.sha256(content).hexdigest()
    return {path: digest for path, digest in hashes.items() if not path.startswith(".artsync/")}


def find_part(backend, hint):
    [part_name] = [name for name in backend.list_files() if f"-{hint}-" in name]
    return part_name


def assert_no_orphans(backend, prefix=""):
    """Assert that `prefix` holds only heads and their parts, and that no current part is missing."""
    files = [name for name in backend.list_files() if name.startswith(prefix)]
    heads = [name for name in files if ".parts-" not in name and name.endswith(".zip")]
    current_parts = set()
    referenced_basenames = set()
    for head in heads:
        current_parts.update(list_current_parts(backend, head))
        referenced_basenames.update(map(os.path.basename, list_referenced_parts(backend, head)))
    parts = {name for name in files if os.path.basename(name) in referenced_basenames}
    directories = [name for name in backend.list_directories() if name.startswith(prefix)]
    internal_directories = [name for name in directories if re.search(r"\.parts-|drafts", name)]

    assert current_parts <= parts
    assert files == sorted({*heads, *parts})
    assert internal_directories == sorted({os.path.dirname(part) for part in parts})


def find_problems(client, name="run"):
    context = client.create_context()
    return verify_archive(context, context.repository.require_archive(name), deep=False).problems


def rotate_checkpoint(run, new_step, old_step, size=2000):
    write_files(run, {f"ckpt-{new_step}.pt": make_torch_file(new_step, size)})
    (run / f"ckpt-{old_step}.pt").unlink()
    return run


def call_during_transfer(client, action):
    """Call `action` at the first progress report of `client`. Return a list that holds `action` until then."""
    pending_actions = [action]
    lock = threading.Lock()

    def report_progress(transferred_bytes, total_bytes):
        with lock:
            if pending_actions:
                pending_actions.pop()()

    client.progress = lambda label: nullcontext(report_progress)
    return pending_actions


# Restoring without artsync


def restore_with_unzip(backend):
    files = {name: backend.read_file(name) for name in backend.list_files()}
    directory = write_files(f"download-{os.urandom(4).hex()}", files)
    script = "unzip -p run.zip '*/.artsync/RESTORE.txt' > restore.sh && sh -e restore.sh"
    subprocess.run(script, shell=True, cwd=directory, check=True, stdin=subprocess.DEVNULL, capture_output=True)
    return directory / "run"


def describe_tree(root):
    """Return the file hashes under `root`, and all of its paths, directories included."""
    paths = sorted(str(path.relative_to(root)) for path in root.rglob("*") if ".artsync" not in path.parts)
    return hash_files(root), paths


@requires_unzip
@pytest.mark.single_pairing
def test_unzip_restores_run_with_copies_renames_and_rotation(backend, client):
    special_name = "odd [*?] \\ 'name"
    run = make_run(size=FILE_BYTES)
    write_files(run, {f"plots/{index}.png": make_random_bytes(40_000, index) for index in range(10)})
    write_files(run, {special_name: make_random_bytes(FILE_BYTES, 77)})
    (run / "empty").mkdir()
    (run / "latest").symlink_to("ckpt-3.pt")

    def push_and_check_restore(max_data_bytes):
        assert client.push(run).bytes_sent < max_data_bytes + MAX_HEAD_BYTES
        assert describe_tree(restore_with_unzip(backend)) == describe_tree(run)

    shutil.copy(run / "ckpt-3.pt", run / "last.pt")
    push_and_check_restore(4 * FILE_BYTES + 400_000)

    (run / "last.pt").rename(run / "best.pt")
    rotate_checkpoint(run, 4, 1, FILE_BYTES)
    shutil.copy(run / "ckpt-4.pt", run / "last.pt")
    push_and_check_restore(FILE_BYTES + 256_000)

    os.link(run / "ckpt-2.pt", run / "plots/linked.bin")
    (run / special_name).rename(run / "-final")
    (run / "plots/0.png").unlink()
    client.push(run, prune=True)
    (run / "-final").rename(run / "was final")
    write_files(run, {special_name: "now small"})
    client.push(run, prune=True)
    push_and_check_restore(0)


@requires_unzip
def test_unzip_restores_run_whose_first_part_is_a_converted_whole_zip(backend, client):
    """That part holds symlinks and directories whose paths have since changed type."""
    run = make_run(size=FILE_BYTES)
    write_files(run, {"was-directory/a": "a", "was-file": "b", "deleted/deep/c": "c", "target/d": "d"})
    (run / "last.pt").symlink_to("ckpt-1.pt")
    (run / "was-link").symlink_to("target")
    copy_client(client, "whole").push(run)
    for name in ("last.pt", "was-link", "was-file"):
        (run / name).unlink()
    for name in ("was-directory", "deleted"):
        shutil.rmtree(run / name)
    write_files(run, {"was-directory": "e", "was-file/f": "f", "was-link/d": "differs from target/d"})
    shutil.copy(run / "ckpt-3.pt", run / "last.pt")

    assert client.push(run, prune=True).bytes_sent < MAX_HEAD_BYTES
    assert describe_tree(restore_with_unzip(backend)) == describe_tree(run)


def test_small_files_are_bundled_and_ls_shows_one_archive(backend, client):
    run = write_files(make_run(), {f"samples/{index}.bin": make_random_bytes(4000, index) for index in range(300)})
    client.push(run)

    assert len(list_current_parts(backend)) == 4
    assert len(backend.read_file("run.zip")) < 200_000
    assert [(row["name"], row["size"]) for row in run_cli_json("ls")] == [("run.zip", backend.get_used_bytes())]


# Deleting parts


def test_rotation_frees_storage_immediately(backend, client):
    backend.enable_search_lag()
    run = make_run(size=FILE_BYTES)
    client.push(run)
    for step in (4, 5):
        rotate_checkpoint(run, step, step - 3, FILE_BYTES)
        assert client.push(run).bytes_sent < FILE_BYTES + MAX_HEAD_BYTES
        # On Drive, this includes the trash and pinned revisions.
        assert backend.get_used_bytes() < 3 * FILE_BYTES + MAX_HEAD_BYTES
    assert_no_orphans(backend)
    assert client.restore_hashes() == hash_files(run)


@pytest.mark.single_pairing
def test_parts_of_dated_copy_are_retained_until_it_is_removed(backend, client):
    backend.enable_search_lag()
    run = make_run()
    client.push(run)
    original_hashes = hash_files(run)
    client.pull("run", "fork")
    client.push(write_files("fork", {"ckpt-1.pt": make_torch_file(99)}), name="run.zip")
    [dated_copy] = [name for name in backend.list_files() if name.startswith("run.2")]

    for step in (4, 5, 6, 7):
        client.push(rotate_checkpoint(Path("fork"), step, step - 3))
    trim_archive(client.create_context(), "run", 1, dry_run=False)
    assert_no_orphans(backend)
    copy_client(client, "whole").push("fork")
    assert client.restore_hashes(dated_copy) == original_hashes

    remove_archive(client.create_context(), dated_copy, permanently=True, dry_run=False)
    assert backend.list_files() == ["run.zip"]


def test_rotation_deletes_parts_after_mv(backend, client):
    run = make_run()
    client.push(run)
    move_archive(client.create_context(), "run", "ex/renamed")
    client.push(rotate_checkpoint(run, 4, 1))

    assert len([name for name in backend.list_files() if "-ckpt-" in name]) == 3
    assert_no_orphans(backend)


@pytest.mark.parametrize("fault", ["trash", "delete", "replace"])
def test_lost_part_fails_verify_blocks_clean_and_is_uploaded_again(backend, client, fault):
    run = make_run(size=FILE_BYTES)
    original_hashes = hash_files(run)
    client.sync()

    def destroy_part(hint):
        part_name = find_part(backend, hint)
        if fault == "trash":
            backend.trash_file(part_name)
        elif fault == "delete":
            backend.delete_file(part_name)
        else:
            backend.replace_file(part_name, backend.read_file(part_name)[::-1])

    destroy_part("ckpt-1.pt")
    assert FILE_BYTES < client.sync()["run"].bytes_sent < FILE_BYTES + MAX_HEAD_BYTES

    destroy_part("ckpt-1.pt")
    assert client.clean(run, keep_last=1).unproved.keys() == {"ckpt-1.pt"}
    assert hash_files(run).keys() == original_hashes.keys() - {"ckpt-2.pt"}
    assert find_problems(client)[1:] == ["ckpt-1.pt is damaged"]
    assert FILE_BYTES < client.sync()["run"].bytes_sent < FILE_BYTES + MAX_HEAD_BYTES
    assert find_problems(client) == []
    assert client.restore_hashes() == original_hashes
    assert client.sync_actions() == {"run": "unchanged"}
    assert_no_orphans(backend)

    destroy_part("ckpt-2.pt")
    write_files(run, {"ckpt-4.pt": make_torch_file(4)})
    with pytest.raises(CorruptArchiveError, match=r"(?s)not on disk either.*ckpt-2\.pt"):
        client.push(run)
    client.pull("run", "newest", checkpoint=4)


def test_silently_corrupted_part_is_uploaded_again_after_verify(local_destination):
    backend = LocalBackend(local_destination)
    run = make_run()
    backend.client.sync()
    corrupt_file(local_destination / find_part(backend, "ckpt-1.pt"), 500)

    assert find_problems(backend.client)
    assert backend.client.sync_actions() == {"run": "updated"}
    assert find_problems(backend.client) == []
    assert backend.client.restore_hashes() == hash_files(run)


# Killed pushes. Each prepare_ function returns the hashes that the archive holds before the push.


def prepare_first_push(client, run, name):
    return None


def prepare_rotation(client, run, name):
    client.push(run, name=name)
    archived_hashes = hash_files(run)
    rotate_checkpoint(run, 3, 1)
    return archived_hashes


def prepare_conversion_to_parts(client, run, name):
    write_files(run, {"data": make_random_bytes(FILE_BYTES)})
    return prepare_rotation(copy_client(client, "whole"), run, name)


def prepare_conversion_to_whole(client, run, name):
    copy_client(client, "parts").push(run, name=name)
    client.settings["layout"] = "whole"
    return hash_files(run)


@pytest.mark.parametrize(
    "prepare",
    [prepare_first_push, prepare_rotation, prepare_conversion_to_parts, prepare_conversion_to_whole],
    ids=["first_push", "rotation", "to_parts", "to_whole"],
)
@pytest.mark.alternate_encryption
def test_push_killed_at_any_step_loses_no_file_and_leaves_no_orphan(backend, client, prepare):
    """A checkpoint changes after every second kill, which makes some of the uploaded parts obsolete."""
    backend.enable_search_lag()
    for step in iterate_kill_steps(5 if prepare is prepare_rotation else 7):
        run = make_run(f"runs/{step}", steps=(1, 2))
        name = f"{step}/run.zip"
        hashes_before = prepare(client, run, name)

        was_killed = run_and_kill_at(step, partial(client.push, run, name=name))

        hashes_after = hash_archived_files(backend, name) if name in backend.list_files() else None
        if was_killed:
            assert hashes_after in (hashes_before, hash_files(run))
        else:
            assert hashes_after == hash_files(run)
        if step % 2:
            latest_checkpoint = max(path.name for path in run.glob("ckpt-*"))
            write_files(run, {latest_checkpoint: make_torch_file(step + 100)})
        client.push(run, name=name)
        assert hash_archived_files(backend, name) == hash_files(run)
        assert_no_orphans(backend, f"{step}/")
        if not was_killed:
            break
    assert step > 5


def test_parts_of_killed_push_are_retained_if_its_head_was_renamed(local_destination):
    backend = LocalBackend(local_destination)
    client = backend.client
    run = Path("runs/run")
    was_killed_by_step = {}

    def has_head_after_kill(step):
        shutil.rmtree(local_destination, ignore_errors=True)
        shutil.rmtree("runs", ignore_errors=True)
        was_killed_by_step[step] = run_and_kill_at(step, partial(client.push, make_run()))
        return "run.zip" in backend.list_files()

    step = bisect.bisect_left(range(MAX_KILL_STEPS), True, key=has_head_after_kill)
    while not has_head_after_kill(step):  # The step count varies with thread scheduling.
        assert was_killed_by_step[step]
        step += 1
    assert was_killed_by_step[step]
    backend.rename_file("run.zip", "first.zip")
    original_hashes = hash_files(run)

    client.push(rotate_checkpoint(run, 4, 1))
    client.push(rotate_checkpoint(run, 5, 2))

    assert client.restore_hashes("first") == original_hashes
    assert client.restore_hashes() == hash_files(run)


def test_trim_deletes_parts_of_abandoned_push_after_one_week(backend, client):
    run = make_run()
    client.push(run)

    def fail_during_head_upload(transferred_bytes, total_bytes):
        # Two concurrent uploads precede the head: the new part, and the old head's copy for the history.
        if sum(name.endswith(".zip") for name in backend.list_files()) == 6:
            raise ArtsyncError("Injected failure.")

    client.progress = lambda label: nullcontext(fail_during_head_upload)
    client.settings["limit_rate"] = 300  # Progress is reported after each block, so the head must span several.
    write_files(run, {"ckpt-4.pt": make_torch_file(4)})
    with pytest.raises(ArtsyncError, match="Injected failure"):
        client.push(run)
    client.progress = create_null_progress
    client.settings["limit_rate"] = 0

    for day_count in (6, 8):
        assert len(backend.list_files()) == 6
        client.clock.offset_seconds = day_count * 24 * HOUR_SECONDS
        trim_archive(client.create_context(), "run", 3, dry_run=False)
    assert_no_orphans(backend)


@pytest.mark.single_pairing
def test_next_machine_completes_pending_deletions_of_killed_push(backend, client, switch_home):
    was_killed_by_step = {}

    def has_new_head_after_kill(step):
        run = make_run(f"runs/{step}/run")
        name = f"{step}/run.zip"
        client.push(run, name=name)
        hashes_before = hash_files(run)
        rotate_checkpoint(run, 4, 1)
        was_killed_by_step[step] = run_and_kill_at(step, partial(client.push, run, name=name))
        hashes_after = hash_archived_files(backend, name)
        assert hashes_after in (hashes_before, hash_files(run))
        return hashes_after != hashes_before

    step = bisect.bisect_left(range(MAX_KILL_STEPS), True, key=has_new_head_after_kill)
    run = Path(f"runs/{step}/run")
    name = f"{step}/run.zip"
    assert was_killed_by_step[step]
    assert any(path.startswith(f"{step}/") and "-ckpt-1.pt-" in path for path in backend.list_files())

    shutil.rmtree(run)
    switch_home()
    client.pull(name, run, resume=True)
    client.push(write_files(run, {"ckpt-5.pt": make_torch_file(5)}))

    assert_no_orphans(backend, f"{step}/")
    assert find_problems(client, name) == []


def test_whole_zip_converted_to_part_is_not_mistaken_for_renamed_archive(local_destination):
    backend = LocalBackend(local_destination)
    run = make_run(size=FILE_BYTES)
    InProcessClient(to=local_destination).push(run)
    backend.client.pull("run", "other/run")
    backend.client.push("other/run")
    part_name = find_part(backend, "whole")
    part_content = backend.read_file(part_name)
    backend.rename_file("run.zip", "old.zip")

    result = backend.client.push(write_files(run, {"notes": "new"}))

    assert result.name == "run.zip"
    assert backend.read_file(part_name) == part_content


# Concurrent operations


def test_push_retried_after_conflict_uploads_its_parts_once(backend, client, second_client):
    run = make_run()
    client.push(run)
    second_client.pull("run", "other/run")
    backend.enable_search_lag()
    write_files("other/run", {"eval/scores.bin": make_random_bytes(FILE_BYTES, 5)})
    pending_actions = call_during_transfer(client, partial(second_client.push, "other/run"))

    result = client.push(rotate_checkpoint(run, 4, 1, FILE_BYTES))

    assert result.bytes_sent < FILE_BYTES + 2 * MAX_HEAD_BYTES
    assert pending_actions == []
    assert client.restore_hashes() == hash_files(run) | {"eval/scores.bin": hash_files("other/run")["eval/scores.bin"]}
    assert_no_orphans(backend)


def test_concurrent_writes_of_one_checkpoint_create_conflict_copy(backend, client, second_client):
    run = make_run()
    other_run = Path("other/run")
    client.push(run)
    second_client.pull("run", other_run)
    backend.enable_search_lag()
    call_during_transfer(client, lambda: second_client.push(write_files(other_run, {"ckpt-4.pt": make_torch_file(44)})))

    conflict_copy = client.push(rotate_checkpoint(run, 4, 1, FILE_BYTES), snapshot=True).name

    assert [name for name in backend.list_files() if name.startswith("run.2") and "/" not in name] == [conflict_copy]
    assert client.restore_hashes() == hash_files(other_run)
    assert client.restore_hashes(conflict_copy) == hash_files(run)
    assert_no_orphans(backend)


def test_concurrent_push_processes_lose_no_file(backend, client, spawn_cli, tmp_path):
    run = make_run()
    other_run = Path("other/run")
    client.push(run)
    client.pull("run", other_run)
    write_files(run, {"ckpt-4.pt": make_torch_file(4, FILE_BYTES)})
    write_files(other_run, {"eval/scores.bin": make_random_bytes(FILE_BYTES)})
    other_environment = os.environ | {"HOME": str(tmp_path / "other-home")}

    processes = [spawn_cli("push", run), spawn_cli("push", other_run, env=other_environment)]

    assert [process.wait() for process in processes] == [0, 0]
    assert client.restore_hashes() == hash_files(run) | hash_files(other_run)
    assert_no_orphans(backend)


def test_pull_during_rotation_restores_newer_version(client, second_client):
    run = make_run()
    client.push(run)

    def rotate_after_head_is_read(label):
        if (run / "ckpt-1.pt").exists():
            client.push(rotate_checkpoint(run, 4, 1))
        return create_null_progress(label)

    second_client.progress = rotate_after_head_is_read
    second_client.pull("run", "other/run")

    assert hash_files("other/run") == hash_files(run)
    assert find_problems(client) == []
    assert second_client.push("other/run").action == "unchanged"


@pytest.mark.parametrize("download_count", [2, 5])
@pytest.mark.default_cases("5")
def test_rotation_between_downloads_does_not_corrupt_pull(drive, download_count):
    client = InProcessClient(layout="parts")
    second_client = SecondMachineClient(transfers=1)
    run = make_run(size=FILE_BYTES)
    client.push(run)

    def rotate_and_push():
        rotate_checkpoint(run, 4, 2)
        rotate_checkpoint(run, 5, 3)
        client.push(run)

    drive.set_faults({"on": "download", "skip": download_count, "before": rotate_and_push})
    second_client.pull("run", "other/run")

    assert hash_files("other/run").items() >= hash_files(run).items()
    assert find_problems(client) == []
    second_client.push(write_files("other/run", {"notes": "x"}))
    assert client.restore_hashes() == hash_files(run) | {"notes": hash_files("other/run")["notes"]}


def test_rotation_during_verify_is_not_reported_as_damage(drive):
    client = InProcessClient(layout="parts")
    run = make_run()
    client.push(run)
    drive.set_faults({"on": "download", "after": lambda: client.push(rotate_checkpoint(run, 4, 1))})

    assert find_problems(SecondMachineClient()) == []
    assert drive.stats["faults"] == 1


def test_checkpoint_rewritten_during_push_repeats_only_its_own_part(backend, client):
    run = make_run(steps=(1, 2, 3, 4), size=FILE_BYTES)
    new_files = {"ckpt-4.pt": make_torch_file(44, FILE_BYTES)}
    pending_actions = call_during_transfer(client, partial(write_files, run, new_files))

    assert client.push(run).bytes_sent < 5 * FILE_BYTES + 2 * MAX_HEAD_BYTES
    assert pending_actions == []
    assert client.restore_hashes() == hash_files(run)
    assert_no_orphans(backend)


# Choosing a layout


def test_layout_conversions_preserve_url_and_offloaded_files(backend, client):
    whole_zip_client = copy_client(client, "whole")
    default_layout_client = copy_client(client, None)
    run = make_run(size=FILE_BYTES)
    url = whole_zip_client.push(run).url
    original_hashes = hash_files(run)
    whole_zip_client.clean(run, keep_last=1)

    result = client.push(write_files(run, {"ckpt-4.pt": make_torch_file(4, FILE_BYTES)}))
    assert result.url == url
    assert result.bytes_sent < FILE_BYTES + MAX_HEAD_BYTES
    assert len(list_current_parts(backend)) == 2

    assert default_layout_client.push(write_files(run, {"notes": "hi"})).bytes_sent < MAX_HEAD_BYTES
    assert client.list_archives() == ["run.zip"]
    assert client.restore_hashes() == original_hashes | hash_files(run)

    assert whole_zip_client.push(run).url == url
    assert backend.list_files() == ["run.zip"]
    assert backend.list_directories() == []
    assert read_manifest(backend)["format"] == 1
    assert backend.get_used_bytes() < 4 * FILE_BYTES + MAX_HEAD_BYTES
    assert client.restore_hashes() == original_hashes | hash_files(run)


def test_large_redundant_upload_suggests_parts_layout(client):
    client.settings["layout"] = None
    run = make_run(steps=(1,), size=11 * MB)
    assert "--layout" not in client.push(run).reason

    result = run_cli("push", write_files(run, {"notes": "hi"}))
    assert "11.0 MB of it was there already, and --layout parts" in result.stdout


def test_init_documents_layout_setting(local_destination):
    result = run_cli("init")

    assert "layout = parts" in result.stdout + result.stderr
    [config_path] = Path("..").rglob("*.ini")
    assert "; parts: only what changed" in config_path.read_text()


# Reads, requests and bytes


def get_process_read_bytes():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_push_reads_each_file_once(local_destination):
    """A local store reads back each upload, and the CRC check of a small latest checkpoint adds one read."""
    client = InProcessClient(to=local_destination, layout="parts")
    checkpoint_bytes = 5 * MB
    client.push(make_run("runs/warm-up"))
    run = make_run(size=checkpoint_bytes)

    def push_and_count_reads():
        bytes_before = get_process_read_bytes()
        client.push(run)
        return round((get_process_read_bytes() - bytes_before) / checkpoint_bytes)

    assert push_and_count_reads() == 3 * 2 + 1
    append_text(run / "train.log", "more")
    assert push_and_count_reads() == 0
    write_files(run, {"ckpt-4.pt": make_torch_file(4, checkpoint_bytes)})
    assert push_and_count_reads() == 2 + 1
    shutil.copy(run / "ckpt-4.pt", run / "last.pt")
    assert push_and_count_reads() == 1 + 1


def test_small_change_uses_few_requests_and_bytes(drive):
    client = InProcessClient(layout="parts")
    run = make_run(steps=range(1, 25), size=FILE_BYTES // 3)
    client.push(run)
    for name in ("before-clean", "after-clean"):
        drive.stats.clear()
        client.push(write_files(run, {name: "hi"}))
        assert drive.stats["requests"] <= 20
        assert drive.stats["bytes_up"] + drive.stats["bytes_down"] < 2 * MAX_HEAD_BYTES
        client.clean(run, keep_last=1)


def test_request_count_is_independent_of_unchanged_run_count(drive):
    client = InProcessClient(layout="parts")
    request_counts = []
    for run_indexes in (range(4), range(4, 12)):
        for index in run_indexes:
            make_run(f"runs/{index}", steps=(1, 2))
        client.sync()
        drive.stats.clear()
        assert set(client.sync_actions().values()) == {"unchanged"}
        request_counts.append(drive.stats["requests"])
    assert request_counts[0] == request_counts[1] <= 5


def test_pull_requests_part_metadata_concurrently_and_once(drive, drive_requests):
    client = InProcessClient(layout="parts")
    client.push(make_run(steps=range(1, 13)))
    part_ids = [part["id"] for part in read_manifest(DriveBackend(drive))["parts"]]
    barrier = threading.Barrier(len(part_ids) + 1, timeout=60)  # The search for the parts' folder also waits.
    get_faults = [{"on": "get", "path": part_id, "before": barrier.wait} for part_id in part_ids]
    drive.set_faults(*get_faults, {"on": "list", "skip": 3, "before": barrier.wait})

    drive_requests.clear()
    client.pull("run", "restored/run")
    kinds = [request.kind for request in drive_requests]
    kinds_after_head = kinds[kinds.index("download") + 1 :]
    assert sorted(kinds_after_head[:13]) == ["get"] * 12 + ["list"]
    assert kinds_after_head[13:] == ["download"] * 12
    assert not barrier.broken

    drive_requests.clear()
    client.pull("run", "partial/run", checkpoint=12)
    part_requests = [request for request in drive_requests if request.path.rpartition("/")[2] in part_ids]
    assert [request.kind for request in part_requests] == ["get", "download"]


# Untrusted heads


def edit_manifest(backend, edit):
    """Replace run.zip with a head whose manifest `edit` has modified in place."""
    manifest = read_manifest(backend)
    edit(manifest)
    source = io.BytesIO(backend.read_file("run.zip"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(source) as old_head, zipfile.ZipFile(buffer, "w") as new_head:
        *members, manifest_member = old_head.infolist()
        for member in members:
            new_head.writestr(member, old_head.read(member))
        new_head.writestr(manifest_member, json.dumps(manifest))
    backend.replace_file("run.zip", buffer.getvalue())


def make_part_edit(**fields):
    return lambda manifest: manifest["parts"][0].update(fields)


def make_part_name_edit(template):
    return lambda manifest: manifest["parts"][0].update(name=template.format(manifest["parts"][0]["name"]))


INVALID_MANIFEST_EDITS = {
    "traversal in key": lambda manifest: manifest.update(parts_key="x/../../outside"),
    "empty key": lambda manifest: manifest.update(parts_key=""),
    "traversal in name": make_part_name_edit("../{}"),
    "absolute name": make_part_name_edit("/{}"),
    "name of an archive": make_part_edit(name="other.zip"),
    "directory of another key": make_part_edit(name="other.parts-00000000/000001-a-0123456789.zip"),
    "shell syntax in name": make_part_name_edit("{};true"),
    "traversal in stale path": make_part_edit(stale=["../../outside"]),
    "size is a string": make_part_edit(size="1"),
    "traversal in source": lambda manifest: manifest["entries"][-1].update({"from": "../outside"}),
    "part index out of range": lambda manifest: manifest["entries"][-1].update(part=9),
    "no parts": lambda manifest: manifest.pop("parts"),
    "traversal in dated copy": lambda manifest: manifest.update(copies=[{"name": "../outside.zip", "id": ""}]),
    "negative generation": lambda manifest: manifest.update(generation=-5),
}


@pytest.mark.parametrize("edit", INVALID_MANIFEST_EDITS.values(), ids=INVALID_MANIFEST_EDITS)
def test_malformed_head_is_reported_as_corrupt(local_destination, edit):
    backend = LocalBackend(local_destination)
    backend.client.push(make_run())
    edit_manifest(backend, edit)

    with pytest.raises(CorruptArchiveError, match="manifest cannot be read"):
        backend.client.pull("run", "restored")
    assert not os.path.exists("restored")


def reference_unrelated_file(backend, manifest):
    part = manifest["parts"][0]
    backend.delete_file(part["name"])
    part["id"] = backend.get_file_id("thesis.pdf")


def reference_foreign_part_id(backend, manifest):
    foreign_part = read_manifest(backend, "foreign.zip")["parts"][0]
    part = manifest["parts"][0]
    name = f"{os.path.dirname(part['name'])}/{os.path.basename(foreign_part['name'])}"
    part.update(foreign_part, name=name)


def reference_foreign_parts(backend, manifest):
    foreign_manifest = read_manifest(backend, "foreign.zip")
    manifest.update(parts=foreign_manifest["parts"], parts_key=foreign_manifest["parts_key"])


def release_foreign_files(backend, manifest):
    directory = os.path.dirname(manifest["parts"][0]["name"])
    first_part, second_part, _ = read_manifest(backend, "foreign.zip")["parts"]
    manifest["released"] = {
        first_part["name"]: first_part["id"],
        f"{directory}/{os.path.basename(second_part['name'])}": second_part["id"],
        f"{directory}/000001-thesis-0123456789.zip": backend.get_file_id("thesis.pdf"),
        "thesis.pdf": backend.get_file_id("thesis.pdf"),
    }


def reference_path_as_id(backend, manifest):
    part = manifest["parts"][0]
    backend.delete_file(part["name"])
    part["id"] = f"x/../{backend.get_file_id('thesis.pdf')}"


@pytest.mark.parametrize(
    ("edit", "command"),
    [
        (reference_unrelated_file, "push"),
        (reference_unrelated_file, "rm"),
        (reference_path_as_id, "rm"),
        (release_foreign_files, "push"),
        (reference_foreign_part_id, "push"),
        (reference_foreign_part_id, "rm"),
        *((reference_foreign_parts, command) for command in ("push", "trim", "mv", "rm")),
    ],
)
def test_edited_head_cannot_cause_deletion_of_foreign_files(backend, client, edit, command):
    client.push(make_run("runs/foreign"))
    backend.create_file("thesis.pdf", b"unrelated content")
    foreign_files = {name: backend.read_file(name) for name in backend.list_files()}
    client.push(make_run())
    edit_manifest(backend, partial(edit, backend))
    with suppress(ArtsyncError):
        client.pull("run", "new/run")

    if command == "mv":
        move_archive(client.create_context(), "run", "moved")
    if command == "trim":
        trim_archive(client.create_context(), "run", 1, dry_run=False)
    elif command == "rm":
        remove_archive(client.create_context(), "run", permanently=True, dry_run=False)
    else:
        for checkpoint in Path("new/run").glob("ckpt-*"):
            checkpoint.unlink()
        write_files("new/run", {"ckpt-9.pt": make_torch_file(9)})
        assert client.push("new/run", prune=True).action == "updated"

    assert foreign_files.keys() <= set(backend.list_files())
    assert {name: backend.read_file(name) for name in foreign_files} == foreign_files
