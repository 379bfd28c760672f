"""Each closed-form method, fitted incrementally, equals its formula on all the data."""

import numpy as np
import pytest
from scipy.special import softmax

from tfcl import Learner
from tfcl.statistics.ridge import solve_ridge


@pytest.fixture
def data(rng):
    y = np.arange(90) % 3
    return np.float32(rng.random((90, 5)) + 0.2 * y[:, None]), y


def fit_incrementally(name, x, y, **options):
    learner = Learner(name, **options)
    for rows in (np.flatnonzero(y == 0)[:10], np.flatnonzero(y != 0), np.flatnonzero(y == 0)[10:]):
        learner.partial_fit(x[rows], y[rows])
    return learner


def test_slda_matches_batch_lda(data):
    x, y = data
    means = np.array([x[y == class_id].mean(0) for class_id in range(3)])
    pooled = np.cov((x - means[y]).T, bias=True)
    precision = np.linalg.inv(0.9 * pooled + 0.1 * pooled.trace() / 5 * np.eye(5))
    scores = x @ precision @ means.T - np.diag(means @ precision @ means.T) / 2
    actual = fit_incrementally("slda", x, y, shrinkage=0.1).predict_proba(x)
    np.testing.assert_allclose(actual, softmax(scores, 1), atol=1e-5)


def test_fecam_matches_batch_mahalanobis_distances(data):
    x, y = data
    sqrt_x = np.sqrt(x)
    is_diagonal = np.eye(5, dtype=bool)
    distances = []
    for class_id in range(3):
        covariance = np.cov(sqrt_x[y == class_id].T)
        covariance += np.where(
            is_diagonal, covariance[is_diagonal].mean(), covariance[~is_diagonal].mean()
        )
        variances = covariance[is_diagonal]
        correlation = covariance / np.sqrt(np.outer(variances, variances))
        mean = sqrt_x[y == class_id].mean(0)
        errors = sqrt_x / np.linalg.norm(sqrt_x, axis=1, keepdims=True) - mean / np.linalg.norm(
            mean
        )
        distances.append(np.diag(errors @ np.linalg.inv(correlation) @ errors.T))
    actual = fit_incrementally("fecam", x, y, shrinkage=1).predict_proba(x)
    np.testing.assert_allclose(actual, softmax(-np.array(distances).T / 2, 1), atol=1e-5)


def test_ranpac_matches_batch_ridge_regression(data):
    x, y = data
    method = fit_incrementally("ranpac", x, y, projections=20, ridge=2).method_
    hidden = np.maximum(x @ method.state.projection, 0).astype(float)
    kernel = np.linalg.solve(hidden.T @ hidden + 2 * np.eye(20), hidden.T @ np.eye(3)[y])
    np.testing.assert_allclose(method.state.kernel, kernel, atol=1e-4)


def test_solve_ridge_is_exact_with_fewer_samples_than_features(rng):
    hidden = np.maximum(rng.normal(size=(40, 30)) @ rng.normal(size=(30, 500)), 0)
    gram = hidden.T @ hidden
    targets = hidden.T @ np.eye(3)[np.arange(40) % 3]
    kernels = [np.linalg.solve(gram + ridge * np.eye(500), targets) for ridge in (1, 50)]
    actual = solve_ridge(np.float32(np.triu(gram)), np.float32(targets), (1, 50), sample_count=40)
    np.testing.assert_allclose(actual, np.hstack(kernels), atol=1e-5)
