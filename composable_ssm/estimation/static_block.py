"""Static coefficients outside the state.

With design Z, the signal is Z β plus that of the other leaves. Estimation replaces the static
leaves by the known offset Z β̂, and obtains β̂ by generalized least squares through the other
leaves' Kalman filter. That costs O(states × columns) per row, not O((states + columns)²).
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .._types import Array
from ..data.time_points import TimePoints
from ..inference.kalman import kalman
from ..model.base import Model
from ..model.components.basis import Basis
from ..model.components.gain import Gain
from ..model.components.processes import Constant
from ..model.components.regression import Regression
from ..model.parameter_roles import ROLES
from ..model.parameter_space import ParameterSpace
from ..model.parameter_values import is_fixed
from ..model.tree import sum_leaves
from .batch import EstimationTask, SeriesBatch, build_gaussian_system
from .priors.defaults import OFFSET_COLUMN

# From this many, coefficients with fixed priors are estimated faster outside the state.
_MIN_FIXED_PRIOR_COUNT = 32
_GAIN_COLUMN = ("gain", "design")
_OFFSET_NAME = "static offset"


class _Offset(Regression):
    """The static leaves' total, read from ``X``. ``leverage`` keeps the level's prior diffuse."""

    leverage: float = 0.0

    def compute_leverage(self, X: Mapping[Hashable, Array]) -> float:
        return self.leverage


class _KnownGain(Gain):
    """A `Gain` whose design is in ``X``, so that series with different effects share a model."""

    def evaluate(self, times: Array, X: Mapping[Hashable, Array]) -> Array:
        return X[_GAIN_COLUMN][:, None]


def _is_static(leaf: Model) -> bool:
    """Return whether ``leaf`` has constant coefficients and no parameter for the optimizer."""
    return (
        isinstance(leaf, Basis)
        and not isinstance(leaf, Gain)
        and type(leaf.process) is Constant
        and leaf.values.keys() == leaf.process.values.keys()
        and all(value is None or is_fixed(value) for value in leaf.values.values())
    )


def has_estimated_variances(leaf: Any) -> bool:
    """Return whether the prior variances of ``leaf`` are left to the evidence."""
    return _is_static(leaf) and bool(leaf.variance_groups) and leaf.process.initial_sd is None


def _has_free_mean(model: Model) -> bool:
    """Return whether the level is a parameter, as in ``OU(mean="estimated")``, not a state."""
    roles = ROLES["level"], ROLES["initial_level"]
    return any(coordinate.role in roles for coordinate in ParameterSpace(model).coordinates)


def find_static_block(model: Model, *, include_fixed_priors: bool) -> StaticBlock | None:
    """Return the leaves of ``model`` to estimate outside the state, if there are any."""
    leaves: dict[str, Any] = dict(zip(model.names, model.leaves, strict=True))
    static = {name: leaf for name, leaf in leaves.items() if _is_static(leaf)}
    estimated = {name: leaf for name, leaf in static.items() if has_estimated_variances(leaf)}
    count = sum(leaf.coefficient_count for name, leaf in static.items() if name not in estimated)
    is_faster = count >= _MIN_FIXED_PRIOR_COUNT and len(ParameterSpace(model)) > 0
    if include_fixed_priors and is_faster and not _has_free_mean(model):
        return StaticBlock(model, static)
    return StaticBlock(model, estimated) if estimated else None


class StaticBlock:
    """The static ``leaves`` of ``model``, and the conversion to and from a model without them."""

    def __init__(self, model: Model, leaves: Mapping[str, Basis]) -> None:
        self.model = model
        self.leaves = leaves
        counts = [leaf.coefficient_count for leaf in leaves.values()]
        self.split_indices = np.cumsum(counts)[:-1]
        # The coefficients that share a prior variance have the same entry; -1 if it is fixed.
        groups: list[int] = []
        for leaf in leaves.values():
            if has_estimated_variances(leaf):
                groups += [len(groups) + group for group in leaf.variance_groups]
            else:
                groups += [-1] * leaf.coefficient_count
        self.variance_groups = np.array(groups)

    def build_design(self, rows: TimePoints) -> Array:
        """Return Z, of shape (rows, coefficients)."""
        design = np.empty((len(rows.timestamps), len(self.variance_groups)))
        blocks = np.split(design, self.split_indices, axis=1)
        for leaf, block in zip(self.leaves.values(), blocks, strict=True):
            leaf.fill_design(rows.local_times, rows.X, block)
            if leaf.on_output is not None and rows.output is not None:
                block[rows.output != leaf.on_output] = 0.0
        return design

    def _compute_gain_design(self, design: Array, coefficients: Array) -> Array:
        """Return the effect that a `Gain` multiplies, before it is centered."""
        return design @ np.where(self.variance_groups < 0, 0.0, coefficients)

    def add_offsets(self, rows: TimePoints, design: Array, coefficients: Array) -> TimePoints:
        """Return ``rows`` with the columns that the collapsed model reads."""
        effect = self._compute_gain_design(design, coefficients)
        columns = {OFFSET_COLUMN: design @ coefficients, _GAIN_COLUMN: effect - effect.mean()}
        return rows._replace(X=rows.X | columns)

    def collapse_model(self, leverage: float) -> Model:
        """Return the model with one offset for all static leaves. Other leaves keep their names."""
        leaves: list[Model] = []
        for name, leaf in zip(self.model.names, self.model.leaves, strict=True):
            if _is_open_gain(leaf):
                leaves.append(_KnownGain(leaf.process, name=name))
            elif name not in self.leaves:
                leaves.append(leaf._replace(name=name, family=None))
        leaves.append(
            _Offset([OFFSET_COLUMN], Constant(1.0, 0.0), leverage=leverage, name=_OFFSET_NAME)
        )
        return sum_leaves(leaves).with_family(self.model.family)

    def _bind_leaves(self, mean: Array, sd: Array) -> dict[str, Basis]:
        """Return the static leaves with this normal distribution for their coefficients."""
        means = np.split(mean, self.split_indices)
        sds = np.split(sd, self.split_indices)
        return {
            name: leaf.bind({"initial_mean": leaf_mean.tolist(), "initial_sd": leaf_sd.tolist()})
            for (name, leaf), leaf_mean, leaf_sd in zip(
                self.leaves.items(), means, sds, strict=True
            )
        }

    def expand_models(
        self,
        collapsed_models: Sequence[Model],
        template: Model,
        design: Array,
        coefficients: Array,
        prior: tuple[Array, Array],
    ) -> list[Model]:
        """Return ``template`` with the values of each of one series' ``collapsed_models``.

        The static leaves get the (mean, sd) in ``prior``, and any `Gain` gets ``coefficients``.
        """
        leaves = dict(zip(template.names, template.leaves, strict=True)) | self._bind_leaves(*prior)
        for name in [name for name, leaf in leaves.items() if _is_open_gain(leaf)]:
            effects = [
                leaf._replace(family=None)
                for static_name, leaf in self._bind_leaves(coefficients, 0 * coefficients).items()
                if has_estimated_variances(self.leaves[static_name])
            ]
            center = float(self._compute_gain_design(design, coefficients).mean())
            leaves[name] = leaves[name]._replace(effects=sum_leaves(effects), center=center)
        expanded = []
        for collapsed in collapsed_models:
            fitted = dict(zip(collapsed.names, collapsed.leaves, strict=True))
            bound = [
                leaf if name in self.leaves else leaf.bind(fitted[name].values)
                for name, leaf in leaves.items()
            ]
            expanded.append(template.replace_leaves(bound).with_family(collapsed.family))
        return expanded


def _is_open_gain(leaf: Model) -> bool:
    return isinstance(leaf, Gain) and leaf.effects is None


def compute_gls_statistics(
    batch: SeriesBatch, task: EstimationTask, designs: Sequence[Array]
) -> list[tuple[Array, Array]]:
    """Return each series' Z' Σ⁻¹ Z and Z' Σ⁻¹ (y - mean), with the parameters ``task.start``."""
    with np.errstate(all="ignore"):
        system, targets, noise = build_gaussian_system(batch, task)
        smoothed = kalman.SmoothedSignal(system, targets, noise)
        has_free_mean = _has_free_mean(batch.model)
        statistics = []
        for index, design in enumerate(designs):
            padded = np.pad(design, ((0, targets.shape[1] - len(design)), (0, 0)))
            if has_free_mean:
                # Project out the mean, or alternation would barely move uncentered columns.
                ones = 1.0 * (np.arange(len(padded)) < len(design))
                weights = smoothed.apply_inverse_covariance(ones[:, None], index)[:, 0]
                padded -= np.outer(ones, weights @ padded / weights.sum())
            solved = smoothed.apply_inverse_covariance(padded, index)
            statistics.append((padded.T @ solved, smoothed.smoothing_error[index] @ padded))
    return statistics
