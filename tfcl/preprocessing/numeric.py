"""The encoder of a numeric column."""

import dataclasses
from typing import Any, Self

import numpy as np

from tfcl.common.errors import UserError
from tfcl.data.arrays import MAX_MAGNITUDE
from tfcl.data.numbers import DecimalMark
from tfcl.data.tables import Table
from tfcl.preprocessing.column import MIN_FRACTION, ColumnEncoder


@dataclasses.dataclass(frozen=True)
class NumericEncoder(ColumnEncoder):
    """One field. Its dense features are the number and a missing indicator.

    Attributes:
        fill_value: Replaces a missing number among the dense features.
        has_missing_values: Until it is true, no statistic depends on `fill_value`.
        has_values: Until it is true, the column may turn out to be of another kind.
        decimal_mark: Of the last numbers that were given as text and showed it.
    """

    fill_value: float = 0.0
    has_missing_values: bool = False
    has_values: bool = False
    decimal_mark: DecimalMark | None = None
    kind = "numbers"
    width = 2

    @classmethod
    def fit_dense(cls, table: Table, name: str) -> Self:
        values = table.read_numbers(name).astype(np.float32)
        observed = values[~np.isnan(values)]
        return cls(float(observed.mean(dtype=float)) if len(observed) else 0.0)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config["fill"], config["has_gaps"], config["has_values"], config["decimal"])

    def to_config(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "fill": self.fill_value,
            "has_gaps": self.has_missing_values,
            "has_values": self.has_values,
            "decimal": self.decimal_mark,
        }

    def list_fields(self, name: str) -> dict[str, tuple[str, ...] | None]:
        return {name: None}

    def read_fields(self, table: Table, name: str) -> np.ndarray:
        return table.read_numbers(name, self.decimal_mark)[:, None]

    def expand_fields(self, fields: np.ndarray, out: np.ndarray) -> None:
        if (np.abs(fields) > MAX_MAGNITUDE).any():
            raise UserError(
                f"The table has a number above {MAX_MAGNITUDE:g}, which only the mixture takes. "
                "Rescale its column, or exclude it (--ignore_columns)."
            )
        is_missing = np.isnan(fields[:, 0])
        out[:, 0] = np.where(is_missing, self.fill_value, fields[:, 0])
        out[:, 1] = is_missing

    def extend(self, table: Table, name: str) -> Self:
        is_missing = np.isnan(self.read_fields(table, name))
        return type(self)(
            self.fill_value,
            self.has_missing_values or bool(is_missing.any()),
            self.has_values or not is_missing.all(),
            table.find_decimal_mark(name, self.decimal_mark) or self.decimal_mark,
        )

    def merge(self, other: Self) -> Self:
        source = other if other.has_missing_values and not self.has_missing_values else self
        return dataclasses.replace(source, has_values=self.has_values or other.has_values)

    def refit(self, mean_features: np.ndarray) -> Self:
        mean, missing_fraction = mean_features
        observed_mean = 0.0
        if missing_fraction < 1:
            observed_mean = (mean - self.fill_value * missing_fraction) / (1 - missing_fraction)
        return dataclasses.replace(
            self,
            fill_value=float(observed_mean),
            has_missing_values=bool(missing_fraction > MIN_FRACTION),
        )

    def compute_feature_map(self, target: Self) -> np.ndarray:
        fill_change = (target.fill_value - self.fill_value) * self.has_missing_values
        return np.array([[1, 0], [fill_change, 1]])
