"""A database and its journal are transferred together, and a snapshot has a consistent copy of an open database."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import InProcessClient, hash_files, make_run, make_torch_file, run_cli, wait_until, write_files

from artsync._context import create_null_progress
from artsync._errors import RefusedError

pytestmark = pytest.mark.single_pairing

# Each transaction moves one unit between two distant pages, so an inconsistent copy has a nonzero sum.
WRITER_SCRIPT = """
import sqlite3, sys, time
path, journal_mode = sys.argv[1:]
database = sqlite3.connect(path, timeout=60)
database.execute(f"pragma journal_mode = {journal_mode}")
database.execute("pragma synchronous = off")
database.execute("create table accounts (balance, padding)")
database.executemany("insert into accounts values (0, zeroblob(4000))", [()] * 400)
database.commit()
while True:
    database.execute("update accounts set balance = balance + 1 where rowid = 1")
    database.execute("update accounts set balance = balance - 1 where rowid = 400")
    database.commit()
    open("committed", "w").close()
    time.sleep(0.002)
"""
COMMIT_MARKER = Path("committed")


def insert_rows(database, row_count):
    database.execute("create table if not exists metrics (value)")
    database.executemany("insert into metrics values (?)", [("x" * 100,)] * row_count)
    database.commit()


def count_rows(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("select count(*) from metrics").fetchone()[0]


@pytest.fixture
def database(local_client):
    """Return an open connection to a database that was pushed with 20 rows that only its journal holds."""
    with closing(sqlite3.connect(make_run() / "log.db")) as connection:
        connection.execute("pragma journal_mode = wal")
        insert_rows(connection, 20)
        local_client.push("runs/run")
        yield connection


@pytest.fixture
def start_writer():
    """Return a function that starts WRITER_SCRIPT, waits for its first commit, and returns the process."""
    processes = []

    def start_process(path, journal_mode):
        write_files("run", {"ckpt-1.pt": make_torch_file()})
        process = subprocess.Popen([sys.executable, "-S", "-c", WRITER_SCRIPT, path, journal_mode])
        processes.append(process)
        wait_until(COMMIT_MARKER.exists)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def wait_for_new_transaction():
    for _ in range(2):  # The first marker may belong to a transaction that had already committed.
        COMMIT_MARKER.unlink()
        wait_until(COMMIT_MARKER.exists)


def count_archived_transactions(client, database_name):
    """Pull the run, assert that `database_name` is consistent, and return its number of transactions."""
    output_directory = Path(f"restored-{os.urandom(4).hex()}")
    client.pull("run", output_directory, detach=True)
    assert sorted(hash_files(output_directory)) == ["ckpt-1.pt", database_name]
    with closing(sqlite3.connect(output_directory / database_name)) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        cursor = database.execute("select count(*), sum(balance), max(balance) from accounts")
        row_count, total_balance, transaction_count = cursor.fetchone()
    assert row_count == 400
    assert total_balance == 0
    return transaction_count


@pytest.mark.also_as_node
def test_database_pushed_while_open_is_updated_after_close(first_user):
    run = make_run()
    with closing(sqlite3.connect(run / "mlflow.db")) as database:
        database.execute("pragma journal_mode = wal")
        insert_rows(database, 20)
        # A fork of this process would share the connection, so `first_user` cannot run this push.
        run_cli("push", run, "--to", first_user.destination, "--layout", first_user.settings["layout"])
        insert_rows(database, 500)

    first_user("push", run)
    first_user("pull", "run", "restored")

    assert count_rows("restored/mlflow.db") == 520
    assert first_user.list_archives() == ["run"]


@pytest.mark.also_as_node
def test_pull_does_not_restore_stale_journal_beside_newer_database(local_client, database):
    insert_rows(database, 500)
    database.close()

    with pytest.raises(RefusedError, match="differ"):
        local_client.pull("run", "runs/run")
    assert count_rows("runs/run/log.db") == 520


@pytest.mark.also_as_node
def test_pull_of_database_includes_its_journal(local_client, database):
    local_client.pull("run", "laptop/run", only=["*.db"])

    assert count_rows("laptop/run/log.db") == 20


@pytest.mark.also_as_node
def test_forced_pull_removes_stale_journal(local_client, database):
    local_client.pull("run", "laptop/run")
    insert_rows(database, 500)
    database.close()
    local_client.push("runs/run")

    local_client.pull("run", "laptop/run", force=True)

    assert count_rows("laptop/run/log.db") == 520


@pytest.mark.parametrize(
    ("database_name", "journal_mode", "layout"),
    [("mlflow.db", "delete", "parts"), ("mlflow.db", "wal", "whole"), ("study #1?", "wal", "parts")],
)
@pytest.mark.also_as_node
def test_each_snapshot_has_consistent_newer_database(local_client, start_writer, database_name, journal_mode, layout):
    local_client.settings["layout"] = layout
    process = start_writer(f"run/{database_name}", journal_mode)
    previous_count = 0
    for _ in range(3):
        local_client.push("run", snapshot=True)
        transaction_count = count_archived_transactions(local_client, database_name)
        assert transaction_count > previous_count
        previous_count = transaction_count
        wait_for_new_transaction()

    assert process.poll() is None
    assert not os.path.exists("run/.artsync/reading")


def test_snapshot_copy_of_database_drops_archived_journal(local_client, start_writer):
    process = start_writer("run/mlflow.db", "wal")
    process.kill()
    process.wait()
    local_client.push(write_files("run", {"DONE": ""}))
    assert "mlflow.db-wal" in local_client.restore_hashes()
    os.unlink("run/DONE")

    local_client.push("run", snapshot=True, prune=True)

    assert count_archived_transactions(local_client, "mlflow.db") > 0


@pytest.mark.also_as_node
def test_clean_removes_run_after_snapshot_copied_its_database(local_client, start_writer):
    process = start_writer("run/mlflow.db", "wal")
    process.kill()
    process.wait()
    write_files("run", {"DONE": ""})
    local_client.push("run", snapshot=True)
    local_client.push("run")

    assert not local_client.clean("run").unproved
    assert not os.path.exists("run")


@pytest.mark.also_as_node
def test_closed_database_is_archived_byte_for_byte(local_client):
    run = write_files("run", {"log": "1"})
    with closing(sqlite3.connect(run / "mlflow.db")) as database:
        database.execute("pragma journal_mode = wal")
        insert_rows(database, 1)
    expected = hash_files(run)

    local_client.push(run, snapshot=True)

    assert local_client.restore_hashes() == hash_files(run) == expected


def test_deferred_database_keeps_its_archived_journal(local_client):
    """SQLite cannot copy this file, and a preempted run's last push defers large files to a second version."""
    database_path = "logs/big.db"
    journal_path = "logs/big.db-wal"
    local_client.settings["layout"] = "parts"
    run = Path("run")
    write_files(run, {database_path: bytes(2**24) + b"1", journal_path: "old", "ckpt-1.pt": make_torch_file(1)})
    local_client.push(run, snapshot=True)
    old_hashes = local_client.restore_hashes()
    write_files(run, {database_path: bytes(2**24) + b"2", journal_path: "new", "ckpt-2.pt": make_torch_file(2)})
    matching_pairs = [(hashes[database_path], hashes[journal_path]) for hashes in (old_hashes, hash_files(run))]
    versions = []

    def record_version_before_upload(label):
        versions.append(InProcessClient(**local_client.settings).restore_hashes())
        return create_null_progress(label)

    local_client.progress = record_version_before_upload
    local_client.push(run, snapshot=True, from_trainer=True)

    assert "ckpt-2.pt" in versions[1]
    assert versions[1][database_path] == versions[0][database_path]
    for hashes in versions:
        assert (hashes[database_path], hashes[journal_path]) in matching_pairs
