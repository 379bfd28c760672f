"""Scores a model on the test samples of a run's tasks."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfcl.data.labels import Classes
from tfcl.experiment import metrics
from tfcl.experiment.protocols import TaskPlan
from tfcl.experiment.task_samples import TaskSamples
from tfcl.model.model import Model


class Predictions(NamedTuple):
    """A model's results on test samples.

    Attributes:
        y: [samples], the true labels.
        is_correct: [samples], whether the predicted label equals `y`.
        confidences: [samples], the probability of the predicted label.
    """

    y: np.ndarray
    is_correct: np.ndarray
    confidences: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Predictions]) -> Predictions:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select_classes(self, classes: Classes) -> Predictions:
        row_mask = np.isin(self.y, classes)
        return Predictions(*(column[row_mask] for column in self))

    @property
    def accuracy(self) -> float:
        return float(self.is_correct.mean())


def predict_tasks(
    model: Model, samples: TaskSamples, tasks: Sequence[TaskPlan]
) -> list[Predictions]:
    """Returns the predictions for each of `tasks`, made among all of the model's classes."""
    predictions_by_view = {}
    for view in {task.views[0] for task in tasks}:
        classes = [label for task in tasks if task.views[0] == view for label in task.classes]
        test_set = samples.load_test_set(view).select_classes(tuple(classes))
        outputs = model.predictor.predict(test_set.x, top_k=1, include_extras=False)
        predictions_by_view[view] = Predictions(
            test_set.y, outputs["label"] == test_set.y, outputs["probabilities"][:, 0]
        )
    return [predictions_by_view[task.views[0]].select_classes(task.classes) for task in tasks]


def compute_stream_accuracy(
    model: Model, samples: TaskSamples, started_tasks: Sequence[TaskPlan]
) -> float | None:
    """Returns the accuracy on the model's classes in the domains of `started_tasks`.

    It applies at any position in a stream, and is None if those classes have no test samples.
    """
    known_labels = set(model.labels.labels)
    views = {task.views[0] for task in started_tasks}
    tasks = [
        dataclasses.replace(task, classes=tuple(known_labels.intersection(task.classes)))
        for task in samples.tasks
        if task.views[0] in views and known_labels.intersection(task.classes)
    ]
    if not any(
        np.isin(samples.load_test_set(task.views[0]).y, task.classes).any() for task in tasks
    ):
        return None
    return Predictions.concatenate(predict_tasks(model, samples, tasks)).accuracy


def compute_final_scores(
    model: Model, samples: TaskSamples, task_predictions: Sequence[Predictions]
) -> dict[str, float | None]:
    """Returns the metrics that are computed only after the last task.

    Args:
        model: The model after the last task.
        samples: The run's samples.
        task_predictions: The result of `predict_tasks` for all of `samples.tasks`.
    """
    pooled = Predictions.concatenate(task_predictions)
    is_correct_given_task = []
    for task in samples.tasks:
        test_set = samples.load_test_set(task.views[0]).select_classes(task.classes)
        predicted_labels = model.predictor.predict_among(test_set.x, np.array(task.classes))
        is_correct_given_task.append(predicted_labels == test_set.y)
    return {
        "class_accuracy": metrics.compute_mean_recall(pooled.y, pooled.is_correct),
        **metrics.compute_base_and_novel_accuracies(
            [predictions.accuracy for predictions in task_predictions],
            [len(predictions.y) for predictions in task_predictions],
        ),
        "task_incremental_accuracy": float(np.concatenate(is_correct_given_task).mean()),
    }
