"""The affine scaling of features, which the first task fixes."""

import dataclasses

import numpy as np

from tfcl.backend import Array

_MAX_MEASURED_VALUES = 2**24
_STANDARD_MAXIMA = (1.0, 16.0, 255.0, 65535.0)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """x ↦ (x − low) / span."""

    low: float = 0.0
    span: float = 1.0

    @classmethod
    def fit(cls, x: np.ndarray, use_standard_range: bool = False) -> Scaling:
        """Maps the range of `x` to [0, 1] or, optionally, the smallest pixel range around it."""
        low = float(x.min())
        high = float(x.max())
        if use_standard_range and low >= 0:
            low = 0.0
            high = next((maximum for maximum in _STANDARD_MAXIMA if high <= maximum), high)
        return cls(low, high - low or 1.0)

    @classmethod
    def fit_moments(cls, x: np.ndarray) -> Scaling:
        """Maps the values of `x` to mean 0 and variance 1."""
        values = x[:: -(-x.size // _MAX_MEASURED_VALUES)].astype(float)
        return cls(float(values.mean()), float(values.std()) or 1.0)

    def transform(self, x: Array) -> Array:
        return x if (self.low, self.span) == (0, 1) else (x - self.low) / self.span

    def inverse_transform(self, x: np.ndarray) -> np.ndarray:
        return x * self.span + self.low
