"""The mixture's scorers: its heads and their calibrator, and optionally typicality."""

import dataclasses
from typing import Self

import numpy as np

from tfcl.backend import Array, Backend
from tfcl.backend.transforms import apply_signed_power
from tfcl.methods.mixture.calibrator import Calibrator
from tfcl.methods.mixture.column_heads import ColumnHeads
from tfcl.statistics.low_rank_head import LowRankHead

_CONFIDENCE_WEIGHT = 1.5
_COMPRESSION_SCALE = 3.0


@dataclasses.dataclass(frozen=True)
class MixtureScorer:
    """Attributes:
    power: Of `apply_signed_power`, which precedes `head`.
    head: The likelihood head.
    inverse_temperature: Converts its scores to logits.
    column_heads: The other heads, for a table or a narrow array.
    """

    power: float
    head: LowRankHead
    inverse_temperature: float
    column_heads: ColumnHeads | None
    calibrator: Calibrator

    def compute_head_logits(self, x: Array, xp: Backend) -> tuple[Array, Array]:
        """Returns float32 [batch, heads, classes] logits, and `compute_scores(x)`."""
        if not (heads := self.column_heads):
            scores = self.compute_scores(x, xp)
            return self.inverse_temperature * scores[:, None], scores
        x = xp.astype(x, heads.imputer.means.dtype)
        features = heads.encoder.encode(x, xp)
        powered = apply_signed_power(features, self.power, xp)
        is_unobserved = xp.isnan(powered) | heads.imputer.find_outliers(powered, xp)
        imputed = heads.imputer.impute(powered, is_unobserved, xp)
        scores = xp.astype(self.head.compute_scores(imputed, xp), "float32")
        imputed = apply_signed_power(imputed, 1 / self.power, xp)
        logits = self.inverse_temperature * scores[:, None]
        logits = xp.concat([logits, heads.compute_logits(x, features, imputed, logits, xp)], axis=1)
        return _compress_logits(logits, xp), scores

    def compute_scores(self, x: Array, xp: Backend) -> Array:
        """Returns the likelihood head's float32 [batch, classes] scores, outliers included."""
        if not (heads := self.column_heads):
            return self.head.compute_scores(apply_signed_power(x, self.power, xp), xp)
        features = heads.encoder.encode(xp.astype(x, heads.imputer.means.dtype), xp)
        features = apply_signed_power(features, self.power, xp)
        features = heads.imputer.impute(features, xp.isnan(features), xp)
        return xp.astype(self.head.compute_scores(features, xp), "float32")

    def compute_in_distribution_scores(self, scores: Array, xp: Backend) -> Array:
        """Maps [batch, classes] head scores to [batch]: the best score, plus a multiple of the
        best class's log probability. It is high for a sample that fits one class and no other.
        """
        best_scores = xp.max(scores, axis=1)
        logits = self.inverse_temperature * (scores - best_scores[:, None])
        weight = _CONFIDENCE_WEIGHT / self.inverse_temperature
        return best_scores - weight * xp.log(xp.sum(xp.exp(logits), axis=1))

    def __call__(self, x: Array, xp: Backend) -> dict[str, Array]:
        return {"logits": self.calibrator.compute_logits(self.compute_head_logits(x, xp)[0], xp)}


def _compress_logits(logits: Array, xp: Backend) -> Array:
    """Makes a head's distance from its best class grow only logarithmically when it is large,
    so that one overconfident head cannot outweigh the others.
    """
    distances = (xp.max(logits, axis=2)[:, :, None] - logits) * (1 / _COMPRESSION_SCALE)
    return -_COMPRESSION_SCALE * xp.log(distances + xp.sqrt(xp.square(distances) + 1))


@dataclasses.dataclass(frozen=True)
class TypicalityScorer:
    """Adds `typicality`, the piecewise linear CDF of the in-distribution score, and
    `log_likelihood`.
    """

    scorer: MixtureScorer
    interval_starts: Array  # float32 [intervals], equally spaced quantiles.
    interval_widths: Array  # float32 [intervals]

    @classmethod
    def from_quantiles(cls, scorer: MixtureScorer, quantiles: np.ndarray) -> Self:
        return cls(scorer, quantiles[:-1], np.maximum(np.diff(quantiles), 1e-9))

    def __call__(self, x: Array, xp: Backend) -> dict[str, Array]:
        scorer = self.scorer
        head_logits, scores = scorer.compute_head_logits(x, xp)
        if scorer.column_heads:  # An outlier that the label ignores still makes a row atypical.
            scores = scorer.compute_scores(x, xp)
        in_distribution_scores = scorer.compute_in_distribution_scores(scores, xp)
        fractions = (in_distribution_scores[:, None] - self.interval_starts) / self.interval_widths
        degrees_of_freedom = xp.astype(scorer.head.degrees_of_freedom, scores.dtype)
        return {
            "logits": scorer.calibrator.compute_logits(head_logits, xp),
            "typicality": xp.sum(xp.clip(fractions, 0, 1), axis=1) / self.interval_starts.shape[0],
            "log_likelihood": degrees_of_freedom * xp.max(scores, axis=1),
        }
