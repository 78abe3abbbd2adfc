"""The commands with an S3 destination, in both layouts."""

import io
import os
import signal
import sys
import zipfile
from pathlib import Path

import pytest
from buckets.gateway import make_error_response
from support import append_text, hash_files, make_run, make_torch_file, wait_until, write_files
from users import User

both_layouts = pytest.mark.parametrize("layout", ["whole", "parts"])


@both_layouts
@pytest.mark.default_cases("parts")
def test_run_lifecycle_from_push_to_removal(bucket, gateway, layout):
    first_user = User(bucket, layout=layout)
    second_user = User(bucket)
    run = make_run()
    first_user("push", run)
    append_text(run / "train.log", "more\n")
    first_user("sync", "runs")
    original_hashes = hash_files(run)
    downloaded_zip = zipfile.ZipFile(
        io.BytesIO(gateway.s3.get_object(**gateway.get_object_arguments("run.zip"))["Body"].read())
    )
    assert downloaded_zip.testzip() is None

    listing = second_user("ls").output
    assert "run.zip" in listing
    assert "Disk" not in listing
    assert second_user("cat", "run", "train.log").output == "seed 0\nmore\n"
    assert "ckpt-3.pt" in second_user("checkpoints", "run").output
    first_user("clean", run, "--keep-last=1", "--yes")
    assert not (run / "ckpt-1.pt").exists()

    second_user("mv", "run", "old/first")
    write_files(run, {"notes.txt": "later"})
    assert "is now called old/first.zip" in first_user("push", run).output
    second_user("verify", "old/first", "--deep")
    assert second_user.restore_hashes("old/first").items() > original_hashes.items()
    second_user("trim", "old/first", "--keep-last=1", "--yes")
    assert "ckpt-1.pt" not in second_user.restore_hashes("old/first")

    assert "--permanent" in second_user("rm", "old/first", "--yes", status=1).output
    second_user("rm", "old/first", "--yes", "--permanent")
    assert [key for key in gateway.list_objects() if ".artsync/" not in key] == []
    assert gateway.list_uploads() == []


@both_layouts
@pytest.mark.default_cases("parts")
def test_training_resumes_on_another_machine(bucket, layout):
    User(bucket, layout=layout)("run", make_run("a/run"), "--", sys.executable, "-c", "")
    User(bucket)("run", "b/run", "--name", "run", "--resume", "--", "cp", "{checkpoint}", "given.pt")
    assert Path("given.pt").read_bytes() == make_torch_file(3)


def test_next_push_completes_a_move_interrupted_between_parts(bucket, gateway):
    def deny_after_first_part(request):
        has_moved_part = any(key.startswith("new.parts-") and key.endswith(".zip") for key in gateway.list_objects())
        if has_moved_part and "?uploads" in request.path:
            return make_error_response(403, "AccessDenied")
        return None

    user = User(bucket, layout="parts", transfers=1)
    run = make_run()
    user("push", run)
    gateway.intercept = deny_after_first_part
    user("mv", "run", "new", status=1)
    gateway.intercept = lambda request: None
    part_prefixes = {key.split("/")[0] for key in gateway.list_objects() if ".parts-" in key}
    assert len(part_prefixes) == 2
    assert user.restore_hashes("new") == hash_files(run)

    append_text(run / "train.log", "more\n")
    user("push", run)
    assert [key for key in gateway.list_objects() if key.startswith("run")] == []
    assert user.restore_hashes("new") == hash_files(run)


def test_watch_needs_no_google_account(bucket):
    first_user = User(bucket)
    watcher = first_user.start("watch", make_run().parent)
    wait_until(lambda: first_user.list_archives() or watcher.process.poll() is not None)
    watcher.process.send_signal(signal.SIGTERM)
    watcher.wait()
    assert first_user.list_archives() == ["run"], watcher.output


def test_doctor_checks_the_configured_endpoint(gateway, bucket, monkeypatch):
    def ignore_conditions(request):
        request.headers.pop("if-match", None)

    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"] + "/elsewhere")
    first_user = User(bucket, s3_endpoint=gateway.url)
    assert "wrote a test file" in first_user("doctor").output
    assert gateway.list_objects() == {}
    gateway.intercept = ignore_conditions
    assert "conditional writes" in User(bucket, s3_endpoint=gateway.url)("doctor", status=1).output


@pytest.mark.parametrize("machine_count", [3, 6], ids=["three", "six"])
@pytest.mark.default_cases("three")
def test_concurrent_pushes_of_different_files_are_all_archived(bucket, machine_count):
    users = [User(bucket, layout="parts") for _ in range(machine_count)]
    users[0]("push", make_run())
    for index, user in enumerate(users):
        user("pull", "run", f"{index}/run")
        write_files(f"{index}/run", {f"eval-{index}.bin": make_torch_file(100 + index)})
    pushes = [user.start("push", f"{index}/run") for index, user in enumerate(users)]
    assert [push.wait().status for push in pushes] == [0] * machine_count, [push.output for push in pushes]
    assert users[0].restore_hashes("run").keys() >= {f"eval-{index}.bin" for index in range(machine_count)}
