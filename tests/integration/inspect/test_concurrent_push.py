"""A command that reads an archive starts again if a push replaces the head meanwhile."""

import pytest
from support import make_run, write_files

import artsync
from artsync._commands import compare, describe, listing
from artsync._repository.repository import Repository


def list_files(context):
    return "new.txt" in listing.list_archived_entries(context, context.repository.require_archive("run"), None)


def read_file(context):
    return b"".join(describe.read_archived_file(context, "run", "config.yaml")) == b"lr: 0.25\n"


def list_checkpoints(context):
    return describe.load_archived_catalog(context, "run").latest.step == 4


def show_config(context):
    return describe.describe_archive(context, "run").config == {"lr": 0.25}


def list_versions(context):
    return describe.list_archived_versions(context, "run")[0].step == 4


def compare_runs(context):
    runs, errors = compare.collect_compared_runs(context, ["run"])
    assert errors == []
    return runs[0].row.config == {"lr": 0.25}


@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.parametrize(
    "sees_new_version", [list_files, read_file, list_checkpoints, show_config, list_versions, compare_runs]
)
def test_read_is_repeated_on_the_new_head(local_client, monkeypatch, layout, sees_new_version):
    run = make_run()
    artsync.push(run, layout=layout)
    open_archive = Repository.open_archive

    def push_then_open(repository, head):
        monkeypatch.setattr(Repository, "open_archive", open_archive)
        make_run(steps=[4])
        write_files(run, {"new.txt": "new", "config.yaml": "lr: 0.25\n"})
        artsync.push(run, layout=layout)
        return open_archive(repository, head)

    monkeypatch.setattr(Repository, "open_archive", push_then_open)

    assert sees_new_version(local_client.create_context())
