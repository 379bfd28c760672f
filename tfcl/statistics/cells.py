"""Cells: small groups of one class's rows, which keep only each feature's mean and variance.

They are fine enough that rows drawn from them can stand in for the class's real rows.
"""

import dataclasses
from typing import Self

import numpy as np

MIN_CELL_ROWS = 5
_POWER_ITERATIONS = 3
# Added to a cell's variances, in those of its class. A member must fit its cell more closely.
_NEW_ROW_VARIANCE = 0.05
_MEMBER_VARIANCE = 3e-4
_MATCHING_ROUNDS = 8
_BLOCK_ROWS = 2048
_MIN_WEIGHT = 1e-6


@dataclasses.dataclass(frozen=True)
class Cells:
    """M cells in F features, of which the leading ones are numbers and the others indicators.

    Attributes:
        weights: [M], in rows.
        means: [M, F].
        variances: [M, F].
    """

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def create_empty(cls, width: int) -> Self:
        return cls(np.zeros(0), np.zeros((0, width)), np.zeros((0, width)))

    @classmethod
    def from_assignments(cls, x: np.ndarray, row_weights: np.ndarray, groups: np.ndarray) -> Self:
        """Returns a cell for each distinct value of `groups`, [rows], ascending."""
        return cls(row_weights, x, np.zeros(x.shape))._pool_groups(groups)

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(self.weights[indices], self.means[indices], self.variances[indices])

    def concatenate(self, other: Self) -> Self:
        return type(self)(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def pool(self) -> Self:
        """Returns one cell with the moments of all."""
        return self._pool_groups(np.zeros(len(self), int))

    def _pool_groups(self, groups: np.ndarray) -> Self:
        order = np.argsort(groups, kind="stable")
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        lengths = np.diff(starts, append=len(order))
        cells = self[order]
        weights = np.add.reduceat(cells.weights, starts)
        fractions = (cells.weights / np.repeat(weights, lengths))[:, None]
        means = np.add.reduceat(fractions * cells.means, starts)
        squares = cells.variances + np.square(cells.means - np.repeat(means, lengths, axis=0))
        return type(self)(weights, means, np.add.reduceat(fractions * squares, starts))

    def add_rows(
        self,
        x: np.ndarray,
        row_weights: np.ndarray,
        number_count: int,
        max_count: int,
        min_group_size: int = 1,
    ) -> Self:
        """Adds rows, [rows, F], keeping at most `max_count` cells.

        Many rows are partitioned into new cells. A few join their likeliest cells, and a cell that
        has grown is split. If each cell that changes must get `min_group_size` rows, they too are
        partitioned.
        """
        is_large = len(x) >= max(2 * MIN_CELL_ROWS, self.weights.sum() / 4)
        if not len(self) or is_large or min_group_size > 1:
            min_rows = max(MIN_CELL_ROWS, -(-2 * len(x) // (3 * max_count)))
            groups = _bisect_points(_convert_to_ranks(x, number_count), min_rows)
            cells = self.concatenate(self.from_assignments(x, row_weights, groups))
            return cells.reduce_count(number_count, max_count)
        assignments, _ = self._assign_rows(x, self.pool(), _NEW_ROW_VARIANCE)
        groups = np.concatenate([np.arange(len(self)), assignments])
        cells = self.concatenate(type(self)(row_weights, x, np.zeros(x.shape)))._pool_groups(groups)
        return cells._split_large(number_count, max_count).reduce_count(number_count, max_count)

    def subtract_rows(self, x: np.ndarray, row_weights: np.ndarray, number_count: int) -> Self:
        """Removes each row from the cell that most likely has it.

        No weight or variance becomes negative, and cells that become too small to hide their rows
        are joined.
        """
        indices, groups = np.unique(self._find_members(x, row_weights), return_inverse=True)
        removed = self.from_assignments(x, row_weights, groups)
        old = self[indices]
        fractions = np.minimum(removed.weights / old.weights, 1 - _MIN_WEIGHT)[:, None]
        shifts = fractions / (1 - fractions) * (old.means - removed.means)
        limits = np.sqrt(old.variances * fractions / (1 - fractions))  # If the rows are members.
        shifts = shifts.clip(-limits, limits)
        variances = (old.variances - fractions * removed.variances) / (1 - fractions)
        cells = self[np.arange(len(self))]
        cells.weights[indices] -= removed.weights
        cells.means[indices] += shifts
        cells.variances[indices] = np.maximum(variances - np.square(shifts) / fractions, 0)
        is_kept = cells.weights > 100 * _MIN_WEIGHT
        cells = cells[is_kept]._join_small(number_count) if is_kept.any() else self.pool()
        total = max(self.weights.sum() - row_weights.sum(), _MIN_WEIGHT)
        return dataclasses.replace(cells, weights=cells.weights * total / cells.weights.sum())

    def _find_members(self, x: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
        """Returns [rows], the cell that each was most likely added to, without overdrawing one."""
        assignments = np.empty(len(x), int)
        capacities = self.weights + _MIN_WEIGHT
        remaining = np.arange(len(x))
        for _ in range(_MATCHING_ROUNDS):
            candidates = np.flatnonzero(capacities >= row_weights[remaining].min())
            if not len(candidates):
                candidates = np.arange(len(self))
            best, scores = self[candidates]._assign_rows(
                x[remaining], self.pool(), _MEMBER_VARIANCE
            )
            assignments[remaining] = candidates[best]
            order = remaining[np.lexsort([-scores, best])]
            totals = np.cumsum(row_weights[order])
            starts = np.searchsorted(assignments[order], assignments[order])
            fits = totals - (totals - row_weights[order])[starts] <= capacities[assignments[order]]
            np.subtract.at(capacities, assignments[order[fits]], row_weights[order[fits]])
            if not len(remaining := order[~fits]):
                break
        return assignments

    def _join_small(self, number_count: int) -> Self:
        """Joins each cell of fewer than `MIN_CELL_ROWS` rows to its nearest one, by Ward's cost."""
        points = _convert_to_ranks(self.means, number_count).astype(float)
        weights = self.weights.copy()
        groups = np.arange(len(self))
        for _ in range(len(self) - 1):
            if weights[smallest := weights.argmin()] > MIN_CELL_ROWS - 0.5:
                break
            costs = np.square(points - points[smallest]).sum(axis=1) / (
                1 / weights + 1 / weights[smallest]
            )
            costs[np.isinf(weights) | (np.arange(len(self)) == smallest)] = np.inf
            nearest = costs.argmin()
            weights[nearest] += weights[smallest]
            points[nearest] += (
                weights[smallest] / weights[nearest] * (points[smallest] - points[nearest])
            )
            weights[smallest] = np.inf
            groups[groups == smallest] = nearest
        return self._pool_groups(groups)

    def reduce_count(self, number_count: int, max_count: int) -> Self:
        """Joins neighboring cells until there are at most `max_count`."""
        if len(self) <= max_count:
            return self
        points = _convert_to_ranks(self.means, number_count)
        groups = _bisect_points(points, -(-len(self) // max_count))
        # Only as many groups as necessary are joined, the lightest first.
        order = np.argsort(np.bincount(groups, self.weights), kind="stable")
        joined_count = (
            np.searchsorted(np.cumsum(np.bincount(groups)[order] - 1), len(self) - max_count) + 1
        )
        is_joined = np.isin(groups, order[:joined_count])
        return self._pool_groups(np.where(is_joined, groups, len(order) + np.arange(len(self))))

    def _assign_rows(
        self, x: np.ndarray, pooled: Cells, added_variance: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's likeliest cell under independent Gaussians, and its score there.

        `added_variance` is in variances of `pooled`, the one cell of the whole class.
        """
        scales = np.sqrt(pooled.variances)
        scales[scales <= 1e-12 * np.abs(pooled.means)] = np.inf
        precisions = 1 / (self.variances / scales**2 + added_variance)
        means = (self.means - pooled.means) / scales
        kernel = np.hstack([-precisions, 2 * precisions * means]).astype(np.float32).T
        biases = (np.log(precisions) - precisions * means**2).sum(axis=1).astype(np.float32)
        z = np.clip((x - pooled.means) / scales, -1e3, 1e3).astype(np.float32)
        blocks = np.array_split(np.hstack([z * z, z]), -(-len(z) // _BLOCK_ROWS))
        scores = (block @ kernel + biases for block in blocks)
        best, maxima = zip(*((s.argmax(axis=1), s.max(axis=1)) for s in scores), strict=True)
        return np.concatenate(best), np.concatenate(maxima)

    def _split_large(self, number_count: int, max_count: int) -> Self:
        """Halves the heaviest cells across the number with the highest relative variance."""
        indices = np.flatnonzero(self.weights >= 2 * MIN_CELL_ROWS)
        indices = indices[np.argsort(-self.weights[indices])[: max(max_count - len(self), 0)]]
        if not len(indices):
            return self
        relative_variances = self.variances[indices] / (self.pool().variances + 1e-300)
        relative_variances[:, number_count:] = self.variances[indices, number_count:]
        if not relative_variances.size:
            return self
        features = relative_variances.argmax(axis=1)
        cells = self[np.concatenate([np.arange(len(self)), indices])]
        for sign, halves in ((-1, indices), (1, len(self) + np.arange(len(indices)))):
            cells.weights[halves] /= 2
            means = self.means[indices, features]
            offsets = np.sqrt(2 / np.pi * self.variances[indices, features])
            offsets = np.where(features < number_count, offsets, np.minimum(means, 1 - means))
            cells.means[halves, features] += sign * offsets
            variances = cells.variances[halves, features] - offsets**2
            cells.variances[halves, features] = np.maximum(variances, 0)
        return cells


def _convert_to_ranks(x: np.ndarray, number_count: int) -> np.ndarray:
    """Returns coordinates in which no unit or outlier matters, as float32."""
    points = 0.3 * x.astype(np.float32)
    for feature, values in enumerate(x[:, :number_count].T):
        _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
        points[:, feature] = ((np.cumsum(counts) - counts / 2) / len(x))[indices]
    return points


def _bisect_points(points: np.ndarray, min_size: int) -> np.ndarray:
    """Returns [points], group numbers. Groups have `min_size` to twice as many points.

    Each group is cut across its first principal direction, where that removes most variance. All
    groups of one depth are cut together.
    """
    order = np.arange(len(points))
    is_start = order == 0
    while points.shape[1]:
        sizes = np.diff(np.flatnonzero(is_start), append=len(points))
        positions = np.flatnonzero(np.repeat(sizes >= 2 * min_size, sizes))
        if not len(positions):
            break
        sizes = sizes[sizes >= 2 * min_size]
        starts = np.cumsum(sizes) - sizes
        groups = np.repeat(np.arange(len(sizes)), sizes)
        deviations = points[order[positions]]
        deviations -= (np.add.reduceat(deviations, starts) / sizes[:, None])[groups]
        widest_features = np.add.reduceat(np.square(deviations), starts).argmax(axis=1)
        projections = deviations[np.arange(len(groups)), widest_features[groups]]
        for _ in range(_POWER_ITERATIONS):
            directions = np.add.reduceat(projections[:, None] * deviations, starts)
            directions /= np.abs(directions).max(axis=1, keepdims=True) + 1e-30
            projections = np.vecdot(deviations, directions[groups])
        permutation = np.lexsort([projections, groups])
        order[positions] = order[positions[permutation]]
        left_sizes = np.arange(len(groups)) - starts[groups] + 1
        right_sizes = sizes[groups] - left_sizes
        gains = np.square(np.cumsum(projections[permutation], dtype=float)) + 1e-12
        gains /= left_sizes * np.maximum(right_sizes, 1)
        gains[np.minimum(left_sizes, right_sizes) < np.maximum(min_size, sizes[groups] // 8)] = -1
        best_indices = np.lexsort([-gains, groups])[starts]
        is_start[positions[best_indices + 1]] = True
    groups = np.empty(len(points), int)
    groups[order] = np.cumsum(is_start) - 1
    return groups
