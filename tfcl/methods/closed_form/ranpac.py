"""RanPAC without its adapter (McDonnell et al., 2023): ridge regression on random features."""

import dataclasses
import random
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

from tfcl.backend import Array, Backend, numpy_backend
from tfcl.backend.transforms import compute_regression_logits
from tfcl.common.batching import map_batches
from tfcl.common.errors import UserError
from tfcl.common.progress import track_progress
from tfcl.common.seeds import derive_seed
from tfcl.common.shapes import check_shapes
from tfcl.methods.array_method import ArrayMethod
from tfcl.methods.closed_form.options import RanPACOptions
from tfcl.methods.interfaces import Editable, Removable
from tfcl.methods.task import Report, Task
from tfcl.statistics.moments import NeverLearnedError
from tfcl.statistics.philox import draw_stateless_normal
from tfcl.statistics.ridge import solve_ridge

_RIDGE_FACTORS = (1e-4, 2e-3, 3e-2, 0.5, 8.0)  # Multiples of the Gram matrix's mean diagonal.
_BLOCK_ROWS = 2048
# A table's columns may differ in scale by more than the 10 bits of a GPU's float32 products.
_MAX_FLOAT64_FEATURES = 256


def _compute_hidden(x: Array, projection: Array, xp: Backend = numpy_backend) -> Array:
    return xp.maximum(x @ projection, 0)


@dataclasses.dataclass(frozen=True)
class RandomFeatureScorer:
    projection: Array  # [features, projections]
    kernel: Array  # [projections, classes]

    def __call__(self, x: Array, xp: Backend) -> dict[str, Array]:
        hidden = _compute_hidden(xp.astype(x, self.projection.dtype), self.projection, xp)
        return {"logits": compute_regression_logits(xp.astype(hidden @ self.kernel, x.dtype), xp)}


class RidgeState(NamedTuple):
    """The statistics and the solution of the ridge regression. All arrays are float32."""

    projection: np.ndarray  # W, [features, projections]
    gram: np.ndarray  # G, [projections, projections], of which the upper triangle is filled.
    class_sums: np.ndarray  # Q, [projections, classes]
    kernel: np.ndarray  # (G + λI)⁻¹Q
    tuned_ridge: float = 0.0
    sample_count: float = 0.0
    sample_count_at_tuning: float = 0.0


_STORED_KEYS = ("projection", "gram", "targets", "kernel", "ridge", "samples", "tuned_at")


