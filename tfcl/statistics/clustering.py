"""The components of one class: assigning samples to them, and splitting and merging them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfcl.statistics.component_estimator import ComponentEstimator
from tfcl.statistics.components import (
    Component,
    Components,
    compute_moments,
    pool_moments,
    split_component,
)

_KMEANS_ITERATIONS = 8
_SAMPLES_PER_FACTOR = 2.5
_MIN_ASSUMED_RANK = 16
_MIN_CLUSTER_ROWS = 8
_MAX_BATCHED_ROWS = 20  # Per component. With more, the arithmetic outweighs the calls.
MIN_PRIVATE_SAMPLES = 3  # The moments of one or two samples disclose them.
_MAX_ROWS_PER_CLUSTER = 500  # More rows do not help to find the clusters.
# In residual variances. With only the measured noise, low-variance components attract no samples.
_ASSIGNMENT_NOISE = 4.0


@dataclasses.dataclass(frozen=True)
class Clustering(ComponentEstimator):
    """Maintains the components of a class.

    Attributes:
        min_group_size: A component that an update changes gets at least so many of its rows.
    """

    feature_count: int
    min_group_size: int = 1

    def compute_max_components(self, sample_counts: np.ndarray) -> np.ndarray:
        """Returns the number of components that each sample count supports.

        A component needs a few samples per factor. With few features it pays to split earlier,
        while most samples are still to come and can adjust the halves.
        """
        effective_width = np.sqrt(max(self.feature_count, _MIN_ASSUMED_RANK))
        early_count = np.sqrt(sample_counts / (2 * effective_width))
        full_rank_count = sample_counts / (_SAMPLES_PER_FACTOR * max(self.rank, _MIN_ASSUMED_RANK))
        return np.maximum(np.maximum(early_count, full_rank_count), 1).astype(int)

    def update_class(
        self,
        components: Components,
        x: np.ndarray,
        max_count: int,
        row_weights: np.ndarray | None = None,
    ) -> Components:
        """Returns at most `max_count` components for the class with the shuffled rows `x` added.

        Many rows are clustered separately. A few are assigned to the likeliest components, of
        which the largest are then split, so the result depends little on the batch size.
        """
        cluster_count = min(max_count, int(self.compute_max_components(np.array(len(x)))))
        old_sample_count = sum(component.sample_count for component in components)
        if not components or (cluster_count > 1 and len(x) >= old_sample_count):
            row_count = len(x) if cluster_count == 1 else _MAX_ROWS_PER_CLUSTER * cluster_count
            first_weights = _select_weights(row_weights, slice(row_count))
            clusters = self._cluster_rows(x[:row_count], first_weights, cluster_count)
            if len(x) > row_count:
                other_weights = _select_weights(row_weights, slice(row_count, None))
                assignments = self._find_nearest(clusters, x[row_count:])
                clusters = self._add_assigned(clusters, x[row_count:], other_weights, assignments)
            return self.reduce_count(self.merge_small_components(components + clusters), max_count)
        components = self._add_assigned(components, x, row_weights, self.assign_rows(components, x))
        updated = list(components)
        while len(updated) < max_count:
            largest_index = np.argmax([c.sample_count * bool(len(c.factors)) for c in updated])
            if not len(updated[largest_index].factors):
                break
            updated += split_component(updated.pop(largest_index))
        return self.reduce_count(updated, max_count)

    def assign_rows(self, components: Components, x: np.ndarray) -> np.ndarray:
        """Returns [rows], the index of each one's likeliest component."""
        if len(components) == 1:
            return np.zeros(len(x), int)
        if len(x) > _MAX_ROWS_PER_CLUSTER * len(components):
            return self._find_nearest(components, x)
        return assign_to_groups(self._compute_log_densities(components, x), self.min_group_size)

    def _find_nearest(self, components: Components, x: np.ndarray) -> np.ndarray:
        """Assigns by Euclidean distance, for so many rows that densities would be slow."""
        pooled = pool_moments(components)
        weights = self.compute_feature_weights(pooled)
        means = np.float32(np.array([c.mean for c in components]) - pooled.mean) * weights
        scores = (x - pooled.mean.astype(x.dtype)) @ (means * weights).T
        return (scores - np.square(means).sum(axis=1) / 2).argmax(axis=1)

    def _add_assigned(
        self,
        components: Components,
        x: np.ndarray,
        row_weights: np.ndarray | None,
        assignments: np.ndarray,
    ) -> Components:
        if len(components) == 1:
            return (self.add_samples(components[0], x, row_weights),)
        updated = {}
        is_batched = self.rank >= self.feature_count and len(x) <= _MAX_BATCHED_ROWS * len(
            components
        )
        if is_batched and row_weights is None and not self.has_uniform_units:
            updated = self.add_to_full_rank(components, x, assignments)
        for index in set(assignments.tolist()) - updated.keys():
            rows = assignments == index
            weights = _select_weights(row_weights, rows)
            updated[index] = self.add_samples(components[index], x[rows], weights)
        return tuple(updated.get(index, component) for index, component in enumerate(components))

    def reduce_count(self, components: Sequence[Component], max_count: int) -> Components:
        """Merges mutual nearest neighbors by Ward's cost, cheapest first, down to `max_count`."""
        while len(components) > max_count:
            pooled = pool_moments(components)
            counts = np.array([component.sample_count for component in components])
            means = np.array([component.mean for component in components]) - pooled.mean
            means = means * self.compute_feature_weights(pooled)
            costs = _compute_squared_distances(means, means) * np.outer(counts, counts)
            costs = np.maximum(costs, costs.T) / (counts[:, None] + counts)
            np.fill_diagonal(costs, np.inf)
            nearest = costs.argmin(axis=1)
            indices = np.arange(len(counts))
            paired = indices[(nearest[nearest] == indices) & (indices < nearest)]
            paired = paired[np.argsort(costs[paired, nearest[paired]])][: len(counts) - max_count]
            merged = [self.merge_pair(components[i], components[nearest[i]]) for i in paired]
            unpaired = np.setdiff1d(indices, [paired, nearest[paired]])
            components = [components[i] for i in unpaired] + merged
        return tuple(components)

    def merge_small_components(self, components: Sequence[Component]) -> Components:
        """Merges each component of fewer than `MIN_PRIVATE_SAMPLES` into its nearest neighbor."""
        remaining = list(components)
        while len(remaining) > 1 and min(c.sample_count for c in remaining) < MIN_PRIVATE_SAMPLES:
            smallest = remaining.pop(int(np.argmin([c.sample_count for c in remaining])))
            nearest = np.argmin([np.square(c.mean - smallest.mean).sum() for c in remaining])
            remaining[nearest] = self.merge_pair(remaining[nearest], smallest)
        return tuple(remaining)

    def _cluster_rows(
        self, x: np.ndarray, row_weights: np.ndarray | None, cluster_count: int
    ) -> Components:
        """Runs k-means from the first rows, then reassigns each row to its likeliest component."""
        if cluster_count == 1:
            return (self.add_samples(None, x, row_weights),)
        moments, points = compute_moments(x)
        points *= self.compute_feature_weights(moments)
        points /= np.abs(points).max() or 1
        centers = points[:cluster_count]
        for _ in range(_KMEANS_ITERATIONS):
            assignments = _compute_squared_distances(points, centers).argmin(axis=1)
            memberships = np.float32(np.unique(assignments)[:, None] == assignments)
            centers = memberships @ points / memberships.sum(axis=1, keepdims=True)
        components = self._create_components(
            x, row_weights, -_compute_squared_distances(points, centers)
        )
        return self._create_components(x, row_weights, self._compute_log_densities(components, x))

    def _create_components(
        self, x: np.ndarray, row_weights: np.ndarray | None, scores: np.ndarray
    ) -> Components:
        """Returns a component per column of `scores` that is best for enough rows to hide them."""
        row_counts = np.bincount(scores.argmax(axis=1), minlength=scores.shape[1])
        min_row_count = min(max(self.rank * 3 // 4, _MIN_CLUSTER_ROWS), int(row_counts.max()))
        assignments = scores[:, row_counts >= min_row_count].argmax(axis=1)
        groups = (assignments == index for index in np.unique(assignments))
        return tuple(
            self.add_samples(None, x[rows], _select_weights(row_weights, rows)) for rows in groups
        )

    def _compute_log_densities(self, components: Components, x: np.ndarray) -> np.ndarray:
        """Returns [rows, components], up to a constant, for the covariances FᵀF/n + noise·I."""
        pooled = pool_moments(components)
        weights = self.compute_feature_weights(pooled)
        factors = np.zeros((len(components), self.rank, len(weights)), np.float32)
        for padded_factors, component in zip(factors, components, strict=True):
            padded_factors[: len(component.factors)] = component.factors
        factors *= weights
        squared_weights = np.square(weights, dtype=float)
        total_scatter = sum(c.sum_squared_deviations @ squared_weights for c in components)
        explained_scatter = np.einsum("krn,krn->", factors, factors)
        residual = max(total_scatter - explained_scatter, 0.01 * total_scatter)
        value_count = pooled.sample_count * (np.count_nonzero(weights) or 1)
        noise = _ASSIGNMENT_NOISE * residual / value_count or 1.0
        weights /= np.sqrt(noise)
        counts = np.array([component.sample_count for component in components], np.float32)
        factors /= np.sqrt(noise * counts)[:, None, None]

        points = np.float32(x - pooled.mean) * weights
        means = np.float32(np.array([c.mean for c in components]) - pooled.mean) * weights
        cholesky = np.linalg.cholesky(factors @ factors.mT + np.eye(self.rank))
        projections = (factors.reshape(-1, len(weights)) @ points.T).reshape(*factors.shape[:2], -1)
        projections = np.float32(np.linalg.inv(cholesky)) @ (
            projections - factors @ means[..., None]
        )
        distances = _compute_squared_distances(points, means) - np.square(projections).sum(axis=1).T
        return -distances / 2 - np.log(np.diagonal(cholesky, axis1=1, axis2=2)).sum(axis=1)


def assign_to_groups(scores: np.ndarray, min_group_size: int) -> np.ndarray:
    """Returns each row's best column of `scores`, among those that enough rows then have."""
    assignments = scores.argmax(axis=1)
    for size in range(2, min_group_size + 1):
        counts = np.bincount(assignments)
        candidates = (
            np.flatnonzero(counts >= size) if counts.max() >= size else counts.argmax(keepdims=True)
        )
        assignments = candidates[scores[:, candidates].argmax(axis=1)]
    return assignments


def allocate_components(requested_counts: np.ndarray, budget: int) -> np.ndarray:
    """Returns the max-min fair allocation of `budget` components to [classes] requests."""
    ascending = np.sort(requested_counts)
    levels = (budget - np.cumsum(ascending) + ascending) // np.arange(len(ascending), 0, -1)
    is_limited = levels < ascending
    if not is_limited.any():
        return requested_counts
    counts = np.minimum(requested_counts, levels[is_limited.argmax()])
    counts[np.flatnonzero(requested_counts > counts)[: budget - counts.sum()]] += 1
    return counts


def _select_weights(row_weights: np.ndarray | None, rows: np.ndarray | slice) -> np.ndarray | None:
    return None if row_weights is None else row_weights[rows]


def _compute_squared_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", x, x)[:, None] - 2 * (x @ y.T) + np.einsum("ij,ij->i", y, y)
