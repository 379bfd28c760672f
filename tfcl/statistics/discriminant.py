"""Statistics of linear discriminant analysis that add, subtract, merge and decay exactly."""

import dataclasses
from typing import Self

import numpy as np
import scipy.sparse

_MIN_WEIGHT = 1e-6  # In rows. A class with less has none.
RIDGE = 12.0  # In rows.


@dataclasses.dataclass(frozen=True)
class DiscriminantStatistics:
    """The moments of C classes in D features, for each of H half-lives.

    Attributes:
        weights: [H, C], the decayed number of rows.
        means: [H, C, D].
        scatters: [H, D, D], Σ (x − class mean)(x − class mean)ᵀ over all classes.
    """

    weights: np.ndarray
    means: np.ndarray
    scatters: np.ndarray

    @classmethod
    def create_empty(cls, half_life_count: int, class_count: int, width: int) -> Self:
        return cls(
            np.zeros((half_life_count, class_count)),
            np.zeros((half_life_count, class_count, width)),
            np.zeros((half_life_count, width, width)),
        )

    @classmethod
    def from_features(
        cls, features: np.ndarray, y: np.ndarray, row_weights: np.ndarray, class_count: int
    ) -> Self:
        """Returns the statistics, with H = 1, of float32 [D, rows], which it overwrites."""
        weights = np.bincount(y, row_weights, class_count)
        class_ids, indices = np.unique(y, return_inverse=True)
        fractions = np.zeros((len(y), len(class_ids)), np.float32)
        fractions[np.arange(len(y)), indices] = row_weights / weights[y]
        class_means = features @ fractions
        features -= class_means @ np.sign(fractions).T
        if (row_weights != 1).any():
            features *= np.sqrt(row_weights, dtype=np.float32)
        means = np.zeros((class_count, len(features)))
        means[class_ids] = class_means.T
        return cls(weights[None], means[None], (features @ features.T).astype(float)[None])

    @property
    def mean_features(self) -> np.ndarray:
        """[D], the mean of all rows, without decay."""
        return self.weights[0] @ self.means[0] / max(self.weights[0].sum(), _MIN_WEIGHT)

    def add(self, other: Self) -> Self:
        """Pools by the formula of Chan, Golub and LeVeque. Negative weights subtract.

        `other` has the same classes, and either the same half-lives or one for all of them.
        """
        weights = self.weights + other.weights
        is_present = weights > _MIN_WEIGHT
        fractions = np.divide(other.weights, weights, np.zeros_like(weights), where=is_present)
        changed = np.flatnonzero(other.weights.any(axis=0))
        differences = other.means[:, changed] - self.means[:, changed]
        means = self.means.copy()
        means[:, changed] += fractions[:, changed, None] * differences
        gains = (self.weights * fractions)[:, changed, None]
        scatters = (gains * differences).mT @ differences
        scatters += self.scatters
        scatters += other.scatters
        return type(self)(weights * is_present, means, scatters)

    def subtract(self, other: Self) -> Self:
        """Removes rows that were added, and restarts the decayed statistics from the result.

        How far the rows have decayed is unknown, so they cannot be subtracted from those.
        """
        undecayed = type(self)(self.weights[:1], self.means[:1], self.scatters[:1])
        result = undecayed.add(type(self)(-other.weights, other.means, -other.scatters))
        values, vectors = np.linalg.eigh(result.scatters)  # Rows that were never added.
        if values.min(initial=0) < -RIDGE / 100:
            scatters = vectors * np.maximum(values, 0)[:, None] @ vectors.mT
            result = dataclasses.replace(result, scatters=scatters)
        fractions = self.weights.sum(axis=1) / max(self.weights[0].sum(), _MIN_WEIGHT)
        return type(self)(
            fractions[:, None] * result.weights,
            np.repeat(result.means.clip(0, 1), len(fractions), axis=0),
            fractions[:, None, None] * result.scatters,
        )

    def decay(self, factors: np.ndarray, is_decayed: np.ndarray) -> Self:
        """Multiplies the weight of old rows by [H] `factors`, in the classes `is_decayed`, [C].

        The scatter decays in proportion to the weight that these classes lose.
        """
        weights = self.weights * np.where(is_decayed, factors[:, None], 1)
        totals = np.maximum(self.weights.sum(axis=1), _MIN_WEIGHT)
        scatters = self.scatters * (weights.sum(axis=1) / totals)[:, None, None]
        return type(self)(weights, self.means, scatters)

    def map_features(self, matrix: np.ndarray, offset: np.ndarray) -> Self:
        """Returns the statistics of features·matrix + offset, for a mostly zero `matrix`."""
        sparse = scipy.sparse.csr_array(matrix.T)
        scatters = np.array([sparse @ (sparse @ scatter).T for scatter in self.scatters])
        return type(self)(self.weights, self.means @ matrix + offset, scatters)

    def map_classes(self, target_ids: np.ndarray, class_count: int) -> Self:
        """Moves class k to `target_ids[k]`. Classes with the same target are joined."""
        result = self.create_empty(len(self.weights), class_count, self.means.shape[2])
        result = dataclasses.replace(result, scatters=self.scatters)
        remaining = np.arange(len(target_ids))
        while len(remaining):
            targets, first_indices = np.unique(target_ids[remaining], return_index=True)
            part = self.create_empty(*result.means.shape)
            part.weights[:, targets] = self.weights[:, remaining[first_indices]]
            part.means[:, targets] = self.means[:, remaining[first_indices]]
            result = result.add(part)
            remaining = np.delete(remaining, first_indices)
        return result

    def solve(self, feature_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the linear classifiers for equally likely classes.

        The covariance is (scatter + ridge·I)/weight in the coordinates features·`feature_scales`.
        A feature whose scale is 0 gets no weight.

        Returns:
            The kernels, [H, D, C], and the biases, [H, C].
        """
        used = np.flatnonzero(feature_scales)
        totals = np.maximum(self.weights.sum(axis=1), _MIN_WEIGHT)[:, None, None]
        means = self.means[:, :, used]
        centers = self.weights[:, None] @ means / totals
        # The mean of a class with few recent rows is shrunk to its mean over all time.
        reliabilities = (self.weights / (self.weights + 3))[..., None]
        means = means[0] + reliabilities * (means - means[0]) - centers
        matrices = self.scatters[:, used[:, None], used]
        matrices[:, np.arange(len(used)), np.arange(len(used))] += RIDGE / feature_scales[used] ** 2
        solutions = totals * np.linalg.solve(matrices, means.mT)
        kernels = np.zeros(self.means.mT.shape)
        kernels[:, used] = solutions
        return kernels, -np.vecdot(centers + means / 2, solutions.mT)
