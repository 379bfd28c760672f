"""Extractors trained with the n-pairs loss (Sohn, 2016), a supervised contrastive one."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfcl.extractors import augmentation
from tfcl.extractors.pretraining import Recipe, build_standardization, create_one_cycle_schedule
from tfcl.extractors.resnets import apply_normalized_convolution
from tfcl.extractors.training_pass import list_batch_norms

TEMPERATURE = 0.05
_MIN_RESNET50_INPUT_SIZE = 32
# The widths of each stage's convolutions. Pooling halves the feature map between stages.
_COMPACT_STAGES = ((24,), (48, 48), (96, 96), (192, 192))
_COMPACT_MAX_SHIFT = 3
_AUGMENTATION_BY_SYMMETRY = {
    "flip": augmentation.flip_images,
    "invert": augmentation.invert_images,
    "rotate": augmentation.rotate_images,
    "brighten": augmentation.scale_brightness,
}


def create_supcon_recipe(images: np.ndarray) -> Recipe:
    """Returns Adiabatic Replay's recipe: ResNet-50 V2 (He et al., 2016), with 2048 features."""
    inputs = keras.Input(images.shape[1:])
    x = build_standardization(images)(inputs)
    if min(images.shape[1:3]) < _MIN_RESNET50_INPUT_SIZE:
        x = layers.Resizing(*np.maximum(images.shape[1:3], _MIN_RESNET50_INPUT_SIZE).tolist())(x)
    features = keras.applications.ResNet50V2(
        include_top=False, weights=None, input_tensor=x, pooling="avg"
    ).output
    network = keras.Model(inputs, layers.Dense(128, "relu")(layers.Dense(2048, "relu")(features)))
    for norm in list_batch_norms(network):
        norm.momentum = 0.9  # At 0.99 the moving averages lag behind in a short run.
    return Recipe(
        extractor=keras.Model(inputs, features, name="supcon"),
        network=network,
        augment=augmentation.compose_augmentations(
            augmentation.flip_images, augmentation.rotate_images
        ),
        loss=compute_n_pairs_loss,
        optimizer=lambda step_count: keras.optimizers.Adam(1e-3),
        batch_size=256,
    )


def create_compact_recipe(images: np.ndarray, symmetries: tuple[str, ...]) -> Recipe:
    """Returns a recipe of seven convolutions and 192 features, which suits few, small images.

    Args:
        images: The pre-training set, [samples, height, width, channels].
        symmetries: The names of the class-preserving augmentations to apply after shifting.
    """
    inputs = keras.Input(images.shape[1:])
    x = build_standardization(images)(inputs)
    for stage, widths in enumerate(_COMPACT_STAGES):
        x = layers.MaxPool2D(padding="same")(x) if stage else x
        for width in widths:
            x = layers.ReLU()(apply_normalized_convolution(x, width, kernel_size=3, stride=1))
    features = layers.GlobalAveragePooling2D()(x)
    max_shift = min(_COMPACT_MAX_SHIFT, min(images.shape[1:3]) // 8)
    return Recipe(
        extractor=keras.Model(inputs, features, name="supcon_small"),
        network=keras.Model(inputs, layers.Dense(128)(layers.Dense(256, "relu")(features))),
        augment=augmentation.compose_augmentations(
            functools.partial(
                augmentation.shift_images, max_shift=max_shift, padding_mode="REFLECT"
            ),
            *(_AUGMENTATION_BY_SYMMETRY[name] for name in symmetries if name != "none"),
        ),
        loss=compute_n_pairs_loss,
        optimizer=lambda step_count: keras.optimizers.AdamW(
            create_one_cycle_schedule(4e-3, step_count, warmup_steps=step_count // 6),
            weight_decay=0.02,
        ),
        batch_size=128,
    )


def compute_n_pairs_loss(projections: tf.Tensor, class_ids: tf.Tensor) -> tf.Tensor:
    """Returns the cross-entropy of pairwise cosine similarities against same-class targets.

    Each row's target is uniform over the samples of its class, including the sample itself.

    Args:
        projections: [batch, dimensions].
        class_ids: [batch].
    """
    normalized = tf.math.l2_normalize(projections, axis=1)
    is_same_class = tf.cast(class_ids[:, None] == class_ids[None, :], tf.float32)
    targets = is_same_class / tf.reduce_sum(is_same_class, axis=1, keepdims=True)
    logits = tf.matmul(normalized, normalized, transpose_b=True) / TEMPERATURE
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))
