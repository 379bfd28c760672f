"""Migrations of the stored arrays of built-in methods and plugins."""

from collections.abc import Sequence

import numpy as np

from tfcl.statistics.calibration import ScoredRows
from tfcl.statistics.clustering import Clustering
from tfcl.statistics.component_arrays import pack_components
from tfcl.statistics.components import Component
from tfcl.storage.migrations.config import Config

type Weights = dict[str, np.ndarray]

# Format 1 measured `noise` in residuals. This is their number per within-class variance.
_FORMAT_1_NOISE_UNITS = 5.5
_GAUSSIAN_KURTOSIS = 3
# The arrays that formats 1 and 2 padded to `capacity` classes, with their class axis.
_PADDED_ARRAYS = {
    "ncm": {"sums": 0},
    "slda": {"counts": 0, "means": 0},
    "fecam": {"counts": 0, "means": 0, "scatters": 0},
    "ranpac": {"targets": 1, "kernel": 1},
}


def migrate_weights(config: Config, weights: Weights) -> tuple[Config, Weights]:
    """Converts a built-in method's weights, and the options whose meaning changed with them."""
    method_name = config["training"]["method"]
    version = config["format_version"]
    if version == 1 and method_name == "mixture":
        config, weights = _migrate_format_1_mixture(config, weights)
    if version <= 2 and method_name == "mixture" and {"sizes", "counts"} <= weights.keys():
        return config, _migrate_format_2_mixture(weights)
    if version == 1 and method_name == "er":
        return config, _migrate_format_1_buffer(weights)
    if version <= 2 and method_name in _PADDED_ARRAYS and "known" in weights:
        return config, _remove_padding(weights, _PADDED_ARRAYS[method_name])
    return config, weights


def migrate_variable_keys(
    config: Config, weights: Weights, expected_keys: Sequence[str]
) -> Weights:
    """Renames a plugin's weights that formats 1 and 2 stored under Keras's generated layer names.

    They have the same order as the `expected_keys` that replace them.
    """
    old_keys = [key for key in weights if key not in expected_keys]
    new_keys = [key for key in expected_keys if key not in weights]
    if config["format_version"] > 2 or len(old_keys) != len(new_keys):
        return weights
    replacements = dict(zip(old_keys, new_keys, strict=True))
    return {replacements.get(key, key): value for key, value in weights.items()}


def _remove_padding(weights: Weights, class_axes: dict[str, int]) -> Weights:
    """Truncates each array in `class_axes` to the class count along its class axis.

    It also drops the class counters, and the attribute path before each key.
    """
    arrays = {key.rpartition(".")[2]: value for key, value in weights.items()}
    class_count = int(arrays.pop("known"))
    arrays.pop("known_before", None)
    for key in class_axes.keys() & arrays.keys():
        arrays[key] = np.split(arrays[key], [class_count], class_axes[key])[0].copy()
    return arrays


def _migrate_format_1_buffer(weights: Weights) -> Weights:
    """Adds the class ids, which `er` did not store because it had one reservoir per class."""
    weights = dict(weights)
    weights["buffer.x"] = weights.pop("buffer")
    weights["buffer.y"] = np.indices(weights["buffer.x"].shape[:2], np.int64)[0]
    weights["buffer.seen"] = weights.pop("seen")
    return weights


def _migrate_format_2_mixture(weights: Weights) -> Weights:
    """Format 2 had no sample weights and no calibrator. `tfcl.model.migrations` converts tables."""
    class_ids = np.repeat(np.arange(len(weights["sizes"])), weights["sizes"])
    no_rows = ScoredRows.create_empty(head_count=1)
    return weights | {
        "class_weights": np.bincount(class_ids, weights["counts"]).round(),
        "counters": np.array([1.0, 0.0]),
        "scored.class_ids": no_rows.class_ids,
        "scored.scores": no_rows.scores,
        "scored.weights": no_rows.weights,
    }


def _migrate_format_1_mixture(config: Config, weights: Weights) -> tuple[Config, Weights]:
    options = dict(config["options"])
    is_image = config["inputs"]["kind"] == "image"
    if bool(weights["rooted"]) != is_image:  # Otherwise the current default is equivalent.
        options["power"] = 1.0 if is_image else 0.5
    if options.get("noise"):
        options["noise"] /= _FORMAT_1_NOISE_UNITS
    rank, feature_count = weights["mixture.mixture.factors"].shape[1:]
    clustering = Clustering(rank, is_image, feature_count)
    class_ids = weights["mixture.mixture.owners"]
    components = _read_format_1_components(weights)
    # Format 1 created a component for every small update, which disclosed its samples.
    classes = [
        clustering.merge_small_components(
            [components[slot] for slot in np.flatnonzero(class_ids == class_id).tolist()]
        )
        for class_id in range(int(weights["known"]))
    ]
    return config | {"options": options}, pack_components(classes) | {
        "evidence": np.zeros((0, 2), np.float32)
    }


def _read_format_1_components(weights: Weights) -> dict[int, Component]:
    """Returns the components by slot. Format 1 had a shared origin and one residual for each."""
    slots = np.flatnonzero(weights["mixture.mixture.owners"] >= 0)
    counts = weights["mixture.mixture.counts"][slots].astype(float)
    factors = weights["mixture.mixture.factors"][slots]
    factors *= np.sqrt(counts, dtype=np.float32)[:, None, None]
    explained_scatter = np.square(factors, dtype=float).sum(axis=1)
    # The residual is distributed over the features like the pooled one, if that was stored.
    residual_profile = np.ones(explained_scatter.shape[1])
    if "scatter" in weights:
        pooled_scatter = weights["scatter"].diagonal().astype(float)
        residual_profile = np.maximum(
            pooled_scatter - explained_scatter.sum(axis=0), 0.1 * pooled_scatter
        )
    residuals = counts * weights["mixture.mixture.residuals"][slots]
    sum_squared_deviations = explained_scatter + np.outer(
        residuals, residual_profile / (residual_profile.sum() or 1)
    )
    means = weights["mixture.mixture.means"][slots].astype(float) + weights["origin"]
    # Format 1 assumed one unit for all features, so a low variance must not imply a small unit.
    variances = sum_squared_deviations / counts[:, None]
    sum_fourth_powers = _GAUSSIAN_KURTOSIS * sum_squared_deviations * (variances + variances.mean())
    nonzero_factors = (rows[rows.any(axis=1)] for rows in factors)
    components = map(
        Component,
        counts,
        means,
        sum_squared_deviations,
        sum_fourth_powers,
        nonzero_factors,
        strict=True,
    )
    return dict(zip(slots, components, strict=True))
