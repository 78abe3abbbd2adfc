"""The `doctor` command: checks the config, state directory, roots, key and credentials, and uploads a test file."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from artsync._config.credentials import select_credential_file
from artsync._context import Context
from artsync._destination import S3Destination
from artsync._disk import BlockStream, find_existing_ancestor
from artsync._errors import ArtsyncError, UnavailableError
from artsync._storage.base import UploadRequest, stat_object
from artsync._sync.resolved_archive import check_destination
from artsync._units import format_count
from artsync._workspace.discovery import find_runs
lazy from artsync._storage.encrypted.keys import format_recipient, load_keys

# Too large for a single request, as most archives are.
_TEST_FILE_BYTES = 300_000
# After one of these fails, the remaining checks cannot run.
_PREREQUISITE_CHECKS = ("key", "sign-in")
_GROUP_AND_OTHER_PERMISSIONS = 0o077


class CheckResult(NamedTuple):
    """The result of one check."""

    name: str
    detail: str
    error: ArtsyncError | None = None
    # Informational: neither a pass nor a failure.
    is_note: bool = False


class _NotConfiguredError(Exception):
    """The setting that a check examines is optional, and is not set."""


def run_checks(context: Context) -> Iterator[CheckResult]:
    """Run each check of the setup in `context` and yield its result, then yield the warnings."""
    warnings: list[str] = []
    checks_by_name: dict[str, Callable[[], str]] = {
        "config": partial(_describe_config_files, context, warnings),
        "state": partial(_check_state_directory, context),
        "runs": partial(_check_roots, context),
    }
    if context.config.key_file:
        checks_by_name["key"] = partial(_check_key_file, context, context.config.key_file, warnings)
    checks_by_name["sign-in"] = partial(_check_credentials, context)
    checks_by_name["upload"] = partial(_check_upload, context, warnings)

    for name, run_check in checks_by_name.items():
        try:
            yield CheckResult(name, run_check())
        except _NotConfiguredError as error:
            yield CheckResult(name, str(error), is_note=True)
        except ArtsyncError as error:
            yield CheckResult(name, str(error), error)
            if name in _PREREQUISITE_CHECKS:
                return
    for warning in warnings:
        yield CheckResult("caution", warning, is_note=True)


def check_reachable(context: Context) -> None:
    """Raise an error if the destination of `context` cannot be used. Nothing is written to it."""
    check_destination(context, None, unattended=True)
    destination = context.config.to
    if isinstance(destination, Path):
        existing_path = find_existing_ancestor(destination)
        if not existing_path.is_dir() or not os.access(existing_path, os.W_OK):
            raise UnavailableError(
                f"The destination {destination} cannot be written to. Check its path and permissions."
            )
    context.store.stat("artsync-doctor")


def _describe_config_files(context: Context, warnings: list[str]) -> str:
    config = context.config
    for path in config.ignored_files:
        warnings.append(f"{path} is ignored, because another user owns it.")
    for path in config.untrusted_hook_files:
        warnings.append(f"The hooks in {path} will not run, as it is a project file.")
    if not config.files:
        return "no file; the defaults are used"
    return ", then ".join(str(path) for path in config.files)


def _check_state_directory(context: Context) -> str:
    directory = context.state.directory
    if not context.state.put("doctor", "", {}):
        raise ArtsyncError(f"Cannot write to {directory}. Set XDG_STATE_HOME to a directory with free space.")
    context.state.delete("doctor", "")
    return str(directory)


def _check_roots(context: Context) -> str:
    roots = context.get_configured_roots()
    if not roots:
        raise _NotConfiguredError("none is set under [watch], so `sync` and `watch` need a ROOT")
    runs, errors_by_root = find_runs(roots, reserved_directories=context.internal_directories)
    if errors_by_root:
        raise next(iter(errors_by_root.values()))
    return f"{format_count(len(runs), 'run')} in {', '.join(map(str, roots))}"


def _check_key_file(context: Context, key_file: Path, warnings: list[str]) -> str:
    keys = load_keys(key_file, context.config.recipients)
    if os.name == "posix" and keys.key_file.is_file() and keys.key_file.stat().st_mode & _GROUP_AND_OTHER_PERMISSIONS:
        warnings.append(f"Other users may read {keys.key_file}. Run `chmod 600` on it.")
    return f"{keys.key_file}; archives are encrypted to {', '.join(map(format_recipient, keys.recipients))}"


def _check_credentials(context: Context) -> str:
    config = context.config
    store_label = context.store.display_name
    if isinstance(config.to, Path):
        return f"not needed for {store_label}"
    if isinstance(config.to, S3Destination):
        check_reachable(context)
        return f"AWS's profile {config.s3_profile}" if config.s3_profile else "AWS's usual sources"
    return str(select_credential_file(config.credentials) or "this machine's own identity")


def _check_upload(context: Context, warnings: list[str]) -> str:
    """Write a test file, read it back and remove it. Only a real upload shows that a push would work."""
    store = context.store
    content = os.urandom(_TEST_FILE_BYTES)

    def stream_content() -> BlockStream:
        yield content

    check_reachable(context)
    test_object = store.write(UploadRequest(f"artsync-doctor-{content[:4].hex()}", stream_content))
    downloaded = b"".join(store.read(test_object, 0, store.get_content_size(test_object)))
    warnings += store.health.get_warnings(test_object)
    detail = f"wrote a test file to {store.display_name}, read it back"
    try:
        store.remove(stat_object(store, test_object.name, test_object.id) or test_object, permanently=False)
    except ArtsyncError:  # On a shared drive, a contributor may add files and not trash them.
        detail += f", and could not remove {test_object.name}"
    else:
        detail += " and removed it"
    if downloaded != content:
        raise ArtsyncError(f"A test file came back from {store.display_name} changed. Do not trust that disk or proxy.")
    return detail
