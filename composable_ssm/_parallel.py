"""Thread pools."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numba


def get_core_count() -> int:
    """Return the thread limit: the lower of Python's CPU count and ``NUMBA_NUM_THREADS``.

    Both default to the CPU affinity. ``PYTHON_CPU_COUNT`` and ``-X cpu_count`` set the first.
    """
    numba_thread_count = int(numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    return min(numba_thread_count, os.process_cpu_count() or 1)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> list[Result]:
    """Map ``function`` over ``items`` in a thread pool, in order. Kernels release the GIL."""
    items = list(items)
    thread_count = min(workers or get_core_count(), len(items))
    if thread_count <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
