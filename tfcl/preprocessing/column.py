"""The interface of the parts of a `TableEncoder`."""

import abc
from typing import Any, ClassVar, Self

import numpy as np

from tfcl.data.tables import ColumnKind, Table

MIN_FRACTION = 1e-12  # A smaller fraction of the samples is a rounding error.


class ColumnEncoder(abc.ABC):
    """An immutable reader of one column. Methods without a docstring are as in `Encoder`.

    It reads the column as one or more fields of a compact row (see `Schema`). For a method that
    needs dense vectors, it then expands the fields to `width` features.
    """

    kind: ClassVar[ColumnKind]

    @property
    @abc.abstractmethod
    def width(self) -> int: ...

    @abc.abstractmethod
    def list_fields(self, name: str) -> dict[str, tuple[str, ...] | None]:
        """Returns each field's name, with its categories or, for a number, None."""

    @abc.abstractmethod
    def read_fields(self, table: Table, name: str) -> np.ndarray:
        """Returns [rows, fields], with NaN for missing values."""

    @abc.abstractmethod
    def expand_fields(self, fields: np.ndarray, out: np.ndarray) -> None:
        """Writes the features of [rows, fields] into `out`, [rows, width]."""

    @abc.abstractmethod
    def extend(self, table: Table, name: str) -> Self: ...

    @abc.abstractmethod
    def to_config(self) -> dict[str, Any]: ...

    def merge(self, other: Self) -> Self:
        return self

    def refit(self, mean_features: np.ndarray) -> Self:
        return self

    def compute_feature_map(self, target: Self) -> np.ndarray:
        """Returns [width, target.width]."""
        return np.eye(self.width)

    def ensure_capacity(self) -> Self:
        return self
