"""The Drive API calls that artsync makes. Google's client builds them; this module rate-limits and retries them."""

import json
import math
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from itertools import chain
from typing import Any

import httplib2
from googleapiclient.discovery import build
from googleapiclient.http import MediaInMemoryUpload, MediaUpload

from artsync._errors import ArtsyncError
from artsync._storage.drive.errors import (
    MAX_ATTEMPTS,
    Backoff,
    DriveRateLimitError,
    DriveTransientError,
    MembershipRequiredError,
    RequestRejectedError,
)
from artsync._storage.drive.transport import StreamingBody, Transport
from artsync._storage.rate_limiter import RateLimiter

# The JSON of a file, folder, shortcut or revision in the Drive API.
Resource = dict[str, Any]
# Receives the current file before a request is retried, and returns True if the retry must be skipped.
SkipRetryCheck = Callable[[Resource], bool]

FOLDER_MIME_TYPE = "application/vnd.google-apps.folder"
SHORTCUT_MIME_TYPE = "application/vnd.google-apps.shortcut"
ZIP_MIME_TYPE = "application/zip"
_JSON_MIME_TYPE = "application/json; charset=UTF-8"
# The API's alias for the id of My Drive.
ROOT_ID = "root"

_FILE_FIELDS = (
    "id,name,mimeType,parents,driveId,trashed,ownedByMe,createdTime,modifiedTime,"
    "size,md5Checksum,headRevisionId,webViewLink,appProperties,properties,shortcutDetails"
)
_FILE_OPTIONS: dict[str, Any] = {"fields": _FILE_FIELDS, "supportsAllDrives": True}
_PAGE_SIZE = 1000
_ID_BATCH_SIZE = 100

READS_PER_SECOND = 10
READ_BURST_SIZE = 100
# Google's advice for one account. An ordinary push fits in the burst.
WRITES_PER_SECOND = 3
_WRITE_BURST_SIZE = 20
_WRITE_COST_INCREASE_FACTOR = 1.5
_WRITE_COST_DECAY_FACTOR = 0.98
_MAX_WRITE_COST = 4
# A property update goes ahead of queued writes, because the queue could outlast a lease.
_MAX_PROPERTY_UPDATE_DELAY_SECONDS = 1

UPLOAD_TIMEOUT_FACTOR = 2
_COPY_TIMEOUT_FACTOR = 10
# A large server-side copy can fail for days, and the store can download and upload instead.
_MAX_COPY_ATTEMPTS = 4


def always_retry(current_file: Resource) -> bool:
    """Return False for any `current_file`: the SkipRetryCheck of a request that is safe to repeat."""
    return False


def quote_literal(text: str) -> str:
    """Return `text` as a string literal of Drive's query language."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return f"'{escaped}'"


def parse_response(content: bytes) -> Resource:
    """Parse `content` as a JSON object. Anything else, such as a proxy's error page, is a transient error."""
    with suppress(ValueError):
        resource = json.loads(content or b"{}")
        if isinstance(resource, dict):
            return resource
    message = "Drive's reply is not JSON"
    final_error = ArtsyncError(f"{message}. Check HTTPS_PROXY, and that the network needs no sign-in.")
    raise DriveTransientError(message, final_error)


class _Httplib2Adapter:
    """Gives a Transport the interface that Google's client calls."""

    def __init__(self, transport: Transport, timeout_factor: float) -> None:
        self._transport = transport
        self._timeout_factor = timeout_factor

    def request(self, uri: str, method: str, body: Any, headers: dict[str, str]) -> tuple[Any, bytes]:
        response = self._transport.send_request(method, uri, body, headers, timeout_factor=self._timeout_factor)
        parse_response(response.content)
        return httplib2.Response({"status": response.status_code}), response.content


class _ResumableMedia(MediaUpload):  # type: ignore[misc]
    """Makes Google's client build the request that starts an upload session. `upload.py` sends the chunks."""

    def resumable(self) -> bool:
        return True


@cache
def _get_collection(name: str) -> Any:
    """Return the request builder for the API collection `name`. It sends nothing."""
    # `http` only keeps the library from searching for default credentials.
    service = build("drive", "v3", http=object(), static_discovery=True, cache_discovery=False)
    return getattr(service, name)()


