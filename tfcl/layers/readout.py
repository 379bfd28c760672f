"""The linear map from a mixture's responsibilities to classes."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("tfcl")
class Readout(keras.Layer):
    """Maps [batch, components] responsibilities γ to the [batch, classes] outputs γW.

    It has no bias, because a bias would favour the majority classes.
    """

    def __init__(self, classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes

    def build(self, input_shape: tuple[Any, ...]) -> None:
        initializer = keras.initializers.TruncatedNormal(stddev=input_shape[-1] ** -0.5)
        self.kernel = self.add_weight((input_shape[-1], self.classes), initializer, name="kernel")

    def call(self, responsibilities: tf.Tensor) -> tf.Tensor:
        return tf.matmul(responsibilities, self.kernel)

    def invert(self, outputs: tf.Tensor) -> tf.Tensor:
        """Maps [batch, classes] to outputs·Wᵀ, [batch, components], shifted to row minima of 0."""
        activations = tf.matmul(outputs, self.kernel, transpose_b=True)
        return activations - tf.reduce_min(activations, axis=1, keepdims=True)

    def apply_gradient_step(
        self, responsibilities: tf.Tensor, class_ids: tf.Tensor, learning_rate: float | tf.Tensor
    ) -> None:
        """Takes one gradient descent step on the batch mean of the summed squared error.

        Args:
            responsibilities: [components, batch], the layout of the mixture step's scores.
            class_ids: [batch], whose one-hot encodings are the targets.
            learning_rate: A scalar.
        """
        outputs = tf.matmul(self.kernel, responsibilities, transpose_a=True)
        errors = outputs - tf.one_hot(class_ids, self.classes, axis=0)
        gradient = 2 * tf.matmul(responsibilities, errors, transpose_b=True)
        self.kernel.assign_sub(
            learning_rate / tf.cast(tf.shape(class_ids)[0], tf.float32) * gradient
        )
