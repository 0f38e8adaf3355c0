"""An ordered parallel map on threads, and the limit on their number."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from functools import cache
from pathlib import Path

from ksvd_denoise.validation import check_integer

_PENDING_ITEMS_PER_WORKER = 4  # Bounds the memory of results that the caller has not consumed.
_SYSTEM_ROOT = Path("/")
# The files that hold the CPU quota and its period, by mount point.
_CGROUP_QUOTA_FILES = {
    "sys/fs/cgroup": ["cpu.max"],  # cgroup v2
    "sys/fs/cgroup/cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"],  # cgroup v1
}

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
# One event for each enclosing `map_parallel`.
_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_events", default=())


def get_thread_count() -> int:
    """Return the number of threads that the calling code may use."""
    if limit := _thread_limit.get():
        return limit
    return min([os.process_cpu_count() or 1, *_read_cpu_quotas(_SYSTEM_ROOT)])


@cache
def _read_cpu_quotas(root: Path) -> list[int]:
    """Return the CPU quotas, in whole cores, of this process's cgroup and its ancestors."""
    cgroups = [Path()]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup_name = line.split(":", 2)
            if {"", "cpu"} & set(controllers.split(",")):  # cgroup v2 lists no controllers.
                cgroup = Path(cgroup_name.lstrip("/"))
                cgroups += [cgroup, *cgroup.parents]
    quotas = []
    for cgroup in cgroups:
        for mount_point, file_names in _CGROUP_QUOTA_FILES.items():
            with suppress(OSError, ValueError):  # No such file, or "max" for no quota.
                contents = [(root / mount_point / cgroup / name).read_text() for name in file_names]
                quota, period = map(int, " ".join(contents).split())
                if quota > 0:
                    quotas.append(max(1, quota // period))
    return quotas


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Set the number of threads for the calls made in a `with` block.

    Results do not depend on the number of threads. The limit is a context variable, so it does not
    affect other threads of the application. Blocks can be nested, and the innermost one applies.

    Parameters
    ----------
    count : int
        The number of threads, at least 1. With 1, all work runs in the calling thread. Outside any
        block it is `os.process_cpu_count()`, or the cgroup's CPU quota if that is lower.

    Raises
    ------
    InputError
        If `count` is not a positive integer.
    """
    check_integer("count", count)
    with _thread_limit.set(count):
        yield


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, n_workers: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computing a few items ahead on threads.

    `n_workers` defaults to `get_thread_count()`. That count is divided among the workers, so nested
    maps never oversubscribe the processor. When the caller stops iterating, for example on Ctrl-C,
    nested maps raise `CancelledError` at their next item, and this map waits for its running items.
    """
    remaining_items = deque(items)
    n_workers = min(n_workers or get_thread_count(), len(remaining_items))

    def process_item(item: Item) -> Result:
        """Return `function(item)`, or raise `CancelledError` if an enclosing map has stopped."""
        if any(event.is_set() for event in _cancel_events.get()):
            raise CancelledError
        return function(item)

    if n_workers > 1:
        yield from _map_on_pool(process_item, remaining_items, n_workers)
    # With several workers, items remain only if the interpreter is shutting down.
    yield from map(process_item, remaining_items)


def _map_on_pool[Item, Result](
    function: Callable[[Item], Result], items: deque[Item], n_workers: int
) -> Iterator[Result]:
    """Pop `items` and yield their results in order, until none is left or the pool rejects one."""
    cancel_event = threading.Event()
    context = Context()
    context.run(_thread_limit.set, max(1, get_thread_count() // n_workers))
    context.run(_cancel_events.set, (*_cancel_events.get(), cancel_event))
    # `Executor.map(buffersize=...)` cannot replace this queue: when it is closed, it does not wait
    # for running items, which would go on writing to the caller's arrays and files.
    futures: deque[Future[Result]] = deque()
    with _acquire_pool(n_workers) as pool:
        try:
            while True:
                while items and len(futures) < _PENDING_ITEMS_PER_WORKER * n_workers:
                    future = _try_submit(pool, context.copy().run, function, items[0])
                    if future is None:
                        break
                    futures.append(future)
                    items.popleft()
                if not futures:
                    return
                yield futures[0].result()
                futures.popleft()
        finally:
            cancel_event.set()
            wait(futures)


def _try_submit[Result](
    pool: ThreadPoolExecutor, function: Callable[..., Result], *arguments: object
) -> Future[Result] | None:
    """Schedule `function(*arguments)`, or return None if the interpreter is shutting down.

    Shutdown starts when the main thread returns, although non-daemon threads keep running.
    """
    try:
        return pool.submit(function, *arguments)
    except RuntimeError as error:
        # "can't start new thread" must propagate: the call is already queued and could run twice.
        if "shutdown" not in str(error):
            raise
        return None


@contextmanager
def _acquire_pool(n_workers: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `n_workers` threads for exclusive use, and keep it for reuse afterwards.

    Starting and scheduling new threads takes longer than a small work item does.
    """
    idle_pools = _get_idle_pools(os.getpid(), n_workers)
    try:
        pool = idle_pools.pop()
    except IndexError:
        pool = ThreadPoolExecutor(n_workers)
    try:
        yield pool
    finally:
        idle_pools.append(pool)


@cache
def _get_idle_pools(process_id: int, n_workers: int) -> list[ThreadPoolExecutor]:
    """Return the mutable list of idle pools with `n_workers` threads.

    `process_id` is part of the key because a forked process inherits none of its parent's threads.
    """
    return []
