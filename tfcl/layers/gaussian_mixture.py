"""A Gaussian mixture on a torus, trained by gradient ascent in closed form."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfcl.backend.tensorflow_backend import get_accumulation_dtype
from tfcl.training.devices import has_gpu

MAX_SQRT_PRECISION = math.sqrt(20)
_MIN_SQRT_PRECISION = 1e-3


@keras.saving.register_keras_serializable("tfcl")
class GaussianMixture(keras.Layer):
    """Maps [batch, inputs] to [batch, components] scores.

        score_k(x) = log π_k + Σ log d_k − ½ Σ d_k²(x − μ_k)²

    with weights π, means μ and square-root precisions d. The square is expanded into matrix
    products, about an `origin` near the data to limit cancellation.

    Args:
        components: The number of components. It must be a square, since they form a toroidal grid.
        learn_precisions: Whether d is trained. If not, it stays at √20 and saves a product.
        learn_weights: Whether π is trained. If not, it stays uniform.
    """

    def __init__(
        self,
        components: int = 225,
        learn_precisions: bool = False,
        learn_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.grid_size = math.isqrt(components)
        if self.grid_size**2 != components:
            raise ValueError(
                f"`components` must be a square number. Received: components={components}"
            )
        self.components = components
        self.learn_precisions = learn_precisions
        self.learn_weights = learn_weights

    def build(self, input_shape: tuple[Any, ...]) -> None:
        shape = (self.components, input_shape[-1])
        self.origin = self.add_weight(shape[1:], "zeros", trainable=False, name="origin")
        self.offsets = self.add_weight(
            shape, keras.initializers.RandomUniform(-0.01, 0.01), name="offsets"
        )
        self.logits = self.add_weight(
            shape[:1], "zeros", trainable=self.learn_weights, name="logits"
        )
        self.sqrt_precisions = self.add_weight(
            shape if self.learn_precisions else (),
            keras.initializers.Constant(MAX_SQRT_PRECISION),
            trainable=self.learn_precisions,
            name="roots",
        )

    @property
    def means(self) -> tf.Tensor:
        return self.origin + self.offsets

    def move_origin(self, origin: tf.Tensor) -> None:
        """Sets the point about which squares are expanded. The means are unchanged."""
        self.offsets.assign(self.means - origin)
        self.origin.assign(origin)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        scores = self._compute_scores(tf.cast(x - self.origin, get_accumulation_dtype()))
        return tf.transpose(tf.cast(scores, tf.float32))

    def _compute_scores(self, centered: tf.Tensor) -> tf.Tensor:
        """Maps x − origin to [components, batch] scores of the same dtype.

        That layout is faster than its transpose.
        """
        offsets, sqrt_precisions, logits = (
            tf.cast(weight, centered.dtype)
            for weight in (self.offsets, self.sqrt_precisions, self.logits)
        )
        precisions = tf.square(sqrt_precisions)
        log_sqrt_precisions = tf.math.log(sqrt_precisions)
        if self.learn_precisions:
            scaled_offsets = precisions * offsets
            linear = tf.matmul(scaled_offsets, centered, transpose_b=True)
            quadratic = tf.matmul(precisions, tf.square(centered), transpose_b=True)
            constant = tf.reduce_sum(log_sqrt_precisions - scaled_offsets * offsets / 2, axis=1)
        else:
            linear = precisions * tf.matmul(offsets, centered, transpose_b=True)
            quadratic = precisions * tf.reduce_sum(tf.square(centered), axis=1)
            squared_norms = tf.reduce_sum(tf.square(offsets), axis=1)
            constant = offsets.shape[1] * log_sqrt_precisions - precisions * squared_norms / 2
        return linear - quadratic / 2 + (constant + tf.nn.log_softmax(logits))[:, None]

    def apply_gradient_step(
        self, x: tf.Tensor, learning_rate: tf.Tensor, sigma: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes one gradient ascent step on the batch mean of max_j Σ_k g_jk·score_k(x).

        Args:
            x: [batch, inputs].
            learning_rate: The learning rate of μ. That of π and d is a tenth of it.
            sigma: The width of the neighbourhood g_jk ∝ exp(−dist(j,k)²/2σ²), whose rows sum to 1.
                If None, g is the identity, and only each sample's best component is updated.

        Returns:
            The objective and the [components, batch] scores, both from before the step.
        """
        centered = x - self.origin
        scores = self._compute_scores(centered)
        smoothed = self._apply_neighbourhood(scores, sigma)
        best_scores = tf.reduce_max(smoothed, axis=0)
        best_indices = _find_first_true_rows(smoothed >= best_scores)
        sum_by_component = self._create_component_sum(best_indices, sigma)
        step_size = learning_rate / tf.cast(tf.shape(x)[0], tf.float32)
        soft_counts = sum_by_component(tf.ones_like(x[:, :1]))
        if sigma is None and not has_gpu():
            self._update_best_components(centered, best_indices, step_size)
        else:
            self._update_all_components(centered, sum_by_component, soft_counts, step_size)
        if self.learn_weights:
            gradients = soft_counts[:, 0] - tf.reduce_sum(soft_counts) * tf.nn.softmax(self.logits)
            self.logits.assign_add(step_size / 10 * gradients)
        return tf.reduce_mean(best_scores), scores

    def _create_component_sum(
        self, best_indices: tf.Tensor, sigma: tf.Tensor | None
    ) -> Callable[[tf.Tensor], tf.Tensor]:
        """Returns a map from [batch, n] values v to the [components, n] sums Σ_i g[best_i]·v_i.

        On a GPU it is a matrix product, because deterministic XLA runs a scatter row by row.
        """
        if has_gpu():
            memberships = self._apply_neighbourhood(
                tf.one_hot(best_indices, self.components, axis=0), sigma
            )
            return lambda values: memberships @ values
        return lambda values: self._apply_neighbourhood(
            tf.math.unsorted_segment_sum(values, best_indices, self.components), sigma
        )

    def _apply_neighbourhood(self, values: tf.Tensor, sigma: tf.Tensor | None) -> tf.Tensor:
        """Returns g·values for [components, n] values. g is separable over the torus's two axes."""
        if sigma is None:
            return values
        size = self.grid_size
        kernel = _compute_circular_kernel(size, sigma)
        smoothed = tf.reshape(kernel @ tf.reshape(values, (size, -1)), (size, size, -1))
        return tf.reshape(tf.broadcast_to(kernel, (size,) * 3) @ smoothed, tf.shape(values))

    def _update_best_components(
        self, centered: tf.Tensor, best_indices: tf.Tensor, step_size: tf.Tensor
    ) -> None:
        errors = centered - tf.gather(self.offsets.value, best_indices)
        sqrt_precisions = self.sqrt_precisions.value
        if self.learn_precisions:
            sqrt_precisions = tf.gather(sqrt_precisions, best_indices)
        update = step_size * tf.square(sqrt_precisions) * errors
        if self.learn_precisions:
            gradients = 1 / sqrt_precisions - sqrt_precisions * tf.square(errors)
            self._update_sqrt_precisions(
                step_size * tf.math.unsorted_segment_sum(gradients, best_indices, self.components)
            )
        self.offsets.value.scatter_add(tf.IndexedSlices(update, best_indices))

    def _update_all_components(
        self,
        centered: tf.Tensor,
        sum_by_component: Callable[[tf.Tensor], tf.Tensor],
        soft_counts: tf.Tensor,
        step_size: tf.Tensor,
    ) -> None:
        offsets = self.offsets.value
        sqrt_precisions = self.sqrt_precisions.value
        sums = sum_by_component(centered)
        update = step_size * tf.square(sqrt_precisions) * (sums - soft_counts * offsets)
        if self.learn_precisions:
            sums_of_squares = sum_by_component(tf.square(centered))
            squared_errors = sums_of_squares - offsets * (2 * sums - soft_counts * offsets)
            gradients = soft_counts / sqrt_precisions - sqrt_precisions * squared_errors
            self._update_sqrt_precisions(step_size * gradients)
        self.offsets.assign_add(update)

    def _update_sqrt_precisions(self, update: tf.Tensor) -> None:
        self.sqrt_precisions.assign(
            tf.clip_by_value(
                self.sqrt_precisions + update / 10, _MIN_SQRT_PRECISION, MAX_SQRT_PRECISION
            )
        )


def _compute_circular_kernel(size: int, sigma: tf.Tensor) -> tf.Tensor:
    """Returns the [size, size] Gaussian kernel of points on a circle. Its rows sum to 1."""
    positions = tf.range(size, dtype=tf.float32)
    distances = tf.abs(positions - positions[:, None])
    kernel = tf.nn.softmax(-tf.square(tf.minimum(distances, size - distances) / sigma) / 2)
    return tf.where(kernel < 1e-12, 0.0, kernel)  # Denormal numbers are slow.


def _find_first_true_rows(mask: tf.Tensor) -> tf.Tensor:
    """Returns each column's first true row. Unlike `argmax`, XLA vectorizes this on a CPU."""
    last_row = mask.shape[0] - 1
    indices = tf.where(mask, tf.range(last_row + 1, dtype=tf.float32)[:, None], float(last_row))
    return tf.cast(tf.reduce_min(indices, axis=0), tf.int32)
