"""`copy` finishes what a killed process left at the target, as every other commit does."""

from pathlib import Path

from support import InProcessClient, make_run, make_torch_file, write_files

from artsync._commands.copy import copy_archives
from artsync._destination import format_dated_name, parse_destination
from artsync._repository.object_metadata import encode_changes

FILE_BYTES = 200_000


def create_client(directory):
    directory.mkdir()
    return InProcessClient(to=parse_destination(str(directory), Path.cwd()), layout="parts")


def copy_all(source, target):
    return [result.action for result in copy_archives(source.create_context(), target.create_context(), [])]


def test_a_dated_copy_that_the_target_announced_is_finished_before_its_head_is_replaced(tmp_path):
    source = create_client(tmp_path / "source")
    target = create_client(tmp_path / "target")
    run = make_run(size=FILE_BYTES)
    source.push(run)
    assert copy_all(source, target) == ["created"]

    # This is the state after a kill between the announcement and the copy.
    repository = target.create_context().repository
    archive = repository.open_archive(repository.require_archive("run"))
    dated_name = format_dated_name(archive.name, int(archive.object_info.modified_time))
    archive.update_metadata(encode_changes(dated_copy_time=dated_name.split(".")[-2]))

    source.push(write_files(run, {"ckpt-4.pt": make_torch_file(4, FILE_BYTES)}))
    assert copy_all(source, target) == ["updated"]

    dated_copy = repository.open_archive(repository.require_archive(dated_name))
    assert dated_copy.get_version().id == archive.get_version().id
    assert dated_copy.find_unreadable_paths() == []
    primary = repository.open_archive(repository.require_archive("run"))
    assert [reference.name for reference in primary.part_index.external_references] == [dated_name]
