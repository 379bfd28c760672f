"""Forgets, joins and merges the classes of a `MixtureState`, and rebuilds its column statistics."""

import dataclasses

import numpy as np

from tfcl.backend import numpy_backend
from tfcl.backend.transforms import apply_signed_power
from tfcl.data.schema import Schema
from tfcl.methods.mixture import replay
from tfcl.methods.mixture.column_state import HALF_LIVES, ColumnState, Rows
from tfcl.methods.mixture.estimator import MixtureEstimator, count_max_cells
from tfcl.methods.mixture.learning import TaskLearner
from tfcl.methods.mixture.state import MAX_TYPICALITY_SCORES, MixtureState
from tfcl.methods.task import Task
from tfcl.statistics.basis import Basis, choose_knots, find_row_levels
from tfcl.statistics.components import count_samples, draw_samples
from tfcl.statistics.discriminant import DiscriminantStatistics

_MAX_DRAWN_ROWS = 16_000
_MAX_SIMULATED_ROWS = 5000
_MIN_SCORED_FRACTION = 0.04
_TAIL_WIDENING = 1.3  # Real rows are more often far from their class than Gaussian ones.
_SYNTHETIC_ROW_WEIGHT = 0.5


def create_columns(state: MixtureState, schema: Schema, estimator: MixtureEstimator) -> ColumnState:
    """Returns column statistics for an array, from rows that are drawn from its components."""
    if not state.classes:
        return ColumnState.create_empty(schema)
    generator = np.random.default_rng(0)
    counts = count_drawn_rows(state.class_weights)
    x = np.vstack(
        [draw_samples(*pair, generator)[0] for pair in zip(state.classes, counts, strict=True)]
    )
    x = apply_signed_power(x, 1 / estimator.power, numpy_backend)
    return create_columns_from_rows(schema, x, counts, state.class_weights)


def count_drawn_rows(class_weights: np.ndarray) -> np.ndarray:
    """Returns [classes], the number of rows that `create_columns_from_rows` should get."""
    return np.ceil(class_weights * min(4, _MAX_DRAWN_ROWS / class_weights.sum())).astype(int)


