"""Measures `remove`, the list of suspects, `merge` and typicality, on embeddings and tables.

python -m benchmarks.corrections [--validate] EMBEDDINGS.npz TABLE.csv ...
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from benchmarks import create_one_hot_encoder, load_split, measure_seconds, take_rows
from tfcl import Learner
from tfcl.data.conversion import convert_samples
from tfcl.data.dataset import Labelled
from tfcl.model.model import Model
from tfcl.model.suspects import find_suspects

LISTED_COUNT = 20


def flip_labels(y, is_flipped, rng):
    class_count = y.max() + 1
    return np.where(is_flipped, (y + rng.integers(1, class_count, len(y))) % class_count, y)


def measure_removal(x, y, x_test, y_test, rng):
    """Returns the accuracy with a third of the labels wrong, without them, and never with them."""
    is_wrong = rng.random(len(y)) < 1 / 3
    labels = flip_labels(y, is_wrong, rng)
    learner = Learner().fit(x, labels)
    with_wrong = learner.score(x_test, y_test)
    learner.remove(take_rows(x, is_wrong), labels[is_wrong])
    reference = Learner().fit(take_rows(x, ~is_wrong), y[~is_wrong])
    return with_wrong, learner.score(x_test, y_test), reference.score(x_test, y_test)


def measure_suspects(x, y, rng):
    """Flips 5% of the labels. Returns the precision of as many suspects, and of the 20 listed, for
    tfcl and then for cross-validated logistic regression; and tfcl's seconds.
    """
    is_wrong = rng.random(len(y)) < 0.05
    labels = flip_labels(y, is_wrong, rng)
    settings = Learner()._create_settings()
    model, encoded = Model.create_unfitted(settings, Labelled(convert_samples(x), labels))
    results = []
    seconds = measure_seconds(lambda: results.append(find_suspects(model, encoded, labels)))
    features = create_one_hot_encoder(x).fit_transform(x)
    peer = LogisticRegression(alpha=1 if features.shape[1] < 200 else 100)
    probabilities = cross_val_predict(peer, features, labels, cv=3, method="predict_proba")
    peer_rows = np.argsort(probabilities[np.arange(len(y)), labels] / probabilities.max(axis=1))
    counts = (min(is_wrong.sum(), len(results[0].rows)), LISTED_COUNT)
    return *(
        is_wrong[rows[:n]].mean() for rows in (results[0].rows, peer_rows) for n in counts
    ), seconds


def measure_merging(x, y, x_test, y_test):
    """Returns the accuracy of one model, and of ten that each learned a tenth, merged."""
    parts = np.array_split(np.arange(len(y)), 10)
    merged, *others = (Learner().fit(take_rows(x, rows), y[rows]) for rows in parts)
    for other in others:
        merged.merge(other)
    return Learner().fit(x, y).score(x_test, y_test), merged.score(x_test, y_test)


def measure_typicality(x, y, x_test, y_test):
    """Omits every fifth class. Returns the AUROC, and the known inputs' rejection rate at .05."""
    learner = Learner().fit(take_rows(x, y % 5 > 0), y[y % 5 > 0])
    typicality = learner.outputs(x_test)["typicality"]
    is_known = y_test % 5 > 0
    return roc_auc_score(is_known, typicality), np.mean(typicality[is_known] < 0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--validate", action="store_true")
    flags = parser.parse_args()
    for path in flags.paths:
        split = load_split(path, flags.validate)
        rng = np.random.default_rng(0)
        results = {
            "Wrong labels, removed, never learned": measure_removal(*split, rng),
            "Suspects, top 20, logistic, top 20, seconds": measure_suspects(*split[:2], rng),
            "One model, merged": measure_merging(*split),
        }
        if split[1].max() >= 10:
            results["Typicality's AUROC, rejected"] = measure_typicality(*split)
        print(path.name)
        for name, values in results.items():
            print(f"  {name}:", *(f"{value:.3f}" for value in values), flush=True)
