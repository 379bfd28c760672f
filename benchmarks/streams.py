"""Predicts, then learns, each batch of drifting tables, beside retrained boosting and River.

python -m benchmarks.streams STREAM.csv ...

Each stream is in time order and has a column `label` of 0 and 1. River must be installed.
"""

import sys
import time

import numpy as np
import pandas as pd
from river.forest import ARFClassifier
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks import compute_metrics
from tfcl import Learner

BATCH_SIZE = 200
INITIAL_ROW_COUNT = 1000


class RetrainedBoosting:
    """Keeps the rows, and is fitted again to the last `window_size` after each batch."""

    def __init__(self, window_size):
        self._window_size = window_size
        self._rows = None
        self._model = HistGradientBoostingClassifier(early_stopping=True, random_state=0)

    def partial_fit(self, x, y):
        self._rows = pd.concat([self._rows, x.assign(label=y)]).tail(self._window_size)
        self._model.fit(self._rows.drop(columns="label"), self._rows["label"])

    def predict_proba(self, x):
        return self._model.predict_proba(x)


class RiverForest:
    def __init__(self):
        self._model = ARFClassifier(seed=0)

    def partial_fit(self, x, y):
        for row, label in zip(x.to_dict("records"), y == 1, strict=True):
            self._model.learn_one(row, bool(label))

    def predict_proba(self, x):
        outputs = map(self._model.predict_proba_one, x.to_dict("records"))
        return np.array([[output.get(False, 0), output.get(True, 0)] for output in outputs])


def score_stream(model, x, y):
    model.partial_fit(x[:INITIAL_ROW_COUNT], y[:INITIAL_ROW_COUNT])
    started = time.process_time()
    probabilities = []
    for start in range(INITIAL_ROW_COUNT, len(y), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        probabilities.append(model.predict_proba(x[rows]))
        model.partial_fit(x[rows], y[rows])
    seconds = time.process_time() - started
    return compute_metrics(np.vstack(probabilities), y[INITIAL_ROW_COUNT:]) | {"seconds": seconds}


if __name__ == "__main__":
    for path in sys.argv[1:]:
        x = pd.read_csv(path)
        y = x.pop("label").to_numpy()
        models = {
            "tfcl": Learner(),
            "River's adaptive forest": RiverForest(),
            "boosting on all rows": RetrainedBoosting(len(y)),
            "boosting on the last 2,000": RetrainedBoosting(2000),
        }
        scores = {name: score_stream(model, x, y) for name, model in models.items()}
        print(path, pd.DataFrame(scores).T.round(4), sep="\n", flush=True)
