"""Estimates a component's low-rank factors without disclosing any of its samples."""

import dataclasses
import zlib

import numpy as np

from tfcl.statistics.components import (
    MIN_UNSHRUNK_SAMPLES,
    Component,
    Components,
    compute_feature_scales,
    compute_moments,
    pool_moments,
)
from tfcl.statistics.eigen import compute_leading_eigenpairs

_MAX_RELATIVE_LEVERAGE = 0.9  # Above it, one of the factors is nearly one sample.
# New rows are duplicates if the factors leave less than this fraction of their scatter.
_DUPLICATE_RESIDUAL_IF_WIDE = 0.03
_DUPLICATE_RESIDUAL_IF_NARROW = 1e-5
_MAX_REPEATED_BATCH_SHIFT = 1e-5  # The squared norm of the rows' sum, relative to their scatter.
_NOISE_SCALE = 0.7
_MIN_NOISE_FRACTION = 0.1  # Of a row's squared norm, so that an outlier is hidden too.


@dataclasses.dataclass(frozen=True)
class ComponentEstimator:
    """Creates and updates components.

    Attributes:
        rank: The maximum number of factors in a component.
        has_uniform_units: Whether all features have one unit, as pixels do. If not, each is
            measured in its own scale.
    """

    rank: int
    has_uniform_units: bool

    def compute_feature_weights(self, moments: Component) -> np.ndarray:
        """Returns float32 [features], by which features are multiplied to measure distances."""
        if self.has_uniform_units:
            return np.ones(len(moments.mean), np.float32)
        return np.minimum(1 / compute_feature_scales(moments), 1e30).astype(np.float32)

    def add_samples(
        self, component: Component | None, x: np.ndarray, row_weights: np.ndarray | None = None
    ) -> Component:
        """Returns the component of `x`, [samples, features], and of `component`'s samples."""
        moments, deviations = compute_moments(x, row_weights)
        if component is None:
            return self._estimate_factors(moments, moments.factors, deviations)
        pooled = pool_moments([component, moments])
        # With this shift, the rows' Gram matrix is the scatter's whole increase.
        old_fraction = component.sample_count / pooled.sample_count
        shift = np.sqrt(old_fraction) * (moments.mean - component.mean)
        deviations += shift if row_weights is None else np.sqrt(row_weights)[:, None] * shift
        return self._estimate_factors(pooled, component.factors, deviations)

    def add_to_full_rank(
        self, components: Components, x: np.ndarray, assignments: np.ndarray
    ) -> dict[int, Component]:
        """Does `add_samples` for many components at once, where their factors are the whole
        scatter.

        Args:
            components: With at most `rank` features.
            x: [rows, features].
            assignments: [rows], the index of each one's component.

        Returns:
            The updated components by index, without those for which a row needs noise.
        """
        order = np.argsort(assignments, kind="stable")
        indices, starts, groups, counts = np.unique(assignments[order], True, True, True)
        x = x[order].astype(float)
        feature_count = x.shape[1]
        old_counts, old_means, old_squares, old_fourth_powers, old_factors = zip(
            *(components[index] for index in indices), strict=True
        )
        totals = np.array(old_counts) + counts
        row_means = np.add.reduceat(x, starts) / counts[:, None]
        shifts = row_means - old_means
        fractions = (counts / totals)[:, None]
        rows = x - row_means[groups]
        new_squares = np.add.reduceat(np.square(rows), starts)
        old_offsets = np.square(fractions * shifts)
        new_offsets = np.square((1 - fractions) * shifts)
        squares = old_squares + new_squares + counts[:, None] * (1 - fractions) * np.square(shifts)
        fourth_powers = old_fourth_powers + np.add.reduceat(np.square(np.square(rows)), starts)
        fourth_powers += old_offsets * (
            6 * np.array(old_squares) + (totals - counts)[:, None] * old_offsets
        )
        fourth_powers += new_offsets * (6 * new_squares + counts[:, None] * new_offsets)

        scales = np.sqrt(
            np.divide(fourth_powers, squares, np.ones_like(squares), where=squares > 0)
        )
        rows = (rows + (np.sqrt(1 - fractions) * shifts)[groups]) / scales[groups]
        factors = np.zeros((len(indices), feature_count, feature_count))
        for padded_factors, component_factors in zip(factors, old_factors, strict=True):
            padded_factors[: len(component_factors)] = component_factors
        factors /= scales[:, None]
        scatters = factors.mT @ factors + np.add.reduceat(rows[:, :, None] * rows[:, None], starts)
        values, vectors = np.linalg.eigh(scatters)
        is_kept = values > 1e-6 * values[:, -1:]
        values = np.where(is_kept, values, np.inf)
        leverages = (np.square(np.vecmat(rows, vectors[groups])) / values[groups]).sum(axis=1)
        is_private = np.maximum.reduceat(leverages, starts) <= _MAX_RELATIVE_LEVERAGE * (
            1 - 1 / totals
        )
        is_private &= totals > max(2 * feature_count, MIN_UNSHRUNK_SAMPLES)
        factors = np.sqrt(np.where(is_kept, values, 0))[..., None] * vectors.mT * scales[:, None]
        factors = factors[:, ::-1].astype(np.float32)
        means = old_means + fractions * shifts
        ranks = is_kept.sum(axis=1)
        return {
            int(indices[i]): Component(
                float(totals[i]), means[i], squares[i], fourth_powers[i], factors[i, : ranks[i]]
            )
            for i in np.flatnonzero(is_private)
        }

    def merge_pair(self, a: Component, b: Component) -> Component:
        """Returns the component of both components' samples, with at most `rank` factors."""
        pooled = pool_moments([a, b])
        offset = np.sqrt(a.sample_count * b.sample_count / pooled.sample_count) * (a.mean - b.mean)
        # If either is a single sample, the offset is that sample's row, so it counts as new.
        old_factors = np.vstack([a.factors, b.factors])
        return self._estimate_factors(pooled, old_factors, offset[None].astype(np.float32))

    def _estimate_factors(
        self, moments: Component, old_factors: np.ndarray, new_rows: np.ndarray
    ) -> Component:
        """Returns `moments` with the leading factors of `old_factors` and `new_rows` together.

        Factors for at most half of the samples leave each sample undetermined, unless it forms a
        factor alone, as the latest one often does. Noise is injected into such a row.
        """
        old_rank = len(old_factors)
        rows = np.vstack([old_factors, new_rows])
        # The halves of a split component keep their rank.
        max_private_rank = max(int(moments.sample_count - 1) // 2, old_rank)
        rank = min(self.rank, max_private_rank, *rows.shape)
        if rank < 1:
            return moments
        feature_weights = self.compute_feature_weights(moments)
        weighted_rows = rows * feature_weights
        weighted_squares = moments.sum_squared_deviations * np.square(feature_weights, dtype=float)
        eigenvalues, eigenvectors = compute_leading_eigenpairs(weighted_rows, rank)
        has_duplicates = self._has_duplicates(
            weighted_rows, len(new_rows), eigenvalues, int(np.count_nonzero(weighted_squares))
        )
        if has_duplicates and old_rank and moments.sample_count <= 4 * self.rank:
            rank = old_rank
            eigenvalues = eigenvalues[:rank]
            eigenvectors = eigenvectors[:, :rank]
        leverages = np.square(eigenvectors[old_rank:]).sum(axis=1)
        max_leverage = _MAX_RELATIVE_LEVERAGE * (1 - 1 / moments.sample_count)
        exposed_indices = old_rank + np.flatnonzero(has_duplicates | (leverages > max_leverage))
        if len(exposed_indices) and len(eigenvalues):
            # The samples are the seed, so a run is reproducible but the noise is not without them.
            generator = np.random.default_rng(zlib.crc32(new_rows.tobytes()))
            noise = generator.standard_normal((len(exposed_indices), rows.shape[1]))
            noise *= np.sqrt(moments.sum_squared_deviations)
            squared_norms = np.square(weighted_rows[exposed_indices], dtype=float).sum(axis=1)
            noise_energies = np.maximum(eigenvalues[-1], _MIN_NOISE_FRACTION * squared_norms)
            noise_scales = _NOISE_SCALE * np.sqrt(noise_energies / weighted_squares.sum())
            rows[exposed_indices] += noise_scales[:, None] * noise
            _, eigenvectors = compute_leading_eigenpairs(rows * feature_weights, rank)
        return moments._replace(factors=eigenvectors.T @ rows)

    def _has_duplicates(
        self, rows: np.ndarray, new_row_count: int, eigenvalues: np.ndarray, feature_count: int
    ) -> bool:
        """Detects repeated samples among the last `new_row_count` rows.

        Duplicates share their leverage, so the leverage test misses them, but the factors leave
        no residual. With few features, they leave little of distinct rows too.

        Noise in the old factors does leave a residual. A repeated batch that the factors could
        span is therefore also detected by its rows' sum, which is 0 if the mean is unchanged.
        """
        if new_row_count < 2 or 2 * len(eigenvalues) >= feature_count:
            return False
        squared_norms = np.einsum("ij,ij->i", rows, rows, dtype=float)
        new_scatter = squared_norms[-new_row_count:].sum()
        has_old_factors = len(rows) > new_row_count
        if has_old_factors and new_row_count - 1 <= len(eigenvalues):
            squared_shift = np.square(rows[-new_row_count:].sum(axis=0, dtype=float)).sum()
            if squared_shift < _MAX_REPEATED_BATCH_SHIFT * new_scatter:
                return True
        is_wide = feature_count > 2 * self.rank
        threshold = _DUPLICATE_RESIDUAL_IF_WIDE if is_wide else _DUPLICATE_RESIDUAL_IF_NARROW
        residual = squared_norms.sum() - eigenvalues.sum()
        return bool(residual < threshold * new_scatter)
