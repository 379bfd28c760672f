"""Class means and scatter matrices with exact updates.

Updates follow Chan, Golub and LeVeque, "Updating formulae and a pairwise algorithm for computing
sample variances" (1979).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfcl.common.errors import UserError

MAX_MATRIX_BYTES = 2**34
_BLOCK_ROWS = 4096
_ROUNDING_TOLERANCE = 1e-4


class Mean(NamedTuple):
    """The float64 mean, [features], of `sample_count` samples."""

    sample_count: float
    value: np.ndarray


def create_empty_mean(feature_count: int) -> Mean:
    return Mean(0.0, np.zeros(feature_count))


def merge_means(a: Mean, b: Mean) -> tuple[Mean, np.ndarray]:
    """Returns the mean of both sets of samples, and the vector g, [features], for which their
    scatter about it is the sum of their own scatters plus g·gᵀ.
    """
    fraction = b.sample_count / (a.sample_count + b.sample_count)
    difference = b.value - a.value
    merged = Mean(a.sample_count + b.sample_count, a.value + fraction * difference)
    return merged, np.sqrt(a.sample_count * fraction) * difference


def add_samples(
    mean: Mean,
    scatter: np.ndarray,
    x: np.ndarray,
    row_indices: np.ndarray,
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Mean:
    """Adds `transform(x[row_indices])` to a class, a block of rows at a time.

    Args:
        mean: The class's mean so far.
        scatter: [features, features], to which the increase of Σ (x − mean)(x − mean)ᵀ is added
            in place.
        x: [samples, features].
        row_indices: The class's rows.
        transform: Is applied to each block.

    Returns:
        The class's new mean.
    """
    for start in range(0, len(row_indices), _BLOCK_ROWS):
        block = np.asarray(transform(x[row_indices[start : start + _BLOCK_ROWS]]), np.float64)
        block_mean = Mean(len(block), block.mean(axis=0))
        mean, correction = merge_means(mean, block_mean)
        deviations = np.vstack([block - block_mean.value, correction])
        scatter += deviations.T @ deviations
    return mean


def check_matrix_memory(method_name: str, matrix_count: int, feature_count: int) -> None:
    """Rejects square float64 matrices beyond `MAX_MATRIX_BYTES` before they are allocated."""
    if (required_bytes := 8 * matrix_count * feature_count**2) > MAX_MATRIX_BYTES:
        raise UserError(
            f"{method_name} would need {required_bytes / 2**30:.0f} GiB for {feature_count} "
            f"features; the limit is {MAX_MATRIX_BYTES // 2**30} GiB. Use fewer features, or the "
            "mixture method."
        )


class NeverLearnedError(UserError):
    def __init__(self, class_id: int) -> None:
        super().__init__("The samples were not all learned under these labels.")
        self.class_id = class_id


def remove_samples(
    mean: Mean,
    x: np.ndarray,
    row_indices: np.ndarray,
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> tuple[Mean, np.ndarray]:
    """Inverts `add_samples`. Returns the remaining samples' mean, and the scatter's decrease."""
    scatter = np.zeros((x.shape[1],) * 2)
    removed = add_samples(create_empty_mean(x.shape[1]), scatter, x, row_indices, transform)
    count = mean.sample_count - removed.sample_count
    remaining = Mean(
        count, mean.value + removed.sample_count / count * (mean.value - removed.value)
    )
    correction = merge_means(remaining, removed)[1]
    return remaining, scatter + np.outer(correction, correction)


def subtract_scatter(scatter: np.ndarray, decrease: np.ndarray, class_id: int) -> np.ndarray:
    """Returns the difference, or raises `NeverLearnedError` if it has a negative variance."""
    remaining = scatter - decrease
    scales = np.sqrt(scatter.diagonal() + decrease.diagonal() + 1e-30)
    try:
        np.linalg.cholesky(
            remaining / scales / scales[:, None] + _ROUNDING_TOLERANCE * np.eye(len(scales))
        )
    except np.linalg.LinAlgError:
        raise NeverLearnedError(class_id) from None
    np.fill_diagonal(remaining, np.maximum(remaining.diagonal(), 0))
    return remaining.astype(scatter.dtype)
