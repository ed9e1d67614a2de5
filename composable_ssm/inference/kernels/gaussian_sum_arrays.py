"""Input, output and scratch arrays of the Gaussian-sum filter."""

from typing import NamedTuple

from ..._types import Array

# Field indices of a hypothesis. First its weight and, as expectations over the volatility: the
# derivative δ of its log density with respect to the signal, f δ, the factor f on scaled variances,
# the volatility's z-score and its square, and the coefficients of the outer products of the fixed
# and scaled gains in the covariance update.
WEIGHT, DERIVATIVE, SCALED_DERIVATIVE, FACTOR, Z_SCORE, Z_SQUARED, FIXED, CROSS, SCALED = range(9)
# Then the clustering features (mean and variance of the signal and of the persistent level), the
# clustering result, and the jump variance.
SIGNAL, SIGNAL_VARIANCE, LEVEL, LEVEL_VARIANCE, DISTANCE, CLUSTER, JUMP = range(9, 16)
HYPOTHESIS_FIELD_COUNT = 16


class BranchSpec(NamedTuple):
    """The possible events at a row. Arrays over branches are (batch, distinct steps, branches)."""

    log_prior: Array
    jump_variance: Array  # 0 on branches without a jump
    spike_variance: Array
    jump_state: Array  # (branches,): the state that jumps; the spike state follows it
    base_factors: Array  # (blocks,): multiplier of each block's noise, excluding volatility
    scaled_by: Array  # (volatilities, blocks + 1): 1 if scaled; last is observation noise
    level_mask: Array  # (states,): 1 at the states that are confounded with a jump


class GaussianSumState(NamedTuple):
    """Each batch element's mixture components. Unused ones have weight 0 and come last."""

    weights: Array
    means: Array
    covariances: Array
    volatility_mean: Array
    volatility_covariance: Array


class GaussianSumTrace(NamedTuple):
    """Outputs by batch element and row. All but ``log_density`` are skipped if empty."""

    log_density: Array
    predicted: Array  # (..., 3, components): weight, signal mean and fixed variance
    scaled: Array  # (..., 2): the signal's scaled variance, and the sd of the log volatility
    volatility: Array  # (..., volatilities, 4): mean, variance, derivative, precision
    assignments: Array  # (..., hypotheses): the component that each merged into, or -1
    weight_fractions: Array  # each hypothesis's fraction of its component's weight
    readouts: Array  # (readouts, states)
    weighted: bool  # whether ``readouts`` are multiplied by the design
    filtered: Array  # (..., components, 1 + 2 × readouts): weight, means and variances
    moments: Array  # (..., 1 + states, states): the first component's mean and covariance before
    volatility_moments: Array  # likewise for the volatility states


class GaussianSumWorkspace(NamedTuple):
    """Scratch arrays for filtering one row."""

    work: Array
    volatility_work: Array
    factors: Array  # (2, blocks): multipliers of the fixed and of the scaled noise
    leaf_statistics: Array  # (volatilities, 3): log factor's mean, variance and weight
    leaf_gains: Array
    gains: Array  # (components, states)
    hypotheses: Array
    means: Array
    covariances: Array
    weights: Array
    merged_weights: Array  # of the hypotheses that contribute to each cluster's moments
