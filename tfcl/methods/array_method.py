"""The base class of the closed-form methods, which need TensorFlow only to export."""

import abc
import copy
import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from tfcl.backend import Array, Scorer, numpy_backend
from tfcl.data.samples import Kind, Shape
from tfcl.methods import Training
from tfcl.methods.interfaces import BaseMethod
from tfcl.methods.options import MethodOptions
from tfcl.methods.task import Report, Task


class ArrayMethod[OptionsT: MethodOptions, StateT](BaseMethod[OptionsT]):
    """A method whose `state` is immutable NumPy data, from which it derives a `Scorer`.

    `learn` and `absorb` replace `state` and never modify its arrays. They run on a copy of the
    method, so a fitted method is immutable and is its own `Snapshot`.
    """

    def __init__(
        self,
        options: OptionsT,
        training: Training,
        shape: Shape,
        capacity: int,
        kind: Kind = "vector",
    ) -> None:
        super().__init__(options, training, shape, capacity, kind)
        self.state = self.create_state()

    @abc.abstractmethod
    def create_state(self) -> StateT:
        """Validates the options against `size`, and returns the state without any class."""

    @abc.abstractmethod
    def create_scorer(self) -> Scorer:
        """Derives from `state` a scorer that gives `logits`."""

    def create_full_scorer(self) -> Scorer:
        """Derives a scorer that also gives the method's further outputs."""
        return self.scorer

    @functools.cached_property
    def scorer(self) -> Scorer:
        return self.create_scorer()

    @functools.cached_property
    def full_scorer(self) -> Scorer:
        return self.create_full_scorer()

    def fit_task(self, task: Task) -> tuple[Self, Report]:
        updated = copy.copy(self)
        return updated, updated._learn_task_or_stream(task)

    def replace_state(self, state: StateT) -> Self:
        updated = copy.copy(self)
        updated.state = state
        return updated

    @property
    def state(self) -> StateT:
        return self._state

    @state.setter
    def state(self, state: StateT) -> None:
        self._state = state
        for name in ("scorer", "full_scorer"):
            vars(self).pop(name, None)

    def get_snapshot(self) -> Self:
        return self

    def compute_outputs(self, x: np.ndarray, include_extras: bool) -> dict[str, np.ndarray]:
        return (self.full_scorer if include_extras else self.scorer)(x, numpy_backend)

    def create_graph_scorer(self) -> Callable[[Array], dict[str, Array]]:
        from tfcl.backend import tensorflow_backend

        scorer = tensorflow_backend.convert_to_variables(self.full_scorer)
        return functools.partial(scorer, xp=tensorflow_backend)

    def create_key(self, seed: int) -> np.ndarray:
        return np.array([seed, 0], np.uint32)

    def ensure_capacity(self, class_count: int) -> Self:
        return self  # The state grows with its classes.
