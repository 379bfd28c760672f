"""The base class of methods whose loss treats new and stored samples differently."""

import abc
import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.common.seeds import derive_seed
from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.replay.buffer import Buffer
from tfcl.methods.replay.options import BufferOptions
from tfcl.methods.scenarios import TrainingSet
from tfcl.training.batches import Batches


class Rehearsal[OptionsT: BufferOptions](Classifier[OptionsT]):
    """Half of each batch is new samples, and half comes from `buffer`."""

    def build(self) -> None:
        super().build()
        self.buffer = Buffer(self.options.buffer, self.size)
        self._loop = self.create_loop(
            lambda _, x, y, __, slots: self.run_rehearsal_step(self.augment(x), y, slots)
        )

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "buffer": self.buffer,
        }

    @abc.abstractmethod
    def run_rehearsal_step(self, x: tf.Tensor, y: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
        """Applies one update and returns its scalar loss.

        Args:
            x: [batch, features], augmented new samples.
            y: [batch], their class ids.
            slots: [batch, 2], slots of `buffer`. They are placeholders while it is empty.
        """

    def train_with_rehearsal(self, task: Task) -> Report:
        """Trains on `task` and `buffer` with `run_rehearsal_step`. It adds nothing to `buffer`."""
        batch_size = task.stream or self.options.batch_size // 2
        slots = self.buffer.select_slots(task)
        replayed_count = len(task.y) if len(slots) else 0
        slots = slots if replayed_count else np.zeros((1, 2), np.int64)
        seed = derive_seed(task.seed, "slots")
        training_set = dataclasses.replace(
            TrainingSet.from_task(task, batch_size),
            replayed_sample_count=replayed_count,
            extra_batches=Batches.from_arrays(slots, size=batch_size, seed=seed),
        )
        return self.train_network(self._loop, task, training_set)

    def gather_replay(self, slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the augmented samples at `slots` of `buffer`, and their class ids."""
        x, y = self.buffer.gather_samples(slots)
        return self.augment(x), y

    def get_replay_mask(self) -> tf.Tensor:
        """Returns 0.0 if `buffer` is empty, else 1.0, so that all tasks use one compiled step."""
        return tf.cast(self.buffer.seen_counts[0] > 0, tf.float32)
