"""The weights of a model's heads, fitted to rows that were scored before they were learned."""

import dataclasses
from typing import Self

import numpy as np
import scipy.optimize

MAX_ROWS = 2000
_MAX_CANDIDATES = 16
_HALF_LIFE_ROWS = 1200
_SIZE_EXPONENT = 1.5
_MAX_NEWTON_STEPS = 12
_TOLERANCE = 1e-2  # Of the summed log loss.
_MAX_ROW_WEIGHT = 4.0


@dataclasses.dataclass(frozen=True)
class ScoredRows:
    """The scores that H heads gave to M candidate classes of each row, the oldest row first.

    Attributes:
        class_ids: [rows, M]: the true class, then its likeliest rivals, then −1.
        scores: float16 [rows, M, H], minus the true class's.
        weights: float32 [rows], which decay as newer rows of the same class arrive.
    """

    class_ids: np.ndarray
    scores: np.ndarray
    weights: np.ndarray

    @classmethod
    def create_empty(cls, head_count: int) -> Self:
        scores = np.zeros((0, 1, head_count), np.float16)
        return cls(np.zeros((0, 1), np.int32), scores, np.zeros(0, np.float32))

    @classmethod
    def from_scores(
        cls, scores: np.ndarray, logits: np.ndarray, y: np.ndarray, row_weights: np.ndarray
    ) -> Self:
        """Takes [rows, classes, H] `scores`. [rows, classes] `logits` choose the rivals."""
        rows = np.arange(len(y))[:, None]
        logits = logits.copy()
        logits[rows, y[:, None]] = np.inf
        class_ids = np.argsort(-logits, axis=1)[:, :_MAX_CANDIDATES].astype(np.int32)
        scores = scores[rows, class_ids]
        differences = np.clip(scores - scores[:, :1], -1e3, 1e3).astype(np.float16)
        return cls(class_ids, differences, row_weights.astype(np.float32))

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.class_ids[rows], self.scores[rows], self.weights[rows])

    def discount(self, size_ratio: float) -> Self:
        """Lowers the weights, since the scoring model had only this fraction of the samples."""
        weights = np.maximum(self.weights * size_ratio**_SIZE_EXPONENT, 1e-9, dtype=np.float32)
        return dataclasses.replace(self, weights=weights)

    def append(self, other: Self, age: float = 0) -> Self:
        """Appends newer rows. The old rows of their classes become `age` rows older.

        The lightest rows are dropped, so a class that gets no new rows keeps its own.
        """
        is_aging = np.isin(self.class_ids[:, 0], other.class_ids[:, 0])
        decay = max(0.5 ** (age / _HALF_LIFE_ROWS), 1e-3)
        weights = np.concatenate([self.weights * np.where(is_aging, decay, 1), other.weights])
        width = max(self.class_ids.shape[1], other.class_ids.shape[1])
        class_ids = np.full((len(weights), width), -1, np.int32)
        scores = np.zeros((len(weights), width, self.scores.shape[2]), np.float16)
        for rows, part in ((slice(len(self)), self), (slice(len(self), None), other)):
            class_ids[rows, : part.class_ids.shape[1]] = part.class_ids
            scores[rows, : part.class_ids.shape[1]] = part.scores
        result = type(self)(class_ids, scores, weights.astype(np.float32))
        if len(result) <= MAX_ROWS:
            return result
        # Each class keeps its newest rows, up to a common limit.
        y = class_ids[:, 0]
        order = np.argsort(y, kind="stable")
        newer_counts = np.empty(len(y))
        newer_counts[order] = np.cumsum(np.bincount(y))[y[order]] - np.arange(len(y))
        priorities = newer_counts / np.sqrt(np.bincount(y))[y] - 1e-9 * np.arange(len(y))
        return result[np.sort(np.argpartition(priorities, MAX_ROWS)[:MAX_ROWS])]

    def map_classes(self, target_ids: np.ndarray) -> Self:
        """Renumbers the classes. A rival that joins the true class is no longer a candidate."""
        class_ids = np.append(target_ids, -1)[self.class_ids].astype(np.int32)
        class_ids[:, 1:][class_ids[:, 1:] == class_ids[:, :1]] = -1
        return dataclasses.replace(self, class_ids=class_ids)

    def fit_weights(
        self, default_weights: np.ndarray, penalties: np.ndarray, prior: np.ndarray
    ) -> np.ndarray:
        """Returns the non-negative weights of the H heads and then of the log prior.

        They minimize the log loss plus a quadratic penalty on the distance from the defaults, with
        the rows reweighted to the class frequencies `prior`, by Newton's method.

        Args:
            default_weights: [H + 1].
            penalties: [H + 1, H + 1], positive definite.
            prior: [classes].
        """
        if not len(self) or self.class_ids.shape[1] < 2:
            return default_weights
        y = self.class_ids[:, 0]
        class_weights = np.bincount(y, self.weights, len(prior))
        gains = prior[y] / prior[class_weights > 0].sum() * class_weights.sum() / class_weights[y]
        row_weights = self.weights * np.minimum(gains, _MAX_ROW_WEIGHT)
        # Rows are the last axis, since NumPy is slow along short ones. The true class's logit is 0.
        rival_ids = self.class_ids.T[1:]
        log_prior = np.log(prior)
        features = np.empty((len(default_weights), *rival_ids.shape))
        features[:-1] = self.scores.T[:, 1:]
        features[-1] = log_prior[rival_ids] - log_prior[y]
        flat_features = features.reshape(len(features), -1)
        masks = np.where(rival_ids < 0, -np.inf, 0)

        def evaluate_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = (weights @ flat_features).reshape(masks.shape) + masks
            maxima = logits.max(axis=0, initial=0)
            exponentials = np.exp(logits - maxima)
            sums = exponentials.sum(axis=0) + np.exp(-maxima)
            penalty = (weights - default_weights) @ penalties @ (weights - default_weights) / 2
            return row_weights @ (maxima + np.log(sums)) + penalty, exponentials / sums

        weights = default_weights
        loss, probabilities = evaluate_loss(weights)
        for _ in range(_MAX_NEWTON_STEPS):
            expected = (features * probabilities).sum(axis=1)
            gradient = expected @ row_weights + penalties @ (weights - default_weights)
            hessian = (flat_features * (probabilities * row_weights).ravel()) @ flat_features.T
            hessian += penalties - (expected * row_weights) @ expected.T
            cholesky = np.linalg.cholesky(hessian + 1e-9 * hessian.trace() * np.eye(len(weights)))
            target = np.linalg.solve(cholesky, hessian @ weights - gradient)
            step = scipy.optimize.nnls(cholesky.T, target)[0] - weights
            while -gradient @ step > _TOLERANCE:
                new_loss, probabilities = evaluate_loss(weights + step)
                if new_loss < loss:
                    break
                step /= 3
            else:
                break
            weights = weights + step
            loss = new_loss
        return weights
