"""The exact posterior of a small panel, from one Kalman smoother on its joint state."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..._types import Array
from ...data.time_points import TimePoints, concatenate_rows
from ...inference.base import GaussianMixture, Queries
from ...inference.bound_model import BoundModel
from ...inference.kalman import kalman
from ...inference.kalman.posterior import SmoothedPosterior
from ...inference.kalman.smoothing import Readout
from .joint_state import build_joint_system
from .system import FactorSystem
from .terms import iter_factor_links


class JointSignalDraws(NamedTuple):
    """The `SharedDraws` of a joint state: complete draws of each series' signal."""

    signals: Mapping[int, Array]

    def draw_series_signal(
        self,
        series_index: int,
        rows: TimePoints,
        draw_indices: Array,
        rng: np.random.Generator,
        *,
        with_shared_part: bool,
    ) -> tuple[Array, Array]:
        """Return a series' signal for ``draw_indices``, as both signal and shared part."""
        signal = self.signals[series_index][:, draw_indices]
        return signal, signal


def _select_output(rows: TimePoints, series_index: int) -> TimePoints:
    """Return ``rows`` as a query of the joint model, which has one output for each series."""
    return rows._replace(output=np.full(len(rows.timestamps), series_index))


class JointSmoother:
    """The methods of `FactorPosterior`, computed from the joint state of all series."""

    def __init__(self, factor_system: FactorSystem) -> None:
        self.loading_matrices = factor_system.loading_matrices
        self.joint = joint = build_joint_system(factor_system, range(len(factor_system.models)))
        self.smoothed = SmoothedPosterior(
            BoundModel.from_model(joint.model, joint.layout),
            joint.rows,
            joint.targets[None, :, None],
            joint.rows.observation_inputs["noise_sd"][None] ** 2,
        )
        self.term_masks = np.zeros((len(factor_system.factors), joint.layout.state_count))
        for (term_index, _), mask in joint.factor_masks.items():
            self.term_masks[term_index] += mask

    def compute_loglik(self) -> float:
        """Return the log-likelihood of all series' Gaussian (pseudo-)observations."""
        y = self.smoothed.targets[..., 0].copy()
        noise = self.smoothed.noise
        predicted = kalman.run_filter(self.smoothed.system, y, noise)
        return float(kalman.compute_log_densities(y, noise, *predicted.predictions).sum())

    def compute_factor_values(self, rng: np.random.Generator | None) -> list[Array]:
        """Return each series' factor values (rows, links): a draw with ``rng``, else the mean."""
        masks = self.joint.factor_masks
        contributions = self.smoothed.compute_contributions(np.array([*masks.values()]), rng)
        columns = dict(zip(masks, contributions.T, strict=True))
        values = []
        for series_index in range(len(self.joint.series_slices)):
            is_in_series = self.joint.rows.output == series_index
            link_values = [
                columns[link.term_index, link.factor_index][is_in_series] / link.loading
                for link in iter_factor_links(self.loading_matrices, series_index)
            ]
            values.append(np.column_stack(link_values))
        return values

    def compute_marginals(
        self, series_index: int, rows: TimePoints, readout: Readout, term_weights: Array
    ) -> GaussianMixture:
        """Return the marginals of a series' ``readout`` plus its weighted panel terms."""
        vectors = term_weights @ self.term_masks
        vectors[:, self.joint.series_slices[series_index]] = readout.vectors
        return self.smoothed.compute_readout(
            _select_output(rows, series_index), Readout(vectors, readout.weighted)
        )

    def draw_shared(
        self, queries: Queries, draw_count: int, rng: np.random.Generator
    ) -> JointSignalDraws:
        """Return ``draw_count`` joint draws of the signals at ``queries``."""
        query_rows = [_select_output(rows, series_index) for series_index, rows in queries.items()]
        drawn = self.smoothed.draw_signal(concatenate_rows(query_rows), draw_count, rng).signal
        signals = np.split(drawn, np.cumsum([len(rows.timestamps) for rows in query_rows])[:-1])
        return JointSignalDraws(dict(zip(queries, signals, strict=True)))
