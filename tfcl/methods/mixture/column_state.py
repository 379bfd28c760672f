"""The statistics behind the heads that only tables and narrow arrays have."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtrc as compute_chi_squared_tail

from tfcl.data.schema import Schema
from tfcl.statistics.basis import Basis, choose_knots, find_row_levels
from tfcl.statistics.cells import Cells
from tfcl.statistics.column_profile import ColumnProfile
from tfcl.statistics.discriminant import DiscriminantStatistics
from tfcl.statistics.trees import Trees

HALF_LIVES = np.array([np.inf, 1500, 300, 60])  # In rows.
_MIN_DECAY_FACTORS = np.array([1, 0.6, 0.2, 0.001])  # So that they differ after large tasks too.
MIN_TASK_ROWS = 10  # From here on it is no accident if a task's column is missing or constant.
_MAX_INDICATORS = 256
_MIN_INDICATOR_FRACTION = 0.004  # A rarer category is only counted by class.
_MIN_UNMASKED_ROWS = 3
_BLOCK_ROWS = 2048
_MAX_KNOT_ROWS = 20_000
_KNOT_GROWTH = 3
_MIN_FINE_RAMPS = 8
_MIN_ROWS_FOR_FINAL_KNOTS = 20
_MAX_OUTSIDE_FRACTION = 0.25
_SIGNIFICANCE_LEVEL = 1e-4
_PRIOR_SMOOTHING_ROWS = 10


class Rows(NamedTuple):
    """Labelled rows of a `Schema`."""

    x: np.ndarray  # [rows, columns]
    y: np.ndarray  # [rows], class ids.
    weights: np.ndarray  # [rows]

    def select(self, indices: np.ndarray | slice) -> Rows:
        return Rows(self.x[indices], self.y[indices], self.weights[indices])


@dataclasses.dataclass(frozen=True)
class TreeModel:
    """Trees on the centered numeric `columns`, followed by indicators of categorical `levels`.

    Attributes:
        row_count: The weight of all rows when they were fitted.
    """

    trees: Trees
    columns: np.ndarray
    centers: np.ndarray
    levels: np.ndarray
    row_count: float


@dataclasses.dataclass(frozen=True)
class ColumnState:
    """Immutable statistics of C classes.

    Attributes:
        basis: The features of `discriminant`.
        level_weights: [levels, C], the rows of each class with each level of the schema.
        recent_counts: [2, H, C], the decayed rows of each class, and those that the tasks would
            have had at the long-run frequencies of their classes.
        cells: Of each class, in the numeric columns and then the basis's indicators.
        rows_since_knots: [2, P], each numeric column's values since its knots were chosen, and
            those of them outside the knots.
        rows_at_knots: [P].
    """

    basis: Basis
    profile: ColumnProfile
    discriminant: DiscriminantStatistics
    level_weights: np.ndarray
    recent_counts: np.ndarray
    cells: tuple[Cells, ...]
    rows_since_knots: np.ndarray
    rows_at_knots: np.ndarray
    tree_model: TreeModel | None = None

    @classmethod
    def create_empty(cls, schema: Schema) -> Self:
        basis = Basis.create_empty(schema)
        return cls(
            basis,
            ColumnProfile.create_empty(len(schema)),
            DiscriminantStatistics.create_empty(len(HALF_LIVES), 0, basis.width),
            level_weights=np.zeros((schema.level_count, 0)),
            recent_counts=np.zeros((2, len(HALF_LIVES), 0)),
            cells=(),
            rows_since_knots=np.zeros((2, len(basis.knots))),
            rows_at_knots=np.zeros(len(basis.knots)),
        )

    @property
    def schema(self) -> Schema:
        return self.basis.schema

    @property
    def class_weights(self) -> np.ndarray:
        return self.discriminant.weights[0]

    @property
    def cell_width(self) -> int:
        return len(self.basis.knots) + len(self.basis.levels)

    def find_observed(self) -> np.ndarray:
        """Returns [C, columns]: whether a class has had a value in a column."""
        missing_weights = self.level_weights[self.schema.level_starts[:-1]].T
        return missing_weights < self.class_weights[:, None] * (1 - 1e-9)

    def find_varying_columns(self) -> np.ndarray:
        """Returns [columns]: whether one has had two different values."""
        used_columns = self.schema.level_columns[self.level_weights.any(axis=1)]
        is_varying = np.bincount(used_columns, minlength=len(self.schema)) > 1
        is_varying[self.schema.numeric_columns] = self.basis.slopes.any(axis=1)
        return is_varying

    def find_ignored_columns(self) -> np.ndarray:
        """Returns [columns]: whether one follows the order of rows or tasks.

        If no other column tells the classes apart, none is ignored.
        """
        is_ignored = self.profile.find_identifiers() | self.profile.find_task_followers()
        weights = self.class_weights
        if not is_ignored.any() or len(weights) < 2:
            return is_ignored
        statistics = self.discriminant
        between = weights @ np.square(statistics.means[0] - statistics.mean_features)
        variances = (statistics.scatters[0].diagonal() + between) / weights.sum()
        largest = (between / (variances + 1e-9))[~is_ignored[self.basis.feature_columns]]
        p_value = compute_chi_squared_tail(len(weights) - 1, largest.max(initial=0))
        return is_ignored & (p_value * max(len(largest), 1) < _SIGNIFICANCE_LEVEL)

    def compute_prior_offsets(self) -> np.ndarray:
        """Returns [H, C], the logarithm of each class's recent frequency over its expected one."""
        observed, expected = np.log(self.recent_counts + _PRIOR_SMOOTHING_ROWS)
        return observed - expected

    def ensure_classes(self, class_count: int) -> Self:
        if class_count == len(self.cells):
            return self
        return self.map_classes(np.arange(len(self.cells)), class_count)

    def map_classes(self, target_ids: np.ndarray, class_count: int) -> Self:
        """Moves class k to `target_ids[k]`. Classes with the same target are joined."""
        cells = [Cells.create_empty(self.cell_width)] * class_count
        for target_id, class_cells in zip(target_ids, self.cells, strict=True):
            cells[target_id] = cells[target_id].concatenate(class_cells)

        def map_last_axis(counts: np.ndarray) -> np.ndarray:
            mapped = np.zeros((*counts.shape[:-1], class_count))
            np.add.at(mapped.T, target_ids, counts.T)
            return mapped

        is_identity = np.array_equal(target_ids, np.arange(class_count))
        return dataclasses.replace(
            self,
            discriminant=self.discriminant.map_classes(target_ids, class_count),
            level_weights=map_last_axis(self.level_weights),
            recent_counts=map_last_axis(self.recent_counts),
            cells=tuple(cells),
            tree_model=self.tree_model if is_identity else None,
        )

    def change_schema(self, schema: Schema) -> Self:
        """Matches columns and categories by name. A new column counts as missing so far."""
        old = self.basis
        basis = Basis.create_empty(schema)
        source_indices = find_number_indices(schema, old.schema)
        for index, source_index in enumerate(source_indices):
            if source_index >= 0:
                masses = old.compute_knot_masses(self.discriminant.mean_features)[source_index]
                basis.knots[index] = resize_knots(old.knots[source_index], masses, basis)
        target_levels = old.schema.find_levels(schema)
        levels = target_levels[old.levels]
        state = self.change_basis(dataclasses.replace(basis, levels=levels[levels >= 0]))

        source_columns = schema.find_columns(old.schema)
        level_weights = take_or_zeros(self.level_weights, schema.find_levels(old.schema))
        level_weights[schema.level_starts[:-1][source_columns < 0]] = self.class_weights
        tree_model = self.tree_model and dataclasses.replace(
            self.tree_model,
            columns=old.schema.find_columns(schema)[self.tree_model.columns],
            levels=target_levels[self.tree_model.levels],
        )
        if tree_model and np.concatenate([tree_model.columns, tree_model.levels]).min() < 0:
            tree_model = None
        return dataclasses.replace(
            state,
            profile=self.profile.select_columns(source_columns),
            level_weights=level_weights,
            rows_since_knots=take_or_zeros(self.rows_since_knots.T, source_indices).T,
            rows_at_knots=take_or_zeros(self.rows_at_knots, source_indices),
            tree_model=tree_model,
        )

    def change_basis(self, basis: Basis, default_features: np.ndarray | None = None) -> Self:
        """Converts `discriminant` and `cells`. See `Basis.compute_feature_map`."""
        old = self.basis
        if default_features is None:
            default_features = np.zeros(basis.width)
        feature_map = old.compute_feature_map(basis, default_features)
        positions = np.full(old.schema.level_count + 1, -1)
        positions[old.levels] = len(old.knots) + np.arange(len(old.levels))
        source_levels = basis.schema.find_levels(old.schema)[basis.levels]
        features = np.append(
            find_number_indices(basis.schema, old.schema), positions[source_levels]
        )
        cells = tuple(
            Cells(c.weights, *(take_or_zeros(m.T, features).T for m in (c.means, c.variances)))
            for c in self.cells
        )
        discriminant = self.discriminant.map_features(*feature_map)
        return dataclasses.replace(self, basis=basis, discriminant=discriminant, cells=cells)

    def adapt_basis(
        self,
        x: np.ndarray,
        y: np.ndarray,
        generator: np.random.Generator,
        is_compared: bool = False,
    ) -> Self:
        """Prepares for a task's rows: moves knots that no longer fit, and adds indicators.

        `y` lists the task's classes. See `Task` for `is_compared`.
        """
        old = self.basis
        scale = max(len(x) / _MAX_KNOT_ROWS, 1)
        if scale > 1:
            x = x[np.sort(generator.choice(len(x), _MAX_KNOT_ROWS, replace=False))]
        numbers = x[:, self.schema.numeric_columns]
        is_observed = ~np.isnan(numbers)
        is_inside = (numbers >= old.knots[:, 0]) & (numbers <= old.knots[:, -1])
        new_counts = scale * np.count_nonzero([is_observed, is_observed & ~is_inside], axis=1)
        counts, outside_counts = rows_since = self.rows_since_knots + new_counts
        has_moved = (new_counts[1] > _MAX_OUTSIDE_FRACTION * new_counts[0]) & (
            outside_counts >= np.minimum(MIN_TASK_ROWS, self.rows_at_knots)
        )
        # A column that has had few distinct values gains a knot for a further one without loss.
        has_free_knot = ~old.slopes[:, -1:].any(axis=1) & (new_counts[1] >= _MIN_UNMASKED_ROWS)
        has_grown = counts > (_KNOT_GROWTH - 1) * self.rows_at_knots
        # Old statistics are interpolated to new knots. Between few knots, the errors in many
        # columns add up to a difference between the task's classes and those that it lacks.
        if old.ramps_per_column < _MIN_FINE_RAMPS and np.delete(self.class_weights, y).any():
            has_grown &= self.rows_at_knots < _MIN_ROWS_FOR_FINAL_KNOTS
        is_stale = has_moved | has_free_knot | has_grown
        is_stale &= old.ramps_per_column > 0

        levels = find_row_levels(x, self.schema)
        level_counts = np.bincount(levels[levels >= 0], minlength=self.schema.level_count)
        level_counts[self.schema.level_starts[:-1][self.find_unobserved_columns(x)]] = 0
        new_counts_by_level = level_counts.copy()
        new_counts_by_level[old.levels] = 0
        is_rare = level_counts < _MIN_INDICATOR_FRACTION * len(x)
        is_rare[self.schema.level_starts[:-1]] = False
        new_counts_by_level[is_rare] = 0
        new_levels = np.argsort(-new_counts_by_level, kind="stable")[
            : np.count_nonzero(new_counts_by_level)
        ]
        new_levels = new_levels[: _MAX_INDICATORS - len(old.levels)]
        state = dataclasses.replace(
            self,
            rows_since_knots=rows_since * ~is_stale,
            rows_at_knots=self.rows_at_knots + counts * is_stale,
        )
        if not (is_stale.any() or len(new_levels) or is_compared):
            return state

        knots = old.knots.copy()
        masses = old.compute_knot_masses(self.discriminant.mean_features)
        masses *= (self.rows_at_knots + self.rows_since_knots[0])[:, None]
        for index in np.flatnonzero(is_stale):
            values = np.concatenate([knots[index], numbers[:, index]])
            weights = np.concatenate([masses[index], np.full(len(x), scale)])
            knots[index] = choose_knots(values, weights, knots.shape[1])
        basis = Basis(self.schema, knots, np.concatenate([old.levels, new_levels]))
        features = basis.compute_features(numbers[:_BLOCK_ROWS], levels[:_BLOCK_ROWS])
        row_counts = level_counts[basis.levels]
        row_counts[: len(old.levels)] *= is_compared
        return state.change_basis(basis, features.mean(axis=1))._mask_indicators(
            row_counts, features
        )

    def _mask_indicators(self, row_counts: np.ndarray, features: np.ndarray) -> Self:
        """Adds the scatter of a random row to each indicator whose `row_counts` is 1 or 2, since
        its covariances with the other features would otherwise be those rows.
        """
        is_rare = (row_counts > 0) & (row_counts < _MIN_UNMASKED_ROWS)
        rare = self.basis.ramp_count + np.flatnonzero(is_rare)
        if not len(rare):
            return self
        # The rows are the seed, so a run is reproducible but the noise is not without them.
        generator = np.random.default_rng(np.frombuffer(features[:, :4].tobytes(), np.uint32))
        noise = 0.3 * generator.standard_normal((len(rare), self.basis.width))
        noise[:, self.basis.ramp_count :] = 0
        noise[np.arange(len(rare)), rare] = 1
        scatters = self.discriminant.scatters + noise.T @ noise
        discriminant = dataclasses.replace(self.discriminant, scatters=scatters)
        return dataclasses.replace(self, discriminant=discriminant)

    def find_unobserved_columns(self, x: np.ndarray) -> np.ndarray:
        """Returns [columns]: whether a task lacks one so wholly that this describes the task."""
        is_empty = np.isnan(x[:_BLOCK_ROWS]).all(axis=0)
        if not is_empty.any():
            return is_empty
        is_empty[is_empty] = np.isnan(x[:, is_empty]).all(axis=0)
        return is_empty & ((len(x) >= MIN_TASK_ROWS) | ~self.find_observed().any(axis=0))

    def add_rows(self, rows: Rows) -> Self:
        """Adds a task to everything but `cells`, after decaying the classes that it has."""
        statistics, level_weights = self._summarize_rows(rows)
        counts = statistics.weights[0]
        factors = np.maximum(0.5 ** (counts.sum() / HALF_LIVES), _MIN_DECAY_FACTORS)
        discriminant = self.discriminant.decay(factors, counts > 0).add(statistics)
        long_run_counts = discriminant.weights[0] * (counts > 0)
        expected_counts = long_run_counts * counts.sum() / long_run_counts.sum()
        new_counts = np.array([counts, expected_counts])[:, None]
        return dataclasses.replace(
            self,
            discriminant=discriminant,
            level_weights=self.level_weights + level_weights,
            recent_counts=self.recent_counts * factors[:, None] + new_counts,
        )

    def subtract_rows(self, rows: Rows) -> Self:
        """Removes rows from everything but `cells` and the trees."""
        statistics, level_weights = self._summarize_rows(rows)
        return dataclasses.replace(
            self,
            discriminant=self.discriminant.subtract(statistics),
            level_weights=np.maximum(self.level_weights - level_weights, 0),
            recent_counts=np.zeros_like(self.recent_counts),
        )

    def _summarize_rows(self, rows: Rows) -> tuple[DiscriminantStatistics, np.ndarray]:
        """Returns the rows' statistics and their `level_weights`."""
        class_count = len(self.cells)
        is_unobserved = self.find_unobserved_columns(rows.x)[self.basis.feature_columns]
        fill_values = self.discriminant.mean_features[is_unobserved, None]
        level_weights = np.zeros(self.level_weights.size)
        statistics = None
        for start in range(0, len(rows.y), _BLOCK_ROWS):
            x, y, weights = rows.select(slice(start, start + _BLOCK_ROWS))
            levels = find_row_levels(x, self.schema)
            features = self.basis.compute_features(x[:, self.schema.numeric_columns], levels)
            features[is_unobserved] = fill_values
            block = DiscriminantStatistics.from_features(features, y, weights, class_count)
            statistics = statistics.add(block) if statistics else block
            row_indices, columns = np.nonzero(levels >= 0)
            entries = levels[row_indices, columns].astype(int) * class_count + y[row_indices]
            np.add.at(level_weights, entries, weights[row_indices])
        assert statistics is not None
        return statistics, level_weights.reshape(self.level_weights.shape)

    def merge(self, other: Self) -> Self:
        """Returns the statistics of both, which have the same schema and classes."""
        parts = (self, other)
        row_counts = [part.rows_at_knots + part.rows_since_knots[0] for part in parts]
        masses = [
            part.basis.compute_knot_masses(part.discriminant.mean_features) * counts[:, None]
            for part, counts in zip(parts, row_counts, strict=True)
        ]
        knots = self.basis.knots.copy()
        all_knots = np.hstack([knots, other.basis.knots])
        for index, (values, weights) in enumerate(zip(all_knots, np.hstack(masses), strict=True)):
            knots[index] = choose_knots(values, weights, knots.shape[1])
        new_levels = np.setdiff1d(other.basis.levels, self.basis.levels)
        levels = np.concatenate([self.basis.levels, new_levels])[:_MAX_INDICATORS]
        basis = Basis(self.schema, knots, levels)
        # A column that one model has never seen gets the other's mean.
        first, second = (
            part.change_basis(basis, source.change_basis(basis).discriminant.mean_features)
            for part, source in (parts, parts[::-1])
        )
        return type(self)(
            basis,
            self.profile.add(other.profile),
            first.discriminant.add(second.discriminant),
            level_weights=self.level_weights + other.level_weights,
            recent_counts=self.recent_counts + other.recent_counts,
            cells=tuple(map(Cells.concatenate, first.cells, second.cells, strict=True)),
            rows_since_knots=np.zeros_like(self.rows_since_knots),
            rows_at_knots=row_counts[0] + row_counts[1],
        )


def resize_knots(knots: np.ndarray, masses: np.ndarray, target: Basis) -> np.ndarray:
    """Returns one column's `knots` or, if `target` has another number, as many quantiles."""
    count = target.knots.shape[1]
    return knots if count == len(knots) else choose_knots(knots, 1000 * masses, count)


def find_number_indices(schema: Schema, source: Schema) -> np.ndarray:
    """Returns each numeric column's index among those of `source`, or −1."""
    columns = schema.find_columns(source)[schema.numeric_columns]
    return np.where(columns < 0, -1, np.searchsorted(source.numeric_columns, columns))


def take_or_zeros(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Indexes the first axis, with zeros for the index −1."""
    return np.concatenate([array, np.zeros((1, *array.shape[1:]))])[indices]
