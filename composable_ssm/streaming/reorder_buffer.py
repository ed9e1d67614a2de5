"""Reordering of late rows, and deferral of rows with an implausibly late time."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from ..data import grids
from ..data.series import SeriesMetadata
from ..data.times import Clock
from ..model.durations import Days
from .outlier_gate import UPDATE_COLUMNS, FilterBank, ObservationBatch, OutlierGate

# A time more than this many data spans after the last may be a typo.
_MAX_SPANS_AHEAD = 10.0
# A step longer than this many usual steps is provisional. A wrong time that is nearer delays the
# stream by at most one observation.
_MAX_STEP_RATIO = 2.5
# Future times from which the usual step is measured. Their median ignores a night or a weekend.
_SAMPLED_TIME_COUNT = 6


def compute_max_step(metadata: SeriesMetadata, timestamp: float) -> float:
    """Return the longest step after ``timestamp``, in its units, that needs no checkpoint."""
    if metadata.frequency is None:
        return np.inf
    clock = metadata.clock
    last_time = clock.to_times(np.array([timestamp]))[0]
    times = grids.build_future_times(last_time, clock, _SAMPLED_TIME_COUNT, metadata.frequency)
    return _MAX_STEP_RATIO * float(np.median(np.diff(clock.to_timestamps(times))))


class ReorderBuffer(NamedTuple):
    """The immutable state of a stream. `update` returns a new instance."""

    current: OutlierGate
    guard: float | None = None
    first_timestamp: float = -np.inf  # of the fitted data
    lateness: float = 0.0  # in timestamp units
    committed: OutlierGate | None = None  # the state before the ``buffered`` rows
    buffered: ObservationBatch | None = None
    pending: ObservationBatch | None = None  # far-future rows awaiting confirmation
    # While the latest time is provisional: this buffer with that time's rows still ``pending``.
    checkpoint: ReorderBuffer | None = None

    @classmethod
    def from_bank(
        cls,
        bank: FilterBank,
        loglik: float,
        first_timestamp: float,
        clock: Clock,
        guard: Any,
        lateness: Any,
    ) -> ReorderBuffer:
        """Validate the ``guard`` and ``lateness`` of ``stream()``, and return an empty buffer."""
        if not (guard is None or (isinstance(guard, Real) and 0 < float(guard) < 0.01)):
            raise ValueError(f"guard= is a small p-value such as 1e-9, or None, not {guard!r}.")
        if lateness is not None and isinstance(lateness, Real) == clock.in_days:
            expected = (
                "a duration such as '10min'" if clock.in_days else "a number, as the times are"
            )
            raise ValueError(f"lateness= must be {expected}, not {lateness!r}.")
        max_delay = 0.0 if lateness is None else Days(lateness) * clock.unit
        if clock.in_days:
            max_delay = round(max_delay, 3)  # timestamps are in µs, with ns resolution
        if not 0 <= max_delay < np.inf:
            raise ValueError(f"lateness= must be finite and not negative, not {lateness!r}.")
        gate = OutlierGate(bank, loglik)
        return cls(
            gate,
            float(guard) if guard else None,
            float(first_timestamp),
            max_delay,
            gate if max_delay else None,
        )

    def get_earliest_timestamp(self) -> float:
        """Return the earliest timestamp that can still be assimilated, allowing for a rollback."""
        return (self.checkpoint or self)._get_earliest_without_rollback()

    def _get_earliest_without_rollback(self) -> float:
        timestamp = self.current.bank.timestamp
        return (
            timestamp
            if self.committed is None
            else max(timestamp - self.lateness, self.committed.bank.timestamp)
        )

    def select_base(self, timestamps: Array) -> ReorderBuffer:
        """Return the checkpoint if ``timestamps`` contradict the provisional time, else self."""
        contradicts = (self.get_earliest_timestamp() <= timestamps) & (
            timestamps < self._get_earliest_without_rollback()
        )
        return self.checkpoint if self.checkpoint and contradicts.any() else self

    def get_max_time_step(self, timestamp: float) -> float:
        """Return the largest time step after ``timestamp`` that needs no confirmation."""
        return (
            (_MAX_SPANS_AHEAD * (timestamp - self.first_timestamp) or np.inf)
            if self.guard
            else np.inf
        )

    def is_provisional_step(self, step: float, max_step: float) -> bool:
        """Return whether a time ``step`` timestamp units after the last needs a checkpoint."""
        return self.guard is not None and step > max(max_step, self.lateness)

    def update(
        self,
        batch: ObservationBatch,
        quantile_levels: Sequence[float],
        max_step: float,
        given_timestamps: Array,
    ) -> tuple[Array, ReorderBuffer]:
        """Assimilate rows that are sorted by time, and return their `UPDATE_COLUMNS`.

        Under a guard, a last time more than ``max_step`` after the previous one is provisional:
        it is assimilated, and rolled back if the next rows are earlier. Beyond `get_max_time_step`
        it is deferred instead. Steps are measured between ``given_timestamps``, which omit the
        zeros inserted for absent rows.
        """
        base = self.select_base(given_timestamps)
        out, buffer = base._update_rows(batch, quantile_levels, max_step, given_timestamps)
        if (
            base is not self
            and buffer.current.bank.timestamp < self.current.bank.timestamp
            and not buffer.pending
        ):
            # The rows that caused the rollback may be the late ones, so the next rows decide.
            buffer = buffer._replace(pending=base.pending)
        return out, buffer

    def _update_rows(
        self,
        batch: ObservationBatch,
        quantile_levels: Sequence[float],
        max_step: float,
        given_timestamps: Array,
    ) -> tuple[Array, ReorderBuffer]:
        timestamps = batch.rows.timestamps
        out = np.full((len(timestamps), len(UPDATE_COLUMNS)), np.nan)
        out[:, 0] = batch.y
        out[:, -1] = True
        taken = timestamps >= self._get_earliest_without_rollback()
        if not taken.any():
            return out, self
        timestamp = self.current.bank.timestamp
        if (
            self.checkpoint and timestamps[-1] <= timestamp
        ):  # nothing later confirms the provisional time
            out[taken], buffer = self._assimilate_in_order(
                [], batch.take_rows(taken), quantile_levels
            )
            return out, buffer._replace(
                checkpoint=self.checkpoint._defer_rows(batch.take_rows(taken))
            )

        confirmed = self._find_confirmed_rows(timestamps[taken])
        before = given_timestamps[given_timestamps < timestamps[-1]].max(initial=timestamp)
        is_last = timestamps > before
        if confirmed and (taken & ~is_last).any():
            before = max(before, confirmed[0].rows.timestamps[0])
        step = timestamps[-1] - before
        is_far = step > self.get_max_time_step(before) and not confirmed
        is_provisional = self.is_provisional_step(step, max_step)
        buffer = self._replace(pending=None, checkpoint=None)
        if not (is_far or is_provisional):
            out[taken], buffer = buffer._assimilate_in_order(
                confirmed, batch.take_rows(taken), quantile_levels
            )
            return out, buffer

        if (earlier := taken & ~is_last).any():
            out[earlier], buffer = buffer._assimilate_in_order(
                confirmed, batch.take_rows(earlier), quantile_levels
            )
            confirmed = []
        elif self.pending and self.pending.rows.timestamps[0] == timestamps[-1]:
            confirmed = [self.pending]
            buffer = buffer._replace(pending=self.pending)
        # Inserted zeros would conflict with the rows that cause a rollback, so they never wait.
        has_zeros = timestamps[is_last][0] < timestamps[-1]
        checkpoint = buffer if has_zeros else buffer._defer_rows(batch.take_rows(is_last))
        if is_far:
            return out, checkpoint._replace(checkpoint=None if earlier.any() else self.checkpoint)
        out[is_last], buffer = buffer._assimilate_in_order(
            confirmed, batch.take_rows(is_last), quantile_levels
        )
        return out, buffer._replace(pending=None, checkpoint=checkpoint)

    def _defer_rows(self, batch: ObservationBatch) -> ReorderBuffer:
        """Return this buffer with ``batch`` appended to the rows that wait for confirmation."""
        return self._replace(
            pending=ObservationBatch.concatenate([self.pending, batch]) if self.pending else batch
        )

    def _find_confirmed_rows(self, timestamps: Array) -> list[ObservationBatch]:
        """Return the pending rows if ``timestamps`` follow their time rather than the filter's."""
        if self.pending is None:
            return []
        far = self.pending.rows.timestamps[0]
        radius = (far - self.current.bank.timestamp) / 2
        # More observations at the same far-future time do not confirm it.
        is_near = (timestamps != far) & (np.abs(timestamps - far) < radius)
        # One earlier time may be a late row. Several from the filter's time on refute the far one.
        is_refuted = (
            timestamps[0] <= far - radius and len(np.unique(timestamps[timestamps < far])) > 1
        )
        return [self.pending] if is_near.any() and not is_refuted else []

    def _assimilate_in_order(
        self,
        confirmed: Sequence[ObservationBatch],
        batch: ObservationBatch,
        quantile_levels: Sequence[float],
    ) -> tuple[Array, ReorderBuffer]:
        """Assimilate ``confirmed`` and ``batch``, replaying from ``committed`` if late."""
        buffered = [] if self.buffered is None else [self.buffered]
        initial_gate = self.current
        earlier_batches = list(confirmed)
        if self.committed and batch.rows.timestamps[0] < self.current.bank.timestamp:
            initial_gate = self.committed
            earlier_batches = [*buffered, *confirmed]
            buffered = []
        combined = (
            ObservationBatch.concatenate([*earlier_batches, batch]) if earlier_batches else batch
        )
        order = np.argsort(combined.rows.timestamps, kind="stable")
        table, current = initial_gate.update(combined.take_rows(order), quantile_levels, self.guard)
        table = table[np.argsort(order)[-len(batch.y) :]]
        if self.committed is None:
            return table, self._replace(current=current)
        retained = ObservationBatch.concatenate([*buffered, combined.take_rows(order)])
        is_expired = retained.rows.timestamps < current.bank.timestamp - self.lateness
        committed = self.committed.update(
            retained.take_rows(is_expired), quantile_levels, self.guard
        )[1]
        return table, self._replace(
            current=current, committed=committed, buffered=retained.take_rows(~is_expired)
        )
