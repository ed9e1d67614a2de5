"""The log posterior of the free parameters, for one series or a batch of them."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._types import Array
from ..inference.approximate.sites import Approximation, Sites
from ..inference.bound_model import BoundModel
from ..inference.engines import Engine
from ..inference.kalman import exact
from ..inference.system.arrays import DifferentiableSystem
from ..inference.system.layout import Layout, ParameterValues, get_family_values
from ..inference.system.noise_multipliers import NoiseMultipliers
from ..model.base import Model
from ..model.families.base import Family
from ..model.families.multi_output import build_row_family
from ..model.parameter_roles import REAL, ROLES, DefaultPrior
from ..model.parameter_space import ParameterSpace
from ..model.parameter_values import iter_items
from .parameter_map import ParameterMap
from .priors.defaults import estimate_rounding_sd
from .priors.standardization import compute_standardization
from .problem import SeriesProblem

# The central-difference step, for families and for processes that cannot be traced.
FD_STEP = 1e-4
# The approximate maximum number of floats in one call to an engine.
_MAX_CHUNK_FLOATS = 2**20


def _stack_padded(columns: Sequence[Array], fill_value: float) -> Array:
    out = np.full((len(columns), max(map(len, columns))), fill_value)
    for row, column in zip(out, columns, strict=True):
        row[: len(column)] = column
    return out


class LikelihoodCorrection(NamedTuple):
    """A term of one series' log-likelihood, linearized at the unconstrained ``vector``."""

    vector: Array
    gradient: Array  # per ``unit``
    unit: Array

    def evaluate(self, vectors: Array) -> tuple[Array, Array]:
        """Return the term's change and its gradient at ``vectors`` (points, coordinates).

        A proximal penalty keeps the linear term from moving any coordinate by more than a unit.
        """
        steps = (vectors - self.vector) / self.unit
        penalties = np.abs(self.gradient) * steps
        change = np.vecdot(self.gradient - penalties / 2, steps)
        return change, (self.gradient - penalties) / self.unit


