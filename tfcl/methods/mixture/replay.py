"""Rows drawn from the cells, and the trees that are fitted to them and to a task's real rows."""

import numpy as np

from tfcl.methods.mixture.column_state import ColumnState, Rows, TreeModel
from tfcl.statistics.trees import MAX_TREE_CLASSES, Trees, WeightedRows

_MIN_TREE_ROWS = 200
_MAX_TREE_COLUMNS = 512
_MAX_REAL_VALUES = 2**21
_MAX_REPLAYED_ROWS = 16_000
_REPLAY_FACTOR = 4
_MIN_REAL_FRACTION = 0.1
_REPLAYED_ROW_WEIGHT = 0.4  # Beside real rows, which tell more.
_MIN_VALIDATION_ROWS = 100


def draw_rows(state: ColumnState, counts: np.ndarray, generator: np.random.Generator) -> Rows:
    """Returns `counts[k]` rows of class k, whose weights add up to the class's.

    A category without an indicator is missing. A column that a class has never had takes its values
    from the other classes.
    """
    schema = state.schema
    basis = state.basis
    number_count = len(basis.knots)
    y = np.repeat(np.arange(len(counts)), counts)
    means, deviations = np.empty((2, len(y), state.cell_width))
    for cells, end, count in zip(state.cells, np.cumsum(counts), counts, strict=True):
        if count:
            positions = (np.arange(count) + generator.random()) / count
            indices = np.searchsorted(
                np.cumsum(cells.weights / cells.weights.sum())[:-1], positions
            )
            means[end - count : end] = cells.means[indices]
            deviations[end - count : end] = np.sqrt(cells.variances[indices])
    noise = generator.standard_normal((len(y), number_count))
    x = np.full((len(y), len(schema)), np.nan)
    x[:, schema.numeric_columns] = means[:, :number_count] + deviations[:, :number_count] * noise
    is_integer = state.profile.find_integer_columns()
    x[:, is_integer] = x[:, is_integer].round()

    indicator_columns = schema.level_columns[basis.levels]
    for column in np.unique(indicator_columns):
        indicators = np.flatnonzero(indicator_columns == column)
        codes = basis.levels[indicators] - schema.level_starts[column] - 1.0
        cumulative = np.cumsum(means[:, number_count + indicators].clip(0), axis=1)
        choices = (cumulative < generator.random((len(y), 1))).sum(axis=1)
        is_chosen = choices < len(codes)
        x[is_chosen, column] = np.where(codes < 0, np.nan, codes)[choices[is_chosen]]

    is_observed = state.find_observed()[y]
    for column in np.flatnonzero(is_observed.any(axis=0) & ~is_observed.all(axis=0)):
        donors = is_observed[:, column]
        x[~donors, column] = generator.choice(x[donors, column], np.count_nonzero(~donors))
    x[:, ~is_observed.any(axis=0)] = np.nan
    return Rows(x, y, (state.class_weights / np.maximum(counts, 1))[y])


def count_replayed_rows(state: ColumnState, max_total: int = _MAX_REPLAYED_ROWS) -> np.ndarray:
    """Returns [classes], how many rows to draw: a multiple of each class's, up to a total."""
    weights = state.class_weights
    max_total = min(max_total, _MAX_REAL_VALUES // max(state.cell_width, 1))
    factor = min(_REPLAY_FACTOR, max_total / weights.sum())
    return np.ceil(np.maximum(factor * weights, np.minimum(weights, 50))).astype(int)


def can_fit_trees(state: ColumnState) -> bool:
    return (
        2 <= len(state.cells) <= MAX_TREE_CLASSES
        and state.class_weights.sum() >= _MIN_TREE_ROWS
        and len(state.schema) <= _MAX_TREE_COLUMNS
    )


def fit_trees(
    state: ColumnState,
    generator: np.random.Generator,
    real_rows: Rows | None = None,
    holdout: Rows | None = None,
) -> TreeModel | None:
    """Fits trees to the same mixture of real and drawn rows in every class, since they would
    otherwise learn to tell real rows from drawn ones.

    Args:
        state: Includes `real_rows`.
        generator: For the draws.
        real_rows: The current task.
        holdout: Further rows of that task, for early stopping.
    """
    schema = state.schema
    is_used = ~state.find_ignored_columns()
    columns = np.flatnonzero(is_used & schema.is_numeric)
    levels = state.basis.levels
    levels = levels[(is_used & ~schema.is_numeric)[schema.level_columns[levels]]]
    if not (can_fit_trees(state) and len(columns) + len(levels)):
        return None
    centers = state.basis.fill_values[is_used[schema.numeric_columns]]
    level_columns = schema.level_columns[levels]
    codes = levels - schema.level_starts[level_columns] - 1

    def encode_rows(rows: Rows) -> WeightedRows:
        indicators = np.nan_to_num(rows.x, nan=-1).astype(np.float32)[:, level_columns] == codes
        features = np.hstack([rows.x[:, columns] - centers, indicators], dtype=np.float32)
        return features, rows.y, rows.weights

    parts = []
    real_fraction = 0.0
    if real_rows:
        fractions = np.bincount(real_rows.y, real_rows.weights, len(state.cells))
        real_fraction = float((fractions / state.class_weights).min())
    if real_rows and real_fraction >= _MIN_REAL_FRACTION:
        factors = state.class_weights / np.bincount(real_rows.y, real_rows.weights)
        weights = real_fraction * real_rows.weights * factors[real_rows.y]
        parts.append(real_rows._replace(weights=weights))
    else:
        real_fraction = 0
    if real_fraction < 0.99:
        x, y, weights = draw_rows(state, count_replayed_rows(state), generator)
        parts.append(
            Rows(
                x,
                y,
                (1 - real_fraction) * _REPLAYED_ROW_WEIGHT * weights if real_fraction else weights,
            )
        )
    x, y, weights = map(np.concatenate, zip(*parts, strict=True))
    training = encode_rows(Rows(x, y, weights / max(weights.mean(), 1)))
    is_validated = real_fraction and holdout and len(holdout.y) >= _MIN_VALIDATION_ROWS
    trees = Trees.fit(training, encode_rows(holdout) if holdout and is_validated else None)
    return TreeModel(trees, columns, centers, levels, float(state.class_weights.sum()))


def subsample_rows(rows: Rows, indices: np.ndarray, generator: np.random.Generator) -> Rows:
    """Returns as many of the rows `indices` as the trees can afford, with weights that stand for
    all of them. A small class keeps every row.
    """
    max_count = _MAX_REAL_VALUES // rows.x.shape[1]
    if len(indices) <= max_count:
        return rows.select(indices)
    counts = np.bincount(rows.y[indices])
    rates = max_count / len(indices) / 2 + max_count / len(counts) / np.maximum(counts, 1) / 2
    selected = rows.select(indices[generator.random(len(indices)) < rates[rows.y[indices]]])
    return selected._replace(weights=selected.weights / np.minimum(rates, 1)[selected.y])
