"""Starts threads: daemon threads, background calls, periodic tasks and pools."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

from artsync._clock import Clock
from artsync._errors import ConflictError, OperationCancelled

_MAX_CPU_THREADS = 4
_SHUTDOWN_TIMEOUT_SECONDS = 2
_MAX_PENDING_CALLBACKS = 4
_CALLBACK_THREAD_THRESHOLD_BYTES = 2**22


def start_daemon_thread[*Ts](target: Callable[[*Ts], object], *arguments: *Ts) -> threading.Thread:
    """Call `target` with `arguments` in a new thread, which never delays the exit of the process."""
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Start `function` in a new daemon thread, and return a future for its result."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    start_daemon_thread(run)
    return future


def start_periodic_task(clock: Clock, task: Callable[[], float], initial_delay_seconds: float) -> threading.Thread:
    """Call `task` in a daemon thread after `initial_delay_seconds`, and repeatedly until `clock` is stopped.

    `task` returns the seconds until its next call.
    """

    def run_until_stopped() -> None:
        with suppress(OperationCancelled):
            clock.sleep(initial_delay_seconds)
            while True:
                clock.sleep(task())

    return start_daemon_thread(run_until_stopped)


def get_thread_count() -> int:
    """Return the number of threads for compression and hashing, from the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), _MAX_CPU_THREADS)
    return min(os.cpu_count() or 1, _MAX_CPU_THREADS)


def get_thread_pool() -> ThreadPoolExecutor:
    """Return the pool that all transfers share. A forked child gets its own, since it inherits no threads."""
    return _get_process_thread_pool(os.getpid())


@cache
def _get_process_thread_pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_thread_count(), "deflate")


class WorkerPool:
    """Runs tasks on up to `max_threads` daemon threads, until `clock` is cancelled.

    Unlike with ThreadPoolExecutor, a blocked thread cannot delay the exit of the process.
    """

    def __init__(self, clock: Clock, max_threads: int) -> None:
        self._clock = clock
        self._max_threads = max_threads
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends a thread.
        # One for each thread. Thread.join would treat a thread as finished once Ctrl-C has interrupted the join.
        self._exit_events: list[threading.Event] = []

    def submit(self, task: Callable[[], None]) -> None:
        """Queue `task`, which must handle its own errors."""
        self._tasks.put(task)
        if len(self._exit_events) < self._max_threads:
            exit_event = threading.Event()
            self._exit_events.append(exit_event)
            start_daemon_thread(self._run_tasks, exit_event)

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        """Wait for the tasks. After an exception, or if the wait is interrupted, cancel them."""
        for _event in self._exit_events:
            self._tasks.put(None)
        try:
            if exception_type is None:
                for exit_event in self._exit_events:
                    exit_event.wait()
        finally:
            if exception_type or not all(exit_event.is_set() for exit_event in self._exit_events):
                self._cancel_tasks()

    def _cancel_tasks(self) -> None:
        self._clock.stop_event.set()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for exit_event in self._exit_events:
            exit_event.wait(deadline - time.monotonic())

    def _run_tasks(self, exit_event: threading.Event) -> None:
        try:
            for task in iter(self._tasks.get, None):
                self._clock.check_cancelled()
                task()
        except OperationCancelled:
            return
        finally:
            exit_event.set()


def map_in_parallel[T, R](function: Callable[[T], R], items: Sequence[T], clock: Clock, max_threads: int) -> list[R]:
    """Return the results of `function` for `items`, in order, from up to `max_threads` threads that `clock` cancels.

    No item is started after an error, except after a ConflictError, which concerns only its own item. Any other error
    is raised in preference to that one.
    """
    if len(items) <= 1 or max_threads <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    fatal_errors: list[Exception] = []
    conflict_errors: list[ConflictError] = []

    def process_item(index: int) -> None:
        if fatal_errors:
            return
        try:
            results[index] = function(items[index])
        except ConflictError as error:
            conflict_errors.append(error)
        except Exception as error:
            fatal_errors.append(error)

    with WorkerPool(clock, max_threads) as pool:
        for index in range(len(items)):
            pool.submit(partial(process_item, index))
    clock.check_cancelled()
    if fatal_errors:
        raise fatal_errors[0]
    if conflict_errors:
        raise conflict_errors[0]
    return [results[index] for index in range(len(items))]


def tee_blocks(blocks: Iterable[bytes], callback: Callable[[bytes], object]) -> Iterator[bytes]:
    """Yield `blocks`, and pass each to `callback` in order. All the calls have returned when the iterator ends.

    After the first few blocks, the calls run on a background thread.
    """
    blocks = iter(blocks)
    size_bytes = 0
    while size_bytes <= _CALLBACK_THREAD_THRESHOLD_BYTES:
        block = next(blocks, None)
        if block is None:
            return
        callback(block)
        yield block
        size_bytes += len(block)

    pending_calls: deque[Future[object]] = deque()
    with ThreadPoolExecutor(1, "block-callback") as executor:
        for block in blocks:
            pending_calls.append(executor.submit(callback, block))
            yield block
            if len(pending_calls) > _MAX_PENDING_CALLBACKS:
                pending_calls.popleft().result()
        for pending_call in pending_calls:
            pending_call.result()
