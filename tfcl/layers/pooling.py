"""Max pooling whose gradient is deterministic on a GPU."""

import functools
import math

import tensorflow as tf

Padding = list[tuple[int, int]]  # Before and after, for the height and for the width.


def compute_same_padding(spatial_shape: tuple[int, ...], window: int, stride: int) -> Padding:
    """Returns TensorFlow's "same" padding for a feature map of `spatial_shape` (height, width)."""
    totals = (
        max((math.ceil(length / stride) - 1) * stride + window - length, 0)
        for length in spatial_shape
    )
    return [(total // 2, total - total // 2) for total in totals]


def apply_sliced_max_pool(x: tf.Tensor, window: int, stride: int, padding: str) -> tf.Tensor:
    """Max-pools [batch, height, width, channels] by taking the maximum of shifted slices.

    XLA rejects the gradient of the built-in operation when determinism is enabled.
    """
    if padding == "same":
        pad_widths = compute_same_padding(x.shape[1:3], window, stride)
        x = tf.pad(x, [(0, 0), *pad_widths, (0, 0)], constant_values=x.dtype.min)
    row_count, column_count = (length - window + 1 for length in x.shape[1:3])
    slices = (
        x[:, top : top + row_count : stride, left : left + column_count : stride]
        for top in range(window)
        for left in range(window)
    )
    return functools.reduce(tf.maximum, slices)
