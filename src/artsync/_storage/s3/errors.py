"""Translates botocore's exceptions and S3's error responses into errors that name the cause and the fix."""

from collections.abc import Mapping
from typing import NamedTuple

from botocore import exceptions
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from artsync._errors import (
    ArtsyncError,
    AuthenticationRequiredError,
    ConflictError,
    InsufficientSpaceError,
    UnavailableError,
    UsageError,
)
from artsync._storage.base import ColdStorageError
from artsync._storage.s3.encryption import ServerSideEncryption
from artsync._storage.s3.storage_classes import format_restore_command

_TRANSIENT_CODES = {"SlowDown", "RequestTimeout", "InternalError", "IncompleteBody", "OperationAborted"}
_NOT_FOUND_CODES = {"404", "NoSuchKey", "NoSuchUpload", "InvalidPart", "InvalidRange"}
_INVALID_CREDENTIALS_CODES = {
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidClientTokenId",
    "InvalidToken",
    "InvalidTokenId",
    "Unauthorized",
}
_EXPIRED_CREDENTIALS_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_WRITE_OPERATIONS = {"PutObject", "CreateMultipartUpload", "UploadPart", "UploadPartCopy", "CompleteMultipartUpload"}
_RENEWAL_ADVICE = (
    "Renew them in ~/.aws/credentials, or with `aws sso login`. A running process cannot see new values of "
    "AWS_SESSION_TOKEN and AWS_CREDENTIAL_EXPIRATION, so use a profile for a long job."
)
_WRONG_REGION_CODES = {"301", "PermanentRedirect", "AuthorizationHeaderMalformed", "InvalidRegion", "InvalidRegionName"}
_QUOTA_EXCEEDED_CODES = {"QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"}
_CREDENTIALS_ADVICE = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile with s3_profile."
_REQUIRED_PERMISSIONS = (
    "s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload, "
    "s3:ListMultipartUploadParts and s3:ListBucketMultipartUploads"
)
_MISSING_CREDENTIALS_ERRORS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
    exceptions.LoginError,
)
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)


class RequestTarget(NamedTuple):
    """What a failed request addressed, for its error message."""

    endpoint: str
    bucket: str
    key: str
    encryption: ServerSideEncryption

    @property
    def url(self) -> str:
        """The s3:// URL of the key."""
        return f"s3://{self.bucket}/{self.key}".rstrip("/")


class PreconditionFailedError(ConflictError):
    """The object or upload does not exist, or does not satisfy the request's precondition."""


class AccessDeniedError(ArtsyncError):
    """The credentials are valid, but lack a permission."""


class UnsupportedRequestError(ArtsyncError):
    """The server does not implement the operation, or one of its headers."""


class InvalidRequestError(ArtsyncError):
    """The server rejected the request for a reason that has no class of its own."""


class ChecksumMismatchError(ArtsyncError):
    """The server received different bytes than were sent, and stored nothing."""


class TransientError(UnavailableError):
    """A network or server failure that a retry may resolve."""


def create_missing_bucket_error(bucket: str, endpoint: str) -> UnavailableError:
    """Create the error for a `bucket` that does not exist at `endpoint`."""
    return UnavailableError(f"There is no bucket {bucket} at {endpoint}. Check its name and s3_endpoint, or create it.")


def create_invalid_endpoint_error(endpoint: str) -> UnavailableError:
    """Create the error for an `endpoint` whose responses are not those of the S3 API."""
    return UnavailableError(f"{endpoint} does not answer as an S3 server does. Check s3_endpoint, and any proxy.")


def is_expiry_error(error: Exception) -> bool:
    """Return whether `error` is the plain RuntimeError that botocore raises for credentials past their expiry time."""
    return isinstance(error, RuntimeError) and "credentials are still expired" in str(error)


def translate_error(error: Exception, target: RequestTarget) -> ArtsyncError:
    """Translate `error`, which botocore raised for a request to `target`."""
    url = target.url
    endpoint = target.endpoint
    if isinstance(error, exceptions.ClientError):
        return _translate_error_response(error, target)
    if is_expiry_error(error):
        return AuthenticationRequiredError(f"The AWS credentials for {url} have expired. {_RENEWAL_ADVICE}")
    if isinstance(error, _MISSING_CREDENTIALS_ERRORS):
        return AuthenticationRequiredError(
            f"There is no key for {url}: {error}. {_CREDENTIALS_ADVICE} For SSO, run `aws sso login`."
        )
    if isinstance(error, exceptions.ProfileNotFound):
        return UsageError(f"{error}. Check s3_profile and AWS_PROFILE, or make it with `aws configure --profile`.")
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE" in str(error):
        return UnavailableError(f"The certificate of {endpoint} is not trusted: {error}. Name its CA in AWS_CA_BUNDLE.")
    if isinstance(error, _NETWORK_ERRORS):
        return TransientError(f"Cannot reach {endpoint}: {error}. Check the network, s3_endpoint and the region.")
    if isinstance(error, ResponseParserError):
        return create_invalid_endpoint_error(endpoint)
    return UsageError(f"Cannot use {url}: {error}. Check s3_endpoint, and AWS's variables and config file.")


