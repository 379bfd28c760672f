import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.textbook import TextbookAR
from tfcl import layers
from tfcl.layers.annealing import FINAL_SIGMA


def build_layer(layer, input_size):
    layer.build((None, input_size))
    return layer


@pytest.mark.parametrize("learn_all", [False, True])
@pytest.mark.parametrize("sigma", [1.5, 0.3, None])
@pytest.mark.parametrize("has_gpu", [False, True])
def test_closed_form_steps_match_the_autodiff_reference(
    sigma, learn_all, has_gpu, simulate_gpu, rng
):
    if has_gpu:
        simulate_gpu()
    mixture = build_layer(layers.GaussianMixture(16, learn_all, learn_all), 5)
    mixture.offsets.assign(rng.random((16, 5)))
    mixture.move_origin(tf.fill([5], 0.4))
    readout = build_layer(layers.Readout(3), 16)
    textbook = TextbookAR(mixture.means, readout.kernel.numpy(), learn_all)
    for _ in range(4):
        x = tf.constant(rng.random((20, 5)) * 2, tf.float32)
        y = tf.constant(rng.integers(3, size=20))
        expected = textbook.step(x, y, sigma or 0.01, 0.02, 0.1)
        objective, scores = mixture.apply_gradient_step(x, 0.02, sigma)
        readout.apply_gradient_step(tf.nn.softmax(scores, axis=0), y, 0.1)
        assert float(objective) == pytest.approx(float(expected), abs=1e-4)
    np.testing.assert_allclose(mixture.means, textbook.means, atol=1e-5)
    np.testing.assert_allclose(readout.kernel, textbook.kernel, atol=1e-5)
    np.testing.assert_allclose(mixture.logits, textbook.logits, atol=1e-6)
    np.testing.assert_allclose(
        tf.broadcast_to(mixture.sqrt_precisions, (16, 5)), textbook.sqrt_precisions, atol=1e-5
    )


def test_scores_are_exact_far_from_the_origin(rng):
    mixture = build_layer(layers.GaussianMixture(4), 50)
    mixture.offsets.assign(1000 + rng.random((4, 50)))
    x = np.float32(1000 + rng.random((3, 50)))
    distances = np.square(np.float64(x)[:, None] - mixture.means.numpy()).sum(2)
    np.testing.assert_allclose(
        mixture(x), np.log(1 / 4) + 25 * np.log(20) - 10 * distances, atol=1e-3
    )


def run_annealing(objective, budget, window=5):
    control = layers.AnnealingControl(window)
    control.build(())
    control.restart(0.02, budget)
    step = tf.function(control)
    sigmas = []
    while not control.is_finished:
        sigmas.append(float(step(tf.constant(objective(len(sigmas)), tf.float32))))
    return np.array(sigmas)


def test_annealing_with_a_rising_objective_uses_exactly_its_budget():
    sigmas = run_annealing(float, budget=600)
    assert len(sigmas) == 600
    assert sigmas[38] == pytest.approx(0.02)
    assert sigmas[-1] <= FINAL_SIGMA


def test_constant_objective_reduces_sigma_every_second_window():
    sigmas = run_annealing(lambda step: 1.0, budget=10**6)
    assert (np.flatnonzero(np.diff(sigmas)) + 2).tolist()[:3] == [15, 25, 35]


def test_annealing_finishes_with_a_budget_of_one_step():
    assert run_annealing(float, budget=1)[-1] <= FINAL_SIGMA


def test_layers_round_trip_through_a_saved_functional_model(rng, tmp_path):
    x = keras.Input((16,))
    labels = keras.Input((3,))
    latent = layers.ConditionalEncoder((8,), 2, (4, 4, 1))(x, labels)
    decoded = layers.ConditionalDecoder((8,), (4, 4, 1), True)(latent[0], labels)
    gated = layers.ContextGate(3, 0.5)(layers.GatedDense(5, "relu")(x), labels)
    class_scores = layers.Readout(3)(keras.layers.Softmax()(layers.GaussianMixture(4, True)(x)))
    outputs = [
        decoded,
        gated,
        class_scores,
        layers.ClassPrior(3)(x, labels),
        layers.LowRankMixture(component_count=2, direction_count=2, class_count=2)(x),
    ]
    model = keras.Model([x, labels], outputs)
    model.save(tmp_path / "model.keras")
    inputs = [np.float32(rng.random((2, 16))), np.eye(3, dtype=np.float32)[:2]]
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    for expected, actual in zip(model(inputs), loaded_model(inputs), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(actual, expected)
