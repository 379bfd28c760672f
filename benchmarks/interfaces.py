"""Times each command, Python call and SavedModel on small and large inputs.

Start-up and compilation are included. Schedules are minimal, since the training steps have
separate benchmarks.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks import (
    create_embeddings,
    measure_best_seconds,
    measure_command_seconds,
    measure_seconds,
)
from tfcl import Learner
from tfcl.methods import METHODS

LARGE_ROW_COUNT = 20_000
HEADER = (
    "method, first task, next task, save, load, export; "
    f"predict and serve 1 row (ms), then {LARGE_ROW_COUNT:,} rows"
)


def benchmark_python_calls(method, directory):
    y = np.arange(600) % 12
    x = create_embeddings(y, 300)
    large_x = create_embeddings(np.arange(LARGE_ROW_COUNT) % 12, 300)
    is_first = y < 9 if method != "joint" else y >= 0
    learner = Learner(method, schedule_scale=0.002)
    call_seconds = [
        measure_seconds(lambda: learner.partial_fit(x[is_first], y[is_first])),
        measure_seconds(lambda: is_first.all() or learner.partial_fit(x[~is_first], y[~is_first])),
        measure_seconds(lambda: learner.save(directory / "model")),
        measure_seconds(lambda: Learner.load(directory / "model").predict(x[:1])),
        measure_seconds(lambda: learner.export(directory / "export")),
    ]
    saved_model = tf.saved_model.load(directory / "export")
    predictors = (learner.predict, saved_model.serve)
    row_milliseconds = [1e3 * measure_best_seconds(lambda f=f: f(x[:1]), 5) for f in predictors]
    large_seconds = [measure_seconds(lambda f=f: f(large_x)) for f in predictors]
    durations = call_seconds + row_milliseconds + large_seconds
    print(f"{method:8}", *(f"{duration:6.2f}" for duration in durations), flush=True)


def benchmark_commands(directory, sample_count, class_count):
    data_path = directory / "data.npz"
    extractor_path = directory / "extractor.keras"
    runs_directory = directory / "runs"
    y = np.arange(sample_count) % class_count
    np.savez(data_path, x=create_embeddings(y, 96), y=y)
    keras.Sequential([keras.Input((96,)), keras.layers.Dense(64)]).save(extractor_path)
    task_size = class_count // 5
    split = "/".join(
        f"{start}-{start + task_size - 1}" for start in range(0, class_count, task_size)
    )
    dataset_flag = f"--dataset={data_path}"
    model_flag = f"--model_dir={directory / 'model'}"
    extractor_flags = (f"--extractor={extractor_path}", f"--data_dir={directory}")
    run = ("main", dataset_flag, f"--split={split}", f"--output_dir={runs_directory / 'one'}")
    commands = {
        "main": run,
        "main, finished": run,
        "report": ("report", f"--runs_dir={runs_directory}"),
        "learn": ("learn", dataset_flag, model_flag),
        "predict": ("predict", f"--inputs={data_path}", model_flag),
        "extract": ("extract", dataset_flag, *extractor_flags, f"--output_dir={directory / 'x'}"),
    }
    results = (
        f"{name} {measure_command_seconds(*command):.1f} s" for name, command in commands.items()
    )
    print(f"{sample_count:,} samples of {class_count} classes:", "; ".join(results), flush=True)


if __name__ == "__main__":
    names = sys.argv[1:] or [*METHODS, "commands"]
    print(HEADER)
    for method in filter(METHODS.__contains__, names):
        with tempfile.TemporaryDirectory() as directory:
            benchmark_python_calls(method, Path(directory))
    if "commands" in names:
        print(f"--help {measure_command_seconds('main', '--help'):.1f} s")
        print(f"Listing both papers' grids {measure_command_seconds('sweep', '--list'):.1f} s")
        for sample_count, class_count in ((200, 10), (100_000, 200)):
            with tempfile.TemporaryDirectory() as directory:
                benchmark_commands(Path(directory), sample_count, class_count)
