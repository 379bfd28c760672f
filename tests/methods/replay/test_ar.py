import numpy as np
import pytest
from scipy.special import softmax

from tfcl import Learner
from tfcl.methods.replay.ar import compute_responsibilities
from tfcl.training.keys import create_key


@pytest.mark.parametrize("query", ["readout", "responsibilities"])
def test_variants_have_the_class_of_their_query(query, digits):
    known = digits.train.select_classes((0, 4, 6))
    learner = Learner("ar", components=25, query=query).partial_fit(known.x, known.y)
    variants = learner.method_.generate_variants(
        learner.transform(digits.test.select_classes((4,)).x), create_key(0)
    )
    assert np.mean(learner.predict(16 * variants.numpy().reshape(-1, 8, 8)) == 4) > 0.9


def test_only_best_matching_components_are_updated(digits, monkeypatch):
    known = digits.train.select_classes((0, 4, 6))
    new = digits.train.select_classes((9,))
    learner = Learner("ar", components=25, schedule_scale=0.3).partial_fit(known.x, known.y)
    method = learner.method_
    generate_replay = method._generate_replay
    replays = []

    def record_replay(task):
        replays.append(generate_replay(task))
        return replays[0]

    monkeypatch.setattr(method, "_generate_replay", record_replay)
    means_before = method.mixture.means.numpy()
    means_after = learner.partial_fit(new.x, new.y).method_.mixture.means.numpy()

    x = np.vstack([learner.transform(new.x), replays[0][0]])
    best_components = {
        int(index)
        for means in (means_before, means_after)
        for index in np.square(x[:, None] - means).sum(2).argmin(1)
    }
    updated_components = set(np.flatnonzero((means_before != means_after).any(axis=1)).tolist())
    assert updated_components
    assert updated_components <= best_components
    assert len(best_components) < 25
    assert 0 < learner.tasks[1]["activated_components"] < 1
    assert learner.tasks[1]["replayed_samples"] == len(new)


def test_options_from_the_paper_learn_two_tasks(digits):
    paper_options = {
        "query": "responsibilities",
        "noise": "full",
        "learn_precisions": True,
        "learn_weights": True,
    }
    learner = Learner(
        "ar", components=49, learning_rate=0.05, final_learning_rate=0.05, **paper_options
    )
    for classes in ((0, 1, 2), (3,)):
        task = digits.train.select_classes(classes)
        learner.partial_fit(task.x, task.y)
    test = digits.test.select_classes((0, 1, 2, 3))
    assert learner.score(test.x, test.y) > 0.7
    assert np.ptp(learner.method_.mixture.sqrt_precisions.numpy()) > 0


@pytest.mark.parametrize("axis", [0, 1])
def test_responsibilities_equal_softmax_with_negligible_values_zeroed(axis, rng):
    scores = np.float32(rng.normal(-1000, 40, (30, 20)))
    responsibilities = compute_responsibilities(scores, axis).numpy()
    np.testing.assert_allclose(responsibilities, softmax(scores, axis), atol=1e-6)
    assert responsibilities[responsibilities > 0].min() > 1e-14
