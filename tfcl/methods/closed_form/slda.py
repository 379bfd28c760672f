"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

from tfcl.backend import Array, Backend
from tfcl.common.shapes import check_shapes
from tfcl.methods.array_method import ArrayMethod
from tfcl.methods.closed_form.options import StreamingLDAOptions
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
class LinearScorer:
    """(x − origin)·kernel + bias, in float64 because large terms cancel at low shrinkage."""

    origin: Array  # [features]
    kernel: Array  # [features, classes]
    bias: Array  # [classes]

    def __call__(self, x: Array, xp: Backend) -> dict[str, Array]:
        logits = (xp.astype(x, self.kernel.dtype) - self.origin) @ self.kernel + self.bias
        return {"logits": xp.astype(logits, x.dtype)}


class DiscriminantState(NamedTuple):
    class_means: tuple[Mean, ...]
    scatter: np.ndarray  # float64 [features, features], within classes.


class StreamingLDA(ArrayMethod[StreamingLDAOptions, DiscriminantState], Editable, Removable):
    """Hayes and Kanan, "Lifelong machine learning with deep streaming linear discriminant
    analysis" (2020).

        score_k = xᵀΛμ_k − ½·μ_kᵀΛμ_k

    with μ_k a class's mean, and Λ the inverse of the shrunk, pooled within-class covariance.
    """

    by_call = False  # Sums do not depend on how the samples are divided.

    def create_state(self) -> DiscriminantState:
        check_matrix_memory("slda", 4, self.size)
        return DiscriminantState((), np.zeros((self.size, self.size)))

    def learn(self, task: Task) -> Report:
        means = self._copy_means(task.class_count)
        scatter = self.state.scatter.copy()
        for class_id, row_indices in task.group_by_class():
            means[class_id] = add_samples(means[class_id], scatter, task.x, row_indices)
        self.state = DiscriminantState(tuple(means), scatter)
        self.scorer = self.create_scorer()  # Here, so that `train_seconds` includes the solve.
        return Report(steps=1)

    def remove_task(self, task: Task) -> Self:
        means = list(self.state.class_means)
        decrease = np.zeros_like(self.state.scatter)
        for class_id, row_indices in task.group_by_class():
            means[class_id], class_decrease = remove_samples(means[class_id], task.x, row_indices)
            decrease += class_decrease
        scatter = subtract_scatter(self.state.scatter, decrease, int(task.y[0]))
        return self.replace_state(DiscriminantState(tuple(means), scatter))

    def absorb(self, other: Self, targets: np.ndarray) -> None:
        means = self._copy_means(targets.max() + 1)
        corrections = np.empty((len(targets), self.size))
        for source_id, target_id in enumerate(targets):
            source_mean = other.state.class_means[source_id]
            means[target_id], corrections[source_id] = merge_means(means[target_id], source_mean)
        scatter = self.state.scatter + other.state.scatter + corrections.T @ corrections
        self.state = DiscriminantState(tuple(means), scatter)

    def _copy_means(self, min_class_count: int) -> list[Mean]:
        means = list(self.state.class_means)
        return means + [create_empty_mean(self.size)] * (min_class_count - len(means))

    def create_scorer(self) -> LinearScorer:
        counts, means = map(np.array, zip(*self.state.class_means, strict=True))
        covariance = self.state.scatter / counts.sum()
        # The target is the mean variance and not 1, so that the data's scale does not matter.
        mean_variance = covariance.diagonal().mean() or 1
        covariance *= 1 - self.options.shrinkage
        covariance[np.diag_indices(self.size)] += self.options.shrinkage * mean_variance
        origin = counts @ means / counts.sum()
        centered_means = means - origin
        cholesky = scipy.linalg.cho_factor(covariance.T, overwrite_a=True, check_finite=False)
        kernel = scipy.linalg.cho_solve(cholesky, centered_means.T)
        return LinearScorer(origin, kernel, -np.vecdot(centered_means, kernel.T) / 2)

    def get_class_count(self) -> int:
        return len(self.state.class_means)

    def get_state(self) -> dict[str, np.ndarray]:
        counts, means = map(np.array, zip(*self.state.class_means, strict=True))
        return {"counts": counts, "means": means, "scatter": self.state.scatter}

    def set_state(self, state: Mapping[str, Any]) -> None:
        class_count = len(state.get("counts", ()))
        expected_shapes = {
            "counts": (class_count,),
            "means": (class_count, self.size),
            "scatter": (self.size, self.size),
        }
        check_shapes(expected_shapes, state)
        means = tuple(map(Mean, state["counts"], state["means"], strict=True))
        self.state = DiscriminantState(means, state["scatter"])
