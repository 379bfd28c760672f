"""Writes a data set's features as x_train.npy, y_train.npy, x_test.npy and y_test.npy, with the
Keras model that computed them.

    python -m tfcl.extract --dataset=svhn --extractor=supcon --output_dir=svhn_features
"""

import shutil
from pathlib import Path

from tfcl.cli.command import start_tensorflow
from tfcl.cli.flags import parse_flags
from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.data.readers.columns import Columns
from tfcl.data.readers.sources import load_dataset
from tfcl.experiment.settings import DataOptions
from tfcl.extractors.options import FIRST_TASK, ExtractorOptions
from tfcl.options import Options, option


class ExtractOptions(Options):
    output_dir: str = option("", "A new or empty directory for the features.")


def main(arguments: list[str]) -> None:
    flags = parse_flags(
        arguments, __doc__, [DataOptions, Columns, ExtractorOptions, ExtractOptions]
    )
    data = flags.create_options(DataOptions)
    options = flags.create_options(ExtractorOptions)
    output_dir = flags.create_options(ExtractOptions).output_dir
    if not output_dir or options.extractor in ("none", "auto"):
        raise UserError("--extractor and --output_dir are required. See --help.")
    classes = options.extractor_classes
    if classes == FIRST_TASK or (options.trains_on_first_task and not classes):
        raise UserError(
            f"--extractor={options.extractor} requires --extractor_classes, as in 0-49, so that "
            "pre-training excludes the classes of later tasks."
        )
    output_directory = Path(output_dir).expanduser().resolve()
    if entries := files.list_entries(output_directory):
        raise UserError(
            f"{output_directory} contains {entries[0].name}. Choose a new or empty --output_dir."
        )

    start_tensorflow()
    from tfcl.extractors.cache import ensure_cached_features, split_pretraining_set

    dataset = load_dataset(data.dataset, data.directory, flags.create_options(Columns))
    cache_directory = ensure_cached_features(
        *split_pretraining_set(dataset, options), options, data.directory
    )
    for file in files.list_entries(cache_directory):
        with files.write_atomically(output_directory / file.name) as temporary_path:
            shutil.copyfile(file, temporary_path)
    print(f"The features and their extractor are in {output_directory}.")
