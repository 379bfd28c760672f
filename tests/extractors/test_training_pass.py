"""Compares `run_training_pass` with the built-in Keras layers whose weights it reads."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfcl.common.seeds import seed_initializers
from tfcl.extractors.options import ExtractorOptions
from tfcl.extractors.resnets import create_resnet_recipe
from tfcl.extractors.supcon import create_compact_recipe, create_supcon_recipe
from tfcl.extractors.training_pass import run_training_pass, update_moving_averages
from tfcl.layers.pooling import apply_sliced_max_pool


def compute_pass_results(network, forward, images):
    """Returns the flat outputs, gradients and moving averages of a pass, and restores the state."""
    initial_values = [variable.numpy() for variable in network.non_trainable_variables]
    with tf.GradientTape() as tape:
        outputs = forward(tf.constant(images))
        loss = tf.reduce_sum(
            outputs * np.float32(np.random.default_rng(1).normal(size=outputs.shape))
        )
    parts = (
        [outputs],
        tape.gradient(loss, network.trainable_variables),
        network.non_trainable_variables,
    )
    flat = [np.concatenate([np.zeros(0), *(np.ravel(value) for value in part)]) for part in parts]
    for variable, value in zip(network.non_trainable_variables, initial_values, strict=True):
        variable.assign(value)
    return flat


def compute_relative_errors(network, images, **options):
    def run_optimized_pass(x):
        outputs, moments = run_training_pass(network, x, **options)
        update_moving_averages(network, moments)
        return outputs

    expected_results = compute_pass_results(network, lambda x: network(x, training=True), images)
    actual_results = compute_pass_results(network, run_optimized_pass, images)
    return [
        np.linalg.norm(expected - actual) / (np.linalg.norm(expected) or 1)
        for expected, actual in zip(expected_results, actual_results, strict=True)
    ]


RECIPE_FACTORIES = {
    "supcon": create_supcon_recipe,
    "supcon_small": lambda images: create_compact_recipe(images, ()),
    "resnet32": lambda images: create_resnet_recipe(
        ExtractorOptions(extractor="resnet32"), images, 5
    ),
    "resnet18": lambda images: create_resnet_recipe(
        ExtractorOptions(extractor="resnet18"), images, 5
    ),
}


@pytest.mark.parametrize("name", RECIPE_FACTORIES)
def test_whole_networks_match_builtin_keras_layers(name, rng):
    images = np.float32(rng.integers(0, 256, (16, 32, 30, 3)))
    with seed_initializers(0):
        network = RECIPE_FACTORIES[name](images).network
        output_error, gradient_error, average_error = compute_relative_errors(network, images)
    assert max(output_error, average_error) < 1e-3
    assert gradient_error < 0.05  # Rounding flips a few ReLUs. The single-layer tolerance is 1e-5.


@pytest.mark.parametrize("seed", range(24))
def test_random_convolution_with_batch_norm_matches_keras(seed):
    rng = np.random.default_rng(seed)
    images = np.float32(rng.normal(size=(5, *rng.integers(1, 6, 2), 3)))
    kernel_size = int(rng.choice([1, 3, 7]))
    stride = int(rng.integers(1, 3))
    has_explicit_padding = seed % 2 == 1
    x = inputs = keras.Input(images.shape[1:])
    x = layers.ZeroPadding2D(kernel_size // 2)(x) if has_explicit_padding else x
    x = layers.Conv2D(
        4, kernel_size, stride, "valid" if has_explicit_padding else "same", bias_initializer="ones"
    )(x)
    network = keras.Model(inputs, layers.BatchNormalization()(x))
    assert max(compute_relative_errors(network, images)) < 1e-5


def test_bfloat16_error_is_bounded(rng):
    images = np.float32(rng.integers(0, 256, (16, 8, 8, 3)))
    with seed_initializers(0):
        output_error, _, average_error = compute_relative_errors(
            create_compact_recipe(images, ()).network, images, dtype="bfloat16"
        )
    assert 0 < output_error < 0.1
    assert average_error < 0.01


@pytest.mark.parametrize(
    "arguments", [(2, 2, "same"), (3, 2, "same"), (3, 2, "valid"), (1, 2, "valid")]
)
def test_sliced_max_pool_matches_keras_values_and_gradients(arguments, rng):
    x = tf.constant(rng.integers(-3, 3, (2, 7, 6, 3)), tf.float32)  # With many ties.
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        actual = apply_sliced_max_pool(x, *arguments)
        expected = layers.MaxPool2D(*arguments)(x)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(tape.gradient(actual, x), tape.gradient(expected, x))
