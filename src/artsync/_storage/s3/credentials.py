"""AWS credentials that can be loaded again. botocore reads `~/.aws` only once for each session."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from botocore.credentials import RefreshableCredentials, create_credential_resolver
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

_MACHINE_ROLE_METHODS = ("container-role", "iam-role")

log = logging.getLogger(__name__)


class ReloadableCredentials:
    """Serves botocore as both the credential provider and the credentials, so a reload keeps the client's endpoint."""

    def __init__(self, create_session: Callable[[], Any], region: str | None) -> None:
        self._create_session = create_session
        self._region = region
        self._lock = threading.Lock()
        self._last_used_keys: Any = None
        self._credentials = self._resolve_credentials()
        self.generation = 0  # Incremented by each reload that finds different keys.

    @property
    def method(self) -> str:
        """The name of the botocore provider that supplied the credentials, or an empty string if none did."""
        return str(self._credentials.method) if self._credentials else ""

    @property
    def is_static(self) -> bool:
        """Whether botocore would use the same keys indefinitely."""
        return not isinstance(self._credentials, RefreshableCredentials)

    def load_credentials(self) -> ReloadableCredentials:
        """Return the credentials, as botocore's provider interface requires."""
        return self

    def get_frozen_credentials(self) -> Any:
        """Return the keys that botocore signs one request with."""
        if not self._credentials:
            raise NoCredentialsError
        keys = self._credentials.get_frozen_credentials()
        self._last_used_keys = keys
        return keys

    def get_deferred_property(self, property_name: str) -> Callable[[], Any]:
        """Return a getter for `property_name`, as botocore's endpoint resolver requires."""
        return lambda: getattr(self._credentials, property_name, None)

    def reload(self, failed_generation: int) -> bool:
        """Read the credential sources again. Return whether the keys differ from those of `failed_generation`."""
        with self._lock:
            if self.generation != failed_generation:  # Another thread has reloaded them.
                return True
            try:
                credentials = self._resolve_credentials(self.method)
                keys = credentials.get_frozen_credentials() if credentials else None
            except (BotoCoreError, ClientError, RuntimeError, ValueError) as error:
                log.debug("Cannot reload the AWS credentials: %s", error)  # The file may be partly written.
                return False
            if not keys or keys == self._last_used_keys:
                return False
            self._credentials = credentials
            self.generation += 1
            log.debug("Reloaded the AWS credentials from %s.", self.method)
            return True

    def _resolve_credentials(self, previous_method: str = "") -> Any:
        resolver = create_credential_resolver(self._create_session(), region_name=self._region)
        if previous_method and previous_method not in _MACHINE_ROLE_METHODS:
            # A file that is empty while it is rewritten must not switch the process to the machine's role.
            for method in _MACHINE_ROLE_METHODS:
                resolver.remove(method)
        return resolver.load_credentials()
