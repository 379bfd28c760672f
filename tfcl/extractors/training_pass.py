"""A Keras network's forward pass for training, with the same mathematics in faster operations.

The network consists of built-in layers, so a saved model does not depend on this module. The pass
traverses the network's graph and reads its weights. It changes no state, so it can be compiled
under any distribution strategy.
"""

import functools
import itertools
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import layers

from tfcl.layers.pooling import Padding, apply_sliced_max_pool, compute_same_padding


class Moments(NamedTuple):
    """The per-channel moments of a batch norm's input."""

    mean: tf.Tensor
    variance: tf.Tensor


def list_batch_norms(network: keras.Model) -> list[layers.BatchNormalization]:
    return [layer for layer in network.layers if isinstance(layer, layers.BatchNormalization)]


def run_training_pass(
    network: keras.Model, images: tf.Tensor, dtype: str = "float32", uses_xla: bool = False
) -> tuple[tf.Tensor, list[Moments]]:
    """Returns `network(images, training=True)` as float32, and each batch norm's moments.

    Args:
        network: A functional model without nested models, whose kernels and strides are square.
        images: A batch of fixed shape.
        dtype: The data type of convolutions and their feature maps. Weights stay float32.
        uses_xla: Whether XLA will compile the pass.
    """
    producers = {id(layer.output): layer for layer in network.layers}
    moments: dict[keras.Layer, Moments] = {}

    def get_input_layers(layer: keras.Layer) -> list[keras.Layer]:
        return [producers[id(tensor)] for tensor in tf.nest.flatten(layer.input)]

    @functools.cache
    def compute_output(layer: keras.Layer) -> tf.Tensor:
        if isinstance(layer, layers.InputLayer):
            return images
        source, *other_sources = get_input_layers(layer)
        if isinstance(layer, layers.Conv2D):
            pad_widths = None
            if isinstance(source, layers.ZeroPadding2D):  # The convolution skips these zeros.
                pad_widths = list(source.padding)
                (source,) = get_input_layers(source)
            return _apply_convolution(layer, tf.cast(compute_output(source), dtype), pad_widths)
        x = compute_output(source)
        if isinstance(layer, layers.BatchNormalization):
            x, moments[layer] = _apply_batch_norm(layer, x)
            return x
        if isinstance(layer, layers.MaxPooling2D) and uses_xla:
            return apply_sliced_max_pool(x, layer.pool_size[0], layer.strides[0], layer.padding)
        if isinstance(layer, layers.Dense):
            return layer(tf.cast(x, tf.float32))
        # `call` preserves the input's dtype, whereas `__call__` would cast it to float32.
        return layer.call([x, *map(compute_output, other_sources)] if other_sources else x)

    outputs = tf.cast(compute_output(network.layers[-1]), tf.float32)
    return outputs, [moments[norm] for norm in list_batch_norms(network)]


def update_moving_averages(network: keras.Model, moments: list[Moments]) -> None:
    """Moves each batch norm's moving averages towards a batch's moments."""
    for norm, batch_moments in zip(list_batch_norms(network), moments, strict=True):
        averages = (norm.moving_mean, norm.moving_variance)
        for average, value in zip(averages, batch_moments, strict=True):
            average.assign(norm.momentum * average + (1 - norm.momentum) * value)


def _apply_batch_norm(norm: layers.BatchNormalization, x: tf.Tensor) -> tuple[tf.Tensor, Moments]:
    """Returns the normalized `x` and its moments.

    The forward and the backward pass are one fused operation each. Keras makes about twelve
    passes over the feature map.
    """
    y, mean, unbiased_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x, scale=norm.gamma.value, offset=norm.beta.value, mean=[], variance=[],
        epsilon=norm.epsilon,
    )  # fmt: skip
    value_count = x.shape[:3].num_elements()
    return y, Moments(mean, unbiased_variance * ((value_count - 1) / value_count))


def _apply_convolution(layer: layers.Conv2D, x: tf.Tensor, pad_widths: Padding | None) -> tf.Tensor:
    kernel = tf.cast(layer.kernel.value, x.dtype)
    stride = layer.strides[0]
    kernel_size = kernel.shape[0]
    height, width = x.shape[1:3]
    same_padding = compute_same_padding((height, width), kernel_size, stride)
    pad_widths = pad_widths or (same_padding if layer.padding == "same" else [(0, 0), (0, 0)])
    if kernel_size == 1 and pad_widths == same_padding:
        x = x if stride == 1 else x[:, ::stride, ::stride]
        y = tf.reshape(x, (-1, x.shape[3])) @ kernel[0, 0]
        return tf.reshape(_apply_bias_and_activation(layer, y), (*x.shape[:3], -1))
    if height * width < kernel_size**2:
        y = _convolve_small_map(x, kernel, stride, pad_widths)
    elif pad_widths == same_padding:  # oneDNN has no gradient for explicit padding.
        y = tf.nn.conv2d(x, kernel, stride, "SAME")
    else:
        y = tf.nn.conv2d(tf.pad(x, [(0, 0), *pad_widths, (0, 0)]), kernel, stride, "VALID")
    return _apply_bias_and_activation(layer, y)


def _apply_bias_and_activation(layer: layers.Conv2D, y: tf.Tensor) -> tf.Tensor:
    if layer.use_bias:
        y = tf.nn.bias_add(y, tf.cast(layer.bias.value, y.dtype))
    return layer.activation(y)


def _convolve_small_map(
    x: tf.Tensor, kernel: tf.Tensor, stride: int, pad_widths: Padding
) -> tf.Tensor:
    """Convolves with one matrix product from all input pixels to all output pixels.

    On a feature map smaller than the kernel, most taps multiply only padding. This skips them.
    """
    kernel_size = kernel.shape[0]
    batch_size, height, width, _ = x.shape
    taps = tf.unstack(tf.reshape(kernel, (-1, *kernel.shape[2:])))
    row_offsets, column_offsets = (
        range(-before, length + after - kernel_size + 1, stride)
        for length, (before, after) in zip((height, width), pad_widths, strict=True)
    )

    def get_tap(row: int, column: int) -> tf.Tensor:
        is_in_bounds = 0 <= row < kernel_size and 0 <= column < kernel_size
        return taps[row * kernel_size + column] if is_in_bounds else tf.zeros_like(taps[0])

    matrix = tf.concat(
        [
            tf.concat(
                [
                    get_tap(row - top, column - left)
                    for top in row_offsets
                    for left in column_offsets
                ],
                axis=1,
            )
            for row, column in itertools.product(range(height), range(width))
        ],
        axis=0,
    )
    y = tf.reshape(x, (batch_size, -1)) @ matrix
    return tf.reshape(y, (batch_size, len(row_offsets), len(column_offsets), -1))
