"""The leading eigenpairs of a Gram matrix, exactly or by a randomized range finder."""

import numpy as np

_MAX_EXACT_SIZE = 160
_OVERSAMPLING = 8
_POWER_ITERATIONS = 2


def compute_leading_eigenpairs(rows: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns up to `rank` non-zero eigenvalues of rows·rowsᵀ, descending, with the eigenvectors.

    Args:
        rows: float32 [n, features].
        rank: The maximum number k of eigenpairs.

    Returns:
        The eigenvalues, [k], and the eigenvectors, [n, k].
    """
    peak = float(np.abs(rows).max()) or 1.0
    rows = rows / peak  # So that the power iterations stay within float32.
    basis = None
    if min(rows.shape) > _MAX_EXACT_SIZE:  # Halko, Martinsson and Tropp (2011).
        sketch_shape = (rows.shape[1], rank + _OVERSAMPLING)
        sketch = np.random.default_rng(0).standard_normal(sketch_shape, np.float32)
        basis = np.linalg.qr(rows @ sketch).Q
        for _ in range(_POWER_ITERATIONS):
            basis = np.linalg.qr(rows @ (rows.T @ basis)).Q
    elif len(rows) > 2 * rows.shape[1]:  # rowsᵀ·rows is smaller, and has the same eigenvalues.
        values, vectors = _decompose_symmetric(rows.T @ rows, rank)
        return values * peak**2, rows @ (vectors / np.sqrt(values, dtype=np.float32))
    reduced = rows if basis is None else basis.T @ rows
    values, vectors = _decompose_symmetric(reduced @ reduced.T, rank)
    return values * peak**2, vectors if basis is None else basis @ vectors


def _decompose_symmetric(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    leading_indices = np.flatnonzero(values > 1e-6 * values[-1])[::-1][:rank]
    return values[leading_indices].astype(float), vectors[:, leading_indices]
