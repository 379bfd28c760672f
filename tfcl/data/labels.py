"""Validates labels and maps them to the dense class ids that methods use."""

import dataclasses
import functools
import re
import unicodedata
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from tfcl.common.errors import UserError

Label = bool | int | str
Classes = tuple[Label, ...]
Similar = Literal["same", "distinct"]
MAX_CLASSES = 2**16
_MAX_FIXED_WIDTH = 64
INTEGER_PATTERN = re.compile(r"(-?[0-9]{1,18})(\.0+)?")
_BOOLEAN_STRINGS = {"true": True, "false": False, "1": True, "0": False}


def convert_labels(y: ArrayLike, sample_count: int, name: str = "y") -> np.ndarray:
    """Validates labels and converts them to a canonical dtype.

    Args:
        y: Labels of shape [samples] or [samples, 1], or one-hot rows [samples, classes].
        sample_count: The expected length of `y`.
        name: What error messages call `y`.

    Returns:
        [samples] labels of dtype bool, int64 or NFC-normalized str, as objects if one is long.
    """
    try:
        # A fixed-width array of strings would give every label the size of the longest.
        is_text_list = isinstance(y, list | tuple) and any(isinstance(label, str) for label in y)
        labels = np.asarray(y, object if is_text_list else None)
    except ValueError as error:
        raise UserError(
            f"The rows of {name} differ in length. Pass one label per sample."
        ) from error
    if labels.ndim == 0:
        raise UserError(
            f"{name} should be a 1d array of labels, but is {y!r}. Pass one label per sample."
        )
    if len(labels) != sample_count:
        raise UserError(
            f"There are {sample_count} samples but {len(labels)} labels in {name}. "
            "Pass one label per sample."
        )
    # NumPy would convert a NaN in a list of strings to the string "nan".
    if labels.dtype.kind in "OT" or (labels.dtype.kind in "SU" and labels is not y):
        objects = np.asarray(y, object)
        if len({isinstance(label, str | bytes) for label in objects.flat}) > 1:
            raise UserError(f"{name} mixes strings with numbers or missing labels. Use one type.")
        if objects.size and objects.shape[1:] in ((), (1,)) and isinstance(objects.flat[0], str):
            indices: dict[str, int] = {}
            codes = [indices.setdefault(label, len(indices)) for label in objects.flat]
            return _normalize_strings(np.array(list(indices)), name)[codes]
        labels = np.array(objects.tolist())
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise UserError(
            f"{name} has shape {labels.shape}. Pass one label per sample, or one-hot rows."
        )
    if labels.dtype.kind in "SU":
        return _normalize_strings(labels, name)
    if labels.dtype.kind == "b":
        return labels
    if labels.dtype.kind not in "iuf" or not np.all(
        (np.abs(labels) < 2.0**63) & (labels == np.trunc(labels))
    ):
        raise UserError(
            f"{name} has labels that are missing or continuous. Pass integers or strings."
        )
    return labels.astype(np.int64)


def _is_one_hot(y: np.ndarray) -> bool:
    return bool(np.all(np.count_nonzero(y, axis=1) == 1) and np.all(y.max(axis=1) == 1))


def _normalize_strings(y: np.ndarray, name: str) -> np.ndarray:
    unique_labels, inverse_indices = np.unique(y, return_inverse=True)
    try:
        texts = np.strings.decode(unique_labels, "utf-8") if y.dtype.kind == "S" else unique_labels
        np.strings.encode(texts, "utf-8")  # Fails for a directory name in another encoding.
    except UnicodeError as error:
        raise UserError(f"{name} has labels that are not UTF-8. Rename them.") from error
    if (texts == "").any():
        raise UserError(f"{name} has an empty label. Set the label, or remove the sample.")
    # macOS stores accents in decomposed form (NFD), which must not create a second class.
    return _create_labels([unicodedata.normalize("NFC", text) for text in texts])[inverse_indices]


def _create_labels(labels: list[Label]) -> np.ndarray:
    """Returns an array that can be indexed to one label per sample without wasting memory."""
    is_long = any(isinstance(label, str) and len(label) > _MAX_FIXED_WIDTH for label in labels)
    return np.array(labels, object if is_long else None)


def get_label_kind(y: np.ndarray) -> str:
    """Returns "b", "i" or "U" for the result of `convert_labels`."""
    return "U" if y.dtype == object else y.dtype.kind


def _compute_similarity_key(label: str) -> str:
    """Returns `label` without case, whitespace, leading zeros and a trailing ".0"."""
    return re.sub(r"(?<![\d.])0+(?=\d)|(?<=\d)\.0+$|\s", "", label.casefold())


