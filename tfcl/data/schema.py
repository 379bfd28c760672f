"""The columns of rows in compact form: one number per cell."""

import dataclasses
import functools
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Schema:
    """A numeric cell is its value, and a categorical one its index in the column's vocabulary.
    NaN is a missing value or an unknown category.

    Attributes:
        names: One per column.
        vocabularies: One per column: its categories, or None for a numeric column.
        embedding_columns: The indices of the columns that are an extractor's features.
    """

    names: tuple[str, ...]
    vocabularies: tuple[tuple[str, ...] | None, ...]
    embedding_columns: tuple[int, ...] = ()

    @classmethod
    def from_width(cls, column_count: int) -> Self:
        """Returns the schema of an array, whose columns are named by their index."""
        return cls(tuple(map(str, range(column_count))), (None,) * column_count)

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def is_numeric(self) -> np.ndarray:
        return np.array([vocabulary is None for vocabulary in self.vocabularies], bool)

    @functools.cached_property
    def numeric_columns(self) -> np.ndarray:
        return np.flatnonzero(self.is_numeric)

    @functools.cached_property
    def categorical_columns(self) -> np.ndarray:
        return np.flatnonzero(~self.is_numeric)

    @functools.cached_property
    def level_starts(self) -> np.ndarray:
        """[columns + 1]. A level is an event in one column: level `level_starts[c]` is that c is
        missing, and level `level_starts[c] + 1 + i` that it has its category i.
        """
        return np.cumsum([0, *(1 + len(vocabulary or ()) for vocabulary in self.vocabularies)])

    @functools.cached_property
    def level_columns(self) -> np.ndarray:
        """[levels], the column of each level."""
        return np.repeat(np.arange(len(self)), np.diff(self.level_starts))

    @property
    def level_count(self) -> int:
        return int(self.level_starts[-1])

    def find_columns(self, source: Schema) -> np.ndarray:
        """Returns each column's index in `source`, or −1 if that has none of its name and kind."""
        indices = {
            key: i for i, key in enumerate(zip(source.names, source.is_numeric, strict=True))
        }
        keys = zip(self.names, self.is_numeric, strict=True)
        return np.array([indices.get(key, -1) for key in keys], int)

    def find_levels(self, source: Schema) -> np.ndarray:
        """Returns each level's index in `source`, or −1."""
        levels = np.full(self.level_count, -1)
        for column, source_column in enumerate(self.find_columns(source)):
            if source_column >= 0:
                categories = (None, *(source.vocabularies[source_column] or ()))
                indices = {
                    c: i for i, c in enumerate(categories, source.level_starts[source_column])
                }
                levels[self.level_starts[column] : self.level_starts[column + 1]] = [
                    indices.get(category, -1)
                    for category in (None, *(self.vocabularies[column] or ()))
                ]
        return levels
