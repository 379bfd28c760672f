import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import create_blobs
from tfcl import Learner, UserError
from tfcl.extractors.extractor import Extractor
from tfcl.methods.options import MethodOptions

SHORT_SCHEDULE = {"hidden": (8,), "iterations": 5}


def test_integer_and_float_pixels_agree_with_or_without_a_channel_axis(digits):
    x = digits.train.x * 15
    y = digits.train.y
    expected = Learner("slda").partial_fit(x, y).predict_proba(x)
    for variant in (x.astype(np.float64), x[..., 0].astype(np.int16)):
        learner = Learner("slda").partial_fit(variant, y)
        np.testing.assert_array_equal(learner.predict_proba(x), expected)


@pytest.mark.parametrize(
    ("unit_range", "statistics"), [(True, (np.min, np.max)), (None, (np.mean, np.std))]
)
def test_scaling_is_fixed_by_the_first_task(unit_range, statistics):
    x, y = create_blobs([0, 1])
    learner = Learner("sft", unit_range=unit_range, **SHORT_SCHEDULE).partial_fit(x, y)
    expected = learner.transform(x)
    assert [statistic(expected) for statistic in statistics] == pytest.approx([0, 1], abs=1e-5)
    np.testing.assert_array_equal(learner.partial_fit(3 * x, y + 2).transform(x), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[:, :5], y), "shape"),
        (lambda x, y: (x[:0], y[:0]), "empty"),
        (lambda x, y: (x, y[1:]), "labels"),
        (lambda x, y: (x[:, :0], y), "empty"),
        (lambda x, y: (x * 1j, y), "real numbers"),
        (lambda x, y: (x * np.nan, y), "NaN"),
        (lambda x, y: (x, np.full(len(y), "cat")), "numbers"),
        (lambda x, y: (x, np.full(len(y), "1_1")), "numbers"),
    ],
)
def test_rejected_task_leaves_the_model_unchanged(change, message):
    learner = Learner("slda").partial_fit(*create_blobs([0, 1]))
    x, y = create_blobs([2])
    expected = learner.predict_proba(x)
    with pytest.raises(UserError, match=message):
        learner.partial_fit(*change(x, y))
    np.testing.assert_array_equal(learner.predict_proba(x), expected)


def test_diverging_training_is_rolled_back():
    learner = Learner("sft", learning_rate=1e30, **SHORT_SCHEDULE).partial_fit(
        *create_blobs([0, 1])
    )
    x, y = create_blobs([2])
    expected = learner.predict_proba(x)
    with pytest.raises(UserError, match="non-finite"):
        learner.partial_fit(x, y)
    assert len(learner.tasks) == 1
    np.testing.assert_array_equal(learner.predict_proba(x), expected)


def test_repeated_task_is_learned_again():
    learner = Learner("slda")
    for _ in range(5):
        learner.partial_fit([[1.0, 2.0]], ["a"])
    assert learner.method_.get_state()["counts"][0] == len(learner.tasks) == 5


def test_vectors_of_any_magnitude_are_accepted(rng):
    learner = Learner("slda")
    for label, center in enumerate((5, 500, 0.01, 1e6)):
        learner.partial_fit(rng.normal(center, 0.001, (9, 3)), [label] * 9)
    assert learner.predict([[500] * 3, [1e6] * 3]).tolist() == [1, 3]


def test_counts_and_measurements_are_not_treated_as_pixels(rng):
    y = np.arange(100) % 2
    x_test = np.zeros((2, 64))
    x_test[0, :2] = (1, 0.5)
    x_test[1, 0] = 40
    for x in (rng.poisson(3, (100, 64)), rng.random((100, 64)), 5 * rng.random((100, 8, 8))):
        assert len(Learner("slda").fit(x, y).predict(x_test.reshape(2, *x.shape[1:]))) == 2


def test_boolean_labels_stay_booleans(tmp_path):
    x, y = create_blobs([True, False])
    Learner("slda").fit(x, y).partial_fit(x, y.astype(str)).save(tmp_path / "model")
    learner = Learner.load(tmp_path / "model")
    learner.export(tmp_path / "served")
    exported = tf.saved_model.load(tmp_path / "served")
    for actual in (learner.predict(x), exported.serve(x)["label"].numpy()):
        assert (actual.dtype, actual.tolist()) == (bool, y.tolist())


def test_extractor_instance_is_used_regardless_of_its_name(digits):
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten()])
    learner = Learner("slda", extractor=Extractor(model, (8, 8, 1), "supcon"))
    assert learner.fit(digits.train.x, digits.train.y).transform(digits.test.x).shape[1] == 64


def test_ensure_capacity_copies_weights_and_optimizer_state(monkeypatch):
    monkeypatch.setattr(MethodOptions, "initial_capacity", 2)
    method = Learner("er", **SHORT_SCHEDULE).partial_fit(*create_blobs([0, 1])).method_
    resized = method.ensure_capacity(5)
    assert resized.capacity == 8
    assert np.any(method.get_state()["adam.velocity.logits.kernel"])
    for name, value in method.get_state().items():
        np.testing.assert_array_equal(
            resized.get_state()[name][tuple(map(slice, value.shape))], value
        )


