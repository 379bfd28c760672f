"""Adam and SGD, whose stored keys are independent of the Keras version."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import keras
import tensorflow as tf

from tfcl.training.state import Stateful, create_zeros

Tensors = dict[str, tf.Tensor]
_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-8


class Penalty(Protocol):
    def compute_gradients(self) -> Tensors:
        """Returns the gradients to add to those of the loss, for the penalized weights."""

    def observe_step(self, gradients: Tensors, updates: Tensors) -> None:
        """Receives each step's total gradients and the resulting weight updates."""


def create_zeros_like(weights: Mapping[str, keras.Variable]) -> dict[str, keras.Variable]:
    return {name: create_zeros(*weight.shape) for name, weight in weights.items()}


def compute_gradients(
    compute_loss: Callable[[], tf.Tensor], weights: Mapping[str, keras.Variable]
) -> tuple[tf.Tensor, Tensors]:
    """Returns the loss, and its gradients under the keys of `weights`."""
    with tf.GradientTape() as tape:
        loss = compute_loss()
    gradients = tape.gradient(loss, dict(weights), unconnected_gradients="zero")
    return loss, {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}


class Optimizer(Stateful, abc.ABC):
    """Updates the trainable variables among `weights`.

    Args:
        weights: The variables by name.
        learning_rate: Its value at the start of each task.
        weight_decay: This multiple of each weight is added to its gradient, as in PyTorch.
        schedule: Within a task, the learning rate is "constant", follows a "cosine" to 0, or
            falls in a "step" by a factor of ten after 70% and after 90% of the steps.

    Attributes:
        key: The key under which its owner stores it.
    """

    key: ClassVar[str]

    def __init__(
        self,
        weights: Mapping[str, keras.Variable],
        learning_rate: float,
        weight_decay: float = 0,
        schedule: str = "constant",
    ) -> None:
        self._weights = {name: weight for name, weight in weights.items() if weight.trainable}
        self._weight_decay = weight_decay
        self._schedule = schedule
        self._schedule_bounds = create_zeros(2, dtype="int64")  # A task's first step and length.
        self.rate = keras.Variable(learning_rate, dtype="float32", trainable=False)
        self.step_count = create_zeros(dtype="int64")

    def declare_state(self) -> dict[str, Any]:
        return {"rate": self.rate, "steps": self.step_count}

    def start_schedule(self, step_count: int) -> None:
        if self._schedule != "constant":
            self._schedule_bounds.assign([self.step_count.numpy(), step_count])

    def _compute_rate(self) -> tf.Tensor:
        if self._schedule == "constant":
            return self.rate.value
        first_step, step_count = tf.unstack(self._schedule_bounds.value)
        progress = tf.cast((self.step_count - first_step) / tf.maximum(step_count, 1), tf.float32)
        if self._schedule == "cosine":
            return self.rate * (1 + tf.cos(math.pi * progress)) / 2
        return self.rate * tf.where(progress < 0.7, 1.0, tf.where(progress < 0.9, 0.1, 0.01))

    def minimize(
        self, compute_loss: Callable[[], tf.Tensor], penalty: Penalty | None = None
    ) -> tf.Tensor:
        """Takes one step and returns the loss from before it."""
        loss, gradients = compute_gradients(compute_loss, self._weights)
        for name, gradient in (penalty.compute_gradients() if penalty else {}).items():
            gradients[name] += gradient
        updates = self.apply(gradients)
        if penalty:
            penalty.observe_step(gradients, updates)
        return loss

    def apply(self, gradients: Tensors) -> Tensors:
        """Takes one descent step with `gradients`, and returns the update added to each weight."""
        if self._weight_decay:
            gradients = {
                name: gradient + self._weight_decay * self._weights[name]
                for name, gradient in gradients.items()
            }
        rate = tf.identity(self._compute_rate())
        self.step_count.assign_add(1)
        updates = self._compute_updates(gradients, rate)
        for name, update in updates.items():
            self._weights[name].value.assign_add(update)
        return updates

    @abc.abstractmethod
    def _compute_updates(self, gradients: Tensors, rate: tf.Tensor) -> Tensors: ...


class Adam(Optimizer):
    key = "adam"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.momentum = create_zeros_like(self._weights)
        self.velocity = create_zeros_like(self._weights)

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {"momentum": self.momentum, "velocity": self.velocity}

    def _compute_updates(self, gradients: Tensors, rate: tf.Tensor) -> Tensors:
        step_count = tf.cast(self.step_count, tf.float32)
        correction = tf.sqrt(1 - _BETA_2**step_count)
        step_size = rate * correction / (1 - _BETA_1**step_count)
        updates = {}
        for name, gradient in gradients.items():
            momentum = self.momentum[name].value
            velocity = self.velocity[name].value
            momentum.assign(_BETA_1 * momentum + (1 - _BETA_1) * gradient)
            velocity.assign(_BETA_2 * velocity + (1 - _BETA_2) * tf.square(gradient))
            updates[name] = -step_size * momentum / (tf.sqrt(velocity) + _EPSILON * correction)
        return updates


class SGD(Optimizer):
    """v ← `momentum_factor`·v + gradient, and weight ← weight − rate·v."""

    key = "sgd"

    def __init__(self, *arguments: Any, momentum_factor: float = 0) -> None:
        super().__init__(*arguments)
        self._momentum_factor = momentum_factor
        self.momentum = create_zeros_like(self._weights if momentum_factor else {})

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {"momentum": self.momentum}

    def _compute_updates(self, gradients: Tensors, rate: tf.Tensor) -> Tensors:
        directions = dict(gradients)
        for name, momentum in self.momentum.items():
            directions[name] += self._momentum_factor * momentum
            momentum.value.assign(directions[name])
        return {name: -rate * direction for name, direction in directions.items()}
