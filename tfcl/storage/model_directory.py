"""A model's directory: `model.json` and the data files that it names.

Data files are named by their digest and written first. Replacing `model.json` is then the single
step that switches to the new model, so a killed process leaves the old model or the new one.
"""

import dataclasses
import hashlib
import io
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.storage import manifest
from tfcl.storage.chunks import MIN_CHUNKED_BYTES, split_rows
from tfcl.storage.manifest import Manifest, contains_model

_DATA_FILE_NAME = re.compile(r"(weights|chunk|extractor)-([0-9a-f]{16})\.(npz|npy|keras)")
# Distinguishes an interrupted first save from a model whose model.json was deleted.
_FIRST_SAVE_MARKER = f"{files.TEMPORARY_PREFIX}first-save"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: Manifest  # The content of model.json, without `files`.
    weights: Mapping[str, np.ndarray]
    extractors: Mapping[str, Any]  # By role. Only their `save(path)` is used here.


def check_is_empty(directory: Path) -> None:
    """Rejects a directory that contains anything but the files of an interrupted first save."""
    paths = files.list_entries(directory)
    data_paths = [path for path in paths if _DATA_FILE_NAME.fullmatch(path.name)]
    if data_paths and not (directory / _FIRST_SAVE_MARKER).exists():
        raise UserError(
            f"{directory} contains {data_paths[0].name}, but its {manifest.FILE_NAME} is missing. "
            "Restore it from a backup, or choose a new or empty directory."
        )
    if other_paths := [path for path in paths if path not in data_paths]:
        run_model_directory = directory / "model"
        hint = (
            f"; the model in it is {run_model_directory}"
            if contains_model(run_model_directory)
            else ""
        )
        raise UserError(
            f"{directory} is not a tfcl model and contains {other_paths[0].name}{hint}. "
            "Choose a new or empty directory."
        )


def list_user_files(directory: Path) -> list[Path]:
    """Returns the entries of a model's directory that tfcl did not write."""
    return [
        path
        for path in files.list_entries(directory)
        if path.name not in (manifest.FILE_NAME, "saved_model")
        and not _DATA_FILE_NAME.fullmatch(path.name)
    ]


def write_checkpoint(
    directory: Path,
    checkpoint: Checkpoint,
    replaceable_revisions: Collection[str] | None,
    undoable_revisions: Collection[str] = (),
    before_commit: Callable[[], None] | None = None,
    is_chunked: bool = False,
) -> None:
    """Saves a model atomically.

    Args:
        directory: A directory that is new, is empty or contains a model.
        checkpoint: The model to save.
        replaceable_revisions: The revisions that `directory` may contain, or None for any.
        undoable_revisions: If `directory` contains one of these, it is kept for `undo_last_change`.
        before_commit: Is called just before `model.json` is replaced. If it raises, that is not.
        is_chunked: Whether large arrays are divided among files, of which only the changed ones
            are written. Unlike a log of changes, this leaves no older revision to compare with.
    """
    if not contains_model(directory):
        check_is_empty(directory)
    with files.lock_directory(directory):
        content = dict(checkpoint.config)
        file_names = {}
        if not contains_model(directory):
            (directory / _FIRST_SAVE_MARKER).touch()
        elif replaceable_revisions is not None:
            existing = manifest.read_manifest(directory)
            if existing["revision"] not in replaceable_revisions:
                raise UserError(
                    f"Cannot save to {directory}: its revision {existing['revision'][:8]} is not "
                    f"an ancestor of {content['revision'][:8]}. Use another directory or pass "
                    "overwrite=True."
                )
            # An extractor is frozen, so its file is reused.
            file_names = {k: v for k, v in existing["files"].items() if k in checkpoint.extractors}
            if existing["revision"] in undoable_revisions:
                previous = files.read_json(directory / manifest.FILE_NAME, manifest.FORMAT_VERSION)
                previous.pop("previous", None)
                content["previous"] = previous
        for role, extractor in checkpoint.extractors.items():
            if not (directory / file_names.get(role, "missing")).exists():
                file_names[role] = _write_data_file(
                    directory, "extractor", ".keras", extractor.save
                )
        weights: dict[str, Any] = dict(checkpoint.weights)
        for key in [
            key for key in weights if is_chunked and weights[key].nbytes >= MIN_CHUNKED_BYTES
        ]:
            names = [_ensure_chunk(directory, rows) for rows in split_rows(weights.pop(key))]
            content.setdefault("chunks", {})[key] = names
        file_names["weights"] = _write_data_file(
            directory, "weights", ".npz", lambda path: np.savez(path, **weights)
        )
        if before_commit:
            before_commit()
        _commit_manifest(directory, content | {"files": file_names})


