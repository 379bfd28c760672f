"""Times `learn` on a CSV file of a million rows and 50 columns, beside pandas and boosting.

Each runs in its own process. It then reads the other formats, and fits two million categorical
cells. Pin it to one core, as with `taskset -c 0`.
"""

import gzip
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.csv

from benchmarks import RNG, measure_seconds
from tfcl.data.readers.columns import Columns
from tfcl.data.readers.local import read_dataset

ROW_COUNT = 1_000_000
BOOSTING = """
import sys, pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
x = pd.read_csv(sys.argv[1], dtype={"colour": "category", "town": "category"})
y = x.pop("label")
HistGradientBoostingClassifier(random_state=0).fit(x, y)
"""
CATEGORICAL = """
import numpy as np, pandas as pd, tfcl
rng = np.random.default_rng(0)
x = pd.DataFrame(rng.integers(100, size=(50_000, 40))).astype("category")
tfcl.Learner().fit(x, rng.integers(5, size=len(x))).predict(x)
"""


def measure_process(*arguments):
    """Returns the seconds and the peak gigabytes of a Python process."""
    started = time.perf_counter()
    # The intermediate process keeps this one's memory out of the measurement.
    launcher = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, *map(str, arguments)]
    kilobytes = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return f"{time.perf_counter() - started:.1f} s, {kilobytes / 1e6:.2f} GB"


def create_table(class_count):
    """Returns a table whose label depends on sums and on a product of its columns."""
    x = RNG.standard_normal((ROW_COUNT, 48)).round(5)
    scores = x[:, :12] @ RNG.normal(size=(12, class_count)) + RNG.gumbel(
        size=(ROW_COUNT, class_count)
    )
    scores[:, 0] += x[:, 12] * x[:, 13]
    frame = pd.DataFrame(x).add_prefix("x").assign(label=scores.argmax(axis=1))
    for name in ("colour", "town"):
        frame[name] = pd.Categorical.from_codes(
            RNG.integers(6, size=ROW_COUNT), [f"{name}{n}" for n in range(6)]
        )
    return frame


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for class_count in (2, 5):
            frame = create_table(class_count)
            pyarrow.csv.write_csv(pyarrow.table(frame), path)
            flags = [
                f"--dataset={path}",
                "--label_column=label",
                f"--model_dir={directory}/{class_count}",
            ]
            print(
                f"{class_count} classes: tfcl learn",
                measure_process("-m", "tfcl.learn", *flags),
                flush=True,
            )
            print("  pandas and boosting", measure_process("-c", BOOSTING, path), flush=True)
        frame.to_parquet(path.with_suffix(".parquet"))
        frame.to_json(path.with_suffix(".jsonl"), orient="records", lines=True)
        with path.open("rb") as source, gzip.open(f"{path}.gz", "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
        print(f"pandas.read_csv {measure_seconds(lambda: pd.read_csv(path)):.1f} s")
        for file in sorted(Path(directory).glob("table.*")):
            seconds = measure_seconds(
                lambda file=file: read_dataset(file, Columns(label_column="label"))
            )
            print(f"Reading {file.name}: {seconds:.1f} s")
    print("Two million categorical cells:", measure_process("-c", CATEGORICAL))
