"""The file in a SavedModel that says which revision it is, read without TensorFlow."""

from pathlib import Path
from typing import Any

from tfcl.common import files

FORMAT_VERSION = 3
DIRECTORY_NAME = "saved_model"  # Of the export in a model's directory.
METADATA_PATH = Path("assets.extra", "tfcl.json")
_SHARD_PATTERN = "variables/variables.data-*"
_REQUIRED_PATTERNS = (METADATA_PATH, "saved_model.pb", "variables/variables.index", _SHARD_PATTERN)


def read_export_metadata(directory: Path) -> dict[str, Any]:
    """Returns `format_version` and, from format 2 on, `revision`; or {} if files are missing."""
    if not all(any(directory.glob(str(pattern))) for pattern in _REQUIRED_PATTERNS):
        return {}
    shard_paths = list(directory.glob(_SHARD_PATTERN))
    if not shard_paths[0].name.endswith(f"-of-{len(shard_paths):05}"):
        return {}
    return files.read_json(directory / METADATA_PATH, FORMAT_VERSION)
