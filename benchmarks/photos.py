"""Learns directories of photos in three calls, and scores the model and its int8 exports.

    python -m benchmarks.photos [--int8] DIRECTORY ...

A directory has train/<class>/ and test/<class>/. `cifar100` stands for 30 training and 10 test
images of each of its classes, as JPEG files of 224x224 pixels.
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.exports import load_predictor
from tfcl import Learner
from tfcl.data.decoding import load_image
from tfcl.data.readers.sources import load_dataset, resolve_data_directory


def enlarge_images(part, count):
    rows = np.concatenate([np.flatnonzero(part.y == label)[:count] for label in np.unique(part.y)])
    files = [io.BytesIO() for _ in rows]
    for image, file in zip(part.x.values[rows], files, strict=True):
        Image.fromarray(image).resize((224, 224)).save(file, "JPEG", quality=95)
    return np.array([file.getvalue() for file in files], object), part.y[rows]


def load_photos(name):
    """Returns the training and the test photos, each with their labels."""
    dataset = load_dataset(name, resolve_data_directory(None))
    if name == "cifar100":
        return enlarge_images(dataset.train, 30), enlarge_images(dataset.test, 10)
    return [(np.array(part.x.sources, object), part.y) for part in (dataset.train, dataset.test)]


def score_int8_export(learner, format, x, y):
    with tempfile.TemporaryDirectory() as directory:
        learner.export(path := Path(directory, "model"), format, quantize="int8")
        predict = load_predictor(path, format)
        images = (np.float32(load_image(source, (224, 224, 3)))[None] for source in x)
        indices = [predict(image)["probabilities"].argmax() for image in images]
        return (
            f"{np.mean(learner.classes_[indices] == y):.4f} in {path.stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--int8", action="store_true")
    flags = parser.parse_args()
    for name in flags.names:
        (x, y), test = load_photos(name)
        learner = Learner()
        started = time.process_time()
        for classes in np.array_split(np.unique(y), 3):
            learner.partial_fit(x[np.isin(y, classes)], y[np.isin(y, classes)])
        seconds = time.process_time() - started
        print(f"{name}: {learner.score(*test):.4f}, learned in {seconds:.0f} CPU s", flush=True)
        for format in ("onnx", "litert") * flags.int8:
            print(f"  {format}, int8: {score_int8_export(learner, format, *test)}", flush=True)
