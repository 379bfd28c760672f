"""DER++: replays stored samples, with their labels and their stored logits."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.common.progress import track_progress
from tfcl.common.seeds import derive_seed
from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.losses import compute_cross_entropy
from tfcl.methods.replay.buffer import Buffer, assign_reservoir_slots
from tfcl.methods.replay.options import DarkReplayOptions
from tfcl.methods.scenarios import TrainingSet
from tfcl.training.batches import Batches, gather_rows
from tfcl.training.devices import copy_to_device
from tfcl.training.state import create_zeros


class DarkExperienceReplay(Classifier[DarkReplayOptions]):
    """Buzzega et al., "Dark experience for general continual learning" (2020).

        loss = CE(new) + α·mean((logits − stored logits)²) + β·CE(stored)

    Each term has its own batch of equal size. A sample enters the reservoir in a step that trains
    on it, with the logits of that step. All outputs are trained from the start, so the stored
    logits also suppress future classes.
    """

    by_call = False  # No step depends on the task's boundaries.

    def build(self) -> None:
        super().build()
        self.buffer = Buffer(self.options.buffer, self.size)
        # Logits are stored as offsets from a sample's minimum, so that outputs that are added
        # later, with offset 0, get that minimum as their target.
        self.min_logits = create_zeros(1, self.options.buffer, 1)
        self.logit_offsets = create_zeros(1, self.options.buffer, self.capacity)
        self._loop = self.create_loop(lambda _, *batch: self.run_replay_step(*batch))

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "buffer": self.buffer,
            "lowest_logits": self.min_logits,
            "logit_heights": self.logit_offsets,
        }

    def learn(self, task: Task) -> Report:
        training_set = TrainingSet.from_task(task, self.options.batch_size // 2)
        step_count = self.start_schedule(task, training_set)
        batches = ReservoirBatches(training_set, self.buffer, step_count, task.seed)
        with track_progress("Training", step_count) as advance:
            self._loop.run(batches, step_count, task.seed, advance)
        batches.write_buffer()
        epoch_count = training_set.create_report(step_count).epochs
        return Report(step_count, replayed_samples=2 * len(task.y), epochs=epoch_count)

    def run_replay_step(
        self, x: tf.Tensor, y: tf.Tensor, read_slots: tf.Tensor, written_slots: tf.Tensor
    ) -> tf.Tensor:
        """Applies one update and returns its loss.

        Args:
            x: [3·batch, features]: new samples, those for β, and those for α.
            y: [3·batch], their class ids.
            read_slots: [batch], the slots of the last third; −1 while the buffer is empty.
            written_slots: [batch], the distinct slots that the new samples enter, or −1.
        """
        options = self.options
        x = self.augment(x)
        slots = tf.maximum(read_slots, 0)
        target_logits = tf.gather(self.min_logits.value, slots, axis=1)[0]
        target_logits += tf.gather(self.logit_offsets.value, slots, axis=1)[0]
        new_labels, stored_labels, _ = tf.split(tf.one_hot(y, self.capacity), 3)
        replay_mask = tf.cast(read_slots[0] >= 0, tf.float32)

        def compute_loss() -> tf.Tensor:
            new_logits, stored_logits, matched_logits = tf.split(self.network(x, training=True), 3)
            self._store_logits(tf.stop_gradient(new_logits), written_slots)
            logit_error = tf.reduce_mean(tf.square(matched_logits - target_logits))
            label_error = tf.reduce_mean(compute_cross_entropy(stored_labels, stored_logits))
            replay_loss = options.alpha * logit_error + options.beta * label_error
            new_loss = tf.reduce_mean(compute_cross_entropy(new_labels, new_logits))
            return new_loss + replay_mask * replay_loss

        return self.optimizer.minimize(compute_loss)

    def _store_logits(self, logits: tf.Tensor, slots: tf.Tensor) -> None:
        """Gathers instead of scattering, which would run row by row on a GPU."""
        is_source = tf.range(self.options.buffer)[:, None] == slots
        is_written = tf.reduce_any(is_source, axis=1, keepdims=True)
        rows = tf.argmax(tf.cast(is_source, tf.int32), axis=1)
        minima = tf.reduce_min(logits, axis=1, keepdims=True)
        for variable, values in ((self.min_logits, minima), (self.logit_offsets, logits - minima)):
            variable.value.assign(tf.where(is_written, tf.gather(values, rows), variable.value))


class ReservoirBatches:
    """The arguments of `run_replay_step`, for a reservoir that changes after every step.

    Which sample is in which slot does not depend on the network, so it is simulated on the host.
    Each sample is offered once, in a random epoch. That gives the paper's distribution over samples
    and steps, without letting a small task, which has many epochs, fill the buffer with copies.
    """

    def __init__(
        self, training_set: TrainingSet, buffer: Buffer, step_count: int, seed: int
    ) -> None:
        capacity = buffer.x.shape[1]
        self._buffer = buffer
        self._x = copy_to_device(np.concatenate([buffer.x.numpy()[0], training_set.x]))
        self._y = copy_to_device(np.append(buffer.y.numpy()[0], training_set.y).astype(np.int32))
        self._rows_by_slot = np.arange(capacity)  # Rows of `_x`.
        self._seen_count = int(buffer.seen_counts.numpy()[0])
        self._step_count = step_count
        self._first_step = 0
        self._generator = np.random.default_rng(derive_seed(seed, "buffer"))
        epoch_count = int(training_set.create_report(step_count).epochs)
        self._offer_epochs = self._generator.integers(max(epoch_count, 1), size=len(training_set.y))
        new_rows = capacity + np.arange(len(training_set.y))
        self._new_rows = Batches([new_rows], training_set.strata, training_set.seed)
        self.batch_bytes = 3 * training_set.strata[0].rows_per_batch * training_set.x[0].nbytes

    def take(self, step_count: int) -> list[tf.Tensor]:
        new_rows = self._new_rows.take(step_count)[0].numpy()
        batch_size = new_rows.shape[1]
        capacity = len(self._rows_by_slot)
        # While the buffer is empty, the new samples stand in, so that batch norm is unaffected.
        rows = np.tile(new_rows, 3)
        read_slots, written_slots = np.full((2, *new_rows.shape), -1, np.int32)
        positions = self._first_step * batch_size + np.arange(new_rows.size).reshape(new_rows.shape)
        is_offered = positions // len(self._offer_epochs) == self._offer_epochs[new_rows - capacity]
        for step in range(min(step_count, self._step_count - self._first_step)):
            if stored_count := min(self._seen_count, capacity):
                slots = [
                    self._generator.choice(stored_count, batch_size, stored_count < batch_size)
                    for _ in range(2)
                ]
                rows[step, batch_size:] = self._rows_by_slot[np.concatenate(slots)]
                read_slots[step] = slots[1]
            indices = np.flatnonzero(is_offered[step])
            assignments = assign_reservoir_slots(
                self._seen_count, len(indices), capacity, self._generator
            )
            for slot, position in assignments.items():
                written_slots[step, indices[position]] = slot
                self._rows_by_slot[slot] = new_rows[step, indices[position]]
            self._seen_count += len(indices)
        self._first_step += step_count
        samples = [gather_rows(tensor, rows) for tensor in (self._x, self._y)]
        return [*samples, tf.constant(read_slots), tf.constant(written_slots)]

    def write_buffer(self) -> None:
        """Stores the reservoir's samples as of the last step."""
        rows = self._rows_by_slot[None]
        self._buffer.x.assign(gather_rows(self._x, rows))
        self._buffer.y.assign(tf.cast(gather_rows(self._y, rows), tf.int64))
        self._buffer.seen_counts.assign([self._seen_count])
