"""The service reaches the same bucket as the shell that installed it, and its unit holds no secret."""

import os
import plistlib
import re
import shlex

import pytest
from support import run_cli, write_files

from artsync._cli.service_environment import get_service_environment
from artsync._service.units import Invocation, Launchd

SETTINGS = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9/s3",
    "AWS_PROFILE": "my lab",
    "AWS_REGION": "eu-west-1",
    "AWS_DEFAULT_REGION": "eu-west-2",
}
SECRETS = {"AWS_ACCESS_KEY_ID": "made-up-1", "AWS_SECRET_ACCESS_KEY": "made-up-2", "AWS_SESSION_TOKEN": "made-up-3"}


@pytest.fixture(autouse=True)
def aws_environment(monkeypatch):
    for name, value in (SETTINGS | SECRETS | {"AWS_SHARED_CREDENTIALS_FILE": "keys"}).items():
        monkeypatch.setenv(name, value)


def parse_environment(unit):
    if unit.startswith("<?xml"):
        return plistlib.loads(unit.encode())["EnvironmentVariables"]
    return dict(shlex.split(line)[0].split("=", 1) for line in re.findall("(?m)^Environment=(.*)", unit))


def test_units_have_the_settings_and_no_secret():
    result = run_cli("service", "install", ".", "--to", "s3://bucket/runs", "--print")
    expected = SETTINGS | {"AWS_SHARED_CREDENTIALS_FILE": os.path.abspath("keys")}
    launchd_unit = Launchd().render(Invocation(["artsync"], get_service_environment()))
    for unit in (result.stdout, launchd_unit):
        assert expected.items() <= parse_environment(unit).items()
        assert "made-up" not in unit
    assert "AWS_SECRET_ACCESS_KEY" in result.stderr
    assert "made-up" not in result.stderr


def test_aws_keys_are_not_mentioned_for_local_destination(local_destination):
    assert "AWS_" not in run_cli("service", "install", ".", "--print").stderr


def test_unit_has_config_variables_but_not_hook_variables(monkeypatch):
    monkeypatch.setenv("NAS", os.path.abspath("nas"))
    monkeypatch.setenv("CHAT_TOKEN", "made-up")
    write_files(".", {"own.ini": "[artsync]\nto = ${NAS}/runs\non_failure = notify\n  $CHAT_TOKEN\n"})
    unit = run_cli("service", "install", ".", "--config", "own.ini", "--print").stdout
    assert parse_environment(unit)["NAS"] == os.path.abspath("nas")
    assert "made-up" not in unit
