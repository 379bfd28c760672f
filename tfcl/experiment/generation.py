"""Metrics that compare a generative method's samples with real samples."""

from typing import Any

import numpy as np

from tfcl.common.batching import map_batches
from tfcl.data.arrays import is_bounded
from tfcl.methods.base import Generative
from tfcl.methods.interfaces import Autoencoding, BaseMethod

_CYCLE_COUNTS = (0, 1, 2, 5, 10, 20)
_PLOTTED_CYCLE_COUNTS = (0, 10, 20)
_MAX_SAMPLE_COUNT = 2000
_PLOTTED_SAMPLE_COUNT = 300
_STORED_ANGLE_COUNT = 101


def evaluate_generation(
    method: BaseMethod[Any], real: np.ndarray, include_latents: bool
) -> dict[str, Any]:
    """Returns the analyses of generated samples, for a task's entry in the results.

    Args:
        method: A fitted method.
        real: [samples, features], preprocessed test samples.
        include_latents: Whether to add "frechet" and "pca", each by number of cycles.

    Returns:
        The "precision" and "recall" curves. The result is empty if `method` is not generative,
        `real` has fewer than two rows, or the generated samples overflow.
    """
    if not isinstance(method, Generative) or len(real) < 2:
        return {}
    real = np.random.default_rng(0).permutation(real)[:_MAX_SAMPLE_COUNT]
    generated = np.asarray(method.sample(len(real), method.create_key(0)))
    # An undertrained model's cycles can overflow, which must not fail the run.
    if not is_bounded(generated):
        return {}
    precision, recall = compute_precision_recall(real, generated, angle_count=_STORED_ANGLE_COUNT)
    analyses = {"precision": precision.round(4).tolist(), "recall": recall.round(4).tolist()}
    if not include_latents:
        return analyses
    latents_by_cycles = {0: generated}  # A method without latents is evaluated on its samples.
    if isinstance(method, Autoencoding):
        latents_by_cycles = {}
        for cycle_count in _CYCLE_COUNTS:
            samples = method.sample_with_cycles(len(real), method.create_key(0), cycle_count)
            if is_bounded(latents := map_batches(method.compute_latents, samples)):
                latents_by_cycles[cycle_count] = latents
        real = map_batches(method.compute_latents, real)

    from sklearn.decomposition import PCA

    pca = PCA(min(2, *real.shape), random_state=0).fit(real)
    point_sets = {"real": real} | {
        f"{cycle_count} cycles": latents_by_cycles[cycle_count]
        for cycle_count in _PLOTTED_CYCLE_COUNTS
        if cycle_count in latents_by_cycles
    }
    return analyses | {
        "frechet": {
            str(cycle_count): compute_frechet_distance(real, latents)
            for cycle_count, latents in latents_by_cycles.items()
        },
        "pca": {
            name: pca.transform(points[:_PLOTTED_SAMPLE_COUNT]).astype(float).round(3).tolist()
            for name, points in point_sets.items()
        },
    }


def compute_frechet_distance(x1: np.ndarray, x2: np.ndarray) -> float:
    """Returns ‖m₁ − m₂‖² + tr(C₁ + C₂ − 2(C₁C₂)^½), for the means m and covariances C.

    Args:
        x1: [samples, features].
        x2: [samples, features]. The number of samples may differ from that of `x1`.
    """
    x1 = x1.astype(np.float64)
    x2 = x2.astype(np.float64)
    # With C = RᵀR, tr (C₁C₂)^½ is the nuclear norm of R₁R₂ᵀ, also for singular covariances.
    r1, r2 = (np.linalg.qr((x - x.mean(0)) / np.sqrt(len(x) - 1)).R for x in (x1, x2))
    traces = np.square(r1).sum() + np.square(r2).sum() - 2 * np.linalg.norm(r1 @ r2.T, "nuc")
    return float(np.square(x1.mean(0) - x2.mean(0)).sum() + traces)


def compute_precision_recall(
    real: np.ndarray,
    generated: np.ndarray,
    cluster_count: int = 20,
    repeat_count: int = 10,
    angle_count: int = 1001,
) -> np.ndarray:
    """Returns [2, angle_count], the precision and recall curves of Sajjadi et al. (2018).

    Args:
        real: [samples, features].
        generated: [samples, features].
        cluster_count: The number of k-means clusters of the union of both sets.
        repeat_count: The number of clusterings to average the curves over.
        angle_count: The number of points on each curve.
    """
    from sklearn.cluster import MiniBatchKMeans

    all_samples = np.concatenate([real, generated])
    curves = []
    for seed in range(repeat_count):
        # n_init=10 would take six times as long, and the repeats already average over starts.
        kmeans = MiniBatchKMeans(min(cluster_count, len(all_samples)), n_init=1, random_state=seed)
        real_histogram, generated_histogram = (
            np.bincount(cluster_ids, minlength=cluster_count) / len(cluster_ids)
            for cluster_ids in np.split(kmeans.fit_predict(all_samples), [len(real)])
        )
        curves.append(compute_histogram_curves(real_histogram, generated_histogram, angle_count))
    return np.mean(curves, axis=0)


def compute_histogram_curves(
    real: np.ndarray, generated: np.ndarray, angle_count: int
) -> np.ndarray:
    """Returns [2, angle_count]: the precision α(λ) = Σ min(λ·real, generated) and recall α(λ)/λ.

    Args:
        real: [clusters], a histogram that sums to 1.
        generated: [clusters], a histogram that sums to 1.
        angle_count: The number of slopes λ = tan θ, with θ evenly spaced in (0, π/2).
    """
    slopes = np.tan(np.linspace(1e-10, np.pi / 2 - 1e-10, angle_count))
    precision = np.minimum(slopes[:, None] * real, generated).sum(axis=1)
    return np.clip([precision, precision / slopes], 0, 1)
