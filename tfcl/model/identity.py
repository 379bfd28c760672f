"""Tells which samples of a data set a model has learned, so that each counts once."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfcl.common.errors import format_list
from tfcl.data.dataset import Labelled
from tfcl.data.tables import Table
from tfcl.model.file_records import FileRecord, find_learned_rows
from tfcl.model.model import Model

_MIN_DISTINCT_FRACTION = 0.9  # Below it, equal rows are too common to be the same sample.
_MAX_NAMES = 12


def read_file_stamp(source: str) -> str:
    """Returns a text that is the same while a file is unchanged, and hard to guess."""
    path = Path(source)
    status = path.stat() if path.exists() else None
    return f"{status.st_ino} {status.st_mtime_ns}" if status else source


def find_learned_samples(model: Model, data: Labelled, file_stamp: str = "") -> np.ndarray:
    """Returns [samples]: whether the model has learned one, under any label."""
    return match_samples(model, data, file_stamp)[0]


def match_samples(model: Model, data: Labelled, file_stamp: str) -> tuple[np.ndarray, bool]:
    """Returns `find_learned_samples`, and whether rows of a known file have other labels now."""
    hashes = data.identity_hashes
    is_learned = np.zeros(len(data), bool)
    has_changed_labels = False
    if hashes is not None:
        is_learned = np.isin(hashes, model.sample_hashes[:, 0])
    if records := model.history.files[::-1]:
        class_ids = _get_class_ids(model, data)
        for row_hashes in _iterate_row_hashes(model, data):
            is_in_file, has_changed = find_learned_rows(records, row_hashes, class_ids, file_stamp)
            is_learned |= is_in_file
            has_changed_labels |= has_changed
    if not is_learned.any() and data.compute_fingerprint() in model.history.get_fingerprints():
        is_learned[:] = True
    return is_learned, has_changed_labels


def _iterate_row_hashes(model: Model, data: Labelled) -> Iterator[np.ndarray]:
    """Yields the samples' hashes and, for a table with new columns, those without them."""
    yield data.content_hashes
    if isinstance(table := data.x, Table):
        names = [name for name in table.columns if name in model.preprocessor.encoder.column_names]
        if 0 < len(names) < len(table.columns):
            yield dataclasses.replace(table, frame=table.frame[names]).compute_content_hashes()


def _get_class_ids(model: Model, data: Labelled) -> np.ndarray:
    """Returns [samples] class ids, with further ones for the labels that the model lacks."""
    labels, indices = np.unique(data.y, return_inverse=True)
    known_ids = {str(label): class_id for class_id, label in enumerate(model.labels.labels)}
    class_ids = [
        known_ids.get(str(label), len(known_ids) + i) for i, label in enumerate(labels.tolist())
    ]
    return np.array(class_ids)[indices]


def record_file(model: Model, data: Labelled, file_stamp: str) -> Model:
    """Returns the model with a record of `data`, all of which it has learned."""
    if data.identity_hashes is not None:
        return model
    class_ids = _get_class_ids(model, data)
    record = FileRecord.from_rows(data.content_hashes, class_ids, file_stamp)
    # Rows that were learned under another label, or had no weight, may have no class.
    parts = tuple(part for part in record.parts if part.class_id < len(model.labels))
    files = (*model.history.files, dataclasses.replace(record, parts=parts))
    return dataclasses.replace(model, history=dataclasses.replace(model.history, files=files))


def find_repeated_samples(data: Labelled) -> np.ndarray:
    """Returns [samples]: whether an earlier one has the same identity and label."""
    is_repeated = np.zeros(len(data), bool)
    if (hashes := data.identity_hashes) is not None:
        class_ids = np.unique(data.y, return_inverse=True)[1]
        order = np.lexsort([class_ids, hashes])
        is_repeated[order[1:]] = (np.diff(hashes[order]) == 0) & (np.diff(class_ids[order]) == 0)
    return is_repeated


def find_moved_samples(model: Model, data: Labelled) -> tuple[np.ndarray, Labelled]:
    """Compares the labels of the samples whose identity the model knows.

    Returns:
        The indices of those with a label that the model has not learned them under, and those
        samples with each label that it has and that `data` no longer gives them.
    """
    hashes = data.identity_hashes
    if hashes is None:
        return np.zeros(0, int), data[:0]
    class_ids = _get_class_ids(model, data)
    stored = model.sample_hashes[np.isin(model.sample_hashes[:, 0], hashes)]
    old_pairs = set(map(tuple, stored.tolist()))
    known_rows = np.flatnonzero(np.isin(hashes, stored[:, 0]))
    pairs = zip(hashes[known_rows].tolist(), class_ids[known_rows].tolist(), strict=True)
    rows_by_pair = dict(zip(pairs, known_rows.tolist(), strict=True))
    new_rows = {pair: row for pair, row in rows_by_pair.items() if pair not in old_pairs}
    rows_by_hash = {pair[0]: row for pair, row in new_rows.items()}
    stale_pairs = sorted(
        pair for pair in old_pairs - rows_by_pair.keys() if pair[0] in rows_by_hash
    )
    stale = data[np.array([rows_by_hash[pair[0]] for pair in stale_pairs], int)]
    old_labels = np.array(model.labels.labels)[[pair[1] for pair in stale_pairs]]
    return np.array(sorted(new_rows.values()), int), stale.replace_labels(old_labels)


def describe_label_conflicts(data: Labelled) -> str | None:
    """Returns a message that names the samples that `data` has under two labels, if any."""
    hashes = data.content_hashes if data.identity_hashes is None else data.identity_hashes
    order = np.argsort(hashes, kind="stable")
    is_repeated = np.diff(hashes[order]) == 0
    if data.identity_hashes is None and 1 - is_repeated.sum() / len(data) < _MIN_DISTINCT_FRACTION:
        return None
    firsts, seconds = order[:-1][is_repeated], order[1:][is_repeated]
    is_conflict = data.y[firsts] != data.y[seconds]
    if not is_conflict.any():
        return None
    rows = np.column_stack([firsts, seconds])[is_conflict]
    rows = rows[np.unique(hashes[rows[:, 0]], return_index=True)[1]]
    pairs = (
        " and ".join(
            f"{name} ({label})"
            for name, label in zip(data.get_names(pair), data.y[pair], strict=True)
        )
        for pair in rows[:_MAX_NAMES]
    )
    return f"{len(rows):,} samples have two labels: {'; '.join(pairs)}."


def find_copies(train: Labelled, test: Labelled) -> np.ndarray:
    """Returns [test samples]: whether one is also in `train`, where that is no coincidence."""
    if train.identity_hashes is not None and test.identity_hashes is not None:
        return np.isin(test.identity_hashes, train.identity_hashes)
    is_distinctive = len(np.unique(train.content_hashes)) >= _MIN_DISTINCT_FRACTION * len(train)
    return np.isin(test.content_hashes, train.content_hashes) & is_distinctive


def describe_learned_samples(test: Labelled, is_learned: np.ndarray) -> str:
    names = test.get_names(np.flatnonzero(is_learned)[: _MAX_NAMES + 1])
    return (
        f"{is_learned.sum():,} of the {len(test):,} scored samples are duplicates of learned ones, "
        f"which makes the scores too good: {format_list(names[:_MAX_NAMES])}"
        f"{' and more' if names[_MAX_NAMES:] else ''}."
    )
