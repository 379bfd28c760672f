"""Removing samples, alone and in any order with the other edits."""

import collections

import numpy as np
import pandas as pd
import pytest

from tests.helpers import SMALL, create_blobs, write_images
from tfcl import Learner, UserError
from tfcl.statistics.components import pool_moments

EXACT_METHODS = {"ncm": {}, "slda": {}, "fecam": {}, "ranpac": {"projections": 64, "ridge": 100}}


@pytest.mark.parametrize("name", EXACT_METHODS)
def test_removal_is_exact_for_additive_statistics(name):
    x, y = create_blobs("abc")
    wrong_x, true_y = create_blobs("abc", 10, seed=1)
    wrong_y = np.roll(true_y, 10)
    expected = Learner(name, **EXACT_METHODS[name]).fit(x, y)
    learner = Learner(name, **EXACT_METHODS[name]).fit(
        np.vstack([x, wrong_x]), np.append(y, wrong_y)
    )
    learner.remove(wrong_x, wrong_y)
    np.testing.assert_allclose(
        learner.predict_proba(x / 2), expected.predict_proba(x / 2), atol=2e-3
    )
    assert learner.tasks[0]["counts"] == [40, 40, 40]


@pytest.mark.parametrize("shape", [(64,), (8, 8)])
def test_mixture_recovers_from_wrong_labels(shape, digits, rng):
    x = digits.train.x.reshape(-1, *shape)[:900]
    y = digits.train.y[:900].copy()
    y[600:] = (y[600:] + rng.integers(1, 10, 300)) % 10
    test = digits.test.x.reshape(-1, *shape), digits.test.y
    learner = Learner().fit(x, y).remove(x[600:], y[600:])
    assert learner.score(*test) > Learner().fit(x[:600], y[:600]).score(*test) - 0.02


@pytest.mark.parametrize("name", ["mixture", "slda", "fecam"])
def test_samples_that_were_never_learned_are_rejected(name):
    x, y = create_blobs("abc")
    learner = Learner(name).fit(x, y)
    expected = learner.predict_proba(x)
    for rows, labels, message in [
        (x[:10], ["b"] * 10, "cannot all have been learned"),
        (x[:41], ["a"] * 41, "the model has 40"),
        (x[:1], ["z"], "the model has 0"),
        (x, y, "remove every sample"),
    ]:
        with pytest.raises(UserError, match=message):
            learner.remove(rows, labels)
    np.testing.assert_array_equal(learner.predict_proba(x), expected)
    with pytest.raises(UserError, match="removed these samples already"):
        learner.remove(x[:6], y[:6]).remove(x[:6], y[:6])


def test_image_is_removed_only_from_its_class_and_only_once(tmp_path):
    paths = sorted(write_images(tmp_path, {"a": (200, 9, 9), "b": (9, 9, 200)}).rglob("*.png"))
    learner = Learner().fit(paths, [path.parent.name for path in paths])
    learner.remove(paths[:1], ["a"])
    for path, label in ((paths[0], "a"), (paths[1], "b")):
        with pytest.raises(UserError, match=f"not learned these samples .*{path.name}"):
            learner.remove([path], [label])
    assert learner.remove(paths[1:6], ["a"] * 5).classes_.tolist() == ["b"]


def test_network_rejects_removal_by_name():
    x, y = create_blobs("ab")
    with pytest.raises(UserError, match="sft cannot remove samples"):
        Learner("sft", **SMALL | {"iterations": 1}).fit(x, y).remove(x[:1], y[:1])


def test_class_of_one_sample_is_not_stored_verbatim():
    x, y = create_blobs("ab")
    y[0] = "c"
    learner = Learner().fit(x, y)
    stored = [array for array in learner.method_.get_state().values() if array.shape[-1:] == (12,)]
    assert min(np.abs(array - x[0]).mean(axis=-1).min() for array in stored) > 0.05
    assert learner.predict(x[:1]).tolist() == ["c"]


@pytest.mark.parametrize("seed", range(4))
def test_learn_remove_merge_save_and_load_in_any_order(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def create_task():
        labels = rng.choice(list("abcd"), rng.integers(1, 4), replace=False)
        x, y = create_blobs(labels, rng.integers(8, 30), size=4, seed=rng.integers(2**30))
        frame = pd.DataFrame(x).assign(town=rng.choice(["p", "q", None], len(y)))
        return frame.assign(gappy=np.where(rng.random(len(y)) < 0.2, np.nan, rng.random(len(y)))), y

    tasks = [create_task()]
    learner = Learner().fit(*tasks[0])
    for step in range(9):
        operation = rng.choice(["learn", "merge", "remove", "reload"])
        if operation == "remove" and len(tasks) > 1:
            learner.remove(*tasks.pop(rng.integers(len(tasks))))
        elif operation == "reload":
            expected = learner.predict_proba(tasks[0][0])
            learner.save(tmp_path / str(step))
            learner = Learner.load(tmp_path / str(step))
            np.testing.assert_array_equal(learner.predict_proba(tasks[0][0]), expected)
        elif operation == "merge":
            tasks.append(create_task())
            learner.merge(Learner().fit(*tasks[-1]))
        else:
            tasks.append(create_task())
            learner.partial_fit(*tasks[-1])

        x, y = (
            pd.concat([x for x, _ in tasks], ignore_index=True),
            np.concatenate([y for _, y in tasks]),
        )
        counts = collections.Counter(y.tolist())
        assert learner._model.history.count_class_samples() == counts
        for label, components in zip(
            learner._model.labels.labels, learner.method_.state.classes, strict=True
        ):
            moments = pool_moments(components)
            assert moments.sample_count == pytest.approx(counts[label])
            np.testing.assert_allclose(moments.mean[:4], x.iloc[y == label, :4].mean(), atol=1e-4)
            assert moments.sum_squared_deviations.min() >= 0
        assert learner.score(x, y) > 0.9


@pytest.mark.parametrize("seed", range(8))
def test_rows_with_missing_values_can_be_removed(seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"a": np.where(rng.random(40) < 0.4, np.nan, rng.normal(size=40))})
    y = np.arange(40) % 2
    assert Learner().fit(x, y).remove(x[:20], y[:20]).tasks[0]["counts"] == [10, 10]


def test_class_is_not_emptied_by_as_many_other_samples():
    x, y = create_blobs("abc")
    learner = Learner().fit(x, y)
    with pytest.raises(UserError, match="cannot all have been learned"):
        learner.remove(x[y == "b"], y[y == "a"])
    assert learner.remove(x[y == "a"], y[y == "a"]).classes_.tolist() == ["b", "c"]
