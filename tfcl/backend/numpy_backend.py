"""The array namespace on NumPy. Names and signatures follow the array API standard."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfcl.backend import Segments

abs = np.abs
concat = np.concatenate
equal = np.equal
exp = np.exp
floor = np.floor
isnan = np.isnan
log = np.log
maximum = np.maximum
minimum = np.minimum
ones_like = np.ones_like
reshape = np.reshape
sign = np.sign
sqrt = np.sqrt
stack = np.stack
square = np.square
transpose = np.transpose
where = np.where
zeros_like = np.zeros_like


def get_accumulation_dtype() -> Any:
    """Returns the type for sums in which large terms cancel."""
    return np.float64


def get_max_value(dtype: Any) -> float:
    return float(np.finfo(dtype).max)


def astype(x: np.ndarray, dtype: Any) -> np.ndarray:
    return x.astype(dtype, copy=False)


def sum(x: np.ndarray, axis: int) -> np.ndarray:
    return x.sum(axis)


def max(x: np.ndarray, axis: int) -> np.ndarray:
    return x.max(axis)


def argmax(x: np.ndarray, axis: int) -> np.ndarray:
    return x.argmax(axis)


def take(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    return x.take(indices, axis)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Normalizes each row of [batch, classes]."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def append_column(x: np.ndarray, value: float) -> np.ndarray:
    """Maps [rows, n] to [rows, n + 1]."""
    return np.concatenate([x, np.full((len(x), 1), value, x.dtype)], axis=1)


def multiply_transposed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns a·bᵀ."""
    return a @ b.T


def sum_squares(x: np.ndarray) -> np.ndarray:
    """Sums the squares along the last axis."""
    return np.vecdot(x, x)


def sum_segments(x: np.ndarray, segments: Segments) -> np.ndarray:
    """Maps [rows, batch] to [segments, batch]."""
    return segments.indicator_matrix @ x


def max_segments(x: np.ndarray, segments: Segments) -> np.ndarray:
    """Maps [rows, batch] to [segments, batch]."""
    return np.maximum.reduceat(x, segments.starts)


def map_rows(function: Callable[..., np.ndarray], *stacks: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks the float32 results `function(a[i], b[i], …)` for the stacks a, b, ….

    `function` must also broadcast over a leading axis of its arguments.
    """
    return np.stack(list(map(function, *stacks, strict=True)))


def clip(x: np.ndarray, low: Any, high: Any) -> np.ndarray:
    return np.minimum(np.maximum(x, low), high)


def take_from_rows(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns x[i, indices[i, j]]. `indices` may have one row for all rows of `x`."""
    return x.ravel().take(indices + np.arange(0, x.size, x.shape[1])[:, None])


def replace_entries(
    x: np.ndarray, mask: np.ndarray, function: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns `function(x, mask)`, which acts on each row alone and changes only the entries in
    `mask`, so that NumPy can skip the rows that have none.
    """
    if not mask.any():
        return x
    rows = mask.any(axis=1)
    x = x.copy()
    x[rows] = function(x[rows], mask[rows])
    return x
