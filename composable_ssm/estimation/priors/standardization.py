"""The centering and scaling that make a parameter independent of the units of the data."""

from collections.abc import Sequence

import numpy as np

from ...model.parameter_roles import REAL, DataScales, DefaultPrior
from ...model.parameter_space import Coordinate


def compute_standardization(
    coordinate: Coordinate, scales: Sequence[DataScales]
) -> tuple[float, float, float, float]:
    """Return a coordinate's center and unit, and its standardized prior mean and sd."""
    default_prior = coordinate.role.build_default_prior(scales[coordinate.item_index % len(scales)])
    if isinstance(coordinate.prior, DefaultPrior):
        prior_median = coordinate.interval.unconstrain(coordinate.prior.median)
        width = coordinate.prior.width
        center = prior_median
    else:
        end_probabilities = np.clip(coordinate.prior.cdf(coordinate.interval), 0.0, 1.0)
        quantiles = coordinate.prior.ppf(
            end_probabilities[0]
            + np.array([0.16, 0.5, 0.84]) * (end_probabilities[1] - end_probabilities[0])
        )
        low, prior_median, high = coordinate.interval.unconstrain(quantiles)
        width = (high - low) / 2
        # Start from the data-based default, if it is plausible under the user's prior.
        is_plausible = 1e-3 < coordinate.prior.cdf(default_prior.median) < 1 - 1e-3 or (
            default_prior.median < quantiles[1]
            and coordinate.prior.pdf(default_prior.median) >= coordinate.prior.pdf(quantiles[1])
        )
        center = (
            coordinate.interval.unconstrain(default_prior.median) if is_plausible else prior_median
        )
    scale = (
        width if isinstance(coordinate.prior, DefaultPrior) else default_prior.width
    ) / coordinate.role.units_per_width
    unit = min(width, scale) if coordinate.interval == REAL else 1.0
    return center, unit, (prior_median - center) / unit, width / unit
