"""Migrations of `model.json` and of layer configurations, which need no numerical library."""

from typing import Any

from tfcl.data.units import infer_image_units
from tfcl.options import compute_digest

type Config = dict[str, Any]


def migrate_config(config: Config) -> Config:
    """Converts `model.json`, except for `format_version`, which still describes the weights."""
    if config["format_version"] == 1:
        config = _migrate_format_1(config)
    if config["format_version"] <= 2:
        config = _migrate_format_2(config)
    return config


def _migrate_format_1(config: Config) -> Config:
    """Format 1 had no revisions, and stored the first task's largest value instead of its units."""
    revision = config.pop("lineage")
    for task in config["tasks"]:
        revision = compute_digest([revision, task["fingerprint"]])
        task["revision"] = revision
        task["counts"] = [task["samples"]] if len(task["classes"]) == 1 else None
    inputs = config["inputs"]
    is_image = len(inputs["shape"]) > 1
    magnitude = inputs.pop("magnitude")
    inputs["kind"] = "image" if is_image else "vector"
    inputs["units"] = infer_image_units(magnitude, magnitude % 1 == 0) if is_image else None
    return config | {"revision": revision, "announced": [], "columns": {}, "edits": []}


def _migrate_format_2(config: Config) -> Config:
    """Format 2 had only dense tables of numbers and categories, and could not remove samples."""
    config["learned_files"] = []
    for edit in config["edits"]:
        edit["fingerprint"] = ""
    inputs = config["inputs"]
    extractor = {"shape": inputs["read_at"], "revision": ""}
    inputs["extractors"] = {"extractor": extractor} if "extractor" in config["files"] else {}
    if "columns" in inputs:
        inputs |= {"dense": True, "optional": []}
        for column in inputs["columns"].values():
            if "fill" in column:
                column |= {"kind": "numbers", "has_values": True, "decimal": None}
            else:
                column |= {"kind": "categories", "pending": []}
    return config


def migrate_low_rank_mixture_config(config: Config) -> Config:
    """Converts the configuration of a `LowRankMixture` layer that tfcl 0.2 saved."""
    if "slots" not in config:
        return config
    config = dict(config)
    component_count = config.pop("slots")
    default_direction_count = component_count * max(config.pop("rank"), 1)
    sizes = config.pop("sizes", None) or {}
    is_whitened = config.pop("whitened", False)
    return config | {
        "component_count": component_count,
        "direction_count": sizes.get("directions", default_direction_count),
        "class_count": sizes.get("classes", component_count),
        "feature_count": sizes.get("columns"),
        "submodel_count": sizes.get("views", 1),
        "is_whitened": is_whitened,
    }
