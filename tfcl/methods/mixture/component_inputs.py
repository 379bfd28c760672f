"""The features of a table's rows for the Gaussian components: numbers, then bits per category."""

import dataclasses
import functools
import hashlib
from typing import Self

import numpy as np
import scipy.sparse

from tfcl.backend import Array, Backend
from tfcl.data.schema import Schema
from tfcl.methods.mixture.column_state import find_number_indices
from tfcl.statistics.components import Components, pool_moments
from tfcl.statistics.eigen import compute_leading_eigenpairs

BITS_PER_CATEGORY = 4
_MAX_IMPUTATION_RANK = 64
_IMPUTATION_STEPS = 6
_MIN_IMPUTATION_NOISE = 0.02  # In variances.
_MAX_DEVIATIONS = 15


@dataclasses.dataclass(frozen=True)
class ComponentEncoder:
    """The bits are a hash of the category's name, so they depend on no other category or model.

    Attributes:
        numeric_columns: [P].
        categorical_columns: [Q].
        first_levels: [Q], the level of each one's first category.
        codebook: [levels, bits], NaN for a missing value.
    """

    numeric_columns: Array
    categorical_columns: Array
    first_levels: Array
    codebook: Array

    @classmethod
    @functools.lru_cache(maxsize=4)
    def from_schema(cls, schema: Schema) -> Self:
        codebook = np.full((schema.level_count, BITS_PER_CATEGORY), np.nan)
        first_levels = schema.level_starts[schema.categorical_columns] + 1
        for column, first_level in zip(schema.categorical_columns, first_levels, strict=True):
            for level, category in enumerate(schema.vocabularies[column] or (), first_level):
                digest = hashlib.sha256(category.encode(errors="replace")).digest()[0]
                codebook[level] = digest >> np.arange(BITS_PER_CATEGORY) & 1
        return cls(schema.numeric_columns, schema.categorical_columns, first_levels, codebook)

    def find_levels(self, x: Array, xp: Backend) -> Array:
        """Maps [batch, columns] to the levels of the categorical cells, [batch, Q]."""
        codes = xp.take(x, self.categorical_columns, axis=1)
        return self.first_levels + xp.astype(
            xp.where(xp.isnan(codes), -xp.ones_like(codes), codes), self.first_levels.dtype
        )

    def encode(self, x: Array, xp: Backend) -> Array:
        """Maps [batch, columns] to [batch, P + Q·bits], with NaN for missing values."""
        column_count = self.categorical_columns.shape[0]
        if not column_count:
            return x
        bits = xp.take(self.codebook, self.find_levels(x, xp), axis=0)
        bits = xp.reshape(xp.astype(bits, x.dtype), (-1, column_count * BITS_PER_CATEGORY))
        if not self.numeric_columns.shape[0]:
            return bits
        return xp.concat([xp.take(x, self.numeric_columns, axis=1), bits], axis=1)


def list_feature_columns(schema: Schema) -> np.ndarray:
    """Returns the column of each of `ComponentEncoder`'s features."""
    bit_columns = np.repeat(schema.categorical_columns, BITS_PER_CATEGORY)
    return np.concatenate([schema.numeric_columns, bit_columns])


def compute_schema_map(source: Schema, target: Schema) -> scipy.sparse.csr_array:
    """Returns the 0/1 matrix from the features of `source` to those of `target`."""
    columns = target.find_columns(source)[target.categorical_columns, None]
    first_bits = BITS_PER_CATEGORY * np.searchsorted(source.categorical_columns, columns)
    bits = len(source.numeric_columns) + first_bits + np.arange(BITS_PER_CATEGORY)
    sources = np.append(find_number_indices(target, source), np.where(columns < 0, -1, bits))
    targets = np.flatnonzero(sources >= 0)
    shape = (len(list_feature_columns(source)), len(sources))
    return scipy.sparse.csr_array((np.ones(len(targets)), (sources[targets], targets)), shape)