def undo_last_change(directory: Path) -> None:
    """Restores the revision that `write_checkpoint` kept, or raises `UserError` if none was."""
    with files.lock_directory(directory):
        for name in _list_file_names(manifest.read_manifest(directory, previous=True)):
            _verify_data_file(directory, name)
        _commit_manifest(directory, manifest.read_manifest(directory)["previous"])


def _commit_manifest(directory: Path, content: Manifest) -> None:
    """Replaces `model.json`, then deletes the data files that it no longer names."""
    files.sync_directory(directory)
    files.write_json(directory / manifest.FILE_NAME, content)
    files.sync_directory(directory)
    files.remove(directory / _FIRST_SAVE_MARKER, *list_unused_files(directory, content))


def list_unused_files(directory: Path, content: Manifest) -> list[Path]:
    """Returns the data files that the manifest `content` does not name, and partial writes."""
    used_names = _list_file_names(content) | _list_file_names(content.get("previous", content))
    return [
        path
        for path in directory.iterdir()
        if _DATA_FILE_NAME.fullmatch(path.name.removeprefix(f"{files.TEMPORARY_PREFIX}new-"))
        and path.name not in used_names
    ]


def _list_file_names(content: Manifest) -> set[str]:
    return set(content["files"].values()).union(*content.get("chunks", {}).values())


def read_checkpoint(
    directory: Path,
    load_extractor: Callable[[Path, Manifest], Any],
    previous: bool = False,
    extractor_cache: dict[str, Any] | None = None,
) -> Checkpoint:
    """Reads and migrates a model.

    Args:
        directory: The model's directory.
        load_extractor: Gets each extractor's file and settings.
        previous: Whether to read the revision that undo would restore.
        extractor_cache: Extractors by file name, which are not read again. It is updated.
    """
    from tfcl.storage.migrations.weights import migrate_weights  # It imports SciPy.

    config = manifest.read_manifest(directory, previous)
    cache = {} if extractor_cache is None else extractor_cache
    file_names = config["files"]
    try:
        with np.load(
            _verify_data_file(directory, file_names["weights"]), allow_pickle=False
        ) as file:
            weights = dict(file)
        for key, names in config.get("chunks", {}).items():
            weights[key] = np.concatenate([np.load(_verify_data_file(directory, n)) for n in names])
        extractors = {
            role: cache.get(file_names[role])
            or load_extractor(_verify_data_file(directory, file_names[role]), extractor_config)
            for role, extractor_config in config["inputs"]["extractors"].items()
        }
        cache.clear()
        cache.update({file_names[role]: extractor for role, extractor in extractors.items()})
        return Checkpoint(*migrate_weights(config, weights), extractors)
    except FileNotFoundError as error:
        if (
            manifest.read_manifest(directory, previous) != config
        ):  # A writer has committed in the meantime.
            return read_checkpoint(directory, load_extractor, previous, extractor_cache)
        raise files.create_corruption_error(Path(error.filename), "it is missing") from error


def _ensure_chunk(directory: Path, rows: np.ndarray) -> str:
    """Returns the name of the file that has `rows`, and writes it unless it exists."""
    np.save(content := io.BytesIO(), rows, allow_pickle=False)
    path = directory / f"chunk-{hashlib.sha256(content.getbuffer()).hexdigest()[:16]}.npy"
    if not path.exists():
        with files.write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content.getbuffer())
    return path.name


def _write_data_file(directory: Path, role: str, suffix: str, save: Callable[[Path], None]) -> str:
    """Returns the file's name, which includes its digest."""
    provisional_path = directory / f"{role}-{'0' * 16}{suffix}"
    with files.write_atomically(provisional_path) as temporary_path:
        save(temporary_path)
    name = f"{role}-{_compute_digest(provisional_path)}{suffix}"
    files.replace(provisional_path, directory / name)
    return name


def _verify_data_file(directory: Path, name: str) -> Path:
    match = _DATA_FILE_NAME.fullmatch(str(name))
    if not match or _compute_digest(directory / name) != match[2]:
        raise files.create_corruption_error(directory / str(name), "its checksum does not match")
    return directory / name


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
