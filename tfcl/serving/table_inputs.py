"""A `TableEncoder` as TensorFlow operations, with an input for each column."""

import collections
import itertools
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.backend import tensorflow_backend
from tfcl.data.tables import INTEGER_CODE, collapse_spaces
from tfcl.preprocessing.categorical import CategoricalEncoder
from tfcl.preprocessing.dates import compute_date_fields, expand_date_fields
from tfcl.preprocessing.embeddings import EmbeddingEncoder
from tfcl.preprocessing.numeric import NumericEncoder
from tfcl.preprocessing.table import TableEncoder
from tfcl.serving.image_decoding import decode_images

_PORTABLE_DTYPES = {"categories": tf.int32, "dates": tf.float32}
_RESERVED_INPUT_NAMES = ("self", "label", "probabilities", "typicality", "log_likelihood")
# What `str.split` splits at.
_SPACE = "[{}]".format("".join(c for c in map(chr, range(0x3001)) if c.isspace()))
_ISO_DATE = (
    r"^\s*(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?)?"
    r" ?(?:Z|([-+])(\d\d):?(\d\d))?\s*$"
)
_DAYS_FROM_MARCH_OF_YEAR_0_TO_EPOCH = 719_468


def convert_table_encoder(encoder: TableEncoder) -> tuple[list[Any], Callable[[Any], tf.Tensor]]:
    """Returns the input signatures and the equivalent of `encoder.encode`.

    The input is a tensor per column and, if all columns are numeric, also one matrix. In a
    portable graph, which has no strings, a category is its index and a date its seconds since 1970.
    """
    columns: dict[str, Any] = encoder.columns
    dtype = tf.float32 if encoder.is_dense else tensorflow_backend.get_accumulation_dtype()

    is_portable = tensorflow_backend.is_tracing_portably()
    dtypes = {"numbers": tf.float32} | (_PORTABLE_DTYPES if is_portable else {})

    def is_numeric(name: str) -> bool:
        return isinstance(columns[name], NumericEncoder)

    def encode_numbers(values: tf.Tensor, names: Iterable[str]) -> tf.Tensor:
        if encoder.is_dense:
            return _expand_numbers(values, [columns[name].fill_value for name in names])
        return tf.cast(values, dtype)

    def encode_column(values: tf.Tensor, column: Any) -> tf.Tensor:
        if isinstance(column, EmbeddingEncoder):
            extractor = column.extractor
            if column.kind == "images":
                values = decode_images(values, extractor.shape, extractor.resizing)
            return extractor.serve(values)
        if not isinstance(column, CategoricalEncoder):
            fields = compute_date_fields(
                values if is_portable else _parse_dates(values), tensorflow_backend
            )
            return expand_date_fields(fields, tensorflow_backend) if encoder.is_dense else fields
        if is_portable:
            indices = tf.where(values < len(column.categories), values, -1)
        else:
            indices = _find_categories(values, column.categories)
        if encoder.is_dense:
            return tf.gather(
                column.codebook, tf.where(indices < 0, len(column.categories), indices)
            )
        return tf.where(indices < 0, np.nan, tf.cast(indices, tf.float32))[:, None]

    def encode_batch(x: dict[str, tf.Tensor] | tf.Tensor) -> tf.Tensor:
        if tf.is_tensor(x):
            return encode_numbers(x, columns)
        parts = []
        for are_numeric, group in itertools.groupby(columns, is_numeric):
            names = list(group)
            if are_numeric:  # Adjacent columns share their operations, for a small graph.
                parts.append(encode_numbers(tf.stack([x[name] for name in names], axis=1), names))
            else:
                parts += [tf.cast(encode_column(x[name], columns[name]), dtype) for name in names]
        return tf.concat(parts, axis=1)

    signatures: list[Any] = [
        {
            name: tf.TensorSpec([None], dtypes.get(columns[name].kind, tf.string), input_name)
            for name, input_name in zip(columns, _create_input_names(columns), strict=True)
        }
    ]
    if all(map(is_numeric, columns)):
        signatures.append(tf.TensorSpec((None, len(columns)), name="x"))
    return signatures, encode_batch


def _expand_numbers(values: tf.Tensor, fill_values: list[float]) -> tf.Tensor:
    """Maps [batch, columns] to [batch, 2·columns]: each imputed value and its missing flag."""
    is_missing = tf.math.is_nan(values)
    features = [tf.where(is_missing, fill_values, values), tf.cast(is_missing, tf.float32)]
    return tf.reshape(tf.stack(features, axis=2), (-1, 2 * len(fill_values)))


def _find_categories(values: tf.Tensor, categories: tuple[str, ...]) -> tf.Tensor:
    """Maps [batch] strings to their int32 indices in `categories`, or to −1, by binary search."""
    if not categories:
        return tf.fill(tf.shape(values), -1)
    texts = tf.strings.strip(tf.strings.regex_replace(values, f"{_SPACE}+", " "))
    texts = tf.strings.regex_replace(tf.strings.lower(texts, encoding="utf-8"), *INTEGER_CODE)
    # TensorFlow cannot normalize Unicode, so both forms are listed.
    spellings = [
        unicodedata.normalize(form, collapse_spaces(text))
        for form in ("NFC", "NFD")
        for text in categories
    ]
    with tf.init_scope():
        hashes = _hash_texts(tf.constant(spellings)).numpy()
    order = np.argsort(hashes)
    queries = _hash_texts(texts)
    positions = tf.minimum(tf.searchsorted(hashes[order], queries), len(order) - 1)
    indices = tf.gather(np.int32(order % len(categories)), positions)
    return tf.where(tf.gather(hashes[order], positions) == queries, indices, -1)


def _hash_texts(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(texts, 2**62)


def _parse_dates(values: tf.Tensor) -> tf.Tensor:
    """Maps [batch] ISO 8601 strings to float64 seconds since 1970, and "" to NaN.

    Any other string fails the call.
    """
    is_missing = values == ""
    texts = tf.where(is_missing, "1970-01-01", values)

    def parse_group(replacement: str) -> tf.Tensor:
        digits = tf.strings.regex_replace(texts, _ISO_DATE, replacement)
        return tf.strings.to_number(digits, tf.float64)

    year, month, day, hour, minute, second = (parse_group(rf"0\{n}") for n in range(1, 7))
    zone_minutes = 60 * parse_group(r"\70\8") + parse_group(r"\70\9")
    # Years start in March, so that a leap day comes last.
    is_early = tf.cast(month < 3, tf.float64)
    year -= is_early
    days = 365 * year + year // 4 - year // 100 + year // 400 - _DAYS_FROM_MARCH_OF_YEAR_0_TO_EPOCH
    days += (153 * (month - 3 + 12 * is_early) + 2) // 5 + day - 1
    seconds = ((24 * days + hour) * 60 + minute - zone_minutes) * 60 + second
    return tf.where(is_missing, tf.constant(np.nan, tf.float64), seconds)


def _create_input_names(column_names: Iterable[str]) -> list[str]:
    """Returns identifiers that every runtime accepts. Conflicting ones get their index appended."""
    names = [re.sub(r"\W", "_", name, flags=re.ASCII) for name in column_names]
    names = [name if name[:1].isalpha() else f"column_{name}" for name in names]
    counts = collections.Counter([*_RESERVED_INPUT_NAMES, *keyword.kwlist, *map(str.lower, names)])
    return [
        name if counts[name.lower()] == 1 else f"{name}_{index}" for index, name in enumerate(names)
    ]
