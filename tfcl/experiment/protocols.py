"""Converts a split into tasks, each with its training rows and its views."""

import dataclasses

import numpy as np

from tfcl.data.labels import Classes
from tfcl.experiment.settings import Protocol
from tfcl.experiment.views import IDENTITY_VIEW, View, create_domain_views


@dataclasses.dataclass(frozen=True)
class TaskPlan:
    """The definition of one task.

    Attributes:
        classes: The classes that it is tested on. With `blur`, it is also trained on others.
        rows: Ascending indices into the training set.
        views: It is trained on all of them, and tested on the first.
    """

    classes: Classes
    rows: np.ndarray
    views: tuple[View, ...] = (IDENTITY_VIEW,)


def plan_tasks(
    protocol: Protocol, split: list[Classes], y: np.ndarray, seed: int
) -> list[TaskPlan]:
    """Returns the tasks in training order. They do not depend on the method.

    Args:
        protocol: Supplies `shots`, `imbalance`, `blur`, `domains` and `views`.
        split: The classes of each task. With `domains`, every task has all of them.
        y: [samples], the labels of the training set.
        seed: For the selection of rows by `shots` and `blur`.
    """
    generator = np.random.default_rng([seed, 0])
    all_classes = sum(split, ())
    rows_by_label = select_long_tail(y, all_classes, protocol.imbalance)
    task_specs: list[tuple[Classes, tuple[View, ...]]]
    if protocol.domains:
        task_specs = [(all_classes, (view,)) for view in create_domain_views(protocol.domains)]
    else:
        views = (IDENTITY_VIEW, *(View("cropped", index) for index in range(protocol.views)))
        task_specs = [
            (classes, views if task_index else (IDENTITY_VIEW,))
            for task_index, classes in enumerate(split)
        ]

    rows_by_task: list[list[np.ndarray]] = [[] for _ in task_specs]
    for task_index, (classes, _) in enumerate(task_specs):
        other_tasks = generator.permutation(np.delete(np.arange(len(task_specs)), task_index))
        for label in classes:
            max_row_count = protocol.shots if task_index else None
            rows = generator.permutation(rows_by_label[label])[:max_row_count]
            moved_count = 0
            if len(other_tasks):
                # At least one sample stays, because the class is tested from this task on.
                moved_count = min(round(protocol.blur * len(rows)), len(rows) - 1)
            rows_by_task[task_index].append(rows[moved_count:])
            # The rotation prevents one task from receiving the remainder of every class.
            other_tasks = np.roll(other_tasks, moved_count)
            for offset, target_index in enumerate(other_tasks[:moved_count]):
                rows_by_task[target_index].append(rows[offset : moved_count : len(other_tasks)])
    return [
        TaskPlan(classes, np.sort(np.concatenate(rows)), task_views)
        for (classes, task_views), rows in zip(task_specs, rows_by_task, strict=True)
    ]


def select_long_tail(y: np.ndarray, classes: Classes, ratio: float) -> dict[object, np.ndarray]:
    """Returns, for each of `classes`, the indices in `y` of its first rows, at least one.

    The selected fraction decreases geometrically from 1 for the first class to 1/`ratio` for the
    last.
    """
    labels, class_ids, counts = np.unique(y, return_inverse=True, return_counts=True)
    row_groups = np.split(np.argsort(class_ids, kind="stable"), np.cumsum(counts)[:-1])
    rows_by_label = dict(zip(labels.tolist(), row_groups, strict=True))
    fractions = np.geomspace(1, 1 / ratio, len(classes))
    return {
        label: rows_by_label[label][: max(1, round(fraction * len(rows_by_label[label])))]
        for label, fraction in zip(classes, fractions, strict=True)
    }
