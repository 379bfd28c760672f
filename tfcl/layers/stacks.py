"""Stacks of built-in Keras layers. Their names are the keys under which weights are stored."""

import math
from collections.abc import Sequence

import keras
from keras import layers

from tfcl.layers.pooling import apply_sliced_max_pool
from tfcl.training.devices import has_gpu


def build_fan_in_dense(
    input_size: int, units: int, name: str, activation: str | None = None, use_bias: bool = True
) -> layers.Dense:
    """Returns a built layer with PyTorch's initialization, uniform in ±1/√input_size."""
    limit = input_size**-0.5
    kernel_initializer = keras.initializers.RandomUniform(-limit, limit)
    bias_initializer = keras.initializers.RandomUniform(-limit, limit)
    layer = layers.Dense(
        units, activation, use_bias, kernel_initializer, bias_initializer, name=name
    )
    layer.build((None, input_size))
    return layer


def create_hidden_layers(widths: Sequence[int]) -> list[keras.Layer]:
    return [layers.Dense(width, "relu", name=f"hidden_{i}") for i, width in enumerate(widths)]


def create_convolutions(image_shape: Sequence[int], pooled: bool) -> list[keras.Layer]:
    """Returns layers that map a flattened image to a vector, with two strided convolutions.

    If `pooled` is true, 2x2 max pooling follows each convolution.
    """
    stack = [layers.Reshape(image_shape)]
    for index, filters in enumerate((32, 64)):
        stack.append(layers.Conv2D(filters, 3, 2, "same", activation="relu", name=f"conv_{index}"))
        stack += [_create_max_pooling()] * pooled
    return [*stack, layers.Flatten()]


def _create_max_pooling() -> keras.Layer:
    if has_gpu():  # On a GPU, XLA compiles the step.
        return layers.Lambda(lambda x: apply_sliced_max_pool(x, window=2, stride=2, padding="same"))
    return layers.MaxPool2D(padding="same")


def create_transposed_convolutions(image_shape: Sequence[int]) -> list[keras.Layer]:
    """Returns layers that map a vector to the logits of a flattened image."""
    height, width, channels = image_shape
    initial_shape = (-(-height // 4), -(-width // 4), 64)
    return [
        layers.Dense(math.prod(initial_shape), "relu", name="expand"),
        layers.Reshape(initial_shape),
        layers.Conv2DTranspose(64, 3, 2, "same", activation="relu", name="up_0"),
        layers.Conv2DTranspose(32, 3, 2, "same", activation="relu", name="up_1"),
        layers.Conv2DTranspose(channels, 5, 1, "same", name="pixels"),
        layers.Cropping2D(((0, -height % 4), (0, -width % 4))),
        layers.Flatten(),
    ]


def build_sequential(input_size: int, stack: Sequence[keras.Layer]) -> keras.Sequential:
    return keras.Sequential([keras.Input((input_size,)), *stack])
