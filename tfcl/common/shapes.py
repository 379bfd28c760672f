"""Validation of stored arrays against the keys and shapes that a method expects."""

from collections.abc import Mapping
from typing import Any


class StateMismatchError(ValueError):
    """Stored arrays that do not match the method that they are loaded into."""


def check_shapes(expected_shapes: Mapping[str, tuple[int, ...]], arrays: Mapping[str, Any]) -> None:
    """Raises `StateMismatchError` unless `arrays` has exactly these keys and shapes."""
    if unmatched_keys := sorted(expected_shapes.keys() ^ arrays.keys()):
        key = unmatched_keys[0]
        raise StateMismatchError(f"{key} is {'missing' if key in expected_shapes else 'unknown'}")
    for key, expected_shape in expected_shapes.items():
        if (shape := tuple(arrays[key].shape)) != expected_shape:
            raise StateMismatchError(f"{key} has shape {shape}, not {expected_shape}")
