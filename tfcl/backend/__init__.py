"""One array namespace with two implementations, so that a scorer is written once.

A scorer takes the module `numpy_backend` or `tensorflow_backend` as its `xp` argument. `predict`
runs it on NumPy, and exports trace it on TensorFlow. Besides that module's functions it may use
arithmetic, comparisons, `@`, slicing, `dtype` and the static axes of `shape`.
"""

import dataclasses
import functools
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import scipy.sparse

type Array = Any  # np.ndarray, or a tensor or variable under `tensorflow_backend`.
type Backend = ModuleType


class Scorer(Protocol):
    """A frozen dataclass of arrays, lists of equally shaped arrays, constants and dataclasses."""

    def __call__(self, x: Array, xp: Backend) -> dict[str, Array]:
        """Maps float32 [batch, features] to `logits` [batch, classes] and any further outputs."""


@dataclasses.dataclass(frozen=True)
class Segments:
    """An assignment of rows to segments.

    Attributes:
        ids: [rows], the segment of each row, ascending. No segment is empty.
        count: The number of segments.
    """

    ids: Array
    count: int

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """[count], the first row of each segment. For the NumPy backend."""
        return np.searchsorted(self.ids, np.arange(self.count))

    @functools.cached_property
    def indicator_matrix(self) -> scipy.sparse.csr_array:
        """[count, rows], 1 where a row is in a segment. For the NumPy backend."""
        row_count = len(self.ids)
        row_pointers = np.append(self.starts, row_count)
        ones = np.ones(row_count, np.float32)
        return scipy.sparse.csr_array((ones, np.arange(row_count), row_pointers))
