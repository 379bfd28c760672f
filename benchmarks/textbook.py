"""A direct implementation of AR's step: the tests' oracle and the benchmarks' baseline."""

import numpy as np
import tensorflow as tf

from tfcl.layers.gaussian_mixture import MAX_SQRT_PRECISION


class TextbookAR:
    """Forms the [batch, components, inputs] difference and differentiates with a tape."""

    def __init__(self, means, kernel, learn_all=False):
        self.means = tf.Variable(means)
        self.kernel = tf.Variable(kernel)
        self.sqrt_precisions = tf.Variable(tf.fill(means.shape, MAX_SQRT_PRECISION))
        self.logits = tf.Variable(tf.zeros(len(means)))
        self.learn_all = learn_all
        side = round(len(means) ** 0.5)
        cells = np.stack(np.divmod(np.arange(len(means)), side), axis=1)
        offsets = np.abs(cells[:, None] - cells[None])
        self.squared_distances = (
            (np.minimum(offsets, side - offsets) ** 2).sum(2).astype(np.float32)
        )

    def compute_scores(self, x):
        """Maps [batch, inputs] to [batch, components] log joint densities, up to a constant."""
        differences = (x[:, None, :] - self.means) * self.sqrt_precisions
        normalizers = tf.nn.log_softmax(self.logits) + tf.reduce_sum(
            tf.math.log(self.sqrt_precisions), 1
        )
        return normalizers - tf.reduce_sum(tf.square(differences), axis=2) / 2

    @tf.function(autograph=False)
    def step(self, x, y, sigma, rate, readout_rate):
        """Takes one gradient step with the neighbourhood radius `sigma`. Returns the objective."""
        neighbourhood = tf.nn.softmax(-self.squared_distances / (2 * sigma**2))
        with tf.GradientTape() as tape:
            scores = self.compute_scores(x)
            smoothed = tf.matmul(scores, neighbourhood, transpose_b=True)
            objective = tf.reduce_mean(tf.reduce_max(smoothed, axis=1))
            outputs = tf.matmul(tf.stop_gradient(tf.nn.softmax(scores)), self.kernel)
            errors = tf.square(outputs - tf.one_hot(y, self.kernel.shape[1]))
            total_objective = objective - tf.reduce_mean(tf.reduce_sum(errors, axis=1))
        rates = [(self.means, rate), (self.kernel, readout_rate)]
        if self.learn_all:
            rates += [(self.sqrt_precisions, rate / 10), (self.logits, rate / 10)]
        gradients = tape.gradient(total_objective, [variable for variable, _ in rates])
        for (variable, variable_rate), gradient in zip(rates, gradients, strict=True):
            variable.assign_add(variable_rate * gradient)
        if self.learn_all:
            self.sqrt_precisions.assign(tf.minimum(self.sqrt_precisions, MAX_SQRT_PRECISION))
        return objective
