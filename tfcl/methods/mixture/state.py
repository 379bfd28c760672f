"""All that the mixture stores, and its stored keys."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tfcl.common.errors import UserError
from tfcl.common.shapes import StateMismatchError, check_shapes
from tfcl.data.schema import Schema
from tfcl.methods.mixture.calibrator import HEAD_COUNT
from tfcl.methods.mixture.column_state import ColumnState, TreeModel
from tfcl.methods.task import Task
from tfcl.statistics.basis import Basis
from tfcl.statistics.calibration import ScoredRows
from tfcl.statistics.cells import Cells
from tfcl.statistics.column_profile import ColumnProfile
from tfcl.statistics.component_arrays import COMPONENT_KEYS, pack_components, unpack_components
from tfcl.statistics.components import Components
from tfcl.statistics.discriminant import DiscriminantStatistics
from tfcl.statistics.trees import Trees

MAX_RELATIVE_WEIGHT = 1e6
_MIN_RELATIVE_WEIGHT = 1e-4  # A class of lighter rows would be lost in rounding.
MAX_TYPICALITY_SCORES = 1000
# The stored keys of each part, in the order of its fields.
_SCORED_KEYS = ("scored.class_ids", "scored.scores", "scored.weights")
_BASIS_KEYS = ("basis.knots", "basis.levels")
_DISCRIMINANT_KEYS = ("discriminant.weights", "discriminant.means", "discriminant.scatters")
_CELL_KEYS = ("cells.weights", "cells.means", "cells.variances")
_TREE_KEYS = tuple(
    f"trees.{key}"
    for key in ("roots", "inputs", "thresholds", "children", "values", "classes", "biases")
)
_TREE_MODEL_KEYS = ("trees.columns", "trees.centers", "trees.levels", "trees.rows")
_COUNT_KEYS = {
    "level_weights": "columns.level_weights",
    "recent_counts": "columns.recent_counts",
    "rows_since_knots": "columns.rows_since_knots",
    "rows_at_knots": "columns.rows_at_knots",
}


@dataclasses.dataclass(frozen=True)
class MixtureState:
    """Immutable: an update creates new lists and arrays.

    Attributes:
        classes: The components of each class.
        class_weights: [classes], the sum of each one's sample weights.
        typicality_scores: float32 [n, 2], oldest first: a held-out sample's standardized
            in-distribution score, and the total of `class_weights` at that time.
        scored_rows: For the calibrator.
        columns: The statistics of the further heads, for a table or a narrow array.
        weight_unit: The first task's mean sample weight, which counts as one row.
        unscored_row_count: The rows that have been learned since `scored_rows` last grew.
    """

    classes: list[Components]
    class_weights: np.ndarray
    typicality_scores: np.ndarray
    scored_rows: ScoredRows
    columns: ColumnState | None = None
    weight_unit: float = 1.0
    unscored_row_count: int = 0

    @classmethod
    def create_empty(cls) -> Self:
        return cls([], np.zeros(0), np.empty((0, 2), np.float32), ScoredRows.create_empty(1))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def reset_columns(self, columns: ColumnState | None) -> Self:
        """Returns the state with other heads, and so without scored rows."""
        scored_rows = ScoredRows.create_empty(HEAD_COUNT if columns else 1)
        return self.replace(columns=columns, scored_rows=scored_rows)

    def replace_trees(self, tree_model: TreeModel | None) -> Self:
        assert self.columns is not None
        return self.replace(columns=dataclasses.replace(self.columns, tree_model=tree_model))

    @property
    def weight_at_typicality_scores(self) -> float:
        return self.typicality_scores[-1, 1] if len(self.typicality_scores) else 0

    def add_typicality_scores(self, scores: np.ndarray, total_weight: float) -> Self:
        new_rows = np.column_stack([scores, np.full(len(scores), total_weight)])
        rows = np.vstack([self.typicality_scores, new_rows])[-MAX_TYPICALITY_SCORES:]
        return self.replace(typicality_scores=rows.astype(np.float32))

    def convert_weights(self, task: Task) -> np.ndarray:
        """Returns [samples], the task's weights in units of `weight_unit`."""
        weights = (
            np.ones(len(task.y)) if task.weights is None else task.weights
        ) / self.weight_unit
        if weights.max() > MAX_RELATIVE_WEIGHT:
            raise UserError(
                f"A sample's weight is {weights.max():.3g} times the first task's mean weight of "
                f"{self.weight_unit:.3g}; the limit is {MAX_RELATIVE_WEIGHT:g} times. Give all "
                "tasks weights on one scale."
            )
        return np.maximum(weights, _MIN_RELATIVE_WEIGHT)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = pack_components(self.classes) | _name_fields(self.scored_rows, _SCORED_KEYS)
        arrays["evidence"] = self.typicality_scores
        arrays["class_weights"] = self.class_weights
        arrays["counters"] = np.array([self.weight_unit, self.unscored_row_count])
        return arrays | (_pack_columns(self.columns) if self.columns else {})

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], schema: Schema, feature_count: int, max_rank: int
    ) -> Self:
        """Inverts `to_arrays`, or raises `StateMismatchError`."""
        classes = unpack_components(arrays, feature_count, max_rank)
        try:
            weight_unit, unscored_row_count = arrays["counters"].tolist()
            state = cls(
                classes,
                arrays["class_weights"],
                arrays["evidence"],
                ScoredRows(*(arrays[key] for key in _SCORED_KEYS)),
                _unpack_columns(arrays, schema) if _BASIS_KEYS[0] in arrays else None,
                weight_unit,
                int(unscored_row_count),
            )
        except KeyError as error:
            raise StateMismatchError(f"{error.args[0]} is missing") from None
        shapes = {key: arrays[key].shape for key in {*state.to_arrays(), *COMPONENT_KEYS}}
        shapes["class_weights"] = (len(classes),)
        shapes["evidence"] = (len(state.typicality_scores), 2)
        if columns := state.columns:
            shapes["basis.knots"] = Basis.create_empty(schema).knots.shape
            shapes["columns.level_weights"] = (schema.level_count, len(classes))
            shapes["columns.profile"] = (len(vars(columns.profile)), len(schema))
        check_shapes(shapes, arrays)
        return state


