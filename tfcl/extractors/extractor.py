"""A frozen Keras model that maps raw samples to the features that a method receives."""

import dataclasses
import functools
import hashlib
import shutil
import weakref
from pathlib import Path
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tfcl.backend.tensorflow_backend import is_tracing_portably
from tfcl.common.batching import prefers_small_batches
from tfcl.common.errors import UserError
from tfcl.data.decoding import Resizing
from tfcl.data.images import Images
from tfcl.data.samples import PartialShape, Samples, Shape, concatenate_batches
from tfcl.data.texts import Texts
from tfcl.extractors.keras_files import save_keras_file
from tfcl.extractors.text_checks import report_poorly_encoded_texts
from tfcl.layers import SmoothResizing
from tfcl.training.devices import check_gpu_is_used, has_gpu
from tfcl.training.state import list_layers

# The maximum number of elements in a batch's largest activation.
_CPU_BATCH_ELEMENTS = 2**23
_GPU_BATCH_ELEMENTS = 2**27
_ELEMENTS_PER_TEXT = 2**13  # An estimate, since token counts are unknown before tokenization.
_MIN_SAMPLES_FOR_XLA = 256
_RESIZE_OP_PREFIXES = ("ScaleAndTranslate", "Resize")  # XLA lacks most of these operations.


class _GraphSummary(NamedTuple):
    """The properties of an extractor's graph that determine how it is run.

    Attributes:
        max_activation_size: The largest number of elements per sample in any operation's output.
            It may exceed the size of the input.
        is_compilable_transformer: Whether the graph has attention and XLA can compile it.
        has_convolution: Whether it has one.
    """

    max_activation_size: int
    is_compilable_transformer: bool
    has_convolution: bool


_summaries = weakref.WeakKeyDictionary[tf.Graph, _GraphSummary]()


