"""Derives the mixture's likelihood head from the classes' components.

Features are standardized, then whitened by the shrunk, pooled within-class covariance. In those
coordinates a component of n samples has the covariance I + FᵀF/w, where w is the weight of the
shared noise in samples. With d its squared Mahalanobis distance and ν the degrees of freedom, a
sample scores

    −½·log(d / (1 + 1/n)) + (log(n / samples of its class) − ½·log det) / ν

This is a posterior predictive whose scale is integrated out (Murphy, "Conjugate Bayesian analysis
of the Gaussian distribution", 2007), which makes small and large classes comparable. A class adds
the cosine between the sample and its mean. With few features, a second submodel has one Gaussian
per class, and the weight of one sample per feature. All constants were chosen on validation data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfcl.methods.mixture.stacked_components import StackedComponents
from tfcl.statistics.clustering import Clustering
from tfcl.statistics.components import Components, merge_components
from tfcl.statistics.low_rank_head import LowRankHead
from tfcl.statistics.whitening import (
    MAX_WHITENED_FEATURES,
    apply_whitener,
    compute_whitener,
    invert_cholesky,
)

_MAX_SUBMODEL_FEATURES = 64  # Beyond, a second submodel costs too much.
_PRIOR_SAMPLE_COUNT = 4.0
_INDICATOR_VARIANCE = 0.05
_SMALL_COMPONENT_EXPONENT = 0.9  # Of 1 + 1/n.
_REFERENCE_CLASS_SIZE = 30
_COSINE_DECAY_EXPONENT = 0.2  # The cosine's weight falls as classes grow.


class _Defaults(NamedTuple):
    pooled_fraction: float  # Of the shared covariance, while classes have up to two components.
    noise: float  # In within-class variances.
    cosine_weight: float  # For classes of the reference size.


_VECTOR_DEFAULTS = _Defaults(pooled_fraction=0.35, noise=0.2, cosine_weight=1.0)
_IMAGE_DEFAULTS = _Defaults(pooled_fraction=0.0, noise=1.5, cosine_weight=0.2)


def derive_likelihood_head(
    classes: Sequence[Components],
    clustering: Clustering,
    whitening: float | None = None,
    noise: float | None = None,
    is_excluded: np.ndarray | bool = False,
) -> tuple[LowRankHead, float]:
    """Returns the head, and the default inverse temperature of its scores.

    Args:
        classes: The components of each class.
        clustering: The estimator that created them.
        whitening: The mixture's option of that name. If None, it is derived.
        noise: Likewise.
        is_excluded: [features], those that the head must not use.
    """
    stacked = StackedComponents.from_components(classes, clustering, is_excluded=is_excluded)
    feature_count = len(stacked.feature_indices)
    residual_dof = stacked.class_sample_counts.sum() - len(classes)
    if clustering.has_uniform_units:
        defaults = _IMAGE_DEFAULTS
        regularization = 1.0
    else:
        defaults = _VECTOR_DEFAULTS
        regularization = _compute_regularization_weight(
            residual_dof, feature_count, clustering.rank
        )
    indicator_variance = _INDICATOR_VARIANCE * (1 - regularization) ** 0.25
    stacked = stacked.smooth_indicators(indicator_variance)
    # 1 if every class is one component. A class of many has little use for the pooled covariance.
    unimodality = float(np.mean(1 / np.bincount(stacked.class_indices)))

    if whitening is not None:
        shrinkage = 1 / (1 + whitening)
    elif feature_count <= MAX_WHITENED_FEATURES:
        shrinkage = regularization * (1 - defaults.pooled_fraction * min(1, 2 * unimodality))
    else:
        shrinkage = 1
    whitener, effective_dimension = _compute_pooled_whitener(stacked, residual_dof, shrinkage)
    degrees_of_freedom = _compute_degrees_of_freedom(
        effective_dimension, feature_count, regularization, unimodality
    )

    submodels = stacked
    submodel_weights = np.ones(1)
    if feature_count <= _MAX_SUBMODEL_FEATURES and unimodality < 1:
        merged_classes = [(merge_components(components),) for components in classes]
        merged = StackedComponents.from_components(
            merged_classes, clustering, stacked.feature_indices
        )
        submodels = stacked.append_classes(merged.smooth_indicators(indicator_variance))
        submodel_weights = np.array([stacked.sample_counts.mean(), feature_count])
        submodel_weights /= submodel_weights.sum()
    means, directions, biases = _compute_component_terms(
        submodels, whitener, noise or regularization * defaults.noise, degrees_of_freedom
    )

    relative_class_size = stacked.class_sample_counts.mean() / _REFERENCE_CLASS_SIZE
    cosine_weight = float(
        regularization * defaults.cosine_weight * relative_class_size**-_COSINE_DECAY_EXPONENT
    )
    class_means = apply_whitener(stacked.class_means, whitener)
    norms = np.linalg.norm(class_means, axis=1, keepdims=True)

    def convert_weights(weights: np.ndarray | float) -> np.ndarray:
        return np.asarray(weights, means.dtype, order="C")

    head = LowRankHead(
        feature_indices=stacked.feature_indices,
        origin=stacked.origin,
        whitener=convert_weights((whitener.T * stacked.feature_weights).T),
        means=means,
        directions=convert_weights(directions),
        component_indices=submodels.component_indices,
        biases=convert_weights(biases),
        class_indices=submodels.class_indices,
        submodel_weights=convert_weights(submodel_weights),
        class_directions=class_means * (cosine_weight / np.where(norms > 0, norms, 1)),
        degrees_of_freedom=convert_weights(degrees_of_freedom),
    )
    return head, _estimate_inverse_temperature(
        degrees_of_freedom, cosine_weight, stacked.class_sample_counts
    )


def _estimate_inverse_temperature(
    degrees_of_freedom: float, cosine_weight: float, class_sample_counts: np.ndarray
) -> float:
    """Evaluates a regression on the best inverse temperatures of 57 validation runs.

    The calibrator starts from it, and it keeps scores comparable while the model grows.
    """
    small_sample_penalty = (
        3.7 / np.sqrt(class_sample_counts.sum())
        + 0.41 * np.mean(1 / class_sample_counts)
        + 0.21 * cosine_weight
    )
    return float(6.05 * degrees_of_freedom**0.18 * np.exp(-small_sample_penalty))


def _compute_regularization_weight(residual_dof: float, feature_count: int, rank: int) -> float:
    """Returns the weight in (0, 1] of covariance shrinkage, noise and the cosine term.

    It tends to 0 as `residual_dof`, the samples minus the classes, outgrows `feature_count**2`.
    """
    return 1 / (1 + 15 * min(rank / feature_count, 1) ** 2 * residual_dof / feature_count**2)


def _compute_pooled_whitener(
    stacked: StackedComponents, residual_dof: float, shrinkage: float
) -> tuple[np.ndarray, float]:
    """Calls `compute_whitener` on the scatter within components and between those of a class."""
    offsets = stacked.means - stacked.class_means[stacked.class_indices]
    offsets *= np.sqrt(stacked.sample_counts, dtype=offsets.dtype)[:, None]
    diagonal = stacked.sum_squared_deviations.sum(axis=0)
    diagonal += np.square(offsets, dtype=float).sum(axis=0)
    return compute_whitener(
        [stacked.factors, offsets], diagonal, residual_dof, shrinkage, stacked.mean_variance
    )


def _compute_degrees_of_freedom(
    effective_dimension: float, feature_count: int, regularization: float, unimodality: float
) -> float:
    """Returns ν, the effective number of independent features in a distance.

    Under full regularization it is about two thirds of the whitened covariance's effective
    dimension, and at least 3 to 6 times √feature_count, more for classes of many components.
    Without regularization it is `feature_count`.
    """
    min_dof = min(feature_count, 3 * np.sqrt(feature_count) * (1 + (1 - unimodality) ** 3))
    regularized_dof = max(0.65 * effective_dimension, min_dof)
    return float(1 / (regularization / regularized_dof + (1 - regularization) / feature_count))


def _compute_component_terms(
    stacked: StackedComponents, whitener: np.ndarray, noise: float, degrees_of_freedom: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the head's `means`, `directions` and `biases`."""
    counts = stacked.sample_counts
    means = apply_whitener(stacked.means, whitener)
    # The scatter that a component's factors do not explain adds to its noise.
    feature_gains = np.square(whitener).reshape(len(whitener), -1).sum(axis=1)
    factor_scatter = np.einsum("rn,rn,n->r", stacked.factors, stacked.factors, feature_gains)
    explained = np.bincount(stacked.component_indices, factor_scatter, len(counts))
    residuals = np.maximum(stacked.sum_squared_deviations @ feature_gains - explained, 0)
    noise_weights = _PRIOR_SAMPLE_COUNT + residuals / len(feature_gains) + noise * counts
    factors = apply_whitener(stacked.factors, whitener)
    directions, log_determinants = _invert_covariances(factors, stacked.ranks, noise_weights, means)
    log_fractions = np.log(counts / stacked.class_sample_counts[stacked.class_indices])
    biases = (log_fractions - log_determinants / 2) / degrees_of_freedom
    return means, directions, biases + _SMALL_COMPONENT_EXPONENT * np.log1p(1 / counts) / 2


