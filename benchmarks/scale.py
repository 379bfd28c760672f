"""Measures how the mixture scales with tasks, classes, samples, image size and batch size."""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import (
    RNG,
    create_embeddings,
    measure_best_seconds,
    measure_command_seconds,
    measure_seconds,
)
from tfcl import Learner
from tfcl.data.readers.sources import load_dataset, resolve_data_directory


def get_peak_gigabytes(scope=resource.RUSAGE_SELF):
    return resource.getrusage(scope).ru_maxrss / 1e6


def benchmark_many_tasks():
    learner = Learner()
    durations = []
    for label in range(1000):
        y = np.full(150, label)
        x = create_embeddings(y, 128)
        durations.append(measure_seconds(lambda x=x, y=y: learner.partial_fit(x, y)))
        if label in (99, 199, 999):
            byte_count = sum(value.nbytes for value in learner.method_.get_state().values())
            print(
                f"  {label + 1} classes: model {byte_count / 1e6:.1f} MB, "
                f"peak {get_peak_gigabytes():.2f} GB"
            )
    early_seconds = np.mean(durations[100:200])
    late_seconds = np.mean(durations[900:])
    print(
        f"1,000 tasks: second hundred {early_seconds * 1e3:.0f} ms each, "
        f"last {late_seconds * 1e3:.0f} ms: {late_seconds / early_seconds:.2f}x"
    )
    y = np.arange(1000)
    print(f"  accuracy {learner.score(create_embeddings(y, 128), y):.3f}")


def benchmark_many_classes(directory):
    y = np.arange(100_000) % 20_000
    x = create_embeddings(y, 32)
    learner = Learner()
    fit_seconds = measure_seconds(lambda: learner.fit(x, y))
    export_seconds = measure_seconds(lambda: learner.export(directory / "export"))
    learner.predict(x[:2000])
    print(f"20,000 classes of 5 x 32: learn {fit_seconds:.1f} s, export {export_seconds:.1f} s")
    print(f"  peak {get_peak_gigabytes():.2f} GB")


def benchmark_largest_images():
    x = RNG.integers(0, 256, (20, 512, 512), np.uint8)
    y = np.arange(20) % 2
    seconds = measure_seconds(lambda: Learner().fit(x, y).predict(x))
    print(f"20 images of 512x512: {seconds:.1f} s, peak {get_peak_gigabytes():.2f} GB")


def benchmark_batch_sizes():
    """Prints the accuracy on shuffled MNIST, fitted all at once and in batches of 10 and of 1."""
    mnist = load_dataset("mnist", resolve_data_directory(None))
    for sample_count in (2000, len(mnist.train)):
        data = mnist.train[RNG.permutation(len(mnist.train))[:sample_count]]
        for batch_size in (sample_count, 10, 1):
            learner = Learner()
            for start in range(0, sample_count, batch_size):
                batch = data[start : start + batch_size]
                learner.partial_fit(batch.x, batch.y)
            accuracy = learner.score(mnist.test.x, mnist.test.y)
            print(f"{sample_count:,} in batches of {batch_size:,}: {accuracy:.4f}")


def benchmark_many_samples(directory):
    """Also writes its samples to `directory`, for `benchmark_prediction`."""
    y = np.arange(500_000) % 50
    x = create_embeddings(y, 512)
    small_seconds, large_seconds = (
        measure_seconds(lambda n=n: Learner().partial_fit(x[:n], y[:n])) for n in (50_000, 500_000)
    )
    print(
        f"50,000 x 512 in {small_seconds:.1f} s, 500,000 in {large_seconds:.1f} s: "
        f"{large_seconds / small_seconds:.1f}x"
    )
    np.save(directory / "x_train.npy", x)
    np.save(directory / "y_train.npy", y)


def benchmark_prediction(directory):
    """Times `learn` on the data set in `directory`, then each of the three prediction APIs."""
    model_flag = f"--model_dir={directory / 'model'}"
    inputs_path = directory / "inputs.npy"
    learn_seconds = measure_command_seconds("learn", model_flag, f"--dataset={directory}")
    print(
        f"learn on those 1.02 GB: {learn_seconds:.1f} s, peak "
        f"{get_peak_gigabytes(resource.RUSAGE_CHILDREN):.2f} GB"
    )
    learner = Learner.load(directory / "model")
    saved_model = tf.saved_model.load(directory / "model/saved_model")
    for row_count, repeat_count in ((1, 100), (100_000, 1)):
        x = np.array(np.load(directory / "x_train.npy", mmap_mode="r")[:row_count])
        np.save(inputs_path, x)
        predict_seconds, serve_seconds = (
            measure_best_seconds(lambda f=f, x=x: f(x), repeat_count, 1)
            for f in (learner.predict, saved_model.serve)
        )
        command_seconds = measure_command_seconds("predict", model_flag, f"--inputs={inputs_path}")
        print(
            f"{row_count:,} rows: Python {predict_seconds * 1e3:.1f} ms, "
            f"SavedModel {serve_seconds * 1e3:.1f} ms, command {command_seconds:.1f} s"
        )


if __name__ == "__main__":
    names = sys.argv[1:] or ["images", "classes", "tasks", "samples", "calls"]
    if "images" in names:
        benchmark_largest_images()
    if "classes" in names:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_many_classes(Path(directory))
    if "calls" in names:
        benchmark_batch_sizes()
    if "tasks" in names:
        benchmark_many_tasks()
    if "samples" in names:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_many_samples(Path(directory))
            benchmark_prediction(Path(directory))
