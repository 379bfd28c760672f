"""Ridge regression from a Gram matrix."""

import functools
from collections.abc import Sequence

import numpy as np
import scipy.linalg


def solve_ridge(
    gram: np.ndarray, targets: np.ndarray, ridges: Sequence[float], sample_count: int
) -> np.ndarray:
    """Solves (G + λI)·K = Q for each λ.

    Args:
        gram: G, [n, n]. Only its upper triangle is read.
        targets: Q, [n, outputs].
        ridges: The values of λ.
        sample_count: The number of samples in G, which bounds its rank.

    Returns:
        float32 [n, len(ridges) · outputs], the solutions side by side.
    """
    # This covers the rounding error of a Gram matrix that was summed in float32.
    min_ridge = 1e-6 * gram.trace() / np.sqrt(len(gram))
    basis = None
    # With few samples, the solution lies in their low-dimensional span. A basis of it costs about
    # one factorization per n/20 samples.
    if 20 * sample_count < len(gram) * len(ridges):
        multiply_gram = functools.partial(scipy.linalg.blas.dsymm, 1, gram.astype(np.float64, "F"))
        sketch = np.random.default_rng(0).standard_normal((len(gram), sample_count * 5 // 4 + 8))
        basis = np.linalg.qr(multiply_gram(sketch)).Q
        gram = basis.T @ multiply_gram(basis)
        targets = basis.T @ targets

    def solve_system(ridge: float) -> np.ndarray:
        regularized = gram.astype(np.float64, order="F")
        regularized[np.diag_indices(len(gram))] += max(ridge, min_ridge)
        cholesky = scipy.linalg.cho_factor(regularized, overwrite_a=True, check_finite=False)
        return scipy.linalg.cho_solve(cholesky, targets, check_finite=False)

    kernels = np.hstack([solve_system(ridge) for ridge in ridges])
    return (kernels if basis is None else basis @ kernels).astype(np.float32)