@dataclasses.dataclass(frozen=True)
class Imputer:
    """Replaces missing values and outliers by their regression on the row's other features.

    The regression is that of one Gaussian for all classes, whose standardized precision matrix is
    proportional to I − QᵀQ. A linear classifier then acts as if the feature had never existed.

    Attributes:
        means: [N].
        scales: [N], standard deviations.
        lower_bounds: [N]. A smaller value is an outlier for every class.
        upper_bounds: [N].
        directions: float32 [rank, N], Q.
    """

    means: Array
    scales: Array
    lower_bounds: Array
    upper_bounds: Array
    directions: Array

    @classmethod
    def from_components(cls, classes: list[Components], is_excluded: np.ndarray) -> Self:
        class_moments = [c[0] if len(c) == 1 else pool_moments(c) for c in classes]
        pooled = pool_moments(class_moments)
        scales = np.sqrt(pooled.sum_squared_deviations / pooled.sample_count)
        varies = (scales > 1e-12 * np.abs(pooled.mean)) & ~is_excluded
        scales = np.where(varies, scales, 1)
        components = [component for components in classes for component in components]
        counts = np.array([component.sample_count for component in components])
        offsets = np.array([component.mean for component in components]) - pooled.mean
        rows = np.vstack([np.sqrt(counts)[:, None] * offsets, *(c.factors for c in components)])
        rows = (rows * (varies / scales / np.sqrt(pooled.sample_count))).astype(np.float32)
        values, vectors = compute_leading_eigenpairs(rows.T, _MAX_IMPUTATION_RANK)
        unexplained = (varies.sum() - values.sum()) / max(varies.sum(), 1)
        noise = max(unexplained, _MIN_IMPUTATION_NOISE) + len(scales) / pooled.sample_count
        directions = np.zeros((max(len(values), 1), len(scales)), np.float32)
        directions[: len(values)] = (vectors * np.sqrt(values / (values + noise))).T

        class_means = np.array([moments.mean for moments in class_moments])
        # Unlike the standard deviation, this scale is not small for a sparse feature.
        radii = np.sqrt(pooled.sum_fourth_powers / (pooled.sum_squared_deviations + 1e-300))
        radii = np.where(varies, _MAX_DEVIATIONS * radii, 1e30)
        bounds = (class_means.min(axis=0) - radii, class_means.max(axis=0) + radii)
        return cls(pooled.mean, scales, *bounds, directions)

    def find_outliers(self, x: Array, xp: Backend) -> Array:
        """Maps [batch, N] to booleans. If most of a row is far out, it has no outliers."""
        is_far = (x < self.lower_bounds) | (x > self.upper_bounds)
        far_counts = xp.sum(xp.astype(is_far, x.dtype), axis=1)
        return is_far & (2 * far_counts < x.shape[1])[:, None]

    def impute(self, x: Array, is_unobserved: Array, xp: Backend) -> Array:
        """Replaces the entries `is_unobserved` of [batch, N], by conjugate gradients."""

        def solve_rows(x: Array, is_unobserved: Array) -> Array:
            mask = xp.astype(is_unobserved, "float32")
            z = xp.clip(
                (xp.where(is_unobserved, self.means, x) - self.means) / self.scales, -30, 30
            )
            z = xp.astype(z, "float32")

            def multiply_precision(rows: Array) -> Array:
                return mask * (
                    rows - xp.multiply_transposed(rows, self.directions) @ self.directions
                )

            residuals = -multiply_precision(z)
            steps = residuals
            for _ in range(_IMPUTATION_STEPS):
                products = multiply_precision(steps)
                squares = xp.sum_squares(residuals)[:, None] + 1e-12
                rates = squares / (xp.sum(steps * products, axis=1)[:, None] + 1e-9)
                z = z + rates * steps
                residuals = residuals - rates * products
                steps = residuals + xp.sum_squares(residuals)[:, None] / squares * steps
            return xp.where(is_unobserved, self.means + xp.astype(z, x.dtype) * self.scales, x)

        return xp.replace_entries(x, is_unobserved, solve_rows)
