"""The preprocessor as TensorFlow operations, with the input signatures of an export."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfcl.backend.tensorflow_backend import is_tracing_portably
from tfcl.data.samples import PartialShape, Shape, add_channel_axis
from tfcl.layers import SmoothResizing
from tfcl.preprocessing.encoders import BackboneEncoder, Encoder
from tfcl.preprocessing.table import TableEncoder
from tfcl.serving.image_decoding import decode_images
from tfcl.serving.table_inputs import convert_table_encoder


class GraphEncoder(NamedTuple):
    signatures: list[Any]  # The accepted inputs, the default first.
    encode: Callable[[Any], tf.Tensor]  # Maps any of them to float32 [batch, features].
    decode: Callable[[tf.Tensor], tf.Tensor] | None = None  # From image files to such an input.


def create_graph_encoder(encoder: Encoder) -> GraphEncoder:
    """Returns the equivalent of `encoder.encode` in TensorFlow operations."""
    if isinstance(encoder, TableEncoder):
        return GraphEncoder(*convert_table_encoder(encoder))
    if isinstance(encoder, BackboneEncoder):
        return _convert_backbone_encoder(encoder)
    return GraphEncoder(
        _create_array_signatures(encoder.shape, encoder.shape),
        lambda x: tf.reshape(x, (-1, math.prod(encoder.shape))),
        _create_decoder(encoder.shape, None),
    )


def _convert_backbone_encoder(encoder: BackboneEncoder) -> GraphEncoder:
    extractor = encoder.extractor.to_portable() if is_tracing_portably() else encoder.extractor
    axis_count = len(extractor.shape)

    def encode_batch(x: tf.Tensor) -> tf.Tensor:
        if axis_count != len(x.shape[1:]):  # The channel axis of grayscale images.
            x = x[..., None] if axis_count == 3 else x[..., 0]
        return extractor.serve(x)

    signatures = _create_array_signatures(extractor.accepted_shape, encoder.shape, extractor.dtype)
    return GraphEncoder(
        signatures, encode_batch, _create_decoder(extractor.shape, extractor.resizing)
    )


def _create_decoder(
    shape: Shape, resizing: SmoothResizing | None
) -> Callable[[tf.Tensor], tf.Tensor] | None:
    shape = add_channel_axis(shape)
    is_image = shape[2:] in ((1,), (3,))
    return functools.partial(decode_images, shape=shape, resizing=resizing) if is_image else None


def _create_array_signatures(
    accepted_shape: PartialShape, training_shape: Shape, dtype: tf.DType = tf.float32
) -> list[tf.TensorSpec]:
    """Returns the signatures for samples of `accepted_shape`, with the default first.

    Grayscale images may omit the channel axis. The default has it if `training_shape` does.
    """
    shapes = [shape := add_channel_axis(accepted_shape)]
    if shape[2:] == (1,):
        shapes.insert(0 if len(training_shape) == 2 else 1, shape[:2])
    return [tf.TensorSpec((None, *shape), dtype, name="x") for shape in shapes]
