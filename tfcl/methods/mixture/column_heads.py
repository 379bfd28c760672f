"""The heads of a table or narrow array besides the likelihood head, for either backend."""

import dataclasses
from typing import Self

import numpy as np

from tfcl.backend import Array, Backend
from tfcl.backend.transforms import apply_signed_power
from tfcl.methods.mixture.column_state import HALF_LIVES, MIN_TASK_ROWS, ColumnState
from tfcl.methods.mixture.component_inputs import ComponentEncoder, Imputer
from tfcl.statistics.components import Components
from tfcl.statistics.low_rank_head import LowRankHead
from tfcl.statistics.trees import Trees


@dataclasses.dataclass(frozen=True)
class Indicators:
    """L tests of whether the cell in `columns`, [L], has the index `codes`; −1 is missing."""

    columns: Array
    codes: Array

    @classmethod
    def from_levels(cls, levels: np.ndarray, state: ColumnState) -> Self | None:
        columns = state.schema.level_columns[levels]
        codes = levels - state.schema.level_starts[columns] - 1
        return cls(columns, codes.astype(np.float32)) if len(levels) else None

    def compute_features(self, x: Array, xp: Backend) -> Array:
        """Maps [batch, columns] to float32 [batch, L]."""
        cells = xp.astype(xp.take(x, self.columns, axis=1), "float32")
        is_set = xp.where(self.codes < 0, xp.isnan(cells), xp.equal(cells, self.codes))
        return xp.astype(is_set, "float32")


@dataclasses.dataclass(frozen=True)
class AdditiveHeads:
    """Linear discriminants on a `Basis`, one for each of H half-lives.

    Attributes:
        fill_values: [P].
        starts: float32 [P, K], the knots minus `fill_values`.
        slopes: float32 [P, K].
        kernel: float64, since a GPU multiplies float32 with 10 bits, [P·K + L, H·C].
        biases: float32 [H, C].
    """

    fill_values: Array
    starts: Array
    slopes: Array
    indicators: Indicators | None
    kernel: Array
    biases: Array

    @classmethod
    def from_state(cls, state: ColumnState, is_ignored: np.ndarray) -> Self | None:
        basis = state.basis
        if not basis.width:
            return None
        is_used = np.append(basis.slopes > 0, np.ones(len(basis.levels), bool))
        is_used &= ~is_ignored[basis.feature_columns]
        kernels, biases = state.discriminant.solve(basis.feature_scales * is_used)
        return cls(
            basis.fill_values,
            np.nan_to_num(basis.knots[:, :-1] - basis.fill_values[:, None]).astype(np.float32),
            basis.slopes.astype(np.float32),
            Indicators.from_levels(basis.levels, state),
            np.hstack(list(kernels)),
            biases.astype(np.float32),
        )

    def compute_logits(self, numbers: Array, x: Array, xp: Backend) -> Array:
        """Maps the numeric cells, [batch, P], and all cells to [batch, H, C]."""
        parts = []
        if ramp_count := self.slopes.shape[0] * self.slopes.shape[1]:
            offsets = xp.where(xp.isnan(numbers), self.fill_values, numbers) - self.fill_values
            ramps = (xp.astype(offsets, "float32")[:, :, None] - self.starts) * self.slopes
            parts.append(xp.reshape(xp.clip(ramps, 0, 1), (-1, ramp_count)))
        if self.indicators:
            parts.append(self.indicators.compute_features(x, xp))
        logits = xp.astype(
            xp.astype(xp.concat(parts, axis=1), self.kernel.dtype) @ self.kernel, "float32"
        )
        return xp.reshape(logits, (-1, *self.biases.shape)) + self.biases


@dataclasses.dataclass(frozen=True)
class TreeHead:
    """A `TreeModel`, whose numeric columns are `number_indices` among all numeric columns."""

    trees: Trees
    number_indices: Array
    centers: Array
    indicators: Indicators | None

    @classmethod
    def from_state(cls, state: ColumnState) -> Self | None:
        if not (model := state.tree_model):
            return None
        number_indices = np.searchsorted(state.schema.numeric_columns, model.columns)
        indicators = Indicators.from_levels(model.levels, state)
        return cls(model.trees, number_indices, model.centers, indicators)

    def compute_logits(self, numbers: Array, x: Array, xp: Backend) -> Array:
        parts = []
        if self.centers.shape[0]:
            offsets = xp.take(numbers, self.number_indices, axis=1) - self.centers
            parts.append(xp.astype(offsets, "float32"))
        if self.indicators:
            parts.append(self.indicators.compute_features(x, xp))
        return self.trees.compute_logits(xp.concat(parts, axis=1), xp)


