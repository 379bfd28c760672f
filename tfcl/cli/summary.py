"""Prints the results of a finished run."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tfcl.experiment.metrics import compute_pooled_accuracies
from tfcl.experiment.run_directory import Results
from tfcl.reporting.published import find_published_value, list_caveats


def format_classes(classes: Sequence[object], max_count: int = 7) -> str:
    """Joins the labels. Above `max_count` labels, an ellipsis replaces those before the last."""
    displayed = (
        classes if len(classes) <= max_count else [*classes[: max_count - 2], "…", classes[-1]]
    )
    return ", ".join(map(str, displayed))


def _list_method_metrics(tasks: list[dict[str, Any]]) -> list[str]:
    """Returns the names of the numeric metrics that the method added to its task reports."""
    standard_names = {
        "samples",
        "test_samples",
        "steps",
        "epochs",
        "replayed_samples",
        "train_seconds",
    }
    numeric_names = (
        name for task in tasks for name, value in task.items() if isinstance(value, int | float)
    )
    return [name for name in dict.fromkeys(numeric_names) if name not in standard_names]


def print_summary(results: Results) -> None:
    tasks = results["tasks"]
    matrix = results["accuracy_matrix"]
    columns = {
        "Task": [str(index + 1) for index in range(len(tasks))],
        "Classes": [
            format_classes(task.get("tested_classes", task["classes"]), 4) for task in tasks
        ],
        "Steps": [f"{task['steps']:,}" for task in tasks],
        "Replayed": [f"{task['replayed_samples']:,}" for task in tasks],
        "Seconds": [f"{task['train_seconds']:.1f}" for task in tasks],
        "So far": [
            f"{accuracy:.3f}"
            for accuracy in compute_pooled_accuracies(
                matrix, [task["test_samples"] for task in tasks]
            )
        ],
        "At end": [f"{accuracy:.3f}" for accuracy in matrix[-1]],
    }
    for name in _list_method_metrics(tasks):
        values = [task.get(name) for task in tasks]
        columns[name.replace("_", " ").capitalize()] = [
            "" if value is None else f"{value:.3g}" for value in values
        ]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in columns:
        table.add_column(heading, justify="left" if heading == "Classes" else "right")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, row))
    Console().print(table)
    metric_names = ("final_accuracy", "forgetting", "anytime_accuracy")
    scores = (
        f"{name.replace('_', ' ')} {results[name]:.4f}" for name in metric_names if name in results
    )
    print(f"{', '.join(scores).capitalize()}.")
    if published := find_published_value(results):
        notes = list_caveats(results)
        differences = f" This run differs: {', '.join(notes)}." if notes else ""
        print(
            f"Published {published.metric.replace('_', ' ')}: {published.value:.4g}, "
            f"here {results[published.metric]:.4f}.{differences}"
        )
