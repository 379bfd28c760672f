"""Writes `input,label,probability` as CSV to standard output.

python -m tfcl.predict --model_dir=pets --inputs=new_photos/ --top_k=3 --reject=0.05
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfcl.cli.datasets import resolve_columns
from tfcl.cli.flags import parse_flags
from tfcl.cli.models import ModelOptions, load_model_for_prediction
from tfcl.common.errors import UserError
from tfcl.data.readers.columns import Columns
from tfcl.data.readers.local import read_inputs
from tfcl.data.samples import Samples
from tfcl.options import Options, option
from tfcl.reporting.text import write_csv

if TYPE_CHECKING:
    from tfcl.model.predictor import Predictor


class PredictOptions(Options):
    inputs: str = option("", "An image, a directory of images, a .csv, an .npy or an .npz.")
    top_k: int = option(1, "Number of labels per input, by descending probability.", low=1)
    explain: int = option(0, "Number of columns to list as reasons for each label.", low=0)
    reject: float | None = option(
        None,
        "Leave the label empty below this typicality. "
        "0.05 rejects about 5% of in-distribution inputs.",
        low=0,
        high=1,
    )


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [ModelOptions, PredictOptions, Columns])
    model_directory = flags.create_options(ModelOptions).directory
    options = flags.create_options(PredictOptions)
    if not options.inputs:
        raise UserError("--inputs is required. See --help.")
    x, names = read_inputs(
        Path(options.inputs).expanduser(), *resolve_columns(model_directory, flags)
    )

    model = load_model_for_prediction(model_directory)
    should_reject = options.reject is not None
    if should_reject and "typicality" not in model.predictor.predict(x[:1]):
        raise UserError(
            f"--reject requires the output `typicality`, which {model.settings.training.method} "
            "does not compute. Use a model with --method=mixture."
        )
    outputs = model.predictor.predict(x, options.top_k, include_extras=should_reject)
    table: dict[str, Any] = {"input": names}
    for rank, (labels, probabilities) in enumerate(
        zip(outputs["top_labels"].T, outputs["probabilities"].T, strict=True), 1
    ):
        suffix = f"_{rank}" if rank > 1 else ""
        table[f"label{suffix}"] = labels.astype(object)
        table[f"probability{suffix}"] = probabilities.astype(float).round(6).tolist()
    if should_reject:
        table["label"][outputs["typicality"] < options.reject] = ""
        table["typicality"] = outputs["typicality"].astype(float).round(6).tolist()
    if options.explain:
        table |= _list_reasons(model.predictor, x, options.explain)
    write_csv(sys.stdout, list(table), zip(*table.values(), strict=True))


def _list_reasons(predictor: Predictor, x: Samples, reason_count: int) -> dict[str, Any]:
    """Returns the output columns for the columns that contribute most to each label."""
    from tfcl.model.explanation import explain_predictions

    names, contributions = explain_predictions(predictor, x)
    order = np.argsort(-contributions, axis=1, kind="stable")[:, :reason_count]
    table: dict[str, Any] = {}
    for rank, indices in enumerate(order.T, 1):
        table[f"reason_{rank}"] = np.array(names, object)[indices]
        values = contributions[np.arange(len(indices)), indices]
        table[f"contribution_{rank}"] = values.round(4).tolist()
    return table
