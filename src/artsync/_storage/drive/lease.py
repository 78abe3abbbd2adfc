"""Mutual exclusion between the writers of one file, across machines. Drive has no conditional write.

The response to a property update has all of the file's properties. So if two machines each set one, the later sees the
earlier: either a writer sees the new label and aborts, or the labeller sees the lease and waits for the outcome.
"""

import hashlib
import os
import random
import socket
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from artsync._concurrency import start_daemon_thread
from artsync._errors import ArtsyncError, ConflictError, LockTimeoutError, OperationCancelled
from artsync._state import StateCache
from artsync._storage.base import ObjectInfo, ObjectMetadata
from artsync._storage.drive import properties
from artsync._storage.drive.client import DriveClient, Resource, SkipRetryCheck
from artsync._storage.drive.errors import RETRY_TIMEOUT_SECONDS, NoResponseError, RequestRejectedError
from artsync._storage.drive.properties import (
    INITIAL_SCOPE,
    PRIVATE,
    PUBLIC,
    PropertyChanges,
    get_labels,
    get_md5,
    patch_properties,
    scope_keys,
    update_properties,
)

_RENEWAL_INTERVAL_SECONDS = 2
# The holder stops this long after its last renewal.
_HOLDER_TIMEOUT_SECONDS = 8
# Other writers treat a lease as expired when its token has not changed for this long.
_EXPIRY_SECONDS = 10
# The remaining public properties are reserved for the leases of competing writers.
_MAX_USED_PROPERTIES = properties.MAX_PROPERTIES - 4
# The public properties that a file usually has besides its labels.
_TYPICAL_INTERNAL_PROPERTY_COUNT = 5


class FileRemovedError(ConflictError):
    """The file was trashed or deleted. `file` is its metadata in the trash, or empty if it was deleted."""

    def __init__(self, message: str, file: Resource) -> None:
        super().__init__(message)
        self.file = file


