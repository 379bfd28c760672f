"""The metrics that a report can tabulate, and how each is read from a run and formatted."""

import math
from typing import NamedTuple

from tfcl.experiment.run_directory import Results


class Metric(NamedTuple):
    """The ordering and the display unit of a metric.

    Attributes:
        sign: 1 if higher is better, −1 if lower is better.
        unit: The unit of a cost. Empty for a fraction, which LaTeX tables show as a percentage.
        divisor: Converts a stored value to `unit`.
    """

    sign: int = 1
    unit: str = ""
    divisor: float = 1

    def count_decimals(self, value: float) -> int:
        """Returns 1 or, for a cost below one `unit`, the decimals of two significant digits."""
        is_small_cost = self.unit and 0 < value < self.divisor
        return 1 - math.floor(math.log10(value / self.divisor)) if is_small_cost else 1


METRICS = {
    "final_accuracy": Metric(),
    "forgetting": Metric(sign=-1),
    "average_incremental_accuracy": Metric(),
    "average_incremental_task_accuracy": Metric(),
    "backward_transfer": Metric(),
    "class_accuracy": Metric(),
    "base_accuracy": Metric(),
    "novel_accuracy": Metric(),
    "task_incremental_accuracy": Metric(),
    "anytime_accuracy": Metric(),
    "calibration_error": Metric(sign=-1),
    "train_seconds": Metric(sign=-1, unit="s"),
    "model_bytes": Metric(sign=-1, unit="MB", divisor=1e6),
}
PAPER_METRIC_NAMES = ("final_accuracy", "forgetting", "average_incremental_task_accuracy")
_HEADINGS = {"train_seconds": "learning time", "model_bytes": "model size"}


def get_metric_value(results: Results, metric_name: str) -> float | None:
    """Returns a run's value, or None if its protocol or its release does not record the metric."""
    if metric_name == "train_seconds":
        return float(sum(task["train_seconds"] for task in results["tasks"]))
    return results.get(metric_name)


def format_heading(metric_name: str) -> str:
    return _HEADINGS.get(metric_name, metric_name.replace("_", " "))
