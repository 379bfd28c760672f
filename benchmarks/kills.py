"""Kills one run twenty times at random moments, and compares it with an uninterrupted run."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tfcl import Learner


def start_run(root, name):
    split = "/".join(map(str, range(150)))
    flags = [f"--dataset={root / 'data.npz'}", f"--split={split}", f"--output_dir={root / name}"]
    return subprocess.Popen(
        [sys.executable, "-m", "tfcl.main", *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def main(root):
    y = np.arange(9000) % 150
    np.savez(root / "data.npz", x=np.random.default_rng(0).normal(y[:, None], 1, (9000, 64)), y=y)
    for kill_index in range(20):
        with start_run(root, "killed") as process:
            task_number = next(
                int(line.split()[1]) for line in process.stderr if line.startswith("Task")
            )
            next(line for line in process.stderr if line.startswith("Accuracy"))
            time.sleep(random.uniform(0, 0.4))
            process.kill()
            reported_count = task_number + process.stderr.read().count("Accuracy")
        saved_count = len(Learner.load(root / "killed").tasks)
        print(
            f"Kill {kill_index + 1}: {reported_count} tasks reported, {saved_count} saved",
            flush=True,
        )
        assert saved_count >= reported_count
    for name in ("killed", "uninterrupted"):
        start_run(root, name).communicate()
    killed_files, uninterrupted_files = (
        json.loads((root / name / "model/model.json").read_text())["files"]
        for name in ("killed", "uninterrupted")
    )
    assert killed_files == uninterrupted_files
    print("The weights equal those of an uninterrupted run, byte for byte.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
