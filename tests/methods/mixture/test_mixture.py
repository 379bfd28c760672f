import numpy as np
import pytest
import tensorflow as tf
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from tensorflow.python.ops import gen_math_ops

from tests.helpers import create_blobs
from tfcl import Learner, UserError
from tfcl.methods.mixture import estimator
from tfcl.statistics.probability_metrics import compute_calibration_error


def fit_in_batches(x, y, batch_size, **options):
    learner = Learner(**options)
    for start in range(0, len(y), batch_size):
        learner.partial_fit(x[start : start + batch_size], y[start : start + batch_size])
    return learner


def split_train_test(x, y):
    return train_test_split(x, y, test_size=0.4, random_state=0, stratify=y)


def count_state_bytes(learner):
    return sum(array.nbytes for array in learner.method_.get_state().values())


def test_one_class_per_task_reaches_the_minimum_accuracy(digits):
    learner = Learner()
    for label in (7, 2, 9, 0, 4, 1, 8, 3, 6, 5):
        task = digits.train.select_classes((label,))
        learner.partial_fit(task.x, task.y)
    assert learner.score(digits.test.x, digits.test.y) > 0.97
    assert learner.predict_proba(digits.test.x).max(axis=1).mean() > 0.9


def test_component_budget_is_enforced_with_new_known_and_excess_classes():
    learner = Learner(components=6, rank=2)
    for seed, labels in enumerate([[0], [1, 2], [0, 3], [4, 5], [6, 7]]):
        classes = learner.partial_fit(*create_blobs(labels, 200, seed=seed)).method_.state.classes
        assert 4 <= sum(map(len, classes)) <= max(6, len(learner.classes_))
    assert [components[0].sample_count for components in classes] == [400] + [200] * 7
    assert learner.score(*create_blobs(range(8), seed=9)) > 0.99


def test_five_sample_classes_are_accurate_among_large_classes(digits):
    large_task = digits.train.select_classes(range(6))
    learner = Learner().fit(large_task.x, large_task.y)
    for label in range(6, 10):
        small_task = digits.train.select_classes((label,))[::25][:5]
        learner.partial_fit(small_task.x, small_task.y)
    small_class_test = digits.test.select_classes(range(6, 10))
    assert learner.score(small_class_test.x, small_class_test.y) > 0.75
    assert learner.score(digits.test.x, digits.test.y) > 0.85


@pytest.mark.parametrize(
    "load_dataset", [datasets.load_wine, datasets.load_breast_cancer, datasets.load_digits]
)
def test_single_row_updates_are_accurate_and_calibrated(load_dataset):
    x, x_test, y, y_test = split_train_test(*load_dataset(return_X_y=True))
    incremental_learner = fit_in_batches(x, y, batch_size=1)
    batch_learner = fit_in_batches(x, y, batch_size=len(y))
    min_accuracy = max(0.94, batch_learner.score(x_test, y_test) - 0.02)
    assert incremental_learner.score(x_test, y_test) > min_accuracy
    confidence = incremental_learner.predict_proba(x_test).max(axis=1)
    is_correct = incremental_learner.predict(x_test) == y_test
    assert compute_calibration_error(confidence, is_correct) < 0.06


def test_class_learned_in_small_batches_gains_components(rng):
    angles = rng.uniform(0, 2 * np.pi, 1200)
    y = np.arange(1200) % 2
    cluster_angles = angles + y * np.pi / 4  # Eight clusters on a circle, of alternating classes.
    cluster_angles -= angles % (np.pi / 2)
    x = np.stack([np.cos(cluster_angles), np.sin(cluster_angles)], 1)
    x += rng.normal(0, 0.05, (1200, 2))
    learner = fit_in_batches(x[:1000], y[:1000], 4)
    assert min(map(len, learner.method_.state.classes)) >= 4
    assert learner.score(x[1000:], y[1000:]) > 0.95


def test_predictions_are_invariant_to_column_units_and_signs(rng):
    x, y = datasets.load_iris(return_X_y=True)
    x = np.column_stack([x, rng.normal(50_000, 10_000, len(y))])
    x[0, 0] = -1
    x, x_test, y, y_test = split_train_test(x, y)
    learner = Learner().fit(x, y)
    units = np.array([1e-4, -3, 1e3, 1, 1e-2])
    assert learner.score(x_test, y_test) > 0.94
    np.testing.assert_allclose(
        Learner().fit(x * units + 7 * units, y).predict_proba(x_test * units + 7 * units),
        learner.predict_proba(x_test),
        atol=0.01,
    )