@dataclasses.dataclass(frozen=True)
class OrdinaryColumnsHead:
    """A likelihood head without a table's embeddings, whose many features would outweigh the
    other columns. It takes the place of the trees if there are none.
    """

    power: float
    head: LowRankHead
    inverse_temperature: float

    def compute_logits(self, features: Array, xp: Backend) -> Array:
        scores = self.head.compute_scores(apply_signed_power(features, self.power, xp), xp)
        return self.inverse_temperature * xp.astype(scores, "float32")


@dataclasses.dataclass(frozen=True)
class ColumnHeads:
    """Attributes:
    is_imputed: [P]: whether a number has been missing too seldom for the heads to know what that
        means, so that they get the imputed value.
    category_logits: float32 [levels, C], the evidence of each category without an indicator.
    prior_offsets: float32 [2, C], the recent changes of the class frequencies.
    """

    encoder: ComponentEncoder
    imputer: Imputer
    is_imputed: Array
    additive: AdditiveHeads | None
    trees: TreeHead | None
    category_logits: Array | None
    prior_offsets: Array
    ordinary_head: OrdinaryColumnsHead | None = None

    @classmethod
    def from_state(
        cls,
        state: ColumnState,
        classes: list[Components],
        is_ignored: np.ndarray,
        is_excluded: np.ndarray,
        follows_prior: bool,
    ) -> Self:
        """Skips the columns `is_ignored`, and imputes without the features `is_excluded`."""
        basis = state.basis
        missing_weights = np.zeros(state.schema.level_count)
        missing_weights[basis.levels] = (
            state.class_weights @ state.discriminant.means[0, :, basis.ramp_count :]
        )
        missing_levels = state.schema.level_starts[state.schema.numeric_columns]
        return cls(
            ComponentEncoder.from_schema(state.schema),
            Imputer.from_components(classes, is_excluded),
            missing_weights[missing_levels] < MIN_TASK_ROWS,
            AdditiveHeads.from_state(state, is_ignored),
            TreeHead.from_state(state),
            _compute_category_logits(state, is_ignored),
            (state.compute_prior_offsets()[-2:] * follows_prior).astype(np.float32),
        )

    def compute_logits(
        self, x: Array, features: Array, imputed: Array, fallback: Array, xp: Backend
    ) -> Array:
        """Returns float32 [batch, heads, C]: trees, discriminants, categories and priors.

        Args:
            x: [batch, columns].
            features: The result of `encoder.encode(x)`.
            imputed: That after `imputer.impute`.
            fallback: [batch, 1, C], the logits to use if there are no discriminants.
            xp: The backend.
        """
        number_count = self.is_imputed.shape[0]
        numbers = features[:, :number_count]
        numbers = xp.where(xp.isnan(numbers) & self.is_imputed, imputed[:, :number_count], numbers)
        zeros = xp.zeros_like(fallback)
        additive = xp.concat([fallback] * len(HALF_LIVES), axis=1)
        if self.additive:
            additive = self.additive.compute_logits(numbers, x, xp)
        # Without trees, their head repeats another, so that earlier weights remain valid.
        trees = additive[:, :1]
        if self.trees:
            trees = self.trees.compute_logits(numbers, x, xp)[:, None]
        elif self.ordinary_head:
            trees = self.ordinary_head.compute_logits(imputed, xp)[:, None]
        categories = zeros
        if self.category_logits is not None:
            evidence = xp.take(self.category_logits, self.encoder.find_levels(x, xp), axis=0)
            categories = xp.sum(evidence, axis=1)[:, None]
        return xp.concat([trees, additive, categories, zeros + self.prior_offsets], axis=1)


def _compute_category_logits(state: ColumnState, is_ignored: np.ndarray) -> np.ndarray | None:
    """Returns log P(class | level) − log P(class) for the categories without an indicator.

    The estimates are shrunk by a Dirichlet prior, whose strength is estimated for each column from
    how much its categories differ beyond chance.
    """
    schema = state.schema
    is_used = ~is_ignored[schema.level_columns]
    is_used[state.basis.levels] = False
    is_used[schema.level_starts[:-1]] = False
    totals = state.level_weights.sum(axis=1)
    levels = np.flatnonzero(is_used & (totals > 0))
    if not len(levels) or len(state.cells) < 2:
        return None
    columns = schema.level_columns[levels]
    counts = state.level_weights[levels]
    totals = totals[levels]
    expected = totals[:, None] * state.class_weights / state.class_weights.sum()
    excesses = (np.square(counts - expected) / expected).sum(axis=1) / (len(state.cells) - 1) - 1
    correlations = np.bincount(columns, excesses) / (np.bincount(columns, np.abs(totals - 1)) + 1)
    strengths = (1 / correlations.clip(1e-4, 0.5) - 1)[columns, None]
    logits = np.zeros(state.level_weights.shape, np.float32)
    logits[levels] = np.log(counts / expected * totals[:, None] + strengths)
    return logits
