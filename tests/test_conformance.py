"""Runs the conformance suite on every registered method, and compares regularisers with `sft`."""

import numpy as np
import pytest

from tests.helpers import SMALL, SMALL_OPTIONS, create_blobs
from tfcl import Learner
from tfcl.methods import METHODS
from tfcl.testing import CHECKS, FIRST_LABELS, SECOND_LABELS, MethodFixture

FORGETFUL_METHODS = {"sft", "agem", "ewc", "si", "lwf"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in METHODS],
)
def method_fixture(request, tmp_path_factory):
    name = request.param
    return MethodFixture(
        name,
        tmp_path_factory.mktemp(name),
        name in FORGETFUL_METHODS,
        **SMALL_OPTIONS.get(name, {}),
    )


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_method_passes_conformance_check(method_fixture, check):
    check(method_fixture)


@pytest.mark.parametrize(("unit_range", "max_accuracy"), [(True, 0.3), (None, 0.6)])
def test_sft_forgets_the_first_task(unit_range, max_accuracy, tmp_path):
    """Negative control: a retention check is meaningful only if these tasks cause forgetting."""
    method_fixture = MethodFixture("sft", tmp_path, unit_range=unit_range, **SMALL_OPTIONS["sft"])
    first_task_samples = create_blobs(FIRST_LABELS, seed=1)
    assert Learner.load(tmp_path / "first").score(*first_task_samples) > 0.85
    assert method_fixture.learner.score(*create_blobs(SECOND_LABELS, seed=1)) > 0.85
    assert method_fixture.learner.score(*first_task_samples) < max_accuracy


def test_regularisers_reduce_logit_drift_relative_to_fine_tuning():
    def measure_drift(name, **options):
        """Returns the L2 change in the first task's log-odds on [first, second] task samples."""
        learner = Learner(name, **SMALL, **options)
        log_odds = []
        for labels in (FIRST_LABELS, SECOND_LABELS):
            x, y = create_blobs(labels)
            # Label noise keeps the softmax unsaturated; otherwise the Fisher information is 0.
            y[::10] = y[::10][::-1].copy()
            method = learner.partial_fit(x, y).method_
            logits = method.logits(
                learner.transform(create_blobs(FIRST_LABELS + SECOND_LABELS)[0])
            ).numpy()
            log_odds.append(logits[:, 0] - logits[:, 1])
        assert learner.score(*create_blobs(SECOND_LABELS)) > 0.85
        return np.linalg.norm((log_odds[1] - log_odds[0]).reshape(2, -1), axis=1)

    first_task_drift, second_task_drift = measure_drift(
        "sft", first_learning_rate=SMALL["learning_rate"]
    )
    assert measure_drift("ewc", strength=1e4)[0] < 0.7 * first_task_drift
    assert measure_drift("si")[0] < 0.7 * first_task_drift
    assert measure_drift("lwf")[1] < 0.7 * second_task_drift
