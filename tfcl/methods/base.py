"""The base class of methods whose state is Keras variables, and the types that a plugin needs."""

import abc
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfcl.backend.tensorflow_backend import is_tracing_portably
from tfcl.common.errors import UserError
from tfcl.common.seeds import derive_seed, seed_initializers
from tfcl.data.samples import Kind, Shape
from tfcl.methods import Training
from tfcl.methods.backbones import Backbone
from tfcl.methods.interfaces import BaseMethod, Editable, Generative, compute_capacity
from tfcl.methods.options import MethodOptions
from tfcl.methods.task import Report, Task
from tfcl.methods.variable_snapshot import Replica, VariableSnapshot
from tfcl.training.devices import check_gpu_is_used
from tfcl.training.keys import create_key
from tfcl.training.loop import DivergedError, record_compilations
from tfcl.training.state import (
    Stateful,
    assign_variables,
    check_state_is_tracked,
    collect_state,
    collect_variables,
    copy_into_larger,
    create_zeros,
)

__all__ = ["Editable", "Generative", "Method", "Report", "Task"]

MASKED_LOGIT = -1e30  # Finite, so that its product with 0 is 0.


class Method[OptionsT: MethodOptions](BaseMethod[OptionsT], Stateful):
    """A continual-learning method on TensorFlow. See `BaseMethod` for the arguments.

    Its state is the variables, layers and `Stateful` objects that `build` assigns to public
    attributes. That state is saved, rolled back after a failure, and copied when the classes
    exceed `capacity`, with no code in the subclass. Other public attributes must be constants.

    Attributes:
        known: An int64 variable, the number of classes including the current task's.
        known_before: An int64 variable, the number of classes before the current task.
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
        for name in ("backbone", "augment"):
            if getattr(training, name) and kind != "image":
                raise UserError(
                    f"--{name} needs images without an extractor, but the method receives vectors. "
                    "Remove it, or pass --extractor=none."
                )
        check_gpu_is_used()
        self.known = create_zeros(dtype="int64")
        self.known_before = create_zeros(dtype="int64")
        self._is_stale = True
        self._refresh_lock = threading.Lock()
        self._replica = Replica(self)
        self._live_snapshot = VariableSnapshot(self, self._replica)
        with seed_initializers(derive_seed(training.seed, "weights")):
            self.build()
        self._built_state = collect_state(self)

    @abc.abstractmethod
    def build(self) -> None:
        """Creates every variable, allocated for `capacity` classes."""

    @abc.abstractmethod
    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """Maps [batch, size] to [batch, capacity]. The logits of unknown classes are ignored."""

    def outputs(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns `logits` and any further per-sample outputs, all of which are exported."""
        return {"logits": self.logits(x)}

    def make_backbone(self) -> keras.Layer:
        """Returns a new `--backbone`, from [batch, size] to features. Train it in training mode."""
        return Backbone(self.training.backbone or "resnet18", self.shape)

    def refresh(self) -> None:
        """Recomputes the values that prediction derives from the state."""

    def declare_state(self) -> dict[str, Any]:
        return {"known": self.known, "known_before": self.known_before}

    def refresh_if_stale(self) -> None:
        with self._refresh_lock:
            if self._is_stale:
                self.refresh()
                self._is_stale = False

    @functools.cached_property
    def _traced_outputs(self) -> tf.types.experimental.ConcreteFunction:
        function = tf.function(lambda x: dict(self.outputs(x)), autograph=False)
        return function.get_concrete_function(tf.TensorSpec((None, self.size)))

    def create_graph_scorer(self) -> Callable[[tf.Tensor], dict[str, tf.Tensor]]:
        self.refresh_if_stale()
        return self.outputs if is_tracing_portably() else self._traced_outputs

    def get_snapshot(self) -> VariableSnapshot:
        return self._live_snapshot

    def fit_task(self, task: Task) -> tuple[Self, Report]:
        previous_state = self.get_state()
        self._live_snapshot.detach(previous_state)
        self._live_snapshot = VariableSnapshot(self, self._replica)
        self._is_stale = True
        try:
            with record_compilations() as durations:
                report = self._learn_task_or_stream(task)
            check_state_is_tracked(self._built_state, collect_state(self))
            floats = (value for value in self.get_state().values() if value.dtype.is_floating)
            if not all(np.isfinite(tf.reduce_sum(value)) for value in floats):
                raise DivergedError
        except BaseException:
            # Through `_built_state`, because `learn` may have rebound the attributes.
            variables = {key: self._built_state[key] for key in previous_state}
            assign_variables(variables, previous_state)
            self._is_stale = True
            raise
        return self, dataclasses.replace(report, compile_seconds=sum(durations))

    def set_class_counts(self, old_class_count: int, class_count: int) -> None:
        self.known_before.value.assign(old_class_count)  # Keras's own checks would slow a stream.
        self.known.value.assign(class_count)

    def get_class_count(self) -> int:
        return int(self.known.numpy())

    def create_key(self, seed: int) -> tf.Tensor:
        return create_key(seed)

    def mask_logits(self, logits: tf.Tensor, old_classes_only: bool = False) -> tf.Tensor:
        """Excludes the unknown classes from [batch, capacity] logits, and optionally those that
        the current task introduces.
        """
        class_count = self.known_before if old_classes_only else self.known
        is_known = tf.range(self.capacity, dtype=tf.int64) < class_count.value
        return tf.where(is_known, logits, MASKED_LOGIT)

    def scheduled(self, length: float) -> int:
        """Returns a training `length` multiplied by `schedule_scale`, and at least 1."""
        return max(1, round(length * self.training.schedule_scale))

    def steps_for(self, task: Task, length: float) -> int:
        """Returns `scheduled(length)` or, in a stream, one step per mini-batch."""
        return -(-len(task.y) // task.stream) if task.stream else self.scheduled(length)

    def get_state(self) -> dict[str, tf.Tensor]:
        # TensorFlow shares each buffer until its variable is written, so this copies nothing.
        return {key: tf.identity(v.value) for key, v in collect_variables(self).items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        assign_variables(collect_variables(self), state)
        self._is_stale = True

    def ensure_capacity(self, class_count: int) -> Self:
        if class_count <= self.capacity:
            return self
        larger = self.create_unfitted(self.shape, compute_capacity(class_count, self.options))
        copy_into_larger(self, larger)
        return larger


def draw_class_ids(count: int, key: tf.Tensor, class_count: keras.Variable) -> tf.Tensor:
    """Returns [count] int32 ids, uniform below `class_count`."""
    return tf.random.stateless_uniform([count], key, 0, tf.cast(class_count, tf.int32), tf.int32)
