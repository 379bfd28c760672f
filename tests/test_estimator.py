"""`Learner` in scikit-learn's tools, and in threads."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.helpers import create_blobs
from tfcl import Learner, UserError

DIFFERENT_MESSAGE = "The input is rejected with another message; see test_learner.py."
RANDOM_HOLDOUT = "A row and its repetitions fall into different holdouts; see test_calibration.py."
EXPECTED_FAILURES = {
    "check_do_not_raise_errors_in_init_or_set_params": "The constructor validates the settings.",
    "check_supervised_y_2d": "A column of labels is documented input, so there is no warning.",
    "check_dtype_object": "It expects TypeError for a non-numeric object, not UserError.",
    "check_n_features_in_after_fitting": DIFFERENT_MESSAGE,
    "check_sample_weight_equivalence_on_dense_data": RANDOM_HOLDOUT,
    "check_sample_weight_equivalence_on_sparse_data": RANDOM_HOLDOUT,
    "check_complex_data": DIFFERENT_MESSAGE,
    "check_estimators_empty_data_messages": DIFFERENT_MESSAGE,
}


@parametrize_with_checks([Learner()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_parameters_are_stored_unchanged_and_support_grid_search():
    learner = Learner("slda", shrinkage="0.5")
    assert clone(learner).get_params() == {"method": "slda", "extractor": None, "shrinkage": "0.5"}
    grid = [{"learner__rank": [1, 4]}, {"learner__method": ["slda"], "learner__shrinkage": [0.1]}]
    search = GridSearchCV(
        make_pipeline(StandardScaler(), Learner()), grid, cv=2, error_score="raise"
    )
    assert search.fit(*create_blobs("abc")).score(*create_blobs("abc", seed=1)) == 1


def test_fit_resets_and_partial_fit_rejects_changed_parameters():
    learner = Learner("slda")
    with pytest.raises(NotFittedError):
        learner.predict(np.eye(2))
    learner.fit(*create_blobs([0, 1])).fit(*create_blobs([5], size=3))
    assert learner.classes_.tolist() == [5]
    with pytest.raises(UserError, match="parameters have changed"):
        learner.set_params(shrinkage=0.5).partial_fit(*create_blobs([6], size=3))


def test_declared_classes_have_probability_columns_in_python_and_in_the_export(tmp_path):
    x, y = create_blobs(["b", "d"])
    Learner("slda").partial_fit(x, y, classes=list("abcd")).save(tmp_path / "model")
    learner = Learner.load(tmp_path / "model")
    learner.export(tmp_path / "served")
    model = tf.saved_model.load(tmp_path / "served")
    outputs = model.serve(x)
    for probabilities in (learner.predict_proba(x), outputs["probabilities"].numpy()):
        assert probabilities.sum(axis=0).round().tolist() == [0, 40, 0, 40]
    assert (
        learner.predict(x).tolist() == outputs["label"].numpy().astype(str).tolist() == y.tolist()
    )
    assert learner.partial_fit(*create_blobs(["a"])).score(*create_blobs(["a", "b"])) == 1
    with pytest.raises(UserError, match="'e', which `classes` lacks"):
        learner.partial_fit(*create_blobs(["e"]), classes=list("abcd"))


@pytest.mark.parametrize("copy_learner", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_with_an_extractor_is_independent(copy_learner, tmp_path):
    model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(8)])
    Learner(extractor=model).fit(*create_blobs([0, 1])).save(tmp_path / "model")
    learner = Learner.load(tmp_path / "model")
    learner_copy = copy_learner(learner).partial_fit(*create_blobs([2]))
    assert (len(learner.classes_), learner_copy.score(*create_blobs([0, 1, 2], seed=1))) == (2, 1)
    x, y = create_blobs([7])
    np.testing.assert_array_equal(clone(learner).fit(x, y).transform(x), learner.transform(x))


@pytest.mark.parametrize("name", ["mixture", "slda"])
def test_prediction_is_thread_safe_during_training(name):
    learner = Learner(name).fit(*create_blobs([0, 1]))
    stop_event = threading.Event()
    x, y = create_blobs([0, 1], seed=1)

    def poll_min_score():
        scores = [learner.score(x, y)]
        while not stop_event.wait(0.001):
            scores.append(learner.score(x, y))
        return min(scores)

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(poll_min_score) for _ in range(2)]
        try:
            for label in range(2, 20):
                learner.partial_fit(*create_blobs([label]))
        finally:
            stop_event.set()
    assert [reader.result() for reader in readers] == [1, 1]
    assert learner.score(*create_blobs(range(20), seed=1)) > 0.99
