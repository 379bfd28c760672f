"""The parts of variational autoencoders. Samples are flat; labels are one-hot or soft.

A .keras file stores a nested layer's weights under its attribute name, so those names are fixed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfcl.layers.stacks import (
    build_fan_in_dense,
    build_sequential,
    create_convolutions,
    create_hidden_layers,
    create_transposed_convolutions,
)

Shape = tuple[Any, ...]
_LOG_VARIANCE_BOUNDS = (-20, 5)


class Gaussian(NamedTuple):
    """One diagonal Gaussian per row of [batch, latent]. Log densities omit the term in log 2π."""

    mean: tf.Tensor
    log_variance: tf.Tensor

    def draw(self, key: tf.Tensor) -> tf.Tensor:
        noise = tf.random.stateless_normal(tf.shape(self.mean), key)
        return self.mean + tf.exp(self.log_variance / 2) * noise

    def compute_log_density(self, z: tf.Tensor) -> tf.Tensor:
        squared_distances = tf.square(z - self.mean) * tf.exp(-self.log_variance)
        return -tf.reduce_sum(squared_distances + self.log_variance, axis=1) / 2

    def compute_kl_divergence(self) -> tf.Tensor:
        """Returns [batch], the KL divergence from each Gaussian to the standard normal."""
        terms = tf.square(self.mean) + tf.exp(self.log_variance) - self.log_variance - 1
        return tf.reduce_sum(terms, axis=1) / 2

    def clip_log_variance(self) -> Gaussian:
        """Returns a copy whose log-variance overflows neither in sampling nor in the density."""
        return Gaussian(self.mean, tf.clip_by_value(self.log_variance, *_LOG_VARIANCE_BOUNDS))

    def select_rows(self, rows: slice) -> Gaussian:
        return Gaussian(self.mean[rows], self.log_variance[rows])


@keras.saving.register_keras_serializable("tfcl")
class GaussianHead(keras.Layer):
    """Maps [batch, inputs] linearly to the mean and log-variance of a `Gaussian`.

    Args:
        latent: The number of latent dimensions.
        variance_bias: Whether the log-variance has a bias.
    """

    def __init__(self, latent: int, variance_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.latent = latent
        self.variance_bias = variance_bias

    def build(self, input_shape: Shape) -> None:
        self.mean = build_fan_in_dense(input_shape[-1], self.latent, "mean")
        self.spread = build_fan_in_dense(
            input_shape[-1], self.latent, "spread", use_bias=self.variance_bias
        )

    def call(self, x: tf.Tensor) -> Gaussian:
        return Gaussian(self.mean(x), self.spread(x))


@keras.saving.register_keras_serializable("tfcl")
class ClassPrior(keras.Layer):
    """A prior with one trainable diagonal Gaussian per class.

    It maps z, [batch, latent], and labels, [batch, classes], to the [batch] log densities
    log Σ_c label_c·N(z; mean_c, exp log_variance_c), without the term in log 2π.
    """

    def __init__(self, classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes

    def build(self, z_shape: Shape) -> None:
        self.means, self.log_variances = (
            self.add_weight(
                (self.classes, z_shape[-1]), keras.initializers.RandomNormal(0, 1), name=name
            )
            for name in ("means", "log_variances")
        )

    def call(self, z: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        precisions = tf.exp(-self.log_variances)
        scaled_means = precisions * self.means
        log_densities = (
            tf.matmul(z, scaled_means, transpose_b=True)
            - tf.matmul(tf.square(z), precisions, transpose_b=True) / 2
            - tf.reduce_sum(scaled_means * self.means + self.log_variances, axis=1) / 2
        )
        return tf.reduce_logsumexp(log_densities + tf.math.log(tf.stop_gradient(labels)), axis=1)

    def get_gaussian(self, class_ids: tf.Tensor) -> Gaussian:
        return Gaussian(
            tf.gather(self.means.value, class_ids), tf.gather(self.log_variances.value, class_ids)
        )


@keras.saving.register_keras_serializable("tfcl")
class ConditionalEncoder(keras.Layer):
    """Maps samples, [batch, features], and labels, [batch, classes], to a latent `Gaussian`.

    Args:
        widths: The number of units in each hidden layer.
        latent: The number of latent dimensions.
        image_shape: If given, samples are reshaped to it and convolved before the hidden layers.
    """

    def __init__(
        self, widths: Sequence[int], latent: int, image_shape: Shape | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.widths = widths
        self.latent = latent
        self.image_shape = image_shape

    def build(self, x_shape: Shape, labels_shape: Shape) -> None:
        feature_count = x_shape[-1]
        stack = (
            create_convolutions(self.image_shape, pooled=False)
            if self.image_shape
            else [keras.layers.Identity()]
        )
        self.front = build_sequential(feature_count, stack)
        self.embedding = build_sequential(
            labels_shape[-1], [keras.layers.Dense(feature_count, "relu", name="label")]
        )
        self.hidden = build_sequential(
            self.front.output_shape[1] + feature_count, create_hidden_layers(self.widths)
        )
        self.head = GaussianHead(self.latent)
        self.head.build(self.hidden.output_shape)

    def call(self, x: tf.Tensor, labels: tf.Tensor) -> Gaussian:
        hidden = self.hidden(tf.concat([self.front(x), self.embedding(labels)], axis=1))
        return self.head(hidden).clip_log_variance()


@keras.saving.register_keras_serializable("tfcl")
class ConditionalDecoder(keras.Layer):
    """Maps z, [batch, latent], and labels, [batch, classes], to the logits of flat samples.

    Args:
        widths: The number of units in each hidden layer.
        shape: The shape of a sample before it is flattened.
        convolutional: Whether the output layers are transposed convolutions, and not dense.
    """

    def __init__(
        self, widths: Sequence[int], shape: Shape, convolutional: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.widths = widths
        self.shape = shape
        self.convolutional = convolutional

    def build(self, z_shape: Shape, labels_shape: Shape) -> None:
        latent_size = z_shape[-1]
        if self.convolutional:
            output_layers = create_transposed_convolutions(self.shape)
        else:
            output_layers = [keras.layers.Dense(math.prod(self.shape), name="output")]
        self.embedding = build_sequential(
            labels_shape[-1], [keras.layers.Dense(latent_size, "relu", name="label")]
        )
        self.body = build_sequential(
            2 * latent_size, [*create_hidden_layers(self.widths), *output_layers]
        )

    def call(self, z: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return self.body(tf.concat([z, self.embedding(labels)], axis=1))
