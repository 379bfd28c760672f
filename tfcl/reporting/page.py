"""Writes the report as a self-contained HTML page, and as LaTeX with its figures."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib

from tfcl.common import files
from tfcl.reporting.comparisons import Chart, create_charts
from tfcl.reporting.groups import Group, Section
from tfcl.reporting.html import encode_data_url, render_template
from tfcl.reporting.tables import create_tables
from tfcl.reporting.text import escape_latex

FIGURE_DIRECTORY_NAME = "report_figures"
_MAX_STEM_LENGTH = 120
# Publishers reject Type 3 fonts. A fixed hash salt makes the SVG output reproducible.
_VECTOR_SETTINGS: Any = {"pdf.fonttype": 42, "svg.hashsalt": "tfcl"}
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
% pdfLaTeX lacks most scripts. It shows their characters as question marks; XeLaTeX keeps them.
\makeatletter\def\UTFviii@undefined@err#1{?}\makeatother
\extrafloats{200}
\begin{document}
\input{summary}
"""


class _SavedChart(NamedTuple):
    stem: str
    caption: str
    data_url: str  # The SVG, for embedding in the HTML page.


def write_documents(
    sections: Sequence[Section], metric_names: Sequence[str], output_directory: Path
) -> None:
    """Writes `report.html`, `report.tex`, and each chart as PDF and SVG."""
    saved_charts: dict[tuple[str, str], list[_SavedChart]] = {}
    used_stems: set[str] = set()
    for section in sections:
        for protocol in section.groups_by_protocol:
            stem = _reserve_stem(f"{Path(section.dataset).stem}_{protocol}", used_stems)
            saved_charts[section.title, protocol] = [
                _save_chart(chart, output_directory / FIGURE_DIRECTORY_NAME, stem)
                for chart in create_charts(section, protocol, metric_names)
            ]
    tables = {section.title: create_tables(section, metric_names) for section in sections}
    page = render_template(
        "page.html",
        sections=sections,
        tables=tables,
        charts=saved_charts,
        encode_images=_encode_final_images,
    )
    files.write_text(output_directory / "report.html", page)
    figures = "".join(
        "\\clearpage\n" + "".join(_format_latex_figure(", ".join(key), chart) for chart in charts)
        for key, charts in saved_charts.items()
    )
    files.write_text(output_directory / "report.tex", _PREAMBLE + figures + "\\end{document}\n")


def _reserve_stem(text: str, used_stems: set[str]) -> str:
    """Returns a new stem that is safe for file systems and LaTeX, and adds it to `used_stems`."""
    base_stem = re.sub(r"[^A-Za-z0-9-]+", "_", text)[:_MAX_STEM_LENGTH]
    stem = base_stem
    while stem.lower() in used_stems:
        stem = f"{base_stem}_{len(used_stems)}" if stem == base_stem else f"{stem}_"
    used_stems.add(stem.lower())
    return stem


def _save_chart(chart: Chart, output_directory: Path, stem: str) -> _SavedChart:
    stem = f"{stem}_{chart.name}"
    svg = io.BytesIO()
    with matplotlib.rc_context(_VECTOR_SETTINGS):
        chart.figure.savefig(svg, format="svg", metadata={"Date": None})
        # The PDF reuses the SVG's layout, which takes most of the time to compute.
        chart.figure.set_layout_engine("none")
        with files.write_atomically(output_directory / f"{stem}.pdf") as temporary_path:
            chart.figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})
    with files.write_atomically(output_directory / f"{stem}.svg") as temporary_path:
        temporary_path.write_bytes(svg.getvalue())
    return _SavedChart(stem, chart.caption, encode_data_url(svg.getvalue(), "svg+xml"))


def _format_latex_figure(caption_prefix: str, chart: _SavedChart) -> str:
    caption = f"{caption_prefix}: {chart.caption}."
    path = f"{FIGURE_DIRECTORY_NAME}/{chart.stem}.pdf"
    size_options = r"width=\linewidth,height=0.28\textheight,keepaspectratio"
    return (
        f"\\begin{{figure}}[htp]\n\\centering\n\\includegraphics[{size_options}]{{{path}}}\n"
        f"\\caption{{{escape_latex(caption)}}}\n\\end{{figure}}\n"
    )


def _encode_final_images(groups: Sequence[Group]) -> list[tuple[str, str]]:
    """Returns a caption and a data URL for the last image grids of each group's first run."""
    return [
        (f"{group.label}: {kind}", encode_data_url(path.read_bytes()))
        for group in groups
        for kind in ("prototypes", "samples")
        for path in sorted((group.first_run_directory / "figures").glob(f"{kind}_*.png"))[-1:]
    ]
