"""The record of a model's tasks and edits."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from tfcl.data.labels import Classes, Label
from tfcl.model.file_records import FileRecord

# The stored key of each scalar field. Other keys of a stored task are the method's figures.
_TASK_KEYS = {
    "sample_count": "samples",
    "step_count": "steps",
    "replayed_sample_count": "replayed_samples",
    "epoch_count": "epochs",
    "train_seconds": "train_seconds",
    "compile_seconds": "compile_seconds",
    "request_count": "requests",
    "fingerprint": "fingerprint",
    "revision": "revision",
}
_ADDITIVE_FIELDS = (
    *("sample_count", "step_count", "replayed_sample_count", "request_count"),
    *("train_seconds", "compile_seconds"),
)
_EDIT_KEYS = {
    "operation": "edit",
    "class_count": "classes",
    "preceding_task_count": "after_tasks",
    "fingerprint": "fingerprint",
    "revision": "revision",
}


@dataclasses.dataclass(frozen=True)
class StreamEvaluation:
    """The test accuracy after an evaluation interval of an experiment's streamed task."""

    task_number: int
    accuracy: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskRecord:
    """One update.

    Attributes:
        classes: The labels of its samples.
        class_sample_counts: For each of `classes`. None if format 1 did not record them.
        figures: The method's own metrics.
        compile_seconds: The part of `train_seconds` in which loops were compiled.
        request_count: The number of a server's updates that it sums, or 0 for any other task.
        fingerprint: A digest of its labelled samples. Empty once one of its classes is forgotten.
        revision: The model's revision after it. Empty if that was erased or was another model's.
    """

    classes: Classes
    class_sample_counts: tuple[int, ...] | None
    sample_count: int
    step_count: int = 0
    replayed_sample_count: int = 0
    epoch_count: float | None = None
    figures: Mapping[str, float | None]
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    request_count: int = 0
    fingerprint: str
    revision: str
    stream_evaluation: StreamEvaluation | None = None

    def to_config(self) -> dict[str, Any]:
        """Returns its entry in `model.json`, in `Learner.tasks` and in a run's results."""
        config = {
            "classes": list(self.classes),
            "counts": self.class_sample_counts and list(self.class_sample_counts),
            **{key: getattr(self, name) for name, key in _TASK_KEYS.items()},
            **self.figures,
        }
        if self.epoch_count is None:
            del config["epochs"]
        if not self.request_count:
            del config["requests"]
        if evaluation := self.stream_evaluation:
            config["stretch_of_task"] = evaluation.task_number
            config["accuracy_so_far"] = evaluation.accuracy
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        remaining = dict(config)
        fields = {name: remaining.pop(key) for name, key in _TASK_KEYS.items() if key in remaining}
        if "stretch_of_task" in remaining:
            fields["stream_evaluation"] = StreamEvaluation(
                remaining.pop("stretch_of_task"), remaining.pop("accuracy_so_far", None)
            )
        classes = tuple(remaining.pop("classes"))
        counts = tuple(remaining.pop("counts") or ()) or None
        return cls(classes=classes, class_sample_counts=counts, figures=remaining, **fields)

    def add_record(self, later: Self) -> Self:
        """Returns `later`, with the counts and costs of both."""
        counts = collections.Counter[Any]()
        for record in (self, later):
            counts.update(dict(zip(record.classes, record.class_sample_counts or (), strict=True)))
        classes = tuple(sorted(counts))
        sums = {name: getattr(self, name) + getattr(later, name) for name in _ADDITIVE_FIELDS}
        return dataclasses.replace(
            later,
            classes=classes,
            class_sample_counts=tuple(map(counts.__getitem__, classes)),
            **sums,
        )

    def rename_classes(self, new_labels: Mapping[Label, Label | None]) -> Self | None:
        """Returns the record with classes renamed, joined or, for None, removed; or None if no
        class remains.
        """
        counts = collections.Counter[Any]()
        old_counts = self.class_sample_counts or [0] * len(self.classes)
        for label, count in zip(self.classes, old_counts, strict=True):
            counts[new_labels.get(label, label)] += count
        record = self
        if None in counts:
            sample_count = self.sample_count - counts.pop(None)
            record = dataclasses.replace(self, sample_count=sample_count, fingerprint="")
        if not counts:
            return None
        new_counts = self.class_sample_counts and tuple(counts.values())
        return dataclasses.replace(record, classes=tuple(counts), class_sample_counts=new_counts)


