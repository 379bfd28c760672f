"""Shuffled mini-batches, gathered in blocks of many steps."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfcl.training.devices import copy_to_device


class Stratum(NamedTuple):
    """Consecutive rows of the data that fill a fixed part of every batch.

    Attributes:
        rows: The number of rows in the stratum.
        rows_per_batch: The number of its rows in each batch.
    """

    rows: int
    rows_per_batch: int


class BatchSource(Protocol):
    """What `Loop` requires of `Batches`. `batch_bytes` is the size of one step's arrays."""

    batch_bytes: int

    def take(self, step_count: int) -> list[tf.Tensor]: ...


class Batches:
    """An infinite stream of batches.

    Args:
        arrays: The data, all with the same number of rows.
        strata: A partition of the rows, in order.
        seed: The seed that shuffles each stratum in each epoch. If None, rows keep their order.
        auxiliary: An independent stream, whose arrays `take` appends to its result.
    """

    def __init__(
        self,
        arrays: Sequence[np.ndarray],
        strata: Sequence[Stratum],
        seed: int | None,
        auxiliary: Batches | None = None,
    ) -> None:
        self._tensors = [copy_to_device(array) for array in arrays]
        self._strata = strata
        self._auxiliary = auxiliary
        self._generators = [] if seed is None else np.random.default_rng(seed).spawn(len(strata))
        self._queues = [np.empty(0, np.int64) for _ in strata]
        batch_size = sum(stratum.rows_per_batch for stratum in strata)
        self.batch_bytes = batch_size * sum(array[0].nbytes for array in arrays)

    @classmethod
    def from_arrays(cls, *arrays: np.ndarray, size: int, seed: int) -> Batches:
        return cls(arrays, [Stratum(len(arrays[0]), size)], seed)

    def take(self, step_count: int) -> list[tf.Tensor]:
        """Returns each array's next batches as [step_count, batch, ...], for data of any size."""
        index_blocks = []
        row_offset = 0
        for stratum_index, (row_count, rows_per_batch) in enumerate(self._strata):
            queue = self._queues[stratum_index]
            index_count = step_count * rows_per_batch
            if len(queue) < index_count:
                epochs = np.tile(np.arange(row_count), (-(-index_count // row_count), 1))
                if self._generators:
                    epochs = self._generators[stratum_index].permuted(epochs, axis=1)
                queue = np.append(queue, epochs)
            index_block = queue[:index_count].reshape(step_count, rows_per_batch)
            index_blocks.append(row_offset + index_block)
            self._queues[stratum_index] = queue[index_count:]
            row_offset += row_count
        blocks = [gather_rows(tensor, np.hstack(index_blocks)) for tensor in self._tensors]
        return blocks + (self._auxiliary.take(step_count) if self._auxiliary else [])


def gather_rows(tensor: tf.Tensor, row_indices: np.ndarray) -> tf.Tensor:
    with tf.device(tensor.device):
        return tf.gather(tensor, row_indices)
