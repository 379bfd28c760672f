"""Bounded features of a table's rows: clipped ramps between quantiles, and indicators."""

import dataclasses
import functools
from typing import Self

import numpy as np

from tfcl.data.schema import Schema

RAMP_NORM = 1.5  # The length of all of a column's ramps, in lengths of an indicator.
_MAX_RAMPS_PER_COLUMN = 8
_MAX_RAMPS = 768
_MIN_TAIL_ROWS = 1.5  # So that the outer ramps are not set by a single row.
_TAIL_FRACTION = 0.005
_MAX_VALUE_FRACTION = 0.15  # A frequent value takes no more of the quantiles.


@dataclasses.dataclass(frozen=True)
class Basis:
    """Maps a row to P·K ramps, column after column, and then L indicators.

    Ramp k of a numeric column rises from 0 at knot k to 1 at knot k + 1, so that a linear function
    of the features is piecewise linear in the column, and constant beyond the outer knots.

    Attributes:
        schema: Of the rows, with P numeric columns.
        knots: [P, K + 1], ascending. A ramp between equal knots is 0. NaN until a value is seen.
        levels: [L], the level of `schema` that each indicator stands for.
    """

    schema: Schema
    knots: np.ndarray
    levels: np.ndarray

    @classmethod
    def create_empty(cls, schema: Schema) -> Self:
        column_count = len(schema.numeric_columns)
        ramp_count = np.clip(_MAX_RAMPS // max(column_count, 1), 1, _MAX_RAMPS_PER_COLUMN)
        return cls(schema, np.full((column_count, ramp_count + 1), np.nan), np.zeros(0, int))

    @property
    def ramps_per_column(self) -> int:
        return self.knots.shape[1] - 1

    @property
    def ramp_count(self) -> int:
        return len(self.knots) * self.ramps_per_column

    @property
    def width(self) -> int:
        return self.ramp_count + len(self.levels)

    @functools.cached_property
    def feature_columns(self) -> np.ndarray:
        """[width], the column of each feature."""
        ramp_columns = np.repeat(self.schema.numeric_columns, self.ramps_per_column)
        return np.concatenate([ramp_columns, self.schema.level_columns[self.levels]])

    @functools.cached_property
    def feature_scales(self) -> np.ndarray:
        """[width], which give a column of few distinct values the length of one of many."""
        active_counts = np.maximum(np.count_nonzero(self.slopes, axis=1), 1)
        ramp_scales = np.repeat(RAMP_NORM / np.sqrt(active_counts), self.ramps_per_column)
        return np.concatenate([ramp_scales, np.ones(len(self.levels))])

    @functools.cached_property
    def slopes(self) -> np.ndarray:
        """[P, K]"""
        widths = np.diff(self.knots)
        return np.divide(1, widths, np.zeros_like(widths), where=widths > 0)

    @functools.cached_property
    def fill_values(self) -> np.ndarray:
        """[P], the value whose ramps a missing one gets: halfway between the distinct knots."""
        middle_indices = np.count_nonzero(self.slopes, axis=1) // 2
        return np.nan_to_num(self.knots[np.arange(len(self.knots)), middle_indices])

    def compute_features(self, numbers: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Returns float32 [width, rows].

        Args:
            numbers: [rows, P], the numeric cells.
            levels: [rows, columns], from `find_row_levels`.
        """
        features = np.empty((self.width, len(numbers)), np.float32)
        ramps = features[: self.ramp_count].reshape(*self.slopes.shape, len(numbers))
        offsets = np.nan_to_num(numbers - self.fill_values).T.astype(np.float32, order="C")
        starts = np.nan_to_num(self.knots[:, :-1] - self.fill_values[:, None]).astype(np.float32)
        np.subtract(offsets[:, None], starts[..., None], out=ramps)
        ramps *= self.slopes[..., None].astype(np.float32)
        np.clip(ramps, 0, 1, out=ramps)
        indicator_columns = self.feature_columns[self.ramp_count :]
        features[self.ramp_count :] = levels.T[indicator_columns] == self.levels[:, None]
        return features

    def compute_knot_masses(self, mean_features: np.ndarray) -> np.ndarray:
        """Returns [P, K + 1], the fraction of the rows at each knot if each value is divided
        between its two knots.
        """
        ramp_means = mean_features[: self.ramp_count].reshape(self.slopes.shape)
        return np.maximum(-np.diff(ramp_means, prepend=1, append=0), 0)

    def compute_feature_map(
        self, target: Basis, default_features: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the affine map from these features to those of `target`.

        A target ramp is interpolated between its values at this basis's knots. That is exact if
        the target's knots are among these or outside their range.

        Args:
            target: A basis whose columns and categories are matched by name.
            default_features: [target.width], for the columns that had no values here.

        Returns:
            The matrix, [width, target.width], and the offset, [target.width].
        """
        matrix = np.zeros((self.width, target.width))
        offset = default_features.astype(float)
        source_columns = target.schema.find_columns(self.schema)
        for index, column in enumerate(source_columns[target.schema.numeric_columns]):
            source_index = np.searchsorted(self.schema.numeric_columns, column)
            if column < 0 or np.isnan(self.knots[source_index, 0]):
                continue
            offsets = self.knots[source_index, :, None] - np.nan_to_num(target.knots[index, :-1])
            values = np.clip(offsets * target.slopes[index], 0, 1)
            rows = source_index * self.ramps_per_column + np.arange(self.ramps_per_column)
            columns = index * target.ramps_per_column + np.arange(target.ramps_per_column)
            matrix[np.ix_(rows, columns)] = np.diff(values, axis=0)
            offset[columns] = values[0]
        indicators = slice(target.ramp_count, None)
        source_levels = target.schema.find_levels(self.schema)[target.levels]
        matrix[self.ramp_count :, indicators] = self.levels[:, None] == source_levels
        is_known_column = source_columns[target.feature_columns[indicators]] >= 0
        offset[indicators] *= ~is_known_column
        return matrix, offset


def find_row_levels(x: np.ndarray, schema: Schema) -> np.ndarray:
    """Returns int32 [rows, columns], the level of each cell, or −1 for an observed number."""
    levels = np.where(np.isnan(x), schema.level_starts[:-1].astype(np.int32), np.int32(-1))
    columns = schema.categorical_columns
    codes = np.nan_to_num(x[:, columns], nan=-1).astype(np.int32)
    levels[:, columns] = schema.level_starts[columns] + 1 + codes
    return levels


def choose_knots(values: np.ndarray, weights: np.ndarray, knot_count: int) -> np.ndarray:
    """Returns `knot_count` quantiles of one column: the distinct ones, then the last repeated.

    Args:
        values: [n], of which NaN are skipped. If all are NaN, so is the result.
        weights: [n], in rows.
        knot_count: At least 2.
    """
    is_observed = ~np.isnan(values) & (weights > 0)
    if not is_observed.any():
        return np.full(knot_count, np.nan)
    distinct, indices = np.unique(values[is_observed], return_inverse=True)
    masses = np.bincount(indices, weights[is_observed])
    total = masses.sum()
    tail = min(max(_MIN_TAIL_ROWS, _TAIL_FRACTION * total), 0.1 * total)
    first = np.searchsorted(np.cumsum(masses), tail)
    last = len(masses) - 1 - np.searchsorted(np.cumsum(masses[::-1]), tail)
    knots = distinct[first : last + 1]
    if len(knots) > knot_count:
        masses = masses[first : last + 1]
        for _ in range(4):
            masses = np.minimum(masses, _MAX_VALUE_FRACTION * masses.sum())
        positions = np.cumsum(masses) - masses / 2
        targets = np.linspace(positions[0], positions[-1], knot_count)
        indices = np.interp(targets, positions, np.arange(len(knots))).round().astype(int)
        knots = np.unique(knots[indices])
    return np.pad(knots, (0, knot_count - len(knots)), mode="edge")
