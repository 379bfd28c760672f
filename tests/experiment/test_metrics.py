import numpy as np
import pytest
import scipy.linalg

from tests.helpers import create_method
from tfcl.experiment.generation import (
    compute_frechet_distance,
    compute_histogram_curves,
    compute_precision_recall,
    evaluate_generation,
)
from tfcl.experiment.metrics import summarize_matrix
from tfcl.statistics.probability_metrics import compute_calibration_error
from tfcl.training.keys import create_key


def test_summarize_matrix_matches_expected_values():
    assert summarize_matrix([[0.9], [0.95, 0.8], [0.5, 0.6, 0.7]], [20, 10, 10]) == pytest.approx(
        {
            "final_accuracy": 0.575,
            "forgetting": 0.325,
            "backward_transfer": -0.3,
            "average_incremental_accuracy": (0.9 + 0.9 + 0.575) / 3,
            "average_incremental_task_accuracy": (0.9 + 0.875 + 0.6) / 3,
        }
    )


def test_single_task_has_zero_forgetting():
    assert summarize_matrix([[0.8]], [5])["forgetting"] == 0


def test_calibration_error_weights_bins_by_sample_count():
    confidences = np.array([1, 1, 0.5, 0.5])
    is_correct = np.array([True, False, True, False])
    assert compute_calibration_error(confidences, is_correct) == pytest.approx(0.25)


def test_frechet_distance_matches_sqrtm_formula(rng):
    x1 = rng.normal(size=(50, 4))
    x2 = rng.normal(1, 2, (70, 4))
    c1 = np.cov(x1.T)
    c2 = np.cov(x2.T)
    expected = np.square(x1.mean(0) - x2.mean(0)).sum() + np.trace(
        c1 + c2 - 2 * scipy.linalg.sqrtm(c1 @ c2)
    )
    assert compute_frechet_distance(x1, x2) == pytest.approx(expected.real)
    assert compute_frechet_distance(x1[:3], x1[:3] + 1) == pytest.approx(4)


def test_dropped_mode_halves_recall_and_preserves_precision(rng):
    curves = compute_histogram_curves(np.array([0.5, 0.5]), np.array([1, 0]), 1001)
    assert curves.max(axis=1) == pytest.approx([1, 0.5])
    real = rng.normal(size=(400, 2)) + 50 * (np.arange(400) % 2)[:, None]
    curves = compute_precision_recall(real, rng.normal(size=(400, 2)), repeat_count=2)
    assert curves.max(axis=1) == pytest.approx([1, 0.5], abs=0.05)


def test_large_log_variance_is_clipped(rng):
    method = create_method("ltp", known=(0, 2), hidden=(6,), latent=2, reconstruction="squared")
    method.vae.head.spread.kernel.assign(np.full((6, 2), 1e4))
    method.vae.encoder.layers[0].bias.assign(np.ones(6))
    assert method.vae.encode(np.float32(rng.random((3, 6))))[0].log_variance.numpy().max() == 5
    assert np.isfinite(method.sample(20, create_key(0))).all()


def test_analyses_skip_overflowing_cycle_counts(rng):
    method = create_method(
        "bir", known=(0, 2), hidden=(6,), latent=2, reconstruction="squared", gating=0
    )
    method.vae.head.mean.kernel.assign(np.full((6, 2), 1e9))
    method.vae.decoder["0"].kernel.assign(np.ones((2, 6)))
    method.vae.output.kernel.assign(np.ones((6, 6)))
    method.vae.encoder.layers[0].kernel.assign(np.ones((6, 6)))
    method.vae.encoder.layers[0].bias.assign(np.ones(6))
    analyses = evaluate_generation(method, np.float32(rng.random((30, 6))), include_latents=True)
    assert list(analyses["frechet"]) == ["0"]
    assert np.isfinite(analyses["frechet"]["0"])
