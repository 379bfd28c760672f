"""The additive statistics, cells, trees and calibration, against naive references."""

import lightgbm
import numpy as np
import pytest
import scipy.optimize
from scipy.special import log_softmax, softmax
from sklearn.metrics import roc_auc_score

from tfcl.backend import numpy_backend
from tfcl.data.schema import Schema
from tfcl.statistics import trees
from tfcl.statistics.basis import Basis, choose_knots, find_row_levels
from tfcl.statistics.calibration import MAX_ROWS, ScoredRows
from tfcl.statistics.cells import MIN_CELL_ROWS, Cells
from tfcl.statistics.clustering import Clustering
from tfcl.statistics.component_removal import remove_from_class
from tfcl.statistics.components import compute_moments, pool_moments
from tfcl.statistics.discriminant import RIDGE, DiscriminantStatistics
from tfcl.statistics.outliers import compute_outlier_bounds
from tfcl.statistics.probability_metrics import compute_auroc


def summarize_rows(x, y, weights):
    return DiscriminantStatistics.from_features(np.float32(x.T).copy(), y, weights, 3)


def compute_scatter(x, y, weights):
    means = np.array([np.average(x[y == k], 0, weights[y == k]) for k in range(3)])
    return means, (x - means[y]).T * weights @ (x - means[y])


@pytest.mark.parametrize("seed", range(4))
def test_discriminant_adds_and_subtracts_exactly(seed):
    rng = np.random.default_rng(seed)
    x, y, weights = rng.random((90, 5)), np.arange(90) % 3, rng.uniform(0.2, 3, 90)
    parts = [
        summarize_rows(x[rows], y[rows], weights[rows]) for rows in np.split(np.arange(90), [1, 40])
    ]
    total = parts[0].add(parts[1]).add(parts[2])
    for statistics, rows in ((total, slice(None)), (total.subtract(parts[2]), slice(40))):
        means, scatter = compute_scatter(x[rows], y[rows], weights[rows])
        np.testing.assert_allclose(statistics.means[0], means, atol=1e-5)
        np.testing.assert_allclose(statistics.scatters[0], scatter, atol=1e-4)
    joined = total.map_classes(np.array([1, 0, 1]), 3)
    expected = summarize_rows(x, np.array([1, 0, 1])[y], weights)
    np.testing.assert_allclose(joined.scatters, expected.scatters, atol=1e-4)


def test_discriminant_is_ridge_lda(rng):
    x, y, weights = rng.random((90, 5)), np.arange(90) % 3, np.ones(90)
    scales = np.array([1, 2, 0.5, 1, 0])
    kernels, biases = summarize_rows(x, y, weights).solve(scales)
    z = x * scales
    means, scatter = compute_scatter(z, y, weights)
    differences = z[:, None] - means
    distances = np.vecdot(
        differences @ np.linalg.inv((scatter + RIDGE * np.eye(5)) / 90), differences
    )
    np.testing.assert_allclose(
        softmax(x @ kernels[0] + biases[0], 1), softmax(-distances / 2, 1), atol=1e-5
    )


def test_feature_map_is_exact_for_coarser_or_outer_knots(rng):
    schema = Schema(("a", "b"), (None, ("p", "q")))
    x = np.column_stack([rng.uniform(0, 4, 50), rng.integers(2, size=50)])
    source = Basis(schema, np.array([[0.0, 1, 2, 3, 4]]), np.array([2, 3]))
    target = Basis(schema, np.array([[-5.0, 0, 2, 4, 9]]), np.array([3]))
    features, expected = (
        b.compute_features(x[:, :1], find_row_levels(x, schema)).T for b in (source, target)
    )
    matrix, offset = source.compute_feature_map(target, np.zeros(target.width))
    np.testing.assert_allclose(features @ matrix + offset, expected, atol=1e-6)


def test_knots_resolve_a_sparse_column_and_skip_a_lone_extreme(rng):
    values = np.concatenate([np.zeros(900), rng.uniform(1, 2, 100), [1e9, np.nan]])
    knots = choose_knots(values, np.ones(len(values)), 9)
    assert knots[0] == 0
    assert knots[-1] < 2
    assert len(np.unique(knots)) == 9


def test_outlier_bounds_exclude_a_frequent_sentinel_but_no_sparse_value(rng):
    x = np.column_stack(
        [rng.normal(size=60), np.arange(60) == 7, rng.random(60) * (np.arange(60) < 5)]
    )
    x[::3, 0] = -9999
    lower_bounds, upper_bounds = compute_outlier_bounds(x, None, has_similar_units=False)
    np.testing.assert_array_equal((x < lower_bounds) | (x > upper_bounds), x == -9999)