@dataclasses.dataclass(frozen=True)
class LabelMap:
    """Maps labels to class ids.

    Attributes:
        labels: The labels indexed by class id, which is the order in which they were added.
        declared: The labels of `partial_fit(classes=)`, which may have no samples yet.
    """

    labels: Classes = ()
    declared: Classes = ()

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def classes(self) -> np.ndarray:
        """The sorted union of `labels` and `declared`, which is the order of the outputs."""
        return np.unique(self.labels + self.declared)

    @functools.cached_property
    def sorted_ids(self) -> np.ndarray:
        """The class ids, sorted by label."""
        return np.argsort(np.array(self.labels))

    @functools.cached_property
    def columns(self) -> np.ndarray:
        """The index in `classes` of each of `sorted_ids`."""
        return np.searchsorted(self.classes, np.sort(self.labels))

    @functools.cached_property
    def _ids_by_label(self) -> dict[Label, int]:
        return {label: class_id for class_id, label in enumerate(self.labels)}

    def cast_labels(self, y: np.ndarray) -> np.ndarray:
        """Returns `y` in the type of `classes`, so that a directory named "7" is class 7."""
        if not (self.labels or self.declared) or get_label_kind(y) == self.classes.dtype.kind:
            return y
        unique_labels, inverse_indices = np.unique(y, return_inverse=True)
        converted_labels = [self._cast_label(label) for label in unique_labels.tolist()]
        return _create_labels(converted_labels)[inverse_indices]

    def _cast_label(self, label: Label) -> Label:
        kind = self.classes.dtype.kind
        text = str(label)
        if kind == "U":
            return text
        if kind == "b" and text.lower() in _BOOLEAN_STRINGS:
            return _BOOLEAN_STRINGS[text.lower()]
        if kind == "i" and isinstance(label, bool):
            return int(label)
        if kind == "i" and (match := INTEGER_PATTERN.fullmatch(text)):
            return int(match[1])
        type_description = "True and False" if kind == "b" else "numbers"
        raise UserError(
            f"The model's classes are {type_description}, but a label is {label!r}. "
            "Use one label type."
        )

    def resolve_similar(self, y: np.ndarray, similar: Similar | None) -> np.ndarray:
        """Resolves new labels that differ from another only in case, whitespace or zero padding.

        Args:
            y: [samples] labels.
            similar: "same" replaces such a label with the one that it resembles, "distinct" keeps
                it, and None raises `UserError`.

        Returns:
            [samples] labels.
        """
        if get_label_kind(y) != "U" or similar == "distinct":
            return y
        unique_labels, inverse_indices = np.unique(y, return_inverse=True)
        names = unique_labels.tolist()
        known_labels = {*self._ids_by_label, *self.declared}
        if known_labels.issuperset(names):
            return y
        labels_by_key = {_compute_similarity_key(str(label)): label for label in self.labels}
        for index, name in enumerate(names):
            if name in known_labels:
                continue
            similar_label = labels_by_key.setdefault(_compute_similarity_key(name), name)
            # New single characters such as "a" and "A" are distinct by default, as in an alphabet.
            if similar_label != name and (
                similar_label in known_labels or len(name) > 1 or similar
            ):
                if not similar:
                    raise UserError(
                        f"The label {name!r} is nearly {similar_label!r}: they differ only in "
                        "case, whitespace or zero padding. Rename it, or pass "
                        "--similar_labels=same or distinct (in Python, similar_labels=)."
                    )
                names[index] = similar_label
        return _create_labels(names)[inverse_indices]

    def add_labels(self, y: np.ndarray, in_order: bool = False) -> Self:
        """Returns a map with an id for each new label of `y`.

        The new ids follow the sorted labels or, if `in_order`, their first occurrences in `y`.
        """
        unique_labels = dict.fromkeys(y.tolist()) if in_order else np.unique(y).tolist()
        new_labels = tuple(label for label in unique_labels if label not in self._ids_by_label)
        if (class_count := len(self) + len(new_labels)) > MAX_CLASSES:
            raise UserError(
                f"The model would have {class_count} classes; the limit is {MAX_CLASSES}. "
                "Check the labels."
            )
        return dataclasses.replace(self, labels=self.labels + new_labels) if new_labels else self

    def declare_labels(self, classes: np.ndarray) -> Self:
        declared = tuple(sorted({*self.declared, *self.cast_labels(classes).tolist()}))
        return self if declared == self.declared else dataclasses.replace(self, declared=declared)

    def get_class_ids(self, y: np.ndarray) -> np.ndarray:
        unique_labels, inverse_indices = np.unique(y, return_inverse=True)
        class_ids = [self._ids_by_label[label] for label in unique_labels.tolist()]
        return np.array(class_ids, np.int32)[inverse_indices]
