"""The array namespace on TensorFlow. `numpy_backend` documents the functions that both have."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.backend import Segments

abs = tf.abs
concat = tf.concat
equal = tf.equal
exp = tf.exp
floor = tf.floor
isnan = tf.math.is_nan
log = tf.math.log
maximum = tf.maximum
minimum = tf.minimum
ones_like = tf.ones_like
reshape = tf.reshape
sign = tf.sign
sqrt = tf.sqrt
stack = tf.stack
square = tf.square
transpose = tf.transpose
where = tf.where
zeros_like = tf.zeros_like

astype = tf.cast
sum = tf.reduce_sum
max = tf.reduce_max
argmax = tf.argmax
softmax = tf.nn.softmax

_is_portable = ContextVar("is_portable", default=False)


@contextlib.contextmanager
def trace_portably() -> Iterator[None]:
    """Graphs traced in this context have no float64 and no loops, as LiteRT and ONNX require."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


def is_tracing_portably() -> bool:
    return _is_portable.get()


def get_accumulation_dtype() -> tf.DType:
    """Returns float64 where it is available, because a GPU multiplies float32 with 10 bits."""
    return tf.float32 if is_tracing_portably() else tf.float64


def get_max_value(dtype: tf.DType) -> float:
    return float(dtype.max)


def take(x: tf.Tensor, indices: Any, axis: int) -> tf.Tensor:
    return tf.gather(x, indices, axis=axis)


def clip(x: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    return tf.minimum(tf.maximum(x, low), high)


def take_from_rows(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(x, [-1]), indices + x.shape[1] * tf.range(tf.shape(x)[0])[:, None])


def replace_entries(
    x: tf.Tensor, mask: tf.Tensor, function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    return function(x, mask)


def append_column(x: tf.Tensor, value: float) -> tf.Tensor:
    return tf.pad(x, [(0, 0), (0, 1)], constant_values=value)


def multiply_transposed(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.matmul(a, b, transpose_b=True)


def sum_squares(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(x), axis=-1)


def sum_segments(x: tf.Tensor, segments: Segments) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(x, segments.ids, segments.count)


def max_segments(x: tf.Tensor, segments: Segments) -> tf.Tensor:
    return tf.math.unsorted_segment_max(x, segments.ids, segments.count)


def map_rows(function: Callable[..., tf.Tensor], *stacks: tf.Variable) -> tf.Tensor:
    if is_tracing_portably():
        return function(*stacks)
    return tf.map_fn(
        lambda index: function(*(tf.gather(stack, index) for stack in stacks)),
        tf.range(stacks[0].shape[0]),
        fn_output_signature=tf.float32,
    )


def convert_to_variables(value: Any) -> Any:
    """Returns a copy of a `Scorer`, or of a part of one, with each array as a `tf.Variable`.

    Constants would be stored in the graph, which is limited to 2 GB.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value)(**{name: convert_to_variables(part) for name, part in fields.items()})
    if not isinstance(value, np.ndarray | list):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "i":
        array = array.astype(np.int32)
    elif array.dtype == np.float64:
        array = array.astype(get_accumulation_dtype().as_numpy_dtype)
    return tf.Variable(array, trainable=False)
