"""Combines the heads' logits and the class prior into calibrated logits."""

import dataclasses
from typing import Self

import numpy as np

from tfcl.backend import Array, Backend
from tfcl.statistics.calibration import ScoredRows

# The default weight of each head, and the penalty for leaving it, in rows. The order is that of
# `MixtureScorer.compute_head_logits`.
_LIKELIHOOD_ONLY = np.array([(1.0, 100)])
_ALL_HEADS = np.array(
    [
        (0.4, 30),  # The likelihood.
        (0.3, 30),  # The trees.
        (0.2, 30),  # The discriminants, from the longest half-life to the shortest.
        (0.0, 60),
        (0.0, 60),
        (0.0, 60),
        (0.7, 10),  # The categories without an indicator.
        (0.0, 10),  # The recent class frequencies.
        (0.0, 10),
    ]
)
HEAD_COUNT = len(_ALL_HEADS)
_PRIOR_PENALTY = 100
_SCALE_VARIANCE = 0.5
_MIN_TOTAL_WEIGHT = 0.02  # So that the heads always break a tie between priors.


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """logits = Σ_h weight_h·logits_h + biases.

    Attributes:
        weights: float32 [heads], non-negative.
        biases: float32 [classes], a multiple of the log prior.
    """

    weights: Array
    biases: Array

    @classmethod
    def from_rows(cls, rows: ScoredRows, prior: np.ndarray) -> Self:
        """Fits the weights. Without rows, only the likelihood head and the prior count."""
        head_count = rows.scores.shape[2]
        defaults, penalties = (_ALL_HEADS if head_count > 1 else _LIKELIHOOD_ONLY).T
        if not len(rows):
            defaults = np.eye(head_count)[0]
        covariance = np.diag(1 / np.append(penalties, _PRIOR_PENALTY))
        if head_count > 1:  # The common scale is far less certain than the proportions.
            covariance[:-1, :-1] += _SCALE_VARIANCE * np.outer(defaults, defaults)
        weights = rows.fit_weights(np.append(defaults, 1), np.linalg.inv(covariance), prior)
        head_weights = weights[:-1].astype(np.float32)
        head_weights[0] += max(_MIN_TOTAL_WEIGHT - head_weights[:6].sum(), 0)
        return cls(head_weights, (weights[-1] * np.log(prior / prior.max())).astype(np.float32))

    def compute_logits(self, head_logits: Array, xp: Backend) -> Array:
        """Maps [batch, heads, classes] to [batch, classes]."""
        return xp.sum(self.weights[:, None] * head_logits, axis=1) + self.biases