class DriveClient:
    """A thread-safe Drive API client with rate limits and retries."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.clock = transport.clock
        self._files = _get_collection("files")
        self._read_limiter = RateLimiter(READS_PER_SECOND, READ_BURST_SIZE)
        self._write_limiter = RateLimiter(WRITES_PER_SECOND, _WRITE_BURST_SIZE)
        # Tokens for each write. It rises after a rate limit error, as when other machines share the account.
        self._write_cost = 1.0
        self._unused_ids: list[str] = []
        self._unused_ids_lock = threading.Lock()
        self._non_member_drive_ids: set[str] = set()

    def get_file(self, file_id: str) -> Resource:
        """Return the current metadata of `file_id`."""
        return self._execute_with_retries(self._files.get(fileId=file_id, **_FILE_OPTIONS))

    def get_file_or_none(self, file_id: str) -> Resource | None:
        """Return the current metadata of `file_id`, or None if it does not exist or is not visible."""
        try:
            return self.get_file(file_id)
        except RequestRejectedError as error:
            if error.status in (403, 404):
                return None
            raise

    def search_files(self, query: str, drive_id: str | None) -> list[Resource]:
        """Return the untrashed files that match `query`, in the shared drive `drive_id` if that is set.

        Files created in the last few minutes may be missing.
        """
        if drive_id and drive_id not in self._non_member_drive_ids:
            try:
                return self._list_files(query, corpora="drive", driveId=drive_id)
            except MembershipRequiredError:
                self._non_member_drive_ids.add(drive_id)
        return self._list_files(query)

    def prefetch_ids(self) -> None:
        """Fetch a batch of ids for `allocate_id`, unless some remain."""
        with self._unused_ids_lock:
            if not self._unused_ids:
                self._unused_ids = self._execute_with_retries(self._files.generateIds(count=_ID_BATCH_SIZE))["ids"]

    def allocate_id(self) -> str:
        """Return an id for a new file. A retried request with this id cannot create a second file."""
        while True:
            self.prefetch_ids()
            with suppress(IndexError):  # Other threads have taken the rest.
                return self._unused_ids.pop()

    def create_file(self, metadata: Resource) -> Resource:
        """Create a file without content, or a folder. `metadata` has an id from `allocate_id`."""
        return self._execute_create(metadata["id"], self._files.create(body=metadata, **_FILE_OPTIONS))

    def copy_file(self, source_id: str, metadata: Resource) -> Resource:
        """Copy `source_id` on the server. `metadata` describes the copy, and has an id from `allocate_id`."""
        request = self._files.copy(fileId=source_id, body=metadata, **_FILE_OPTIONS)
        return self._execute_create(metadata["id"], request, _COPY_TIMEOUT_FACTOR, _MAX_COPY_ATTEMPTS)

    def update_file(
        self,
        file_id: str,
        metadata: Resource,
        should_skip_retry: SkipRetryCheck,
        max_attempts: int = MAX_ATTEMPTS,
        **options: str,
    ) -> Resource:
        """Apply `metadata` to `file_id`, and return the file. `options` are query parameters of the request."""
        request = self._files.update(fileId=file_id, body=metadata, **_FILE_OPTIONS, **options)
        max_delay_seconds = _MAX_PROPERTY_UPDATE_DELAY_SECONDS if "properties" in metadata else math.inf
        return self._execute_mutation(file_id, request, should_skip_retry, max_attempts, max_delay_seconds)

    def move_file(
        self, file: Resource, name: str, parent_ids: list[str], should_skip_retry: SkipRetryCheck
    ) -> Resource:
        """Give `file` this `name` and these `parent_ids`, and keep its modification time."""
        old_parent_ids = file.get("parents", [])
        options = {}
        if parent_ids != old_parent_ids:
            options = {"addParents": ",".join(parent_ids), "removeParents": ",".join(old_parent_ids)}
        metadata = {"name": name, "modifiedTime": file["modifiedTime"]}
        return self.update_file(file["id"], metadata, should_skip_retry, MAX_ATTEMPTS, **options)

    def delete_file(self, file_id: str, should_skip_retry: SkipRetryCheck) -> None:
        """Delete `file_id` permanently."""
        request = self._files.delete(fileId=file_id, supportsAllDrives=True)
        self._execute_mutation(file_id, request, should_skip_retry)

    def get_capabilities(self, file_id: str) -> dict[str, bool]:
        """Return whether the user may trash `file_id`, delete it, and add children to it."""
        fields = "capabilities(canTrash,canDelete,canAddChildren)"
        request = self._files.get(fileId=file_id, fields=fields, supportsAllDrives=True)
        return dict(self._execute_with_retries(request).get("capabilities", {}))

    def start_upload_session(self, file_id: str | None, metadata: Resource) -> str:
        """Start a resumable upload that replaces `file_id`, or creates a file if that is None.

        Returns the URL for the chunks, which is a secret.
        """
        options = {"body": metadata, "media_body": _ResumableMedia(), **_FILE_OPTIONS}
        request = self._files.update(fileId=file_id, **options) if file_id else self._files.create(**options)
        headers = {"Content-Type": _JSON_MIME_TYPE, "X-Upload-Content-Type": ZIP_MIME_TYPE}

        def send_once() -> str:
            with self._limit_rate(request):
                response = self.transport.send_request(request.method, request.uri, request.body, headers)
            if "Location" not in response.headers:
                final_error = ArtsyncError("Drive starts no upload. Check HTTPS_PROXY.")
                raise DriveTransientError("Drive gave no upload address", final_error)
            return response.headers["Location"]

        return Backoff(self.clock).call_with_retries(send_once)

    def upload_in_single_request(
        self, metadata: Resource, content: StreamingBody, connection_slot: AbstractContextManager[None]
    ) -> Resource:
        """Create a file with `metadata` and `content` while holding `connection_slot`. There is no retry."""
        request = self._files.create(body=metadata, media_body=MediaInMemoryUpload(b""), **_FILE_OPTIONS)
        # Google's multipart body cannot be streamed, and its bare LFs would absorb a CR at the end of the content.
        boundary = uuid.uuid4().hex
        prefix = (
            f"--{boundary}\r\nContent-Type: {_JSON_MIME_TYPE}\r\n\r\n{json.dumps(metadata)}\r\n"
            f"--{boundary}\r\nContent-Type: {ZIP_MIME_TYPE}\r\n\r\n"
        ).encode()
        suffix = f"\r\n--{boundary}--\r\n".encode()
        body = StreamingBody(chain([prefix], content, [suffix]), len(prefix) + len(content) + len(suffix))
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        with self._limit_rate(request), connection_slot:
            response = self.transport.send_request(
                request.method, request.uri, body, headers, timeout_factor=UPLOAD_TIMEOUT_FACTOR
            )
            return parse_response(response.content)

    def build_download_url(self, file_id: str, revision_id: str, *, acknowledge_abuse: bool) -> str:
        """Return the URL of the content of `file_id`: that of `revision_id`, or the current one if that is empty."""
        options: dict[str, Any] = {"fileId": file_id}
        if acknowledge_abuse:
            options["acknowledgeAbuse"] = True
        if revision_id:
            return str(_get_collection("revisions").get_media(revisionId=revision_id, **options).uri)
        return str(self._files.get_media(supportsAllDrives=True, **options).uri)

    def list_revisions(self, file_id: str) -> list[Resource]:
        """Return the revisions of `file_id`, oldest first."""
        fields = "nextPageToken,revisions(id,size,md5Checksum,keepForever,modifiedTime)"
        revisions = []
        for page in self._iterate_pages(_get_collection("revisions").list, fileId=file_id, fields=fields):
            revisions += page.get("revisions", [])
        return revisions

    def pin_revision(self, file_id: str, revision_id: str) -> None:
        """Set "Keep forever" on `revision_id` of `file_id`. Only deleting the revision reverts this."""
        body = {"keepForever": True}
        request = _get_collection("revisions").update(fileId=file_id, revisionId=revision_id, body=body)
        self._execute_with_retries(request)

    def delete_revision(self, file_id: str, revision_id: str) -> None:
        """Delete `revision_id` of `file_id`, if it exists."""
        try:
            self._execute_with_retries(_get_collection("revisions").delete(fileId=file_id, revisionId=revision_id))
        except RequestRejectedError as error:
            if error.status != 404:
                raise

    def get_account_info(self) -> Resource:
        """Return the user and the storage quota."""
        return self._execute_with_retries(_get_collection("about").get(fields="storageQuota,user"))

    def _list_files(self, query: str, **options: Any) -> list[Resource]:
        pages = self._iterate_pages(
            self._files.list,
            q=f"{query} and trashed = false",
            fields=f"nextPageToken,incompleteSearch,files({_FILE_FIELDS})",
            supportsAllDrives=True,
            includeItemsFromAllDrives=True,
            **options,
        )
        files_by_id = {}
        for page in pages:
            for file in page.get("files", []):
                files_by_id[file["id"]] = file
        return list(files_by_id.values())

    def _iterate_pages(self, list_method: Callable[..., Any], **options: Any) -> Iterator[Resource]:
        page_token = None
        has_restarted = False
        while True:
            try:
                page = self._execute_with_retries(list_method(pageToken=page_token, pageSize=_PAGE_SIZE, **options))
            except RequestRejectedError as error:
                if error.status != 400 or not page_token or has_restarted:
                    raise
                # The page token has expired.
                page_token = None
                has_restarted = True
                continue
            if page.get("incompleteSearch"):
                raise ArtsyncError("Drive could not finish a search, so a file may be missing from it. Try later.")
            yield page
            page_token = page.get("nextPageToken")
            if not page_token:
                return

    @contextmanager
    def _limit_rate(self, request: Any, max_delay_seconds: float = math.inf) -> Iterator[None]:
        if request.method == "GET":
            self._read_limiter.acquire_tokens(1, self.clock)
            yield
            return
        write_cost = self._write_cost
        self._write_limiter.acquire_tokens(write_cost, self.clock, max_delay_seconds)
        try:
            yield
        except DriveRateLimitError:
            self._write_limiter.end_burst(self.clock)
            # Based on this request's cost, so that concurrent failures increase it only once.
            increased_cost = min(write_cost * _WRITE_COST_INCREASE_FACTOR, _MAX_WRITE_COST)
            self._write_cost = max(self._write_cost, increased_cost)
            raise
        self._write_cost = max(self._write_cost * _WRITE_COST_DECAY_FACTOR, 1)

    def _execute_once(self, request: Any, timeout_factor: float = 1, max_delay_seconds: float = math.inf) -> Resource:
        with self._limit_rate(request, max_delay_seconds):
            return dict(request.execute(http=_Httplib2Adapter(self.transport, timeout_factor)) or {})

    def _execute_with_retries(
        self, request: Any, timeout_factor: float = 1, max_attempts: int = MAX_ATTEMPTS
    ) -> Resource:
        return Backoff(self.clock, max_attempts).call_with_retries(lambda: self._execute_once(request, timeout_factor))

    def _execute_mutation(
        self,
        file_id: str,
        request: Any,
        should_skip_retry: SkipRetryCheck,
        max_attempts: int = MAX_ATTEMPTS,
        max_delay_seconds: float = math.inf,
    ) -> Resource:
        """Execute `request`, and check the file before each retry.

        A failed attempt may have taken effect, and another machine may have changed the file since.
        """
        is_retry = False

        def check_and_execute() -> Resource:
            nonlocal is_retry
            if is_retry:
                current_file = self._execute_once(self._files.get(fileId=file_id, **_FILE_OPTIONS))
                if should_skip_retry(current_file):
                    return current_file
            is_retry = True
            return self._execute_once(request, max_delay_seconds=max_delay_seconds)

        return Backoff(self.clock, max_attempts).call_with_retries(check_and_execute)

    def _execute_create(
        self, file_id: str, request: Any, timeout_factor: float = 1, max_attempts: int = MAX_ATTEMPTS
    ) -> Resource:
        try:
            return self._execute_with_retries(request, timeout_factor, max_attempts)
        except RequestRejectedError as error:
            if error.status == 409:  # An earlier attempt succeeded, and its response was lost.
                return self.get_file(file_id)
            raise
