"""Local features that need no training (Coates, Ng and Lee, 2011; Saxe et al., 2011)."""

import keras
import numpy as np
from keras import layers

from tfcl.data.samples import Shape

_FILTER_COUNT = 32
_KERNEL_SIZE = 5
_GRID_SIZE = 7  # Images are divided into this many cells per axis, and pooled over 2x2 cells.


def build_patch_extractor(shape: Shape, seed: int) -> keras.Model:
    """Returns a model of random convolutional features for images of `shape`.

    It applies a signed square root, random filters and their negations, ReLU, overlapping average
    pooling and another square root. The filters have zero mean and unit norm. A 28x28 image gives
    2,304 features.
    """
    filters = np.random.default_rng(seed).standard_normal(
        (_KERNEL_SIZE, _KERNEL_SIZE, shape[2], _FILTER_COUNT)
    )
    filters -= filters.mean(axis=(0, 1, 2))
    filters /= np.sqrt(np.square(filters).sum(axis=(0, 1, 2)))
    strides = [max(1, length // _GRID_SIZE) for length in shape[:2]]
    pool_size = [min(2 * stride, length) for stride, length in zip(strides, shape, strict=False)]

    inputs = keras.Input(shape)
    convolution = layers.Conv2D(
        2 * _FILTER_COUNT, _KERNEL_SIZE, padding="same", activation="relu", use_bias=False
    )
    x = convolution(keras.ops.sign(inputs) * keras.ops.sqrt(keras.ops.abs(inputs)))
    convolution.kernel.assign(np.concatenate([filters, -filters], axis=3))
    pooled = layers.AveragePooling2D(pool_size, strides)(x)
    return keras.Model(inputs, layers.Flatten()(keras.ops.sqrt(pooled)), name="patches")
