"""Bounds on the values of one class, beyond which a value is an outlier such as −9999."""

import numpy as np
from scipy.special import ndtri

from tfcl.statistics.components import Component

_MAX_REFERENCE_ROWS = 64
_MAX_DEVIATIONS = 12  # In median absolute deviations, for many distinct values.
_SMALL_SAMPLE_WIDENING = 50
_MIN_DISTINCT_VALUES = 3
_HISTORY_QUANTILES = ndtri((np.arange(9) + 0.5) / 9)[:, None]
_MIN_HISTORY_SAMPLES = 3


def compute_outlier_bounds(
    x: np.ndarray, history: Component | None, has_similar_units: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and upper bounds, [features] each, which may be infinite.

    They are a multiple of the median absolute deviation of a feature's distinct values. A sentinel
    is one such value however often it occurs, and so is the zero of a sparse feature.

    Args:
        x: [samples, features] of one class, shuffled, with NaN for missing values.
        history: The moments of the class's earlier samples, which count as a few more values.
        has_similar_units: Whether the features are like an embedding's, where a sparse one's few
            small values must not make its large ones outliers.
    """
    values = x[:_MAX_REFERENCE_ROWS]
    if history is not None and history.sample_count >= _MIN_HISTORY_SAMPLES:
        scales = np.sqrt(history.sum_fourth_powers / (history.sum_squared_deviations + 1e-300))
        values = np.vstack([values, history.mean + scales * _HISTORY_QUANTILES])
    values = np.sort(values, axis=0).astype(float)
    values[1:][values[1:] == values[:-1]] = np.nan
    distinct_counts = np.count_nonzero(~np.isnan(values), axis=0)
    features = np.arange(x.shape[1])
    centers = np.sort(values, axis=0)[distinct_counts // 2, features]
    deviations = np.sort(np.abs(values - centers), axis=0)[distinct_counts // 2, features]
    if has_similar_units:
        deviations = np.maximum(deviations, 4 * np.quantile(np.nan_to_num(deviations), 0.9))
    widening = 1 + _SMALL_SAMPLE_WIDENING / np.maximum(distinct_counts, 1) ** 2
    is_bounded = distinct_counts >= _MIN_DISTINCT_VALUES
    radii = np.where(is_bounded, _MAX_DEVIATIONS * widening * deviations, np.inf)
    centers = np.nan_to_num(centers)
    return centers - radii, centers + radii
