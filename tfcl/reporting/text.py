"""Formats tables as CSV, Markdown and LaTeX, and escapes user-supplied text in each."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from tfcl.reporting.metrics import METRICS
from tfcl.reporting.tables import Cell, Table

# A negative number is not a formula.
_FORMULA_PATTERN = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)[-=+@\t\r]")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "\n": " ",
}


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes CSV, with an apostrophe before each cell that a spreadsheet would run as a formula."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(escape_formula, row) for row in rows)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text).replace("\n", " ")


def escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))


def format_markdown_table(table: Table) -> str:
    def format_cell(cell: str | Cell) -> str:
        text = escape_markdown(table.format_cell(cell))
        return f"**{text}**" if isinstance(cell, Cell) and cell.is_best else text

    header, *body = (f"| {' | '.join(map(format_cell, row))} |" for row in table.header_and_rows)
    separator = "|---" * len(table.header) + "|"
    return "\n".join([f"## {escape_markdown(table.title)}", "", header, separator, *body, ""])


def format_latex_table(table: Table) -> str:
    """Returns a `table` of at most the line width. It requires `booktabs` and `graphicx`."""
    metric = METRICS[table.measure]
    factor = 1 / metric.divisor if metric.unit else 100

    def format_cell(cell: str | Cell) -> str:
        if isinstance(cell, str):
            return escape_latex(cell)
        mean, std, _ = cell.summary
        decimal_count = metric.count_decimals(mean)
        text = f"{factor * mean:.{decimal_count}f}".replace("-", "$-$")
        text = rf"\textbf{{{text}}}" if cell.is_best else text
        text += "" if std is None else rf" $\pm$ {factor * std:.{decimal_count}f}"
        return (
            text if cell.published_value is None else f"{text} ({100 * cell.published_value:.3g})"
        )

    header, *body = (" & ".join(map(format_cell, row)) + r" \\" for row in table.header_and_rows)
    return "\n".join(
        [
            r"\begin{table}[htp]",
            r"\centering",
            rf"\caption{{{escape_latex(_format_caption(table))}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (len(table.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
            "",
        ]
    )


def _format_caption(table: Table) -> str:
    cells = [cell for row in table.rows for cell in row if isinstance(cell, Cell)]
    min_run_count = min(cell.summary.run_count for cell in cells)
    max_run_count = max(cell.summary.run_count for cell in cells)
    caption = table.title + ("." if METRICS[table.measure].unit else ", in %.")
    if max_run_count > 1:
        range_prefix = f"{min_run_count} to " if min_run_count < max_run_count else ""
        caption += f" Mean ± standard deviation of {range_prefix}{max_run_count} runs."
    if any(cell.published_value is not None for cell in cells):
        caption += " Published values are in parentheses."
    return caption
