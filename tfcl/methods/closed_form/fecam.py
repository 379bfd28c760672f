"""FeCAM (Goswami et al., 2023): the nearest class mean under a correlation matrix per class."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import scipy.linalg

from tfcl.backend import Array, Backend, numpy_backend
from tfcl.backend.transforms import apply_signed_power, normalize_rows
from tfcl.common.shapes import check_shapes
from tfcl.methods.array_method import ArrayMethod
from tfcl.methods.closed_form.options import FeCAMOptions
from tfcl.methods.interfaces import Editable, Removable
from tfcl.methods.task import Report, Task
from tfcl.statistics.moments import (
    Mean,
    add_samples,
    check_matrix_memory,
    create_empty_mean,
    merge_means,
    remove_samples,
    subtract_scatter,
)


@dataclasses.dataclass(frozen=True)
class MahalanobisScorer:
    means: Array  # float32 [classes, features], normalized if `should_normalize`.
    whiteners: Array  # For each class, float32 [features, features].
    power: float
    should_normalize: bool

    def __call__(self, x: Array, xp: Backend) -> dict[str, Array]:
        x = apply_signed_power(x, self.power, xp)
        if self.should_normalize:
            x = normalize_rows(x, xp)

        def compute_squared_distances(mean: Array, whitener: Array) -> Array:
            return xp.sum_squares((x - mean[..., None, :]) @ whitener)

        distances = xp.map_rows(compute_squared_distances, self.means, self.whiteners)
        return {"logits": -xp.transpose(distances) / 2}


@dataclasses.dataclass(frozen=True)
class ClassGaussian:
    mean: Mean
    scatter: np.ndarray  # float32 [features, features]
    shrinkage: float

    @functools.cached_property
    def whitener(self) -> np.ndarray:
        """The float32 matrix W for which W·Wᵀ is the inverse of the shrunk correlation matrix."""
        correlation = compute_shrunk_correlation(self.scatter.astype(np.float64), self.shrinkage)
        return scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(correlation))[0].astype(np.float32)


class FeCAM(ArrayMethod[FeCAMOptions, tuple[ClassGaussian, ...]], Editable, Removable):
    """Goswami et al., "FeCAM: exploiting the heterogeneity of class distributions in exemplar-free
    continual learning" (2023).

        score_k = −½·eᵀR_k⁻¹e,  e = unit(√x) − unit(μ_k)

    with μ_k the mean of a class's √x, and R_k their shrunk correlation matrix.
    """

    separable = True
    by_call = False  # Sums do not depend on how the samples are divided.

    def create_state(self) -> tuple[ClassGaussian, ...]:
        check_matrix_memory("fecam", self.capacity, self.size)
        return ()

    def learn(self, task: Task) -> Report:
        classes = self._copy_classes(task.class_count)
        for class_id, row_indices in task.group_by_class():
            previous = classes[class_id]
            added_scatter = np.zeros((self.size, self.size))
            mean = add_samples(previous.mean, added_scatter, task.x, row_indices, self._apply_power)
            scatter = previous.scatter + added_scatter.astype(np.float32)
            classes[class_id] = ClassGaussian(mean, scatter, self.options.shrinkage)
        self.state = tuple(classes)
        self.scorer = self.create_scorer()  # Here, so that `train_seconds` includes the inverses.
        return Report(steps=1)

    def _apply_power(self, x: np.ndarray) -> np.ndarray:
        return apply_signed_power(x, self.options.power, numpy_backend)

    def remove_task(self, task: Task) -> Self:
        classes = list(self.state)
        for class_id, row_indices in task.group_by_class():
            previous = classes[class_id]
            mean, decrease = remove_samples(previous.mean, task.x, row_indices, self._apply_power)
            scatter = subtract_scatter(previous.scatter, decrease, class_id)
            classes[class_id] = ClassGaussian(mean, scatter, self.options.shrinkage)
        return self.replace_state(tuple(classes))

    def absorb(self, other: Self, targets: np.ndarray) -> None:
        classes = self._copy_classes(targets.max() + 1)
        for target_id, source in zip(targets, other.state, strict=True):
            if target_id < 0:
                continue
            target = classes[target_id]
            if target.mean.sample_count:
                mean, correction = merge_means(target.mean, source.mean)
                between_scatter = np.outer(correction, correction).astype(np.float32)
                scatter = target.scatter + source.scatter + between_scatter
                source = ClassGaussian(mean, scatter, self.options.shrinkage)
            classes[target_id] = source
        self.state = tuple(classes)

    def _copy_classes(self, min_class_count: int) -> list[ClassGaussian]:
        check_matrix_memory("fecam", min_class_count, self.size)
        zeros = np.broadcast_to(np.float32(0), (self.size, self.size))
        empty_class = ClassGaussian(create_empty_mean(self.size), zeros, self.options.shrinkage)
        return [*self.state, *[empty_class] * (min_class_count - len(self.state))]

    def create_scorer(self) -> MahalanobisScorer:
        means = np.array([gaussian.mean.value for gaussian in self.state], np.float32)
        return MahalanobisScorer(
            normalize_rows(means, numpy_backend) if self.options.normalize else means,
            [gaussian.whitener for gaussian in self.state],
            self.options.power,
            self.options.normalize,
        )

    def get_class_count(self) -> int:
        return len(self.state)

    def get_state(self) -> dict[str, np.ndarray]:
        return {
            "counts": np.array([gaussian.mean.sample_count for gaussian in self.state]),
            "means": np.array([gaussian.mean.value for gaussian in self.state]),
            "scatters": np.array([gaussian.scatter for gaussian in self.state]),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        class_count = len(state.get("counts", ()))
        expected_shapes = {
            "counts": (class_count,),
            "means": (class_count, self.size),
            "scatters": (class_count, self.size, self.size),
        }
        check_shapes(expected_shapes, state)
        self.state = tuple(
            ClassGaussian(Mean(count, mean), scatter, self.options.shrinkage)
            for count, mean, scatter in zip(*(state[key] for key in expected_shapes), strict=True)
        )


def compute_shrunk_correlation(scatter: np.ndarray, shrinkage: float) -> np.ndarray:
    """Returns the [n, n] correlation matrix of a scatter matrix after shrinking it.

    `shrinkage` times the mean diagonal entry is added to the diagonal, and as many times the mean
    off-diagonal entry to the others.
    """
    feature_count = len(scatter)
    trace = scatter.trace()
    identity = np.eye(feature_count)
    if trace == 0:
        return identity
    mean_off_diagonal = (scatter.sum() - trace) / max(feature_count * (feature_count - 1), 1)
    shrunk = scatter + shrinkage * np.where(identity, trace / feature_count, mean_off_diagonal)
    deviations = np.sqrt(shrunk.diagonal())
    return shrunk / deviations / deviations[:, None] + 1e-6 * identity
