"""Adds rows to a `MixtureState`, subtracts them, and derives its scorer."""

import dataclasses
import zlib

import numpy as np

from tfcl.backend import numpy_backend
from tfcl.backend.transforms import apply_signed_power
from tfcl.common.progress import track_progress
from tfcl.methods.mixture.calibrator import Calibrator
from tfcl.methods.mixture.column_heads import ColumnHeads, OrdinaryColumnsHead
from tfcl.methods.mixture.column_state import ColumnState, Rows
from tfcl.methods.mixture.component_inputs import ComponentEncoder, list_feature_columns
from tfcl.methods.mixture.likelihood_head import derive_likelihood_head
from tfcl.methods.mixture.options import MixtureOptions
from tfcl.methods.mixture.scorers import MixtureScorer
from tfcl.methods.mixture.state import MixtureState
from tfcl.statistics.basis import find_row_levels
from tfcl.statistics.cells import Cells
from tfcl.statistics.clustering import Clustering, allocate_components
from tfcl.statistics.components import Component, Components, count_samples, pool_moments
from tfcl.statistics.outliers import compute_outlier_bounds

type ClassRows = list[tuple[int, np.ndarray]]  # Class ids, each with the indices of its rows.

_CHUNK_VALUES = 2**23
_MIN_CHUNK_ROWS = 64
# A wider table's other heads tell more than further components would, at far less cost.
_MAX_NARROW_TABLE_FEATURES = 32
_MAX_WIDE_TABLE_COMPONENTS = 16
_MAX_TABLE_ROWS_PER_CLASS = 16_000  # More improve neither a table's components nor its cells.
_MAX_CELLS_PER_CLASS = 768
_MAX_CELL_VALUES = 2**19
_MIN_CELLS_PER_CLASS = 8


