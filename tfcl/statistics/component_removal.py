"""Subtracts samples from a class's components."""

import numpy as np

from tfcl.statistics.clustering import Clustering
from tfcl.statistics.components import Component, Components, compute_moments, pool_moments

_MIN_REMAINING_FRACTION = 0.2  # Below it, what is left of a component is mostly assignment error.
_MIN_REMAINING_SAMPLES = 3


def subtract_moments(total: Component, part: Component) -> Component:
    """Inverts `pool_moments`. The sums of squares may be negative if `part` is not in `total`."""
    count = total.sample_count - part.sample_count
    mean = total.mean + part.sample_count / count * (total.mean - part.mean)
    between = count * part.sample_count / total.sample_count * np.square(mean - part.mean)
    squares = total.sum_squared_deviations - part.sum_squared_deviations - between
    # The fourth moments are only approximately additive, so the kurtosis is kept.
    ratios = np.maximum(squares, 0) / (total.sum_squared_deviations + 1e-300)
    fourth_powers = total.sum_fourth_powers * np.square(ratios) * total.sample_count / count
    return Component(count, mean, squares, fourth_powers, total.factors[:0])


def _subtract_safely(total: Component, part: Component) -> Component:
    """Keeps the mean and variance of each feature whose variance would become negative.

    Its values in `part` are then not those that were added, as with outliers that were replaced.
    """
    result = subtract_moments(total, part)
    is_valid = result.sum_squared_deviations >= -1e-4 * total.sum_squared_deviations
    fraction = result.sample_count / total.sample_count
    return result._replace(
        mean=np.where(is_valid, result.mean, total.mean),
        sum_squared_deviations=np.where(
            is_valid, result.sum_squared_deviations.clip(0), fraction * total.sum_squared_deviations
        ),
        sum_fourth_powers=np.where(
            is_valid, result.sum_fourth_powers, fraction * total.sum_fourth_powers
        ),
    )


def remove_from_class(
    clustering: Clustering, components: Components, x: np.ndarray, row_weights: np.ndarray
) -> Components:
    """Returns the components without the rows `x`, each taken from its likeliest one.

    The count, mean and variances of the class as a whole are exact. The factors lose the rows'
    scatter within their span, but that span still depends on the rows.
    """
    exact = _subtract_safely(pool_moments(components), compute_moments(x, row_weights)[0])
    assignments = clustering.assign_rows(components, x)
    remaining = []
    for index, component in enumerate(components):
        rows = assignments == index
        count = component.sample_count - row_weights[rows].sum()
        if not rows.any():
            remaining.append(component)
        elif count >= max(_MIN_REMAINING_FRACTION * component.sample_count, _MIN_REMAINING_SAMPLES):
            remaining.append(_subtract_rows(clustering, component, x[rows], row_weights[rows]))
    if not remaining:
        whole = clustering.reduce_count(components, 1)[0]
        remaining = [_subtract_rows(clustering, whole, x, row_weights)]
    return _match_moments(remaining, exact)


def _subtract_rows(
    clustering: Clustering, component: Component, x: np.ndarray, row_weights: np.ndarray
) -> Component:
    removed, deviations = compute_moments(x, row_weights)
    result = _subtract_safely(component, removed)
    rank = min(len(component.factors), int(result.sample_count - 1) // 2)
    if rank < 1:
        return result
    weights = clustering.compute_feature_weights(component)
    between_weight = np.sqrt(result.sample_count * removed.sample_count / component.sample_count)
    rows = np.vstack([deviations, between_weight * (result.mean - removed.mean)]) * weights
    basis, triangle = np.linalg.qr((component.factors * weights).T.astype(float))
    projections = rows @ basis
    values, vectors = np.linalg.eigh(triangle @ triangle.T - projections.T @ projections)
    kept = np.flatnonzero(values > 1e-6 * abs(values[-1]))[::-1][:rank]
    factors = (basis @ (vectors[:, kept] * np.sqrt(values[kept]))).T
    factors = np.divide(factors, weights, np.zeros_like(factors), where=weights > 0)
    return result._replace(factors=factors.astype(np.float32))


def _match_moments(components: list[Component], target: Component) -> Components:
    """Scales the counts, and shifts and scales each feature, to pool to `target`."""
    pooled = pool_moments(components)
    count_ratio = target.sample_count / pooled.sample_count
    squares = count_ratio * pooled.sum_squared_deviations
    ratios = np.divide(
        target.sum_squared_deviations, squares, np.ones_like(squares), where=squares > 0
    )
    ratios = np.minimum(ratios, 4)
    return tuple(
        Component(
            count_ratio * component.sample_count,
            target.mean + np.sqrt(ratios) * (component.mean - pooled.mean),
            count_ratio * ratios * component.sum_squared_deviations,
            count_ratio * np.square(ratios) * component.sum_fourth_powers,
            (np.sqrt(count_ratio * ratios) * component.factors).astype(np.float32),
        )
        for component in components
    )
