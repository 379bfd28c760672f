"""Subtracts rows from a `MixtureState`."""

import dataclasses

import numpy as np

from tfcl.methods.mixture import edits, replay
from tfcl.methods.mixture.column_state import Rows
from tfcl.methods.mixture.component_inputs import list_feature_columns
from tfcl.methods.mixture.estimator import MixtureEstimator
from tfcl.methods.mixture.learning import compute_scored_rows
from tfcl.methods.mixture.state import MixtureState
from tfcl.methods.task import Task
from tfcl.statistics.calibration import MAX_ROWS
from tfcl.statistics.component_removal import remove_from_class, subtract_moments
from tfcl.statistics.components import Components, compute_moments, count_samples, pool_moments
from tfcl.statistics.moments import NeverLearnedError

_MAX_NEGLIGIBLE_FRACTION = 0.01  # Of all rows. Removing more replaces the trees and scored rows.
_MAX_VARIANCE_DEFICIT = 0.25  # Replaced outliers and injected noise make variances inexact.


def remove_rows(state: MixtureState, task: Task, estimator: MixtureEstimator) -> MixtureState:
    weights = state.convert_weights(task)
    classes = state.classes.copy()
    class_weights = state.class_weights.copy()
    columns = state.columns
    cells = list(columns.cells) if columns else []
    for class_id, indices in task.group_by_class():
        components = classes[class_id]
        relative_weights = weights[indices] * count_samples(components) / class_weights[class_id]
        if count_samples(components) - relative_weights.sum() < 1e-3:
            raise NeverLearnedError(class_id)
        class_weights[class_id] -= weights[indices].sum()
        features, cell_features = estimator.encode_for_class(columns, components, task.x[indices])
        is_complete = ~np.isnan(task.x[indices]).any(axis=0)
        if columns:
            is_complete = is_complete[list_feature_columns(columns.schema)]
        _check_variances(components, features, relative_weights, class_id, is_complete)
        components = remove_from_class(estimator.clustering, components, features, relative_weights)
        max_count = int(
            estimator.clustering.compute_max_components(np.array(count_samples(components)))
        )
        components = estimator.clustering.reduce_count(components, max_count)
        classes[class_id] = estimator.clustering.merge_small_components(components)
        if columns:
            cells[class_id] = cells[class_id].subtract_rows(
                cell_features, relative_weights, len(columns.basis.knots)
            )

    is_negligible = weights.sum() <= _MAX_NEGLIGIBLE_FRACTION * class_weights.sum()
    remaining_fraction = class_weights.sum() / state.class_weights.sum()
    state = state.replace(classes=classes, class_weights=class_weights)
    if not columns:
        # The scores of wrongly labelled rows would otherwise keep the temperature high.
        discount = 1 if is_negligible else remaining_fraction**20
        return state.replace(scored_rows=state.scored_rows.discount(discount))
    columns = columns.subtract_rows(Rows(task.x, task.y, weights))
    tree_model = columns.tree_model
    columns = dataclasses.replace(columns, cells=tuple(cells), tree_model=None)
    if is_negligible:
        return state.replace(columns=columns).replace_trees(tree_model)
    return edits.settle_state(_score_drawn_rows(state.reset_columns(columns), estimator), estimator)


def _score_drawn_rows(state: MixtureState, estimator: MixtureEstimator) -> MixtureState:
    """Measures the heads on rows drawn from the cells, since removal is inexact for some."""
    assert state.columns is not None
    counts = np.minimum(
        replay.count_replayed_rows(state.columns, MAX_ROWS), np.ceil(state.class_weights)
    )
    x, y, _ = replay.draw_rows(state.columns, counts.astype(int), np.random.default_rng(0))
    scored_rows, _ = compute_scored_rows(
        estimator.derive_scorer(state), Rows(x, y, np.ones(len(y)))
    )
    return state.replace(scored_rows=scored_rows)


def _check_variances(
    components: Components,
    features: np.ndarray,
    row_weights: np.ndarray,
    class_id: int,
    is_complete: np.ndarray,
) -> None:
    """Raises `NeverLearnedError` if the rows have more scatter than the whole class.

    Only the features `is_complete` count, since missing values were imputed at random.
    """
    total = pool_moments(components)
    squares = subtract_moments(
        total, compute_moments(features, row_weights)[0]
    ).sum_squared_deviations
    varies = is_complete & (total.sum_squared_deviations > 0)
    deficits = -squares[varies] / total.sum_squared_deviations[varies]
    if len(deficits) and np.mean(deficits > _MAX_VARIANCE_DEFICIT) > 0.25:
        raise NeverLearnedError(class_id)
