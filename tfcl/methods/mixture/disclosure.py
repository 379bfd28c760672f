"""Keeps the mixture from storing a class of one or two samples as it is."""

import zlib

import numpy as np

from tfcl.backend import numpy_backend
from tfcl.backend.transforms import apply_signed_power
from tfcl.methods.mixture.estimator import MixtureEstimator
from tfcl.methods.mixture.state import MixtureState
from tfcl.methods.task import Task
from tfcl.statistics.clustering import MIN_PRIVATE_SAMPLES
from tfcl.statistics.components import count_samples

_NOISE_WITHIN_CLASSES = 0.2  # In standard deviations.
_NOISE_BETWEEN_CLASSES = 0.05
_NOISE_OF_MAGNITUDE = 0.002
_PIXEL_NOISE = 0.04
_MAX_REFERENCE_CLASSES = 20


def blur_small_classes(task: Task, state: MixtureState, estimator: MixtureEstimator) -> np.ndarray:
    """Returns `task.x`, with noise in the rows of each class that still has under three samples.

    Such a class's moments are its samples. `state` has all of the task's classes.
    """
    class_ids, indices, counts = np.unique(task.y, return_inverse=True, return_counts=True)
    totals = counts + [count_samples(state.classes[class_id]) for class_id in class_ids]
    rows = np.flatnonzero((totals < MIN_PRIVATE_SAMPLES - 0.5)[indices])
    if not len(rows):
        return task.x
    features = (
        np.arange(task.x.shape[1]) if not state.columns else state.columns.schema.numeric_columns
    )
    values = task.x[np.ix_(rows, features)]
    # The samples are the seed, so a run is reproducible but the noise is not without them.
    noise = np.random.default_rng(zlib.crc32(values.tobytes())).standard_normal(values.shape)
    x = task.x.copy()
    if estimator.clustering.has_uniform_units:  # The power would magnify noise in dark pixels.
        noisy = estimator.apply_power(values) + _PIXEL_NOISE * noise
        x[rows] = apply_signed_power(noisy, 1 / estimator.power, numpy_backend)
        return x
    x[np.ix_(rows, features)] += noise * _estimate_noise_scales(
        task, state, features, estimator.power
    )
    return x


@np.errstate(invalid="ignore", divide="ignore")
def _estimate_noise_scales(
    task: Task, state: MixtureState, features: np.ndarray, power: float
) -> np.ndarray:
    """Returns [features], from the first of these that is not zero: the spread within classes, that
    of the class means, and the magnitude of the values.
    """
    squares = np.zeros(len(features))
    residual_dof = 0.0
    means = []
    if power == 1:  # Otherwise the components are in other units.
        for components in filter(None, state.classes[:_MAX_REFERENCE_CLASSES]):
            squares += sum(c.sum_squared_deviations[: len(features)] for c in components)
            residual_dof += count_samples(components) - len(components)
            means.append(components[0].mean[: len(features)])
    for _, indices in task.group_by_class()[:_MAX_REFERENCE_CLASSES]:
        values = task.x[np.ix_(indices[:200], features)].astype(float)
        means.append(np.nansum(values, axis=0) / np.count_nonzero(~np.isnan(values), axis=0))
        squares += np.nansum(np.square(values - means[-1]), axis=0)
        residual_dof += len(values) - 1
    class_means = np.nan_to_num(means)
    scales = _NOISE_WITHIN_CLASSES * np.sqrt(squares / max(residual_dof, 1))
    if not scales.any():
        scales = _NOISE_BETWEEN_CLASSES * class_means.std(axis=0)
    return scales if scales.any() else _NOISE_OF_MAGNITUDE * np.abs(class_means[-1])
