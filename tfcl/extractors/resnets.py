"""The second paper's extractors: ResNets (He et al., 2016) that classify the first classes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfcl.common.errors import UserError
from tfcl.extractors import augmentation
from tfcl.extractors.options import RESNETS, ExtractorOptions
from tfcl.extractors.pretraining import Recipe, build_standardization, create_one_cycle_schedule


def create_resnet_recipe(options: ExtractorOptions, images: np.ndarray, class_count: int) -> Recipe:
    """Returns a recipe whose features are the selected blocks' pooled, concatenated outputs."""
    name = options.extractor
    widths, blocks_per_stage = RESNETS[name]
    inputs = keras.Input(images.shape[1:])
    x = build_standardization(images)(inputs)
    if name == "resnet32":
        x = layers.ReLU()(apply_normalized_convolution(x, widths[0], 3, 1))
    else:
        x = layers.MaxPool2D(3, 2, "same")(
            layers.ReLU()(apply_normalized_convolution(x, widths[0], 7, 2))
        )
    block_outputs = apply_basic_blocks(x, widths, blocks_per_stage)
    logits = layers.Dense(class_count)(layers.GlobalAveragePooling2D()(block_outputs[-1]))
    block_numbers = options.extractor_blocks or (len(block_outputs),)
    features = [
        _pool_and_flatten(block_outputs[number - 1], options.extractor_pool)
        for number in block_numbers
    ]
    return Recipe(
        extractor=keras.Model(inputs, layers.Concatenate()(features), name=name),
        network=keras.Model(inputs, logits),
        augment=augmentation.compose_augmentations(
            augmentation.AUGMENTATIONS["shift"],
            augmentation.flip_images,
            augmentation.scale_brightness,
        ),
        loss=lambda logits, class_ids: tf.reduce_mean(
            tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(class_ids, class_count), logits)
        ),
        optimizer=_create_one_cycle_sgd,
        batch_size=128,
    )


def _pool_and_flatten(x: keras.KerasTensor, pooled_size: int | None) -> keras.KerasTensor:
    if pooled_size:
        height, width = x.shape[1:3]
        if height % pooled_size or width % pooled_size:
            raise UserError(
                f"--extractor_pool={pooled_size} must divide the {height}x{width} feature map."
            )
        x = layers.AveragePooling2D((height // pooled_size, width // pooled_size))(x)
    return layers.Flatten()(x)


def apply_normalized_convolution(
    x: keras.KerasTensor, width: int, kernel_size: int, stride: int, initializer: Any = "he_normal"
) -> keras.KerasTensor:
    x = layers.Conv2D(
        width, kernel_size, stride, "same", use_bias=False, kernel_initializer=initializer
    )(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def apply_basic_blocks(
    x: keras.KerasTensor,
    widths: Sequence[int],
    blocks_per_stage: int,
    initializer: Any = "he_normal",
) -> list[keras.KerasTensor]:
    """Returns the output of every residual block. Each stage but the first halves the size."""
    convolve = functools.partial(apply_normalized_convolution, initializer=initializer)
    outputs = []
    for (stage, width), block in itertools.product(enumerate(widths), range(blocks_per_stage)):
        stride = 2 if stage > 0 and block == 0 else 1
        residual = convolve(layers.ReLU()(convolve(x, width, 3, stride)), width, 3, 1)
        shortcut = x if stride == 1 else convolve(x, width, 1, stride)
        x = layers.ReLU()(layers.Add()([shortcut, residual]))
        outputs.append(x)
    return outputs


def _create_one_cycle_sgd(step_count: int) -> keras.Optimizer:
    schedule = create_one_cycle_schedule(0.1, step_count, warmup_steps=step_count // 5)
    # Keras applies weight decay outside the momentum, so 5e-3 acts as the standard 5e-4 inside it.
    return keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True, weight_decay=5e-3)
