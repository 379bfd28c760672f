"""Times each edit and `describe` on a model with 1,000 classes of 384 features."""

import tempfile

import numpy as np

from benchmarks import create_embeddings, measure_command_seconds, measure_seconds
from tfcl import Learner

if __name__ == "__main__":
    y = np.arange(20_000) % 1000
    x = create_embeddings(y, 384)
    learner = Learner().fit(x, y)
    other_learner = Learner().fit(create_embeddings(y, 384), y)
    edits = {
        "merge": lambda: learner.merge(other_learner),
        "relabel": lambda: learner.relabel({0: 1, 2: 5000}),
        "remove": lambda: learner.remove(x[200:300], y[200:300]),
        "forget": lambda: learner.forget(range(10, 30)),
    }
    for name, edit in edits.items():
        print(f"{name} {measure_seconds(edit):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        learner.save(directory)
        print(f"describe {measure_command_seconds('describe', f'--model_dir={directory}'):.2f} s")