class FileLease:
    """One writer's lease on a file that must still match `expected`.

    As a context manager, it releases the local lock, and after an error also the lease.
    """

    def __init__(
        self, client: DriveClient, state: StateCache, expected: ObjectInfo, has_name: Callable[[Resource, str], bool]
    ) -> None:
        self._client = client
        self._state = state
        self._expected = expected
        self._has_name = has_name
        writer_id = os.fsencode(f"{socket.gethostname()}\0{state.directory.absolute()}")
        self.property_key = properties.LEASE_KEY_PREFIX + hashlib.sha256(writer_id).hexdigest()[:12]
        self._resource = properties.build_minimal_resource(expected)
        self._exit_stack = ExitStack()
        self._has_local_lock = False
        # A failed request may still have set the property.
        self._may_hold_lease = False
        self._expired_lease_deletions: PropertyChanges = {}
        self._deadline = 0.0
        self._renewal_time = 0.0
        self._stop_event = threading.Event()
        self._renewal_thread: threading.Thread | None = None

    def __enter__(self) -> FileLease:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        with self._exit_stack:
            self._stop_event.set()
            # After Ctrl-C the last chunk may still be in flight, so that lease is left to expire.
            if isinstance(error, Exception):
                self.release()

    def acquire_local_lock(self) -> None:
        """Exclude the processes and threads that share `property_key`, and restart the wait deadline.

        A lease that is then found under that key belongs to a dead process.
        """
        if not self._has_local_lock:
            lock = self._state.lock(f"drive/{self._expected.id}", self._expected.name, 2 * RETRY_TIMEOUT_SECONDS)
            self._exit_stack.enter_context(lock)
            self._has_local_lock = True
        self._deadline = self._client.clock.monotonic() + RETRY_TIMEOUT_SECONDS

    def acquire_for_upload(
        self, new_md5: str, new_labels: ObjectMetadata, extra_changes: PropertyChanges, may_be_committed: bool
    ) -> Resource | None:
        """Acquire and keep renewing the lease, just before the last chunk of the content `new_md5`.

        The same request stores `new_labels` and `extra_changes`. Raises ConflictError if the file has changed. If
        `may_be_committed` and an earlier attempt did store the new content, returns the file.
        """
        self.stop_renewal()
        with self._translate_not_found():
            file = self._acquire(new_md5, new_labels, extra_changes, may_be_committed)
            if get_md5(file) != self._expected.etag:
                return file
            self._delete_leftover_labels(file, new_md5, new_labels)
        self._stop_event = threading.Event()
        self._renewal_thread = start_daemon_thread(self._renew_until, self._stop_event)
        return None

    def execute_if_unchanged(
        self,
        send_request: Callable[[Resource, SkipRetryCheck], Resource],
        is_applied: Callable[[Resource], bool],
        undo_request: Callable[[Resource], object],
        changed_label_names: Collection[str] = (),
    ) -> Resource:
        """Call `send_request` under the lease, and return the file. The caller releases the lease.

        `is_applied` detects an attempt whose response was lost. If the request arrives after another machine's change,
        `undo_request` receives the file as it was before. `changed_label_names` are those that the request itself sets.
        """
        expected_md5 = self._expected.etag
        was_already_applied = False

        def should_skip_retry(current_file: Resource) -> bool:
            nonlocal was_already_applied
            was_already_applied = is_applied(current_file)
            if not was_already_applied:
                self._acquire(expected_md5, {}, {})
            return was_already_applied

        with self._translate_not_found():
            file_before = self._acquire(expected_md5, {}, {})
            file = send_request(file_before, should_skip_retry)
            differing_labels = get_labels(file, expected_md5).items() ^ self._expected.metadata.items()
            has_other_labels = any(name not in changed_label_names for name, _ in differing_labels)
            has_changed = get_md5(file) != expected_md5 or has_other_labels
            # Another machine expired the lease while the request was in flight.
            has_lost_lease = self.property_key not in file.get(PUBLIC, {})
            # A change may have followed a request that was applied earlier, but a file in the trash does not change.
            has_change_preceded_request = file["trashed"] or not was_already_applied
            if has_changed and has_lost_lease and has_change_preceded_request:
                undo_request(file_before)
                raise self._build_conflict_error()
        return file

    def update_labels(self, changes: Mapping[str, str | None]) -> Resource:
        """Apply `changes` to the labels, wait for the outcome of any concurrent write, and return the file."""
        self.acquire_local_lock()
        md5 = self._expected.etag
        public_changes = scope_keys(md5, changes)
        if not self._expected.verified_checksum:
            public_changes |= scope_keys(INITIAL_SCOPE, dict.fromkeys(changes))
        public_changes[self.property_key] = None
        private_changes = scope_keys(md5, {name: None for name, value in changes.items() if value is None})
        with self._translate_not_found():
            while True:
                file = self._set_properties({}, public_changes, private_changes)
                if self._is_expected_file(file) and self._get_other_leases(file):
                    file = self._wait_for_other_leases(file)
                    file = update_properties(self._client, file, self._expired_lease_deletions, {})
                if not self._is_expected_file(file):
                    raise self._build_conflict_error()
                labels = get_labels(file, md5)
                if all(labels.get(name) == value for name, value in changes.items()):
                    return file
                # The other writer has overwritten the labels with its own.
                self._check_deadline()

    def check_not_expired(self) -> None:
        """Raise NoResponseError if others may treat the lease as expired, as after a suspend or a network outage."""
        if not self._is_valid():
            message = f"The lease on {self._expected.name} expired before its last bytes were sent"
            final_error = ArtsyncError(f"{message}, again and again. Check the network, and try later.")
            raise NoResponseError(message, final_error)

    def stop_renewal(self) -> None:
        """Stop the renewal thread, and wait for its last request."""
        self._stop_event.set()
        if self._renewal_thread:
            self._renewal_thread.join()

    def release(self) -> None:
        """Delete the lease property. If that fails, the lease expires."""
        self.stop_renewal()
        if self._may_hold_lease:
            self._may_hold_lease = False
            with suppress(ArtsyncError):
                patch_properties(self._client, self._resource, {self.property_key: None}, {}, max_attempts=2)

    def _acquire(
        self, new_md5: str, new_labels: ObjectMetadata, extra_changes: PropertyChanges, may_be_committed: bool = False
    ) -> Resource:
        """Set the lease until the response shows no other one, and return the file."""
        self.acquire_local_lock()
        expected_md5 = self._expected.etag
        is_new_content = new_md5 != expected_md5
        staged_labels = scope_keys(new_md5, new_labels) if is_new_content else {}
        while True:
            self._may_hold_lease = True
            self._renewal_time = self._client.clock.now()
            file = self._set_properties(staged_labels, extra_changes | {self.property_key: _generate_token()}, {})
            if may_be_committed and is_new_content and file.get("md5Checksum") == new_md5:
                return file
            is_unchanged = self._is_expected_file(file) and get_labels(file, expected_md5) == self._expected.metadata
            if is_unchanged and not self._get_other_leases(file):
                return file

            # Withdraw the lease, and whatever was set with it that no content needs.
            deletions = PropertyChanges()
            if not may_be_committed and new_md5 not in _get_live_md5s(file):
                deletions |= dict.fromkeys(staged_labels)
            if self._has_newer_verified_content(file):
                deletions |= dict.fromkeys(extra_changes)
            file = update_properties(self._client, file, deletions | {self.property_key: None}, deletions)
            self._may_hold_lease = False
            if not is_unchanged:
                raise self._build_conflict_error(file)
            file = self._wait_for_other_leases(file)
            if not self._is_expected_file(file):
                raise self._build_conflict_error(file)
            # Jitter, so that two writers that withdrew together do not collide again.
            self._client.clock.sleep(random.uniform(0, 0.5))

    def _has_newer_verified_content(self, file: Resource) -> bool:
        expected_md5 = self._expected.etag
        if file.get("md5Checksum") == expected_md5:
            return False
        return expected_md5 not in _get_live_md5s(file) or len(properties.list_verified_md5s(file)) > 1

    def _set_properties(
        self, staged_labels: PropertyChanges, public_changes: PropertyChanges, private_changes: PropertyChanges
    ) -> Resource:
        """Apply the changes. The `staged_labels` that exceed the public limit are stored as private properties."""

        def send_patch(used_property_count: int, required_public_changes: PropertyChanges) -> Resource:
            free_count = max(_MAX_USED_PROPERTIES - used_property_count, 0)
            staged_items = list(staged_labels.items())
            file = patch_properties(
                self._client,
                self._resource,
                required_public_changes | dict(staged_items[:free_count]),
                private_changes | dict(staged_items[free_count:]),
            )
            self._expired_lease_deletions = {}
            return file

        estimated_count = len(self._expected.metadata) + _TYPICAL_INTERNAL_PROPERTY_COUNT
        try:
            return send_patch(estimated_count, self._expired_lease_deletions | public_changes)
        except RequestRejectedError as error:
            if error.status not in (400, 403):
                raise
        # Killed writers or other programs may have filled the file's properties.
        file = self._wait_for_other_leases(self._client.get_file(self._expected.id))
        live_md5s = _get_live_md5s(file)
        public_deletions = self._expired_lease_deletions | properties.build_stale_deletions(file, PUBLIC, *live_md5s)
        private_deletions = properties.build_stale_deletions(file, PRIVATE, *live_md5s)
        file = update_properties(self._client, file, public_deletions, private_deletions)
        return send_patch(len(file.get(PUBLIC, {})), public_changes)

    def _delete_leftover_labels(self, file: Resource, new_md5: str, new_labels: ObjectMetadata) -> None:
        """Delete labels that a killed writer left and that would apply to `new_md5`. This rarely needs a request."""
        public_changes = PropertyChanges()
        private_changes = PropertyChanges()
        if any(key in file.get(PUBLIC, {}) for key in scope_keys(INITIAL_SCOPE, self._expected.metadata)):
            public_changes, private_changes = properties.build_label_changes(file, self._expected.metadata)
        if new_md5 != self._expected.etag:
            leftover_names = [name for name in get_labels(file, new_md5) if name not in new_labels]
            deletions = scope_keys(new_md5, dict.fromkeys(leftover_names))
            public_changes |= deletions
            private_changes |= deletions
        update_properties(self._client, file, public_changes, private_changes)

    def _wait_for_other_leases(self, file: Resource) -> Resource:
        """Poll until every other lease is released or expired, and return the file."""
        clock = self._client.clock
        first_seen_times: dict[tuple[str, str], float] = {}
        while True:
            now = clock.monotonic()
            other_leases = self._get_other_leases(file)
            # A renewal changes the token, which makes it a new entry.
            if all(now - first_seen_times.setdefault(lease, now) >= _EXPIRY_SECONDS for lease in other_leases.items()):
                self._expired_lease_deletions = dict.fromkeys(other_leases)
                return file
            self._check_deadline()
            clock.sleep(random.uniform(0.3, 1))
            file = self._client.get_file(self._expected.id)
            if not self._is_expected_file(file):
                raise self._build_conflict_error(file)

    def _renew_until(self, stop_event: threading.Event) -> None:
        """Renew the lease until `stop_event` is set. On a slow link, the last chunk outlasts one lease period."""
        while not stop_event.wait(_RENEWAL_INTERVAL_SECONDS):
            with suppress(ArtsyncError, OperationCancelled):
                request_time = self._client.clock.now()
                changes: PropertyChanges = {self.property_key: _generate_token()}
                patch_properties(self._client, self._resource, changes, {}, max_attempts=1)
                if self._is_valid():
                    self._renewal_time = request_time

    def _is_valid(self) -> bool:
        # Wall-clock time, because the monotonic clock stops during a suspend.
        return self._client.clock.now() - self._renewal_time < _HOLDER_TIMEOUT_SECONDS

    def _get_other_leases(self, file: Resource) -> dict[str, str]:
        return {key: token for key, token in properties.get_leases(file).items() if key != self.property_key}

    def _is_expected_file(self, file: Resource) -> bool:
        if get_md5(file) != self._expected.etag or file["trashed"]:
            return False
        return self._has_name(file, self._expected.name)

    def _check_deadline(self) -> None:
        if self._client.clock.monotonic() > self._deadline:
            raise LockTimeoutError(
                f"Another machine is writing {self._expected.name} on Drive. Try again when it is done."
            )

    def _build_conflict_error(self, file: Resource | None = None) -> ConflictError:
        """Return the error for a changed file. `file` is its current metadata, and is empty if it was deleted."""
        message = f"{self._expected.name} was changed on Drive meanwhile, so it was left alone. Try again."
        if file is not None and (not file or file["trashed"]):
            return FileRemovedError(message, file)
        return ConflictError(message)

    @contextmanager
    def _translate_not_found(self) -> Iterator[None]:
        try:
            yield
        except RequestRejectedError as error:
            if error.status != 404:
                raise
            self._may_hold_lease = False
            raise self._build_conflict_error({}) from None


def _generate_token() -> str:
    return os.urandom(4).hex()


def _get_live_md5s(file: Resource) -> tuple[str, str]:
    """Return the MD5s whose labels are in use: that of the current content, and the last verified one."""
    return get_md5(file), properties.get_verification_state(file).verified_md5
