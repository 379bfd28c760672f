"""Subtracts samples that the user supplies again from a model."""

import dataclasses
import secrets

import numpy as np

from tfcl.common.errors import UserError, format_list
from tfcl.data.dataset import Labelled
from tfcl.data.labels import Similar
from tfcl.methods.interfaces import ReadsColumns, Removable
from tfcl.methods.task import Task
from tfcl.model import editing
from tfcl.model.file_records import FileRecord
from tfcl.model.identity import find_repeated_samples
from tfcl.model.model import Model, pair_hashes_with_classes
from tfcl.preprocessing.table import TableEncoder
from tfcl.statistics.moments import NeverLearnedError

_MIN_CHECKED_SAMPLES = 4  # The statistics of a smaller class contain noise.


def can_remove_samples(model: Model) -> bool:
    return isinstance(model.method, Removable) and not model.settings.extractor.is_trained


def remove_samples(
    model: Model, data: Labelled, similar_labels: Similar | None = None, file_stamp: str = ""
) -> Model:
    """Returns the model without `data`. A class that loses all its samples is forgotten."""
    if not can_remove_samples(model):
        cause = "its classes share weights"
        if isinstance(model.method, Removable):
            cause = "its extractor was trained on them"
        raise UserError(
            f"{model.settings.training.method} cannot remove samples, since {cause}. Start a new "
            "model; mixture, ncm, slda, fecam and ranpac can, behind a pretrained extractor or "
            "none."
        )
    data = model.resolve_labels(data, similar_labels)
    if data.weights is not None:
        data = data[data.weights > 0]
    if data.ids is not None:
        data = data[~find_repeated_samples(data)]
    labels, counts = np.unique(data.y, return_counts=True)
    removed_counts = dict(zip(labels.tolist(), counts.tolist(), strict=True))
    learned_counts = model.history.count_class_samples()
    fingerprint = data.compute_fingerprint()
    _check_learned(model, data, removed_counts, learned_counts, fingerprint)

    edited = _remove_records(model, data, file_stamp)
    emptied = tuple(label for label, n in removed_counts.items() if n == learned_counts.get(label))
    partial = data[~np.isin(data.y, emptied)] if emptied else data
    if len(partial):
        edited = _subtract_statistics(edited, partial)
    history = edited.history.subtract_samples(removed_counts, fingerprint)
    if emptied:
        _check_half_is_removable(model, data, emptied)
        edited = editing.forget_classes(edited, emptied)
        history = dataclasses.replace(history, files=edited.history.files)
    edited = editing.erase_revisions(dataclasses.replace(edited, history=history), model)
    change = fingerprint or secrets.token_hex()
    return editing.record_edit(edited, "remove", len(labels), change, fingerprint)


def _check_learned(
    model: Model, data: Labelled, removed_counts: dict, learned_counts: dict, fingerprint: str
) -> None:
    for label, count in removed_counts.items():
        learned_count = learned_counts.get(label, count) * (label in model.labels.labels)
        if count > learned_count:
            raise UserError(
                f"Cannot remove {count:,} samples of {label!r}: the model has {learned_count:,}. "
                "Give each sample the label that it was learned under."
            )
    if sum(removed_counts.values()) == model.history.count_samples():
        raise UserError("That would remove every sample. Delete the model instead.")
    if _has_identities(model, data):
        stored_pairs = set(map(tuple, model.sample_hashes.tolist()))
        pairs = zip(
            data.compute_stored_hashes().tolist(),
            model.labels.get_class_ids(data.y).tolist(),
            strict=True,
        )
        if unknown := [row for row, pair in enumerate(pairs) if pair not in stored_pairs]:
            raise UserError(
                "The model has not learned these samples under these labels: "
                f"{format_list(data.get_names(np.array(unknown)))}."
            )
    for edit in model.history.edits[-1:]:
        is_latest = edit.preceding_task_count == len(model.history.tasks)
        if (
            is_latest
            and fingerprint
            and edit.fingerprint == fingerprint
            and fingerprint not in model.history.get_fingerprints()
        ):
            raise UserError("The last edit removed these samples already.")


def _check_half_is_removable(model: Model, data: Labelled, labels: tuple) -> None:
    """Raises if the samples of classes that are to be emptied contradict their statistics."""
    counts = model.history.count_class_samples()
    labels = tuple(label for label in labels if counts[label] >= _MIN_CHECKED_SAMPLES)
    if labels and not _has_identities(model, data):
        _subtract_statistics(model, data.select_classes(labels).split_by_fraction(0.5)[0])


def _has_identities(model: Model, data: Labelled) -> bool:
    """Returns whether the model can vouch for each sample. It may have learned some without."""
    return data.identity_hashes is not None and (
        2 * len(model.sample_hashes) > model.history.count_samples()
    )


def _remove_records(model: Model, data: Labelled, file_stamp: str) -> Model:
    """Forgets that the samples were learned, so that they can be learned again."""
    removed_pairs = set(map(tuple, pair_hashes_with_classes(data, model.labels).tolist()))
    hashes = model.sample_hashes
    is_kept = np.ones(len(hashes), bool)
    for index in np.flatnonzero(
        np.isin(hashes[:, 0], np.array([p[0] for p in removed_pairs], np.uint64))
    ):
        is_kept[index] = tuple(hashes[index].tolist()) not in removed_pairs
    files = model.history.files
    if files:
        class_ids = model.labels.get_class_ids(data.y)
        digest = FileRecord.from_rows(data.content_hashes, class_ids, file_stamp).digest
        files = tuple(record for record in files if record.digest != digest)
    history = dataclasses.replace(model.history, files=files)
    return dataclasses.replace(model, sample_hashes=hashes[is_kept], history=history)


def _subtract_statistics(model: Model, data: Labelled) -> Model:
    assert isinstance(model.method, Removable)
    preprocessor = model.preprocessor
    features = preprocessor.scale_encoded(preprocessor.encode(data.x))
    class_ids = model.labels.get_class_ids(data.y)
    task = Task(features, class_ids, 0, len(model.labels), seed=0, weights=data.weights)
    try:
        method = model.method.remove_task(task)
    except NeverLearnedError as error:
        raise UserError(
            f"The samples of {model.labels.labels[error.class_id]!r} cannot all have been learned "
            "under that label, since the remaining ones would have a negative count or variance. "
            "Give each sample the label, and the weight, that it was learned with."
        ) from None
    edited = dataclasses.replace(model, method=method)
    encoder = preprocessor.encoder
    if isinstance(method, ReadsColumns) and isinstance(encoder, TableEncoder):
        is_kept = method.count_levels(np.arange(len(model.labels))) > 1e-6
        return edited.replace_encoder(encoder.select_categories(is_kept))
    return edited