@dataclasses.dataclass(frozen=True)
class MixtureEstimator:
    """The functions of the mixture that depend on its settings and on no state.

    Attributes:
        power: Features are raised to it before the components see them.
        has_empirical_prior: If false, the classes are equally likely.
    """

    options: MixtureOptions
    clustering: Clustering
    power: float
    has_empirical_prior: bool
    is_table: bool

    def apply_power(self, x: np.ndarray) -> np.ndarray:
        return apply_signed_power(x, self.power, numpy_backend)

    def allocate_budget(self, sample_counts: np.ndarray) -> np.ndarray:
        """Returns [classes], the maximum number of components of each."""
        budget = max(self.options.components, len(sample_counts))
        counts = self.clustering.compute_max_components(sample_counts)
        if self.is_table and self.clustering.feature_count > _MAX_NARROW_TABLE_FEATURES:
            counts = np.minimum(counts, _MAX_WIDE_TABLE_COMPONENTS)
        return allocate_components(counts, budget)

    def add_rows(self, state: MixtureState, rows: Rows, class_rows: ClassRows) -> MixtureState:
        """Adds the rows that `class_rows` lists, shuffled. `state` has all their classes."""
        classes = state.classes.copy()
        columns = state.columns
        class_weights = state.class_weights.copy()
        # Within a class, weights are relative to its mean weight, so counts stay counts of rows.
        sample_counts = np.maximum(class_weights, 1)
        if len(classes) < self.options.components:  # Otherwise each class has one component.
            sample_counts = np.array(list(map(count_samples, classes)), float)
        relative_weights = []
        for class_id, indices in class_rows:
            weights = rows.weights[indices]
            old_count = count_samples(classes[class_id])
            unit = class_weights[class_id] / old_count if old_count else weights.mean()
            class_weights[class_id] += weights.sum()
            sample_counts[class_id] = round(old_count + weights.sum() / unit, 6)
            relative_weights.append(weights / unit)
        max_counts = self.allocate_budget(sample_counts)
        for class_id, components in enumerate(classes[: self.options.components]):
            if len(components) > max_counts[class_id]:
                classes[class_id] = self.clustering.reduce_count(components, max_counts[class_id])

        cells = list(columns.cells) if columns else []
        chunk_size = max(_CHUNK_VALUES // self.clustering.feature_count, _MIN_CHUNK_ROWS)
        with track_progress("Fitting", len(class_rows)) as advance:
            for index, (class_id, indices) in enumerate(class_rows):
                weights = relative_weights[index]
                if columns:
                    count = min(chunk_size, _MAX_TABLE_ROWS_PER_CLASS)
                    weights = weights[:count] * (weights.sum() / weights[:count].sum())
                    classes[class_id], cells[class_id] = self._update_table_class(
                        state,
                        class_id,
                        classes[class_id],
                        rows.x[indices[:count]],
                        weights,
                        max_counts[class_id],
                    )
                else:
                    for start in range(0, len(indices), chunk_size):
                        chunk = slice(start, start + chunk_size)
                        features, _ = self._clean_features(
                            classes[class_id], rows.x[indices[chunk]]
                        )
                        classes[class_id] = self.clustering.update_class(
                            classes[class_id],
                            features,
                            max_counts[class_id],
                            _omit_ones(weights[chunk]),
                        )
                advance(index + 1)
        if columns:
            indices = np.concatenate([indices for _, indices in class_rows])
            added = rows if len(indices) == len(rows.y) else rows.select(indices)
            columns = dataclasses.replace(columns.add_rows(added), cells=tuple(cells))
        return state.replace(classes=classes, class_weights=class_weights, columns=columns)

    def _update_table_class(
        self,
        state: MixtureState,
        class_id: int,
        components: Components,
        x: np.ndarray,
        weights: np.ndarray,
        max_count: int,
    ) -> tuple[Components, Cells]:
        columns = state.columns
        assert columns is not None
        cells = columns.cells[class_id]
        number_count = len(columns.schema.numeric_columns)
        was_observed = columns.find_observed()[class_id, list_feature_columns(columns.schema)]
        if components and not was_observed.all():
            features = ComponentEncoder.from_schema(columns.schema).encode(x, numpy_backend)
            components, cells = self._fill_first_values(
                components, cells, features, ~was_observed, number_count
            )
        features, cell_features = self.encode_for_class(columns, components, x)
        components = self.clustering.update_class(
            components, features, max_count, _omit_ones(weights)
        )
        return components, cells.add_rows(
            cell_features,
            weights,
            number_count,
            count_max_cells(columns),
            self.clustering.min_group_size,
        )

    def encode_for_class(
        self, columns: ColumnState | None, components: Components, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the inputs of the components and of the cells for rows of one class."""
        if not columns:
            return self._clean_features(components, x)
        schema = columns.schema
        number_count = len(schema.numeric_columns)
        features = ComponentEncoder.from_schema(schema).encode(x, numpy_backend)
        features, clipped = self._clean_features(components, features, number_count)
        numbers = apply_signed_power(clipped[:, :number_count], 1 / self.power, numpy_backend)
        levels = columns.basis.levels
        if not len(levels):
            return features, numbers
        indicators = find_row_levels(x, schema)[:, schema.level_columns[levels]] == levels
        return features, np.hstack([numbers, indicators])

    def _fill_first_values(
        self,
        components: Components,
        cells: Cells,
        features: np.ndarray,
        is_new: np.ndarray,
        number_count: int,
    ) -> tuple[Components, Cells]:
        """Gives a class's earlier rows the moments of its first values of the features `is_new`."""
        is_new = is_new & ~np.isnan(features).all(axis=0)
        if not is_new.any():
            return components, cells
        values, _ = self._clean_features((), features, number_count)
        means = values.mean(axis=0)
        variances = values.var(axis=0)
        components = tuple(
            Component(
                c.sample_count,
                np.where(is_new, means, c.mean),
                np.where(is_new, c.sample_count * variances, c.sum_squared_deviations),
                np.where(is_new, 3 * c.sample_count * variances**2, c.sum_fourth_powers),
                c.factors * ~is_new,
            )
            for c in components
        )
        cells = cells[np.arange(len(cells))]
        numbers = np.flatnonzero(is_new[:number_count])
        cells.means[:, numbers] = np.nanmean(features[:, numbers], axis=0)
        cells.variances[:, numbers] = np.nanvar(features[:, numbers], axis=0)
        return components, cells

    def _clean_features(
        self, components: Components, features: np.ndarray, number_count: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Applies the power, and replaces missing values by random ones of the class.

        Args:
            components: Of the class's earlier rows.
            features: [rows, N], of which all from `number_count` on are bits.
            number_count: None for a wide array.

        Returns:
            The features with outliers replaced likewise, and with outliers clipped.
        """
        features = self.apply_power(features)
        if self.clustering.has_uniform_units:
            return features, features
        history = None
        if components:
            history = components[0] if len(components) == 1 else pool_moments(components)
        lower_bounds, upper_bounds = compute_outlier_bounds(features, history, number_count is None)
        is_valid = (features >= lower_bounds) & (features <= upper_bounds)
        if number_count is not None:
            is_valid[:, number_count:] = ~np.isnan(features[:, number_count:])
        if is_valid.all():
            return features, features

        indices = np.flatnonzero(~is_valid.all(axis=0))
        values = np.where(is_valid[:, indices], features[:, indices], 0).astype(float)
        counts = is_valid[:, indices].sum(axis=0) + 1e-300
        old_count = history.sample_count if history else 0
        old_means = history.mean[indices] if history else 0
        means = (values.sum(axis=0) + old_count * old_means) / (counts + old_count)
        squares = np.square((values - means) * is_valid[:, indices]).sum(axis=0)
        squares += history.sum_squared_deviations[indices] if history else 0
        generator = np.random.default_rng(zlib.crc32(np.nan_to_num(features[:8]).tobytes()))
        draws = means + np.sqrt(squares / (counts + old_count)) * generator.normal(
            size=values.shape
        )
        if number_count is not None:
            is_bit = indices >= number_count
            draws[:, is_bit] = generator.random((len(draws), is_bit.sum())) < means[is_bit]
        replaced = features.copy()
        replaced[:, indices] = np.where(is_valid[:, indices], values, draws)
        clipped = np.where(np.isnan(features), replaced, features.clip(lower_bounds, upper_bounds))
        return replaced, clipped

    def derive_scorer(self, state: MixtureState) -> MixtureScorer:
        columns = state.columns
        is_excluded: np.ndarray | bool = False
        column_heads = None
        if columns:
            is_ignored = columns.find_ignored_columns()
            is_incomplete = ~columns.find_observed().all(axis=0)
            feature_columns = list_feature_columns(columns.schema)
            is_excluded = (is_ignored | is_incomplete)[feature_columns]
            column_heads = ColumnHeads.from_state(
                columns, state.classes, is_ignored, is_excluded, self.has_empirical_prior
            )
            is_ordinary = ~np.isin(feature_columns, columns.schema.embedding_columns)
            if not (column_heads.trees or is_ordinary.all()) and (is_ordinary > is_excluded).any():
                ordinary_head = OrdinaryColumnsHead(
                    self.power,
                    *derive_likelihood_head(
                        state.classes, self.clustering, is_excluded=is_excluded | ~is_ordinary
                    ),
                )
                column_heads = dataclasses.replace(column_heads, ordinary_head=ordinary_head)
        head, inverse_temperature = derive_likelihood_head(
            state.classes, self.clustering, self.options.whitening, self.options.noise, is_excluded
        )
        prior = state.class_weights if self.has_empirical_prior else np.ones(len(state.classes))
        calibrator = Calibrator.from_rows(state.scored_rows, prior / prior.sum())
        return MixtureScorer(self.power, head, inverse_temperature, column_heads, calibrator)


def count_max_cells(columns: ColumnState) -> int:
    """Returns the budget of one class."""
    count = _MAX_CELL_VALUES // max(columns.cell_width, 1) // len(columns.cells)
    return min(max(count, _MIN_CELLS_PER_CLASS), _MAX_CELLS_PER_CLASS)


def _omit_ones(weights: np.ndarray) -> np.ndarray | None:
    return None if np.abs(weights - 1).max() < 1e-6 else weights
