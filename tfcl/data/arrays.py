"""Samples that are given as an array."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tfcl.common.errors import UserError
from tfcl.data.samples import Kind, PartialShape, Samples, Shape, add_channel_axis
from tfcl.data.units import Units, check_units, infer_units

MAX_MAGNITUDE = 1e12  # Sums of squares must fit float32.
_VALUES_PER_BLOCK = 2**22


@dataclasses.dataclass(frozen=True)
class Arrays(Samples):
    """Vectors, or images with an optional trailing channel axis, in their original dtype."""

    values: np.ndarray
    kind: Kind

    @classmethod
    def from_values(cls, x: ArrayLike, name: str = "x") -> Self:
        """Validates the dtype, shape and range of `x`. Error messages refer to it as `name`."""
        values = _convert_to_numeric_array(x, name)
        _check_shape(values.shape, name)
        if not is_bounded(values):
            row = next(i for i, sample in enumerate(values) if not is_bounded(sample))
            raise UserError(
                f"Sample {row} of {name} contains NaN, infinity or a magnitude above "
                f"{MAX_MAGNITUDE:g}. Remove or fix it."
            )
        return cls(values, "vector" if values.ndim == 2 else "image")

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, values=self.values[rows])

    def compute_hashes(self) -> np.ndarray:
        # A random linear hash of each row's bits, about 100 times as fast as hashing row by row.
        rows = self._flat_values
        weights = np.frombuffer(hashlib.shake_128(b"tfcl").digest(8 * rows.shape[1]), "<u8")
        bits = (
            np.ascontiguousarray(rows[row_slice], np.float32).view(np.uint32)
            for row_slice in iterate_row_blocks(rows)
        )
        return np.concatenate([np.einsum("ij,j->i", block, weights) for block in bits])

    def get_native_shape(self, side: int | None = None) -> Shape:
        return self.values.shape[1:]

    def resolve_shape(self, accepted_shape: PartialShape, default_shape: Shape = ()) -> Shape:
        actual_shape = add_channel_axis(self.get_native_shape())
        expected_shape = add_channel_axis(accepted_shape)
        if len(actual_shape) != len(expected_shape) or any(
            expected not in (None, actual)
            for expected, actual in zip(expected_shape, actual_shape, strict=True)
        ):
            raise UserError(
                f"The samples have shape {self.get_native_shape()}, but the model expects "
                f"{accepted_shape}. Reshape or resize them."
            )
        return actual_shape[: len(accepted_shape)]

    def get_input_shape(self, default_shape: Shape) -> Shape:
        return self.get_native_shape()

    def load(self, shape: Shape) -> np.ndarray:
        return self.values.reshape(len(self), *self.resolve_shape(shape))

    def iterate_batches(self, shape: Shape, size: int) -> Iterator[np.ndarray]:
        values = self.load(shape)
        return (values[start : start + size] for start in range(0, len(self), size))

    def infer_units(self) -> Units | None:
        return infer_units(self._flat_values, self.kind == "image")

    def check_units(self, units: Units) -> None:
        check_units(self._flat_values, units, self.kind == "image")

    @property
    def _flat_values(self) -> np.ndarray:
        return self.values.reshape(len(self), -1)


def iterate_row_blocks(x: np.ndarray) -> Iterator[slice]:
    """Returns slices that partition the rows of `x`, to bound the size of temporary copies."""
    rows_per_block = max(1, _VALUES_PER_BLOCK // max(1, x[:1].size))
    return (slice(start, start + rows_per_block) for start in range(0, len(x), rows_per_block))


def is_bounded(x: np.ndarray) -> bool:
    """Returns whether all values are within ±`MAX_MAGNITUDE`, which NaN is not."""
    return float(x.min()) >= -MAX_MAGNITUDE and float(x.max()) <= MAX_MAGNITUDE


def _convert_to_numeric_array(x: ArrayLike, name: str) -> np.ndarray:
    try:
        values = np.asarray(x)
    except ValueError as error:
        raise UserError(f"The samples of {name} differ in shape. Use a single shape.") from error
    if values.dtype.kind == "O":  # For example, numeric columns sliced from a mixed table.
        values = np.array(values.tolist())
    if values.dtype.kind not in "biuf":
        raise UserError(f"{name} has dtype {values.dtype}. Samples must be real numbers.")
    return values


def _check_shape(shape: Shape, name: str) -> None:
    if 0 in shape:
        raise UserError(f"{name} is empty (shape {shape}). Pass at least one sample and feature.")
    if not 2 <= len(shape) <= 4:
        raise UserError(
            f"{name} has shape {shape}. Reshape your data to [samples, features] or [samples, "
            "height, width] with an optional trailing channel axis; a single sample needs the "
            "first axis too."
        )
    if len(shape) == 4 and shape[1] in (1, 3) and shape[2] == shape[3] > 4:
        raise UserError(
            f"{name} has shape {shape}, with the channels first. Move the channel axis last: "
            "x.transpose(0, 2, 3, 1)."
        )
