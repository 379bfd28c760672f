"""A quadratic penalty on the distance from the weights of earlier tasks."""

from typing import Any

import keras

from tfcl.training.optimizers import Tensors, create_zeros_like
from tfcl.training.state import Stateful


class QuadraticPenalty(Stateful):
    """The penalty strength · Σ importance·(θ − anchor)² on the variables θ in `weights`."""

    def __init__(self, weights: dict[str, keras.Variable], strength: float) -> None:
        self._weights = weights
        self.strength = strength
        self.importance = create_zeros_like(weights)
        self.anchor = create_zeros_like(weights)

    def declare_state(self) -> dict[str, Any]:
        return {
            "importance": self.importance,
            "anchor": self.anchor,
        }

    def compute_gradients(self) -> Tensors:
        return {
            name: 2 * self.strength * self.importance[name] * (weight - self.anchor[name])
            for name, weight in self._weights.items()
        }

    def observe_step(self, gradients: Tensors, updates: Tensors) -> None:
        """Does nothing. A subclass may record each step's gradients and weight updates."""
