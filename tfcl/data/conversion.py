"""Converts inputs to `Samples`. This is the only module that dispatches on an input's type."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from PIL import Image

from tfcl.common.errors import UserError
from tfcl.data.arrays import Arrays
from tfcl.data.decoding import has_image_suffix
from tfcl.data.images import Images
from tfcl.data.samples import Kind, Samples
from tfcl.data.tables import ContentKind, Table
from tfcl.data.texts import Texts

_ITEM_TYPES = (str, bytes, bytearray, os.PathLike, Image.Image)
_ARRAY_TYPES = (np.ndarray, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)


def convert_samples(x: Any, expected: Kind | None = None) -> Samples:
    """Returns `x` as the matching subclass of `Samples`.

    Args:
        x: An array, sparse matrix or DataFrame, or a sequence of strings, paths, encoded
            images or PIL images.
        expected: The kind of the model's samples, if known. Unless it is "text" or "image",
            strings are image paths if at least half have an image suffix, and otherwise texts.
    """
    if isinstance(x, Samples):
        return x
    if isinstance(x, _ITEM_TYPES):
        raise UserError("x is a single sample. Pass a list, as in [x].")
    if isinstance(x, pd.DataFrame):
        if x.shape[1] > 1 or expected not in ("text", "image"):
            return Table.from_values(x)
        x = x.iloc[:, 0]
    if isinstance(x, _ARRAY_TYPES) and x.ndim == 1:
        x = x.tolist()
    if isinstance(x, list | tuple) and any(isinstance(item, _ITEM_TYPES) for item in x):
        if expected == "text" or (expected != "image" and _are_texts(x)):
            return Texts.from_values(x)
        return Images.from_values(x)
    return Arrays.from_values(x.toarray() if scipy.sparse.issparse(x) else x)


def _are_texts(items: list[Any] | tuple[Any, ...]) -> bool:
    strings = [item for item in items if isinstance(item, str)]
    return 2 * sum(map(has_image_suffix, strings)) < len(strings)


def declare_contents(
    x: Any, content_kinds: Mapping[str, ContentKind], expected: Kind | None
) -> Any:
    """Marks a DataFrame's columns of texts or images. Any other `x` is returned as it is.

    The result is only the column's samples if there is no other column, or if the model has none.
    """
    if not (content_kinds and isinstance(x, pd.DataFrame)):
        return x
    table = dataclasses.replace(Table.from_values(x), content_kinds=content_kinds)
    if expected != "table":
        table.check_has_columns(content_kinds, ())
    if expected in ("text", "image") or (expected is None and len(table.columns) == 1):
        return table.read_contents(*next(iter(content_kinds.items())))
    return table
