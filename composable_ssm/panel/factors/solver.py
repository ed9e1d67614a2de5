"""The solver for the posterior of the factors, with the series' states marginalized.

The unknowns are the factors' values at the series' distinct times, the *nodes*. With K their prior
covariance and W the precision from the observations, their posterior covariance is (K⁻¹ + W)⁻¹.
Products with W and (K⁻¹ + D)⁻¹, for diagonal D, take linear time, by Kalman passes. Small systems
are solved densely, which is exact. Large ones use preconditioned conjugate gradients: the means are
exact, and the variances are Monte Carlo estimates.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ... import _limits
from ..._types import Array
from ...inference.bound_model import BoundModel
from ...inference.kalman import kalman
from ...model.distributions import compute_square_root
from .nodes import FactorNodes
from .system import FactorSystem

# Maximum node count for the dense solver.
_MAX_DENSE_NODES = 1500


def is_dense_solvable(node_count: int) -> bool:
    """Return whether ``node_count`` nodes are few enough for the exact dense solver."""
    return node_count <= _MAX_DENSE_NODES


class NodePosterior(NamedTuple):
    """The nodes' mean, and columns ``deviations`` whose mean outer product is their covariance."""

    nodes: FactorNodes
    mean: Array
    deviations: Array
    loglik: float | None  # None unless exact


def solve_nodes(
    factor_system: FactorSystem, nodes: FactorNodes, rng: np.random.Generator, draw_count: int
) -> NodePosterior:
    """Return the posterior of the factors at ``nodes``. Only an iterative solution uses draws."""
    solver = _NodeSolver(factor_system, nodes)
    if is_dense_solvable(nodes.node_count):
        return solver.solve_dense()
    return solver.solve_iterative(draw_count, rng)


class _SeriesDesign(NamedTuple):
    """The weights of the nodes in a series' rows, restricted to the nodes that it uses."""

    node_indices: Array | slice  # a slice if they are consecutive, which indexes without a copy
    matrix: sparse.csr_array  # (rows, used nodes)
    transposed: sparse.csc_array

    @classmethod
    def from_matrix(cls, design: sparse.csr_array) -> _SeriesDesign:
        """Restrict ``design`` (rows, all nodes) to its used columns."""
        used, columns = np.unique(design.indices, return_inverse=True)
        matrix = sparse.csr_array((design.data, columns, design.indptr))
        is_consecutive = used[-1] - used[0] < len(used)
        return cls(slice(used[0], used[-1] + 1) if is_consecutive else used, matrix, matrix.T)

    def get_block_index(self) -> tuple[Array | slice, ...]:
        """Return the index of the used nodes' block in a (nodes, nodes) matrix."""
        if isinstance(self.node_indices, slice):
            return self.node_indices, self.node_indices
        return np.ix_(self.node_indices, self.node_indices)


