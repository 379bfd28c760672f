"""Components and the head derived from them, against naive formulas."""

import keras
import numpy as np
import pytest
from scipy.special import logsumexp

from tfcl.layers import LowRankMixture
from tfcl.methods.mixture.likelihood_head import derive_likelihood_head
from tfcl.statistics import components
from tfcl.statistics.clustering import Clustering, allocate_components
from tfcl.statistics.component_estimator import ComponentEstimator
from tfcl.statistics.components import merge_components, pool_moments, split_component
from tfcl.statistics.whitening import compute_whitener


def compute_scatter(x):
    return (x - x.mean(0)).T @ (x - x.mean(0))


@pytest.mark.parametrize("seed", range(10))
def test_adding_and_merging_preserve_the_moments(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(150, 5)) @ rng.normal(size=(5, 5)) * 10.0 ** rng.integers(-1, 2, 5) + 20
    estimator = ComponentEstimator(rank=5, has_uniform_units=False)
    split_indices = np.sort(rng.integers(50, 100, 2) + np.arange(2) * 20)
    a, b, c = np.split(x, split_indices)
    added = estimator.add_samples(estimator.add_samples(estimator.add_samples(None, a), b), c)
    parts = estimator.add_samples(None, a), estimator.add_samples(None, np.vstack([b, c]))
    deviations = np.sqrt(compute_scatter(x).diagonal())
    for actual in (added, estimator.merge_pair(*parts), merge_components(parts)):
        assert actual.sample_count == 150
        np.testing.assert_allclose(actual.mean, x.mean(0))
        np.testing.assert_allclose(actual.sum_squared_deviations, compute_scatter(x).diagonal())
        np.testing.assert_allclose(
            actual.sum_fourth_powers, ((x - x.mean(0)) ** 4).sum(0), rtol=0.15
        )
        error = actual.factors.T @ actual.factors - compute_scatter(x)
        assert np.abs(error / np.outer(deviations, deviations)).max() < 1e-4


@pytest.mark.parametrize("shape", [(60, 40), (400, 30), (400, 300)])
def test_factors_are_the_leading_eigenvectors(shape, rng):
    x = rng.normal(size=shape) * 0.8 ** np.arange(shape[1])
    factors = ComponentEstimator(rank=4, has_uniform_units=True).add_samples(None, x).factors
    eigenvalues, eigenvectors = np.linalg.eigh(compute_scatter(x))
    expected = eigenvectors[:, -4:] * eigenvalues[-4:] @ eigenvectors[:, -4:].T
    np.testing.assert_allclose(factors.T @ factors, expected, atol=1e-3 * eigenvalues[-1])


def test_splitting_preserves_the_pooled_moments(rng):
    estimator = ComponentEstimator(rank=4, has_uniform_units=True)
    component = estimator.add_samples(None, rng.normal(size=(80, 4)) * [5, 1, 1, 1])
    halves = split_component(component)
    assert abs(halves[0].mean[0] - halves[1].mean[0]) > 6
    pooled = pool_moments(halves)
    np.testing.assert_allclose(np.hstack(pooled[:3]), np.hstack(component[:3]))


def test_rare_and_common_indicators_have_the_same_scale(rng):
    x = 255.0 * (rng.random((4000, 2)) < [0.01, 0.1])
    actual = components.compute_feature_scales(components.compute_moments(x)[0])
    np.testing.assert_allclose(actual, 240, rtol=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_allocation_is_max_min_fair(seed):
    rng = np.random.default_rng(seed)
    requested_counts = rng.integers(1, 30, rng.integers(1, 12))
    budget = rng.integers(len(requested_counts), 150)
    allocated_counts = allocate_components(requested_counts, budget)
    assert allocated_counts.sum() == min(budget, requested_counts.sum())
    assert ((allocated_counts >= 1) & (allocated_counts <= requested_counts)).all()
    assert (
        allocated_counts[allocated_counts < requested_counts] >= allocated_counts.max() - 1
    ).all()


def test_whitening_inverts_the_shrunk_covariance(rng):
    rows = rng.normal(size=(30, 6)) @ rng.normal(size=(6, 6))
    pooled = rows.T @ rows / 30
    whitener, _ = compute_whitener([rows], np.square(rows).sum(0), 30, 0.4, 1.0)
    precision = np.linalg.inv(0.6 * pooled + 0.4 * pooled.trace() / 6 * np.eye(6))
    np.testing.assert_allclose(whitener @ whitener.T, precision * 6 / (precision @ pooled).trace())


def test_layer_matches_the_predictive_with_full_covariances(rng, tmp_path):
    clustering = Clustering(rank=3, has_uniform_units=False, feature_count=6)
    samples = [rng.normal(index, 1 + index, (count, 6)) for index, count in enumerate((1, 5, 120))]
    classes = [
        clustering.update_class((), x, max_count)
        for x, max_count in zip(samples, (1, 1, 2), strict=True)
    ]
    head, _ = derive_likelihood_head(classes, clustering, noise=0.5)
    x = np.float32(rng.normal(1, 2, (7, 6)))
    z = (x - head.origin) @ head.whitener
    gains = np.square(head.whitener).sum(1)

    def compute_class_score(class_components):
        energies = []
        for sample_count, mean, sum_squared_deviations, _, factors in class_components:
            rows = factors @ head.whitener
            deviation = (x - mean) @ head.whitener
            weight = (
                4
                + 0.5 * sample_count
                + (sum_squared_deviations - np.square(factors).sum(0)) @ gains / 6
            )
            covariance = np.eye(6) + rows.T @ rows / weight
            distance = np.diag(deviation @ np.linalg.inv(covariance) @ deviation.T) + 6e-5
            prior = (
                np.log(sample_count / sum(c.sample_count for c in class_components))
                - np.linalg.slogdet(covariance)[1] / 2
            )
            energies.append(
                prior
                - head.degrees_of_freedom * np.log(distance / (1 + 1 / sample_count) ** 0.9) / 2
            )
        return logsumexp(energies, 0) / head.degrees_of_freedom

    # The submodels are weighted by the feature count and the mean sample count of a component.
    merged_weight = 6 / (6 + 126 / 4)
    expected = [
        (1 - merged_weight) * compute_class_score(class_components)
        + merged_weight * compute_class_score([merge_components(class_components)])
        for class_components in classes
    ]
    expected += head.class_directions @ z.T / np.linalg.norm(z, axis=1)

    keras.Sequential([keras.Input((6,)), LowRankMixture.holding(head)]).save(tmp_path / "a.keras")
    actual = keras.saving.load_model(tmp_path / "a.keras")(x)
    np.testing.assert_allclose(actual, np.transpose(expected), atol=1e-4)
