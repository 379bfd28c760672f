"""Applies a function to an array in bounded memory."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

prefers_small_batches = contextvars.ContextVar("prefers_small_batches", default=False)


def map_batches(function: Callable[[Any], Any], x: np.ndarray, batch_size: int = 1024) -> Any:
    """Calls `function` on consecutive batches of rows and concatenates its results.

    Args:
        function: Maps a batch to an array or tensor with one row per input row, or to a
            dictionary of those.
        x: At least one row.
        batch_size: Rows per call.

    Returns:
        A NumPy array with `len(x)` rows, or a dictionary of those.
    """
    results: dict[str | None, np.ndarray] = {}
    for start in range(0, len(x), batch_size):
        outputs = function(x[start : start + batch_size])
        for name, output in outputs.items() if isinstance(outputs, dict) else [(None, outputs)]:
            values = np.asarray(output)
            if start == 0:
                results[name] = np.empty((len(x), *values.shape[1:]), values.dtype)
            results[name][start : start + batch_size] = values
    return results.get(None, results)


@contextlib.contextmanager
def prefer_small_batches() -> Iterator[None]:
    """Within it, an extractor runs on few samples at a time, so other threads' calls interleave."""
    with prefers_small_batches.set(True):
        yield
