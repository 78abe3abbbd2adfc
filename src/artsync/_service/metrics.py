"""Keeps upload totals in the state directory, and writes them to `metrics_file` in Prometheus's text format."""

import logging
import threading
from dataclasses import dataclass

lazy from prometheus_client import CollectorRegistry, Gauge, write_to_textfile
lazy from prometheus_client.core import CounterMetricFamily

from artsync._context import Context

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _BytesSentCollector:
    """A `Counter` would add a creation time, which is meaningless for a total that is kept across processes."""

    bytes_sent: float

    def collect(self) -> list[CounterMetricFamily]:
        return [CounterMetricFamily("artsync_bytes_sent", "Bytes uploaded.", self.bytes_sent)]


class MetricsWriter:
    """The metrics for the destination of `context`. It does nothing unless `metrics_file` is configured."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()

    def record_upload(self, bytes_sent: int, *, is_success: bool) -> None:
        """Add `bytes_sent` to the total. With `is_success`, also update the time of the last success."""
        if self._context.config.metrics_file:
            self._update_totals(bytes_sent, is_success)

    def write_file(self, waiting_count: int, failing_count: int) -> None:
        """Write the totals, with the `waiting_count` and `failing_count` of the sync that has just ended."""
        path = self._context.config.metrics_file
        if not path:
            return
        totals = self._update_totals(0, is_success=not failing_count)
        registry = CollectorRegistry()
        registry.register(_BytesSentCollector(totals["bytes_sent"]))
        for name, description, value in (
            ("last_success_timestamp_seconds", "The last upload, or pass without a failure.", totals["last_success"]),
            ("last_pass_timestamp_seconds", "When this file was written.", self._context.clock.now()),
            ("runs_waiting", "Runs that are unfinished, or queued for upload.", waiting_count),
            ("runs_failing", "Runs and roots whose last try failed or was refused.", failing_count),
        ):
            Gauge(f"artsync_{name}", description, registry=registry).set(value)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_to_textfile(str(path), registry)
        except OSError as error:
            log.warning("Cannot write the metrics_file %s: %s.", path, error.strerror)

    def _update_totals(self, bytes_sent: int, is_success: bool) -> dict[str, float]:
        context = self._context
        with self._lock:
            totals = {"bytes_sent": 0.0, "last_success": 0.0} | context.state.get("totals", context.destination)
            totals["bytes_sent"] += bytes_sent
            if is_success:
                totals["last_success"] = context.clock.now()
            context.state.put("totals", context.destination, totals)
        return totals
