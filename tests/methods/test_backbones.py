"""Networks that are trained end to end: backbones, augmentation, optimizers and training mode."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfcl
from tests.helpers import SMALL, create_blobs, create_method, create_task
from tfcl import Learner, UserError
from tfcl.methods import METHODS, backbones
from tfcl.methods.classifier import Classifier
from tfcl.methods.options import ClassifierOptions
from tfcl.testing import (
    MethodFixture,
    check_layers_run_in_training_mode,
    check_loaded_model_resumes_exactly,
)
from tfcl.training.optimizers import SGD

BACKBONE = {"backbone": "resnet18_slim", "augment": "shift,flip", "batch_size": 16}


def create_colored_images(class_ids, seed=0):
    y = np.repeat(class_ids, 16)
    noise = np.random.default_rng(seed).normal(0, 20, (len(y), 12, 12, 3))
    return (noise + 60 + 130 * np.eye(3)[y, None, None]).clip(0, 255).astype(np.uint8), y


@pytest.fixture
def shrink_backbone(monkeypatch):
    monkeypatch.setitem(backbones.BACKBONES, "resnet18_slim", ((8,), 1))


@pytest.mark.parametrize(
    ("name", "expected"), [("resnet18", 11_173_962), ("resnet18_slim", 1_094_750)]
)
def test_backbone_has_the_published_parameter_count(name, expected):
    backbone = backbones.Backbone(name, (32, 32, 3))
    head_size = 10 * backbone.network.output_shape[1] + 10
    assert sum(np.prod(w.shape) for w in backbone.trainable_weights) + head_size == expected


@pytest.mark.parametrize("name", ["er", "derpp", "er_ace", "agem", "icarl", "ewc", "si", "lwf"])
def test_method_trains_a_backbone_and_its_batch_norms(name, shrink_backbone):
    learner = Learner(name, **BACKBONE, learning_rate=0.02, iterations=60)
    assert (
        learner.fit(*create_colored_images([0, 1])).score(*create_colored_images([0, 1], 1)) > 0.9
    )
    x, y = create_colored_images([0, 1, 2], seed=1)
    learner.partial_fit(*create_colored_images([2]))
    if name in ("er", "derpp", "er_ace", "icarl"):
        assert learner.score(x, y) > 0.9
    state = learner.method_.get_state()
    assert all(np.any(value) for key, value in state.items() if key.endswith("moving_mean"))


def test_backbone_resumes_exactly_and_is_exported(shrink_backbone, tmp_path):
    options = {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 1e-3, "schedule": "cosine"}
    learner = Learner("er", **BACKBONE, **options, learning_rate=0.1, iterations=5)
    learner.fit(*create_colored_images([0, 1])).save(tmp_path / "model")
    x, y = create_colored_images([2])
    expected = learner.partial_fit(x, y).predict_proba(x)
    loaded = Learner.load(tmp_path / "model").partial_fit(x, y)
    np.testing.assert_array_equal(loaded.predict_proba(x), expected)
    loaded.export(tmp_path / "export")
    exported = tf.saved_model.load(tmp_path / "export")
    outputs = exported.serve(np.float32(x))
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)
    first_task, second_task = learner.tasks
    assert 0 == second_task["compile_seconds"] < first_task["compile_seconds"]


def test_new_and_replayed_samples_get_fresh_augmentations_in_every_step(monkeypatch):
    batches = []
    monkeypatch.setattr(Classifier, "make_network", lambda self: create_recording_network(self))

    def create_recording_network(method):
        def record(x):
            tf.numpy_function(lambda x: batches.append(x.copy()), [x], [])
            return x

        layers = [keras.layers.Lambda(record, (108,)), keras.layers.Reshape((6, 6, 3))]
        layers += [keras.layers.Conv2D(method.capacity, 6), keras.layers.Flatten()]
        return keras.Sequential([keras.Input((108,)), *layers])

    image = np.random.default_rng(0).integers(1, 256, (1, 6, 6, 3))
    Learner("er_ace", augment="shift", batch_size=2, iterations=8).fit(image, [0])
    for rows in np.transpose(batches, (1, 0, 2)):  # The new sample, then the replayed one.
        assert len(np.unique(rows, axis=0)) > 5
    assert not np.array_equal(*np.transpose(batches, (1, 0, 2)))


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", np.ones(10)),
        ("cosine", (1 + np.cos(np.pi * np.arange(10) / 10)) / 2),
        ("step", [1] * 7 + [0.1] * 2 + [0.01]),
    ],
)
def test_sgd_matches_numpy_in_each_task(schedule, factors):
    weight = keras.Variable(np.float32([1, -2]))
    optimizer = SGD({"weight": weight}, 0.05, 0.1, schedule, momentum_factor=0.5)
    expected = np.array([1.0, -2])
    velocity = 0
    for _ in range(2):
        optimizer.start_schedule(10)
        for factor in factors:
            optimizer.minimize(lambda: tf.reduce_sum(weight**2))
            velocity = 0.5 * velocity + 2 * expected + 0.1 * expected
            expected = expected - 0.05 * factor * velocity
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-4)


def test_estimated_fisher_information_approaches_the_exact_one(rng):
    method = create_method("ewc", known=(0, 3), hidden=(5,))
    task = create_task(rng.normal(size=(1000, 6)), np.zeros(1000))
    estimate = method.estimate_fisher(task)
    for name, expected in method.compute_fisher(task.x).items():
        assert np.linalg.norm(estimate[name] - expected) < 0.2 * np.linalg.norm(expected)


def test_backbone_is_rejected_where_it_would_be_ignored():
    with pytest.raises(UserError, match=r"backbone is for sft, .* not for mixture"):
        Learner(backbone="resnet18")
    with pytest.raises(UserError, match="--augment needs images"):
        Learner("er", augment="flip").fit(*create_blobs("ab"))


class RegularizedNetwork(Classifier):
    def make_network(self):
        layers = [keras.layers.Dense(16), keras.layers.BatchNormalization(momentum=0.9)]
        layers += [keras.layers.Dropout(0.2), keras.layers.Dense(self.capacity)]
        return keras.Sequential([keras.Input((self.size,)), *layers])


class NetworkInInferenceMode(RegularizedNetwork):
    def step(self, key, x, y, weights):
        return self.optimizer.minimize(lambda: tf.reduce_mean(self.losses(x, y, self.network(x))))


def create_plugin_fixture(method_type, directory, monkeypatch):
    monkeypatch.setitem(METHODS, "plugin", None)
    tfcl.register("plugin", method_type, ClassifierOptions)
    return MethodFixture("plugin", directory, **SMALL)


def test_plugin_with_batch_norm_and_dropout_trains_and_resumes(tmp_path, monkeypatch):
    fixture = create_plugin_fixture(RegularizedNetwork, tmp_path, monkeypatch)
    check_layers_run_in_training_mode(fixture)
    check_loaded_model_resumes_exactly(fixture)
    with pytest.raises(UserError, match="ignores --backbone"):
        Learner("plugin", backbone="resnet32").fit(*create_colored_images([0, 1]))


def test_conformance_suite_finds_a_network_that_is_never_in_training_mode(tmp_path, monkeypatch):
    fixture = create_plugin_fixture(NetworkInInferenceMode, tmp_path, monkeypatch)
    with pytest.raises(AssertionError, match="training=True"):
        check_layers_run_in_training_mode(fixture)


def test_plugin_with_a_keras_hub_backbone_is_saved(tmp_path, monkeypatch):
    import keras_hub

    class HubNetwork(Classifier):
        def make_network(self):
            backbone = keras_hub.models.ViTBackbone(self.shape, 6, 2, 2, 8, 8)
            layers = [keras.layers.Reshape(self.shape), backbone, keras.layers.Flatten()]
            head = keras.layers.Dense(self.capacity)
            return keras.Sequential([keras.Input((self.size,)), *layers, head])

    monkeypatch.setitem(METHODS, "plugin", None)
    tfcl.register("plugin", HubNetwork, ClassifierOptions)
    x, y = create_colored_images([0, 1])
    Learner("plugin", learning_rate=0.01, batch_size=16, iterations=40).fit(x, y).save(
        tmp_path / "m"
    )
    assert Learner.load(tmp_path / "m").score(x, y) > 0.9


def test_networks_standardize_vectors_unless_told_otherwise():
    x, y = create_blobs("ab")
    default, unit_range, unscaled = (
        Learner("er", hidden=(4,), iterations=1, unit_range=value).fit(x, y).transform(x)
        for value in (None, True, False)
    )
    np.testing.assert_allclose([default.mean(), default.std()], [0, 1], atol=1e-5)
    np.testing.assert_allclose([unit_range.min(), unit_range.max()], [0, 1], atol=1e-6)
    np.testing.assert_array_equal(unscaled, x)
