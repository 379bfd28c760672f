"""Finds a task's likeliest labelling errors, by cross-validation within the task."""

from typing import Any, NamedTuple

import numpy as np
import scipy.special

from tfcl.common.batching import map_batches
from tfcl.data.dataset import Labelled
from tfcl.methods import Training
from tfcl.methods.mixture.method import AdiabaticMixture
from tfcl.methods.mixture.options import MixtureOptions
from tfcl.methods.task import Task
from tfcl.model.model import Model

_FOLD_COUNT = 3
_MIN_CLASS_SAMPLES = 6  # A smaller class is too easily mistaken for another.
_MAX_FITTED_VALUES = 2**22
_MAX_FITTED_SAMPLES = 12_000
_MAX_CHECKED_RATIO = 6  # Scoring a sample costs far less than fitting it in two folds.
_MAX_LISTED = 20
_MIN_LOG_ODDS = np.log(4)


class Suspects(NamedTuple):
    """Samples whose held-out prediction contradicts their label, the likeliest error first.

    Attributes:
        checked_count: The samples that were scored, which are all but of a very large task.
    """

    rows: np.ndarray
    predicted_labels: np.ndarray
    probabilities: np.ndarray
    checked_count: int


def find_suspects(model: Model, encoded: np.ndarray, y: np.ndarray) -> Suspects:
    """Cross-validates a mixture on a task that `model` can encode and has not learned.

    If the model is a mixture, each fold continues it, so that its classes compete too.
    """
    generator = np.random.default_rng(0)
    fitted_count = min(_MAX_FITTED_SAMPLES, _MAX_FITTED_VALUES // encoded[0].size + 1000)
    if len(y) > _MAX_FITTED_SAMPLES:  # The samples that are only scored take the time saved.
        fitted_count //= 2
    rows = generator.permutation(len(y))[: _MAX_CHECKED_RATIO * fitted_count]
    rows = rows[np.isin(y[rows], np.unique(y[rows[:fitted_count]]))]
    is_fitted = np.arange(len(rows)) < fitted_count
    features = model.preprocessor.scale_encoded(encoded[rows])
    method: Any = model.method
    labels = model.labels
    if not isinstance(method, AdiabaticMixture):
        method = AdiabaticMixture(MixtureOptions(), Training(), method.shape, 1, method.kind)
        labels = type(labels)()
    old_class_count = len(labels)
    labels = labels.add_labels(y[rows])
    class_ids = labels.get_class_ids(y[rows])
    is_checked = np.bincount(class_ids[is_fitted])[class_ids] >= _MIN_CLASS_SAMPLES
    is_checked |= class_ids < old_class_count
    folds = np.empty(len(rows), int)
    folds[np.lexsort([class_ids, is_fitted])] = np.arange(len(rows)) % _FOLD_COUNT

    log_odds = np.full(len(rows), -np.inf)
    rival_ids = np.zeros(len(rows), int)
    probabilities = np.zeros(len(rows))
    for fold in range(_FOLD_COUNT if len(labels) > 1 else 0):
        is_held_out = is_checked & (folds == fold)
        if not is_held_out.any():
            continue
        fitted = method
        if (is_used := is_fitted & ~is_held_out).any():
            task = Task(features[is_used], class_ids[is_used], 0, old_class_count, fold)
            fitted = method.fit_task(task)[0]

        def score_rows(batch: np.ndarray, fitted: Any = fitted) -> dict[str, np.ndarray]:
            logits = fitted.compute_outputs(features[batch], False)["logits"]
            best = logits.argmax(axis=1)
            differences = logits.max(axis=1) - logits[np.arange(len(batch)), class_ids[batch]]
            return {"best": best, "odds": differences, "p": scipy.special.softmax(logits, 1).max(1)}

        with np.errstate(all="ignore"):
            outputs = map_batches(score_rows, np.flatnonzero(is_held_out))
        rival_ids[is_held_out] = outputs["best"]
        log_odds[is_held_out] = outputs["odds"]
        probabilities[is_held_out] = outputs["p"]
    order = np.argsort(-log_odds, kind="stable")[: np.count_nonzero(log_odds > _MIN_LOG_ODDS)]
    return Suspects(
        rows[order], np.array(labels.labels)[rival_ids[order]], probabilities[order], len(rows)
    )


def describe_suspects(model: Model, encoded: np.ndarray, data: Labelled) -> list[str]:
    """Returns the lines that list `find_suspects`."""
    rows, labels, probabilities, checked_count = find_suspects(model, encoded, data.y)
    if not len(rows):
        return []
    rows = rows[:_MAX_LISTED]
    scope = f" among {checked_count:,} random samples" if checked_count < len(data) else ""
    lines = zip(
        data.get_names(rows), data.y[rows].tolist(), labels.tolist(), probabilities, strict=False
    )
    return [
        f"The most likely to be mislabelled{scope}:",
        *(
            f"  {name}: labelled {label!r}, but looks like {rival!r} ({p:.2f})"
            for name, label, rival, p in lines
        ),
    ]
