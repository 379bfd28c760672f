"""A model's scores on labelled samples."""

import collections
import dataclasses
from typing import Any

import numpy as np

from tfcl.common.batching import map_batches
from tfcl.common.errors import UserError
from tfcl.data.dataset import Labelled
from tfcl.data.labels import INTEGER_PATTERN, LabelMap, Similar, get_label_kind
from tfcl.model.predictor import Predictor
from tfcl.statistics.probability_metrics import (
    compute_auroc,
    compute_calibration_error,
    compute_reliability,
)

_MAX_CONFUSIONS = 100
_MAX_AUROC_VALUES = 2**26
_MIN_PROBABILITY = 1e-15


@dataclasses.dataclass(frozen=True)
class Evaluation:
    data: Labelled  # The samples of the classes that the model knows.
    predicted_labels: np.ndarray
    confidences: np.ndarray  # The probability of each predicted label.
    true_probabilities: np.ndarray
    auroc: float | None
    unknown_sample_count: int

    @classmethod
    def from_predictor(
        cls, predictor: Predictor, data: Labelled, similar_labels: Similar | None = None
    ) -> Evaluation:
        known = _select_known_classes(predictor.labels, data, similar_labels)
        if not known:
            raise UserError(f"The model knows none of these labels, such as {data.y[:1].item()!r}.")
        encoded = predictor.preprocessor.encode(known.x)
        classes = predictor.labels.classes
        class_indices = np.searchsorted(classes, known.y)
        # AUROC needs all probabilities at once, so with very many it uses a sample of the rows.
        auroc_rate = _MAX_AUROC_VALUES / len(known) / len(classes)
        is_sampled = np.random.default_rng(0).random(len(known)) < auroc_rate
        sampled_parts = []

        def predict_rows(rows: np.ndarray) -> dict[str, np.ndarray]:
            outputs = predictor.predict_encoded(encoded[rows], include_extras=False)
            probabilities = outputs["probabilities"]
            sampled_parts.append(probabilities[is_sampled[rows]])
            true_probabilities = probabilities[np.arange(len(rows)), class_indices[rows]]
            return outputs | {
                "probabilities": probabilities.max(axis=1),
                "true": true_probabilities,
            }

        outputs = map_batches(predict_rows, np.arange(len(known)))
        auroc = compute_auroc(np.concatenate(sampled_parts), class_indices[is_sampled])
        unknown_count = len(data) - len(known)
        return cls(
            known, outputs["label"], outputs["probabilities"], outputs["true"], auroc, unknown_count
        )

    def find_confident_errors(self, max_count: int) -> np.ndarray:
        """Returns the indices of misclassified samples, the most confident first."""
        indices = np.flatnonzero(self.predicted_labels != self.data.y)
        return indices[np.argsort(-self.confidences[indices], kind="stable")[:max_count]]

    def create_summary(self, learned_count: int = 0) -> dict[str, Any]:
        """Returns the content of `evaluation.json`. An undefined recall or precision is None.

        `learned_count` is the number of samples that the model is known to have learned.
        """
        y = self.data.y.tolist()
        predicted = self.predicted_labels.tolist()
        pair_counts = collections.Counter(zip(y, predicted, strict=True))
        true_counts = collections.Counter(y)
        predicted_counts = collections.Counter(predicted)

        def compute_hit_rate(label: Any, totals: collections.Counter[Any]) -> float | None:
            return pair_counts[label, label] / totals[label] if totals[label] else None

        classes = [
            {
                "label": label,
                "samples": true_counts[label],
                "recall": compute_hit_rate(label, true_counts),
                "precision": compute_hit_rate(label, predicted_counts),
            }
            for label in sorted({*y, *predicted})
        ]
        confusions = [
            {"label": label, "predicted": predicted_label, "samples": count}
            for (label, predicted_label), count in pair_counts.most_common()
            if label != predicted_label
        ]
        recalls = [pair_counts[label, label] / count for label, count in true_counts.items()]
        is_correct = self.predicted_labels == self.data.y
        true_probabilities = np.maximum(self.true_probabilities, _MIN_PROBABILITY, dtype=float)
        return {
            "accuracy": float(is_correct.mean()),
            "log_loss": float(-np.log(true_probabilities).mean()),
            "auroc": self.auroc,
            "calibration_error": compute_calibration_error(self.confidences, is_correct),
            "reliability": compute_reliability(self.confidences, is_correct),
            "mean_recall": float(np.mean(recalls)),
            "samples": len(y),
            "unknown_samples": self.unknown_sample_count,
            "learned_samples": learned_count,
            "classes": classes,
            "confusions": confusions[:_MAX_CONFUSIONS],
        }


def _select_known_classes(
    labels: LabelMap, data: Labelled, similar_labels: Similar | None
) -> Labelled:
    """Returns the samples of the model's classes, with their labels in the model's type."""
    if labels.classes.dtype.kind == "i" and get_label_kind(data.y) == "U":
        integer_labels = tuple(filter(INTEGER_PATTERN.fullmatch, np.unique(data.y).tolist()))
        data = data.select_classes(integer_labels)
    data = Labelled(data.x, labels.resolve_similar(labels.cast_labels(data.y), similar_labels))
    is_known = np.isin(data.y, labels.classes)
    return data if is_known.all() else data[is_known]
