"""Class priors, sample weights, measured calibration and drift."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy.special import expit

from tests.helpers import create_blobs
from tfcl import Learner, UserError


def create_loans(row_count, rng, sign=1):
    """Returns rows, labels of which about 15% are true, and their true probabilities."""
    x = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    probabilities = expit(sign * (1.5 * x["a"] + x["b"]).to_numpy() - 2.5)
    return x, rng.random(row_count) < probabilities, probabilities


@pytest.mark.parametrize("arrival", ["whole", "by class", "in small tasks"])
def test_probabilities_are_near_the_true_ones(arrival, rng):
    x, y, _ = create_loans(1500, rng)
    tasks = {
        "whole": [np.arange(1500)],
        "by class": [np.flatnonzero(~y), np.flatnonzero(y)],
        "in small tasks": np.split(np.arange(1500), 30),
    }
    learner = Learner()
    for rows in tasks[arrival]:
        learner.partial_fit(x.iloc[rows], y[rows])
    x, _, expected = create_loans(1000, rng)
    assert np.abs(learner.predict_proba(x)[:, 1] - expected).mean() < 0.05


def test_prior_is_empirical_for_tables_and_uniform_for_arrays(rng):
    x = rng.normal(size=(500, 2))
    y = np.arange(500) < 50
    for samples, class_prior, expected in [
        (pd.DataFrame(x), "auto", 0.1),
        (pd.DataFrame(x), "uniform", 0.5),
        (x, "auto", 0.5),
        (x, "empirical", 0.1),
    ]:
        probabilities = Learner(class_prior=class_prior).fit(samples, y).predict_proba(-samples)
        assert probabilities[:, 1].mean() == pytest.approx(expected, abs=0.06)


def test_given_prior_multiplies_the_odds_and_follows_edits(tmp_path):
    x, y = create_blobs("ab", size=300)
    x_test = (x[:5] + x[-5:]) / 2
    uniform = Learner().fit(x, y).predict_proba(x_test) * [0.9, 0.1]
    learner = Learner(class_prior={"a": 0.9, "b": 0.1}).fit(x, y).relabel({"b": "z"})
    learner.save(tmp_path / "model")
    Learner.load(tmp_path / "model").export(tmp_path / "served")
    exported = tf.saved_model.load(tmp_path / "served")
    served = exported.serve(x_test)["probabilities"]
    for actual in (learner.predict_proba(x_test), served):
        np.testing.assert_allclose(actual, uniform / uniform.sum(axis=1, keepdims=True), atol=1e-4)
    with pytest.raises(UserError, match="no probability for the label 'c'"):
        learner.partial_fit(*create_blobs("c", size=300))


@pytest.mark.parametrize("class_prior", ["balanced", {"a": -1}, {"a": 0}, "[1]"])
def test_invalid_prior_is_rejected(class_prior):
    with pytest.raises(UserError, match="class_prior must be"):
        Learner(class_prior=class_prior)


def test_weights_count_like_repeated_rows_at_any_scale(rng):
    x, y, _ = create_loans(600, rng)
    weights = np.where(y & (x["c"] > 0), 6, 1) * (np.arange(600) >= 20)
    x_test = create_loans(300, rng)[0]
    repeated = Learner().fit(
        x.loc[x.index.repeat(weights)].reset_index(drop=True), y.repeat(weights)
    )
    weighted, scaled = (Learner().fit(x, y, scale * weights) for scale in (1, 1024))
    means = [
        np.average([c.mean for c in cs], 0, [c.sample_count for c in cs])
        for cs in (learner.method_.state.classes[1] for learner in (weighted, repeated))
    ]
    np.testing.assert_allclose(*means, atol=1e-6)
    np.testing.assert_allclose(
        weighted.predict_proba(x_test), scaled.predict_proba(x_test), atol=1e-6
    )
    positives = weighted.predict_proba(x_test)[:, 1]
    assert positives[x_test["c"] > 0].mean() > 1.5 * positives[x_test["c"] < 0].mean()


@pytest.mark.parametrize(
    ("method", "weights", "message"),
    [
        ("mixture", [1, -1], "is -1.0 for sample 1"),
        ("mixture", [0, 0], "zero for every sample"),
        ("mixture", [1], "has shape"),
        ("slda", [1, 2], "slda takes no sample weights"),
    ],
)
def test_invalid_weights_are_rejected(method, weights, message):
    with pytest.raises(UserError, match=message):
        Learner(method).fit(np.eye(2), [0, 1], sample_weight=weights)


@pytest.mark.parametrize(("task_size", "task_count"), [(100, 12), (1500, 1)])
def test_reversed_concept_is_followed(task_size, task_count, rng):
    learner = Learner().fit(*create_loans(4000, rng)[:2])
    for _ in range(task_count):
        learner.partial_fit(*create_loans(task_size, rng, sign=-1)[:2])
    x, y, _ = create_loans(1000, rng, sign=-1)
    assert learner.evaluate(x, y)["auroc"] > 0.82


def test_class_without_new_rows_does_not_fade():
    def create_table(labels, seed):
        x, y = create_blobs(labels, 100, size=3, seed=seed)
        return pd.DataFrame(x), y

    learner = Learner().fit(*create_table("abc", 0))
    for seed in range(1, 20):
        learner.partial_fit(*create_table("ab" if seed < 10 else "a", seed))
    assert (
        min(row["recall"] for row in learner.evaluate(*create_table("abc", 99))["classes"]) > 0.95
    )
