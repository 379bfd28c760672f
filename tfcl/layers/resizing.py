"""Antialiased resizing as two matrix products."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("tfcl")
class SmoothResizing(keras.Layer):
    """Resizes images of any size to `side` x `side`, as `tf.image.resize(antialias=True)` does.

    That operation has no GPU kernel and no counterpart in LiteRT or ONNX. Keras's `Resizing` also
    puts the layers after it into training mode, which would unfreeze their batch norms.

    Args:
        side: The height and width of the result.
        interpolation: "bicubic" or "bilinear".
        crops: Whether to keep the aspect ratio by resizing only the central square.
    """

    def __init__(
        self, side: int, interpolation: str = "bilinear", crops: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.side = side
        self.interpolation = interpolation
        self.crops = crops

    def call(self, images: tf.Tensor) -> tf.Tensor:
        if images.shape[1:3] == (self.side, self.side):
            return images
        lengths = tf.unstack(tf.cast(tf.shape(images)[1:3], tf.float32))
        row_weights, column_weights = (
            self._compute_interpolation_weights(
                length, tf.minimum(*lengths) if self.crops else length
            )
            for length in lengths
        )
        planes = row_weights @ tf.transpose(images, (0, 3, 1, 2)) @ tf.transpose(column_weights)
        resized = tf.transpose(planes, (0, 2, 3, 1))
        return tf.ensure_shape(resized, self.compute_output_shape(images.shape))

    def _compute_interpolation_weights(
        self, length: tf.Tensor, kept_length: tf.Tensor
    ) -> tf.Tensor:
        """Returns [side, length]: each input pixel's weight in each output pixel of an axis."""
        ratio = kept_length / self.side
        centers = (tf.range(self.side, dtype=tf.float32)[:, None] + 0.5) * ratio
        centers += tf.floor((length - kept_length) / ratio / 2) * ratio
        distance = tf.abs(tf.range(length) + 0.5 - centers) / tf.maximum(ratio, 1)
        if self.interpolation == "bicubic":  # Keys's kernel, with a = −1/2.
            inner = (1.5 * distance - 2.5) * distance**2 + 1
            outer = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
            weights = tf.where(distance < 1, inner, tf.where(distance < 2, outer, 0.0))
        else:
            weights = tf.nn.relu(1 - distance)
        return weights / tf.reduce_sum(weights, axis=1, keepdims=True)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (input_shape[0], self.side, self.side, input_shape[3])
