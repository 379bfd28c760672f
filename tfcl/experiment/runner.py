"""Trains on an experiment's tasks in order, and saves and evaluates the model after each."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.common.errors import UserError
from tfcl.common.progress import logger
from tfcl.common.seeds import derive_seed
from tfcl.data.dataset import Labelled
from tfcl.data.labels import Classes
from tfcl.experiment import generation, image_grids, metrics, scoring
from tfcl.experiment.plan import Plan
from tfcl.experiment.protocols import TaskPlan
from tfcl.experiment.run_directory import Results, RunDirectory
from tfcl.experiment.settings import Experiment
from tfcl.experiment.task_samples import TaskSamples
from tfcl.methods.options import NetworkOptions
from tfcl.methods.task import Stage
from tfcl.model.history import StreamEvaluation, TaskRecord
from tfcl.model.model import Model
from tfcl.model.persistence import load_model, save_model
from tfcl.serving.export import export_model
from tfcl.statistics.probability_metrics import compute_calibration_error
from tfcl.storage.manifest import contains_model
from tfcl.training.devices import describe_device

_QUERY_COUNT = 10  # The number of new samples in a grid of responses.
_STREAM_EVALUATION_COUNT = 20  # Approximate. Every task has at least one evaluation.
Entry = dict[str, Any]


class Runner:
    """Runs an experiment in stages, numbered from 1, each of which ends with an evaluation.

    A stage is one task or, for a single-task method such as `joint`, all tasks. The model is saved
    before its stage is recorded, so a resumed run does not repeat the training of a saved stage.

    Args:
        experiment: The settings.
        plan: The result of `create_plan(experiment)`.
        directory: Receives the model, the figures and the results.
        slow_hint: Is logged if pre-training is estimated to take more than an hour.
    """

    def __init__(
        self, experiment: Experiment, plan: Plan, directory: RunDirectory, slow_hint: str = ""
    ) -> None:
        self.experiment = experiment
        self.plan = plan
        self.directory = directory
        self.samples = TaskSamples(experiment, plan, slow_hint)
        tasks = self.samples.tasks
        is_single_task = experiment.model.options.single_task
        self.tasks_by_stage = [tasks] if is_single_task else [[task] for task in tasks]

    def run(self, stages: list[Entry]) -> Results:
        """Runs the stages after those in `stages`, exports the model and returns the results."""
        path = self.directory.path
        model = load_model(path / "model") if contains_model(path / "model") else None
        fitted_stage_count = len(_create_task_entries(model)) if model else 0
        if model:
            self._check_same_extractor(model)
            logger.info("Resuming after task %d.", fitted_stage_count)
        for stage_number in range(len(stages) + 1, len(self.tasks_by_stage) + 1):
            if not model or stage_number > fitted_stage_count:
                model = self._fit_stage(model, stage_number)
                save_model(model, path / "model")
            image_grids.save_state_images(model, path / "figures", stage_number)
            stages.append(self._evaluate_stage(model, stage_number))
            self.directory.write_progress(stages)
        if not model:
            raise UserError(f"{path / 'model'} is missing. Add --overwrite to restart the run.")
        export_model(model, path / "saved_model")
        if self.samples.extractor:
            self.directory.deduplicate_extractor()
        return self.directory.write_results(self._create_results(model, stages))

    def _check_same_extractor(self, model: Model) -> None:
        stored = model.preprocessor.extractor
        cached = self.samples.extractor
        if stored and cached and stored.compute_digest() != cached.compute_digest():
            raise UserError(
                "The cached features are from another extractor than that of the model in "
                f"{self.directory.path}. Pass the run's original --data_dir, or add --overwrite "
                "to restart it."
            )

    def _get_tasks_up_to(self, stage_number: int) -> list[TaskPlan]:
        return [task for tasks in self.tasks_by_stage[:stage_number] for task in tasks]

    def _fit_stage(self, model: Model | None, stage_number: int) -> Model:
        tasks = self.tasks_by_stage[stage_number - 1]
        batch_size = self.experiment.protocol.stream or 0
        description = _describe_classes(_collect_classes(tasks))
        logger.info("Task %d of %d: %s", stage_number, len(self.tasks_by_stage), description)
        data = self.samples.load_training_set(tasks)
        if model:
            figure_directory = self.directory.path / "figures"
            image_grids.save_responses(model, data.x[:_QUERY_COUNT], figure_directory, stage_number)
        elif not batch_size:
            return self._create_model(data, should_fit=True)
        model = model or self._create_model(data, should_fit=False)
        class_counts = [
            len(_collect_classes(stage_tasks)) for stage_tasks in self.tasks_by_stage[:stage_number]
        ]
        stage = Stage(stage_number, class_fraction=class_counts[-1] / sum(class_counts))
        for interval in self._split_stream(data, stage_number) if batch_size else [data]:
            model = model.fit_task(
                interval, similar_labels="distinct", stream_batch_size=batch_size, stage=stage
            )
            if batch_size:
                accuracy = scoring.compute_stream_accuracy(
                    model, self.samples, self._get_tasks_up_to(stage_number)
                )
                model = model.record_stream_evaluation(StreamEvaluation(stage_number, accuracy))
        return model

    def _create_model(self, data: Labelled, should_fit: bool) -> Model:
        """Fits the preprocessor to the first task's `data` and, with `should_fit`, the method."""
        settings = dataclasses.replace(self.experiment.model, extractor=self.plan.extractor)
        # Resizing a network recompiles it, so outputs are allocated for the classes of all tasks.
        is_network = isinstance(settings.options, NetworkOptions)
        capacity = len(_collect_classes(self.samples.tasks)) if is_network else 1
        extractor = self.samples.extractor
        if should_fit:
            model = Model.fit_first_task(
                settings, data, extractor, similar_labels="distinct", min_capacity=capacity
            )
        else:
            model, _ = Model.create_unfitted(settings, data, extractor, capacity)
        return dataclasses.replace(model, column_flags=self.experiment.columns.get_reusable_flags())

    def _split_stream(self, data: Labelled, stage_number: int) -> list[Labelled]:
        """Shuffles `data` and splits it into evaluation intervals, at mini-batch boundaries."""
        batch_size = self.experiment.protocol.stream or 1
        seed = derive_seed(self.experiment.model.training.seed, "stream", stage_number)
        order = np.random.default_rng(seed).permutation(len(data))
        interval_count = 1
        if not self.experiment.model.options.single_task:
            total_row_count = sum(len(task.rows) for task in self.samples.tasks)
            interval_count = max(round(_STREAM_EVALUATION_COUNT * len(data) / total_row_count), 1)
        length = batch_size * -(-len(data) // (batch_size * interval_count))
        return [data[order[start : start + length]] for start in range(0, len(data), length)]

    def _evaluate_stage(self, model: Model, stage_number: int) -> Entry:
        tasks = self._get_tasks_up_to(stage_number)
        is_last = stage_number == len(self.tasks_by_stage)
        task_predictions = scoring.predict_tasks(model, self.samples, tasks)
        pooled = scoring.Predictions.concatenate(task_predictions)
        logger.info("Accuracy on all classes so far: %.4f", pooled.accuracy)
        is_single_task = self.experiment.model.options.single_task
        stage_predictions = [pooled] if is_single_task else task_predictions
        stage: Entry = {
            "accuracies": [predictions.accuracy for predictions in stage_predictions],
            "calibration_error": compute_calibration_error(pooled.confidences, pooled.is_correct),
        }
        if is_last:
            stage["final"] = scoring.compute_final_scores(model, self.samples, task_predictions)
        if self.experiment.protocol.analyses:
            test_set = self.samples.load_test_set(tasks[-1].views[0])
            real = model.preprocessor.transform(test_set.select_classes(_collect_classes(tasks)).x)
            stage["analyses"] = generation.evaluate_generation(
                model.method, real, include_latents=stage_number == 1 or is_last
            )
        return stage

    def _count_test_samples(self, task: TaskPlan) -> int:
        return int(np.isin(self.samples.load_test_set(task.views[0]).y, task.classes).sum())

    def _create_results(self, model: Model, stages: list[Entry]) -> Results:
        matrix = [stage["accuracies"] for stage in stages]
        test_counts = [sum(map(self._count_test_samples, tasks)) for tasks in self.tasks_by_stage]
        is_stream = bool(self.experiment.protocol.stream)
        weight_paths = (self.directory.path / "model").glob("weights-*")
        return {
            **self.experiment.model.training.to_dict(),
            "dataset": self.experiment.data.dataset,
            "split": self.experiment.protocol.split,
            "device": describe_device(),
            "pretrained_on_later_classes": self.plan.leaked_class_count,
            "data": {
                "source": self.plan.dataset.source,
                "train_samples": model.history.count_samples(),
                "test_samples": sum(test_counts),
            },
            **metrics.summarize_matrix(matrix, test_counts),
            **stages[-1].get("final", {}),
            **(_compute_anytime_accuracy(model.history.tasks) if is_stream else {}),
            "calibration_error": stages[-1]["calibration_error"],
            "model_bytes": sum(path.stat().st_size for path in weight_paths),
            "accuracy_matrix": matrix,
            "tasks": [
                entry
                | {"tested_classes": _collect_classes(tasks), "test_samples": test_count}
                | stage.get("analyses", {})
                for entry, tasks, test_count, stage in zip(
                    _create_task_entries(model),
                    self.tasks_by_stage,
                    test_counts,
                    stages,
                    strict=True,
                )
            ],
        }


def _collect_classes(tasks: Sequence[TaskPlan]) -> Classes:
    return tuple(dict.fromkeys(label for task in tasks for label in task.classes))


def _create_task_entries(model: Model) -> list[Entry]:
    """Returns the model's history, with the evaluation intervals of each streamed task summed."""
    intervals = collections.defaultdict(list)
    for task_number, record in enumerate(model.history.tasks, 1):
        evaluation = record.stream_evaluation
        intervals[evaluation.task_number if evaluation else task_number].append(record)
    return [_sum_intervals(records).to_config() for records in intervals.values()]


def _sum_intervals(records: list[TaskRecord]) -> TaskRecord:
    if not records[-1].stream_evaluation:
        return records[-1]
    total = functools.reduce(TaskRecord.add_record, records)
    return dataclasses.replace(total, stream_evaluation=None)


def _compute_anytime_accuracy(records: Sequence[TaskRecord]) -> Entry:
    """Returns the curve of accuracy against samples seen, and its mean over the stream."""
    seen_counts = np.cumsum([record.sample_count for record in records]).tolist()
    curve = [
        (count, record.stream_evaluation.accuracy)
        for count, record in zip(seen_counts, records, strict=True)
        if record.stream_evaluation and record.stream_evaluation.accuracy is not None
    ]
    counts, accuracies = np.transpose(curve)
    mean = np.average(accuracies, weights=np.diff(counts, prepend=0))
    return {"anytime_accuracy": float(mean), "anytime_curve": curve}


def _describe_classes(classes: Classes) -> str:
    return f"class {classes[0]}" if len(classes) == 1 else f"{len(classes)} classes"


def write_tensorboard(results: Results, log_directory: Path) -> None:
    """Writes each task's accuracy as a scalar, with the stage number as the step."""
    with tf.summary.create_file_writer(str(log_directory)).as_default():
        for stage_number, row in enumerate(results["accuracy_matrix"], 1):
            for task_number, accuracy in enumerate(row, 1):
                tf.summary.scalar(f"accuracy/task_{task_number}", accuracy, step=stage_number)
