"""A mixture of multivariate t distributions, fitted to weighted points."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._types import Array
from .skew import SkewTransform

# The effective sample size per coordinate that a fit needs. Weights are tempered to reach it.
_MIN_ESS_PER_COORDINATE = 8
# The mixture weight and the degrees of freedom of the defensive component.
_DEFENSIVE_WEIGHT = 0.12
_DEFENSIVE_DF = 4.0


class MixtureProposal(NamedTuple):
    """The weights, centers and covariances of the components, in deskewed coordinates.

    A wide defensive component keeps the importance weights bounded. Its coordinates are independent
    t variables, since a posterior's extreme points are extreme in only a few coordinates.
    """

    weights: Array
    centers: Array
    covariances: Array
    skew: SkewTransform

    @property
    def pooled_gaussian(self) -> tuple[Array, Array]:
        """The mean and the Cholesky factor of the mixture, treating the components as Gaussian."""
        center, covariance = _pool_moments(self.weights, self.centers, self.covariances)
        return center, np.linalg.cholesky(covariance)

    @property
    def _defensive_component(self) -> tuple[Array, Array]:
        # In high dimensions it is useful only if each coordinate's scale is close to the mixture's.
        center, cholesky_factor = self.pooled_gaussian
        return center, cholesky_factor * min(0.75 + 6 / len(center), 2.0) ** 0.5

    @property
    def _df(self) -> float:
        return 8.0 + self.centers.shape[1]

    def add_component(self, center: Array, covariance: Array) -> MixtureProposal:
        """Return the mixture with one more component, of weight 0.2."""
        return MixtureProposal(
            np.r_[0.8 * self.weights, 0.2],
            np.vstack([self.centers, center]),
            np.concatenate([self.covariances, [covariance]]),
            self.skew,
        )

    def replace_skew(self, skew: SkewTransform) -> MixtureProposal:
        """Return approximately the same mixture, in the deskewed coordinates of ``skew``."""
        centers = skew.to_deskewed(self.skew.to_points(self.centers))
        ratios = self.skew.compute_derivative(self.centers) / skew.compute_derivative(centers)
        covariances = ratios[..., None] * self.covariances * ratios[:, None]
        return MixtureProposal(self.weights, centers, covariances, skew)

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        """Return (count, size) points."""
        center, cholesky_factor = self._defensive_component
        z = center + rng.standard_t(_DEFENSIVE_DF, (count, len(center))) @ cholesky_factor.T
        components = rng.choice(
            len(self.weights) + 1,
            count,
            p=[*(1 - _DEFENSIVE_WEIGHT) * self.weights, _DEFENSIVE_WEIGHT],
        )
        for component, cholesky_factor in enumerate(np.linalg.cholesky(self.covariances)):
            normals = rng.standard_normal((np.count_nonzero(components == component), len(center)))
            t_scale = np.sqrt(self._df / rng.chisquare(self._df, (len(normals), 1)))
            z[components == component] = (
                self.centers[component] + t_scale * normals @ cholesky_factor.T
            )
        return self.skew.to_points(z)

    def log_density(self, points: Array) -> Array:
        """Return the log density at each point."""
        z = self.skew.to_deskewed(points)
        center, cholesky_factor = self._defensive_component
        squared_distances, log_volumes = _compute_distances(z, self.centers, self.covariances)
        log_components = (
            _compute_t_log_density(squared_distances, self._df, len(center))
            - log_volumes
            + np.log(self.weights)[:, None]
        )
        log_defensive = _compute_t_log_density(
            ((z - center) @ np.linalg.inv(cholesky_factor).T) ** 2, _DEFENSIVE_DF, 1
        ).sum(axis=1)
        log_defensive += np.log(_DEFENSIVE_WEIGHT) - np.log(cholesky_factor.diagonal()).sum()
        log_mixture = np.logaddexp(
            np.logaddexp.reduce(log_components) + np.log1p(-_DEFENSIVE_WEIGHT), log_defensive
        )
        return log_mixture - self.skew.log_jacobian(z)


def _compute_t_log_density(squared_distances: Array, df: float, size: int) -> Array:
    """Return the standard multivariate t's log density at these squared distances."""
    constant = special.gammaln((df + size) / 2) - special.gammaln(df / 2)
    return (
        constant
        - size / 2 * np.log(df * np.pi)
        - (df + size) / 2 * np.log1p(squared_distances / df)
    )


