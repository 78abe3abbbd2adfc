"""Parsing and validation of config files, destinations and units."""

import configparser
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PROJECT_DIRECTORY, run_cli, write_files

from artsync._config import get_user_config_directory, load_config, values
from artsync._config.ini import parse_ini
from artsync._destination import DriveDestination, parse_destination
from artsync._errors import UsageError
from artsync._units import parse_duration, parse_size

CANONICAL_CONFIG = (
    "[artsync]\nto = drive:100% a\nlimit_rate = 1.5GB\nexclude = a, b c\n[watch]\nidle = 15m\nmarkers = é\n"
)


def load_content(content):
    return load_config(write_files(".", {"c.ini": content}) / "c.ini")


@pytest.mark.parametrize(
    "variant",
    [
        CANONICAL_CONFIG.encode("utf-8-sig"),
        CANONICAL_CONFIG.encode("utf-16"),
        CANONICAL_CONFIG.encode("utf-16-be"),
        CANONICAL_CONFIG.replace("\n", "\r\n"),
        CANONICAL_CONFIG.replace("\n", "\r"),
        CANONICAL_CONFIG.replace("a, b c", '"a, b c"'),
        CANONICAL_CONFIG.replace("\n", "  ; comment\n"),
        CANONICAL_CONFIG.replace("\n", "\t# it's so\n\n  "),
        CANONICAL_CONFIG.replace("[artsync]", "[ ArtSync ]")
        .replace("limit_rate =", "Limit-Rate:")
        .replace("15m", "15 MIN"),
        CANONICAL_CONFIG.replace("drive:100% a", '"drive:100% a"').replace("a, b c", "\n  'a',\n  b c"),
        CANONICAL_CONFIG.replace("15m", "\u201c900\u201d").replace("1.5GB", "1500 MB/s"),
        "; café\n".encode() + CANONICAL_CONFIG.encode(),
        "[train]\nlr = 1\nlr = 2\nno value\nx = %(y\n[dirs]\ndata = $UNSET\n"
        + CANONICAL_CONFIG
        + "[clean]\nkeep_last =\n",
    ],
)
def test_encoding_and_formatting_variants_load_identically(variant):
    expected = load_content(CANONICAL_CONFIG)
    assert load_content(variant) == expected
    assert expected.to == DriveDestination("root", ("100% a",))
    assert expected.exclude == ("a", "b c")


def test_all_errors_are_reported_together_with_line_numbers():
    text = "to = x\n[artsync]\nexclud = a\nidle = 5m\nto = s3:x\nwords\n"
    text += "[watch]\nsettle = soon\nidle = 1\nidle = 2\n[claen]\nkeep_last = 1\n[collect]\n"
    with pytest.raises(UsageError) as raised:
        load_content(text)
    assert re.findall(r"c\.ini:(\d+)", str(raised.value)) == ["1", "3", "4", "5", "6", "8", "10", "11", "13"]
    assert all(hint in str(raised.value) for hint in ("'exclude'?", "'idle' in [watch]?", "[clean]?", "twice"))


@pytest.mark.parametrize(
    "text",
    [
        "[artsync]\nto = $UNSET/x",
        "[artsync]\nexclude = a\n  to = b",
        "[artsync]\nto = a\n  b",
        "[clean]\nkeep_last = 0",
        "\0\1\0\0\2",
        ";" * 2**21,
        "[artsync\nto = x",
        "[artsync]\nhistory = never",
    ],
    ids=range(8),
)
def test_ambiguous_or_malformed_config_is_rejected(text):
    with pytest.raises(UsageError):
        load_content(text)


def test_relative_paths_resolve_against_the_config_directory(monkeypatch):
    monkeypatch.setenv("LOGS", "/logs")
    text = "[artsync]\nto = nas\nworkdir = ~/src\n[collect x]\nfrom = $UNSET, ${LOGS}/b, c\nmatch = *\n"
    text += "[watch]\nruns = ex/*"
    config_directory = write_files("a[1]", {"c.ini": text, "ex/run/log": "1"}).absolute()
    config = load_config("a[1]/c.ini")
    assert config.to == config_directory / "nas"
    assert config.workdir == Path.home() / "src"
    assert config.collect[0].directories == (Path("/logs/b"), config_directory / "c")
    assert "ex/run" in run_cli("status", "--config", "a[1]/c.ini").stdout


