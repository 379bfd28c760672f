"""Compares the rehearsal methods with Avalanche's, on MNIST in five tasks of two classes.

    python -m benchmarks.rehearsal MNIST.npz AVALANCHE_ENVIRONMENT/bin/python

Hidden layers of 400 and 400, Adam at 1e-3, 50 new and 50 stored samples a step, a buffer of 500.
Each tfcl run is a separate process, so its time includes compilation. Only training is timed.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tfcl

METHODS = ("er", "derpp", "er_ace", "agem")
SEED_COUNT_BY_EPOCHS = {1: 3, 5: 1}


def run_tfcl(path, method, epoch_count, seed):
    data = np.load(path)
    x = data["x_train"]
    y = data["y_train"].ravel()
    tasks = [(x[y // 2 == task], y[y // 2 == task]) for task in range(5)]
    learner = tfcl.Learner(
        method,
        hidden=(400, 400),
        convolutional=False,
        learning_rate=1e-3,
        buffer=500,
        epochs=int(epoch_count),
        seed=int(seed),
    )
    started = time.perf_counter()
    for task in tasks:
        learner.partial_fit(*task)
    seconds = time.perf_counter() - started
    print(json.dumps([learner.score(data["x_test"], data["y_test"].ravel()), seconds]))


def compare_methods(path, avalanche_python):
    tfcl_command = [sys.executable, "-m", __spec__.name]
    avalanche_command = [avalanche_python, Path(__file__).with_name("avalanche_side.py")]
    for epoch_count, seed_count in SEED_COUNT_BY_EPOCHS.items():
        for method in METHODS:
            arguments = (path, method, str(epoch_count))
            runs = [
                collect_results(*tfcl_command, *arguments, str(seed))[0]
                for seed in range(seed_count)
            ]
            accuracy, seconds = np.mean(runs, axis=0)
            peer_accuracy, peer_seconds = np.mean(
                collect_results(*avalanche_command, *arguments, str(seed_count)), axis=0
            )
            print(
                f"{method}, {epoch_count} epochs: {accuracy:.3f} in {seconds:.1f} s; Avalanche "
                f"{peer_accuracy:.3f} in {peer_seconds:.1f} s ({peer_seconds / seconds:.2f}x)",
                flush=True,
            )


def collect_results(*command):
    """Runs `command`, and returns the [accuracy, seconds] that it prints for each seed."""
    lines = subprocess.check_output(command, text=True).splitlines()
    return [json.loads(line) for line in lines if line.startswith("[")]


if __name__ == "__main__":
    (compare_methods if len(sys.argv) == 3 else run_tfcl)(*sys.argv[1:])
