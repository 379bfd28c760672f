"""Renders an evaluation as a self-contained HTML page."""

import io
from typing import Any

import numpy as np
from PIL import Image

from tfcl.model.evaluation import Evaluation
from tfcl.reporting.html import encode_data_url, render_template

_MAX_ERROR_COUNT = 48


def render_evaluation(title: str, evaluation: Evaluation, summary: dict[str, Any]) -> str:
    """Returns the page. `summary` is the content of `evaluation.json`."""
    classes = sorted(
        summary["classes"], key=lambda row: (row["recall"] is None, row["recall"] or 0)
    )
    return render_template(
        "evaluation.html",
        title=title,
        summary=summary,
        classes=classes,
        errors=_list_confident_errors(evaluation),
    )


def _list_confident_errors(evaluation: Evaluation) -> list[dict[str, Any]]:
    rows = evaluation.find_confident_errors(_MAX_ERROR_COUNT)
    x = evaluation.data.x[rows]
    if not len(rows) or x.kind not in ("image", "text"):
        return []
    thumbnails = x.create_thumbnails() if x.kind == "image" else []
    return [
        {
            "name": name,
            "image_url": _encode_png_url(thumbnails[index]) if len(thumbnails) else None,
            "label": evaluation.data.y[row],
            "predicted": evaluation.predicted_labels[row],
            "probability": evaluation.confidences[row],
        }
        for index, (row, name) in enumerate(zip(rows, x.get_names(rows), strict=True))
    ]


def _encode_png_url(pixels: np.ndarray) -> str:
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    return encode_data_url(png.getvalue())