def test_different_seeds_give_different_models():
    x, y = create_blobs([0, 1])
    a, b = (
        Learner("sft", seed=seed, **SHORT_SCHEDULE).partial_fit(x, y).predict_proba(x)
        for seed in (0, 1)
    )
    assert not np.allclose(a, b)


@pytest.mark.parametrize("accepted_shape", [(8, 8), (8, 8, 1)])
@pytest.mark.parametrize("sample_shape", [(8, 8), (8, 8, 1)])
def test_custom_keras_extractor_is_saved_and_exported(
    accepted_shape, sample_shape, digits, tmp_path
):
    model = keras.Sequential(
        [keras.Input(accepted_shape), keras.layers.Reshape((8, 8, 1)), keras.layers.Conv2D(2, 3)]
    )
    x = digits.train.x[..., 0]
    learner = Learner("slda", extractor=model).partial_fit(
        x.reshape(-1, *sample_shape), digits.train.y
    )
    learner.save(tmp_path / "model")
    Learner.load(tmp_path / "model").export(tmp_path / "served")
    exported = tf.saved_model.load(tmp_path / "served")
    for batch in (x, x[..., None]):
        np.testing.assert_array_equal(
            exported.serve(np.float32(batch))["label"], learner.predict(x)
        )


def test_training_the_callers_extractor_does_not_change_the_learner():
    x, y = create_blobs([0, 1])
    normalization = keras.layers.Normalization()
    normalization.adapt(x)
    inputs = keras.Input((12,))
    inner = keras.Model(inputs, keras.layers.Dense(5)(inputs / 2))
    model = keras.Sequential(
        [keras.Input((12,)), normalization, keras.layers.Lambda(lambda x: 2 * x), inner]
    )
    model.compile("adam", "mse")
    model.train_on_batch(x, x[:, :5])
    expected = model(x)
    learner = Learner("slda", extractor=model).partial_fit(x, y)
    model.train_on_batch(x, x[:, :5])
    np.testing.assert_allclose(learner.transform(x), expected, atol=1e-5)


def test_export_keeps_user_files_of_the_previous_export(tmp_path):
    learner = Learner("slda").partial_fit(*create_blobs([0, 1]))
    learner.export(tmp_path / "served")
    user_paths = [
        tmp_path / "served" / name for name in ("assets/labels.txt", "assets.extra/warmup")
    ]
    for path in user_paths:
        path.write_text("user data")
    learner.partial_fit(*create_blobs([2])).export(tmp_path / "served")
    assert [path.read_text() for path in user_paths] == ["user data", "user data"]
    exported = tf.saved_model.load(tmp_path / "served")
    assert exported.classes().numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("shape", "training_scale", "query_scale"),
    [
        *[(shape, 15, 1 / 16) for shape in ((8, 8), (64,))],
        *[(shape, 15 / 255, 15) for shape in ((8, 8), (64,))],
        ((8, 8), 1, 1 / 16),
    ],
)
def test_pixels_in_other_units_are_rejected(shape, training_scale, query_scale, digits):
    x = digits.train.x.reshape(-1, *shape)
    y = digits.train.y
    learner = Learner("slda").partial_fit(x * training_scale, y)
    for call in (learner.predict, lambda x: learner.partial_fit(x, y)):
        with pytest.raises(UserError, match="same scale"):
            call(x * query_scale)


@pytest.mark.parametrize("brightness", [0, 0.001, 0.01])
def test_prediction_for_a_dark_image_is_independent_of_its_batch(brightness, digits):
    x = digits.train.x * 15
    learner = Learner("slda").fit(x, digits.train.y)
    pair = np.stack([x[0] * brightness, x[1]])
    np.testing.assert_allclose(learner.predict_proba(pair[:1])[0], learner.predict_proba(pair)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "mixtur"}, "Did you mean mixture"),
        ({"method": "ar", "component": 4}, "Did you mean components"),
        ({"method": "ar", "components": 10}, "square"),
        ({"method": "ar", "scenario": "balanced"}, "ar does not have"),
        ({"rank": 1.5}, "rank must be an integer"),
        ({"schedule_scale": 0}, "above 0"),
    ],
)
def test_error_names_the_invalid_setting(arguments, message):
    with pytest.raises(UserError, match=message):
        Learner(**arguments)


def test_inputs_beyond_the_limits_are_rejected():
    with pytest.raises(UserError, match="limit"):
        Learner().partial_fit(np.ones((2, 2**18 + 1), np.uint8), [0, 1])
    with pytest.raises(UserError, match="limit"):
        Learner().partial_fit(np.ones((2**16 + 1, 1)), np.arange(2**16 + 1))
    with pytest.raises(UserError, match="limit"):
        Learner("fecam").partial_fit(np.ones((2, 20_000)), [0, 1])
