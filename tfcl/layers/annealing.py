"""Annealing control: shrinks a mixture's neighbourhood whenever its objective plateaus."""

import math
from typing import Any

import keras
import tensorflow as tf

DECAY = 0.96
FINAL_SIGMA = 0.011
_MIN_GAIN_RATIO = 0.5


@keras.saving.register_keras_serializable("tfcl")
class AnnealingControl(keras.Layer):
    """Maps each step's scalar objective to the neighbourhood's width σ for the next step.

    The objective is averaged over windows of steps. When a window gains less than half of the
    mean gain since the last reduction, σ is multiplied by `DECAY`. Reductions are also forced at
    a constant rate, so that σ reaches `FINAL_SIGMA` within any step budget.

    Args:
        window: The number of steps per window.

    Attributes:
        budget: The maximum number of steps.
        needed: The number of reductions from the initial σ to `FINAL_SIGMA`.
        reductions: The number of reductions so far.
    """

    def __init__(self, window: int = 100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = window

    def build(self, input_shape: tuple[Any, ...]) -> None:
        def add_scalar(name: str) -> keras.Variable:
            return self.add_weight(
                (), "zeros", "float64", trainable=False, name=name, autocast=False
            )

        # The weights' names and their order are stored.
        self.initial_sigma = add_scalar("first_sigma")
        self.budget = add_scalar("budget")
        self.needed = add_scalar("needed")
        self.step_count = add_scalar("steps")
        self.reductions = add_scalar("reductions")
        self.window_sum = add_scalar("total")
        self.previous_window_sum = add_scalar("previous")
        self.baseline_window_sum = add_scalar("anchor")  # The first since the last reduction.
        self.window_count = add_scalar("windows")  # Completed since the last reduction.
        self.restart(1.0, 2**31)

    def restart(self, sigma: float, budget: int) -> None:
        """Resets the schedule, to anneal from `sigma` in at most `budget` steps."""
        for variable in self.variables:
            variable.assign(0.0)
        self.initial_sigma.assign(tf.constant(sigma, tf.float64))
        self.budget.assign(budget)
        self.needed.assign(max(1, math.ceil(math.log(FINAL_SIGMA / sigma, DECAY))))

    @property
    def sigma(self) -> tf.Tensor:
        return tf.cast(self.initial_sigma * DECAY**self.reductions.value, tf.float32)

    @property
    def is_finished(self) -> tf.Tensor:
        return self.reductions >= self.needed

    def call(self, objective: tf.Tensor) -> tf.Tensor:
        step_count = self.step_count + 1
        window_sum = self.window_sum + tf.cast(objective, tf.float64)
        ends_window = step_count % self.window == 0
        baseline_sum = self.baseline_window_sum.value
        previous_sum = self.previous_window_sum.value
        mean_gain = tf.math.divide_no_nan(window_sum - baseline_sum, self.window_count.value)
        # A mean gain of zero gives a ratio of zero, which counts as a plateau.
        gain_ratio = tf.math.divide_no_nan(window_sum - previous_sum, mean_gain)
        is_plateau = ends_window & (self.window_count > 1) & (gain_ratio < _MIN_GAIN_RATIO)
        min_reductions = tf.floor(self.needed * step_count / self.budget)
        reductions = tf.maximum(self.reductions + tf.cast(is_plateau, tf.float64), min_reductions)
        is_reduced = reductions > self.reductions
        window_count = tf.where(is_reduced, tf.zeros_like(step_count), self.window_count.value)

        ends_first_window = ends_window & (window_count == 0)
        self.baseline_window_sum.assign(tf.where(ends_first_window, window_sum, baseline_sum))
        self.window_count.assign(window_count + tf.cast(ends_window, tf.float64))
        self.previous_window_sum.assign(tf.where(ends_window, window_sum, previous_sum))
        self.window_sum.assign(tf.where(ends_window, tf.zeros_like(window_sum), window_sum))
        self.step_count.assign(step_count)
        self.reductions.assign(reductions)
        return self.sigma

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return ()
