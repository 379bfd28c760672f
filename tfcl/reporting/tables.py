"""The report's tables: methods against protocols for each metric, and the ablation of `ltp`."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tfcl.methods import METHODS
from tfcl.reporting.groups import Group, MetricSummary, Section
from tfcl.reporting.metrics import METRICS, format_heading
from tfcl.reporting.published import find_published_value, find_published_values
from tfcl.reporting.studies import find_ablations, get_ltp_variant


class Cell(NamedTuple):
    summary: MetricSummary
    published_value: float | None
    is_best: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    measure: str  # A key of `METRICS`.
    header: list[str]
    rows: list[list[str | Cell]]

    @property
    def header_and_rows(self) -> list[Sequence[str | Cell]]:
        return [self.header, *self.rows]

    def format_cell(self, cell: str | Cell) -> str:
        """Returns the unescaped text for HTML and Markdown. LaTeX tables use another format."""
        if isinstance(cell, str):
            return cell
        mean, std, run_count = cell.summary
        metric = METRICS[self.measure]
        decimal_count = metric.count_decimals(mean) if metric.unit else 3
        text = f"{mean / metric.divisor:.{decimal_count}f}"
        if std is not None:
            text += f" ± {std / metric.divisor:.{decimal_count}f}, n={run_count}"
        return text if cell.published_value is None else f"{text} ({cell.published_value:.2f})"


def create_tables(section: Section, metric_names: Sequence[str]) -> list[Table]:
    """Returns a table for each of `metric_names` that a run has, and the ablation tables."""
    tables = [_create_comparison_table(section, metric_name) for metric_name in metric_names]
    return [table for table in tables if table.rows] + list(_create_ablation_tables(section))


def _create_comparison_table(section: Section, metric_name: str) -> Table:
    columns = {
        protocol: cells
        for protocol, groups in section.groups_by_protocol.items()
        if (cells := _create_column(groups, metric_name))
    }
    rows: list[list[str | Cell]] = [
        [label, *(cells.get(label, "") for cells in columns.values())]
        for label in section.groups_by_label
        if any(label in cells for cells in columns.values())
    ]
    unit = METRICS[metric_name].unit
    title = f"{section.title}: {format_heading(metric_name)}{f' in {unit}' * bool(unit)}"
    return Table(title, metric_name, ["Method", *columns], rows)


def _create_column(
    groups: Sequence[Group], metric_name: str, is_ablation: bool = False
) -> dict[str, Cell]:
    """Returns the cells by group label, with the best of two or more candidates marked.

    Only groups with the same `ranking_key` compete. A single-task method is a reference.
    """
    cells = {}
    scores_by_key: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for group in groups:
        if summary := group.summarize_metric(metric_name):
            published_values = [
                find_published_values(run, is_ablation).get(metric_name) for run in group.runs
            ]
            published_value = None if None in published_values else published_values[0]
            cells[group.label] = Cell(summary, published_value)
            method_entry = METHODS.get(group.first_run["method"])
            if not (method_entry and method_entry.options.single_task):
                score = METRICS[metric_name].sign * summary.mean
                scores_by_key[group.ranking_key][group.label] = score
    for scores in scores_by_key.values():
        for label, score in scores.items():
            is_best = len(scores) > 1 and score == max(scores.values())
            cells[label] = cells[label]._replace(is_best=is_best)
    return cells


def _create_ablation_tables(section: Section) -> Iterator[Table]:
    """Yields Table 3 of "Looking through the past" for each ablation in `section`."""
    metric_name = "average_incremental_task_accuracy"
    for groups in find_ablations(section):
        cells = _create_column(groups, metric_name, is_ablation=True)
        rows: list[list[str | Cell]] = []
        for group in groups:
            variant = get_ltp_variant(group)
            matching = "yes" if variant.has_latent_matching else "no"
            distillation = "yes" if variant.has_latent_distillation else "no"
            rows.append([matching, distillation, str(variant.cycle_count), cells[group.label]])
        title = f"{section.title}, {groups[0].protocol}: the parts of ltp"
        header = [
            "Latent matching",
            "Latent distillation",
            "Cycles",
            format_heading(metric_name).capitalize(),
        ]
        yield Table(title, metric_name, header, rows)


def create_summary_rows(sections: Sequence[Section]) -> Iterator[dict[str, Any]]:
    """Yields a row of `summary.csv` for each group, with every metric, by column name."""
    for section in sections:
        for group in section.groups:
            first_run = group.first_run
            published = find_published_value(first_run)
            row: dict[str, Any] = {"dataset": section.dataset} | {
                key: first_run[key] for key in ("split", "method", "scenario", "schedule_scale")
            }
            row |= {"protocol": group.protocol, "label": group.label, "runs": len(group.runs)}
            for name in ("seed", "class_order"):
                row[f"{name}s"] = len({run["settings"][name] for run in group.runs})
            for metric_name in METRICS:
                summary = group.summarize_metric(metric_name)
                row[metric_name] = summary and summary.mean
                row[f"{metric_name}_deviation"] = summary and summary.std
            yield row | {
                "model_bytes": round(row["model_bytes"]),
                "published": published and published.value,
                "published_metric": published and published.metric,
                "notes": ", ".join(group.caveats),
            }