def _invert_covariances(
    factors: np.ndarray, ranks: np.ndarray, noise_weights: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Finds each component's P with (I + FᵀF/w)⁻¹ = I − PᵀP, by the Woodbury identity.

    Args:
        factors: [R, N], the rows F of all K components.
        ranks: [K], the number of rows of each. Components of equal rank are processed together.
        noise_weights: [K], w.
        means: [K, N].

    Returns:
        The rows (P, −P·mean), [R, N + 1], and log det(I + FᵀF/w), [K].
    """
    log_determinants = np.zeros(len(ranks))
    first_rows = np.cumsum(ranks) - ranks
    directions = np.empty((len(factors), factors.shape[1] + 1), factors.dtype)
    for rank in np.unique(ranks):
        component_indices = np.flatnonzero(ranks == rank)
        row_indices = first_rows[component_indices, None] + np.arange(rank)
        rows = factors[row_indices]
        weights = noise_weights[component_indices, None]
        jitter = 1 + 8 * rank * np.finfo(rows.dtype).eps * np.eye(rank)
        inverse = invert_cholesky(rows @ rows.mT * jitter + weights[..., None] * np.eye(rank))
        rows = inverse.astype(rows.dtype) @ rows
        directions[row_indices, :-1] = rows
        directions[row_indices, -1] = -np.matvec(rows, means[component_indices])
        diagonals = np.diagonal(inverse, axis1=1, axis2=2)
        log_determinants[component_indices] = -np.log(np.square(diagonals) * weights).sum(axis=1)
    return directions, log_determinants
