"""A state machine that feeds one series to a stream and to a fit's `update`, in any batches."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ..api.evaluate import filter as run_filter
from ..api.fit import fit
from ..io.load import load
from ..model.components.processes import Process
from ..model.families.base import Family
from ..results.stream import Stream
from .properties import assert_predictions_close, slice_inputs
from .strategies import FAMILIES, PROCESSES, cases


class StreamMachine(RuleBasedStateMachine):
    """An unguarded stream equals the filter, and `update` equals conditioning on all the rows.

    Run it as ``TestStreams = StreamMachine.TestCase``. Subclass it to set the components.
    """

    processes: ClassVar[Sequence[Process]] = PROCESSES
    families: ClassVar[Sequence[Family]] = FAMILIES

    @initialize(data=st.data())
    def initialize_stream(self, data: st.DataObject) -> None:
        """Draw a case, fit its first observation and start a stream."""
        self.model, y, inputs = data.draw(cases(self.processes, self.families))
        # Drop tied times: updating at an existing time would replace that row.
        rows = np.flatnonzero(~y.index.duplicated())
        self.y = y.iloc[rows]
        self.inputs = slice_inputs(inputs, rows)
        self.consumed_count = 1
        self.expected_predictions = run_filter(self.model, self.y, **self.inputs).predictions
        self.fit = fit(self.model, self.y.iloc[:1], **self._slice_inputs(0, 1))
        self.stream = self.fit.stream(guard=None)

    def _slice_inputs(self, begin: int, end: int) -> dict[str, Any]:
        return slice_inputs(self.inputs, np.arange(len(self.y))[begin:end])

    @precondition(lambda self: self.consumed_count < len(self.y))
    @rule(count=st.integers(1, 4))
    def feed_rows(self, count: int) -> None:
        """Update the stream and the fit with the next ``count`` rows."""
        rows = slice(self.consumed_count, self.consumed_count + count)
        inputs = self._slice_inputs(self.consumed_count, self.consumed_count + count)
        table = self.stream.update(self.y.iloc[rows], **inputs)
        message = "a stream is not the filter"
        assert_predictions_close(
            table[["mean", "sd"]], self.expected_predictions[["mean", "sd"]].iloc[rows], message
        )
        self.fit = self.fit.update(self.y.iloc[rows], **inputs)
        self.consumed_count = self.consumed_count + count

    @rule(by_file=st.booleans())
    def restore_stream(self, by_file: bool) -> None:
        """Replace the stream with a copy, through a saved file if ``by_file``."""
        self.stream = copy.copy(self.stream)
        if by_file:
            with tempfile.TemporaryDirectory() as directory:
                self.stream.save(Path(directory, "stream"))
                self.stream = load(Path(directory, "stream"), Stream)

    @invariant()
    def check_update_matches_full_fit(self) -> None:
        """Compare the updated fit with one of all the rows so far."""
        full_fit = fit(
            self.model,
            self.y.iloc[: self.consumed_count],
            **self._slice_inputs(0, self.consumed_count),
        )
        actual, expected = (result.interpolate(kind="signal") for result in (self.fit, full_fit))
        assert_predictions_close(actual, expected, "update is not conditioning on all the rows")