def _pool_moments(
    mixture_weights: Array, centers: Array, covariances: Array
) -> tuple[Array, Array]:
    center = mixture_weights @ centers
    deviations = centers - center
    return center, np.tensordot(
        mixture_weights, covariances, 1
    ) + deviations.T * mixture_weights @ deviations


def _compute_distances(points: Array, centers: Array, covariances: Array) -> tuple[Array, Array]:
    """Return squared Mahalanobis distances (components, points) and log |L| (components, 1)."""
    cholesky_factors = np.linalg.cholesky(covariances)
    whitened = (points - centers[:, None]) @ np.linalg.inv(cholesky_factors).mT
    return np.vecdot(whitened, whitened), np.log(np.linalg.diagonal(cholesky_factors)).sum(
        axis=1, keepdims=True
    )


def refit_proposal(
    previous: MixtureProposal, points: Array, weights: Array, new_centers: Array
) -> MixtureProposal:
    """Refit ``previous`` to weighted ``points`` by EM, adding components at ``new_centers``."""
    size = points.shape[1]
    effective_size = 1 / (weights @ weights)
    # Low-weight points cost as much as others, so thin them by systematic resampling.
    is_retained = (
        np.diff(np.floor(np.minimum(weights * effective_size, 1.0).cumsum()), prepend=0) > 0
    )
    points = points[is_retained]
    weights = np.maximum(weights[is_retained], 1 / effective_size)
    weights /= weights.sum()
    skew = SkewTransform.from_points(points, weights)
    points = skew.to_deskewed(points)
    new_centers = skew.to_deskewed(new_centers)
    mixture_weights, centers, prior_covariances, _ = previous.replace_skew(skew)
    squared_distances, log_volumes = _compute_distances(new_centers, centers, prior_covariances)
    nearest = (squared_distances + 2 * log_volumes).argmin(axis=0)
    mixture_weights = np.r_[mixture_weights, np.full(len(new_centers), 0.05)]
    prior_centers = np.vstack([centers, new_centers])
    prior_covariances = np.concatenate([prior_covariances, prior_covariances[nearest]])
    # Pseudo-observations keep a component near its previous value while it has few points.
    prior_weight = (size + 2) / effective_size
    centers = prior_centers
    covariances = prior_covariances
    for _ in range(10 if len(mixture_weights) > 1 else 1):
        squared_distances, log_volumes = _compute_distances(points, centers, covariances)
        responsibilities = weights * special.softmax(
            np.log(mixture_weights)[:, None] - log_volumes - squared_distances / 2, axis=0
        )
        mixture_weights = responsibilities.sum(axis=1) + 1e-12
        centers = (responsibilities @ points + prior_centers / effective_size) / (
            mixture_weights[:, None] + 1 / effective_size
        )
        deviations = points - centers[:, None]
        scatter = (deviations * responsibilities[..., None]).mT @ deviations
        covariances = (scatter + prior_weight * prior_covariances) / (
            mixture_weights + prior_weight
        )[:, None, None]
        counts = np.maximum(
            mixture_weights**2 / (np.vecdot(responsibilities, responsibilities) + 1e-30), 1.0
        )
        centers, covariances = _shrink_components(mixture_weights, centers, covariances, counts)
    # Flatten the mixture weights, because chains get stuck where the proposal density is too low.
    is_active = mixture_weights > 2e-4
    mixture_weights = mixture_weights[is_active] ** 0.7
    return MixtureProposal(
        mixture_weights / mixture_weights.sum(),
        centers[is_active],
        (1 + min(0.1, 1 / size)) * covariances[is_active],
        skew,
    )


