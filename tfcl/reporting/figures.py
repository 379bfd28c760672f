"""The figures of one run, and the plotting functions that the report also uses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tfcl.common.files import write_atomically
from tfcl.experiment.metrics import compute_pooled_accuracies
from tfcl.experiment.run_directory import Results


def create_panels(*labels: tuple[str, str]) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its axes, one for each pair of x and y labels, three to a row."""
    row_count = -(-len(labels) // 3)
    column_count = min(3, len(labels))
    figure = Figure((1.5 + 3.4 * column_count, 3.2 * row_count), dpi=100, layout="constrained")
    all_axes = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(len(labels))
    ]
    for axes, (x_label, y_label) in zip(all_axes, labels, strict=True):
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if x_label.endswith(("task", "Task", "Cycles")):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure, all_axes


def compute_accuracy_curve(results: Results) -> list[float]:
    """Returns, for each task, the accuracy after it on all tasks up to it."""
    return compute_pooled_accuracies(
        results["accuracy_matrix"], [task["test_samples"] for task in results["tasks"]]
    )


def save_run_figures(results: Results, output_directory: Path) -> None:
    """Saves `accuracy.png` and, if the run has analyses, their figures."""
    for name, figure in _create_run_figures(results):
        with write_atomically(output_directory / f"{name}.png") as temporary_path:
            figure.savefig(temporary_path)


def draw_precision_recall(axes: Axes, tasks: list[dict[str, Any]]) -> None:
    """Draws the precision-recall curve of each entry of a run's "tasks"."""
    for task, style in zip(tasks, _create_task_styles(len(tasks)), strict=True):
        axes.plot(task.get("recall", []), task.get("precision", []), **style)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02))


def _create_task_styles(task_count: int) -> list[dict[str, Any]]:
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, task_count))
    return [
        {
            "color": colour,
            "label": f"Task {number}" if task_count <= 8 or number in (1, task_count) else None,
        }
        for number, colour in enumerate(colours, 1)
    ]


def _create_run_figures(results: Results) -> Iterator[tuple[str, Figure]]:
    matrix = results["accuracy_matrix"]
    tasks = results["tasks"]
    stage_numbers = np.arange(len(tasks)) + 1

    figure, (axes,) = create_panels(("After task", "Accuracy"))
    for task_index, style in enumerate(_create_task_styles(len(tasks))):
        axes.plot(
            stage_numbers[task_index:],
            [row[task_index] for row in matrix[task_index:]],
            ".-",
            **style,
        )
    axes.plot(
        stage_numbers,
        compute_accuracy_curve(results),
        "o-",
        color="black",
        linewidth=2,
        label="All so far",
    )
    axes.set_ylim(0, 1.02)
    figure.legend(loc="outside right upper", frameon=False)
    yield "accuracy", figure

    if "frechet" not in tasks[-1]:
        return
    figure, (axes,) = create_panels(("Recall", "Precision"))
    draw_precision_recall(axes, tasks)
    figure.legend(loc="outside right upper", frameon=False)
    yield "precision_recall", figure

    figure, (axes,) = create_panels(("Cycles", "Fréchet distance"))
    for number, task in enumerate(tasks, 1):
        if distances := task.get("frechet"):
            cycle_counts = list(map(int, distances))
            axes.plot(cycle_counts, list(distances.values()), "o-", label=f"After task {number}")
    figure.legend(loc="outside right upper", frameon=False)
    yield "frechet", figure

    generated = {name: np.array(points) for name, points in tasks[-1]["pca"].items()}
    real = generated.pop("real")
    if not generated:
        return
    figure, all_axes = create_panels(*[("First component", "Second component")] * len(generated))
    for axes, (name, points) in zip(all_axes, generated.items(), strict=True):
        axes.scatter(real[:, 0], real[:, -1], s=6, label="Real")
        axes.scatter(points[:, 0], points[:, -1], s=6, label=f"Generated, {name}")
        axes.legend(frameon=False)
    yield "pca", figure
