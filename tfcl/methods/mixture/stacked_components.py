"""All classes' components as arrays, in the standardized coordinates of the likelihood head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfcl.statistics.clustering import Clustering
from tfcl.statistics.components import Components, find_indicator_features, pool_moments
from tfcl.statistics.feature_selection import select_informative_features

_MAX_FLOAT64_FEATURES = 64
_MAX_FACTORED_NOISE_FEATURES = 64  # Beyond, the shared noise absorbs the indicators' noise.


class StackedComponents(NamedTuple):
    """C classes, K components and R factors, in the coordinates (x[indices] − origin)·weights."""

    feature_indices: np.ndarray  # [N], of the features that vary and are informative.
    origin: np.ndarray  # [N]
    feature_weights: np.ndarray  # [N]
    is_indicator: np.ndarray  # [N]
    mean_variance: float  # Of all samples, averaged over the features.
    class_sample_counts: np.ndarray  # [C]
    class_means: np.ndarray  # [C, N]
    class_indices: np.ndarray  # [K]
    sample_counts: np.ndarray  # [K]
    means: np.ndarray  # [K, N]
    sum_squared_deviations: np.ndarray  # [K, N]
    ranks: np.ndarray  # [K]
    factors: np.ndarray  # [R, N]

    @classmethod
    def from_components(
        cls,
        classes: Sequence[Components],
        clustering: Clustering,
        feature_indices: np.ndarray | None = None,
        is_excluded: np.ndarray | bool = False,
    ) -> StackedComponents:
        """Selects features that are not `is_excluded`, unless `feature_indices` is given."""
        components = [component for class_components in classes for component in class_components]
        class_moments = [c[0] if len(c) == 1 else pool_moments(c) for c in classes]
        pooled = pool_moments(class_moments)
        weights = clustering.compute_feature_weights(pooled) * np.logical_not(is_excluded)
        if feature_indices is None:
            feature_indices = np.flatnonzero(weights) if weights.any() else np.arange(1)
            if not clustering.has_uniform_units:
                feature_indices = select_informative_features(
                    classes, class_moments, feature_indices
                )
        dtype: Any = np.float64 if len(feature_indices) <= _MAX_FLOAT64_FEATURES else np.float32

        def stack_rows(rows: list[np.ndarray]) -> np.ndarray:
            stacked = np.vstack(rows)
            is_complete = len(feature_indices) == clustering.feature_count
            return stacked if is_complete else stacked[:, feature_indices]

        weights = weights[feature_indices]
        squared_weights = np.square(weights, dtype=float)
        class_means = stack_rows([moments.mean for moments in class_moments])
        origin = class_means.mean(axis=0).astype(dtype)
        zero_factor = np.zeros(
            (1, clustering.feature_count), np.float32
        )  # The head needs one each.
        component_factors = [c.factors if len(c.factors) else zero_factor for c in components]
        factors = stack_rows(component_factors).astype(dtype, copy=False)
        factors *= weights
        pooled_squares = pooled.sum_squared_deviations[feature_indices] * squared_weights
        squares = stack_rows([component.sum_squared_deviations for component in components])
        return cls(
            feature_indices,
            origin,
            weights,
            is_indicator=find_indicator_features(pooled)[feature_indices],
            mean_variance=np.mean(pooled_squares) / pooled.sample_count,
            class_sample_counts=np.array([m.sample_count for m in class_moments], float),
            class_means=((class_means - origin) * weights).astype(dtype),
            class_indices=np.repeat(np.arange(len(classes)), list(map(len, classes))),
            sample_counts=np.array([component.sample_count for component in components], float),
            means=((stack_rows([c.mean for c in components]) - origin) * weights).astype(dtype),
            sum_squared_deviations=squares * squared_weights,
            ranks=np.array(list(map(len, component_factors))),
            factors=factors,
        )

    @property
    def component_indices(self) -> np.ndarray:
        """[R], the component of each factor."""
        return np.repeat(np.arange(len(self.ranks)), self.ranks)

    def smooth_indicators(self, variance: float) -> StackedComponents:
        """Adds noise of this `variance` to the indicator features of every component.

        It is the Gaussian analogue of Laplace smoothing: a category that a class has not had
        counts against the class, but does not outweigh all other features.
        """
        if not (variance and self.is_indicator.any()):
            return self
        variances = variance * self.is_indicator * np.square(self.feature_weights, dtype=float)
        added_squares = np.outer(self.sample_counts, variances)
        smoothed = self._replace(sum_squared_deviations=self.sum_squared_deviations + added_squares)
        if len(self.feature_indices) > _MAX_FACTORED_NOISE_FEATURES:
            return smoothed
        component_factors = np.split(self.factors, np.cumsum(self.ranks)[:-1])
        factors = [
            np.vstack([old_factors, np.diag(np.sqrt(squares))[self.is_indicator]])
            for old_factors, squares in zip(component_factors, added_squares, strict=True)
        ]
        ranks = self.ranks + self.is_indicator.sum()
        return smoothed._replace(factors=np.vstack(factors), ranks=ranks)

    def append_classes(self, other: StackedComponents) -> StackedComponents:
        """Appends the classes of `other`, which has the same coordinates."""
        other = other._replace(class_indices=other.class_indices + len(self.class_sample_counts))
        names = self._fields[self._fields.index("class_sample_counts") :]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names
        }
        return self._replace(**arrays)
