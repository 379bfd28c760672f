"""Finds the columns that follow the order of the rows or of the tasks, and not the class."""

import dataclasses
from typing import Self

import numpy as np

_MIN_ROWS = 10
_MAX_ROWS = 2000
_MIN_INCREASING_FRACTION = 0.95
_MIN_EXPECTED_TIES = 8


@dataclasses.dataclass(frozen=True)
class ColumnProfile:
    """Counts for each column, summed over the tasks.

    Attributes:
        steps: Pairs of consecutive values within a task.
        increasing_steps: Those in which an integer increases.
        expected_ties: The equal pairs that random integers of each task's range would have had.
        ties: The equal values that there were.
        constant_tasks: Tasks of at least `_MIN_ROWS` rows in which all values were equal.
        varying_tasks: Tasks in which they were not.
        fractional_tasks: Tasks in which a value was not an integer, or the column categorical.
        compared_tasks: Later tasks of at least `_MIN_ROWS` values.
        advancing_tasks: Those whose numbers were all above the earlier ones. It counts double if
            they could be times since 1970.
    """

    steps: np.ndarray
    increasing_steps: np.ndarray
    expected_ties: np.ndarray
    ties: np.ndarray
    constant_tasks: np.ndarray
    varying_tasks: np.ndarray
    fractional_tasks: np.ndarray
    compared_tasks: np.ndarray
    advancing_tasks: np.ndarray

    @classmethod
    def create_empty(cls, column_count: int) -> Self:
        return cls(*np.zeros((len(dataclasses.fields(cls)), column_count)))

    @classmethod
    def from_rows(
        cls, x: np.ndarray, is_numeric: np.ndarray, earlier_maxima: np.ndarray | float = np.nan
    ) -> Self:
        """Describes one task.

        Args:
            x: [rows, columns] in their original order, with NaN for missing values.
            is_numeric: [columns].
            earlier_maxima: [columns], about the largest number of the earlier tasks, or NaN.
        """
        lowest = np.fmin.reduce(x)
        highest = np.fmax.reduce(x)
        x = x[:_MAX_ROWS]
        counts = np.count_nonzero(~np.isnan(x), axis=0)
        is_integer = is_numeric & ~(x != np.floor(x)).any(axis=0, where=~np.isnan(x))
        differences = np.diff(x, axis=0)
        ordered = np.sort(x, axis=0)
        spans = np.nan_to_num(np.fmax.reduce(ordered) - ordered[0]) + 1
        is_compared = ~np.isnan(earlier_maxima) & (counts >= _MIN_ROWS)
        # Years from 2001 to 2065, in seconds, milliseconds, microseconds or nanoseconds.
        is_time = np.log10(np.fmax(lowest, 1)) % 3 < 0.48
        task_weights = 1.0 + (is_time & (lowest >= 1e9))
        return cls(
            steps=np.count_nonzero(~np.isnan(differences), axis=0).astype(float),
            increasing_steps=is_integer * np.count_nonzero(differences > 0, axis=0).astype(float),
            expected_ties=is_integer * counts * (counts - 1) / 2 / spans,
            ties=np.count_nonzero(ordered[1:] == ordered[:-1], axis=0).astype(float),
            constant_tasks=(
                (lowest == highest) & (counts == len(x)) & (counts >= _MIN_ROWS)
            ).astype(float),
            varying_tasks=((lowest < highest) | ((counts > 0) & (counts < len(x)))).astype(float),
            fractional_tasks=1.0 - is_integer,
            compared_tasks=is_compared * task_weights,
            advancing_tasks=is_compared * task_weights * (lowest > earlier_maxima),
        )

    def add(self, other: Self) -> Self:
        return type(self)(*map(np.add, vars(self).values(), vars(other).values(), strict=True))

    def select_columns(self, source_columns: np.ndarray) -> Self:
        """Reorders the columns. Index −1 is a new column."""
        return type(self)(*(np.append(counts, 0)[source_columns] for counts in vars(self).values()))

    def find_identifiers(self) -> np.ndarray:
        """Returns [columns]: whether one counts upwards, or has none of the ties of chance."""
        is_increasing = self.increasing_steps >= _MIN_INCREASING_FRACTION * self.steps
        is_unique = (self.ties == 0) & (self.expected_ties >= _MIN_EXPECTED_TIES)
        return (self.steps >= _MIN_ROWS - 1) & (is_increasing | is_unique)

    def find_task_followers(self) -> np.ndarray:
        """Returns [columns]: whether one is constant in every task, or rises with every task."""
        is_constant = (self.constant_tasks >= 2) & (self.varying_tasks == 0)
        is_advancing = (self.advancing_tasks >= 2) & (self.advancing_tasks == self.compared_tasks)
        return is_constant | is_advancing

    def find_integer_columns(self) -> np.ndarray:
        return (self.fractional_tasks == 0) & (self.varying_tasks > 0)
