"""Outliers, missing values, interactions, and columns that follow the task and not the class."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris, load_wine

from tfcl import Learner, UserError

WINE, WINE_LABELS = load_wine(return_X_y=True, as_frame=True)
IS_TRAINING = np.arange(len(WINE)) % 3 > 0


def fit_wine_by_class(change_rows):
    learner = Learner()
    for label in range(3):
        rows = IS_TRAINING & (label == WINE_LABELS)
        learner.partial_fit(change_rows(WINE[rows], label), WINE_LABELS[rows])
    return learner


def score_wine(learner, **columns):
    return learner.score(WINE[~IS_TRAINING].assign(**columns), WINE_LABELS[~IS_TRAINING])


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_sentinels_in_training_and_test_rows(convert, rng):
    x = WINE.to_numpy(copy=True)
    x[rng.random(x.shape) < 0.04] = -9999
    learner = Learner().fit(convert(x[IS_TRAINING]), WINE_LABELS[IS_TRAINING])
    assert learner.score(convert(x[~IS_TRAINING]), WINE_LABELS[~IS_TRAINING]) > 0.93


def test_outlier_that_the_label_ignores_is_still_atypical():
    learner = Learner().fit(WINE[IS_TRAINING], WINE_LABELS[IS_TRAINING])
    assert score_wine(learner, ash=1e7) > 0.9
    assert learner.outputs(WINE.assign(ash=1e7))["typicality"].max() < 0.01


@pytest.mark.parametrize("month", [3, 4])
def test_column_that_is_constant_in_each_task(month, caplog):
    assert (
        score_wine(fit_wine_by_class(lambda x, label: x.assign(month=label + 1)), month=month)
        > 0.93
    )
    assert "order of the rows or of the tasks: month" in caplog.text


def test_measurement_that_is_constant_in_one_task(rng):
    def add_month(x, label):
        return x.assign(month=7 if label == 2 else rng.integers(1, 13, len(x)))

    assert score_wine(fit_wine_by_class(add_month), month=7) > 0.93


def test_unsorted_times_that_advance_with_the_tasks(rng):
    def add_time(x, label):
        return x.assign(t=1.7e9 + 1e6 * (label + rng.random(len(x))))

    assert score_wine(fit_wine_by_class(add_time), t=1.704e9) > 0.93


@pytest.mark.parametrize("filled_labels", [(2,), (0,), (0, 1)])
def test_column_that_only_some_tasks_have(filled_labels, rng):
    def add_humidity(x, label):
        return x.assign(humidity=rng.normal(60, 5, len(x)) if label in filled_labels else np.nan)

    learner = fit_wine_by_class(add_humidity)
    assert min(score_wine(learner, humidity=value) for value in (62, np.nan)) > 0.93


def test_only_informative_column_is_used_though_it_counts_upwards(rng):
    x = pd.DataFrame({"amount": np.arange(60), "noise": rng.random(60)})
    assert Learner().fit(x, x["amount"] > 30).score(x, x["amount"] > 30) > 0.9


def test_missing_column_is_marginalized():
    x, y = load_iris(return_X_y=True, as_frame=True)
    learner = Learner().fit(x[::2], y[::2])
    assert learner.score(x[1::2].assign(**{"petal length (cm)": np.nan}), y[1::2]) > 0.9


def test_missingness_is_learned_where_it_tells_the_class(rng):
    y = rng.integers(2, size=600)
    x = pd.DataFrame({"income": np.where(y & (rng.random(600) < 0.9), np.nan, rng.random(600))})
    assert Learner().fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.9


def test_change_of_unit_is_reported(caplog):
    fit_wine_by_class(lambda x, label: x.assign(proline=x["proline"] / (1000 if label == 2 else 1)))
    assert "'proline' has values of about" in caplog.text


@pytest.mark.parametrize("task_count", [1, 3])
def test_interaction_of_a_category_and_a_skewed_number(task_count, rng):
    x = pd.DataFrame(rng.lognormal(0, 2, (2400, 5))).assign(plan=rng.choice(list("abcd"), 2400))
    y = np.asarray((x[0] > 1) ^ x["plan"].isin(["a", "c"]))
    learner = Learner()
    for rows in np.split(np.arange(1800), task_count):
        learner.partial_fit(x.iloc[rows], y[rows])
    assert learner.score(x[1800:], y[1800:]) > 0.9


def test_range_of_a_column_moves(rng):
    learner = Learner()
    for start in (0, 0, 10, 10, 10, 10):
        x = start + rng.random((150, 1))
        learner.partial_fit(x, x[:, 0] % 1 > 0.5)
    x = 10 + rng.random((300, 1))
    assert learner.score(x, x[:, 0] % 1 > 0.5) > 0.93


def test_narrow_table_goes_on_learning_without_a_column(rng):
    x = pd.DataFrame(rng.normal(size=(300, 3)))
    y = x[1] > 0
    learner = Learner().fit(x, y).drop_columns([0]).partial_fit(x[:1], y[:1])
    assert learner.remove(x[:1], y[:1]).score(x, y) > 0.95


def test_durations_are_numbers(rng):
    hours = rng.uniform(0, 100, 200)
    x = pd.DataFrame({"wait": pd.to_timedelta(hours, "h")})
    assert Learner().fit(x[:150], hours[:150] > 40).score(x[150:], hours[150:] > 40) > 0.9


def test_extreme_weights_are_learned_or_rejected():
    x = pd.DataFrame({"a": [1.0, 2, 3, 7, 8, 9]})
    learner = Learner().fit(x[:3], ["a"] * 3).partial_fit(x[3:], ["b"] * 3, sample_weight=1e-9)
    np.testing.assert_allclose(learner.predict_proba(x).sum(axis=1), 1, atol=1e-5)
    with pytest.raises(UserError, match="the limit is 1e\\+06 times"):
        learner.partial_fit(x, list("aaabbb"), sample_weight=1e30)
    learner.partial_fit(x, list("aaabbb"), sample_weight=1e5)
    assert learner.predict(x).tolist() == list("aaabbb")


def test_column_that_never_varies_is_not_reported_as_following_the_tasks(caplog):
    fit_wine_by_class(lambda rows, _: rows.assign(year=2020, site="north"))
    assert "Ignored" not in caplog.text


@pytest.mark.parametrize(("labels", "are_knots_kept"), [([2, 3], True), ([0, 1], False)])
def test_coarse_knots_are_refined_only_by_a_task_with_all_classes(labels, are_knots_kept, rng):
    learner = Learner().fit(rng.normal(size=(40, 100)), [0, 1] * 20)
    knots = learner.method_.state.columns.basis.knots
    learner.partial_fit(rng.normal(size=(100, 100)), labels * 50)
    assert np.array_equal(learner.method_.state.columns.basis.knots, knots) == are_knots_kept
