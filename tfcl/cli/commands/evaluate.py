"""Scores a model on labelled data: on its test part, if it has one.

python -m tfcl.evaluate --model_dir=pets --dataset=photos/checked --output_dir=evaluation
"""

from pathlib import Path
from typing import Any

from tfcl.cli.datasets import load_dataset_for_model, print_accuracy
from tfcl.cli.flags import parse_flags
from tfcl.cli.models import LabelOptions, ModelOptions, load_model_for_prediction
from tfcl.common import files
from tfcl.common.errors import UserError, format_skipped
from tfcl.data.readers.columns import Columns
from tfcl.experiment.settings import DataOptions
from tfcl.options import option

FORMAT_VERSION = 3
_METRICS_FILENAME = "evaluation.json"
_PAGE_FILENAME = "evaluation.html"
_MAX_CLASS_ROWS = 30
_MAX_CONFUSION_ROWS = 10


class EvaluateOptions(LabelOptions):
    output_dir: str = option(
        "", f"A directory to write {_METRICS_FILENAME} and {_PAGE_FILENAME} to."
    )


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [ModelOptions, DataOptions, Columns, EvaluateOptions])
    model_directory = flags.create_options(ModelOptions).directory
    options = flags.create_options(EvaluateOptions)
    output_directory = Path(options.output_dir).expanduser()
    if options.output_dir and output_directory.is_file():
        raise UserError(f"--output_dir={options.output_dir} is a file. Give a directory.")
    dataset, _ = load_dataset_for_model(model_directory, flags, is_scored=True)
    if dataset.skipped:
        print(format_skipped(dataset.skipped))

    from tfcl.model import identity
    from tfcl.model.evaluation import Evaluation
    from tfcl.reporting.evaluation_page import render_evaluation

    model = load_model_for_prediction(model_directory)
    data = dataset.test or dataset.train
    evaluation = Evaluation.from_predictor(model.predictor, data, options.similar_label_policy)
    is_learned = identity.find_learned_samples(
        model, data, identity.read_file_stamp(dataset.source)
    )
    if is_learned.any():
        print(identity.describe_learned_samples(data, is_learned))
    _print_table(summary := evaluation.create_summary(int(is_learned.sum())))
    if options.output_dir:
        metadata = {"format_version": FORMAT_VERSION, "revision": model.revision}
        files.write_json(output_directory / _METRICS_FILENAME, metadata | summary)
        page = render_evaluation(f"{model_directory} on {dataset.source}", evaluation, summary)
        files.write_text(output_directory / _PAGE_FILENAME, page)
        print(
            f"Wrote {output_directory / _PAGE_FILENAME} and {output_directory / _METRICS_FILENAME}."
        )


def _print_table(summary: dict[str, Any]) -> None:
    classes = [row for row in summary["classes"] if row["samples"]]
    if len(classes) > _MAX_CLASS_ROWS:
        print(f"The {_MAX_CLASS_ROWS} of {len(classes):,} classes with the lowest recall:")
        classes = sorted(classes, key=lambda row: row["recall"])[:_MAX_CLASS_ROWS]
    print("Samples  Recall  Precision  Class")
    for row in classes:
        precision = "" if row["precision"] is None else f"{row['precision']:.3f}"
        print(f"{row['samples']:7,}  {row['recall']:6.3f}  {precision:>9}  {row['label']}")
    for row in summary["confusions"][:_MAX_CONFUSION_ROWS]:
        print(f"{row['samples']:7,}  of {row['label']} predicted as {row['predicted']}")
    auroc = "" if summary["auroc"] is None else f", AUROC {summary['auroc']:.4f}"
    print(
        f"Log loss {summary['log_loss']:.4f}{auroc}, calibration error "
        f"{summary['calibration_error']:.4f}"
    )
    print_accuracy(summary)
