"""The first step of every public function: validating a model and its data together."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from ..model.adaptation import adapt_model, validate_time_units
from ..model.base import Model
from ..model.components.basis import Basis
from ..model.components.processes import Constant
from ..model.components.regression import Regression
from ..model.families.counts import Binomial, Events
from ..model.families.gaussian import Gaussian
from ..model.leaf import DataShape
from .columns import get_category_levels, to_column_mapping
from .date_patterns import detect_period_starts
from .events import read_events
from .frequencies import infer_system_step
from .intervals import build_interval_model
from .observation_inputs import normalize_inputs
from .panel import Panel, as_panel
from .panel_columns import list_candidate_columns
from .panel_reader import read_panel_series
from .parse_cache import ParseCache
from .ranges import UnsupportedError
from .series import SeriesData
from .series_reader import read_series
from .tables import as_table, get_column_names, order_output_columns, set_time_index
from .time_points import concatenate_rows
from .times import Clock, to_index


class NoSeriesError(ValueError):
    """Every series of a dataset has been excluded."""


class Dataset(NamedTuple):
    """Series by their index among a panel's keys. A single series has index 0 and no panel."""

    series: dict[int, SeriesData]
    failures: dict[int, str]  # error message by series index, for the excluded series
    panel: Panel | None

    @property
    def single_series(self) -> SeriesData:
        """The data of the only series. Raises TypeError for a panel."""
        if self.panel is not None:
            raise TypeError(
                "This takes one series, such as panel[key]. A panel's log-likelihood is "
                "cs.fit(model, panel).loglik."
            )
        return self.series[0]

    @property
    def longest_series(self) -> SeriesData:
        """The series with the most observations."""
        return max(self.series.values(), key=lambda data: len(data.observed[1]))

    @property
    def times(self) -> pd.Index:
        """The sorted observation times of all series."""
        first, *others = (data.times for data in self.series.values())
        return first.append(others).unique().sort_values() if others else first

    def exclude_series(self, failures: Mapping[int, str]) -> Dataset:
        """Return a copy without the series in ``failures``, or raise `NoSeriesError` if empty."""
        series = {
            series_index: data
            for series_index, data in self.series.items()
            if series_index not in failures
        }
        failures = dict(sorted({**self.failures, **failures}.items()))
        if not series:
            prefix = f"No series can be used. For {self.panel.keys[0]!r}: " if self.panel else ""
            raise NoSeriesError(prefix + failures[0])
        return Dataset(series, failures, self.panel)


