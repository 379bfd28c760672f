"""The encoder of a categorical column."""

import collections
import dataclasses
import functools
import zlib
from typing import Any, Self

import numpy as np

from tfcl.common.errors import UserError
from tfcl.common.progress import logger
from tfcl.data.decoding import has_image_suffix
from tfcl.data.tables import Table, collapse_spaces
from tfcl.preprocessing.column import MIN_FRACTION, ColumnEncoder

MIN_CATEGORY_ROWS = 3  # A rarer value, such as a name, may identify a person.
MAX_CATEGORIES = 2**18
_BUCKET_COUNT = 2**16
_MAX_PENDING_BUCKETS = 1024
_MIN_CAPACITY = 8
_MAX_CAPACITY = 256
_OVERFLOW_BITS = 12
_MIN_SENTENCE_WORDS = 5
_MIN_SENTENCE_COUNT = 6
_MIN_REPORTED_ROWS = 10


@dataclasses.dataclass(frozen=True)
class CategoricalEncoder(ColumnEncoder):
    """One field, the index of the category. An unknown category counts as missing.

    Attributes:
        capacity: The dense features are one-hot for so many categories, then a binary code for
            later ones. It is 0 if there are no dense features.
        categories: Those that `MIN_CATEGORY_ROWS` rows have had.
        pending_counts: The rows of rarer values so far, by a hash too short to identify them.
    """

    capacity: int
    categories: tuple[str, ...] = ()
    pending_counts: tuple[tuple[int, int], ...] = ()
    kind = "categories"

    @classmethod
    def create(cls, table: Table, name: str, is_dense: bool) -> Self:
        """Returns an encoder with capacity for the column's categories, which `extend` adds."""
        codes, texts = table.read_categories(name)
        value_count = int(np.count_nonzero(codes >= 0))
        if not table.declares_categories(name) and 2 * len(texts) > value_count:
            _check_not_texts_or_paths(name, texts)
            if value_count >= _MIN_REPORTED_ROWS and len(texts) > 0.9 * value_count:
                logger.warning(
                    "The values of the column %r hardly repeat. One is used only once %d rows "
                    "have had it.",
                    name,
                    MIN_CATEGORY_ROWS,
                )
        return cls(_compute_capacity(min(len(texts), value_count // 2)) if is_dense else 0)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        pending_counts = tuple(zip(config["pending"][::2], config["pending"][1::2], strict=True))
        return cls(config["slots"], tuple(config["categories"]), pending_counts)

    def to_config(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "slots": self.capacity,
            "categories": list(self.categories),
            "pending": [number for pair in self.pending_counts for number in pair],
        }

    @property
    def width(self) -> int:
        return self.capacity + _OVERFLOW_BITS

    @functools.cached_property
    def codebook(self) -> np.ndarray:
        """float32 [categories + 1, width], the features of each category and then a zero row."""
        count = len(self.categories)
        codebook = np.zeros((count + 1, self.width), np.float32)
        codebook[:count, : self.capacity] = np.eye(count, self.capacity)
        numbers = np.arange(1, count - self.capacity + 1)[:, None]
        codebook[self.capacity : count, self.capacity :] = numbers >> np.arange(_OVERFLOW_BITS) & 1
        return codebook

    @functools.cached_property
    def _category_indices(self) -> dict[str, int]:
        return {collapse_spaces(text): index for index, text in enumerate(self.categories)}

    def list_fields(self, name: str) -> dict[str, tuple[str, ...] | None]:
        return {name: self.categories}

    def read_fields(self, table: Table, name: str) -> np.ndarray:
        codes, texts = table.read_categories(name)
        indices = [self._category_indices.get(text, np.nan) for text in texts]
        values = np.array([*indices, np.nan], np.float32)[codes]
        unknown_codes = codes[np.isnan(values) & (codes >= 0)]
        usually_repeats = len(self.pending_counts) < len(self.categories)
        if usually_repeats and len(unknown_codes) >= max(_MIN_REPORTED_ROWS, len(codes) / 2):
            logger.warning(
                "In the column %r, %d of %d rows have a category that the model does not know, "
                "such as %r. They count as missing values.",
                name,
                len(unknown_codes),
                len(codes),
                texts[unknown_codes[0]][:40],
            )
        return values[:, None]

    def expand_fields(self, fields: np.ndarray, out: np.ndarray) -> None:
        out[:] = self.codebook[np.nan_to_num(fields[:, 0], nan=-1).astype(int)]

    def extend(self, table: Table, name: str) -> Self:
        codes, texts = table.read_categories(name)
        if all(text in self._category_indices for text in texts):
            return self
        old_counts = dict(self.pending_counts)
        pending_counts = old_counts.copy()
        admitted = []
        for text, count in zip(texts, np.bincount(codes[codes >= 0]).tolist(), strict=True):
            if text not in self._category_indices:
                bucket = zlib.crc32(text.encode(errors="replace")) % _BUCKET_COUNT
                pending_counts.pop(bucket, None)
                if (total := old_counts.get(bucket, 0) + count) >= MIN_CATEGORY_ROWS:
                    admitted.append(text)
                else:
                    pending_counts[bucket] = total
        max_count = self.capacity + 2**_OVERFLOW_BITS - 1 if self.capacity else MAX_CATEGORIES
        if (count := len(self.categories) + len(admitted)) > max_count:
            raise UserError(
                f"The column {name!r} would have {count} categories; the limit is {max_count}. "
                "Group them, or exclude the column."
            )
        # So many rare values would collide with each other, and admit one that a single row has.
        if len(pending_counts) - len(old_counts) > _MAX_PENDING_BUCKETS:
            pending_counts = dict.fromkeys(range(_MAX_PENDING_BUCKETS), 0)
        newest_counts = tuple(pending_counts.items())[-_MAX_PENDING_BUCKETS:]
        return type(self)(self.capacity, (*self.categories, *admitted), newest_counts)

    def ensure_capacity(self) -> Self:
        if not 0 < self.capacity < len(self.categories):
            return self
        return dataclasses.replace(self, capacity=_compute_capacity(len(self.categories)))

    def merge(self, other: Self) -> Self:
        categories = tuple(dict.fromkeys(self.categories + other.categories))
        counts = collections.Counter(dict(self.pending_counts)) | collections.Counter(
            dict(other.pending_counts)
        )
        pending_counts = tuple(counts.items())[-_MAX_PENDING_BUCKETS:]
        return type(self)(self.capacity, categories, pending_counts).ensure_capacity()

    def select_categories(self, is_kept: np.ndarray) -> Self:
        """Returns an encoder with only the categories `is_kept`, sorted, and no pending counts."""
        categories = tuple(
            sorted(c for c, keep in zip(self.categories, is_kept, strict=False) if keep)
        )
        return type(self)(self.capacity and _compute_capacity(len(categories)), categories)

    def refit(self, mean_features: np.ndarray) -> Self:
        if len(self.categories) > self.capacity:  # Means do not determine binary codes' counts.
            return self
        return self.select_categories(mean_features > MIN_FRACTION)

    def compute_feature_map(self, target: Self) -> np.ndarray:
        count = len(self.categories)
        if self.capacity == target.capacity and self.categories == target.categories[:count]:
            return np.eye(self.width)
        if count > self.capacity:
            raise UserError(
                f"The column with {self.categories[0]!r} has over {self.capacity} categories, too "
                "many to be re-encoded. Group the categories, and fit both models again."
            )
        feature_map = np.zeros((self.width, target.width))
        indices = [
            target._category_indices.get(collapse_spaces(text), -1) for text in self.categories
        ]
        feature_map[:count] = target.codebook[indices]
        return feature_map


def are_sentences(texts: list[str]) -> bool:
    sentence_count = sum(len(text.split()) >= _MIN_SENTENCE_WORDS for text in texts)
    return sentence_count >= max(_MIN_SENTENCE_COUNT, len(texts) / 2)


def _check_not_texts_or_paths(name: str, texts: list[str]) -> None:
    if are_sentences(texts) or 2 * sum(map(has_image_suffix, texts[:1000])) > len(texts[:1000]):
        raise UserError(
            f"The column {name!r} contains texts or image paths, such as {texts[0][:40]!r}. "
            "Declare it (--text_column or --image_column; in Python, text_columns or "
            "image_columns), or exclude it "
            "(--ignore_columns)."
        )


def _compute_capacity(category_count: int) -> int:
    return min(max(2 * category_count, _MIN_CAPACITY), _MAX_CAPACITY)
