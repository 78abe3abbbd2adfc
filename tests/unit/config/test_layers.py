"""Config files are merged key by key, from every directory of a project."""

import os
from pathlib import Path

import pytest
from support import make_run, run_cli, run_cli_json, write_files

from artsync._config import discovery, get_user_config_directory, load_config
from artsync._errors import UsageError

OTHER_UID = 54321
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes a file's owner")


def write_user_config(text):
    return write_files(get_user_config_directory(), {"config.ini": text}) / "config.ini"


def test_layers_merge_key_by_key(tmp_path, monkeypatch):
    write_files(tmp_path, {"etc/config.ini": "[artsync]\ntransfers = 2\nlayout = whole\nexclude = a\nworkdir = src"})
    monkeypatch.setattr(discovery, "SYSTEM_CONFIG_FILE", tmp_path / "etc/config.ini")
    write_user_config("[artsync]\nlayout = parts\nkey_file = key.txt\nexclude = b\nto = drive:user")
    project = write_files(Path.cwd(), {"artsync.ini": "[artsync]\nto = nas\nexclude = c\nkey_file =\nhistory = 2d"})
    write_files(
        "inner", {"config.ini": "[artsync]\nhistory = 3d\nlinger = 1s", "artsync.ini": "[artsync]\nlinger = 2s"}
    )
    write_files("inner/logs", {"config.ini": b"[train]\nname = M\xfcller"})
    monkeypatch.chdir("inner/logs")
    config = load_config()
    assert config.transfers == 2
    assert config.layout == "parts"
    assert config.history == 3 * 86400
    assert config.linger == 2
    assert config.exclude == ("a", "b", "c")
    assert config.to == project / "nas"
    assert config.workdir == tmp_path / "etc/src"
    assert config.key_file == get_user_config_directory() / "key.txt"
    assert load_config(project / "artsync.ini").key_file is None


def test_project_is_found_through_a_symlinked_directory(tmp_path, monkeypatch):
    project = write_files(Path.cwd(), {"artsync.ini": "[artsync]\nto = nas\nexclude = a"})
    write_files(tmp_path, {"scratch/artsync.ini": "[artsync]\nto = other\nexclude = b", "scratch/logs/x": ""})
    Path("logs").symlink_to(tmp_path / "scratch/logs")
    monkeypatch.chdir("logs")
    monkeypatch.setenv("PWD", str(project / "logs"))
    assert load_config().exclude == ("b", "a")
    assert load_config().to == project / "nas"


def test_key_file_none_clears_only_inherited_recipients(monkeypatch):
    write_user_config("[artsync]\nkey_file = key.txt\nrecipients = age1x")
    write_files(".", {"artsync.ini": "[artsync]\nkey_file = None"})
    config = load_config()
    assert config.key_file is None
    assert config.recipients == ()
    assert config.allows_plaintext
    write_user_config("[artsync]\nkey_file = none")
    write_files(".", {"artsync.ini": "[artsync]\nrecipients = age1x\nto = nas"})
    assert "without a key" in run_cli("push", make_run(), status=2).stderr


def test_init_overrides_nothing():
    write_user_config("[artsync]\nto = nas\nkey_file = key.txt\nexclude = a\n[clean]\nkeep_last = 3")
    expected = load_config()
    run_cli("init")
    config = load_config()
    assert len(config.files) == 2
    assert config.source_files == expected.source_files
    assert config.to == expected.to
    assert config.exclude == ("a",)


def test_user_hook_survives_a_project_hook(local_destination):
    write_user_config('[artsync]\non_success = echo "$ARTSYNC_PROJECT_DIR" > user-hook')
    write_files(".", {"artsync.ini": "[artsync]\non_success = touch project-hook"})
    assert "will not run" in run_cli("push", make_run()).stderr
    assert (get_user_config_directory() / "user-hook").read_text() == f"{Path.cwd()}\n"
    assert not list(Path.cwd().parent.rglob("project-hook"))


def test_doctor_lists_every_layer(local_destination):
    user_file = write_user_config("[artsync]\ntransfers = 2")
    write_files(".", {"artsync.ini": "[artsync]"})
    assert run_cli_json("doctor")[0]["detail"] == f"{user_file}, then {Path.cwd() / 'artsync.ini'}"


def test_dirs_start_at_the_file_that_set_them(monkeypatch):
    write_files(".", {"artsync.ini": "[dirs]\nlog = log", "log/ex/x": "", "src/artsync.ini": "[artsync]"})
    expected = Path.cwd() / "log"
    monkeypatch.chdir("src")
    assert load_config().resolve_trainer_directories().log == expected


@requires_root
def test_parent_file_of_another_user_is_ignored_with_a_warning(local_destination):
    write_files(".", {"artsync.ini": "[artsync]\nexclude = *"})
    os.chown("artsync.ini", OTHER_UID, -1)
    make_run()
    assert "another user owns it" in " ".join(run_cli("push", "run", cwd="runs").stderr.split())
    assert (local_destination / "run.zip").exists()


@requires_root
def test_ignored_key_file_does_not_lead_to_a_plain_archive(local_destination, key_file):
    write_files(".", {"artsync.ini": f"[artsync]\nkey_file = {key_file}"})
    os.chown("artsync.ini", OTHER_UID, -1)
    make_run()
    assert "ARTSYNC_KEY_FILE" in run_cli("push", "run", cwd="runs", status=1).stderr
    assert not list(local_destination.rglob("*.zip*"))


@pytest.mark.parametrize(
    "setting",
    [
        *(f"[artsync]\nhistory = {value}" for value in ("6M", "6m", "6 M", "30", "6mo")),
        *(f"[clean]\nmin_age = {value}" for value in ("7", "0.5", "1M")),
        "[watch]\nidle = 1M",
    ],
)
def test_ambiguous_duration_is_a_usage_error(setting):
    write_files(".", {"artsync.ini": setting})
    with pytest.raises(UsageError, match=r"artsync\.ini:2"):
        load_config()


@pytest.mark.parametrize(("text", "expected"), [("0", 0), ("6min", 360), ("1h30m", 5400), ("2 Weeks", 14 * 86400)])
def test_duration_with_a_clear_unit_is_accepted(text, expected):
    write_files(".", {"artsync.ini": f"[artsync]\nhistory = {text}\n[clean]\nmin_age = {text}"})
    config = load_config()
    assert config.history == expected
    assert config.min_age == expected


@pytest.mark.parametrize("flag", ["--idle", "--settle"])
def test_clean_flags_need_a_unit(local_destination, flag):
    assert "unit" in run_cli("clean", make_run(), "--all", flag, "7", status=2).stderr
