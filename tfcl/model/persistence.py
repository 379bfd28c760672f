"""Converts a model to and from a checkpoint, and saves and loads it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.common.shapes import StateMismatchError
from tfcl.data.labels import LabelMap
from tfcl.model.file_records import FileRecord
from tfcl.model.history import EditRecord, History, TaskRecord
from tfcl.model.migrations import migrate_table_mixture
from tfcl.model.model import Model, create_method
from tfcl.model.settings import Settings
from tfcl.options import OptionError
from tfcl.preprocessing.pipeline import Preprocessor
from tfcl.preprocessing.table import TableEncoder
from tfcl.storage import manifest, model_directory
from tfcl.storage.chunks import MIN_CHUNKED_BYTES
from tfcl.storage.migrations.weights import migrate_variable_keys
from tfcl.storage.model_directory import Checkpoint

if TYPE_CHECKING:
    from tfcl.extractors.extractor import Extractor

# Among the weights, where no other key starts with an underscore.
_SAMPLE_HASHES_KEY = "_marks"
_REQUEST_HASHES_KEY = "_requests"


def save_model(
    model: Model,
    directory: Path,
    overwrite: bool = False,
    undoable: bool = False,
    before_commit: Callable[[], None] | None = None,
    parent_revision: str = "",
    is_chunked: bool = False,
) -> None:
    """Writes a model's directory.

    Args:
        model: The model.
        directory: New, empty, or containing an ancestor of `model`.
        overwrite: Whether to replace any other model too.
        undoable: Whether to keep the replaced revision, unless it has removed samples.
        before_commit: Is called once all is written but the file that switches to `model`.
        parent_revision: An ancestor that the history no longer lists.
        is_chunked: See `write_checkpoint`.
    """
    revisions = model.get_revisions() | {parent_revision}
    model_directory.write_checkpoint(
        directory,
        convert_to_checkpoint(model),
        replaceable_revisions=None if overwrite else revisions,
        undoable_revisions=revisions - model.history.erased_revisions if undoable else (),
        before_commit=before_commit,
        is_chunked=is_chunked,
    )


def convert_to_chunks(model: Model, directory: Path) -> None:
    """Saves a large model again, in chunks. `directory` contains it, and keeps its undo copy."""
    checkpoint = convert_to_checkpoint(model)
    content = manifest.read_manifest(directory)
    is_large = any(array.nbytes >= MIN_CHUNKED_BYTES for array in checkpoint.weights.values())
    if is_large and "chunks" not in content:
        checkpoint.config.update({"previous": content["previous"]} if "previous" in content else {})
        model_directory.write_checkpoint(directory, checkpoint, {model.revision}, is_chunked=True)


def load_model(
    directory: Path, previous: bool = False, extractor_cache: dict[str, Any] | None = None
) -> Model:
    """Loads the model in a model's directory or in a run's, or the one that undo would restore.

    See `read_checkpoint` for `extractor_cache`.
    """
    directory = manifest.find_model_directory(directory)
    checkpoint = model_directory.read_checkpoint(
        directory, _load_extractor, previous, extractor_cache
    )
    try:
        return convert_from_checkpoint(checkpoint)
    except (StateMismatchError, OptionError) as error:
        if isinstance(error, OptionError) and error.name == "method":
            raise UserError(f"The method of {directory} {error.problem}") from None
        raise files.create_corruption_error(directory / manifest.FILE_NAME, error) from error


def _load_extractor(path: Path, config: dict[str, Any]) -> Extractor:
    from tfcl.extractors.extractor import Extractor
    from tfcl.extractors.keras_files import load_keras_file

    return Extractor(load_keras_file(path), tuple(config["shape"]), revision=config["revision"])


def convert_to_checkpoint(model: Model) -> Checkpoint:
    config = {
        "format_version": manifest.FORMAT_VERSION,
        **model.settings.to_dict(),
        "revision": model.revision,
        "inputs": model.preprocessor.to_config(),
        "shape": model.method.shape,
        "capacity": max(model.method.capacity, len(model.labels)),
        "labels": model.labels.labels,
        "announced": model.labels.declared,
        "columns": model.column_flags,
        "edits": [edit.to_config() for edit in model.history.edits],
        "learned_files": [record.to_config() for record in model.history.files],
        "tasks": [task.to_config() for task in model.history.tasks],
    }
    weights = {key: np.asarray(value) for key, value in model.method.get_state().items()}
    weights[_SAMPLE_HASHES_KEY] = model.sample_hashes
    if len(model.request_hashes):
        weights[_REQUEST_HASHES_KEY] = model.request_hashes
    return Checkpoint(config, weights, model.preprocessor.encoder.extractors)


def convert_from_checkpoint(checkpoint: Checkpoint) -> Model:
    config = checkpoint.config
    settings = Settings.from_keywords(config["training"] | config["extractor"] | config["options"])
    preprocessor = Preprocessor.from_config(config["inputs"], checkpoint.extractors)
    method = create_method(settings, preprocessor, tuple(config["shape"]), config["capacity"])
    weights = dict(checkpoint.weights)
    sample_hashes = weights.pop(_SAMPLE_HASHES_KEY, np.empty((0, 2), np.uint64))
    request_hashes = weights.pop(_REQUEST_HASHES_KEY, np.empty(0, np.uint64))
    if settings.options.requires_tensorflow:
        weights = migrate_variable_keys(config, weights, list(method.get_state()))
    method.set_state(weights)
    encoder = preprocessor.encoder
    if isinstance(encoder, TableEncoder) and encoder.is_dense and settings.options.reads_columns:
        method, encoder = migrate_table_mixture(cast("Any", method), encoder)
        preprocessor = dataclasses.replace(preprocessor, encoder=encoder)
    labels = LabelMap(tuple(config["labels"]), tuple(config["announced"]))
    if (class_count := method.get_class_count()) != len(labels):
        raise StateMismatchError(f"it has {len(labels)} labels for {class_count} classes")
    history = History(
        tuple(map(TaskRecord.from_config, config["tasks"])),
        tuple(map(EditRecord.from_config, config["edits"])),
        tuple(map(FileRecord.from_config, config["learned_files"])),
    )
    return Model(
        settings,
        preprocessor,
        method,
        config["revision"],
        labels,
        history,
        sample_hashes,
        request_hashes,
        column_flags=config["columns"],
    )
