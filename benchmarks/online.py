"""Compares online Split CIFAR-10 with Avalanche's, on the first SAMPLE_COUNT training images.

    python -m benchmarks.online CIFAR10.npz AVALANCHE_ENVIRONMENT/bin/python SAMPLE_COUNT

Each run is a separate process, so tfcl's time includes compilation. Times are CPU seconds of
training, so use one thread.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.rehearsal import collect_results
from tfcl.cli.flags import EXPERIMENT_OPTION_GROUPS, parse_flags
from tfcl.data.arrays import Arrays
from tfcl.data.dataset import Labelled
from tfcl.model.model import Model

METHODS = ("er", "derpp", "er_ace")


def run_tfcl(path, method, sample_count, seed):
    data = np.load(path)
    train, test = (
        Labelled(Arrays.from_values(data[f"x_{part}"][:count]), data[f"y_{part}"].ravel()[:count])
        for part, count in (("train", int(sample_count)), ("test", int(sample_count) // 5))
    )
    arguments = [f"--flagfile=flags/{method}_cifar10_online.cfg", f"--seed={seed}"]
    settings = parse_flags(arguments, None, EXPERIMENT_OPTION_GROUPS).create_settings()
    train = train[np.random.default_rng(int(seed)).permutation(len(train))]
    started = time.process_time()
    model, _ = Model.create_unfitted(settings, train[train.y < 2], min_capacity=10)
    for task in range(5):
        model = model.fit_task(train[train.y // 2 == task], stream_batch_size=10)
    seconds = time.process_time() - started
    print(json.dumps([np.mean(model.predictor.predict(test.x)["label"] == test.y), seconds]))


def compare_methods(path, avalanche_python, sample_count):
    commands = {
        "tfcl": [sys.executable, "-m", __spec__.name],
        "Avalanche": [avalanche_python, Path(__file__).with_name("avalanche_online.py")],
    }
    for method in METHODS:
        for name, command in commands.items():
            runs = [collect_results(*command, path, method, sample_count, s)[0] for s in "012"]
            accuracies, seconds = np.transpose(runs)
            print(f"{method}, {name}: {accuracies.round(3)} in {seconds.mean():.0f} s", flush=True)


if __name__ == "__main__":
    (compare_methods if len(sys.argv) == 4 else run_tfcl)(*sys.argv[1:])