def _name_fields(part: Any, keys: tuple[str, ...]) -> dict[str, np.ndarray]:
    values = (np.asarray(getattr(part, field.name)) for field in dataclasses.fields(part))
    return dict(zip(keys, values, strict=True))


def _pack_columns(columns: ColumnState) -> dict[str, np.ndarray]:
    arrays = dict(zip(_BASIS_KEYS, (columns.basis.knots, columns.basis.levels), strict=True))
    arrays |= _name_fields(columns.discriminant, _DISCRIMINANT_KEYS)
    arrays |= {key: getattr(columns, name) for name, key in _COUNT_KEYS.items()}
    arrays["columns.profile"] = np.array(list(vars(columns.profile).values()))
    arrays["cells.sizes"] = np.array(list(map(len, columns.cells)))
    class_arrays = [_name_fields(cells, _CELL_KEYS) for cells in columns.cells]
    arrays |= {key: np.concatenate([part[key] for part in class_arrays]) for key in _CELL_KEYS}
    if model := columns.tree_model:
        values = (model.columns, model.centers, model.levels, np.array(model.row_count))
        arrays |= dict(zip(_TREE_MODEL_KEYS, values, strict=True))
        arrays |= _name_fields(model.trees, _TREE_KEYS)
    return arrays


def _unpack_columns(arrays: Mapping[str, np.ndarray], schema: Schema) -> ColumnState:
    all_cells = Cells(*(arrays[key] for key in _CELL_KEYS))
    ends = np.cumsum([0, *arrays["cells.sizes"]])
    tree_model = None
    if _TREE_KEYS[0] in arrays:
        columns, centers, levels, row_count = (arrays[key] for key in _TREE_MODEL_KEYS)
        trees = Trees(*(arrays[key] for key in _TREE_KEYS))
        tree_model = TreeModel(trees, columns, centers, levels, float(row_count))
    return ColumnState(
        Basis(schema, *(arrays[key] for key in _BASIS_KEYS)),
        ColumnProfile(*arrays["columns.profile"]),
        DiscriminantStatistics(*(arrays[key] for key in _DISCRIMINANT_KEYS)),
        cells=tuple(all_cells[np.arange(start, end)] for start, end in itertools.pairwise(ends)),
        tree_model=tree_model,
        **{name: arrays[key] for name, key in _COUNT_KEYS.items()},
    )
