"""The components of all classes as the flat arrays that they are stored as."""

from collections.abc import Mapping, Sequence

import numpy as np

from tfcl.common.shapes import StateMismatchError, check_shapes
from tfcl.statistics.components import Component, Components

_MOMENT_KEYS = ("means", "squares", "fourths")
COMPONENT_KEYS = ("sizes", "ranks", "counts", *_MOMENT_KEYS, "factors")


def pack_components(classes: Sequence[Components]) -> dict[str, np.ndarray]:
    components = (component for components in classes for component in components)
    counts, *moments, factors = zip(*components, strict=True)
    return {
        "sizes": np.array(list(map(len, classes))),
        "ranks": np.array(list(map(len, factors))),
        "counts": np.array(counts, float),
        **dict(zip(_MOMENT_KEYS, map(np.array, moments), strict=True)),
        "factors": np.concatenate(factors),
    }


def unpack_components(
    arrays: Mapping[str, np.ndarray], feature_count: int, max_rank: int
) -> list[Components]:
    """Inverts `pack_components`, or raises `StateMismatchError`. Other keys are ignored."""
    class_sizes, ranks = (arrays.get(key, np.zeros(0, int)) for key in ("sizes", "ranks"))
    component_count = int(class_sizes.sum())
    expected_shapes = {
        "sizes": (class_sizes.size,),
        "ranks": (component_count,),
        "counts": (component_count,),
        "factors": (int(ranks.sum()), feature_count),
        **dict.fromkeys(_MOMENT_KEYS, (component_count, feature_count)),
    }
    check_shapes(expected_shapes, {key: arrays[key] for key in COMPONENT_KEYS if key in arrays})
    if ranks.max() > max_rank:
        raise StateMismatchError(f"a component has more than {max_rank} directions")
    factors = np.split(arrays["factors"], np.cumsum(ranks)[:-1])
    moments = (arrays[key] for key in _MOMENT_KEYS)
    components = list(map(Component, arrays["counts"].tolist(), *moments, factors, strict=True))
    return [
        tuple(components[end - size : end])
        for size, end in zip(class_sizes, np.cumsum(class_sizes), strict=True)
    ]
