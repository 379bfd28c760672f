"""Exports for runtimes other than TensorFlow, through their standard converters."""

import importlib.util
import io
import json
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.common import files
from tfcl.common.errors import UserError, summarize_error
from tfcl.common.quantization import quantize_to_int8
from tfcl.serving import saved_model

_ONNX_OPSET = 18
_MAX_FILE_BYTES = 2**31  # That of a protocol buffer.
_MIN_QUANTIZED_VALUES = 2**14


def write_converted_model(
    path: Path,
    format: str,
    serve: Callable[[Any], dict[str, tf.Tensor]],
    signature: Any,
    metadata: dict[str, Any],
    is_quantized: bool,
) -> None:
    """Writes `serve` as one file, with the same input and output names as in a SavedModel.

    Args:
        path: The output file, which is replaced atomically.
        format: "litert" or "onnx".
        serve: Maps an input batch to named outputs.
        signature: The `tf.TensorSpec` of the input, or a dict with one per column.
        metadata: Is stored as JSON: in ONNX's metadata, or in LiteRT's associated files.
        is_quantized: Whether large weights become int8, with a scale for each channel.
    """
    if any(spec.dtype == tf.string for spec in tf.nest.flatten(signature)):
        raise UserError(
            f"{format} has no operations on text, which this model's texts or image files need. "
            "Export a saved_model."
        )
    if format == "onnx" and not importlib.util.find_spec("tf2onnx"):
        raise UserError("An onnx export needs tf2onnx. Install tfcl's `export` extra.")
    if path.is_dir():
        raise UserError(f"{path} is a directory, but format={format!r} requires a file path.")
    if path.exists() and path.suffix in (".json", ".npz", ".keras"):  # A model directory's files.
        raise UserError(f"{path} exists and is not an export. Choose another path.")
    convert = _convert_to_litert if format == "litert" else _convert_to_onnx
    try:
        content = convert(
            serve, signature, {k: json.dumps(v) for k, v in metadata.items()}, is_quantized
        )
    except UserError, OSError:
        raise
    except Exception as error:  # Each converter raises different exception types.
        raise UserError(
            f"The {format} converter does not support this model ({summarize_error(error)}). "
            "Export a saved_model, or use another extractor or method."
        ) from error
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def _convert_to_litert(
    serve: Callable[[Any], dict[str, tf.Tensor]],
    signature: Any,
    metadata: dict[str, str],
    is_quantized: bool,
) -> bytes:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "saved_model")
        saved_model.write_saved_model(directory, serve, [signature], np.zeros(0), revision="")
        converter = tf.lite.TFLiteConverter.from_saved_model(str(directory), ["serving_default"])
        converter.optimizations = [tf.lite.Optimize.DEFAULT] * is_quantized
        content = io.BytesIO(converter.convert())
    with zipfile.ZipFile(content, "a") as archive:
        for name, text in metadata.items():
            archive.writestr(f"{name}.json", text)
    return content.getvalue()


def _convert_to_onnx(
    serve: Callable[[Any], dict[str, tf.Tensor]],
    signature: Any,
    metadata: dict[str, str],
    is_quantized: bool,
) -> bytes:
    import onnx
    import tf2onnx

    # Without a parameter named `x`, a column can have that name.
    function = tf.function(lambda *inputs: serve(*inputs), autograph=False)
    variables = function.get_concrete_function(signature).variables
    if (size := sum(v.shape.num_elements() * v.dtype.size for v in variables)) >= _MAX_FILE_BYTES:
        raise UserError(
            f"The model has {size / 1e9:.1f} GB; an onnx file holds 2. Export a saved_model."
        )
    model, _ = tf2onnx.convert.from_function(
        function,
        [signature],
        _ONNX_OPSET,
        custom_op_handlers={"Erfc": (_rewrite_erfc, []), "SelectV2": (_rewrite_select, [])},
    )
    if is_quantized:
        _quantize_weights(model.graph)
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)  # tf2onnx emits unsupported operations unchanged.
    return model.SerializeToString()


def _quantize_weights(graph: Any) -> None:
    """Stores the large constants of products and convolutions as int8. Activations stay float32."""
    from onnx import TensorProto, helper, numpy_helper

    output_axes = {}
    for node in graph.node:
        is_transposed = any(item.name == "transB" and item.i for item in node.attribute)
        if node.op_type in ("MatMul", "Gemm", "Conv"):
            output_axes[node.input[1]] = 0 if is_transposed or node.op_type == "Conv" else -1
    for tensor in list(graph.initializer):
        is_large = (
            tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) >= _MIN_QUANTIZED_VALUES
        )
        if is_large and (name := tensor.name) in output_axes:
            values = numpy_helper.to_array(tensor)
            other_axes = tuple(np.delete(np.arange(values.ndim), output_axes[name]).tolist())
            codes, scales = quantize_to_int8(values, other_axes)
            tensor.CopyFrom(numpy_helper.from_array(codes, f"{name}/int8"))
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
            # Unlike DequantizeLinear, runtimes fold these when they load the model.
            graph.node.insert(
                0, helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [name])
            )
            graph.node.insert(
                0, helper.make_node("Cast", [tensor.name], [f"{name}/float"], to=TensorProto.FLOAT)
            )


def _rewrite_erfc(graph: Any, node: Any, *_: Any) -> None:
    """Rewrites `node` as 1 − erf. A transformer's GELU uses erfc, which ONNX lacks."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _rewrite_select(graph: Any, node: Any, *_: Any) -> None:
    """Uses Where. tf2onnx would multiply by the condition, which spreads an unselected NaN."""
    from onnx import TensorProto

    node.type = "Where"
    if graph.get_dtype(node.output[0]) == TensorProto.BOOL:  # ONNX Runtime has no kernel for it.
        for index in (1, 2):
            cast = graph.make_node("Cast", [node.input[index]], attr={"to": TensorProto.INT32})
            graph.replace_input(node, node.input[index], cast.output[0], index)
        graph.set_dtype(node.output[0], TensorProto.INT32)
        graph.insert_new_node_on_output(
            "Cast", node.output[0], f"{node.name}/bool", to=TensorProto.BOOL
        )
