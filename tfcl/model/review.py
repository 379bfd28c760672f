"""Findings about a task, from the predictions before and after it is learned."""

import collections

import numpy as np

from tfcl.data.dataset import Labelled
from tfcl.model.model import Model
from tfcl.model.predictor import Predictor
from tfcl.model.suspects import describe_suspects

_MAX_REVIEWED_SAMPLES = 2000
# A new class resembles an old one if this fraction of its samples were typical of the old class
# before the update, or if the second fraction is still assigned to it after the update.
_MAX_CONFUSION_BEFORE = 0.5
_MAX_CONFUSION_AFTER = 0.25
_MIN_TYPICALITY = 0.15


class TaskReview:
    def __init__(self) -> None:
        self._old_classes = np.zeros(0)
        self._suspects: list[str] = []

    def observe_task(self, model: Model, encoded: np.ndarray, data: Labelled) -> None:
        """The `before_update` callback of `Model.fit_task`."""
        self._suspects = describe_suspects(model, encoded, data)
        if not len(model.labels):
            return
        row_indices = np.random.default_rng(0).permutation(len(data))[:_MAX_REVIEWED_SAMPLES]
        self._old_classes = model.labels.classes
        self._encoded = encoded[row_indices]
        self._y = data.y[row_indices]
        self._outputs_before = model.predictor.predict_encoded(self._encoded, top_k=1)

    def create_findings(self, updated_predictor: Predictor) -> list[str]:
        """Returns messages on the earlier accuracy, similar classes and doubtful labels."""
        if not len(self._old_classes):
            return self._suspects
        y = self._y
        labels_before = self._outputs_before["label"]
        findings = []
        if (is_known := np.isin(y, self._old_classes)).any():
            accuracy = np.mean(labels_before[is_known] == y[is_known])
            findings.append(
                f"Before learning them, the model was right on {accuracy:.1%} of "
                f"{is_known.sum():,} new samples of known classes."
            )
        outputs = updated_predictor.predict_encoded(self._encoded, top_k=1, include_extras=False)
        was_typical = self._outputs_before.get("typicality", np.zeros(len(y))) > _MIN_TYPICALITY
        for label in np.unique(y[~is_known]).tolist():
            is_member = y == label
            for predicted, max_fraction in (
                (labels_before[is_member & was_typical], _MAX_CONFUSION_BEFORE),
                (outputs["label"][is_member], _MAX_CONFUSION_AFTER),
            ):
                counts = collections.Counter(
                    predicted[np.isin(predicted, self._old_classes)].tolist()
                )
                old_label, count = counts.most_common(1)[0] if counts else (None, 0)
                if count > max(max_fraction * is_member.sum(), 1):
                    findings.append(
                        f"The new class {label!r} is hard to tell from {old_label!r}. "
                        "If they are one, join them with tfcl edit --relabel."
                    )
                    break
        return findings + self._suspects