class LogPosterior:
    """The log posterior of the free parameters, for series that share a model structure.

    A *point* is the standardized vector (unconstrained - ``center``) / ``unit``. Both are derived
    from the data, so that optimizers and samplers see the same problem in any units.
    """

    # The finite-difference step for the Hessian, from differences of the gradient.
    curvature_step = 1e-3
    # What integrating out any static coefficients adds to the likelihood given their mean.
    correction: LikelihoodCorrection | None = None

    def __init__(
        self, series: Sequence[SeriesProblem], engine: Engine, layout: Layout | None = None
    ) -> None:
        self.problems = series
        self.engine = engine
        self.likelihood = engine.build_likelihood()
        self.spaces = [ParameterSpace(problem.resolved.model) for problem in series]
        self.space = self.spaces[0]
        model = self.space.model
        self.layout = layout or Layout(model)
        self.family = model.family
        self.timeline = self.layout.build_timeline([problem.rows for problem in series])
        self.y = _stack_padded([problem.y for problem in series], np.nan)
        self.observation_inputs = {
            name: _stack_padded(
                [problem.rows.observation_inputs[name] for problem in series],
                0.0 if name == "censored" else 1.0,
            )
            for name in series[0].rows.observation_inputs
        }
        standardizations = [
            [
                compute_standardization(
                    coordinate,
                    series_problem.resolved.scales[f"{coordinate.owner}.{coordinate.field}"],
                )
                for coordinate in space.coordinates
            ]
            for series_problem, space in zip(series, self.spaces, strict=True)
        ]
        standardization_array = np.array(standardizations, float).reshape(
            len(series), len(self.space), 4
        )
        self.center, self.unit, self.prior_mean, self.prior_sd = np.moveaxis(
            standardization_array, 2, 0
        ).copy()
        coordinates = self.space.coordinates
        self.explicit_prior_indices = [
            i
            for i, coordinate in enumerate(coordinates)
            if not isinstance(coordinate.prior, DefaultPrior)
        ]
        bound_scale = np.array(
            [np.inf if coordinate.interval == REAL else 1.0 for coordinate in coordinates]
        )
        self.bounds = (
            np.minimum(self.prior_mean, 0.0) - 16 * bound_scale,
            np.maximum(self.prior_mean, 0.0) + 24 * bound_scale,
        )
        if model.has_noise_multipliers or getattr(model.family, "whole", False):
            self._bound_noise_below()
        self._fixed_values: dict[str, dict[str, Any]] = {
            name: {} for name in model.parameter_owners
        }
        for name in model._parameters:
            fixed_items = [
                [
                    item if isinstance(item, float) else 0.0
                    for item in iter_items(space.model._parameters[name][0])
                ]
                for space in self.spaces
            ]
            is_common_scalar = len(fixed_items[0]) == 1 and all(
                other == fixed_items[0] for other in fixed_items
            )
            owner, _, field = name.partition(".")
            self._fixed_values[owner][field] = (
                float(fixed_items[0][0]) if is_common_scalar else np.array(fixed_items)[:, :, None]
            )
        knees = [space.model.family.link_knee for space in self.spaces]
        self.knees = np.array(knees)[:, None] if len(set(knees)) > 1 else None
        self.level = np.zeros((len(series), 1))
        self._original_level: dict[str, Any] = {}
        self._remove_level(model)
        self.parameter_map = self._build_parameter_map()
        self.free_indices = self.parameter_map.free_indices
        if exact.compute_likelihood in self.likelihood.approximations:
            self._transform_observations()

    def _build_parameter_map(self) -> ParameterMap:
        return ParameterMap(self.layout, self.timeline, self.space.coordinates, self._fixed_values)

    def _transform_observations(self) -> None:
        """Store y on the Gaussian scale, and the log Jacobian: no parameter changes them."""
        family = self._build_families(self.center, np.arange(len(self.y)), None)[0]
        with np.errstate(all="ignore"):
            self._gaussian_y = family.gaussian_transform.to_gaussian(self.y)
            self._log_jacobian = family.log_jacobian(self.y) + np.zeros(len(self.y))

    def _bound_noise_below(self) -> None:
        """Bound the noise sd below by the rounding sd, as repeated values drive it to 0."""
        for index, coordinate in enumerate(self.space.coordinates):
            if coordinate.role is not ROLES["noise"] or self.layout.output_masks is not None:
                continue
            for series_index, (_, rows, y) in enumerate(self.problems):
                floor = estimate_rounding_sd(self.family.bind_inputs(**rows.observation_inputs), y)
                if coordinate.interval.low < floor < coordinate.interval.high:
                    point = (
                        coordinate.interval.unconstrain(floor) - self.center[series_index, index]
                    )
                    self.bounds[0][series_index, index] = min(point, 0.0)

    def _remove_level(self, model: Model) -> None:
        """Subtract the initial level from ``y`` for a location family, to preserve precision."""
        owners = zip(model.names, model.leaves, strict=True)
        name, leaf = next(
            ((leaf_name, leaf) for leaf_name, leaf in owners if leaf.carries_level), ("", None)
        )
        is_single_uncensored = (
            self.layout.output_masks is None and self.family.censoring_limits == REAL
        )
        if (
            leaf
            and is_single_uncensored
            and self.family.is_location_family
            and isinstance(leaf.values["initial_mean"], float)
        ):
            self.level += np.reshape(self._fixed_values[name]["initial_mean"], (-1, 1))
            self.y -= self.level
            self._original_level[name] = self._fixed_values[name]["initial_mean"]
            self._fixed_values[name]["initial_mean"] = 0.0

    def apply_overrides(
        self,
        prior: tuple[Array, Array] | None,
        fixed: Mapping[str, Array],
        columns: Mapping[str, Sequence[Array]],
    ) -> LogPosterior:
        """Return a copy with new priors, ``fixed`` values or one-state design ``columns``.

        ``prior`` is the mean and sd of each unconstrained coordinate; an sd of NaN keeps its prior.
        """
        clone = copy.copy(self)
        if prior is not None:
            is_unchanged = np.isnan(prior[1])
            clone.prior_mean = np.where(
                is_unchanged, self.prior_mean, (prior[0] - self.center) / self.unit
            )
            clone.prior_sd = np.where(is_unchanged, self.prior_sd, prior[1] / self.unit)
            clone.explicit_prior_indices = [
                index for index in self.explicit_prior_indices if is_unchanged[0, index]
            ]
        clone._fixed_values = {owner: dict(values) for owner, values in self._fixed_values.items()}
        for name, values in fixed.items():
            owner, _, field = name.partition(".")
            clone._fixed_values[owner][field] = values[..., None]
            if field == "initial_mean" and owner in self._original_level:
                clone._original_level = {owner: values[..., None]}
                clone._fixed_values[owner][field] = (values - self.level)[..., None]
        if fixed:
            # Per-coefficient means need a layout with one transition per coefficient.
            sequence_values = {
                name: values[0].tolist() for name, values in fixed.items() if values.shape[1] > 1
            }
            clone.layout = Layout(self.space.model(sequence_values))
        if columns:
            clone.timeline = self.timeline._replace(design=self.timeline.design.copy())
            for term in self.layout.terms:
                if term.name in columns:
                    clone.timeline.design[..., term.start] = _stack_padded(columns[term.name], 0.0)
        if fixed or columns:
            clone.parameter_map = clone._build_parameter_map()
        return clone

    def tie_parameters(self, reference: LogPosterior) -> LogPosterior:
        """Return a copy in which all series use the standardization and prior of ``reference``."""
        clone = copy.copy(self)
        zero_indices = np.zeros(len(self.problems), np.intp)
        for name in ("center", "unit", "prior_mean", "prior_sd"):
            setattr(clone, name, getattr(reference, name)[zero_indices])
        clone.bounds = reference.bounds
        return clone

    def approximate_near(self, points: Array) -> LogPosterior:
        """Return a log posterior that is smooth near ``points``, one point per series."""
        return self

    def fix_noise_multipliers(
        self, points: Array
    ) -> tuple[LogPosterior, Sequence[NoiseMultipliers | None]]:
        """Fix any noise multipliers at their likeliest values; return that posterior and them."""
        return self, [None] * len(points)

    def to_vectors(self, points: Array, series_index: Any) -> Array:
        """Convert standardized ``points`` to unconstrained vectors."""
        return self.center[series_index] + self.unit[series_index] * points

    def to_points(self, vectors: Array, series_index: Any) -> Array:
        """Convert unconstrained ``vectors`` to standardized points."""
        return (vectors - self.center[series_index]) / self.unit[series_index]

    def bind_points(self, points: Array, series_index: int = 0) -> BoundModel:
        """Return one series' model with a batch element per point, skipping validation."""
        values = dict(self.compute_values(points, np.full(len(points), series_index)))
        for owner, level in self._original_level.items():
            level = level if type(level) is float else level[series_index]
            values[owner] = {**values[owner], "initial_mean": level}
        return BoundModel(self.spaces[series_index].model, self.layout, values, len(points))

    def compute_values(
        self,
        points: Array,
        series_index: Array,
        owners: Iterable[str] | None = None,
        *,
        perturb: bool = False,
    ) -> ParameterValues:
        """Return the values of ``owners`` (by default all) at ``points``, in natural units.

        With ``perturb``, they include the perturbations by ``FD_STEP`` for central differences.
        """
        steps = FD_STEP * self.unit[series_index] if perturb else None
        vectors = self.to_vectors(points, series_index)
        return self.parameter_map.compute_values(vectors, series_index, steps, owners)

    def _build_families(
        self, vectors: Array, series_index: Array, steps: Array | None
    ) -> list[Family]:
        """Return the family at ``vectors``, followed by its perturbations by any ``steps``."""
        values = self.parameter_map.compute_values(vectors, series_index, steps, ["observation"])
        observation_inputs = {
            name: column[series_index] for name, column in self.observation_inputs.items()
        }
        family = self.family
        if self.knees is not None:
            family = family.replace_knee(self.knees[series_index])
        free_count = 0 if steps is None else len(self.parameter_map.free_indices["observation"])
        return [
            build_row_family(
                family,
                self.space.model.output_count,
                observation_inputs,
                self.timeline.output,
                get_family_values(values, perturbation_index),
            )
            for perturbation_index in range(1 + 2 * free_count)
        ]

    def build_systems(
        self, points: Array, series_index: Array, *, perturb: bool = False
    ) -> tuple[DifferentiableSystem, list[Family], Array]:
        """Return the assembly at ``points``, the family followed by its perturbations, and y."""
        steps = FD_STEP * self.unit[series_index] if perturb else None
        vectors = self.to_vectors(points, series_index)
        return (
            self.parameter_map.assemble_system(vectors, series_index, steps),
            self._build_families(vectors, series_index, steps),
            self.y[series_index],
        )

    def iter_chunks(self, count: int) -> Iterator[slice]:
        """Yield slices of ``count`` batch elements, each small enough for one engine call."""
        states = self.layout.state_count
        chunk_size = max(1, _MAX_CHUNK_FLOATS // ((self.y.shape[1] + states) * (states + 8)))
        return (slice(start, start + chunk_size) for start in range(0, count, chunk_size))

    def compute_log_likelihood(
        self,
        points: Array,
        series_index: Array,
        approximation: Approximation | None = None,
        *,
        gradient: bool = False,
        start: Sites | None = None,
    ) -> tuple[Array, Array, Sites | None]:
        """Return the log-likelihood at each point, its gradient (or zeros) and any sites.

        ``approximation`` defaults to the engine's first. ``start`` gives the initial sites.
        """
        approximate = approximation or self.likelihood.approximations[0]
        value = np.empty(len(points))
        point_gradient = np.zeros(points.shape)
        sites = []
        with np.errstate(all="ignore"):
            for chunk in self.iter_chunks(len(points)):
                chunk_series = series_index[chunk]
                built = self.build_systems(points[chunk], chunk_series, perturb=gradient)
                assembly, families, y = built
                perturbed_families = families[1:] if gradient else None
                if approximate is exact.compute_likelihood:
                    result = exact.compute_gaussian_likelihood(
                        assembly.system,
                        families[0],
                        self._gaussian_y[chunk_series],
                        perturbed_families,
                    )
                    value[chunk] = result.value + self._log_jacobian[chunk_series]
                else:
                    initial_sites = start and start.take(chunk)
                    result = approximate(
                        assembly.system, families[0], y, perturbed_families, initial_sites
                    )
                    value[chunk] = result.value
                if result.sites:
                    sites.append(result.sites)
                if result.gradient is not None:
                    vector_gradient = assembly.compute_gradient(result.gradient)
                    point_gradient[chunk] = vector_gradient * self.unit[chunk_series]
                    for slot, index in enumerate(self.free_indices["observation"]):
                        difference = result.family_differences[slot]
                        point_gradient[chunk, index] = difference / (2 * FD_STEP)
        if self.correction:
            change, slopes = self.correction.evaluate(self.to_vectors(points, series_index))
            value += change
            point_gradient += slopes * self.unit[series_index]
        all_sites = Sites.concatenate(sites) if sites else None
        return np.where(np.isfinite(value), value, -np.inf), point_gradient, all_sites

    def log_prior(self, points: Array, series_index: Array) -> tuple[Array, Array]:
        """Return the log prior density of each point, up to a constant, and its gradient."""
        z_scores = (points - self.prior_mean[series_index]) / self.prior_sd[series_index]
        terms = -(z_scores**2) / 2
        gradient = -z_scores / self.prior_sd[series_index]
        for index in self.explicit_prior_indices:
            coordinate = self.space.coordinates[index]
            perturbed = points[:, index] + np.array([[0.0], [FD_STEP], [-FD_STEP]])
            vectors = self.center[series_index, index] + self.unit[series_index, index] * perturbed
            with np.errstate(all="ignore"):
                log_densities = coordinate.prior.logpdf(
                    coordinate.interval.constrain(vectors)
                ) + coordinate.interval.log_jacobian(vectors)
                terms[:, index] = log_densities[0]
                gradient[:, index] = (log_densities[1] - log_densities[2]) / (2 * FD_STEP)
        return terms.sum(axis=1), gradient
