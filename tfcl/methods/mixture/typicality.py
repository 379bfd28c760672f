"""Estimates the distribution of the in-distribution score for future samples of known classes.

Synthetic samples follow the model as it changes. Held-out real samples, scored before they were
learned, correct for the difference between the two. Their scores are stored standardized by the
synthetic ones of that time, so they remain valid as classes are added.
"""

from collections.abc import Sequence

import numpy as np

from tfcl.backend import numpy_backend
from tfcl.methods.mixture.scorers import MixtureScorer
from tfcl.statistics.clustering import Clustering
from tfcl.statistics.components import Components, pool_moments

_INTERVAL_COUNT = 200
_SYNTHETIC_TOTAL_WEIGHT = 10  # In real samples.
_MAX_SYNTHETIC_SAMPLES = 1000
_MAX_SYNTHETIC_VALUES = 2**25
_MAX_POOLED_FACTORS = 256
_MAX_FLOAT64_FEATURES = 256
# Draws from the fitted components would score higher than real samples. These constants, chosen
# on validation data, correct for that.
_PRIOR_SAMPLES_PER_FACTOR = 2.0
_PRIOR_SAMPLES_PER_FEATURE = 1.3
_LOG_RADIUS_MEAN = 0.08
_LOG_RADIUS_DEVIATION = 0.1
_SHRINKAGE_DEVIATION = 0.06


@np.errstate(over="ignore", invalid="ignore")  # The head clamps distances that overflow.
def score_synthetic_samples(
    scorer: MixtureScorer, classes: Sequence[Components], clustering: Clustering
) -> np.ndarray:
    """Returns the in-distribution scores of `_draw_synthetic_samples`."""
    scores = scorer.head.compute_scores(_draw_synthetic_samples(classes, clustering), numpy_backend)
    return scorer.compute_in_distribution_scores(scores, numpy_backend)


def _draw_synthetic_samples(classes: Sequence[Components], clustering: Clustering) -> np.ndarray:
    """Returns [samples, features], balanced over the classes and deterministic."""
    generator = np.random.default_rng(0)
    feature_count = clustering.feature_count
    sample_count = min(_MAX_SYNTHETIC_SAMPLES, _MAX_SYNTHETIC_VALUES // feature_count)
    components = [component for class_components in classes for component in class_components]
    class_counts = [sum(c.sample_count for c in class_components) for class_components in classes]
    class_fractions = np.array([component.sample_count for component in components])
    class_fractions = class_fractions / np.repeat(class_counts, list(map(len, classes)))
    pooled = pool_moments(components)
    residual_dof = max(pooled.sample_count - len(components), 1)
    center = class_fractions @ np.array([component.mean for component in components]) / len(classes)
    variances = np.sum([c.sum_squared_deviations for c in components], axis=0) / residual_dof
    squared_weights = np.square(clustering.compute_feature_weights(pooled), dtype=float)

    def draw_noise(factors: np.ndarray, diagonal: np.ndarray, count: int) -> np.ndarray:
        """The covariance is factorsᵀ·factors, with its diagonal raised to `diagonal`."""
        residual_variances = np.maximum(diagonal - np.square(factors, dtype=float).sum(axis=0), 0)
        correlated = generator.standard_normal((count, len(factors)), np.float32) @ factors
        independent = generator.standard_normal((count, feature_count), np.float32)
        return correlated + independent * np.sqrt(residual_variances, dtype=np.float32)

    all_factors = np.concatenate([component.factors for component in components])
    pooled_factors = all_factors[generator.permutation(len(all_factors))[:_MAX_POOLED_FACTORS]]
    pooled_dof = residual_dof + _PRIOR_SAMPLES_PER_FEATURE * feature_count
    pooled_factors *= np.sqrt(len(all_factors) / max(len(pooled_factors), 1) / pooled_dof)
    samples = draw_noise(pooled_factors, variances, sample_count)
    if feature_count <= _MAX_FLOAT64_FEATURES:  # A table may have timestamps.
        samples = samples.astype(float)
    perturbations = generator.standard_normal((sample_count, 1))
    positions = (np.arange(sample_count) + 0.5) * len(classes) / sample_count
    component_indices = np.searchsorted(np.cumsum(class_fractions), positions)
    prior_count = _PRIOR_SAMPLES_PER_FACTOR * min(clustering.rank, feature_count / 4)
    for index in np.unique(component_indices):
        count, mean, squares, _, factors = components[index]
        rows = component_indices == index
        component_weight = (count - 1) / (count - 1 + prior_count)
        residuals = draw_noise(factors, squares, rows.sum()) / np.sqrt(max(count - 1, 1))
        residuals = (
            np.sqrt(component_weight) * residuals + np.sqrt(1 - component_weight) * samples[rows]
        )
        # The true mean is nearer to the center than one estimated from few samples.
        offset = mean - center
        squared_offset = np.square(offset) @ squared_weights or 1
        mean_shrinkage = min(variances @ squared_weights / count / squared_offset, 1)
        radii = np.sqrt(1 + (1 - mean_shrinkage) / count)
        radii = radii * np.exp(_LOG_RADIUS_MEAN + _LOG_RADIUS_DEVIATION * perturbations[rows])
        shrinkages = mean_shrinkage + _SHRINKAGE_DEVIATION * perturbations[rows]
        samples[rows] = mean - shrinkages * offset + radii * residuals
    return samples


def standardize_scores(scores: np.ndarray, synthetic_scores: np.ndarray) -> np.ndarray:
    return (scores - synthetic_scores.mean()) / (synthetic_scores.std() or 1)


def compute_quantiles(synthetic_scores: np.ndarray, calibration_scores: np.ndarray) -> np.ndarray:
    """Returns equally spaced quantiles of the in-distribution score, from 0 to 1, as float32.

    Args:
        synthetic_scores: [samples], under the current model.
        calibration_scores: `MixtureState.typicality_scores`.
    """
    standardized, sample_counts = calibration_scores.T
    real_scores = synthetic_scores.mean() + synthetic_scores.std() * standardized
    # A score from a much smaller model says little about this one.
    real_weights = np.square(sample_counts / sample_counts.max(initial=1))
    synthetic_weight = _SYNTHETIC_TOTAL_WEIGHT / len(synthetic_scores)
    scores = np.concatenate([synthetic_scores, real_scores])
    weights = np.concatenate([np.full(len(synthetic_scores), synthetic_weight), real_weights])
    order = np.argsort(scores)
    levels = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    quantiles = np.interp(np.linspace(0, 1, _INTERVAL_COUNT + 1), levels, scores[order])
    return quantiles.astype(np.float32)