class _NodeSolver:
    """The linear operators and solvers for one set of nodes."""

    def __init__(self, factor_system: FactorSystem, nodes: FactorNodes) -> None:
        self.factor_system = factor_system
        self.nodes = nodes
        self.series_smoothers = factor_system.series_smoothers
        self.designs = [
            _SeriesDesign.from_matrix(nodes.build_design(series_index, rows.timestamps))
            for series_index, rows in enumerate(factor_system.rows)
        ]
        self.information_vector = self._sum_at_nodes(
            [smoothed.smoothing_error[0][:, None] for smoothed in self.series_smoothers], 1
        )[:, 0]
        # The preconditioner (K⁻¹ + D)⁻¹ is valid for any positive diagonal D, and best if D is
        # close to W.
        self.diagonal = np.zeros(nodes.node_count)
        for design, smoother in zip(self.designs, self.series_smoothers, strict=True):
            matrix = design.matrix
            entry_precisions = smoother.precision[0].repeat(np.diff(matrix.indptr))
            self.diagonal[design.node_indices] += np.bincount(
                matrix.indices, matrix.data**2 * entry_precisions
            )
        self.diagonal = np.maximum(
            self.diagonal, 1e-2 * np.median(self.diagonal[self.diagonal > 0])
        )
        self.chains = []
        self.prior_mean = np.empty(nodes.node_count)
        self.log_determinant = 0.0
        for (term_index, _), (start, rows, _) in nodes.chains.items():
            node_slice = slice(start, start + len(rows.timestamps))
            bound = BoundModel.from_model(factor_system.factors[term_index].get_factor_model())
            system = bound.build_system(rows)
            noise = 1 / self.diagonal[None, node_slice]
            self.prior_mean[node_slice] = kalman.run_filter(system, noise * np.nan, noise).signal[0]
            smoothed = kalman.SmoothedSignal(system, noise * 0, noise)
            self.log_determinant += np.log1p(smoothed.predicted.variance / noise).sum()
            self.chains.append((node_slice, bound, rows, smoothed))

    def _sum_at_nodes(self, columns: Iterable[Array], column_count: int) -> Array:
        """Sum each series' (rows, columns) array onto the nodes, weighted by its loadings."""
        totals = np.zeros((self.nodes.node_count, column_count))
        for design, series_columns in zip(self.designs, columns, strict=True):
            totals[design.node_indices] += design.transposed @ series_columns
        return totals

    def apply_data_precision(self, values: Array) -> Array:
        """Return W @ ``values``."""
        products = (
            smoothed.apply_inverse_covariance(design.matrix @ values[design.node_indices])
            for design, smoothed in zip(self.designs, self.series_smoothers, strict=True)
        )
        return self._sum_at_nodes(products, values.shape[1])

    def apply_preconditioner(self, values: Array) -> Array:
        """Return (K⁻¹ + D)⁻¹ @ ``values``."""
        targets = values / self.diagonal[:, None]
        for node_slice, *_, smoothed in self.chains:
            targets[node_slice] -= (
                smoothed.apply_inverse_covariance(targets[node_slice])
                / self.diagonal[node_slice, None]
            )
        return targets

    def solve_dense(self) -> NodePosterior:
        """Return the exact posterior of the nodes, by dense linear algebra."""
        node_count = self.nodes.node_count
        precision = np.zeros((node_count, node_count))
        for design, smoothed in zip(self.designs, self.series_smoothers, strict=True):
            block = design.transposed @ smoothed.apply_inverse_covariance(design.matrix.toarray())
            precision[design.get_block_index()] += block
        preconditioner = self.apply_preconditioner(np.eye(node_count))
        correction = np.eye(node_count) + preconditioner @ (precision - np.diag(self.diagonal))
        covariance = np.linalg.solve(correction, preconditioner)
        information_vector = self.information_vector - precision @ self.prior_mean
        shift = covariance @ information_vector
        independent_loglik = sum(
            kalman.compute_log_densities(
                targets[None], smoothed.noise, *smoothed.predicted.predictions
            ).sum()
            for targets, smoothed in zip(
                self.factor_system.targets, self.series_smoothers, strict=True
            )
        )
        quadratic_term = (
            self.prior_mean @ (self.information_vector + information_vector)
            + information_vector @ shift
        )
        loglik = (
            independent_loglik
            + (quadratic_term - self.log_determinant - np.linalg.slogdet(correction)[1]) / 2
        )
        root = compute_square_root((covariance + covariance.T) / 2) * np.sqrt(node_count)
        exact_loglik = None if self.nodes.is_thinned else float(loglik)
        return NodePosterior(self.nodes, self.prior_mean + shift, root, exact_loglik)

    def solve_iterative(self, draw_count: int, rng: np.random.Generator) -> NodePosterior:
        """Return the posterior mean, with ``draw_count`` deviations drawn by Matheron's rule."""
        _limits.enforce_limit(
            self.nodes.node_count * draw_count,
            _limits.MAX_FLOATS // 8,
            "numbers",
            "Round the times to a coarser grid.",
        )
        prior_draws = np.vstack(
            [bound.draw_centered_signal(rows, draw_count, rng) for _, bound, rows, _ in self.chains]
        )
        factor_system = self.factor_system
        errors = (
            bound.draw_centered_signal(rows, draw_count, rng)
            + np.sqrt(noise)[:, None] * rng.standard_normal((len(noise), draw_count))
            for bound, rows, noise in zip(
                factor_system.bound_models, factor_system.rows, factor_system.noise, strict=True
            )
        )
        error_information = self._sum_at_nodes(
            (
                smoothed.apply_inverse_covariance(error)
                for smoothed, error in zip(self.series_smoothers, errors, strict=True)
            ),
            draw_count,
        )
        starts = np.column_stack([self.prior_mean, prior_draws])
        solution = starts + self._run_conjugate_gradients(
            np.column_stack([self.information_vector, error_information])
            - self.apply_data_precision(starts)
        )
        return NodePosterior(self.nodes, solution[:, 0], solution[:, 1:], None)

    def _run_conjugate_gradients(self, residual: Array) -> Array:
        """Solve (K⁻¹ + W) x = residual. K⁻¹ is never applied, so K may be singular."""
        solution, direction, prior_product = np.zeros((3, *residual.shape))
        previous_norm = np.ones(residual.shape[1])
        active = np.arange(residual.shape[1])
        # Tolerance on the squared standardized error, summed over nodes. Column 0, the mean, needs
        # more accuracy than the draws.
        tolerance = np.r_[1e-12, np.full(len(active) - 1, 1e-6)] * self.nodes.node_count
        for _ in range(5000):
            preconditioned = self.apply_preconditioner(residual)
            residual_norm = (residual * preconditioned).sum(axis=0)
            is_active = residual_norm > tolerance[active]
            if not is_active.any():
                break
            if not is_active.all():
                active = active[is_active]
                residual_norm = residual_norm[is_active]
                previous_norm = previous_norm[is_active]
                residual, preconditioned, direction, prior_product = (
                    np.ascontiguousarray(array[:, is_active])
                    for array in (residual, preconditioned, direction, prior_product)
                )
            direction = preconditioned + residual_norm / previous_norm * direction
            prior_product = (
                residual
                - self.diagonal[:, None] * preconditioned
                + residual_norm / previous_norm * prior_product
            )
            product = prior_product + self.apply_data_precision(direction)
            step_size = residual_norm / (direction * product).sum(axis=0)
            previous_norm = residual_norm
            solution[:, active] += step_size * direction
            residual = residual - step_size * product
        return solution