def _shrink_components(
    mixture_weights: Array, centers: Array, covariances: Array, counts: Array
) -> tuple[Array, Array]:
    """Shrink each component toward the pooled moments, given its effective sample size ``counts``.

    A tail of a posterior differs from the bulk in a few coordinates. In the others, a component's
    own estimates are noise, as are most of the pooled correlations.
    """

    def shrink_toward(value: Array, target: Array | float, error: Array) -> Array:
        return target + (value - target) * (1 - np.fmin((2 * error / (value - target)) ** 4, 1.0))

    center, covariance = _pool_moments(
        mixture_weights / mixture_weights.sum(), centers, covariances
    )
    sds, correlations = _split_covariance(covariances)
    sd, correlation = _split_covariance(covariance)
    error = counts[:, None] ** -0.5
    min_eigenvalues = np.linalg.eigvalsh(correlations)[:, :1]
    with np.errstate(all="ignore"):
        centers = shrink_toward(centers, center, sds * error)
        sds = np.exp(shrink_toward(np.log(sds), np.log(sd), error / 2**0.5))
        # After Fisher's z-transformation, every correlation has the same standard error.
        fisher_z, target = (
            np.arctanh(matrix * (1 - 1e-12)) for matrix in (correlations, correlation)
        )
        target = shrink_toward(target, 0.0, counts.sum() ** -0.5)
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.tanh(shrink_toward(fisher_z, target, error[:, None]))
        )
    correlations = (
        eigenvectors * np.maximum(eigenvalues, min_eigenvalues)[:, None] @ eigenvectors.mT
    )
    return centers, correlations * sds[:, None] * sds[..., None]


def _split_covariance(covariance: Array) -> tuple[Array, Array]:
    """Return the sds and the correlation matrix of each ``covariance``."""
    sd = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    return sd, covariance / sd[..., None] / sd[..., None, :]


class ImportanceSample:
    """Points with their log densities, weighted as draws from the mixture of all proposals."""

    def __init__(self, size: int) -> None:
        # Each proposal, with the log of the number of points drawn from it.
        self.rounds: list[tuple[MixtureProposal, float]] = []
        self.points = np.empty((0, size))
        self.values = np.empty(0)
        self._log_proposal = np.empty(0)

    def add_points(self, points: Array, values: Array, proposal: MixtureProposal) -> None:
        """Add ``points`` drawn from ``proposal``, with their target log densities ``values``."""
        self.rounds.append((proposal, log_count := np.log(len(points))))
        self._log_proposal = np.logaddexp(
            self._log_proposal, proposal.log_density(self.points) + log_count
        )
        log_proposal = np.logaddexp.reduce(
            [
                round_proposal.log_density(points) + round_log_count
                for round_proposal, round_log_count in self.rounds
            ]
        )
        self.points = np.vstack([self.points, points])
        self.values = np.r_[self.values, values]
        self._log_proposal = np.r_[self._log_proposal, log_proposal]

    def _compute_weights(self) -> tuple[Array, Array]:
        """Return truncated and tempered importance weights, and indices by descending weight."""
        log_ratios = self.values - self._log_proposal
        descending_order = np.argsort(log_ratios)[::-1]
        log_ratios = np.minimum(log_ratios, log_ratios[descending_order[3]])
        power = 1.0
        min_effective_size = min(
            _MIN_ESS_PER_COORDINATE * self.points.shape[1], np.isfinite(log_ratios).sum() / 2
        )
        while (weights := special.softmax(power * log_ratios)) @ weights > 1 / min_effective_size:
            power *= 0.8
        return weights, descending_order

    def improve_proposal(self, proposal: MixtureProposal) -> MixtureProposal:
        """Refit ``proposal``, with new components at the points of highest importance weight."""
        weights, descending_order = self._compute_weights()
        size = self.points.shape[1]
        # A component has about size² / 2 parameters, and needs two effective points for each.
        can_add_components = (len(proposal.weights) + 1) * size**2 < 1 / (weights @ weights)
        return refit_proposal(
            proposal, self.points, weights, self.points[descending_order[: 2 * can_add_components]]
        )

    def resample_points(self, count: int, rng: np.random.Generator) -> Array:
        """Draw ``count`` of the points in proportion to their weights."""
        return self.points[rng.choice(len(self.points), count, p=self._compute_weights()[0])]
