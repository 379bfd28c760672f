"""Scores the default method on tables, beside scikit-learn classifiers that keep all rows.

python -m benchmarks.tables [--validate] TABLE.csv ...

Each table is shuffled and has a column `label`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from benchmarks import compute_metrics, create_one_hot_encoder, load_split
from tfcl import Learner


def list_arrivals(y):
    """Returns the row indices of each task, for each way in which the rows may arrive."""
    rows = np.arange(len(y))
    return {
        "tfcl, whole": [rows],
        "tfcl, five tasks": np.array_split(rows, 5),
        "tfcl, 50 rows a task": np.array_split(rows, len(y) // 50),
        "tfcl, a class a task": [rows[y == label] for label in np.unique(y)],
    }


def score_models(x, y, x_test, y_test):
    peers = {
        "logistic regression": LogisticRegression(max_iter=200),
        "random forest": RandomForestClassifier(random_state=0),
        "gradient boosting": HistGradientBoostingClassifier(early_stopping=True, random_state=0),
    }
    for name, tasks in (list_arrivals(y) | peers).items():
        started = time.perf_counter()
        if name in peers:
            model = make_pipeline(create_one_hot_encoder(x), peers[name]).fit(x, y)
        else:
            model = Learner()
            for rows in tasks:
                model.partial_fit(x.iloc[rows], y[rows])
        metrics = compute_metrics(model.predict_proba(x_test), y_test)
        yield {"model": name, **metrics, "seconds": time.perf_counter() - started}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--validate", action="store_true")
    flags = parser.parse_args()
    results = pd.DataFrame(
        {"table": path.name.partition(".")[0], **scores}
        for path in flags.paths
        for scores in score_models(*load_split(path, flags.validate))
    )
    print(results.pivot(index="table", columns="model", values="log_loss").round(3).to_string())
    print(results.drop(columns="table").groupby("model", sort=False).mean().round(4))
