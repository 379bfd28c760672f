"""How new and replayed samples are mixed: the constant, balanced and weighted scenarios."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tfcl.common.seeds import derive_seed
from tfcl.methods.base import Report, Task
from tfcl.training.batches import Batches, Stratum

# Maps a requested sample count to samples and class ids. Batches cycle through any number of them.
ReplaySampler = Callable[[int], tuple[ArrayLike, ArrayLike]]
_MIN_STEPS_PER_EPOCH = 10


def compute_current_fraction(task: Task) -> float:
    """Returns the task's fraction of the classes of all tasks so far."""
    if task.stage:
        return task.stage.class_fraction
    task_class_count = len(np.unique(task.y))
    return task_class_count / (task_class_count + task.old_class_count)


def compute_current_weight(task: Task, scenario: str | None) -> float:
    """Returns the weight w of the loss on the task's samples. The replay loss has 1 − w."""
    return (
        compute_current_fraction(task)
        if scenario == "weighted" or not task.old_class_count
        else 0.5
    )


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """A task's samples, followed by the replayed ones.

    Attributes:
        x: float32 [samples, features].
        y: int32 [samples], class ids.
        weights: float32 [samples], loss weights.
        strata: That of the task's samples, then that of the replayed ones, if any.
        seed: For shuffling. None preserves the order.
        replayed_sample_count: The number of samples that are replayed per epoch.
        extra_batches: Further arrays for the step, which are shuffled independently.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    strata: tuple[Stratum, ...]
    seed: int | None
    replayed_sample_count: int = 0
    extra_batches: Batches | None = None

    @classmethod
    def from_task(cls, task: Task, batch_size: int) -> TrainingSet:
        """Returns the task's samples, without replay.

        In a stream, the batches are its mini-batches, in order. A partial last one is padded by
        repeating its rows.
        """
        if not task.stream:
            return cls._create_without_replay(task, batch_size)
        row_count = len(task.y)
        full_rows, remainder = np.split(np.arange(row_count), [row_count - row_count % task.stream])
        rows = np.append(full_rows, np.resize(remainder, task.stream if len(remainder) else 0))
        padded_task = dataclasses.replace(task, x=task.x[rows], y=task.y[rows])
        return dataclasses.replace(cls._create_without_replay(padded_task, task.stream), seed=None)

    @classmethod
    def _create_without_replay(cls, task: Task, batch_size: int) -> TrainingSet:
        row_count = len(task.y)
        weights = np.ones(row_count, np.float32)
        return cls(task.x, task.y, weights, (Stratum(row_count, batch_size),), task.seed)

    @classmethod
    def create_with_replay(
        cls, task: Task, batch_size: int, scenario: str | None, sample_replay: ReplaySampler
    ) -> TrainingSet:
        """Returns the task's samples, mixed with replayed ones if there are old classes.

        Args:
            task: The current task.
            batch_size: The number of new and replayed samples per step. In a stream it is ignored:
                a batch is the mini-batch and as many replayed samples, so "balanced" acts as
                "weighted".
            scenario: "constant" replays half of each batch. "balanced" replays the old classes'
                fraction of it. "weighted" replays half, with that fraction as its loss weight.
            sample_replay: Provides the replayed samples.
        """
        if task.stream:
            batch_size = 2 * task.stream
            scenario = "weighted" if scenario == "balanced" else scenario
        if not task.old_class_count:
            return cls._create_without_replay(task, batch_size)
        current_fraction = compute_current_fraction(task) if scenario == "balanced" else 0.5
        requested_count = max(1, round(len(task.y) * (1 - current_fraction) / current_fraction))
        current_per_batch = min(max(1, round(batch_size * current_fraction)), batch_size - 1)
        current_weight = compute_current_weight(task, scenario)
        weights = (current_weight, 1 - current_weight) if scenario == "weighted" else (1, 1)
        replayed_x, replayed_y = map(np.asarray, sample_replay(requested_count))
        return cls(
            np.concatenate([task.x, replayed_x], dtype=np.float32),
            np.concatenate([task.y, replayed_y], dtype=np.int32),
            np.repeat(weights, (len(task.y), len(replayed_y))).astype(np.float32),
            (
                Stratum(len(task.y), current_per_batch),
                Stratum(len(replayed_y), batch_size - current_per_batch),
            ),
            task.seed,
            requested_count,
        )

    @property
    def steps_per_epoch(self) -> int:
        """The steps of one pass over the new samples, with a minimum for very small tasks."""
        row_count, rows_per_batch = self.strata[0]
        return max(-(-row_count // rows_per_batch), _MIN_STEPS_PER_EPOCH)

    def create_report(self, step_count: int) -> Report:
        row_count, rows_per_batch = self.strata[0]
        epoch_count = step_count * rows_per_batch / row_count
        return Report(step_count, self.replayed_sample_count, epochs=epoch_count)

    def create_batches(self) -> Batches:
        """Returns batches of `x`, `y` and `weights`, followed by the arrays of `extra_batches`."""
        arrays = (self.x, self.y, self.weights)
        seed = None if self.seed is None else derive_seed(self.seed, "order")
        return Batches(arrays, self.strata, seed, self.extra_batches)
