"""Stateless random augmentations: functions of [batch, height, width, channels] and a key."""

import functools
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from tfcl.training.keys import fold_in_key

Augmentation = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_MAX_ROTATION = 0.02 * 2 * math.pi
_MAX_BRIGHTNESS_CHANGE = 0.25


def compose_augmentations(*augmentations: Augmentation) -> Augmentation:
    def augment(images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        for augmentation in augmentations:
            images = augmentation(images, key)
        return images

    return augment


def flip_images(images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    return tf.image.stateless_random_flip_left_right(images, fold_in_key(key, "flip"))


def invert_images(images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Inverts each image with probability 1/2, within the value range of the batch."""
    is_inverted = (
        tf.random.stateless_uniform([images.shape[0], 1, 1, 1], fold_in_key(key, "invert")) < 0.5
    )
    return tf.where(is_inverted, tf.reduce_min(images) + tf.reduce_max(images) - images, images)


def scale_brightness(images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    change = tf.random.stateless_uniform(
        [images.shape[0], 1, 1, 1], fold_in_key(key, "light"), -1, 1
    )
    return images * (1 + _MAX_BRIGHTNESS_CHANGE * change)


def shift_images(
    images: tf.Tensor, key: tf.Tensor, *, max_shift: int, padding_mode: str = "CONSTANT"
) -> tf.Tensor:
    """Shifts each image by up to `max_shift` pixels per axis. `padding_mode` is `tf.pad`'s."""
    image_count, height, width, _ = images.shape
    pad_widths = [(0, 0), (max_shift, max_shift), (max_shift, max_shift), (0, 0)]
    padded = tf.pad(images, pad_widths, padding_mode)
    top, left = tf.unstack(
        tf.random.stateless_uniform([2, image_count, 1], key, 0, 2 * max_shift + 1, tf.int32)
    )
    rows = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
    return tf.gather(rows, left + tf.range(width), axis=2, batch_dims=1)


def rotate_images(images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    image_count, height, width, _ = images.shape
    angle = tf.random.stateless_uniform(
        [image_count], fold_in_key(key, "angle"), -_MAX_ROTATION, _MAX_ROTATION
    )
    cos = tf.cos(angle)
    sin = tf.sin(angle)
    zeros = tf.zeros(image_count)
    center_x = (width - 1) / 2
    center_y = (height - 1) / 2
    offset_x = center_x - cos * center_x + sin * center_y
    offset_y = center_y - sin * center_x - cos * center_y
    transform = [cos, -sin, offset_x, sin, cos, offset_y, zeros, zeros]
    rotated = keras.ops.image.affine_transform(images, tf.stack(transform, 1), fill_mode="reflect")
    return tf.ensure_shape(rotated, images.shape)


AUGMENTATIONS: dict[str, Augmentation] = {
    "shift": functools.partial(shift_images, max_shift=4),
    "flip": flip_images,
}
