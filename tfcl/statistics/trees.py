"""Gradient-boosted trees: fitted by LightGBM, stored as arrays, and run on either backend."""

import dataclasses
from typing import Any, Self

import numpy as np

from tfcl.backend import Array, Backend

# float32 [rows, features] with NaN for missing values, [rows] class ids, and [rows] weights.
type WeightedRows = tuple[np.ndarray, np.ndarray, np.ndarray]

MAX_TREE_CLASSES = 12
_FIXED_ROUNDS = 70
_MAX_DEPTH = 6
_MAX_ROUNDS = 200
_MAX_TREES = 480
_STOPPING_ROUNDS = 15
_PARAMETERS = {
    "learning_rate": 0.08,
    "num_leaves": 20,
    "max_depth": _MAX_DEPTH,
    "max_bin": 127,
    "lambda_l2": 3,
    "feature_fraction_bynode": 0.5,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


@dataclasses.dataclass(frozen=True)
class Trees:
    """T trees with N nodes in all. A leaf is its own left child, with an infinite threshold.

    Attributes:
        roots: [T].
        inputs: [N]. For F features, index f is feature f with NaN as the lowest value, and index
            F + f is the same with NaN as the highest.
        thresholds: [N]. A larger value leads to the right child, which follows the left one.
        left_children: [N].
        values: [N], of the leaves.
        class_matrix: [T, classes], 1 where a tree adds to a class's logit.
        biases: [classes], which make the logits those of equally likely classes.
    """

    roots: Array
    inputs: Array
    thresholds: Array
    left_children: Array
    values: Array
    class_matrix: Array
    biases: Array

    @classmethod
    def fit(cls, training: WeightedRows, validation: WeightedRows | None) -> Self:
        """Boosts until the loss on `validation` stops falling, or else for a fixed length.

        `training` has every class, and weights with a mean of at most 1.
        """
        import lightgbm

        x, y, row_weights = training
        class_count = int(y.max()) + 1
        output_count = class_count if class_count > 2 else 1
        objective = "multiclass" if class_count > 2 else "binary"
        parameters = _PARAMETERS | {"objective": objective, "num_class": output_count}
        dataset = lightgbm.Dataset(x, y, weight=row_weights, params=parameters)
        round_count = _FIXED_ROUNDS
        options: dict[str, Any] = {}
        if validation:
            round_count = _MAX_ROUNDS
            options["valid_sets"] = [dataset.create_valid(*validation)]
            options["callbacks"] = [lightgbm.early_stopping(_STOPPING_ROUNDS, verbose=False)]
        round_count = min(round_count, _MAX_TREES // output_count)
        booster = lightgbm.train(parameters, dataset, round_count, **options)
        roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
        class_ids = np.arange(len(roots)) % output_count + class_count - output_count
        class_weights = np.bincount(y, row_weights)
        inputs, thresholds, left_children, values = _flatten_nodes(roots, x.shape[1])
        return cls(
            np.arange(len(roots)),
            inputs,
            thresholds,
            left_children,
            values,
            np.eye(class_count)[class_ids],
            -np.log(class_weights / class_weights.sum(), dtype=np.float32),
        )

    def compute_logits(self, x: Array, xp: Backend) -> Array:
        """Maps float32 [batch, features] to [batch, classes]."""
        is_missing = xp.isnan(x)
        bound = xp.get_max_value(x.dtype)
        x = xp.concat([xp.where(is_missing, -bound, x), xp.where(is_missing, bound, x)], axis=1)
        nodes = self.roots[None]
        for _ in range(_MAX_DEPTH):
            values = xp.take_from_rows(x, xp.take(self.inputs, nodes, axis=0))
            is_right = values > xp.take(self.thresholds, nodes, axis=0)
            nodes = xp.take(self.left_children, nodes, axis=0) + xp.astype(is_right, nodes.dtype)
        values = xp.astype(xp.take(self.values, nodes, axis=0), self.class_matrix.dtype)
        return xp.astype(values @ self.class_matrix, "float32") + self.biases


def _flatten_nodes(roots: list[dict[str, Any]], feature_count: int) -> list[np.ndarray]:
    """Converts LightGBM's nested trees to `inputs`, `thresholds`, `left_children` and `values`."""
    nodes = list(roots)
    records = []
    max_threshold = float(np.finfo(np.float32).max)
    for index, node in enumerate(nodes):  # It grows meanwhile.
        if "leaf_value" in node:
            records.append((0, max_threshold, index, node["leaf_value"]))
            continue
        # Without missing values in training, LightGBM reads NaN as 0.
        has_learned_nan = node["missing_type"] == "NaN"
        is_nan_left = node["default_left"] if has_learned_nan else node["threshold"] >= 0
        input_index = node["split_feature"] + (0 if is_nan_left else feature_count)
        records.append((input_index, min(node["threshold"], max_threshold / 2), len(nodes), 0.0))
        nodes += [node["left_child"], node["right_child"]]
    dtypes = (np.int64, np.float32, np.int64, np.float32)
    return list(map(np.array, zip(*records, strict=True), dtypes, strict=True))