def _translate_error_response(error: exceptions.ClientError, target: RequestTarget) -> ArtsyncError:
    url = target.url
    bucket = target.bucket
    endpoint = target.endpoint
    details = error.response.get("Error", {})
    response_metadata = error.response.get("ResponseMetadata", {})
    code = details.get("Code") or ""
    status = response_metadata.get("HTTPStatusCode", 0)
    summary = f"{code}: {details.get('Message') or status}".rstrip(".")
    if code == "NoSuchBucket":
        return create_missing_bucket_error(bucket, endpoint)
    if code in _NOT_FOUND_CODES or code == "ConditionalRequestConflict" or status == 412:
        return PreconditionFailedError(f"{url} was changed, moved or removed while it was in use. Try again.")
    mentions_expired_token = "expired" in summary.lower() and "token" in summary.lower()
    if code in _EXPIRED_CREDENTIALS_CODES or (status in (400, 401, 403) and mentions_expired_token):
        return AuthenticationRequiredError(f"The AWS credentials for {url} have expired ({summary}). {_RENEWAL_ADVICE}")
    if code == "400" and error.operation_name in ("HeadObject", "HeadBucket"):
        return AuthenticationRequiredError(
            f"{endpoint} answered a HEAD request for {url} with status 400, which usually means that the AWS "
            f"credentials have expired. {_RENEWAL_ADVICE}"
        )
    if code in _INVALID_CREDENTIALS_CODES or status == 401:
        return AuthenticationRequiredError(f"{endpoint} does not accept the key ({summary}). {_CREDENTIALS_ADVICE}")
    if code in _WRONG_REGION_CODES:
        headers = response_metadata.get("HTTPHeaders", {})
        region = details.get("Region") or headers.get("x-amz-bucket-region") or "its region"
        return UnavailableError(f"The bucket {bucket} is in another region ({summary}). Set AWS_REGION to {region}.")
    if code == "InvalidObjectState":
        return _create_cold_storage_error(details, target)
    if code == "RequestTimeTooSkewed":
        return UnavailableError(f"This machine's clock is too far from that of {endpoint}. Set it right.")
    if code in _QUOTA_EXCEEDED_CODES or status == 507:
        return InsufficientSpaceError(
            f"There is no space for {url} ({summary}). Free some, or raise the bucket's quota."
        )
    if code in ("BadDigest", "InvalidDigest"):
        return ChecksumMismatchError(
            f"{url} kept arriving damaged, so it was not stored. Check the network and any proxy."
        )
    if code.startswith("KMS."):
        return AccessDeniedError(f"KMS rejected a request for {url} ({summary}). {target.encryption.format_advice()}")
    return _translate_status(status, code, summary, error.operation_name, target)


def _create_cold_storage_error(details: Mapping[str, str], target: RequestTarget) -> ColdStorageError:
    tier = details.get("AccessTier") or details.get("StorageClass")
    tier_suffix = f" ({tier})" if tier else ""
    command = format_restore_command(target.bucket, target.key, is_intelligent_tiering="AccessTier" in details)
    return ColdStorageError(
        f"{target.url} is in cold storage{tier_suffix}. Restore it with `{command}`, and try again "
        "when the restore has finished. `artsync verify` lists an archive's other objects that need a restore."
    )


def _translate_status(status: int, code: str, summary: str, operation: str, target: RequestTarget) -> ArtsyncError:
    """Classify a response by its HTTP `status`, when its `code` has no specific message."""
    url = target.url
    endpoint = target.endpoint
    is_write = operation in _WRITE_OPERATIONS
    encryption_advice = f" {target.encryption.format_advice()}" if is_write else ""
    if status == 403:
        return AccessDeniedError(
            f"The key may not use {url} ({summary}). It needs {_REQUIRED_PERMISSIONS}.{encryption_advice}"
        )
    if not target.encryption.effective_algorithm and "encrypt" not in summary.lower():
        encryption_advice = ""
    if status == 501:
        advice = encryption_advice or " Use another server."
        return UnsupportedRequestError(f"{endpoint} lacks something that artsync needs for {url} ({summary}).{advice}")
    if code in _TRANSIENT_CODES or status in (408, 429) or status >= 500:
        return TransientError(f"{endpoint} is busy or failing ({summary}). Try again later.{encryption_advice}")
    advice = encryption_advice or " Check the name and s3_endpoint."
    return InvalidRequestError(f"{endpoint} refused a request about {url} ({summary}).{advice}")
