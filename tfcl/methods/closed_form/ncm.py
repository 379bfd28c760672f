"""The nearest class mean, by cosine similarity."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from tfcl.backend import Array, Backend, numpy_backend
from tfcl.backend.transforms import compute_cosine_logits, normalize_rows
from tfcl.common.shapes import check_shapes
from tfcl.methods.array_method import ArrayMethod
from tfcl.methods.closed_form.options import ClosedFormOptions
from tfcl.methods.interfaces import Editable, Removable, SupportsFeatureRemap
from tfcl.methods.task import Report, Task


@dataclasses.dataclass(frozen=True)
class CosineScorer:
    class_directions: Array  # float32 [classes, features], with rows of unit length.

    def __call__(self, x: Array, xp: Backend) -> dict[str, Array]:
        return {"logits": compute_cosine_logits(x, self.class_directions, xp)}


class NearestClassMean(
    ArrayMethod[ClosedFormOptions, np.ndarray], Editable, Removable, SupportsFeatureRemap
):
    """SimpleCIL of Zhou et al., "Revisiting class-incremental learning with pre-trained models"
    (2023).

        score_k = cos(x, μ_k)

    The state is each class's sum, float64 [classes, features], which has the direction of μ_k.
    """

    separable = True
    by_call = False  # Sums do not depend on how the samples are divided.

    def create_state(self) -> np.ndarray:
        return np.zeros((0, self.size))

    def learn(self, task: Task) -> Report:
        class_sums = self._copy_sums(task.class_count)
        for class_id, row_indices in task.group_by_class():
            class_sums[class_id] += task.x[row_indices].sum(axis=0, dtype=np.float64)
        self.state = class_sums
        return Report(steps=1)

    def remove_task(self, task: Task) -> Self:
        class_sums = self.state.copy()
        for class_id, row_indices in task.group_by_class():
            class_sums[class_id] -= task.x[row_indices].sum(axis=0, dtype=np.float64)
        return self.replace_state(class_sums)

    def absorb(self, other: Self, targets: np.ndarray) -> None:
        class_sums = self._copy_sums(targets.max() + 1)
        np.add.at(class_sums, targets[targets >= 0], other.state[targets >= 0])
        self.state = class_sums

    def _copy_sums(self, min_class_count: int) -> np.ndarray:
        return np.pad(self.state, [(0, max(min_class_count - len(self.state), 0)), (0, 0)])

    def sum_features(self) -> np.ndarray:
        return self.state.sum(axis=0)

    def remap_features(self, feature_map: csr_array) -> Self:
        remapped = self.create_unfitted(feature_map.shape[1:], self.capacity)
        remapped.state = self.state @ feature_map
        return remapped

    def create_scorer(self) -> CosineScorer:
        return CosineScorer(normalize_rows(self.state, numpy_backend, 1e-300).astype(np.float32))

    def get_class_count(self) -> int:
        return len(self.state)

    def get_state(self) -> dict[str, np.ndarray]:
        return {"sums": self.state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        check_shapes({"sums": (len(state.get("sums", ())), self.size)}, state)
        self.state = state["sums"]
