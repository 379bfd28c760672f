"""The input of a method's update and its result."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfcl.common.errors import UserError
from tfcl.common.seeds import derive_seed

# The keys that a task's entry in the history and in a run's results has already.
RESERVED_FIGURE_NAMES = frozenset(
    (
        *("classes", "counts", "samples", "steps", "replayed_samples", "epochs", "train_seconds"),
        *(
            "fingerprint",
            "revision",
            "tested_classes",
            "test_samples",
            "compile_seconds",
            "requests",
        ),
    )
)


class Stage(NamedTuple):
    """The position in a protocol, which a blurred task's or a mini-batch's labels do not reveal.

    Attributes:
        number: The protocol's task, counted from 1.
        class_fraction: That task's fraction of the classes of all tasks so far.
    """

    number: int
    class_fraction: float


@dataclasses.dataclass(frozen=True)
class Task:
    """The training data of one update.

    Attributes:
        x: float32 [samples, features], scaled.
        y: int32 [samples], class ids, numbered in order of arrival.
        index: The number of earlier updates.
        old_class_count: The number of classes before this task.
        seed: For all of the update's random draws.
        stream: In a stream, the size of a mini-batch, on which a network takes one step. Else 0.
        is_continuation: Whether this is a stream's mini-batch other than the first of its
            evaluation interval.
        stage: The position in an experiment's protocol.
        weights: [samples], positive, for the mixture; or None.
        is_compared: Whether the state before the task stays stored beside the one after it, so
            that their difference must not single out a sample.
    """

    x: np.ndarray
    y: np.ndarray
    index: int
    old_class_count: int
    seed: int
    stream: int = 0
    is_continuation: bool = False
    stage: Stage | None = None
    weights: np.ndarray | None = None
    is_compared: bool = False

    @property
    def class_count(self) -> int:
        """The number of classes after this task."""
        return max(self.old_class_count, int(self.y.max()) + 1)

    def group_by_class(self) -> list[tuple[int, np.ndarray]]:
        """Returns each class id in `y`, ascending, with the indices of its rows."""
        order = np.argsort(self.y, kind="stable")
        class_ids, starts = np.unique(self.y[order], return_index=True)
        return list(zip(class_ids.tolist(), np.split(order, starts[1:]), strict=True))

    def split_stream(self) -> Iterator[Task]:
        """Yields a task for each mini-batch of `stream` rows."""
        old_class_count = self.old_class_count
        for batch_index, start in enumerate(range(0, len(self.y), self.stream)):
            mini_batch = dataclasses.replace(
                self,
                x=self.x[start : start + self.stream],
                y=self.y[start : start + self.stream],
                index=self.index + batch_index,
                old_class_count=old_class_count,
                seed=derive_seed(self.seed, "call", batch_index),
                is_continuation=batch_index > 0,
            )
            yield mini_batch
            old_class_count = mini_batch.class_count


@dataclasses.dataclass(frozen=True)
class Report:
    """The cost of an update.

    Attributes:
        steps: The number of training steps.
        replayed_samples: The number of stored or generated samples that were replayed.
        figures: The method's own metrics, which join the task's entry in the results.
        epochs: The number of passes over the task.
        compile_seconds: The time spent compiling loops. `Method` sets it.
    """

    steps: int = 0
    replayed_samples: int = 0
    figures: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    epochs: float = 0
    compile_seconds: float = 0

    def __post_init__(self) -> None:
        if reserved_names := sorted(self.figures.keys() & RESERVED_FIGURE_NAMES):
            raise UserError(
                f"Every task records {reserved_names[0]} already. Use another key in `figures`."
            )
        python_values = {
            name: None if value is None else np.asarray(value).item()
            for name, value in self.figures.items()
        }
        object.__setattr__(self, "figures", python_values)

    def __add__(self, later: Report) -> Report:
        return Report(
            self.steps + later.steps,
            self.replayed_samples + later.replayed_samples,
            later.figures,
            self.epochs + later.epochs,
        )