@pytest.mark.parametrize("batch_size", [1, 7, 100, 400])
def test_cells_keep_their_moments_and_budget(batch_size, rng):
    x = np.column_stack([rng.normal(size=(400, 2)), rng.random(400) < 0.3])
    cells = Cells.create_empty(3)
    for rows in np.split(x, range(batch_size, 400, batch_size)):
        cells = cells.add_rows(rows, np.ones(len(rows)), 2, max_count=30)
    assert 15 <= len(cells) <= 30
    assert cells.weights.min() >= MIN_CELL_ROWS
    np.testing.assert_allclose(cells.pool().means[0], x.mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(cells.pool().variances[0], x.var(axis=0), atol=1e-9)
    remaining = cells.subtract_rows(50 * x[:300], np.ones(300), 2)
    assert remaining.weights.sum() == pytest.approx(100)
    assert min(remaining.weights.min(), remaining.variances.min()) >= 0


@pytest.mark.parametrize("class_count", [2, 3])
def test_trees_predict_like_lightgbm(class_count, rng, monkeypatch):
    boosters = []
    train = lightgbm.train
    monkeypatch.setattr(
        lightgbm, "train", lambda *a, **k: boosters.append(train(*a, **k)) or boosters[0]
    )
    x = np.float32(rng.normal(size=(600, 3)))
    y = np.int32(x[:, 0] * x[:, 1] > 0) + (class_count > 2) * (x[:, 2] > 1)
    x[:60, 0] = np.nan
    x[-50:, 2] = np.nan  # Only in the rows that are not fitted.
    fitted = trees.Trees.fit((x[:500], y[:500], np.ones(500)), None)
    actual = softmax(fitted.compute_logits(x, numpy_backend) - fitted.biases, axis=1)
    np.testing.assert_allclose(
        actual[:, 1] if class_count == 2 else actual, boosters[0].predict(x), atol=1e-5
    )


def test_head_weights_minimize_the_penalized_log_loss(rng):
    y = np.arange(300) % 3
    scores = rng.normal(size=(300, 3, 3)) + np.eye(3)[y, :, None] * [1, 0.5, -1]
    rows = ScoredRows.from_scores(scores, scores[..., 0], y, np.ones(300))
    defaults = np.array([0.3, 0.3, 0.3, 1])

    def compute_loss(weights):
        log_loss = -log_softmax(scores @ weights[:3], axis=1)[np.arange(300), y].sum()
        return log_loss + 5 * np.square(weights - defaults).sum()

    expected = scipy.optimize.minimize(compute_loss, defaults, bounds=[(0, None)] * 4).x
    actual = rows.fit_weights(defaults, 10 * np.eye(4), np.full(3, 1 / 3))
    np.testing.assert_allclose(actual, expected, atol=0.02)
    assert actual[2] == pytest.approx(0, abs=1e-9)


def test_scored_rows_keep_a_class_that_gets_no_new_rows(rng):
    def score_class(class_id):
        scores = rng.normal(size=(500, 2, 1))
        return ScoredRows.from_scores(scores, scores[..., 0], np.full(500, class_id), np.ones(500))

    rows = score_class(0)
    for _ in range(20):
        rows = rows.append(score_class(1), age=500)
    assert len(rows) == MAX_ROWS
    assert np.count_nonzero(rows.class_ids[:, 0] == 0) > 100


def test_batched_component_update_equals_the_single_one(rng):
    clustering = Clustering(rank=4, has_uniform_units=False, feature_count=4)
    x = rng.normal(size=(330, 4)) * [1, 10, 100, 0]
    components = tuple(clustering.add_samples(None, rows) for rows in np.split(x[:300], 3))
    assignments = np.arange(30) % 3
    updated = clustering.add_to_full_rank(components, x[300:], assignments)
    for index, component in enumerate(components):
        expected = clustering.add_samples(component, x[300:][assignments == index])
        np.testing.assert_allclose(updated[index][1:4], expected[1:4], rtol=1e-9)
        scatters = [c.factors.T @ c.factors for c in (updated[index], expected)]
        np.testing.assert_allclose(*scatters, rtol=1e-3, atol=0.1)


def test_removal_keeps_the_exact_moments_of_the_class(rng):
    clustering = Clustering(rank=4, has_uniform_units=False, feature_count=6)
    x = rng.normal(size=(400, 6))
    x[300:] += 3
    components = clustering.update_class((), rng.permutation(x), max_count=4)
    remaining = pool_moments(remove_from_class(clustering, components, x[300:], np.ones(100)))
    expected = compute_moments(x[:300])[0]
    assert remaining.sample_count == pytest.approx(300)
    np.testing.assert_allclose(remaining[1:3], expected[1:3], rtol=1e-6)


def test_auroc_matches_scikit_learn(rng):
    probabilities = rng.multinomial(5, [1 / 3] * 3, size=200) / 5
    y = rng.integers(3, size=200)
    assert compute_auroc(probabilities, y) == pytest.approx(
        roc_auc_score(y, probabilities, multi_class="ovr")
    )
    assert compute_auroc(probabilities, 0 * y) is None
