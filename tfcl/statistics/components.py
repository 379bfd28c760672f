"""The moments of a cluster of samples, and exact operations on them.

Moments are combined as in Chan, Golub and LeVeque, "Updating formulae and a pairwise algorithm
for computing sample variances" (1979).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from scipy.sparse import csr_array

MIN_UNSHRUNK_SAMPLES = 16
_RELATIVE_ROUNDING_ERROR = 1e-12


class Component(NamedTuple):
    """The moments of samples with N features.

    Attributes:
        sample_count: Fractional after a split.
        mean: [N].
        sum_squared_deviations: [N], Σ (x − mean)².
        sum_fourth_powers: [N], approximately Σ (x − mean)⁴.
        factors: float32 [rank, N], the leading rows F of the scatter matrix, which is about FᵀF.
    """

    sample_count: float
    mean: np.ndarray
    sum_squared_deviations: np.ndarray
    sum_fourth_powers: np.ndarray
    factors: np.ndarray


type Components = tuple[Component, ...]


def count_samples(components: Sequence[Component]) -> float:
    return sum(component.sample_count for component in components)


def compute_moments(
    x: np.ndarray, row_weights: np.ndarray | None = None
) -> tuple[Component, np.ndarray]:
    """Returns the moments of [samples, N], without factors, and the centered rows as float32.

    A row of weight w counts as w samples, and its centered row is multiplied by √w.
    """
    if row_weights is None:
        count: float = len(x)
        mean = x.mean(axis=0, dtype=np.float64)
    else:
        count = float(row_weights.sum())
        mean = row_weights @ x / count
    deviations = x - mean
    squares = weighted_squares = np.square(deviations)
    if row_weights is not None:
        weighted_squares = row_weights[:, None] * squares
        deviations *= np.sqrt(row_weights)[:, None]
    fourth_powers = np.einsum("ij,ij->j", weighted_squares, squares)
    no_factors = np.empty((0, len(mean)), np.float32)
    moments = Component(count, mean, weighted_squares.sum(axis=0), fourth_powers, no_factors)
    return moments, deviations.astype(np.float32)


def pool_moments(components: Sequence[Component]) -> Component:
    """Returns the moments of all the components' samples, without factors."""
    counts = np.array([component.sample_count for component in components])
    means = np.array([component.mean for component in components])
    squares = np.array([component.sum_squared_deviations for component in components])
    fourth_powers = np.array([component.sum_fourth_powers for component in components])
    mean = counts @ means / counts.sum()
    squared_offsets = np.square(means - mean)
    # The term in the third moments is omitted: storing those would disclose a set of three samples.
    fourth_powers = (fourth_powers + 6 * squared_offsets * squares).sum(axis=0)
    return Component(
        counts.sum(),
        mean,
        squares.sum(axis=0) + counts @ squared_offsets,
        fourth_powers + counts @ np.square(squared_offsets),
        np.empty((0, len(mean)), np.float32),
    )


def merge_components(components: Sequence[Component]) -> Component:
    """Returns the component of all the samples, whose factors span those of every component."""
    pooled = pool_moments(components)
    offsets = [np.sqrt(c.sample_count) * (c.mean - pooled.mean) for c in components]
    rows = np.vstack([*(component.factors for component in components), *offsets])
    return pooled._replace(factors=np.linalg.qr(rows).R.astype(np.float32))


def split_component(component: Component) -> list[Component]:
    """Returns the two halves of a Gaussian that is cut across its leading factor."""
    sample_count, mean, squares, fourth_powers, factors = component
    # A half-normal distribution has the mean √(2/π), in standard deviations.
    offset = np.sqrt(2 / np.pi) * factors[0].astype(float)
    offset = offset.clip(-np.sqrt(squares), np.sqrt(squares))  # Injected noise may exceed this.
    half_factors = np.vstack([np.sqrt(1 - 2 / np.pi, dtype="f") * factors[0], factors[1:]])
    within_squares = np.maximum(squares - np.square(offset), 0)
    within_fraction = np.divide(within_squares, squares, np.zeros_like(squares), where=squares > 0)
    return [
        Component(
            sample_count / 2,
            mean + sign * offset / np.sqrt(sample_count),
            within_squares / 2,
            fourth_powers * np.square(within_fraction) / 2,
            half_factors / np.sqrt(2, dtype="f"),
        )
        for sign in (-1, 1)
    ]


