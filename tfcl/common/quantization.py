"""Symmetric 8-bit quantization."""

import numpy as np


def quantize_to_int8(
    values: np.ndarray, axis: int | tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 codes and the scales that multiply them, one for all values along `axis`."""
    scales = np.abs(values).max(axis=axis, keepdims=True) / 127 + 1e-30
    return np.rint(values / scales).astype(np.int8), scales
