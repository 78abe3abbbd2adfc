"""Sends requests to one bucket, retries transient failures, and raises every error as an ArtsyncError."""

import base64
import hashlib
import itertools
import logging
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from artsync._clock import Clock
from artsync._disk import BLOCK_BYTES, BlockStream
from artsync._errors import ArtsyncError, AuthenticationRequiredError
from artsync._storage.base import ColdStorageError
from artsync._storage.s3.credentials import ReloadableCredentials
from artsync._storage.s3.encryption import ServerSideEncryption
from artsync._storage.s3.errors import (
    AccessDeniedError,
    ChecksumMismatchError,
    PreconditionFailedError,
    RequestTarget,
    TransientError,
    create_invalid_endpoint_error,
    create_missing_bucket_error,
    is_expiry_error,
    translate_error,
)

type S3Response = dict[str, Any]
type BodyFactory = Callable[[], object]

_MAX_ATTEMPTS = 12
_MAX_FAIL_FAST_ATTEMPTS = 3
_MAX_BACKOFF_SECONDS = 60
_MAX_RELOADS_PER_REQUEST = 3  # A provider that assumes a role returns different keys every time.
_RENEWAL_DELAYS_SECONDS = (0.5, 1, 2, 4, 8)  # A scheduled renewal may run slightly after the expiry.

log = logging.getLogger(__name__)
_get_model_loader = cache(create_loader)  # Loading the S3 service model is most of the cost of a new client.


