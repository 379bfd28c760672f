"""Labelled samples, and the partitions of a data set."""

import dataclasses
import functools
import hashlib
import textwrap
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tfcl.common.errors import UserError
from tfcl.data.labels import Classes
from tfcl.data.samples import Samples

MIN_DIGESTED_SAMPLES = 5  # Fewer rows could be guessed from their digest.


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Samples with their labels.

    Attributes:
        weights: [samples], non-negative, or None.
        ids: [samples], strings that identify the samples across files, or None.
    """

    x: Samples
    y: np.ndarray
    weights: np.ndarray | None = None
    ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        weights, ids = (None if part is None else part[rows] for part in (self.weights, self.ids))
        return type(self)(self.x[rows], self.y[rows], weights, ids)

    def replace_labels(self, y: np.ndarray) -> Self:
        return self if y is self.y else dataclasses.replace(self, y=y)

    def get_names(self, rows: np.ndarray) -> list[str]:
        """Returns what to call these samples in a message."""
        if self.ids is not None:
            return [f"id {sample_id}" for sample_id in self.ids[rows]]
        return [
            textwrap.shorten(n, 80) if self.x.kind == "text" else n
            for n in self.x[rows].get_names(rows)
        ]

    def select_classes(self, classes: Classes) -> Self:
        return self[np.isin(self.y, classes)]

    def split_by_fraction(self, fraction: float) -> tuple[Self, Self]:
        """Returns the first `fraction` of each class, at least one sample, and the remainder."""
        is_selected = np.zeros(len(self), bool)
        for label in np.unique(self.y):
            rows = np.flatnonzero(self.y == label)
            is_selected[rows[: max(1, round(fraction * len(rows)))]] = True
        return self[is_selected], self[~is_selected]

    @functools.cached_property
    def _hashes(self) -> np.ndarray:
        return self.x.compute_hashes()

    @functools.cached_property
    def content_hashes(self) -> np.ndarray:
        return self.x.compute_content_hashes()

    @functools.cached_property
    def identity_hashes(self) -> np.ndarray | None:
        """uint64 [samples], of ids or image files. None if equal samples may be distinct."""
        if self.ids is not None:
            import pandas as pd

            return pd.util.hash_array(self.ids, categorize=False)
        return self._hashes if self.x.has_unique_content else None

    def compute_stored_hashes(self) -> np.ndarray:
        """Returns uint64 [samples] hashes that a model may store, whatever the labels.

        They are `identity_hashes` if there are any. Otherwise a row gets an order-independent hash
        of its entire class, or 0 if that has so few rows that they could be guessed from it.
        """
        if self.identity_hashes is not None:
            return self.identity_hashes
        _, class_ids, counts = np.unique(self.y, return_inverse=True, return_counts=True)
        class_hashes = np.zeros(len(counts), np.uint64)
        np.add.at(
            class_hashes, class_ids, self._hashes * (self._hashes >> np.uint64(29) | np.uint64(1))
        )
        return np.where(counts >= MIN_DIGESTED_SAMPLES, class_hashes, np.uint64(0))[class_ids]

    def compute_fingerprint(self) -> str:
        """Returns a digest of samples and labels that ignores order, dtype and file names.

        It is empty if there are so few rows that they could be guessed from it.
        """
        if len(self) < MIN_DIGESTED_SAMPLES and not self.x.has_unique_content:
            return ""
        labels, class_ids = np.unique(self.y, return_inverse=True)
        hashes = self._hashes if self.ids is None else self._hashes + self.identity_hashes
        rows = np.stack([hashes, class_ids.astype(np.uint64)], axis=1)
        sorted_rows = rows[np.lexsort(rows.T)]
        return hashlib.sha256(
            sorted_rows.tobytes() + repr(list(map(str, labels.tolist()))).encode()
        ).hexdigest()


def convert_weights(values: ArrayLike | None, sample_count: int, name: str) -> np.ndarray | None:
    """Returns validated float64 sample weights, or None for None. `name` is for messages."""
    if values is None:
        return None
    try:
        weights = np.array(values, float)
    except TypeError, ValueError:
        raise UserError(f"{name} must contain numbers.") from None
    if weights.shape not in ((), (sample_count,)):
        raise UserError(f"{name} has shape {weights.shape}, but there are {sample_count} samples.")
    weights = np.broadcast_to(weights, sample_count)
    if len(invalid := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))):
        raise UserError(
            f"{name} is {weights[invalid[0]]} for sample {invalid[0]}, but must be a finite number "
            "of at least 0."
        )
    if not weights.any():
        raise UserError(f"{name} is zero for every sample. Give at least one a positive weight.")
    return weights


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The partitions of a data set.

    Attributes:
        source: The origin of the samples, as recorded in results.
        train: The training samples.
        test: The test samples, if any.
        extra: Samples reserved for pre-training, if any.
        skipped: The files, directories and columns that were not read as samples.
    """

    source: str
    train: Labelled
    test: Labelled | None = None
    extra: Labelled | None = None
    skipped: tuple[str, ...] = ()