def create_columns_from_rows(
    schema: Schema, x: np.ndarray, counts: np.ndarray, class_weights: np.ndarray
) -> ColumnState:
    """Takes `counts[k]` synthetic rows of each class k in turn, which stand for its real ones."""
    y = np.repeat(np.arange(len(counts)), counts)
    rows = Rows(x, y, (class_weights / counts)[y])
    columns = ColumnState.create_empty(schema).ensure_classes(len(counts))
    columns = columns.adapt_basis(x, y, np.random.default_rng(0))
    columns = _rebuild_discriminant(columns, rows, columns.basis.levels)
    levels = columns.basis.levels
    numbers = x[:, schema.numeric_columns]
    numbers = np.where(np.isnan(numbers), columns.basis.fill_values, numbers)
    features = np.hstack(
        [numbers, find_row_levels(x, schema)[:, schema.level_columns[levels]] == levels]
    )
    # As many cells as the real rows would have had, since the drawn ones show no more detail.
    max_counts = np.clip(class_weights // 10, 1, count_max_cells(columns)).astype(int)
    cells = tuple(
        empty.add_rows(features[y == k], rows.weights[y == k], numbers.shape[1], max_counts[k])
        for k, empty in enumerate(columns.cells)
    )
    return dataclasses.replace(columns, cells=cells)


def _rebuild_discriminant(columns: ColumnState, rows: Rows, levels: np.ndarray) -> ColumnState:
    """Returns the statistics of `rows` alone, on new knots, with the cells of `columns`."""
    schema = columns.schema
    knots = Basis.create_empty(schema).knots
    for index, column in enumerate(schema.numeric_columns):
        knots[index] = choose_knots(rows.x[:, column], rows.weights, knots.shape[1])
    basis = Basis(schema, knots, levels)
    class_count = len(columns.cells)
    empty = dataclasses.replace(
        ColumnState.create_empty(schema).ensure_classes(class_count),
        basis=basis,
        profile=columns.profile,
        discriminant=DiscriminantStatistics.create_empty(len(HALF_LIVES), class_count, basis.width),
        cells=columns.change_basis(basis).cells,
        rows_at_knots=np.where(np.isnan(knots[:, 0]), 0, rows.weights.sum()),
    )
    return empty.add_rows(rows)


def _select_classes(state: MixtureState, class_ids: np.ndarray) -> MixtureState:
    """Returns a state in which nothing depends on the other classes' samples.

    All that classes share is dropped, or rebuilt from the remaining classes' cells.
    """
    selected = MixtureState.create_empty().replace(
        classes=[state.classes[class_id] for class_id in class_ids],
        class_weights=state.class_weights[class_ids],
        weight_unit=state.weight_unit,
    )
    if not (columns := state.columns):
        return selected
    statistics = columns.discriminant
    columns = dataclasses.replace(
        columns,
        discriminant=dataclasses.replace(
            statistics,
            weights=statistics.weights[:, class_ids],
            means=statistics.means[:, class_ids],
        ),
        level_weights=columns.level_weights[:, class_ids],
        cells=tuple(columns.cells[class_id] for class_id in class_ids),
    )
    levels = np.sort(columns.basis.levels)
    levels = levels[columns.level_weights[levels].any(axis=1)]
    columns = columns.change_basis(dataclasses.replace(columns.basis, levels=levels))
    counts = replay.count_replayed_rows(columns)
    rows = replay.draw_rows(columns, counts, np.random.default_rng(0))
    rebuilt = _rebuild_discriminant(columns, rows, levels)
    return selected.reset_columns(dataclasses.replace(rebuilt, level_weights=columns.level_weights))


def _map_classes(state: MixtureState, target_ids: np.ndarray, class_count: int) -> MixtureState:
    classes = [()] * class_count
    for target_id, components in zip(target_ids, state.classes, strict=True):
        classes[target_id] += components
    return state.replace(
        classes=classes,
        class_weights=np.bincount(target_ids, state.class_weights, class_count),
        scored_rows=state.scored_rows.map_classes(target_ids),
        columns=state.columns and state.columns.map_classes(target_ids, class_count),
    )


def absorb_state(
    state: MixtureState, other: MixtureState, target_ids: np.ndarray, estimator: MixtureEstimator
) -> MixtureState:
    """Adds class k of `other` to class `target_ids[k]` of `state`, or skips it for −1."""
    if target_ids.min() < 0:
        other = _select_classes(other, np.flatnonzero(target_ids >= 0))
        target_ids = target_ids[target_ids >= 0]
    class_count = max(target_ids.max() + 1, len(state.classes))
    if not state.classes:
        return _map_classes(other, target_ids, class_count)
    if columns := state.columns or other.columns:
        state, other = (
            part
            if part.columns
            else part.reset_columns(create_columns(part, columns.schema, estimator))
            for part in (state, other)
        )
    state = _map_classes(state, np.arange(len(state.classes)), class_count)
    other = _map_classes(other, target_ids, class_count)
    typicality_scores = np.vstack([state.typicality_scores, other.typicality_scores])
    fraction = state.class_weights.sum() / (state.class_weights + other.class_weights).sum()
    return state.replace(
        classes=[a + b for a, b in zip(state.classes, other.classes, strict=True)],
        class_weights=state.class_weights + other.class_weights,
        typicality_scores=typicality_scores[-MAX_TYPICALITY_SCORES:],
        scored_rows=state.scored_rows.discount(fraction).append(
            other.scored_rows.discount(1 - fraction)
        ),
        columns=state.columns and other.columns and state.columns.merge(other.columns),
    )


def settle_state(state: MixtureState, estimator: MixtureEstimator) -> MixtureState:
    """Enforces the budgets after an edit, and replaces dropped trees and scored rows."""
    clustering = estimator.clustering
    max_counts = estimator.allocate_budget(np.array(list(map(count_samples, state.classes))))
    reduced = map(clustering.reduce_count, state.classes, max_counts, strict=True)
    state = state.replace(classes=list(map(clustering.merge_small_components, reduced)))
    if not (columns := state.columns):
        return state
    number_count = len(columns.basis.knots)
    cells = tuple(c.reduce_count(number_count, count_max_cells(columns)) for c in columns.cells)
    columns = dataclasses.replace(columns, cells=cells)
    state = state.replace(columns=columns)
    generator = np.random.default_rng(0)
    simulated_count = min(state.class_weights.sum(), _MAX_SIMULATED_ROWS)
    if state.scored_rows.weights.sum() < _MIN_SCORED_FRACTION * simulated_count:
        state = _calibrate_by_simulation(state, estimator, generator)
    return state.replace_trees(columns.tree_model or replay.fit_trees(columns, generator))


def _calibrate_by_simulation(
    state: MixtureState, estimator: MixtureEstimator, generator: np.random.Generator
) -> MixtureState:
    """Takes the held-out scores of a new model, which is fitted to rows drawn from the cells.

    The model's own scores of such rows would be too good, since it has learned their source.
    """
    assert state.columns is not None
    fraction = min(1, _MAX_SIMULATED_ROWS / state.class_weights.sum())
    counts = np.ceil(fraction * state.class_weights).astype(int)
    x, y, _ = replay.draw_rows(state.columns, counts, generator)
    order = generator.permutation(len(y))
    task = Task(x[order], y[order], index=0, old_class_count=0, seed=0)
    empty = MixtureState.create_empty().reset_columns(
        ColumnState.create_empty(state.columns.schema)
    )
    simulated = TaskLearner(estimator, empty, generator).score_task(task)
    weights = _SYNTHETIC_ROW_WEIGHT * simulated.scored_rows.weights
    state = state.replace(scored_rows=dataclasses.replace(simulated.scored_rows, weights=weights))
    if len(state.typicality_scores):
        return state
    scores = simulated.typicality_scores[:, 0]
    scores = np.minimum(scores, _TAIL_WIDENING * scores)
    return state.add_typicality_scores(scores, state.class_weights.sum())