def test_precedence_of_files_environment_variables_and_flags(monkeypatch):
    def load_folder_name(*arguments):
        return str(load_config(*arguments).to).removeprefix("drive:")

    write_files(".", {"config.ini": "[train]\nlr = 1"})
    assert load_folder_name() == "artsync"
    for path, name in (
        (get_user_config_directory() / "config.ini", "user"),
        ("config.ini", "trainer"),
        ("artsync.ini", "project"),
    ):
        write_files(".", {path: f"[artsync]\nto = drive:{name}"})
        assert load_folder_name() == name

    monkeypatch.setenv("ARTSYNC_CONFIG", "config.ini")
    assert load_folder_name() == "trainer"
    assert load_folder_name("artsync.ini") == "project"

    monkeypatch.setenv("ARTSYNC_TO", "drive:variable")
    assert load_folder_name() == "variable"
    assert load_folder_name(None, "drive:flag") == "flag"


def test_missing_config_error_names_the_searched_paths():
    assert "absent.ini" in run_cli("ls", "--config", "absent.ini", status=2).stderr
    stderr = run_cli("sync", status=2).stderr
    for path in ("artsync.ini", "work/config.ini", "/etc/artsync/config.ini"):
        assert path in stderr


def test_trainer_directories_must_resolve_unambiguously(monkeypatch):
    write_files("repo", {"config.ini": "[dirs]\nlog = ../log\n[artsync]", "src/train.py": ""})
    monkeypatch.chdir("repo/src")
    config = load_config("../config.ini")
    with pytest.raises(UsageError, match=r"workdir.*none"):
        config.resolve_trainer_directories()
    Path("../log").mkdir()
    assert config.resolve_trainer_directories().log == Path("../log").resolve()
    Path("../../log").mkdir()
    with pytest.raises(UsageError, match=r"workdir.*both"):
        config.resolve_trainer_directories()


@pytest.mark.parametrize(
    "text",
    [
        "s3:b",
        "s3://",
        "s3://host:9000/b",
        "s3://b/../x",
        "gdrive:x",
        "me@host:x",
        "drive",
        "",
        "drive:../x",
        "https://example.com/x",
        "https://drive.google.com/file/d/1/view",
    ],
)
def test_invalid_remote_is_never_parsed_as_a_local_directory(text):
    with pytest.raises(ValueError, match="folder"):
        parse_destination(text, Path())


def test_valid_destinations_are_parsed():
    assert parse_destination("Drive:", Path()) == DriveDestination("root")
    assert parse_destination("drive:/a//b/", Path()) == DriveDestination("root", ("a", "b"))
    folder_url = "drive.google.com/drive/u/1/folders/1a-_?resourcekey=0-k"
    assert parse_destination(folder_url, Path()) == DriveDestination("1a-_", (), "0-k")
    assert parse_destination("./a:b", Path("/base")) == Path("/base/a:b")


@pytest.mark.parametrize("path", ["config.example.ini", "src/artsync/_config/starter.ini"])
def test_every_setting_in_the_bundled_configs_is_valid(path):
    text = re.sub(r"(?m)^;(?=\w+ =)", "", (PROJECT_DIRECTORY / path).read_text())
    assert load_content(text).keep_last
    if "example" in path:
        keys = {setting.key for section in parse_ini(text) for setting in section.settings}
        assert keys == {key for section in values.PARSERS_BY_SECTION.values() for key in section}


INI_TOKENS = st.text("abc_019/*%$", min_size=1, max_size=6)


@given(
    st.dictionaries(
        INI_TOKENS, st.dictionaries(INI_TOKENS, st.lists(INI_TOKENS, min_size=1, max_size=3).map("\n".join))
    )
)
def test_parse_ini_agrees_with_configparser(sections):
    parser = configparser.RawConfigParser()
    parser.read_dict(sections)
    with open("c.ini", "w") as file:
        parser.write(file)
    parsed = parse_ini(Path("c.ini").read_text())[1:]
    assert {
        section.name: {setting.key: setting.value for setting in section.settings} for section in parsed
    } == sections


@given(
    st.sampled_from([(section, key) for section, keys in values.PARSERS_BY_SECTION.items() for key in keys]),
    st.text(max_size=12),
)
def test_arbitrary_value_loads_or_raises_a_usage_error(setting, text):
    section, key = setting
    try:
        assert load_content(f"[{section}]\n{key} = {text}").files
    except UsageError as error:
        assert "c.ini" in str(error)


@given(st.integers(0, 999), st.integers(0, 59))
def test_duration_and_size_units_are_parsed(number, minutes):
    assert parse_duration(f"{number}h {minutes} min") == number * 3600 + minutes * 60
    assert parse_size(f"{number}M") == number * 10**6
    assert parse_size(f"{number} KiB") == number * 1024
    assert values.parse_idle("Never") == math.inf
