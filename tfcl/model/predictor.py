"""Predictions from one revision of a model."""

import dataclasses

import numpy as np

from tfcl.backend import Array, Backend, numpy_backend
from tfcl.common.batching import map_batches
from tfcl.common.errors import UserError
from tfcl.data.labels import LabelMap
from tfcl.data.samples import Samples
from tfcl.methods.interfaces import Snapshot
from tfcl.preprocessing.pipeline import Preprocessor


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Immutable and thread-safe. Later updates of the model neither change nor block it.

    Attributes:
        log_prior: From `compute_log_prior`.
    """

    preprocessor: Preprocessor
    snapshot: Snapshot
    labels: LabelMap
    log_prior: np.ndarray | None = None

    def predict(
        self, samples: Samples, top_k: int | None = None, include_extras: bool = True
    ) -> dict[str, np.ndarray]:
        """Computes the outputs of the model's export.

        Args:
            samples: Of the preprocessor's kind.
            top_k: If given, only the likeliest so many classes of each sample are returned.
            include_extras: If false, the method may omit its own outputs, such as `typicality`.

        Returns:
            `label`, [samples]; `probabilities`, [samples, classes] in the order of
            `labels.classes`, or [samples, top_k] with their `top_labels`; and the method's own.
        """
        return self.predict_encoded(self.preprocessor.encode(samples), top_k, include_extras)

    def predict_encoded(
        self, encoded: np.ndarray, top_k: int | None = None, include_extras: bool = True
    ) -> dict[str, np.ndarray]:
        """`predict` for the result of `preprocessor.encode`."""

        @np.errstate(all="ignore")
        def predict_batch(batch: np.ndarray) -> dict[str, np.ndarray]:
            method_outputs = self.compute_method_outputs(batch, include_extras)
            outputs = compute_class_outputs(method_outputs, self.labels, numpy_backend)
            if top_k:
                top_indices = _find_top_indices(outputs["probabilities"], top_k)
                outputs["probabilities"] = np.take_along_axis(
                    outputs["probabilities"], top_indices, axis=1
                )
                outputs["top_labels"] = top_indices
            return outputs

        outputs = map_batches(predict_batch, encoded)
        for name in outputs.keys() & {"label", "top_labels"}:
            outputs[name] = self.labels.classes[outputs[name]]
        return outputs

    @np.errstate(all="ignore")  # Scorers clamp the values that overflow.
    def compute_method_outputs(
        self, encoded: np.ndarray, include_extras: bool = False
    ) -> dict[str, np.ndarray]:
        """Returns `logits` by class id, and the method's further outputs, for one batch."""
        features = self.preprocessor.scale_encoded(encoded)
        return apply_prior(self.snapshot.compute_outputs(features, include_extras), self.log_prior)

    def predict_among(self, samples: Samples, candidates: np.ndarray) -> np.ndarray:
        """Returns each sample's likeliest label among the learned labels `candidates`."""
        class_ids = self.labels.get_class_ids(candidates)

        def predict_batch(batch: np.ndarray) -> np.ndarray:
            return self.compute_method_outputs(batch)["logits"][:, class_ids].argmax(axis=1)

        return candidates[map_batches(predict_batch, self.preprocessor.encode(samples))]


def compute_log_prior(prior: dict[str, float] | None, labels: LabelMap) -> np.ndarray | None:
    """Returns float32 [classes] by class id, to add to the logits of equally likely classes.

    Args:
        prior: Probabilities by the text of each label. If it is None, so is the result.
        labels: The learned classes.
    """
    if prior is None:
        return None
    for label in labels.labels:
        if str(label) not in prior:
            raise UserError(
                f"class_prior has no probability for the label {label!r}. Add it there."
            )
    probabilities = np.array([prior[str(label)] for label in labels.labels])
    return np.log(probabilities, np.full(len(labels), -1e4), where=probabilities > 0).astype("f4")


def apply_prior(outputs: dict[str, Array], log_prior: np.ndarray | None) -> dict[str, Array]:
    return outputs if log_prior is None else outputs | {"logits": outputs["logits"] + log_prior}


def compute_class_outputs(
    method_outputs: dict[str, Array], labels: LabelMap, xp: Backend
) -> dict[str, Array]:
    """Replaces `logits`, indexed by class id, by outputs that are indexed as `labels.classes`.

    Returns:
        `label`, [batch] indices; `probabilities`, [batch, classes], which are 0 for a declared
        class without samples; and the other `method_outputs`.
    """
    extras = dict(method_outputs)
    logits = xp.take(extras.pop("logits"), labels.sorted_ids, axis=1)
    best_indices = xp.argmax(logits, axis=1)
    probabilities = xp.softmax(logits)
    if len(labels) < len(labels.classes):
        source_indices = np.full(len(labels.classes), len(labels))
        source_indices[labels.columns] = np.arange(len(labels))
        probabilities = xp.take(xp.append_column(probabilities, 0), source_indices, axis=1)
        best_indices = xp.take(labels.columns, best_indices, axis=0)
    return {"label": best_indices, "probabilities": probabilities, **extras}


def _find_top_indices(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Returns each row's `count` largest entries' indices, descending; ties go to the first."""
    class_count = probabilities.shape[1]
    if min(count, class_count) == 1:
        return probabilities.argmax(axis=1, keepdims=True)
    # The bits of non-negative floats have the order of their values, so these keys are distinct.
    bits = probabilities.astype(np.float32, copy=False).view(np.int32).astype(np.int64)
    keys = np.arange(class_count) - bits * class_count
    smallest_keys = np.partition(keys, min(count, class_count) - 1, axis=1)[:, :count]
    return np.sort(smallest_keys, axis=1) % class_count
