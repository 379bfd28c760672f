"""Summarises the finished runs below a directory: as an HTML page, as CSV, Markdown and LaTeX
tables, and as vector figures.

    python -m tfcl.report --runs_dir=runs
    python -m tfcl.report --runs_dir=runs --metrics=average_incremental_accuracy,novel_accuracy
"""

import io
from pathlib import Path

from tfcl.cli.flags import parse_flags
from tfcl.common.errors import UserError
from tfcl.common.files import write_text
from tfcl.options import Options, option
from tfcl.reporting.groups import read_sections
from tfcl.reporting.metrics import METRICS, PAPER_METRIC_NAMES
from tfcl.reporting.tables import create_summary_rows, create_tables
from tfcl.reporting.text import format_latex_table, format_markdown_table, write_csv


class ReportOptions(Options):
    runs_dir: str = option("runs", "The directory to search for runs, and to write the report to.")
    metrics: tuple[str, ...] = option(
        PAPER_METRIC_NAMES,
        f"Metrics to write a table for. Any of {', '.join(METRICS)}.",
        choices=tuple(METRICS),
    )


def main(arguments: list[str]) -> None:
    options = parse_flags(arguments, __doc__, [ReportOptions]).create_options(ReportOptions)
    runs_directory = Path(options.runs_dir).expanduser()
    metrics = list(dict.fromkeys(options.metrics))
    sections = read_sections(runs_directory)
    tables = [table for section in sections for table in create_tables(section, metrics)]
    if not any(table.measure in metrics for table in tables):
        raise UserError(
            f"No run in {runs_directory} has --metrics={','.join(metrics)}. Only streams have "
            "anytime_accuracy, and runs of release 0.1.0 lack some others."
        )

    from tfcl.reporting.page import FIGURE_DIRECTORY_NAME, write_documents

    rows = list(create_summary_rows(sections))
    summary = io.StringIO()
    write_csv(summary, list(rows[0]), (list(row.values()) for row in rows))
    write_text(runs_directory / "summary.csv", summary.getvalue())
    write_text(runs_directory / "summary.md", "\n".join(map(format_markdown_table, tables)))
    write_text(runs_directory / "summary.tex", "\n".join(map(format_latex_table, tables)))
    write_documents(sections, metrics, runs_directory)
    print(
        f"Wrote {runs_directory / 'report.html'}, and in the same directory summary.csv, "
        f"summary.md, summary.tex, report.tex and {FIGURE_DIRECTORY_NAME}/."
    )
