"""Exports a model's preprocessor, scorer and labels as one graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfcl.backend import tensorflow_backend
from tfcl.common.errors import UserError, format_list
from tfcl.model.model import Model
from tfcl.model.predictor import apply_prior, compute_class_outputs
from tfcl.preprocessing.categorical import CategoricalEncoder
from tfcl.preprocessing.table import TableEncoder
from tfcl.serving import converters, saved_model
from tfcl.serving.inputs import GraphEncoder, create_graph_encoder
from tfcl.storage.manifest import EXPORT_FORMATS

_FORMAT_BY_SUFFIX = {".tflite": "litert", ".onnx": "onnx"}


def export_model(
    model: Model, path: Path, format: str | None = None, quantize: str | None = None
) -> None:
    """Writes a model's prediction graph.

    Args:
        model: The model to export.
        path: The directory of a SavedModel, or the file of another format.
        format: One of `EXPORT_FORMATS`. By default it is inferred from the suffix of `path`, and
            is "saved_model" for an unknown suffix.
        quantize: "int8" or None.
    """
    format = format or _FORMAT_BY_SUFFIX.get(path.suffix, "saved_model")
    if format not in EXPORT_FORMATS:
        raise UserError(f"format must be one of {format_list(EXPORT_FORMATS)}, but is {format!r}.")
    if quantize not in (None, "int8"):
        raise UserError(f'quantize must be "int8" or None, but is {quantize!r}.')
    if quantize and format == "saved_model":
        raise UserError("Only the formats litert and onnx are quantized. Choose one of them.")
    extractors = model.preprocessor.encoder.extractors.values()
    if format == "saved_model":
        serve, encoder = create_serving_function(model)
        saved_model.write_saved_model(
            path,
            serve,
            encoder.signatures,
            model.labels.classes,
            model.revision,
            [extractor.model for extractor in extractors],
            None if model.preprocessor.units == "fractions" else encoder.decode,
        )
        return
    with tensorflow_backend.trace_portably():
        serve, encoder = create_serving_function(model)
        signature = encoder.signatures[0]
        metadata = {"classes": model.labels.classes.tolist(), "revision": model.revision}
        if isinstance(table := model.preprocessor.encoder, TableEncoder):
            metadata["categories"] = {
                signature[name].name: column.categories
                for name, column in table.columns.items()
                if isinstance(column, CategoricalEncoder)
            }
        converters.write_converted_model(path, format, serve, signature, metadata, bool(quantize))


def create_serving_function(
    model: Model,
) -> tuple[Callable[[Any], dict[str, tf.Tensor]], GraphEncoder]:
    """Returns the function to trace, and the encoder that has its input signatures."""
    encoder = create_graph_encoder(model.preprocessor.encoder)
    scorer = model.method.create_graph_scorer()

    def serve(x: Any) -> dict[str, tf.Tensor]:
        features = model.preprocessor.scaling.transform(encoder.encode(x))
        method_outputs = apply_prior(scorer(features), model.predictor.log_prior)
        outputs = compute_class_outputs(method_outputs, model.labels, tensorflow_backend)
        return outputs | {"label": tf.gather(model.labels.classes, outputs["label"])}

    return serve, encoder
