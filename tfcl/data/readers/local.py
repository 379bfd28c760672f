"""Reads local data: a table file, an .npz file, .npy files or directories of images."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfcl.common.errors import UserError, format_skipped
from tfcl.common.progress import logger
from tfcl.data.arrays import Arrays
from tfcl.data.dataset import Dataset, Labelled
from tfcl.data.decoding import is_image
from tfcl.data.images import Images
from tfcl.data.labels import convert_labels, get_label_kind
from tfcl.data.readers.columns import (
    NO_COLUMN_DEFAULTS,
    NO_COLUMNS,
    ColumnDefaults,
    Columns,
    get_table_suffix,
)
from tfcl.data.readers.image_directories import Directory, read_image_directories
from tfcl.data.samples import Samples, add_channel_axis

_KNOWN_KEYS = {"x", "y", "x_train", "y_train", "x_test", "y_test", "x_extra", "y_extra"}


def read_dataset(
    path: Path, columns: Columns = NO_COLUMNS, column_defaults: ColumnDefaults = NO_COLUMN_DEFAULTS
) -> Dataset:
    """Reads labelled samples. `columns` and `column_defaults` apply only to table files."""
    if path.is_dir() and not get_table_suffix(path):  # A Parquet data set may be a directory.
        if files := [file for file in path.glob("*.npy") if file.stem in _KNOWN_KEYS]:
            return _create_dataset({file.stem: read_arrays(file)["x"] for file in files}, path)
        return read_image_directories(path)
    if get_table_suffix(path):
        from tfcl.data.readers.table_files import read_table_dataset  # pandas is slow to import.

        return read_table_dataset(path, columns, column_defaults)
    if path.suffix.lower() != ".npz":
        raise UserError(
            f"{path} is not a data set. "
            "Pass a .csv, .tsv, .xlsx, .parquet, .jsonl or .npz file, or a directory of .npy "
            "files or class directories."
        )
    return _create_dataset(read_arrays(path), path)


def read_inputs(
    path: Path, columns: Columns = NO_COLUMNS, column_defaults: ColumnDefaults = NO_COLUMN_DEFAULTS
) -> tuple[Samples, Sequence[str | int]]:
    """Returns the samples to predict, and the path or row index of each."""
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Pass an image, a directory, a table file, or an .npy or .npz "
            "file."
        )
    if path.is_dir() and not get_table_suffix(path):
        directory = Directory.from_path(path)
        if not (paths := directory.list_images()):
            raise UserError(f"{path} contains no images. Pass a directory with JPEG or PNG files.")
        if other_files := directory.list_other_files():
            logger.info(format_skipped(other_files))
        return Images(tuple(paths)), [str(path) for path in paths]
    if get_table_suffix(path):
        from tfcl.data.readers.table_files import read_table_inputs

        return read_table_inputs(path, columns, column_defaults)
    if is_image(path):
        return Images((path,)), [str(path)]
    arrays = read_arrays(path)
    preferred_keys: list[str] = [key for key in ("x", "x_test", "x_train") if key in arrays]
    if not preferred_keys and len(arrays) != 1:
        raise UserError(
            f"{path} contains {', '.join(arrays) or 'no arrays'}. Save the samples under the key x."
        )
    samples = Arrays.from_values(arrays[(preferred_keys or list(arrays))[0]], str(path))
    return samples, range(len(samples))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of a NumPy file by key, without unpickling.

    An .npy file's array has the key "x". From an .npz file, only the keys in `_KNOWN_KEYS` are
    read, or all keys if it has none of those.
    """
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"x": content}
        with content:
            known_keys = [key for key in content if key in _KNOWN_KEYS]
            return {key: content[key] for key in known_keys or content}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower() and "pickled (object)" not in str(error):
            raise UserError(
                f"{path} contains Python objects, which tfcl never unpickles. "
                "Save plain arrays, such as labels.astype(str)."
            ) from error
        raise UserError(
            f"{path} is corrupt or not a NumPy file. Save it with numpy.savez."
        ) from error


def _create_dataset(arrays: Mapping[str, np.ndarray], path: Path) -> Dataset:
    def create_partition(suffix: str, is_required: bool = False) -> Labelled | None:
        x_key = f"x{suffix}"
        y_key = f"y{suffix}"
        if not (is_required or x_key in arrays or y_key in arrays):
            return None
        if missing_keys := [key for key in (x_key, y_key) if key not in arrays]:
            raise UserError(
                f"{path} has no {missing_keys[0]}; it has {', '.join(arrays) or 'no arrays'}. "
                "Save x_train and y_train, and optionally x_test and y_test."
            )
        samples = Arrays.from_values(arrays[x_key], f"{x_key} in {path}")
        return Labelled(samples, convert_labels(arrays[y_key], len(samples), f"{y_key} in {path}"))

    train_suffix = "" if "x" in arrays and "x_train" not in arrays else "_train"
    train = create_partition(train_suffix, is_required=True)
    assert train is not None
    if test := create_partition("_test"):
        if get_label_kind(test.y) != get_label_kind(train.y):
            raise UserError(
                f"In {path}, y_train has dtype {train.y.dtype} but y_test has dtype "
                f"{test.y.dtype}. Use one label type."
            )
        train_shape = train.x.get_native_shape()
        test_shape = test.x.get_native_shape()
        if add_channel_axis(test_shape) != add_channel_axis(train_shape):
            raise UserError(
                f"In {path}, training and test samples differ in shape: {train_shape} and "
                f"{test_shape}. Use a single shape."
            )
    return Dataset(str(path), train, test, create_partition("_extra"))
