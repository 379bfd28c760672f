"""Typed, frozen options. Flags, help, validation and saved settings all derive from them."""

import dataclasses
import hashlib
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tfcl.common.errors import UserError, format_suggestion


class OptionError(UserError):
    """An invalid option value. `name` is a separate attribute, so a command can show its flag."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name
        self.problem = problem


def option(
    default: Any,
    help: str,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    above: float = -math.inf,
    choices: tuple[str, ...] = (),
    repeated: bool = False,
) -> Any:
    """Returns a field of an `Options` subclass.

    Args:
        default: The default value.
        help: The help text of the flag.
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        above: The exclusive lower bound.
        choices: The valid values of a string. If empty, any string is valid.
        repeated: Whether the flag collects the values of all its occurrences, not only the last.
    """
    constraints = {
        "low": low,
        "high": high,
        "above": above,
        "choices": choices,
        "repeated": repeated,
    }
    return dataclasses.field(default=default, metadata={"help": help, **constraints})


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """Subclasses are frozen dataclasses that validate their values and parse strings.

    A subclass changes an inherited default with a plain `name: type = value`.
    """

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        inherited_fields = getattr(cls, "__dataclass_fields__", {})
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        for field in dataclasses.fields(cls):
            field.metadata = (
                field.metadata or inherited_fields.get(field.name, option(None, "")).metadata
            )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _parse_value(getattr(self, field.name), field.type, field)
            object.__setattr__(self, field.name, value)

    @classmethod
    def get_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() - set(cls.get_names()):
            valid_names = cls.get_names()
            raise OptionError(
                name,
                f"is not an option; choose from {', '.join(valid_names)}."
                + format_suggestion(name, valid_names),
            )
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Returns the values as JSON types, with lists for tuples."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
        }

    def get_non_defaults(self) -> dict[str, Any]:
        """Returns the items of `to_dict` that differ from the defaults."""
        values = self.to_dict()
        return {
            field.name: values[field.name]
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        }


def compute_digest(content: Any) -> str:
    """Returns the hexadecimal SHA-256 of JSON-serializable `content`, ignoring key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def format_value(value: Any) -> str:
    """Returns `value` in command-line syntax."""
    if isinstance(value, tuple | list):
        return ",".join(map(format_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


_BOOLEAN_STRINGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
_ACCEPTED_TYPES: dict[type, Any] = {
    bool: (bool, np.bool_),
    int: numbers.Integral,
    float: numbers.Real,
    str: os.PathLike,
}


def _parse_value(value: Any, value_type: Any, field: dataclasses.Field[Any]) -> Any:
    """Returns `value` converted to `value_type` and validated against the field's constraints."""
    if isinstance(value_type, types.UnionType):  # T | None
        return None if value in (None, "") else _parse_value(value, value_type.__args__[0], field)
    if typing.get_origin(value_type) is tuple:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        items = value if isinstance(value, tuple | list | np.ndarray) else [value]
        return tuple(_parse_value(item, value_type.__args__[0], field) for item in items)

    def create_error(expected: str) -> OptionError:
        return OptionError(field.name, f"must be {expected}, but is {value!r}.")

    if not isinstance(value, (str, _ACCEPTED_TYPES[value_type])):
        raise create_error(_TYPE_DESCRIPTIONS[value_type])
    try:
        value = _BOOLEAN_STRINGS[str(value).lower()] if value_type is bool else value_type(value)
    except KeyError, ValueError:
        raise create_error(_TYPE_DESCRIPTIONS[value_type]) from None

    constraints = field.metadata
    if constraints["choices"] and value not in constraints["choices"]:
        raise create_error(f"one of {', '.join(constraints['choices'])}")
    if value_type is float and not math.isfinite(value):
        raise create_error("a finite number")
    if value_type in (int, float):
        if value < constraints["low"]:
            raise create_error(f"at least {constraints['low']}")
        if value <= constraints["above"]:
            raise create_error(f"above {constraints['above']}")
        if value > constraints["high"]:
            raise create_error(f"at most {constraints['high']}")
    return value
