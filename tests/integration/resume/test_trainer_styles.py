"""Each style of naming and rotating checkpoints resumes from its last save, with no dated copy and no warning."""

from pathlib import Path

import pytest
from integration.resume.helpers import RUN_A, RUN_B, RUN_C, push_snapshot
from support import IS_EXHAUSTIVE
from trainers import TRAINERS, train_step

from artsync._service.tracking import track_run


def select_styles(start_index):
    """Return every second style from `start_index`, or all styles under `make test-all`."""
    styles = list(TRAINERS)
    return styles if IS_EXHAUSTIVE else styles[start_index::2]


def list_unexpected_warnings(caplog, style):
    """Return the logged warnings, except the progress warning that is correct if `style` resets its counter."""
    if style.startswith(("stages", "cycles")):
        return [message for message in caplog.messages if "records more progress" not in message]
    return caplog.messages


@pytest.mark.parametrize("style", select_styles(0))
def test_tracked_run_resumes_from_last_save_on_each_machine(local_client, caplog, style):
    local_client.settings |= {"layout": "parts", "provenance": "no"}
    last_path = None
    for run, save_numbers in ((RUN_A, (1, 2, 3)), (RUN_B, (4,)), (RUN_A, (5, 6)), (RUN_C, ())):
        expected_checkpoint = (run / last_path).absolute() if last_path else None
        with track_run(local_client.create_context(), run, True, name="run") as tracked_run:
            assert tracked_run.checkpoint == expected_checkpoint
            for save_number in save_numbers:
                last_path = train_step(style, run, save_number)
                push_snapshot(local_client, run)
    assert local_client.list_archives() == ["run.zip"]
    assert list_unexpected_warnings(caplog, style) == []


def test_untracked_later_stage_is_named_in_warning(local_client, caplog):
    for save_number in range(1, 7):
        train_step("stages_in_folders", Path("run"), save_number)
        local_client.push("run")

    assert local_client.pull("run", RUN_B, resume=True).checkpoint == RUN_B / "pretrain/ckpt-3000.pt"
    assert local_client.list_archives() == ["run.zip"]
    assert "pull --checkpoint finetune/ckpt-30.pt" in caplog.text


@pytest.mark.parametrize("style", [style for style in select_styles(1) if style != "stages_in_folders"])
def test_manually_pushed_whole_zip_resumes_from_last_save(local_client, caplog, style):
    for save_number in range(1, 7):
        last_path = train_step(style, Path("run"), save_number)
        local_client.push("run")

    assert local_client.pull("run", RUN_B, resume=True).checkpoint == RUN_B / last_path
    assert local_client.list_archives() == ["run.zip"]
    assert list_unexpected_warnings(caplog, style) == []