@dataclasses.dataclass(frozen=True)
class EditRecord:
    operation: str  # The name of its flag, such as "forget".
    class_count: int
    preceding_task_count: int
    revision: str
    fingerprint: str = ""  # Of the samples that "remove" removed.

    def to_config(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _EDIT_KEYS.items()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{name: config[key] for name, key in _EDIT_KEYS.items()})


@dataclasses.dataclass(frozen=True)
class History:
    """The records, oldest first, and the other ancestors of a revision.

    Attributes:
        files: Those that `tfcl learn` has read, unless their samples have identities.
        unlisted_revisions: Ancestors that edits removed from the records. They are not saved.
        erased_revisions: Ancestors with samples that have been removed since. They are not saved.
    """

    tasks: tuple[TaskRecord, ...] = ()
    edits: tuple[EditRecord, ...] = ()
    files: tuple[FileRecord, ...] = ()
    unlisted_revisions: frozenset[str] = frozenset()
    erased_revisions: frozenset[str] = frozenset()

    def get_revisions(self) -> frozenset[str]:
        records: tuple[TaskRecord | EditRecord, ...] = (*self.tasks, *self.edits)
        return self.unlisted_revisions | {record.revision for record in records} - {""}

    def get_fingerprints(self) -> set[str]:
        return {task.fingerprint for task in self.tasks} - {""}

    def count_samples(self) -> int:
        return sum(task.sample_count for task in self.tasks)

    def count_class_samples(self) -> dict[Label, int]:
        """Returns the sample count by label, except where format 1 did not record it."""
        counts = collections.Counter[Label]()
        for task in self.tasks:
            counts.update(dict(zip(task.classes, task.class_sample_counts or (), strict=False)))
        uncounted = {
            label for task in self.tasks if not task.class_sample_counts for label in task.classes
        }
        return {label: count for label, count in counts.items() if label not in uncounted}

    def subtract_samples(self, removed_counts: Mapping[Label, int], fingerprint: str) -> Self:
        """Lowers the counts of the task with this fingerprint, or else of the newest tasks."""
        remaining = collections.Counter(removed_counts)
        tasks = dict(enumerate(self.tasks))
        for index in sorted(
            tasks, key=lambda i: (not fingerprint or tasks[i].fingerprint != fingerprint, -i)
        ):
            task = tasks[index]
            counts = collections.Counter(
                dict(zip(task.classes, task.class_sample_counts or (), strict=False))
            )
            if removed := counts & remaining:
                remaining -= removed
                counts -= removed
                tasks[index] = dataclasses.replace(
                    task,
                    classes=tuple(counts),
                    class_sample_counts=tuple(counts.values()),
                    sample_count=counts.total(),
                    fingerprint="",
                )
        return dataclasses.replace(
            self, tasks=tuple(task for task in tasks.values() if task.classes)
        )

    def count_updates(self) -> int:
        return sum(task.request_count or 1 for task in self.tasks)

    def mark_last_task_as_served(self) -> Self:
        task = dataclasses.replace(self.tasks[-1], request_count=1, fingerprint="")
        return dataclasses.replace(self, tasks=(*self.tasks[:-1], task))

    def compact(self) -> Self:
        """Joins a server's last update to its earlier ones, so that the history does not grow."""
        tasks = self.tasks
        edits = self.edits
        if len(tasks) > 1 and tasks[-1].request_count and tasks[-2].request_count:
            tasks = (*tasks[:-2], tasks[-2].add_record(tasks[-1]))
            edits = tuple(dataclasses.replace(edit, fingerprint="") for edit in edits)
        if len(edits) > 1 and edits[-2].operation == edits[-1].operation == "remove":
            edits = (*edits[:-2], edits[-1])
        return type(self)(tasks, edits, self.files)

    def clear_revisions(self) -> Self:
        """Returns the history without the revision of any record."""
        return dataclasses.replace(
            self,
            tasks=tuple(dataclasses.replace(task, revision="") for task in self.tasks),
            edits=tuple(
                dataclasses.replace(edit, revision="", fingerprint="") for edit in self.edits
            ),
        )
