"""Benchmarks. Run one with `python -m benchmarks.NAME` on an idle machine."""

import subprocess
import sys
import time

import numpy as np
import pandas as pd

from tfcl.cli.command import start_tensorflow
from tfcl.statistics.probability_metrics import compute_auroc

start_tensorflow()
RNG = np.random.default_rng(0)


def measure_seconds(function, repeat_count=1):
    """Returns the mean duration of `repeat_count` calls."""
    started = time.perf_counter()
    for _ in range(repeat_count):
        function()
    return (time.perf_counter() - started) / repeat_count


def measure_best_seconds(function, repeat_count=1, round_count=3):
    """Returns the lowest `measure_seconds` of `round_count` rounds, after a warm-up call."""
    function()
    return min(measure_seconds(function, repeat_count) for _ in range(round_count))


def run_command(name, *flags):
    """Runs `python -m tfcl.NAME` and returns its stdout. On failure, exits with its stderr."""
    command = [sys.executable, "-m", f"tfcl.{name}", *flags]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr)
    return process.stdout


def measure_command_seconds(name, *flags):
    return measure_seconds(lambda: run_command(name, *flags))


def create_embeddings(labels, feature_count):
    """Returns float32 [len(labels), feature_count]: unit noise around a fixed center per label."""
    classes, class_ids = np.unique(labels, return_inverse=True)
    centers = np.float32(
        [np.random.default_rng(label).normal(0, 0.5, feature_count) for label in classes]
    )
    x = RNG.standard_normal((len(labels), feature_count), np.float32)
    x += centers[class_ids]
    return x


def take_rows(x, rows):
    return x.iloc[rows] if isinstance(x, pd.DataFrame) else x[rows]


def load_split(path, validate=False):
    """Returns x, y, x_test and y_test, with class ids as labels.

    A table has a column `label`, and its last 30% of rows are the test part. With `validate`, 30%
    of the training part replaces the test part.
    """
    if path.suffix == ".npz":
        arrays = np.load(path)
        order = np.random.default_rng(0).permutation(len(arrays["y_train"]))
        x = np.float32(np.concatenate([arrays["x_train"][order], arrays["x_test"]]))
        labels = np.concatenate([arrays["y_train"][order], arrays["y_test"]])
        train_count = len(order)
    else:
        x = pd.read_csv(path)
        labels = x.pop("label").astype(str)
        train_count = int(0.7 * len(x))
    y = np.unique(labels, return_inverse=True)[1]
    end = train_count if validate else len(y)
    train_count = int(0.7 * train_count) if validate else train_count
    return x[:train_count], y[:train_count], x[train_count:end], y[train_count:end]


def create_one_hot_encoder(x):
    """Returns scikit-learn's usual preprocessing for the peers."""
    from sklearn import compose, impute, pipeline, preprocessing

    numbers = pipeline.make_pipeline(
        impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler()
    )
    if not isinstance(x, pd.DataFrame):
        return numbers
    categories = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    selector = compose.make_column_selector(dtype_exclude="number")
    return compose.make_column_transformer((categories, selector), remainder=numbers)


def compute_metrics(probabilities, y):
    """Returns the accuracy, the mean one-versus-rest AUROC and the log loss."""
    probabilities = np.maximum(probabilities, 1e-6, dtype=float)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return {
        "accuracy": np.mean(probabilities.argmax(axis=1) == y),
        "auroc": compute_auroc(probabilities, y),
        "log_loss": -np.log(probabilities[np.arange(len(y)), y]).mean(),
    }
