"""Compares a task's columns with those that were learned before."""

import numpy as np

from tfcl.common.progress import logger
from tfcl.methods.mixture.column_state import MIN_TASK_ROWS, ColumnState
from tfcl.statistics.column_profile import ColumnProfile

_MIN_UNIT_RATIO = 20
_MIN_DISTINCT_KNOTS = 5
_MAX_CONSTANT_FRACTION = 0.25


def warn_of_unit_changes(columns: ColumnState, x: np.ndarray) -> None:
    """Reports a numeric column whose values are all many times larger or smaller than before."""
    if len(x) < MIN_TASK_ROWS:
        return
    knots = columns.basis.knots
    magnitudes = np.abs(x[:200, columns.schema.numeric_columns])
    smallest = np.fmin.reduce(magnitudes)
    largest = np.fmax.reduce(magnitudes)
    is_positive = knots[:, 0] * knots[:, -1] > 0
    is_smaller = is_positive & (_MIN_UNIT_RATIO * largest < np.abs(knots).min(axis=1))
    is_larger = smallest > _MIN_UNIT_RATIO * np.abs(knots).max(axis=1)
    is_varying = (smallest < largest) & (knots[:, 0] < knots[:, -1])
    is_changed = (is_smaller | is_larger) & is_varying
    if 2 * is_changed.sum() > len(knots) > 1:  # A class may be far away in every column.
        return
    for index in np.flatnonzero(is_changed):
        logger.warning(
            "The column %r has values of about %.3g, but had %.3g before. If its unit has changed, "
            "undo this task and convert the column.",
            columns.schema.names[columns.schema.numeric_columns[index]],
            (smallest[index] + largest[index]) / 2,
            columns.basis.fill_values[index],
        )


def mask_task_constants(columns: ColumnState, profile: ColumnProfile, x: np.ndarray) -> np.ndarray:
    """Returns `x` without each measurement that is constant in this task, which `profile`
    describes.

    A column that has had many values, and now has only one that was not common, was filled in for
    the task as a whole, as a month or a default value is.
    """
    numeric_columns = columns.schema.numeric_columns
    indices = np.flatnonzero(profile.constant_tasks[numeric_columns])
    if not (len(indices) and columns.cells):
        return x
    basis = columns.basis
    values = np.fmax.reduce(x[:, numeric_columns[indices]])
    masses = basis.compute_knot_masses(columns.discriminant.mean_features)[indices]
    fractions = (masses * (basis.knots[indices] == values[:, None])).sum(axis=1)
    is_masked = (
        (np.count_nonzero(basis.slopes[indices], axis=1) + 1 >= _MIN_DISTINCT_KNOTS)
        & (fractions < _MAX_CONSTANT_FRACTION)
        & (columns.profile.varying_tasks[numeric_columns[indices]] > 0)
    )
    if not is_masked.any():
        return x
    x = x.copy()
    for column in numeric_columns[indices[is_masked]]:
        logger.info(
            "The column %r is constant in this task, which skips it.", columns.schema.names[column]
        )
        x[:, column] = np.nan
    return x