class RanPAC(ArrayMethod[RanPACOptions, RidgeState], Editable, Removable):
    """McDonnell et al., "RanPAC: random projections and pre-trained models for continual
    learning" (2023).

        scores = H(G + λI)⁻¹Q

    with H = relu(XW) for a fixed random W, G = Σ HᵀH and Q = Σ Hᵀ·onehot(y).
    """

    by_call = False  # Sums do not depend on how the samples are divided.

    def create_state(self) -> RidgeState:
        """Returns zeros. `learn` draws the projection, so that loading a model does not."""
        width = self.options.projections
        empty_matrix = np.zeros((width, 0), np.float32)
        gram = np.zeros((width, width), np.float32, order="F")
        return RidgeState(
            np.zeros((self.size, width), np.float32), gram, empty_matrix, empty_matrix
        )

    def _draw_projection(self) -> np.ndarray:
        """Returns the values of Keras's `RandomNormal(0, 1)` under `seed_initializers`."""
        generator = random.Random(derive_seed(self.training.seed, "weights"))
        shape = (self.size, self.options.projections)
        return draw_stateless_normal(shape, generator.randint(1, 10**9))

    def learn(self, task: Task) -> Report:
        previous = self.state
        state = previous._replace(
            projection=previous.projection if previous.sample_count else self._draw_projection(),
            gram=previous.gram.copy(order="F"),
            class_sums=self._copy_class_sums(task.class_count),
            sample_count=previous.sample_count + len(task.y),
        )
        order = np.random.default_rng(derive_seed(task.seed, "order")).permutation(len(task.y))
        # Tuning costs several factorizations, so it is repeated only when the data has doubled.
        has_doubled = state.sample_count >= 2 * state.sample_count_at_tuning
        should_tune = has_doubled and not self.options.ridge
        holdout_indices, training_indices = np.split(order, [len(order) // 5 if should_tune else 0])
        _accumulate_samples(state, task, training_indices)
        if should_tune:
            state = state._replace(
                tuned_ridge=_select_ridge(state, task, holdout_indices),
                sample_count_at_tuning=state.sample_count,
            )
            _accumulate_samples(state, task, holdout_indices)
        self.state = state
        self.settle()
        return Report(steps=1)

    def remove_task(self, task: Task) -> Self:
        state = self.state
        state = state._replace(
            gram=state.gram.copy(order="F"),
            class_sums=state.class_sums.copy(),
            sample_count=state.sample_count - len(task.y),
        )
        _accumulate_samples(state, task, np.arange(len(task.y)), sign=-1)
        # Hidden activations are not negative, and neither are their sums.
        is_negative = state.class_sums.min(axis=0) < -1e-4 * self.state.class_sums.max(axis=0)
        if is_negative.any():
            raise NeverLearnedError(int(is_negative.argmax()))
        updated = self.replace_state(state)
        try:
            updated.settle()
        except np.linalg.LinAlgError:
            raise NeverLearnedError(int(task.y[0])) from None
        return updated

    def absorb(self, other: Self, targets: np.ndarray) -> None:
        state = self.state
        source = other.state
        # The tolerance covers differences between implementations of log, sin and cos.
        if state.sample_count and not np.allclose(state.projection, source.projection, atol=1e-4):
            raise UserError(
                "Cannot merge ranpac models whose projections differ. Fit both with the same seed."
            )
        class_sums = self._copy_class_sums(targets.max() + 1)
        np.add.at(class_sums.T, targets, source.class_sums.T)
        self.state = state._replace(
            projection=state.projection if state.sample_count else source.projection,
            gram=state.gram + source.gram,
            class_sums=class_sums,
            tuned_ridge=state.tuned_ridge + source.tuned_ridge,  # It is proportional to G.
            sample_count=state.sample_count + source.sample_count,
            sample_count_at_tuning=state.sample_count_at_tuning + source.sample_count_at_tuning,
        )

    def settle(self) -> None:
        state = self.state
        ridge = self.options.ridge or state.tuned_ridge
        kernel = solve_ridge(state.gram, state.class_sums, [ridge], int(state.sample_count))
        self.state = state._replace(kernel=kernel)

    def _copy_class_sums(self, min_class_count: int) -> np.ndarray:
        new_class_count = max(min_class_count - self.get_class_count(), 0)
        return np.pad(self.state.class_sums, [(0, 0), (0, new_class_count)])

    def create_scorer(self) -> RandomFeatureScorer:
        dtype = np.float64 if self.size <= _MAX_FLOAT64_FEATURES else np.float32
        return RandomFeatureScorer(
            np.asarray(self.state.projection, dtype), np.asarray(self.state.kernel, dtype)
        )

    def get_class_count(self) -> int:
        return self.state.class_sums.shape[1]

    def get_state(self) -> dict[str, np.ndarray]:
        return dict(zip(_STORED_KEYS, map(np.asarray, self.state), strict=True))

    def set_state(self, state: Mapping[str, Any]) -> None:
        width = self.options.projections
        per_class_shape = (width, np.size(state.get("kernel", ())) // width)
        shapes = [(self.size, width), (width, width), per_class_shape, per_class_shape, (), (), ()]
        check_shapes(dict(zip(_STORED_KEYS, shapes, strict=True)), state)
        values = (state[key] if state[key].ndim else float(state[key]) for key in _STORED_KEYS)
        self.state = RidgeState._make(values)


def _accumulate_samples(
    state: RidgeState, task: Task, row_indices: np.ndarray, sign: int = 1
) -> None:
    """Adds rows of the task to `state.gram`, in Fortran order, and `state.class_sums` in place."""
    with track_progress("Projecting", len(row_indices)) as advance:
        for start in range(0, len(row_indices), _BLOCK_ROWS):
            block = row_indices[start : start + _BLOCK_ROWS]
            hidden = _compute_hidden(task.x[block], state.projection)
            scipy.linalg.blas.ssyrk(sign, hidden.T, 1.0, state.gram, overwrite_c=True)
            state.class_sums[:] += (
                sign * hidden.T @ _encode_one_hot(task.y[block], task.class_count)
            )
            advance(start + len(block))


def _select_ridge(state: RidgeState, task: Task, holdout_indices: np.ndarray) -> float:
    """Returns the candidate with the least squared error on rows that `state` does not include."""
    ridges = np.array(_RIDGE_FACTORS) * (state.gram.diagonal().mean() or 1)
    if not len(holdout_indices):
        return float(ridges[-2])
    kernels = solve_ridge(state.gram, state.class_sums, list(ridges), int(state.sample_count))
    outputs = map_batches(
        lambda x: _compute_hidden(x, state.projection) @ kernels, task.x[holdout_indices]
    )
    targets = _encode_one_hot(task.y[holdout_indices], task.class_count)
    errors = outputs.reshape(len(holdout_indices), len(ridges), -1) - targets[:, None]
    return float(ridges[np.square(errors).sum(axis=(0, 2)).argmin()])


def _encode_one_hot(class_ids: np.ndarray, class_count: int) -> np.ndarray:
    return (class_ids[:, None] == np.arange(class_count)).astype(np.float32)
