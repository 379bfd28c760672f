"""Infers the range of pixel values, and rejects samples that are clearly in another range.

Other data may have any range, so it is never rejected for its magnitude. Each sample is checked
independently of the others.
"""

from typing import Literal

import numpy as np

from tfcl.common.errors import UserError

# "levels" are pixels in [0, 255]; "fractions" are pixels in [0, 1] or standardized.
Units = Literal["levels", "fractions"]
_MAX_FRACTION = 8  # Standardized pixels stay below this, and even 4-bit levels exceed it.
_MIN_8_BIT_PEAK = 200  # From this maximum on, values are assumed to span the 8-bit range.
_MAX_LEVEL = 255
_MIN_FLAT_IMAGE_FEATURES = 64


def infer_units(rows: np.ndarray, is_image: bool) -> Units | None:
    """Infers the pixel range from the first task.

    Args:
        rows: [samples, features], the flattened samples.
        is_image: Whether they are images. Vectors have a range only if they are 8-bit pixels,
            possibly divided by 255.

    Returns:
        The units, or None if the values match no known range.
    """
    if not is_image and rows.shape[1] < _MIN_FLAT_IMAGE_FEATURES:
        return None
    minimum = float(rows.min())
    maximum = float(rows.max())
    subsample = rows[:: -(-len(rows) // 100)]  # At most 100 evenly spaced rows.
    if is_image and minimum < 0:
        return "fractions" if max(maximum, -minimum) < _MAX_FRACTION else None
    if minimum < 0:
        return None
    is_integral = bool(_find_integral_rows(subsample).all())
    if is_image:
        return infer_image_units(maximum, is_integral)
    if _MIN_8_BIT_PEAK <= maximum <= _MAX_LEVEL and is_integral:
        return "levels"
    levels = subsample * float(_MAX_LEVEL)
    is_divided_by_255 = np.allclose(levels, levels.round(), atol=1e-3) and not is_integral
    return "fractions" if maximum <= 1 and is_divided_by_255 else None


def infer_image_units(peak: float, is_integral: bool) -> Units | None:
    """Returns the units of images in [0, `peak`], or None for other data in an image's shape."""
    if 0 < peak <= 1:
        return "fractions"
    min_peak = _MAX_FRACTION if is_integral else _MIN_8_BIT_PEAK
    return "levels" if min_peak <= peak <= _MAX_LEVEL else None


def check_units(rows: np.ndarray, units: Units, is_image: bool) -> None:
    """Raises `UserError` if a row of [samples, features] is clearly not in `units`."""
    peaks = rows.max(axis=1)
    if units == "levels":
        # A dark image is valid input. One that spans [0, 1] with non-integer values is not.
        candidate_rows = np.flatnonzero((peaks > 0.5) & (peaks <= 1))
        invalid_rows = candidate_rows[~_find_integral_rows(rows[candidate_rows])]
        max_image_peak = 4 * _MAX_LEVEL
        expected_range = "pixels in [0, 255]"
    else:
        candidate_rows = np.flatnonzero(peaks >= 2 * _MAX_FRACTION)
        invalid_rows = candidate_rows[_find_integral_rows(rows[candidate_rows])]
        max_image_peak = 4 * _MAX_FRACTION
        expected_range = "normalized pixels, such as [0, 1]"
    if is_image:
        invalid_rows = np.union1d(invalid_rows, np.flatnonzero(peaks > max_image_peak))
    if len(invalid_rows):
        row = invalid_rows[0]
        raise UserError(
            f"Sample {row} has the maximum {peaks[row]:.3g}, but the model was fitted on "
            f"{expected_range}. Convert the samples to the same scale."
        )


def _find_integral_rows(rows: np.ndarray) -> np.ndarray:
    """Returns [samples] booleans: whether all values of a row are integers."""
    return (rows == np.trunc(rows)).all(axis=1)