class S3Client:
    """A thread-safe boto3 client for `bucket`. An empty `endpoint` or `profile` selects boto3's default."""

    def __init__(
        self, bucket: str, endpoint: str, profile: str, clock: Clock, encryption: ServerSideEncryption
    ) -> None:
        self.bucket = bucket
        self.endpoint = endpoint
        self.clock = clock
        self._encryption = encryption
        self._has_responded = False
        self._has_authenticated = False
        config = Config(
            retries={"total_max_attempts": 1},  # botocore's backoff cannot be interrupted.
            connect_timeout=20,
            read_timeout=120,
            tcp_keepalive=True,
            max_pool_connections=64,
            # Content-MD5 is the only checksum that all servers support. It is signed, so the body need not be.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        region = os.environ.get("AWS_REGION") or None  # AWS's other tools read this, and boto3 does not.
        with self._translate_errors("", extra_error_type=ValueError):
            self._credentials = ReloadableCredentials(partial(_create_session, profile), region)
            botocore_session = _create_session(profile)
            botocore_session.register_component("credential_provider", self._credentials)
            session = boto3.Session(botocore_session=botocore_session)
            self._boto_client = session.client("s3", region_name=region, endpoint_url=endpoint or None, config=config)
        self.endpoint = self._boto_client.meta.endpoint_url
        self._boto_client.meta.events.register("before-sign.s3.PutObject", _remove_expect_header)

    def format_url(self, key: str) -> str:
        """Return the s3:// URL of `key`."""
        return f"s3://{self.bucket}/{key}".rstrip("/")

    def get_cache_key(self, key: str) -> str:
        """Return the identifier of `key` in the local cache. Two servers may have buckets with the same name."""
        return f"{self.endpoint}/{self.bucket}/{key}"

    def request(self, operation: str, create_body: BodyFactory | None = None, **parameters: Any) -> S3Response:
        """Call the boto3 method `operation` with `parameters`. `create_body` supplies a new body for each attempt."""
        if not self._has_responded:
            self._check_bucket()
        return self._request_with_retries(operation, create_body, parameters)

    def try_request(self, operation: str, **parameters: Any) -> S3Response | None:
        """Call `operation` with `parameters`. Return None if the target does not exist or a precondition fails."""
        try:
            return self.request(operation, **parameters)
        except PreconditionFailedError:
            return None

    def put_object(self, key: str, content: bytes, **parameters: Any) -> S3Response | None:
        """Write `content` to `key`. Return None if a precondition in `parameters` fails."""
        content_md5 = format_content_md5(compute_md5(content))
        return self.try_request("put_object", Key=key, Body=content, ContentMD5=content_md5, **parameters)

    def get_object(self, key: str) -> tuple[bytes, str] | None:
        """Return the content and the ETag of the small object at `key`, or None if it does not exist."""
        failure_count = 0
        while response := self.try_request("get_object", Key=key):
            try:
                with self._translate_errors(key), closing(response["Body"]) as body:
                    if "ETag" not in response:
                        raise create_invalid_endpoint_error(self.endpoint)
                    return body.read(), response["ETag"]
            except TransientError as error:
                failure_count += 1
                self._back_off_or_raise(error, failure_count)
        return None

    def read_range(self, key: str, etag: str, start: int, end: int) -> BlockStream:
        """Yield the bytes from `start` up to `end` of `key`, which must have `etag`. Resumes after a disconnect."""
        position = start
        failure_count = 0
        while position < end:
            # The response's ETag is compared instead of sending If-Match, whose syntax only a write probe reveals.
            response = self.request("get_object", Key=key, Range=f"bytes={position}-{end - 1}")
            try:
                with self._translate_errors(key), closing(response["Body"]) as body:
                    if response["ETag"] != etag or response["ContentLength"] != end - position:
                        url = self.format_url(key)
                        raise PreconditionFailedError(f"{url} changed while it was being read. Try again.")
                    while block := body.read(BLOCK_BYTES):
                        position += len(block)
                        failure_count = 0
                        yield block
            except TransientError as error:
                failure_count += 1
                self._back_off_or_raise(error, failure_count)

    def complete_upload(self, key: str, upload_id: str, part_etags: Sequence[str], **condition: Any) -> None:
        """Complete `upload_id` to `key` from `part_etags`, unless it no longer exists or `condition` fails."""
        upload_parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(part_etags, 1)]
        self.try_request(
            "complete_multipart_upload",
            Key=key,
            UploadId=upload_id,
            MultipartUpload={"Parts": upload_parts},
            **condition,
        )

    def list_pages(self, prefix: str) -> Iterator[list[S3Response]]:
        """Yield the objects whose keys start with `prefix`, as one list for each request."""
        parameters: dict[str, Any] = {"Prefix": prefix}
        while True:
            response = self.request("list_objects_v2", **parameters)
            if "IsTruncated" not in response:
                raise create_invalid_endpoint_error(self.endpoint)
            yield response.get("Contents", [])
            if not response["IsTruncated"]:
                return
            parameters["ContinuationToken"] = response["NextContinuationToken"]

    def list_objects(self, prefix: str) -> Iterator[S3Response]:
        """Yield the objects whose keys start with `prefix`, from every page."""
        return itertools.chain.from_iterable(self.list_pages(prefix))

    def list_uploads(self, prefix: str) -> Iterator[S3Response]:
        """Yield the unfinished multipart uploads whose keys start with `prefix`, from every page."""
        markers: dict[str, Any] = {}
        while True:
            page = self.request("list_multipart_uploads", Prefix=prefix, **markers)
            yield from page.get("Uploads", [])
            if not page.get("IsTruncated"):
                return
            next_markers = {}
            for name in ("KeyMarker", "UploadIdMarker"):
                if page.get(f"Next{name}"):
                    next_markers[name] = page[f"Next{name}"]
            if not next_markers or next_markers == markers:
                raise create_invalid_endpoint_error(self.endpoint)
            markers = next_markers

    def _check_bucket(self) -> None:
        """Raise if the bucket does not exist. Some servers would list it as empty, and create it on the first write."""
        try:
            self._request_with_retries("head_bucket", None, {})
        except PreconditionFailedError:
            raise create_missing_bucket_error(self.bucket, self.endpoint) from None
        except TransientError:
            raise
        except ArtsyncError as error:  # A HEAD response has no body, so the next request gives a better message.
            log.debug("%s", error)
        self._has_responded = True

    def _request_with_retries(
        self, operation: str, create_body: BodyFactory | None, parameters: dict[str, Any]
    ) -> S3Response:
        failure_count = 0
        reload_count = 0
        while True:
            self.clock.check_cancelled()
            generation = self._credentials.generation
            try:
                response = self._send_request(operation, create_body, parameters)
            except (AuthenticationRequiredError, AccessDeniedError) as error:
                reload_count += 1
                if reload_count > _MAX_RELOADS_PER_REQUEST or not self._renew_credentials(error, generation):
                    raise
            except (TransientError, ChecksumMismatchError) as error:
                failure_count += 1
                self._back_off_or_raise(error, failure_count)
                # A server that rejects the keys may reset the connection while the body is still being sent.
                if create_body and self._credentials.is_static:
                    self._credentials.reload(generation)
            except PreconditionFailedError:
                self._has_authenticated = True
                raise
            else:
                self._has_authenticated = True
                return response

    def _send_request(self, operation: str, create_body: BodyFactory | None, parameters: dict[str, Any]) -> S3Response:
        arguments = {"Bucket": self.bucket, **parameters, **self._encryption.get_parameters(operation)}
        # An error message names the source of a copy, or else the key or the prefix.
        key = parameters.get("CopySource", parameters).get("Key") or parameters.get("Prefix", "")
        try:
            with self._translate_errors(key):
                if create_body:
                    arguments["Body"] = create_body()
                return dict(getattr(self._boto_client, operation)(**arguments))
        except AuthenticationRequiredError, AccessDeniedError:
            if operation == "head_object":  # The response has no body, so only a GET reveals the error code.
                with suppress(PreconditionFailedError, ColdStorageError):
                    self._send_request("get_object", None, {"Key": key, "Range": "bytes=0-0"})["Body"].close()
            raise

    def _renew_credentials(self, error: ArtsyncError, failed_generation: int) -> bool:
        """Return whether there are newer credentials than those of `failed_generation`, which caused `error`."""
        credentials = self._credentials
        if isinstance(error, AccessDeniedError):  # A revoked session is denied, rather than reported as expired.
            return credentials.is_static and credentials.reload(failed_generation)
        if credentials.reload(failed_generation):
            return True
        if not (self.clock.retry_enabled and self._has_authenticated) or credentials.method == "env":
            return False
        for delay_seconds in _RENEWAL_DELAYS_SECONDS:
            self.clock.sleep(delay_seconds)
            if credentials.reload(failed_generation):
                return True
        self._has_authenticated = False  # Later requests fail without another wait.
        return False

    def _back_off_or_raise(self, error: Exception, failure_count: int) -> None:
        """Sleep before the next attempt, or raise `error` if `failure_count` has reached the limit."""
        is_transient = isinstance(error, TransientError)
        max_attempts = _MAX_FAIL_FAST_ATTEMPTS
        # An endpoint that has never responded is more likely mistyped than down.
        if is_transient and self.clock.retry_enabled and self._has_responded:
            max_attempts = _MAX_ATTEMPTS
        if failure_count >= max_attempts:
            raise error
        log.debug("Trying again: %s", error)
        if is_transient:
            backoff_seconds = min(2**failure_count / 4, _MAX_BACKOFF_SECONDS)
            self.clock.sleep(backoff_seconds * random.uniform(0.5, 1))

    @contextmanager
    def _translate_errors(self, key: str, extra_error_type: type[Exception] = BotoCoreError) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError, ResponseParserError, HTTPError, RuntimeError, extra_error_type) as error:
            if isinstance(error, RuntimeError) and not is_expiry_error(error):
                raise
            raise translate_error(error, RequestTarget(self.endpoint, self.bucket, key, self._encryption)) from error


def compute_md5(content: bytes | memoryview) -> str:
    """Return the MD5 of `content` in hex."""
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def format_content_md5(md5: str) -> str:
    """Convert the hex digest `md5` to the value of a Content-MD5 header."""
    return base64.b64encode(bytes.fromhex(md5)).decode()


def _create_session(profile: str) -> Any:
    session = botocore.session.Session(profile=profile or None)
    session.register_component("data_loader", _get_model_loader())
    return session


def _remove_expect_header(request: Any, **_: object) -> None:
    """Remove `Expect: 100-continue` from `request`, since it doubles the round trips for a small body."""
    del request.headers["Expect"]
