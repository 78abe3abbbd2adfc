"""The store for an S3 bucket. boto3 is optional and slow to import, so it is loaded only when a bucket is opened."""

from artsync._clock import Clock
from artsync._destination import S3Destination
from artsync._errors import UsageError
from artsync._state import StateCache
from artsync._storage.base import Store
from artsync._storage.s3.encryption import ServerSideEncryption


def open_bucket(
    bucket: S3Destination,
    state: StateCache,
    clock: Clock,
    limit_rate: int = 0,
    transfers: int = 8,
    endpoint: str = "",
    profile: str = "",
    sse: str = "",
    sse_key_id: str = "",
) -> Store:
    """Create the store for `bucket`, which caches lookups in `state` and waits on `clock`.

    `limit_rate` and `transfers` are the settings of those names. `endpoint`, `profile`, `sse` and `sse_key_id` are the
    settings with the prefix `s3_`. Raises UsageError if boto3 is not installed.
    """
    try:
        from artsync._storage.s3.client import S3Client
        from artsync._storage.s3.store import S3Store
    except ImportError as error:
        fix = "Install the extra artsync[s3], as by `pip install '.[s3]'` in a clone, or `pipx inject artsync boto3`."
        raise UsageError(f"{bucket} needs boto3 ({error}). {fix}") from None
    client = S3Client(bucket.name, endpoint, profile, clock, ServerSideEncryption(sse, sse_key_id))
    return S3Store(client, bucket.prefix, state, limit_rate, transfers)
