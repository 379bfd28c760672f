"""Finds a data set by its name or path."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from tfcl.common import files
from tfcl.common.errors import UserError, format_suggestion, summarize_error
from tfcl.common.progress import logger
from tfcl.data.arrays import Arrays
from tfcl.data.dataset import Dataset, Labelled
from tfcl.data.labels import convert_labels
from tfcl.data.readers.columns import NO_COLUMN_DEFAULTS, NO_COLUMNS, ColumnDefaults, Columns
from tfcl.data.readers.local import read_dataset

TFDS_NAMES = {
    "mnist": "mnist",
    "fashion_mnist": "fashion_mnist",
    "emnist": "emnist/balanced",
    "svhn": "svhn_cropped",
    "cifar10": "cifar10",
    "cifar100": "cifar100",
}
DATASET_NAMES = ("digits", *TFDS_NAMES, "mini_imagenet")
LOCAL_COPY_PREFIX = "stand-in "
_SVHN_PRETRAINING_SPLIT = "extra[:7%]"


def resolve_data_directory(data_dir: str | None) -> Path:
    """Returns the absolute path of `data_dir`, else of $TFCL_DATA_DIR, else of the user cache."""
    directory = data_dir or os.environ.get("TFCL_DATA_DIR") or platformdirs.user_cache_dir("tfcl")
    return Path(directory).expanduser().absolute()


def is_named_dataset(dataset: str) -> bool:
    """Returns whether `dataset` is a built-in or "tfds:" name, as opposed to a path."""
    return dataset in DATASET_NAMES or dataset.startswith("tfds:")


def requires_download(dataset: str, data_dir: Path) -> bool:
    """Returns whether `dataset` is loaded through tensorflow-datasets, not from a local copy."""
    needs_download = dataset in TFDS_NAMES and not (data_dir / f"{dataset}.npz").exists()
    return needs_download or dataset.startswith("tfds:")


def load_dataset(
    dataset: str,
    data_dir: Path,
    columns: Columns = NO_COLUMNS,
    column_defaults: ColumnDefaults = NO_COLUMN_DEFAULTS,
) -> Dataset:
    """Loads a data set, and downloads it if necessary.

    Args:
        dataset: One of `DATASET_NAMES`, "tfds:NAME" or a path.
        data_dir: The directory of downloads and of local copies, which take precedence.
        columns: The roles of a CSV file's columns.
        column_defaults: The column settings of the model's earlier CSV files.
    """
    if dataset == "digits":
        return _load_digits()
    if dataset.startswith("tfds:"):
        return _load_tfds_dataset(
            dataset.removeprefix("tfds:"), data_dir, "Set --dataset to the path of an .npz file"
        )
    if dataset in TFDS_NAMES:
        local_copy = data_dir / f"{dataset}.npz"
        if not local_copy.exists():
            return _load_tfds_dataset(TFDS_NAMES[dataset], data_dir, f"Save it as {local_copy}")
        logger.info("Using %s instead of downloading %s.", local_copy, dataset)
        return dataclasses.replace(
            read_dataset(local_copy), source=LOCAL_COPY_PREFIX + local_copy.name
        )
    if dataset == "mini_imagenet":
        if not (data_dir / dataset).is_dir():
            raise UserError(
                "mini_imagenet has no download. "
                f"Put its images in {data_dir / dataset} as train/<class>/ and test/<class>/."
            )
        return dataclasses.replace(read_dataset(data_dir / dataset), source=dataset)
    path = Path(dataset).expanduser()
    if not path.exists():
        raise UserError(
            f"--dataset={dataset} is neither an existing path nor one of "
            f"{', '.join(DATASET_NAMES)} "
            f"or tfds:NAME.{format_suggestion(dataset, DATASET_NAMES)}"
        )
    return read_dataset(path, columns, column_defaults)


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = Labelled(Arrays.from_values(digits.images[..., None].astype(np.uint8)), digits.target)
    is_test = np.arange(len(samples)) % 5 == 0
    return Dataset("scikit-learn digits", samples[~is_test], samples[is_test])


def _load_tfds_dataset(name: str, data_dir: Path, fallback_hint: str) -> Dataset:
    import tensorflow_datasets as tfds

    create_builder = functools.partial(
        tfds.builder, name, data_dir=data_dir / "tfds", try_gcs=False
    )
    try:
        builder = create_builder()
        _check_classification_set(name, builder.info)
        if not builder.is_prepared():
            # tfds takes no lock, so parallel runs would write to the same files.
            with files.lock_directory(data_dir / "tfds"):
                builder = create_builder()  # Another run may have prepared it meanwhile.
                builder.download_and_prepare()
    except UserError:
        raise
    except Exception as error:  # tfds propagates the errors of every library it downloads with.
        raise UserError(
            f"Could not load {name} from tensorflow-datasets ({summarize_error(error)}). "
            f"{fallback_hint}, with the arrays x_train, y_train, x_test and y_test."
        ) from error
    splits = builder.info.splits  # Unknown until the set is prepared.
    if "train" not in splits:
        raise UserError(
            f"tfds:{name} has no split named train, only {', '.join(map(str, splits))}. "
            "Save it as an .npz file or as class directories."
        )

    def load_split(split: str) -> Labelled:
        x, y = tfds.as_numpy(builder.as_dataset(split=split, batch_size=-1, as_supervised=True))
        if name.startswith("emnist"):  # Its images are stored transposed.
            x = x.swapaxes(1, 2)
        return Labelled(Arrays.from_values(x, name), convert_labels(y, len(x), name))

    test_splits = [split for split in ("test", "validation") if split in splits]
    test = load_split(test_splits[0]) if test_splits else None
    extra = load_split(_SVHN_PRETRAINING_SPLIT) if name == TFDS_NAMES["svhn"] else None
    return Dataset(f"tfds:{name}", load_split("train"), test, extra)


def _check_classification_set(name: str, info: Any) -> None:
    """Rejects a set whose `tfds.core.DatasetInfo` does not declare fixed-shape numeric samples
    with one label each. The declaration is available before the download.
    """
    keys = info.supervised_keys
    if keys is None or len(keys) != 2:
        raise UserError(
            f"tfds:{name} does not declare (sample, label) pairs: supervised_keys is {keys}. "
            "Choose a classification set."
        )
    # A structure of keys, or a key of nested features, has no single shape.
    tensor_infos: list[Any] = [
        info.features[key].get_tensor_info() if isinstance(key, str) else None for key in keys
    ]
    sample, label = tensor_infos
    if getattr(label, "shape", None) != () or np.dtype(label.np_dtype).kind == "f":
        raise UserError(
            f"The target of tfds:{name} is not one class label per sample. "
            "Choose a classification set."
        )
    if not hasattr(sample, "shape") or np.dtype(sample.np_dtype).kind not in "biuf":
        raise UserError(
            f"The samples of tfds:{name} are tables or texts, not numeric arrays. Save them as a "
            "CSV file, for example through tfds.as_dataframe, and pass that to --dataset."
        )
    if None in sample.shape:
        raise UserError(
            f"The samples of tfds:{name} differ in size: their shape is {sample.shape}. "
            "Save them as class directories."
        )
