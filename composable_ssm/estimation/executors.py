"""Running functions on batches of series, with any executor."""

import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from operator import call
from typing import Any

import numpy as np

from .._parallel import get_core_count
from .._progress import create_progress_bar
from .._types import Array

BatchFunction = Callable[[Any, Any], Any]
# Maximum rows and series per batch: enough to amortize Python overhead on any executor.
_MAX_BATCH_ROWS = 6000
_MAX_BATCH_SERIES = 128
# Even a small panel is split into this many batches, to use several workers.
MIN_BATCH_COUNT = 4
# This worker process's cache of the latest run's batches, by (run id, batch index).
_BATCH_CACHE: dict[tuple[str, int], Any] = {}


def split_into_batches(lengths: Array, min_batch_count: int = MIN_BATCH_COUNT) -> list[Array]:
    """Group series indices by similar length, into at least ``min_batch_count`` if possible."""
    order = np.argsort(-lengths, kind="stable")
    batches = []
    while len(order):
        size = max(
            1,
            min(
                _MAX_BATCH_ROWS // lengths[order[0]],
                _MAX_BATCH_SERIES,
                -(-len(lengths) // min_batch_count),
            ),
        )
        batches.append(order[:size])
        order = order[size:]
    return batches


def _is_dask(executor: Any) -> bool:
    return hasattr(executor, "scatter")


def _run_with_cached_batch(
    function: BatchFunction, cache_key: tuple[str, int], batch: Any, request: Any
) -> list[Any]:
    """Return ``[function(batch, request)]``, or ``[]`` if ``batch`` is None and not cached."""
    if batch is not None:
        for stale_key in [key for key in _BATCH_CACHE if key[0] != cache_key[0]]:
            _BATCH_CACHE.pop(stale_key, None)
        _BATCH_CACHE[cache_key] = batch
    batch = _BATCH_CACHE.get(cache_key)
    return [] if batch is None else [function(batch, request)]


def _return_batch(batch: Any) -> Any:
    return batch


def _submit_to_workers(
    client: Any, workers: Sequence[str], job: Callable[[Any], Any], requests: Sequence[Any]
) -> list[Any]:
    """Return a Dask future of ``job(request)`` for each request, spread over ``workers``."""
    # Scattered data are lost with their workers. The scheduler can recompute a submitted task.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        job_future = client.submit(_return_batch, job, pure=False)
    return [
        client.submit(
            call, job_future, request, pure=False, workers=[worker], allow_other_workers=True
        )
        for request, worker in zip(requests, cycle(workers), strict=False)
    ]


class BatchRunner:
    """Runs functions on batches, sending each batch to a worker only once across rounds.

    A result depends only on its batch and request, so it is the same on any executor, and Dask can
    recompute it if a worker dies.
    """

    def __init__(
        self,
        executor: Any,
        thread_count: int | None,
        batches: Sequence[Any],
        round_count: int,
        *,
        progress: bool,
    ) -> None:
        self.is_dask = _is_dask(executor)
        if not (executor is None or self.is_dask or isinstance(executor, Executor)):
            raise TypeError(
                f"executor= takes a concurrent.futures.Executor or a Dask Client, not {executor!r}."
            )
        is_inline = executor is None and len(batches) == 1
        self.owned_executor = (
            ThreadPoolExecutor(thread_count or get_core_count())
            if executor is None and not is_inline
            else None
        )
        self.executor: Any = executor or self.owned_executor
        self.run_id = uuid.uuid4().hex
        self.has_sent_batches = False
        # Submitted and not scattered, so that the scheduler can replace what a dead worker held.
        self.batches = (
            [executor.submit(_return_batch, batch, pure=False) for batch in batches]
            if self.is_dask
            else batches
        )
        self.bar: Any = (
            None
            if is_inline
            else create_progress_bar(round_count * len(batches), "Fitting", enabled=progress)
        )

    def __enter__(self) -> BatchRunner:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.owned_executor:
            self.owned_executor.shutdown(cancel_futures=True)

    def map(self, function: BatchFunction, requests: Sequence[Any]) -> list[Any]:
        """Return ``function(batch, request)`` for each batch and its entry in ``requests``."""
        if self.executor is None:
            return [function(self.batches[0], requests[0])]
        submit = self.executor.submit
        jobs = list(zip(self.batches, requests, strict=True))
        if self.is_dask or isinstance(self.executor, ThreadPoolExecutor):
            options = {"pure": False} if self.is_dask else {}
            futures = [submit(function, *pair, **options) for pair in jobs]
            return [self._report_progress(future.result()) for future in futures]
        futures = [
            submit(
                _run_with_cached_batch,
                function,
                (self.run_id, i),
                None if self.has_sent_batches else batch,
                request,
            )
            for i, (batch, request) in enumerate(jobs)
        ]
        self.has_sent_batches = True
        for i, future in enumerate(futures):
            if not self._report_progress(future.result()):
                futures[i] = submit(_run_with_cached_batch, function, (self.run_id, i), *jobs[i])
        return [future.result()[0] for future in futures]

    def _report_progress(self, result: Any) -> Any:
        self.bar.total = max(self.bar.total, self.bar.n + 1)
        self.bar.update()
        return result


class PredictionExecutor:
    """Runs predictions on the Dask client of the fit while it is open, and otherwise locally."""

    def __init__(self, executor: Any = None) -> None:
        # Other executors do not say whether they have been shut down.
        self.client = executor if _is_dask(executor) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return PredictionExecutor, ()  # a connection cannot be copied

    def map(
        self,
        function: BatchFunction,
        common: Any,
        requests: Sequence[Any],
        *,
        use_threads: bool = False,
    ) -> Iterator[Any]:
        """Yield ``function(common, request)`` for each request, in order.

        Locally, ``use_threads`` helps only functions on large arrays: others contend for the GIL.
        """
        # One opaque object: Dask would send a list item by item, each with all that they share.
        client = self.client
        job = partial(function, common)
        workers = list(client.nthreads()) if client and client.status == "running" else []
        if workers:
            futures = _submit_to_workers(client, workers, job, requests)
            while futures:
                yield futures.pop(0).result()
        elif use_threads:
            with ThreadPoolExecutor(get_core_count()) as pool:
                yield from pool.map(job, requests, buffersize=2 * get_core_count())
        else:
            yield from map(job, requests)
