"""The condition of a bucket: what the current credentials may do, and what the server does not enforce."""

from contextlib import suppress

from artsync._errors import ArtsyncError
from artsync._storage.base import Health, ObjectInfo, ReadOnlyDestinationError
from artsync._storage.s3.capabilities import S3Capabilities
from artsync._storage.s3.client import S3Client
from artsync._storage.s3.errors import AccessDeniedError, InvalidRequestError, UnsupportedRequestError


class S3Health(Health):
    """The condition of the keys below `prefix` in the bucket of `client`."""

    def __init__(self, client: S3Client, capabilities: S3Capabilities, prefix: str) -> None:
        self._client = client
        self._capabilities = capabilities
        self._prefix = prefix

    def check_writable(self) -> None:
        """Probe the server again, since a cached result says nothing about the current key or bucket policy."""
        try:
            self._capabilities.get_server_capabilities(fresh=True)
        except (AccessDeniedError, InvalidRequestError, UnsupportedRequestError) as error:
            raise ReadOnlyDestinationError(str(error)) from error

    def get_remove_error(self, info: ObjectInfo) -> str:
        return "" if self._capabilities.can_delete() else self._format_delete_denial()

    def get_warnings(self, probe: ObjectInfo) -> list[str]:
        server = self._capabilities.get_server_capabilities(fresh=True)
        endpoint = self._client.endpoint
        warnings = []
        if not server.can_delete:
            warnings.append(self._format_delete_denial())
        elif not server.has_conditional_delete:
            warnings.append(
                f"{endpoint} ignores conditions on deleting, so `rm` and `mv` leave an empty object under the old name"
            )
        if not server.verifies_md5:
            warnings.append(f"{endpoint} ignores Content-MD5, so the MD5 that it answers with is checked instead")
        with suppress(ArtsyncError):
            if self._client.request("get_bucket_versioning").get("Status") == "Enabled":
                warnings.append(
                    "the bucket keeps old versions, so nothing is freed until a lifecycle rule expires them"
                )
        return warnings

    def _format_delete_denial(self) -> str:
        return f"the key may not delete in {self._client.format_url(self._prefix)}; allow it s3:DeleteObject"
