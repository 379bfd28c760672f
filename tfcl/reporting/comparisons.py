"""The report's charts. A line is the mean of a group's runs, and a band ±1 standard deviation."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from tfcl.experiment.run_directory import Results
from tfcl.reporting.figures import compute_accuracy_curve, create_panels, draw_precision_recall
from tfcl.reporting.groups import Group, Section
from tfcl.reporting.metrics import get_metric_value
from tfcl.reporting.studies import find_cycle_studies

type CurveFunction = Callable[[Results], Sequence[float]]
# By y label, the groups of a panel and the function that returns a run's value for each task.
type Panels = Mapping[str, tuple[Sequence[Group], CurveFunction]]

_TASK_ACCURACY_METRIC = "average_incremental_task_accuracy"
_LEGEND_CHARACTER_INCHES = 0.07
_LEGEND_LINE_INCHES = 0.19


class Chart(NamedTuple):
    name: str  # Unique within a protocol.
    caption: str
    figure: Figure


def create_charts(section: Section, protocol: str, metric_names: Sequence[str]) -> Iterator[Chart]:
    """Yields the charts for which the section's runs under `protocol` have data.

    `metric_names` only determines whether the chart of mean task accuracies is included.
    """
    groups = section.groups_by_protocol[protocol]
    plotter = _Plotter(section)
    multi_task_groups = [group for group in groups if len(group.first_run["tasks"]) > 1]
    if multi_task_groups:
        panels = {"Accuracy so far": (multi_task_groups, compute_accuracy_curve)}
        figure = plotter.plot_task_curves("After task", panels)
        yield Chart("accuracy", "Accuracy on all classes so far", figure)
    if multi_task_groups and _TASK_ACCURACY_METRIC in metric_names:
        panels = {"Mean task accuracy": (multi_task_groups, _compute_mean_task_accuracies)}
        figure = plotter.plot_task_curves("After task", panels)
        yield Chart("task_accuracy", "Mean accuracy of the tasks", figure)
    if stream_groups := [group for group in groups if "anytime_curve" in group.first_run]:
        figure = plotter.plot_anytime_curves(stream_groups)
        yield Chart("anytime", "Accuracy during the stream", figure)
    if multi_task_groups:
        figure = plotter.plot_task_curves("Task", _create_task_cost_panels(multi_task_groups))
        yield Chart("effort", "Training cost of each task", figure)
    yield Chart("costs", "Accuracy against time and size", plotter.plot_total_costs(groups))
    if analysed_groups := [group for group in groups if "precision" in group.first_run["tasks"][0]]:
        caption = "Precision and recall of generated samples after each task, in one run"
        yield Chart("precision_recall", caption, _plot_precision_recall(analysed_groups))
    studies = [study for study in find_cycle_studies(section) if study[0].protocol == protocol]
    for study_number, study in enumerate(studies, 1):
        caption = "Accuracy of ltp against its cycles"
        yield Chart(f"cycles_{study_number}", caption, _plot_cycle_study(study))


def _compute_mean_task_accuracies(results: Results) -> list[float]:
    """Returns the metric of Fig. 6 of "Looking through the past", after each task."""
    return [float(np.mean(row)) for row in results["accuracy_matrix"]]


def _create_task_cost_panels(groups: Sequence[Group]) -> Panels:
    """Returns the panels of Fig. 3 of "Adiabatic replay", and one for methods without epochs."""

    def select_groups_with(key: str) -> list[Group]:
        return [
            group
            for group in groups
            if all(any(task.get(key) for task in run["tasks"]) for run in group.runs)
        ]

    def create_curve_function(get_value: Callable[[dict[str, Any]], float]) -> CurveFunction:
        return lambda results: list(map(get_value, results["tasks"]))

    panels: Panels = {
        "Replayed samples": (
            select_groups_with("replayed_samples"),
            create_curve_function(lambda task: task["replayed_samples"]),
        ),
        "Seconds per epoch": (
            select_groups_with("epochs"),
            create_curve_function(
                lambda task: (
                    (task["train_seconds"] - task.get("compile_seconds", 0))
                    / (task.get("epochs") or np.nan)
                )
            ),
        ),
        "Seconds": (groups, create_curve_function(lambda task: task["train_seconds"])),
    }
    return {y_label: panel for y_label, panel in panels.items() if panel[0]}


class _Plotter:
    """Plots a section's groups, with the same style for a label in every chart."""

    def __init__(self, section: Section) -> None:
        self._styles: dict[str, dict[str, Any]] = {
            label: {
                "color": matplotlib.colormaps["tab10"](index % 10),
                "marker": "os^Dv"[index // 10 % 5],
                "markersize": 3,
                "label": _escape_mathtext(label),
            }
            for index, label in enumerate(section.groups_by_label)
        }

    def plot_task_curves(self, x_label: str, panels: Panels) -> Figure:
        figure, all_axes = create_panels(*((x_label, y_label) for y_label in panels))
        for axes, (groups, compute_curve) in zip(all_axes, panels.values(), strict=True):
            for group in groups:
                values = np.array(list(map(compute_curve, group.runs)))
                task_numbers = np.arange(values.shape[1]) + 1
                _draw_mean_and_band(axes, task_numbers, values, self._styles[group.label])
            axes.set_ylim(bottom=0)
        return _add_legend(figure)

    def plot_anytime_curves(self, groups: Sequence[Group]) -> Figure:
        figure, (axes,) = create_panels(("Samples seen", "Accuracy so far"))
        for group in groups:
            curves = [np.transpose(run["anytime_curve"]) for run in group.runs]
            # Runs with other class orders are evaluated at slightly different sample counts.
            sample_counts = curves[0][0]
            values = np.array([np.interp(sample_counts, *curve) for curve in curves])
            _draw_mean_and_band(axes, sample_counts, values, self._styles[group.label])
        axes.set_ylim(bottom=0)
        return _add_legend(figure)

    def plot_total_costs(self, groups: Sequence[Group]) -> Figure:
        figure, all_axes = create_panels(
            ("Total seconds", "Final accuracy"), ("Model size, MB", "Final accuracy")
        )
        cost_metrics = (("train_seconds", 1), ("model_bytes", 1e6))
        for axes, (metric_name, divisor) in zip(all_axes, cost_metrics, strict=True):
            for group in groups:
                x = _collect_values(group, metric_name)
                y = _collect_values(group, "final_accuracy")
                style: Any = self._styles[group.label] | {"markersize": 6, "linestyle": "none"}
                axes.errorbar(x.mean() / divisor, y.mean(), _compute_std(y), **style)
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        return _add_legend(figure)


def _plot_precision_recall(groups: Sequence[Group]) -> Figure:
    """Returns Fig. 8 of "Looking through the past", with one panel per group."""
    figure, all_axes = create_panels(*[("Recall", "Precision")] * len(groups))
    for axes, group in zip(all_axes, groups, strict=True):
        draw_precision_recall(axes, group.first_run["tasks"])
        title = re.sub(r", (?=\w+=)", "\n", _escape_mathtext(group.label))
        axes.set_title(title, fontsize="small")
    return _add_legend(figure)


def _plot_cycle_study(groups: Sequence[Group]) -> Figure:
    """Returns Fig. 7 of "Looking through the past"."""
    figure, (axes,) = create_panels(("Cycles", "Average incremental accuracy"))
    cycle_counts = [group.first_run["settings"]["ltp_cycles"] for group in groups]
    group_values = [_collect_values(group, _TASK_ACCURACY_METRIC) for group in groups]
    mean, std = np.transpose([(values.mean(), _compute_std(values)) for values in group_values])
    axes.plot(cycle_counts, mean, "o-")
    axes.fill_between(cycle_counts, mean - std, mean + std, alpha=0.2, linewidth=0)
    return figure


def _collect_values(group: Group, metric_name: str) -> np.ndarray:
    return np.array([get_metric_value(run, metric_name) for run in group.runs])


def _compute_std(values: np.ndarray) -> np.ndarray:
    """Returns the sample standard deviation over the first axis, or 0 for a single run."""
    return values.std(axis=0, ddof=len(values) > 1)


def _draw_mean_and_band(
    axes: Axes, x: np.ndarray, values: np.ndarray, style: dict[str, Any]
) -> None:
    """Draws the mean of `values`, [runs, len(x)], and for several runs a band of ±1 std."""
    mean = values.mean(axis=0)
    axes.plot(x, mean, **style)
    if len(values) > 1:
        std = _compute_std(values)
        axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.2, linewidth=0)


def _add_legend(figure: Figure) -> Figure:
    """Adds one legend for all panels, and enlarges `figure` so that the panels keep their size."""
    handles_by_label = {
        label: handle
        for axes in reversed(figure.axes)
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    width, height = figure.get_size_inches()
    figure.set_size_inches(
        width - 0.8 + _LEGEND_CHARACTER_INCHES * max(map(len, handles_by_label)),
        max(height, 0.3 + _LEGEND_LINE_INCHES * len(handles_by_label)),
    )
    figure.legend(
        list(handles_by_label.values()),
        list(handles_by_label),
        loc="outside right upper",
        frameon=False,
        fontsize="small",
    )
    return figure


def _escape_mathtext(text: str) -> str:
    """Escapes dollar signs, between which Matplotlib would parse a formula."""
    return text.replace("$", r"\$")
