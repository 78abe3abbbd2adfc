"""The clock as an object, so that waits can be cancelled and tests need not wait."""

import threading
import time

from artsync._errors import OperationCancelled


class Clock:
    """Tells the time, sleeps, and carries an operation's cancellation.

    Setting `stop_event` cancels the operation. Without `retry_enabled`, transient failures are not waited out.
    """

    def __init__(self, *, retry_enabled: bool = True) -> None:
        self.retry_enabled = retry_enabled
        self.stop_event = threading.Event()

    def now(self) -> float:
        """Return the Unix time, which is comparable with file times."""
        return time.time()

    def monotonic(self) -> float:
        """Return the seconds since an arbitrary start. The value never decreases."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Wait for `seconds`. Raises OperationCancelled as soon as `stop_event` is set."""
        self.stop_event.wait(seconds)
        self.check_cancelled()

    def check_cancelled(self) -> None:
        """Raise OperationCancelled if `stop_event` is set."""
        if self.stop_event.is_set():
            raise OperationCancelled
