"""Whitening by a covariance that is shrunk towards its mean variance."""

import functools
from collections.abc import Sequence

import numpy as np

MAX_WHITENED_FEATURES = 5000  # Beyond, a covariance matrix costs too much.
_MAX_DIRECT_VALUES = 48**2


def compute_whitener(
    factor_blocks: Sequence[np.ndarray],
    scatter_diagonal: np.ndarray,
    residual_dof: float,
    shrinkage: float,
    fallback_variance: float,
) -> tuple[np.ndarray, float]:
    """Whitens by (1 − shrinkage)·W + shrinkage·mean(diag W)·I, and scales W to unit mean variance.

    Args:
        factor_blocks: Arrays F, [rows, N], for which Σ FᵀF is the known part of the scatter.
        scatter_diagonal: [N], the scatter's exact diagonal.
        residual_dof: The covariance W is the scatter divided by this.
        shrinkage: In [0, 1]. At 1, features are only scaled.
        fallback_variance: Replaces the mean variance if W is zero.

    Returns:
        The whitener for `apply_whitener`, [N, N] or [N]; and the effective dimension
        tr(W)²/tr(W²) after whitening, or 0 if features are only scaled.
    """
    feature_count = len(scatter_diagonal)
    dtype = factor_blocks[0].dtype
    mean_scatter = scatter_diagonal.mean()
    variance = mean_scatter / max(residual_dof, 1)
    if variance <= 1e-10 * fallback_variance:
        variance = fallback_variance or 1.0
        shrinkage = 1.0
    if shrinkage == 1:
        return np.full(feature_count, variance**-0.5, dtype), 0.0

    shrinkage = max(float(shrinkage), float(np.finfo(dtype).eps) ** 0.5)
    pooled = functools.reduce(np.add, (rows.T @ rows for rows in factor_blocks))
    pooled /= float(mean_scatter)
    np.fill_diagonal(pooled, np.maximum(pooled.diagonal(), scatter_diagonal / mean_scatter))
    shrunk = (1 - shrinkage) * pooled + shrinkage * np.eye(feature_count, dtype=dtype)
    whitener = invert_cholesky(shrunk).T
    whitened = whitener.T @ pooled @ whitener
    effective_dimension = float(whitened.trace() ** 2 / np.square(whitened).sum())
    scale = float(np.sqrt(variance * whitened.trace() / feature_count))
    return whitener / scale, effective_dimension


def invert_cholesky(matrices: np.ndarray) -> np.ndarray:
    """Returns L⁻¹ for the Cholesky factor L of each positive definite matrix in [..., n, n].

    It recurses on halves, because NumPy has no triangular inverse, and SciPy's BLAS threads would
    compete with NumPy's for the cores.
    """
    size = matrices.shape[-1]
    if size == 1:
        return matrices**-0.5
    if matrices.size <= _MAX_DIRECT_VALUES:
        return np.tril(np.linalg.inv(np.linalg.cholesky(matrices)))
    first = slice(size // 2)
    second = slice(size // 2, None)
    upper_inverse = invert_cholesky(matrices[..., first, first])
    off_diagonal = matrices[..., second, first] @ upper_inverse.mT
    lower_inverse = invert_cholesky(matrices[..., second, second] - off_diagonal @ off_diagonal.mT)
    inverse = np.zeros_like(matrices)
    inverse[..., first, first] = upper_inverse
    inverse[..., second, second] = lower_inverse
    inverse[..., second, first] = -lower_inverse @ (off_diagonal @ upper_inverse)
    return inverse


def apply_whitener(rows: np.ndarray, whitener: np.ndarray) -> np.ndarray:
    return rows * whitener if whitener.ndim == 1 else rows @ whitener
