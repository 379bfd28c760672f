"""Metrics of predicted probabilities."""

import numpy as np

_BIN_COUNT = 15


def _find_bins(confidences: np.ndarray) -> np.ndarray:
    return np.minimum(confidences * _BIN_COUNT, _BIN_COUNT - 1).astype(int)


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the expected absolute difference between confidence and accuracy, over 15 bins.

    Args:
        confidences: [samples], the probability of each predicted label.
        is_correct: [samples], whether each predicted label is the true one.
    """
    differences = np.bincount(_find_bins(confidences), is_correct - confidences)
    return float(np.abs(differences).sum() / len(is_correct))


def compute_reliability(confidences: np.ndarray, is_correct: np.ndarray) -> list[dict[str, float]]:
    """Returns the mean `confidence`, the `accuracy` and the `samples` of each bin that has any."""
    bins = _find_bins(confidences)
    return [
        {
            "confidence": float(confidences[bins == index].mean()),
            "accuracy": float(is_correct[bins == index].mean()),
            "samples": int(np.count_nonzero(bins == index)),
        }
        for index in np.unique(bins)
    ]


def compute_auroc(probabilities: np.ndarray, class_indices: np.ndarray) -> float | None:
    """Returns the mean over the classes with samples of the one-versus-rest area under the ROC
    curve, or None if there is only one.

    Args:
        probabilities: [samples, classes].
        class_indices: [samples], the column of each true class.
    """
    areas = []
    for index in np.unique(class_indices):
        is_positive = class_indices == index
        positives = probabilities[is_positive, index]
        negatives = np.sort(probabilities[~is_positive, index])
        if len(negatives):
            wins = np.searchsorted(negatives, positives) + np.searchsorted(
                negatives, positives, "right"
            )
            areas.append(wins.mean() / 2 / len(negatives))
    return float(np.mean(areas)) if areas else None
