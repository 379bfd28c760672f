"""Layers whose units are gated by their input or by a class."""

from typing import Any

import keras
import tensorflow as tf

from tfcl.layers.stacks import build_fan_in_dense


@keras.saving.register_keras_serializable("tfcl")
class GatedDense(keras.Layer):
    """Computes activation(Wx + b) ⊙ sigmoid(Vx + c), with W and V interleaved in one kernel."""

    def __init__(self, units: int, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.activation = keras.activations.get(activation)

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.dense = build_fan_in_dense(input_shape[-1], 2 * self.units, f"{self.name}_dense")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        # Each value is adjacent to its gate, so that new units can be appended to the kernel.
        pairs = tf.reshape(self.dense(x), (-1, self.units, 2))
        values, gates = tf.unstack(pairs, axis=2)
        return self.activation(values) * tf.sigmoid(gates)


@keras.saving.register_keras_serializable("tfcl")
class ContextGate(keras.Layer):
    """Multiplies [batch, units] by a fixed random binary mask per class.

    The masks are averaged with the weights `labels`, [batch, classes], one-hot or soft.

    Args:
        classes: The number of classes.
        silenced: The probability that a class's mask is 0 at a unit.
    """

    def __init__(self, classes: int, silenced: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes
        self.silenced = silenced

    def build(self, x_shape: tuple[Any, ...]) -> None:
        random_values = keras.initializers.RandomUniform(0, 1)((self.classes, x_shape[-1]))
        self.open = self.add_weight(random_values.shape, "zeros", trainable=False, name="open")
        self.open.assign(tf.cast(random_values >= self.silenced, tf.float32))

    def call(self, x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return x * tf.matmul(labels, self.open)