@dataclasses.dataclass(frozen=True)
class Extractor:
    """A frozen feature extractor.

    Attributes:
        model: Maps a batch of raw samples to features.
        shape: The shape of one raw sample. Image files are decoded at this shape.
        name: The value of --extractor.
        file: A .keras file that contains `model`, and that `save` copies.
        revision: The hub's commit hash of a preset, or empty.
    """

    model: keras.Model
    shape: Shape
    name: str = ""
    file: Path | None = None
    revision: str = ""

    @property
    def accepted_shape(self) -> PartialShape:
        """`shape`, with None for each axis on which the model accepts any size."""
        return tuple(self.model.inputs[0].shape[1:])

    @property
    def dtype(self) -> tf.DType:
        return tf.string if self.model.inputs[0].dtype == "string" else tf.float32

    @functools.cached_property
    def feature_count(self) -> int:
        return self._trace_model(self.shape).outputs[0].shape[1]

    @functools.cached_property
    def resizing(self) -> SmoothResizing | None:
        """The layer with which the model resizes images to `shape`, if any."""
        layers = (x for x in list_layers(self.model) if isinstance(x, SmoothResizing))
        return next((layer for layer in layers if self.shape[:2] == (layer.side,) * 2), None)

    def compute_features(self, x: tf.Tensor) -> tf.Tensor:
        """Maps a batch of raw samples to float32 [batch, features]."""
        y = tf.cast(tf.nest.flatten(self.model(x, training=False))[0], tf.float32)
        return keras.layers.Flatten()(y)

    @functools.cached_property
    def _feature_function(self) -> tf.types.experimental.PolymorphicFunction:
        return tf.function(self.compute_features, autograph=False)

    def prepare_samples(self, x: Samples) -> Samples:
        """Returns `x`, with image files set to be cropped if the model would crop them."""
        if isinstance(x, Images) and self.resizing and self.resizing.crops:
            return dataclasses.replace(
                x, resizing=Resizing(self.resizing.interpolation, crops=True)
            )
        return x

    def _trace_model(self, shape: PartialShape) -> tf.types.experimental.ConcreteFunction:
        with tf.init_scope():
            return self._feature_function.get_concrete_function(
                tf.TensorSpec((None, *shape), self.dtype)
            )

    def serve(self, x: tf.Tensor) -> tf.Tensor:
        """Maps raw samples to [batch, features], with one trace for all batch sizes."""
        traced = self._trace_model(x.shape[1:])
        sample_count = tf.shape(x)[0]
        summary = _get_graph_summary(traced.graph)
        if is_tracing_portably() or not (
            summary.is_compilable_transformer and summary.has_convolution
        ):
            return traced(x)
        # oneDNN's patch embedding is 200 times slower for a batch of one image than of two.
        return traced(tf.concat([x, x[: tf.maximum(2 - sample_count, 0)]], axis=0))[:sample_count]

    def save(self, path: Path) -> None:
        """Copies `file` if it exists, because the bytes that Keras writes differ on every save."""
        if self.file and self.file.exists():
            shutil.copyfile(self.file, path)
        else:
            save_keras_file(self.model, path)

    def compute_digest(self) -> str:
        """Returns the SHA-256 digest of the model's weights."""
        digest = hashlib.sha256()
        for weight in self.model.get_weights():
            digest.update(weight.tobytes())
        return digest.hexdigest()

    def has_same_outputs(self, other: Self) -> bool:
        """Returns whether both extractors give nearly equal features for synthetic samples.

        Equal weights are insufficient, since layers without weights may differ.
        """
        noise = np.random.default_rng(0).uniform(0, 255, (2, *self.shape)).astype(np.float32)
        x = tf.constant(["A Probe, naïve as it is."] if self.dtype == tf.string else noise)
        features = self.serve(x).numpy()
        other_features = other.serve(x).numpy()
        tolerance = 1e-3 * np.abs(features).max()
        return np.allclose(features, other_features, rtol=0, atol=tolerance, equal_nan=True)

    def to_portable(self) -> Self:
        """Replaces Keras's antialiased `Resizing`, which only TensorFlow runs, by an equivalent."""
        if all(_convert_resizing(layer) is layer for layer in self.model.layers):
            return self
        model = keras.models.clone_model(self.model, clone_function=_convert_resizing)
        return dataclasses.replace(self, model=model, file=None)

    def to_mirrored(self) -> Self:
        """Returns an extractor that averages the features of an image and its horizontal flip."""
        if len(self.shape) not in (2, 3):
            raise UserError(
                f"--extractor_mirror needs images, but the samples have shape {self.shape}. "
                "Remove the flag."
            )
        x = keras.Input(self.accepted_shape)
        features = [tf.nest.flatten(self.model(view))[0] for view in (x, keras.ops.flip(x, axis=2))]
        model = keras.Model(x, keras.layers.Average()(features))
        return dataclasses.replace(self, model=model, file=None)

    def extract(self, x: Samples) -> np.ndarray:
        """Returns [samples, features]. Only one batch of raw samples is in memory at a time."""
        check_gpu_is_used()
        x = self.prepare_samples(x)
        shape = x.resolve_shape(self.accepted_shape, self.shape)
        if isinstance(x, Texts):
            report_poorly_encoded_texts(self.model, x)
        summary = _get_graph_summary(self._trace_model(shape).graph)
        batch_elements = _GPU_BATCH_ELEMENTS if has_gpu() else _CPU_BATCH_ELEMENTS
        if is_shared := prefers_small_batches.get():
            batch_elements //= 32
        sample_elements = summary.max_activation_size if shape else _ELEMENTS_PER_TEXT
        batch_size = batch_elements // sample_elements or 1
        # XLA makes a vision transformer 25% faster, but takes seconds to compile it.
        use_xla = (
            summary.is_compilable_transformer
            and bool(shape)
            and len(x) >= _MIN_SAMPLES_FOR_XLA
            and not is_shared
        )

        def compute_features(batch: np.ndarray) -> np.ndarray:
            sample_count = len(batch)
            if use_xla:  # The last batch is padded, since a new shape would be recompiled.
                batch = np.resize(batch, (batch_size, *shape))
            inputs = tf.constant(batch.astype(self.dtype.as_numpy_dtype))
            features = self._compiled_function(inputs) if use_xla else self.serve(inputs)
            return features.numpy()[:sample_count]

        feature_batches = map(compute_features, x.iterate_batches(shape, batch_size))
        return concatenate_batches(feature_batches, len(x), "Extracting features")

    @functools.cached_property
    def _compiled_function(self) -> tf.types.experimental.PolymorphicFunction:
        return tf.function(self.compute_features, jit_compile=True, autograph=False)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __sklearn_clone__(self) -> Self:
        return self  # It is immutable.


def _convert_resizing(layer: keras.Operation) -> keras.Operation:
    """Returns the `SmoothResizing` that is equivalent to `layer` if one exists, else `layer`."""
    if not (isinstance(layer, keras.layers.Resizing) and layer.antialias):
        return layer
    ignores_aspect_ratio = not (layer.crop_to_aspect_ratio or layer.pad_to_aspect_ratio)
    if (
        ignores_aspect_ratio
        and layer.height == layer.width
        and layer.interpolation in ("bilinear", "bicubic")
    ):
        return SmoothResizing(layer.height, layer.interpolation)
    return layer


@functools.lru_cache(maxsize=4)
def _get_graph_summary(graph: tf.Graph) -> _GraphSummary:
    """Caches `_summarize_graph`, which visits every operation, since each batch needs it."""
    if graph not in _summaries:
        _summaries[graph] = _summarize_graph(graph)
    return _summaries[graph]


def _summarize_graph(graph: tf.Graph) -> _GraphSummary:
    operations = graph.get_operations()
    shapes = (tensor.shape for operation in operations for tensor in operation.outputs)
    max_activation_size = max(
        shape[1:].num_elements() or 1 for shape in shapes if shape.rank and not shape[0]
    )
    op_types = {operation.type for operation in operations}
    has_resizing = any(op_type.startswith(_RESIZE_OP_PREFIXES) for op_type in op_types)
    return _GraphSummary(
        max_activation_size, "Softmax" in op_types and not has_resizing, "Conv2D" in op_types
    )
