"""An object's variables by stored key, for saving, copying and enlarging them."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfcl.common.errors import UserError
from tfcl.common.shapes import check_shapes
from tfcl.options import Options

_CONSTANT_TYPES = (type(None), str, numbers.Number, Options)


class Stateful:
    """An object whose public attributes are part of its owner's state."""

    def declare_state(self) -> dict[str, Any]:
        """Returns variables, layers and containers of them under the keys to store them by.

        A public attribute that is not declared is stored under its attribute name.
        """
        return {}


class PerClass(keras.Variable):
    """A zero-initialized variable with one entry per class along `class_axis`."""

    def __init__(self, *shape: int, class_axis: int = 0, dtype: str = "float32") -> None:
        super().__init__("zeros", shape, dtype, trainable=False)
        self.class_axis = class_axis

    def add_classes(self, other: PerClass, targets: np.ndarray) -> None:
        """Adds `other`'s entry k to entry `targets[k]`, or skips it if that is −1."""
        total = np.array(self.numpy())
        target_entries = np.moveaxis(total, self.class_axis, 0)
        source_entries = np.moveaxis(other.numpy(), self.class_axis, 0)
        for source_id in np.flatnonzero(targets >= 0):
            target_entries[targets[source_id]] += source_entries[source_id]
        self.assign(total)


class UntrackedStateError(UserError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(
            f"The method's attribute {key} {problem}, so it could not be saved or rolled back. "
            "Store it in a keras.Variable that `build` creates or, if it can be derived again, "
            "start its name with an underscore."
        )


def create_zeros(*shape: int, dtype: str = "float32") -> keras.Variable:
    """Returns a non-trainable variable."""
    return keras.Variable("zeros", shape, dtype, trainable=False)


def collect_state(owner: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the variables and constants in `owner`, each by its dot-separated path.

    Args:
        owner: A variable, constant, layer, `Stateful` object, or dictionary or sequence of those.
        prefix: The path of `owner`.

    Raises:
        UntrackedStateError: If `owner` contains a value of any other type.
    """
    if isinstance(owner, (keras.Variable, *_CONSTANT_TYPES)):
        return {prefix: owner}
    if isinstance(owner, keras.Layer):
        children = _get_layer_weights(owner)
    elif isinstance(owner, dict):
        children = owner
    elif isinstance(owner, list | tuple):
        children = {str(index): child for index, child in enumerate(owner)}
    elif isinstance(owner, Stateful):
        children = _get_attributes(owner)
    else:
        raise UntrackedStateError(prefix, f"is a {type(owner).__name__}")
    return {
        path: value
        for key, child in children.items()
        for path, value in collect_state(child, f"{prefix}.{key}".lstrip(".")).items()
    }


def _get_attributes(owner: Stateful) -> dict[str, Any]:
    declared = owner.declare_state()
    declared_ids = set(map(id, declared.values()))

    def is_declared(value: Any) -> bool:
        weights = value.weights if isinstance(value, keras.Layer) else ()
        return id(value) in declared_ids or bool(weights and declared_ids >= set(map(id, weights)))

    attributes = {
        name: value
        for name, value in vars(owner).items()
        if not name.startswith("_") and not is_declared(value)
    }
    return declared | attributes


def _get_layer_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Keys each weight as "LAYER.WEIGHT" or, if those keys are not stable, as "INDEX.WEIGHT".

    They are not stable if nested layers share a name, or if Keras generated a layer's name: its
    numeric suffix depends on how many layers the process has created.
    """
    weights = [weight for weight in layer.weights if not weight.name.startswith("_")]
    by_name = {".".join(weight.path.split("/")[-2:]): weight for weight in weights}
    owner_names = {key.partition(".")[0] for key in by_name}
    has_generated_names = any(
        sublayer.name in owner_names and _has_generated_name(sublayer)
        for sublayer in layer._flatten_layers()
    )
    if len(by_name) == len(weights) and not has_generated_names:
        return by_name
    # A weight's name may also be generated, so its numeric suffix is removed.
    return {f"{i}.{re.sub(r'_\d+$', '', weight.name)}": weight for i, weight in enumerate(weights)}


def _has_generated_name(layer: keras.Layer) -> bool:
    """Keras generates the class name in snake case, with a suffix from the second layer on."""
    return re.sub(r"_\d+$|_", "", layer.name) == type(layer).__name__.replace("_", "").lower()


def collect_variables(owner: Any) -> dict[str, keras.Variable]:
    """Returns the variables among `collect_state(owner)`."""
    state = collect_state(owner)
    return {key: value for key, value in state.items() if isinstance(value, keras.Variable)}


def collect_trainable_variables(owner: Any) -> dict[str, keras.Variable]:
    return {key: value for key, value in collect_variables(owner).items() if value.trainable}


def list_layers(owner: Any) -> list[keras.Layer]:
    """Returns the layers in `owner` at any depth. See `collect_state` for its types."""
    if isinstance(owner, keras.Layer):
        return owner._flatten_layers()
    children = _get_attributes(owner) if isinstance(owner, Stateful) else owner
    children = children.values() if isinstance(children, dict) else children
    is_container = isinstance(owner, Stateful | dict | list | tuple)
    return [layer for child in children for layer in list_layers(child)] if is_container else []


def check_state_is_tracked(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """Raises `UntrackedStateError` unless two results of `collect_state` have the same objects."""
    for key in sorted(before.keys() | after.keys()):
        if key not in before or key not in after or before[key] is not after[key]:
            raise UntrackedStateError(key, "was set after `build`")


def assign_variables(variables: Mapping[str, keras.Variable], values: Mapping[str, Any]) -> None:
    """Assigns every variable, or raises `StateMismatchError` and assigns none."""
    check_shapes({key: tuple(variable.shape) for key, variable in variables.items()}, values)
    for key, variable in variables.items():
        variable.assign(values[key])


def copy_weights(source: Any, target: Any) -> None:
    assign_variables(collect_variables(target), collect_variables(source))


def copy_into_larger(source: Any, target: Any) -> None:
    """Copies each variable of `source` into the leading slice of its counterpart in `target`."""
    source_variables = collect_variables(source)
    for key, variable in collect_variables(target).items():
        value = np.array(variable.numpy())
        value[tuple(map(slice, source_variables[key].shape))] = source_variables[key].numpy()
        variable.assign(value)
