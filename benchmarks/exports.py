"""Measures the size of each export of a model, and its latency for one image.

python -m benchmarks.exports MODEL_DIR
"""

import itertools
import sys
import tempfile
from pathlib import Path

import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from benchmarks import RNG, measure_best_seconds
from tfcl import Learner

IMAGE = RNG.uniform(0, 255, (1, 224, 224, 3)).astype("float32")


def load_predictor(path, format):
    """Returns a function that runs the export at `path` on a batch."""
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return lambda x: dict(zip(names, session.run(None, {"x": x}), strict=True))
    if format == "litert":
        signature = Interpreter(str(path), num_threads=2).get_signature_runner()
        return lambda x: signature(x=x)
    model = tf.saved_model.load(path)
    return lambda x: model.serve(x)


def benchmark_export(path, format):
    byte_count = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    predict = load_predictor(path, format)
    seconds = measure_best_seconds(lambda: predict(IMAGE), 3)
    print(f"{path.name:18}{byte_count / 1e6:6.1f} MB {seconds * 1e3:6.0f} ms")


if __name__ == "__main__":
    learner = Learner.load(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory:
        converted = itertools.product(("litert", "onnx"), (None, "int8"))
        for format, quantize in [("saved_model", None), *converted]:
            path = Path(directory, f"{format} {quantize or 'float32'}")
            learner.export(path, format, quantize)
            benchmark_export(path, format)
