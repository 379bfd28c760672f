"""Drops the features of a narrow table that carry no information about the classes.

Each would add noise to every distance. A feature is selected if its mean or variance differs
between classes, if its correlation with another does, or if it correlates with a selected one.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc as compute_chi_squared_tail

from tfcl.statistics.components import Component, Components, merge_components

_MAX_TESTED_FEATURES = 256
_MIN_RESIDUAL_DOF = 30
_SIGNIFICANCE_LEVEL = 0.01
_MIN_CORRELATION_SAMPLES = 6  # Per class.
_LOW_RANK_INFLATION = 1.5  # Spurious correlations are stronger in a scatter's leading factors.


def select_informative_features(
    classes: Sequence[Components], class_moments: Sequence[Component], candidates: np.ndarray
) -> np.ndarray:
    """Returns a non-empty subset of the feature indices `candidates`.

    Args:
        classes: The components of each class.
        class_moments: The pooled moments of each class.
        candidates: The indices of the features to test.
    """
    counts = np.array([moments.sample_count for moments in class_moments])
    between_dof = len(counts) - 1
    residual_dof = (counts - 1).sum()
    if (
        len(candidates) > _MAX_TESTED_FEATURES
        or not between_dof
        or residual_dof < _MIN_RESIDUAL_DOF
    ):
        return candidates
    means = np.array([moments.mean for moments in class_moments])[:, candidates]
    squares = np.array([moments.sum_squared_deviations for moments in class_moments])[:, candidates]
    fourth_powers = np.array([moments.sum_fourth_powers for moments in class_moments])
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        variances = squares.sum(axis=0) / residual_dof
        squared_offsets = np.square(means - counts @ means / counts.sum())
        mean_statistics = counts[:, None] * squared_offsets / variances
        kurtoses = fourth_powers[:, candidates].sum(axis=0) / counts.sum() / np.square(variances)
        variance_ratios = squares / np.maximum(counts - 1, 1)[:, None] / variances
        variance_statistics = (counts - 1) @ np.square(variance_ratios - 1)
        variance_statistics /= np.maximum(kurtoses, 3) - 1
    level = _SIGNIFICANCE_LEVEL
    is_selected = (
        (variances == 0)
        | (compute_chi_squared_tail(between_dof, mean_statistics.sum(axis=0)) < level)
        | (compute_chi_squared_tail(1, mean_statistics.max(axis=0)) < level / len(counts))
        | (compute_chi_squared_tail(between_dof, variance_statistics) < level / 10)
    )
    if not is_selected.all():
        is_selected = _add_correlated_features(is_selected, classes, counts, candidates)
    # Features that are insignificant alone can be significant jointly.
    joint_p_value = compute_chi_squared_tail(
        between_dof * np.sum(~is_selected), mean_statistics[:, ~is_selected].sum()
    )
    if not is_selected.any() or joint_p_value < 2 * level:
        return candidates
    return candidates[is_selected]


def _add_correlated_features(
    is_selected: np.ndarray,
    classes: Sequence[Components],
    counts: np.ndarray,
    candidates: np.ndarray,
) -> np.ndarray:
    tested_class_ids = np.flatnonzero(counts >= _MIN_CORRELATION_SAMPLES)
    if len(tested_class_ids) < 2:
        return is_selected
    feature_count = len(candidates)
    sums, squared_sums = np.zeros((2, feature_count, feature_count))
    for class_id in tested_class_ids.tolist():
        sample_count, _, squares, _, factors = merge_components(classes[class_id])
        norms = np.sqrt(np.where(squares > 0, squares, np.inf)[candidates])
        unit_factors = factors[:, candidates] / norms
        correlations = unit_factors.T @ unit_factors
        np.fill_diagonal(correlations, 0)
        sums += sample_count * correlations
        squared_sums += sample_count * np.square(correlations)
    pooled_statistics = np.square(sums) / counts[tested_class_ids].sum()
    between_statistics = (squared_sums - pooled_statistics).max(axis=1) / _LOW_RANK_INFLATION
    level = _SIGNIFICANCE_LEVEL / feature_count
    between_p_values = compute_chi_squared_tail(len(tested_class_ids) - 1, between_statistics)
    is_selected = is_selected | (between_p_values < level / 10)
    max_statistics = pooled_statistics[:, is_selected].max(axis=1, initial=0)
    return is_selected | (compute_chi_squared_tail(1, max_statistics / _LOW_RANK_INFLATION) < level)
