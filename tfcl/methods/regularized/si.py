"""Synaptic intelligence: protects the weights whose updates reduced the loss most."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.regularized.options import SynapticIntelligenceOptions
from tfcl.methods.regularized.penalty import QuadraticPenalty
from tfcl.training.optimizers import Tensors, create_zeros_like
from tfcl.training.state import assign_variables, collect_trainable_variables

DAMPING = 0.1
# A strong penalty's gradient increases the importances with each task, until float32 overflows.
# At this value of strength · importance, the penalty already dominates every other gradient.
_MAX_PENALTY_COEFFICIENT = 1e12


class PathPenalty(QuadraticPenalty):
    """Each task adds Σ −g·Δθ / ((θ_end − θ_start)² + DAMPING) to a weight's importance."""

    def __init__(self, weights: dict[str, keras.Variable], strength: float) -> None:
        super().__init__(weights, strength)
        self._path_integrals = create_zeros_like(weights)

    def observe_step(self, gradients: Tensors, updates: Tensors) -> None:
        for name, integral in self._path_integrals.items():
            integral.assign_sub(gradients[name] * updates[name])

    @contextlib.contextmanager
    def track_task(self) -> Iterator[None]:
        """Anchors the current weights on entry, and adds the task's importances on exit."""
        assign_variables(self.anchor, self._weights)
        for integral in self._path_integrals.values():
            integral.assign(tf.zeros_like(integral))
        yield
        max_importance = _MAX_PENALTY_COEFFICIENT / max(self.strength, 1)
        for name, weight in self._weights.items():
            squared_displacement = tf.square(weight - self.anchor[name])
            importance = self.importance[name] + self._path_integrals[name] / (
                squared_displacement + DAMPING
            )
            self.importance[name].assign(
                tf.clip_by_value(importance, -max_importance, max_importance)
            )


class SynapticIntelligence(Classifier[SynapticIntelligenceOptions]):
    """Zenke, Poole and Ganguli, "Continual learning through synaptic intelligence" (2017).

        loss = cross-entropy + c·Σ Ω·(θ − θ*)²

    with θ* the weights after the last task, and Ω the importances of `PathPenalty`.
    """

    penalty: PathPenalty
    # `learn` resets the anchor, so a call per mini-batch would disable the penalty.
    by_call = False

    def build(self) -> None:
        super().build()
        self.penalty = PathPenalty(collect_trainable_variables(self.network), self.options.strength)

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "penalty": self.penalty,
        }

    def learn(self, task: Task) -> Report:
        with self.penalty.track_task():
            return super().learn(task)
