"""The encoder of a column of dates or times."""

import dataclasses
from typing import Any, Self

import numpy as np

from tfcl.backend import Array, Backend, numpy_backend
from tfcl.data.tables import Table
from tfcl.preprocessing.column import ColumnEncoder

_SECONDS_PER_DAY = 86_400
_DAYS_PER_YEAR = 365.2425
_DAYS_FROM_MONDAY_TO_EPOCH = 3
_FIELD_NAMES = ("hour", "weekday", "day of year", "days since 1970")
_DENSE_SCALES = np.array([24, 7, _DAYS_PER_YEAR])


@dataclasses.dataclass(frozen=True)
class DateEncoder(ColumnEncoder):
    """Four numeric fields, in UTC. The dense features omit the last, which grows without bound.

    Attributes:
        is_day_first: How 03/04/2024 is read, once a task has shown it. Until then, month first.
    """

    is_day_first: bool | None = None
    kind = "dates"
    width = len(_DENSE_SCALES) + 1

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config["day_first"])

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "day_first": self.is_day_first}

    def list_fields(self, name: str) -> dict[str, tuple[str, ...] | None]:
        return dict.fromkeys(f"{name} ({field})" for field in _FIELD_NAMES)

    def read_fields(self, table: Table, name: str) -> np.ndarray:
        return compute_date_fields(table.read_dates(name, self.is_day_first), numpy_backend)

    def expand_fields(self, fields: np.ndarray, out: np.ndarray) -> None:
        out[:] = expand_date_fields(fields, numpy_backend)

    def extend(self, table: Table, name: str) -> Self:
        return self if self.is_day_first is not None else type(self)(table.infer_day_first(name))


def compute_date_fields(seconds: Array, xp: Backend) -> Array:
    """Maps [rows] seconds since 1970 to [rows, 4]."""

    def compute_remainder(values: Array, period: float) -> Array:
        return values - period * xp.floor(values / period)

    days = xp.floor(seconds / _SECONDS_PER_DAY)
    fields = [
        (seconds - _SECONDS_PER_DAY * days) / 3600,
        compute_remainder(days + _DAYS_FROM_MONDAY_TO_EPOCH, 7),
        compute_remainder(days + 0.5, _DAYS_PER_YEAR),
        seconds / _SECONDS_PER_DAY,
    ]
    return xp.stack(fields, axis=1)


def expand_date_fields(fields: Array, xp: Backend) -> Array:
    """Maps [rows, 4] to three features in [0, 1] and a missing indicator."""
    is_missing = xp.isnan(fields[:, :1])
    fractions = xp.where(
        is_missing, 0.5 * xp.ones_like(fields[:, :3]), fields[:, :3] / _DENSE_SCALES
    )
    return xp.concat([fractions, xp.astype(is_missing, fields.dtype)], axis=1)
