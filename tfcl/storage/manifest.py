"""Reads, validates and migrates `model.json`, without importing TensorFlow."""

import math
from pathlib import Path
from typing import Any

from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.data.samples import add_channel_axis
from tfcl.options import compute_digest
from tfcl.storage.migrations.config import migrate_config

FORMAT_VERSION = 3
FILE_NAME = "model.json"
EXPORT_FORMATS = ("saved_model", "litert", "onnx")
Manifest = dict[str, Any]

_NUMBER = int | float
_NONE = type(None)
_COMMON_SCHEMA = {
    "training": {"method": str},
    "extractor": {"extractor": str},
    "options": {},
    "inputs": {"shape": [int], "read_at": list | _NONE, "low": _NUMBER, "span": _NUMBER},
    "shape": [int],
    "capacity": int,
    "labels": [int | str],
    "tasks": [{"classes": list, "samples": int, "fingerprint": str}],
    "files": {"weights": str},
}
_TABLE_SCHEMA = {"columns": {}, "names": [str], "dense": bool, "optional": [str]}
_SCHEMA_BY_COLUMN_KIND = {
    "numbers": {"fill": _NUMBER, "has_gaps": bool, "has_values": bool, "decimal": str | _NONE},
    "categories": {"slots": int, "categories": [str], "pending": [int]},
    "texts": {},
    "images": {},
    "dates": {"day_first": bool | _NONE},
}
_SCHEMA_BY_VERSION = {
    1: {"lineage": str, "inputs": {"magnitude": _NUMBER}},
    2: {
        "revision": str,
        "announced": [int | str],
        "columns": {},
        "edits": [{"edit": str, "classes": int, "after_tasks": int, "revision": str}],
        "inputs": {"kind": str, "units": str | _NONE},
        "tasks": [{"revision": str, "counts": list | _NONE}],
    },
}
_SCHEMA_BY_VERSION[3] = _SCHEMA_BY_VERSION[2] | {
    "edits": [
        {"edit": str, "classes": int, "after_tasks": int, "revision": str, "fingerprint": str}
    ],
    "inputs": {"kind": str, "units": str | _NONE, "extractors": {}},
    "learned_files": [{"rows": int, "digest": str, "distinctive": bool, "classes": [list]}],
}


def contains_model(directory: Path) -> bool:
    return (directory / FILE_NAME).is_file()


def find_model_directory(directory: Path) -> Path:
    """Returns the `model` subdirectory of a run's directory, and any other `directory` itself."""
    is_run = contains_model(directory / "model") and not contains_model(directory)
    return directory / "model" if is_run else directory


def compute_next_revision(revision: str, change: Any) -> str:
    return compute_digest([revision, change])


def read_manifest(directory: Path, previous: bool = False) -> Manifest:
    """Returns the validated manifest of the model in `directory`, migrated to the current format.

    Its `format_version` is unchanged, because it still describes the weights. With `previous`,
    it is the manifest that undo would restore.

    Raises:
        UserError: If the manifest is missing, corrupt or of a newer format.
    """
    if not contains_model(directory):
        raise UserError(
            f"{directory} contains no tfcl model ({FILE_NAME} is missing). Create one with "
            "tfcl.learn."
        )
    manifest = files.read_json(directory / FILE_NAME, FORMAT_VERSION)
    if previous and not (manifest := manifest.get("previous", {})):
        raise UserError(
            f"{directory} has nothing to undo. Only the last learn or edit can be undone, and not "
            "if it removed samples, or added fewer than five to a class."
        )
    if error := (
        _find_schema_error(manifest, _COMMON_SCHEMA, "")
        or _find_schema_error(manifest, _SCHEMA_BY_VERSION[manifest["format_version"]], "")
        or _find_inconsistency(manifest)
    ):
        raise files.create_corruption_error(directory / FILE_NAME, error)
    manifest = migrate_config(manifest)
    if error := _find_table_error(manifest["inputs"]) or _find_extractor_error(manifest):
        raise files.create_corruption_error(directory / FILE_NAME, error)
    return manifest


def _find_schema_error(value: Any, schema: Any, key_path: str) -> str | None:
    """Returns a description of the first mismatch between `value` and `schema`, or None.

    Args:
        value: Parsed JSON.
        schema: A type, a dict of required keys and their schemas, or a list of the items' schema.
        key_path: The dotted path of `value` in the manifest, for the description.
    """
    if not isinstance(value, type(schema) if isinstance(schema, dict | list) else schema):
        return f"{key_path} is missing or of the wrong type"
    children: list[tuple[Any, Any, str]] = []
    if isinstance(schema, dict) and isinstance(value, dict):
        children = [
            (value.get(key, ...), schema[key], f"{key_path}.{key}".lstrip(".")) for key in schema
        ]
    elif isinstance(schema, list):
        children = [(item, schema[0], key_path) for item in value]
    return next(filter(None, (_find_schema_error(*child) for child in children)), None)


def _find_table_error(inputs: dict[str, Any]) -> str | None:
    if "columns" not in inputs:
        return None
    if error := _find_schema_error(inputs, _TABLE_SCHEMA, "inputs"):
        return error
    for name, column in inputs["columns"].items():
        schema = _SCHEMA_BY_COLUMN_KIND.get(str(column.get("kind")), {"kind": _NONE})
        if error := _find_schema_error(column, schema, f"inputs.columns.{name}"):
            return error
    return None


def _find_extractor_error(manifest: Manifest) -> str | None:
    inputs = manifest["inputs"]
    kinds = {column["kind"] for column in inputs.get("columns", {}).values()} & {"texts", "images"}
    roles = {f"{kind[:-1]}_extractor" for kind in kinds} | manifest["files"].keys() - {"weights"}
    if not roles == inputs["extractors"].keys() <= manifest["files"].keys():
        return "inputs.extractors does not match files and inputs.columns"
    schema = {role: {"shape": [int], "revision": str} for role in roles}
    return _find_schema_error(inputs["extractors"], schema, "inputs.extractors")


def _find_inconsistency(manifest: Manifest) -> str | None:
    """Returns a description of the first invalid value in a manifest that matches its schema."""
    labels = manifest["labels"]
    shape = tuple(manifest["shape"])
    capacity = manifest["capacity"]
    inputs = manifest["inputs"]
    if len(set(labels)) != len(labels) or len(set(map(type, labels))) != 1:
        return "labels is empty, or has duplicates or mixed types"
    columns = inputs.get("columns", {})
    if not (isinstance(columns, dict) and all(isinstance(c, dict) for c in columns.values())):
        return "inputs.columns is of the wrong type"
    chunks = manifest.get("chunks", {})
    if not isinstance(chunks, dict) or _find_schema_error(list(chunks.values()), [[str]], ""):
        return "chunks is of the wrong type"
    if capacity < len(labels):
        return f"capacity={capacity} is less than the label count {len(labels)}"
    if min(shape, default=0) < 1 or math.prod(shape) > 2**31:
        return f"shape={list(shape)} must have positive dimensions and at most 2**31 values"
    if ("extractor" in manifest["files"]) != (inputs["read_at"] is not None):
        return "only one of files.extractor and inputs.read_at is set"
    has_identity_encoder = inputs["read_at"] is None and "columns" not in inputs
    if has_identity_encoder and add_channel_axis(tuple(inputs["shape"])) != shape:
        return f"inputs.shape={inputs['shape']} does not match shape={list(shape)}"
    return None
