"""Loss terms that several methods share. Losses are per sample."""

import tensorflow as tf


def compute_cross_entropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns [batch] losses of [batch, classes] `logits` against one-hot or soft `targets`.

    Gradients also flow into `targets`.
    """
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)


def compute_binary_cross_entropy(x: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns [batch] losses of [batch, features] `logits` against `x`, summed over the features.

    `x` is clipped to [0, 1], because a later task may exceed the range of the first.
    """
    return tf.reduce_sum(tf.nn.softplus(logits) - tf.clip_by_value(x, 0, 1) * logits, axis=1)