def test_timestamp_does_not_dominate_the_other_columns(rng):
    x, y = datasets.load_digits(return_X_y=True)
    x, x_test, y, y_test = split_train_test(
        np.column_stack([scale(x), rng.uniform(1.6e9, 1.7e9, len(y))]), y
    )
    assert Learner().fit(x, y).score(x_test, y_test) > 0.97


def test_one_embedding_per_class_separates_two_classes(rng):
    centers = rng.normal(0, 0.7, (2, 300))
    x = centers[y := np.arange(202) % 2] + rng.normal(size=(202, 300))
    assert Learner().fit(x[:2], y[:2]).score(x[2:], y[2:]) > 0.97


@pytest.mark.parametrize(
    "batch_sizes",
    [[3], [1, 1, 1], [2, 1], [1, 2], [5], [1] * 9, [3, 2, 2], [1, 400], [300] + [1] * 20],
)
def test_samples_cannot_be_reconstructed_from_a_class_of_three_or_more(batch_sizes, rng):
    """The best linear combination of the stored vectors does not reconstruct any sample."""
    x = np.float32(rng.normal(size=(sum(batch_sizes), 2000)))
    learner = Learner()
    for rows in np.split(x, np.cumsum(batch_sizes)[:-1]):
        learner.partial_fit(rows, [0] * len(rows))
    assert_not_reconstructible(x, learner)


def assert_not_reconstructible(x, learner):
    """Asserts that over 0.3 of each sample's deviation is outside the factors' span."""
    for component in learner.method_.state.classes[0]:
        deviations = (x - component.mean).T
        projections = component.factors.T @ np.linalg.lstsq(component.factors.T, deviations)[0]
        residual_norms = np.linalg.norm(deviations - projections, axis=0)
        assert (residual_norms > 0.3 * np.linalg.norm(deviations, axis=0)).all()
    assert np.linalg.norm(learner.sample(30)[:, None] - x, axis=2).min() > 10


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("batch_count", [1, 2])
@pytest.mark.parametrize("distinct_count", [3, 5, 7, 10])
def test_duplicated_samples_cannot_be_reconstructed(distinct_count, batch_count, seed):
    x = np.float32(np.random.default_rng(seed).normal(size=(distinct_count, 2000)))
    learner = fit_in_batches(
        np.vstack([x, x]), np.zeros(2 * distinct_count), 2 * distinct_count // batch_count
    )
    assert_not_reconstructible(x, learner)


def test_outlier_does_not_affect_predictions():
    x, y = create_blobs(range(6), size=100)
    x[5] = -9999
    learner = Learner().fit(x, y)
    x_test, y_test = create_blobs(range(6), size=100, seed=1)
    assert learner.predict_proba(x_test)[np.arange(240), y_test].min() > 0.99


@pytest.mark.parametrize("columns", [slice(None), slice(0, None, 2)])
def test_outlier_in_a_separate_update_does_not_affect_predictions(columns):
    x, y = create_blobs(range(6), size=20)
    x[-1, columns] = -9999
    learner = Learner().fit(x[:-1], y[:-1]).partial_fit(x[-1:], y[-1:])
    x_test, y_test = create_blobs(range(6), size=20, seed=1)
    assert learner.predict_proba(x_test)[np.arange(240), y_test].min() > 0.9


@pytest.mark.parametrize(
    "compute_label",
    [
        lambda u, v: u + v > 0,
        lambda u, v: u * v > 0,
        lambda u, v: u**2 + v**2 > 1.4,
    ],
    ids=["means", "correlations", "variances"],
)
def test_noise_columns_cost_little_accuracy(compute_label, rng):
    x = rng.normal(size=(2000, 22))
    y = compute_label(x[:, 0], x[:, 1])
    assert Learner().fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) > 0.8


def test_jointly_informative_columns_are_selected(rng):
    y = np.arange(600) % 2
    shared_noise = 5 * rng.normal(size=600)
    correlated_x = np.column_stack([shared_noise + 3 * y, shared_noise])
    correlated_x += 0.3 * rng.normal(size=(600, 2))
    weak_x = rng.normal(size=(600, 200)) + 0.2 * y[:, None] + 2 * np.outer(y, np.arange(200) == 0)
    for x in (correlated_x, weak_x):
        assert len(Learner().fit(x, y).method_.scorer.head.feature_indices) == x.shape[1]


def test_state_size_is_proportional_to_the_data(rng):
    small, large = (Learner().fit(*create_blobs(range(count), 5, 32)) for count in (200, 2000))
    assert count_state_bytes(large) <= 10 * count_state_bytes(small) < 2000 * 5 * 32 * 4 * 2
    assert large.score(*create_blobs(range(0, 2000, 7), 1, 32, seed=1)) == 1
    images = rng.integers(0, 256, (20, 128, 128, 3), np.uint8)
    learner = Learner().fit(images, np.arange(20) % 2)
    assert count_state_bytes(learner) < 4 * images.size + 1000
    assert learner.predict(images).shape == (20,)


