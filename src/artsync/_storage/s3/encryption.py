"""Server-side encryption: the parameters that request it, and its effect on ETags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from artsync._errors import UsageError

_KMS = "aws:kms"
# Upload parts, copied parts and the completion inherit the setting of their multipart upload, and reject the headers.
_OBJECT_CREATING_OPERATIONS = ("put_object", "create_multipart_upload")


@dataclass(frozen=True)
class ServerSideEncryption:
    """The values of `s3_sse` and `s3_sse_key_id`. A key id alone implies aws:kms."""

    algorithm: str = ""
    key_id: str = ""

    def __post_init__(self) -> None:
        if self.key_id and self.algorithm not in ("", _KMS):
            raise UsageError(f"s3_sse_key_id requires s3_sse = {_KMS}, but s3_sse is {self.algorithm}. Change either.")

    @property
    def effective_algorithm(self) -> str:
        """The value of the x-amz-server-side-encryption header, or an empty string if none is sent."""
        return _KMS if self.key_id else self.algorithm

    def get_parameters(self, operation: str) -> dict[str, str]:
        """Return the boto3 parameters to add to a request for `operation`."""
        if operation not in _OBJECT_CREATING_OPERATIONS:
            return {}
        parameters = {"ServerSideEncryption": self.effective_algorithm, "SSEKMSKeyId": self.key_id}
        return {name: value for name, value in parameters.items() if value}

    def format_advice(self) -> str:
        """Return the sentence that an error adds when the server rejects a write."""
        if not self.effective_algorithm:
            return (
                "If the bucket policy requires server-side encryption, set s3_sse (AES256 or aws:kms), and "
                "s3_sse_key_id for a specific KMS key."
            )
        advice = (
            f"Check that the server and the bucket policy accept s3_sse = {self.effective_algorithm} and "
            f"s3_sse_key_id = {self.key_id or '(unset)'}."
        )
        if self.effective_algorithm == _KMS:
            advice += " The KMS key must allow kms:GenerateDataKey and kms:Decrypt."
        return advice


def is_kms_encrypted(response: Mapping[str, Any]) -> bool:
    """Return whether `response` describes a KMS-encrypted object or upload part, whose ETag is not an MD5."""
    return str(response.get("ServerSideEncryption", "")).startswith(_KMS)
