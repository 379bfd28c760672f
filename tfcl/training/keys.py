"""Keys for TensorFlow's stateless random operations."""

import zlib

import tensorflow as tf


def create_key(seed: int, step: int | tf.Tensor = 0) -> tf.Tensor:
    """Returns the int32 tensor `[seed, step]`."""
    return tf.stack([tf.cast(seed, tf.int32), tf.cast(step, tf.int32)])


def fold_in_key(key: tf.Tensor, purpose: int | str | tf.Tensor) -> tf.Tensor:
    """Returns a different key for the same step.

    The generator hashes its key, so distinct keys give independent random values.
    """
    offset = zlib.crc32(purpose.encode()) >> 1 if isinstance(purpose, str) else purpose
    return tf.stack([key[0] * 1_000_003 + offset + 1, key[1]])