def test_whitening_too_many_features_is_rejected():
    with pytest.raises(UserError, match="whitens up to 5000"):
        Learner(whitening=1).fit(np.ones((2, 6000)), [0, 1])


@pytest.mark.parametrize("name", ["mixture", "ranpac"])
def test_export_is_accurate_with_ten_bit_float32_products(name, monkeypatch, tmp_path):
    """A GPU multiplies float32 matrices with a 10-bit mantissa, which an export cannot disable."""
    x, y = datasets.load_wine(return_X_y=True)
    options = {"projections": 500} if name == "ranpac" else {}
    learner = Learner(name, **options).fit(x[::2], y[::2])
    expected = learner.predict_proba(x)
    multiply = tf.raw_ops.MatMul
    product_dtypes = []

    def truncate_mantissa(tensor):
        if tensor.dtype != tf.float32:
            return tensor
        bits = tf.bitwise.bitwise_and(tf.bitcast(tensor, tf.int32), -(2**13))
        return tf.bitcast(bits, tf.float32)

    def multiply_truncated(a, b, name=None, **options):
        product_dtypes.append(a.dtype)
        return multiply(a=truncate_mantissa(a), b=truncate_mantissa(b), **options)

    monkeypatch.setattr(gen_math_ops, "mat_mul", multiply_truncated)
    learner.export(tmp_path / "export")  # The truncation is traced into the graph.
    exported = tf.saved_model.load(tmp_path / "export")
    outputs = exported.serve(np.float32(x))
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)
    assert product_dtypes


@pytest.mark.parametrize(
    ("feature_count", "scale", "shift"), [(1, 1, 0), (2, 1e-6, 0), (300, 1e6, 0), (40, 1, 1e4)]
)
def test_accuracy_at_any_scale_and_feature_count(feature_count, scale, shift):
    def create_samples(labels, seed):
        y = np.repeat(labels, 150)
        return (
            np.random.default_rng(seed).normal(8 * y[:, None] - 4, 1, (len(y), feature_count))
        ) * scale + shift, y

    learner = Learner().partial_fit(*create_samples([0, 1], 0)).partial_fit(*create_samples([2], 1))
    assert learner.score(*create_samples([0, 1, 2], 2)) > 0.99


def test_constant_data_and_single_samples():
    learner = Learner().partial_fit(np.zeros((3, 4)), [0, 0, 0]).partial_fit(np.ones((1, 4)), [1])
    assert learner.predict([[0, 0, 0, 0], [1, 1, 1, 1]]).tolist() == [0, 1]


def test_unknown_classes_have_low_likelihood():
    learner = Learner().partial_fit(*create_blobs([0, 1], 200))
    known, unknown = (
        learner.outputs(create_blobs(labels, seed=1)[0])["log_likelihood"]
        for labels in ([0, 1], [2])
    )
    assert unknown.max() < known.min()


def test_probabilities_are_calibrated_on_overlapping_classes(rng):
    def create_samples(label):
        return rng.normal(0.3 * label, 1, (1500, 20)), np.full(1500, label)

    learner = Learner()
    for label in range(3):
        learner.partial_fit(*create_samples(label))
    x, y = map(np.concatenate, zip(*map(create_samples, range(3)), strict=True))
    assert learner.predict_proba(x).max(axis=1).mean() == pytest.approx(
        learner.score(x, y), abs=0.05
    )


def test_large_class_is_fitted_in_chunks(monkeypatch):
    monkeypatch.setattr(estimator, "_CHUNK_VALUES", 1)
    x, y = create_blobs([0], 3000, size=201)
    ((component,),) = Learner(components=1).partial_fit(x, y).method_.state.classes
    assert component.sample_count == 3000
    np.testing.assert_allclose(component.mean, x.mean(0), atol=1e-4)


def test_interrupted_task_leaves_the_model_unchanged(monkeypatch):
    learner = Learner().fit(*create_blobs([0, 1]))
    x, _ = create_blobs([0, 1, 2])
    expected = learner.predict_proba(x)
    side_effects = iter([np.asarray])  # The second call raises StopIteration.
    monkeypatch.setattr(
        estimator.MixtureEstimator, "apply_power", lambda _, x: next(side_effects)(x)
    )
    with pytest.raises((StopIteration, RuntimeError)):
        learner.partial_fit(*create_blobs([0, 2], seed=3))
    np.testing.assert_array_equal(learner.predict_proba(x), expected)
