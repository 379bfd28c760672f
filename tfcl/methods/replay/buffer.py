"""The replay buffer of the methods that store real samples."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfcl.common.seeds import derive_seed
from tfcl.methods.base import Task
from tfcl.training.state import Stateful, create_zeros


class Buffer(Stateful):
    """Reservoir samples (Vitter, 1985): one reservoir for all classes, or one per class.

    A slot is the pair (reservoir index, position in the reservoir).

    Attributes:
        x: float32 [reservoir_count, capacity, feature_count].
        y: int64 [reservoir_count, capacity], class ids.
        seen_counts: int64 [reservoir_count], the number of samples passed to each reservoir.
    """

    def __init__(self, capacity: int, feature_count: int, reservoir_count: int = 1) -> None:
        self.x = create_zeros(reservoir_count, capacity, feature_count)
        self.y = create_zeros(reservoir_count, capacity, dtype="int64")
        self.seen_counts = create_zeros(reservoir_count, dtype="int64")

    def declare_state(self) -> dict[str, Any]:
        return {
            "x": self.x,
            "y": self.y,
            "seen": self.seen_counts,
        }

    def add(self, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """Samples from `task`. Returns the [n, 2] slots written, and the samples stored there."""
        generator = np.random.default_rng(derive_seed(task.seed, "buffer"))
        seen_counts = np.array(self.seen_counts.numpy())
        groups = task.group_by_class() if len(seen_counts) > 1 else [(0, np.arange(len(task.y)))]
        slots = []
        stored_rows = []
        for reservoir_index, rows in groups:
            row_by_position = assign_reservoir_slots(
                seen_counts[reservoir_index], len(rows), self.x.shape[1], generator
            )
            slots += [(reservoir_index, position) for position in row_by_position]
            stored_rows += rows[list(row_by_position.values())].tolist()
            seen_counts[reservoir_index] += len(rows)
        indices = np.array(slots, np.int64).reshape(-1, 2)
        x = task.x[stored_rows]
        self.x.value.scatter_nd_update(indices, x)
        self.y.value.scatter_nd_update(indices, task.y[stored_rows].astype(np.int64))
        self.seen_counts.assign(seen_counts)
        return indices, x

    def select_slots(self, task: Task) -> np.ndarray:
        """Returns the [n, 2] slots to replay: all, or in a stream up to `task.stream` at random.

        A reservoir with fewer samples than another repeats its slots, so all have equal weight.
        """
        stored_counts = np.minimum(self.seen_counts.numpy(), self.x.shape[1])
        # Class ids are consecutive, so the non-empty reservoirs come first.
        flat_indices = np.arange(np.count_nonzero(stored_counts) * stored_counts.max())
        if 0 < task.stream < len(flat_indices):
            generator = np.random.default_rng(derive_seed(task.seed, "replay"))
            flat_indices = generator.choice(flat_indices, task.stream, replace=False)
        reservoir_indices, positions = np.divmod(flat_indices, stored_counts.max() or 1)
        return np.column_stack([reservoir_indices, positions % stored_counts[reservoir_indices]])

    def gather_samples(self, slots: np.ndarray | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the [n, features] samples and the [n] int32 class ids at [n, 2] `slots`."""
        return gather_slots(self.x, slots), tf.cast(gather_slots(self.y, slots), tf.int32)

    def get_samples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns all stored samples and their class ids."""
        is_occupied = np.arange(self.x.shape[1]) < self.seen_counts.numpy()[:, None]
        return self.x.numpy()[is_occupied], self.y.numpy()[is_occupied].astype(np.int32)

    def replace_samples(self, x: np.ndarray, y: np.ndarray) -> None:
        """Replaces the contents of a buffer of one reservoir with `x` and `y`, in their order."""
        padding = (0, self.x.shape[1] - len(y))
        self.x.assign(np.pad(x, (padding, (0, 0)))[None])
        self.y.assign(np.pad(y, padding)[None])
        self.seen_counts.assign([len(y)])


def gather_slots(variable: keras.Variable, slots: np.ndarray | tf.Tensor) -> tf.Tensor:
    """Returns the entries of `variable` at `slots`. XLA's `gather_nd` accepts only tensors."""
    return tf.gather_nd(tf.convert_to_tensor(variable), slots)


def assign_reservoir_slots(
    seen_count: int, new_count: int, capacity: int, generator: np.random.Generator
) -> dict[int, int]:
    """Maps each position of a reservoir that is written to the index of a new sample.

    Each of the `seen_count + new_count` samples is then stored with equal probability.
    """
    arrival_indices = seen_count + np.arange(new_count)
    positions = np.where(
        arrival_indices < capacity, arrival_indices, generator.integers(arrival_indices + 1)
    )
    return {positions[row]: row for row in np.flatnonzero(positions < capacity).tolist()}
