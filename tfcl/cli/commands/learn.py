"""Creates a model, or trains a saved one on new data, and refreshes MODEL_DIR/saved_model.

python -m tfcl.learn --model_dir=pets --dataset=january
python -m tfcl.learn --model_dir=pets --dataset=february
python -m tfcl.learn --model_dir=birds --dataset=penguins.csv --label_column=species
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfcl.cli.command import start_tensorflow
from tfcl.cli.datasets import (
    load_dataset_for_model,
    print_accuracy,
    print_column_kinds,
    print_dataset_summary,
)
from tfcl.cli.flags import Flags, parse_flags
from tfcl.cli.models import LabelOptions, ModelOptions, model_requires_tensorflow
from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.data.dataset import Labelled
from tfcl.data.labels import Similar
from tfcl.data.readers.columns import Columns
from tfcl.experiment.settings import DataOptions
from tfcl.extractors.options import ExtractorOptions
from tfcl.methods import Training
from tfcl.model.settings import Settings
from tfcl.options import Options, format_value, option
from tfcl.storage.manifest import contains_model, find_model_directory

if TYPE_CHECKING:
    from tfcl.model.model import Model
    from tfcl.model.updating import Selection


class LearnOptions(LabelOptions):
    start_from: str = option("", "A run or model directory to copy the initial model from.")


def main(arguments: list[str]) -> None:
    groups = [ModelOptions, LearnOptions, DataOptions, Columns, Training, ExtractorOptions]
    flags = parse_flags(arguments, __doc__, groups)
    directory = flags.create_options(ModelOptions).directory
    options = flags.create_options(LearnOptions)
    if not (options.start_from or directory.exists()):
        _create_initial_settings(flags)  # Reports invalid flags before the slow TensorFlow import.
    source_directory = Path(options.start_from or directory).expanduser()
    dataset, columns = load_dataset_for_model(source_directory, flags)
    print_dataset_summary(dataset)

    from tfcl.model import identity, updating
    from tfcl.serving.consistency import recover_directory, refresh_export, save_with_export
    from tfcl.storage import model_directory

    if not contains_model(directory):
        model_directory.check_is_empty(directory)
    similar_labels = options.similar_label_policy
    file_stamp = identity.read_file_stamp(dataset.source)
    # A large table's peak of memory is over before the export needs TensorFlow.
    is_plain_table = dataset.train.x.kind == "table" and not columns.get_content_kinds()
    if not is_plain_table or _requires_tensorflow(source_directory, flags):
        start_tensorflow()
    # The lock spans loading and saving. Otherwise a concurrent writer's task would be lost.
    with files.lock_directory(directory):
        recover_directory(directory, start_tensorflow)
        model = _load_initial_model(directory, options.start_from, flags)
        _check_readable(None if model else dataset.train, dataset.test)
        selection = updating.select_samples(model, dataset.train, similar_labels, file_stamp)
        if model:
            _check_readable(selection.new)
        messages = selection.messages
        if selection.new or not model:
            source = model or _create_initial_settings(flags)
            old_kinds = model.preprocessor.encoder.column_kinds if model else {}
            model, findings = updating.apply_selection(source, selection, file_stamp)
            kinds = model.preprocessor.encoder.column_kinds
            print_column_kinds(
                dict(filter(lambda item: item not in old_kinds.items(), kinds.items()))
            )
            messages = [_describe_update(selection), *messages, *findings]
        else:
            messages.append(
                f"{directory} has learned {dataset.source} already, so nothing has changed."
            )
        start_tensorflow()
        if selection.new or not contains_model(directory):
            model = dataclasses.replace(model, column_flags=columns.get_reusable_flags())
            save_with_export(model, directory, undoable=selection.is_undoable)
        refresh_export(model, directory)

    print(*messages, sep="\n")
    print(f"{directory} has {len(model.labels)} classes. Serve {directory / 'saved_model'}.")
    if dataset.test:
        _print_test_accuracy(model, dataset.train, dataset.test, similar_labels)


def _requires_tensorflow(source_directory: Path, flags: Flags) -> bool:
    if contains_model(find_model_directory(source_directory)):
        return model_requires_tensorflow(source_directory)
    settings = _create_initial_settings(flags)
    return settings.options.requires_tensorflow or settings.extractor.extractor not in (
        "auto",
        "none",
    )


def _describe_update(selection: Selection) -> str:
    from tfcl.cli.summary import format_classes

    classes = format_classes(np.unique(selection.new.y).tolist())
    other_count = len(selection.data) - len(selection.new)
    note = (
        f" The other {other_count:,} are repetitions or were learned before." if other_count else ""
    )
    return f"Learned {len(selection.new):,} samples of {classes}.{note}"


def _create_initial_settings(flags: Flags) -> Settings:
    return dataclasses.replace(
        flags, values={"extractor": "auto", **flags.values}
    ).create_settings()


def _check_readable(*parts: Labelled | None) -> None:
    """Raises one `UserError` that lists the unreadable samples of all `parts`."""
    messages = []
    for part in filter(None, parts):
        try:
            part.x.check_readable()
        except UserError as error:
            messages.append(str(error))
    if messages:
        raise UserError(" ".join(messages))


def _load_initial_model(directory: Path, start_from: str, flags: Flags) -> Model | None:
    """Returns the model in `start_from` or `directory`, or None if a new one must be created.

    Raises:
        UserError: If both have a model, or a flag contradicts the model's settings.
    """
    from tfcl.model.persistence import load_model

    if start_from and contains_model(directory):
        raise UserError(
            f"{directory} already contains a model. "
            "Remove --start_from, or choose a new --model_dir."
        )
    if not start_from and not contains_model(directory):
        return None

    source = Path(start_from).expanduser() if start_from else directory
    model = load_model(source)
    settings = model.settings
    method = settings.training.method
    groups = ((settings.training, ""), (settings.extractor, ""), (settings.options, f"{method}_"))
    for saved_options, prefix in groups:
        for name, value in flags.get_values(type(saved_options), prefix).items():
            is_automatic = value == "auto" or (
                value == "none" and model.preprocessor.kind in ("text", "table")
            )
            if not (is_automatic or _matches_saved_option(saved_options, name, value)):
                raise UserError(
                    f"--{prefix}{name}={format_value(value)} contradicts the model in {source}, "
                    f"which has {format_value(getattr(saved_options, name)) or 'the default'}. "
                    "Remove the flag, or create a new model."
                )
    flags.create_method_options(method)
    return model


def _matches_saved_option(saved_options: Options, name: str, value: object) -> bool:
    try:
        return dataclasses.replace(saved_options, **{name: value}) == saved_options
    except UserError:
        return False


def _print_test_accuracy(
    model: Model, train: Labelled, test: Labelled, similar_labels: Similar | None
) -> None:
    from tfcl.model import identity
    from tfcl.model.evaluation import Evaluation

    try:
        is_learned = identity.find_copies(train, test) | identity.find_learned_samples(model, test)
        if is_learned.any():
            print(identity.describe_learned_samples(test, is_learned))
        print_accuracy(
            Evaluation.from_predictor(model.predictor, test, similar_labels).create_summary(),
            "test samples",
        )
    except UserError as error:  # The model is saved, so the command has not failed.
        print(f"The test part is not scored. {error}")