def draw_samples(
    components: Sequence[Component], count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns [count, N] draws from the components' Gaussians, and the component of each."""
    weights = np.array([component.sample_count for component in components])
    positions = (np.arange(count) + 0.5) / count
    indices = np.searchsorted(np.cumsum(weights / weights.sum())[:-1], positions)
    samples = np.empty((count, len(components[0].mean)))
    for index, (sample_count, mean, squares, _, factors) in enumerate(components):
        row_count = np.count_nonzero(indices == index)
        residuals = np.maximum(squares - np.square(factors, dtype=float).sum(axis=0), 0)
        deviations = generator.standard_normal((row_count, len(factors))) @ factors
        deviations += generator.standard_normal((row_count, len(mean))) * np.sqrt(residuals)
        samples[indices == index] = mean + deviations / np.sqrt(sample_count)
    return samples, indices


def find_indicator_features(moments: Component) -> np.ndarray:
    """Returns [N] booleans: whether a feature takes only the values 0 and 1."""
    bernoulli_squares = moments.sample_count * moments.mean * (1 - moments.mean)
    return np.isclose(moments.sum_squared_deviations, bernoulli_squares, 1e-4, 0)


def compute_feature_scales(moments: Component) -> np.ndarray:
    """Returns [N] scales √(Σd⁴/Σd²) of the deviations d, with infinity for a constant feature.

    Like the standard deviation, this is proportional to a feature's unit. Unlike it, it is not
    small for a sparse feature, such as a pixel near the border or a rare category.
    """
    squares = moments.sum_squared_deviations
    varies = squares > moments.sample_count * np.square(_RELATIVE_ROUNDING_ERROR * moments.mean)
    scales = np.full(len(moments.mean), np.inf)
    scales[varies] = np.sqrt(moments.sum_fourth_powers[varies] / squares[varies])
    if moments.sample_count < MIN_UNSHRUNK_SAMPLES and varies.any():
        # James-Stein shrinkage of the logarithms towards their mean.
        log_scales = np.log(scales[varies])
        sampling_variance = scipy.special.zeta(2, max(moments.sample_count - 1, 1) / 2) / 4
        weight = max(0, 1 - sampling_variance / (log_scales.var() or sampling_variance))
        scales[varies] = np.exp(log_scales.mean() + weight * (log_scales - log_scales.mean()))
    return scales


def remap_component(component: Component, feature_map: csr_array) -> Component:
    """Returns the component of x·feature_map, for a sparse [N, M] map.

    The variance that the factors do not explain is assumed to be uncorrelated.
    """
    sample_count, mean, squares, fourth_powers, factors = component
    new_factors = (factors @ feature_map).astype(np.float32)
    if len(new_factors) > new_factors.shape[1]:  # M factors have the same scatter.
        _, singular_values, directions = np.linalg.svd(new_factors, full_matrices=False)
        new_factors = singular_values[:, None] * directions
    squared_map = feature_map.power(2)
    residual_squares = np.maximum(squares - np.square(factors, dtype=float).sum(axis=0), 0)
    # A new feature with at most one non-constant source keeps its exact moments.
    is_mixed = (squares > 0) @ (feature_map != 0).astype(float) > 1
    mixed_squares = residual_squares @ squared_map + np.square(new_factors, dtype=float).sum(axis=0)
    new_squares = np.where(is_mixed, mixed_squares, squares @ squared_map)
    new_fourth_powers = np.where(
        is_mixed, 3 * np.square(new_squares) / sample_count, fourth_powers @ squared_map.power(2)
    )
    return Component(sample_count, mean @ feature_map, new_squares, new_fourth_powers, new_factors)