def require_model(model: Any) -> None:
    """Raise TypeError unless ``model`` is a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(
            "The first argument must be a model, such as cs.Brownian() + cs.OU(), not "
            f"{model if isinstance(model, type) else type(model)}."
        )


def read_dataset(
    model: Model,
    y: Any,
    t: Any,
    inputs: Mapping[str, Any],
    window: Any = None,
    *,
    causal: bool = False,
    cache: ParseCache | None = None,
) -> tuple[Model, Dataset]:
    """Return ``model`` adapted to the shape of the data, and the validated data.

    With ``causal``, event times are binned so that no row depends on a later event. Calls with the
    same data and the same ``cache`` parse those data once.
    """
    require_model(model)
    y = as_panel(y)
    inputs = dict(inputs)
    if (aggregate := inputs.pop("aggregate", None)) is not None:
        if (
            isinstance(y, Panel)
            or (interval_model := build_interval_model(model, aggregate)) is None
        ):
            raise UnsupportedError(
                "aggregate= takes one series, a plain Gaussian family, and processes, Seasonal or "
                "Regression. For counts over intervals, give their widths as exposure=."
            )
        model = interval_model
    inputs = normalize_inputs(inputs)
    is_events = isinstance(model.family, Events)
    if window is not None and not is_events:
        raise ValueError("window= is for family=cs.Events(). To use part of a series, slice it.")
    if isinstance(y, Panel):
        if is_events:
            raise ValueError(
                "A panel holds observations. Count the events in bins, and use Poisson()."
            )
        return _read_panel(model, y, t, inputs, cache)
    if is_events:
        if y is not None and t is not None:
            raise ValueError("Events takes only the event times. Pass them as y, and leave t out.")
        model = adapt_to_inputs(model, inputs.get("X"), t=y if t is None else t)
        data = read_events(model, y if t is None else t, window, inputs, causal=causal)
    else:
        y, t, inputs = set_time_index(y, t, inputs)
        model = adapt_to_inputs(model, inputs.get("X"), y, t)
        data = read_series(model, y, t, inputs, cache=cache)
    validate_time_units(model, in_days=data.clock.in_days)
    dataset = Dataset({0: data}, {}, None)
    return fit_designs(model, dataset), dataset


def _read_panel(
    model: Model, panel: Panel, t: Any, inputs: Mapping[str, Any], cache: ParseCache | None
) -> tuple[Model, Dataset]:
    if t is not None:
        raise ValueError("A panel has its own times. Leave t= out, or give it to Panel as time=.")
    if model.has_system:
        raise ValueError(
            "General systems take one series, or a DataFrame of outputs. Fit each key's panel[key]."
        )
    panel.validate_absent()
    model = adapt_to_inputs(model, inputs.get("X", panel.covariates), t=panel.longest_series_times)
    validate_time_units(model, in_days=panel.clock.in_days)
    dataset = Dataset(*read_panel_series(panel, model, inputs, cache=cache), panel).exclude_series(
        {}
    )
    return fit_designs(model, dataset), dataset


def fit_designs(model: Model, dataset: Dataset) -> Model:
    """Return ``model`` after `Basis.fit_design` on the observed rows of all series."""
    is_adaptive = [
        isinstance(leaf, Basis) and type(leaf).fit_design is not Basis.fit_design
        for leaf in model.leaves
    ]
    if not any(is_adaptive):
        return model
    rows = concatenate_rows([data.observed[0] for data in dataset.series.values()])
    return model.replace_leaves(
        leaf.fit_design(rows.local_times, rows.X) if isinstance(leaf, Basis) else leaf
        for leaf in model.leaves
    )


def adapt_to_inputs(model: Model, X: Any, y: Any = None, t: Any = None) -> Model:
    """Return ``model`` with its category levels, time step and system dimensions from the data."""
    if not (
        model.has_system or model.columns_read or any(leaf.needs_time_step for leaf in model.leaves)
    ):
        return model
    columns = {} if np.isscalar(X) else to_column_mapping(X, model.source_columns)
    unresolved_columns = [name for name in model.source_columns if name not in model.column_levels]
    levels = {
        name: get_category_levels(columns[name]) for name in unresolved_columns if name in columns
    }
    data_shape = DataShape(
        tuple(name for name in columns if name not in model.source_columns),
        tuple((name, labels) for name, labels in levels.items() if labels),
        has_level=any(leaf.carries_level for leaf in model.leaves),
    )
    if any(leaf.is_dated and leaf.needs_time_step for leaf in model.leaves):
        data_shape = data_shape._replace(
            period_starts=detect_period_starts(y.index if t is None else t)
        )
    if not model.has_system:
        if any(leaf.needs_time_step for leaf in model.leaves):
            data_shape = data_shape._replace(**_infer_step_fields(y, t))
            return _validate_categorical_use(adapt_model(model, data_shape))
        return (
            _validate_categorical_use(adapt_model(model, data_shape))
            if data_shape.levels
            else model
        )
    table = pd.DataFrame(0.0, to_index(t), [0]) if y is None else as_table(y, t)
    names = None
    if y is not None:
        table = order_output_columns(table, model.named_outputs)
        data_shape = data_shape._replace(output_count=table.shape[1])
        names = get_column_names(table)
    if leaves_without_step := [leaf for leaf in model.leaves if leaf.needs_time_step]:
        index = to_index(table.index)
        is_observed = pd.notna(table.to_numpy()).any(axis=1)
        is_discrete = any(leaf.process.is_discrete for leaf in leaves_without_step)
        time_step = infer_system_step(
            index, is_observed, has_inputs=bool(len(columns.keys())), is_discrete=is_discrete
        )
        data_shape = data_shape._replace(
            time_step=time_step, in_days=bool(len(index)) and Clock.from_index(index).in_days
        )
    return _validate_categorical_use(adapt_model(model, data_shape, names))


def _infer_step_fields(y: Any, t: Any) -> dict[str, Any]:
    """Return the `DataShape` fields ``time_step`` (the median step) and ``in_days``."""
    index = to_index(y.index if t is None else t)
    if y is not None and np.size(y) == len(index):
        index = index[np.ravel(pd.notna(y))]
    if not len(index):
        return {"time_step": 1.0}
    clock = Clock.from_index(index)
    time_steps = np.diff(np.unique(clock.to_timestamps(index))) / clock.unit
    return {
        "time_step": float(np.median(time_steps)) if len(time_steps) else 1.0,
        "in_days": clock.in_days,
    }


def _validate_categorical_use(model: Model) -> Model:
    """Return ``model``; raise ValueError if a leaf would use category codes as numbers."""
    for leaf in model.leaves:
        for name in (
            model.column_levels.keys() & set(leaf.covariates) - leaf.categorical_columns.keys()
        ):
            raise ValueError(
                f"X[{name!r}] holds labels, but {type(leaf).__name__} needs numbers. Give it a "
                f"column such as X[{name!r}] == {model.column_levels[name][0]!r}."
            )
    return model


class PlaceholderFamily(Gaussian):
    """A permissive family, used to validate data before the actual family is known."""

    accepts: ClassVar[tuple[str, ...]] = ("exposure", "noise_sd")
    discounts_imputed_rows: ClassVar[bool] = False


def read_without_model(y: Any, t: Any, inputs: Mapping[str, Any]) -> tuple[Model, Dataset]:
    """Read data with a placeholder model that accepts all ``inputs`` and candidate covariates."""
    y = as_panel(y)
    input_names = {*normalize_inputs(inputs), *(y.input_columns if isinstance(y, Panel) else ())}
    model: Model = Constant(family=Binomial() if "trials" in input_names else PlaceholderFamily())
    if columns := list_candidate_columns(y, t, inputs):
        model += Regression(columns)
    return read_dataset(model, y, t, inputs)
