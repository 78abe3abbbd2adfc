"""A pytest plugin: one S3 server for the whole session, and a prefix of its bucket for each test."""

import os
from contextlib import ExitStack
from functools import cache

import pytest

from buckets.server import SERVER_DESCRIPTION, S3Server

_exit_stack = ExitStack()


@cache
def _start_server():
    """Start the server once, and return the environment variables that select it."""
    return _exit_stack.enter_context(S3Server()).env


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["s3"] = _start_server()


def pytest_terminal_summary(terminalreporter):
    if _start_server.cache_info().currsize:
        terminalreporter.write_line(f"The S3 server was {SERVER_DESCRIPTION}.")


def pytest_unconfigure():
    _exit_stack.close()


@pytest.fixture
def bucket(request, sandbox, monkeypatch):
    """Return an empty `s3://` destination, and point the AWS variables at its server."""
    worker_input = getattr(request.config, "workerinput", {})
    environment = worker_input.get("s3") or _start_server()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{S3Server.bucket}/{os.urandom(6).hex()}"


@pytest.fixture
def gateway(bucket, monkeypatch):
    """Route artsync's requests through a Gateway, and return that."""
    # At module level, this import would bind the submodule over this fixture, which has the same name.
    from buckets.gateway import Gateway

    with Gateway(bucket) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
