"""Snapshots of a method whose variables are updated in place."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.methods.interfaces import BaseMethod


class Replica:
    """A second instance of a method, which predicts from an earlier state of the first.

    It is built on first use, so a program that never predicts during an update does not pay for it.
    """

    def __init__(self, original: BaseMethod[Any]) -> None:
        self._original = original
        self._method: BaseMethod[Any] | None = None
        self._loaded_state: Mapping[str, tf.Tensor] | None = None
        self._lock = threading.Lock()

    def compute_outputs(
        self, state: Mapping[str, tf.Tensor], x: np.ndarray
    ) -> dict[str, np.ndarray]:
        with self._lock:
            if self._method is None:
                original = self._original
                self._method = original.create_unfitted(original.shape, original.capacity)
            if state is not self._loaded_state:
                self._method.set_state(state)
                self._loaded_state = state
            return _run_scorer(self._method, x)


class VariableSnapshot:
    """Predicts from the method's own variables until an update starts, then from its `Replica`."""

    def __init__(self, method: BaseMethod[Any], replica: Replica) -> None:
        self._method = method
        self._replica = replica
        self._detached_state: Mapping[str, tf.Tensor] | None = None
        self._lock = threading.Lock()

    def detach(self, state: Mapping[str, tf.Tensor]) -> None:
        """Waits for the batch in progress. Afterwards the method's variables may be modified."""
        with self._lock:
            self._detached_state = state

    def compute_outputs(self, x: np.ndarray, include_extras: bool) -> dict[str, np.ndarray]:
        with self._lock:
            state = self._detached_state
            if state is None:
                return _run_scorer(self._method, x)
        return self._replica.compute_outputs(state, x)


def _run_scorer(method: BaseMethod[Any], x: np.ndarray) -> dict[str, np.ndarray]:
    outputs = method.create_graph_scorer()(tf.convert_to_tensor(x))
    return {name: output.numpy() for name, output in outputs.items()}
