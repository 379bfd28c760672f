"""What a model requires of every method, and the optional capabilities of one."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

import numpy as np
from scipy.sparse import csr_array

from tfcl.backend import Array
from tfcl.common.progress import track_progress
from tfcl.data.samples import Kind, Shape
from tfcl.data.schema import Schema
from tfcl.methods import Training
from tfcl.methods.options import MethodOptions
from tfcl.methods.task import Report, Task


class Snapshot(Protocol):
    """A method's predictions at one revision. Later updates neither change nor block them."""

    def compute_outputs(self, x: np.ndarray, include_extras: bool) -> dict[str, np.ndarray]:
        """Maps float32 [batch, features] to `logits`, indexed by class id, and further outputs.

        The further outputs may be omitted unless `include_extras` is true.
        """


class BaseMethod[OptionsT: MethodOptions](abc.ABC):
    """The base of `Method`, whose state is Keras variables, and of `ArrayMethod`.

    Args:
        options: The method's own options.
        training: The settings that every method has.
        shape: The shape of a sample before it was flattened to `size` features.
        capacity: The number of classes that a `Method`'s variables are allocated for.
        kind: "image" for samples of shape (height, width, channels), else "vector".

    Attributes:
        by_call: Whether `learn` receives each mini-batch of a stream as a task. If false, it
            receives many mini-batches at once, and must pass over them once and in order.
    """

    by_call = True

    def __init__(
        self,
        options: OptionsT,
        training: Training,
        shape: Shape,
        capacity: int,
        kind: Kind = "vector",
    ) -> None:
        self.options = options
        self.training = training
        self.shape = shape
        self.capacity = capacity
        self.kind = kind
        self.size = math.prod(shape)

    @abc.abstractmethod
    def learn(self, task: Task) -> Report:
        """Updates the state from one task."""

    @abc.abstractmethod
    def fit_task(self, task: Task) -> tuple[Self, Report]:
        """Calls `learn` atomically: if it raises, this method is unchanged.

        Returns:
            The updated method, which may be this object, and the update's cost.
        """

    @abc.abstractmethod
    def get_class_count(self) -> int: ...

    @abc.abstractmethod
    def get_snapshot(self) -> Snapshot: ...

    @abc.abstractmethod
    def create_graph_scorer(self) -> Callable[[Array], dict[str, Array]]:
        """Returns `Snapshot.compute_outputs`, with all outputs, as TensorFlow operations."""

    @abc.abstractmethod
    def create_key(self, seed: int) -> Array:
        """Returns the `key` argument of `Generative.sample`."""

    @abc.abstractmethod
    def get_state(self) -> dict[str, Array]:
        """Returns the state by stored key. Later updates do not change the returned values."""

    @abc.abstractmethod
    def set_state(self, state: Mapping[str, Any]) -> None:
        """Loads the result of `get_state`, or raises `StateMismatchError` and changes nothing."""

    @abc.abstractmethod
    def ensure_capacity(self, class_count: int) -> Self:
        """Returns this method, or a copy of it, that can learn `class_count` classes."""

    def set_class_counts(self, old_class_count: int, class_count: int) -> None:  # noqa: B027
        """Receives the numbers of classes before and after the update that follows."""

    def create_unfitted(self, shape: Shape, capacity: int) -> Self:
        """Returns a new method with the same settings."""
        return type(self)(self.options, self.training, shape, capacity, self.kind)

    def pictures(self) -> dict[str, Array]:
        """Returns named sets of flat images in [0, 1], each of a square count, for plots."""
        if isinstance(self, Generative):
            return {"samples": self.sample(64, self.create_key(0))}
        return {}

    def responses(self, x: np.ndarray) -> dict[str, Array]:
        """Returns named sets of flat images, with one image per row of the next task's `x`."""
        return {}

    def _learn_task_or_stream(self, task: Task) -> Report:
        def learn_task(task: Task) -> Report:
            self.set_class_counts(task.old_class_count, task.class_count)
            return self.learn(task)

        if not (task.stream and self.by_call):
            return learn_task(task)
        total = Report()
        with track_progress("Streaming", len(task.y)) as advance:
            for batch_count, mini_batch in enumerate(task.split_stream(), 1):
                total += learn_task(mini_batch)
                advance(batch_count * task.stream)
        return dataclasses.replace(total, epochs=1)


class Generative(abc.ABC):
    """A method that can draw samples of its classes."""

    @abc.abstractmethod
    def sample(self, count: int, key: Array) -> Array:
        """Returns [count, features], as the method would replay them."""


class Autoencoding(Generative):
    """A generative method with a latent space."""

    @abc.abstractmethod
    def compute_latents(self, x: Array) -> Array:
        """Maps [batch, features] to the encoder's means, [batch, latent]."""

    @abc.abstractmethod
    def sample_with_cycles(self, count: int, key: Array, cycle_count: int) -> Array:
        """Returns [count, features] samples, each encoded and decoded `cycle_count` times."""

    def sample(self, count: int, key: Array) -> Array:
        return self.sample_with_cycles(count, key, 0)


class Editable(abc.ABC):
    """A method with additive statistics, whose classes can be joined and models merged.

    An edit creates an unfitted method, calls `absorb` for each source model, then calls `settle`.

    Attributes:
        separable: Whether classes share no statistics, so that one can be forgotten.
    """

    separable = False

    @abc.abstractmethod
    def absorb(self, other: Self, targets: np.ndarray) -> None:
        """Adds the statistics of `other`'s class k to class `targets[k]`, or skips them for −1."""

    def settle(self) -> None:  # noqa: B027
        """Updates the rest of the stored state after the last `absorb`."""


class Removable(abc.ABC):
    """An `ArrayMethod` that can subtract samples which the user supplies again."""

    @abc.abstractmethod
    def remove_task(self, task: Task) -> Self:
        """Returns the method without these samples, which leave at least one in each class.

        Raises:
            NeverLearnedError: If the statistics show that they cannot all have been learned.
        """


class SupportsFeatureRemap(abc.ABC):
    """A method whose state can follow a linear change in how a table is encoded."""

    @abc.abstractmethod
    def sum_features(self) -> np.ndarray:
        """Returns [features], the sum of all learned samples."""

    @abc.abstractmethod
    def remap_features(self, feature_map: csr_array) -> Self:
        """Returns the method that would have resulted from learning `x @ feature_map`."""


class ReadsColumns(abc.ABC):
    """A method that takes a table's rows in compact form, with NaN for missing values."""

    @abc.abstractmethod
    def change_schema(self, schema: Schema) -> Self:
        """Returns the method for rows of `schema`, matching columns and categories by name."""

    @abc.abstractmethod
    def count_levels(self, class_ids: np.ndarray) -> np.ndarray:
        """Returns [levels], the rows of these classes that have each level of the schema."""

    @abc.abstractmethod
    def find_ignored_columns(self) -> np.ndarray:
        """Returns [columns]: whether one follows the order of rows or tasks, and is not used."""

    @abc.abstractmethod
    def create_reference_rows(self, count: int) -> np.ndarray:
        """Returns [count, columns] synthetic rows, whose values are spread over each column's."""


def compute_capacity(class_count: int, options: MethodOptions) -> int:
    """Returns `options.initial_capacity`, doubled until it is at least `class_count`."""
    return options.initial_capacity << ((class_count - 1) // options.initial_capacity).bit_length()
