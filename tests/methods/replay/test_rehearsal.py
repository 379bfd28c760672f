"""The methods that store samples, and `ncm`, against NumPy versions of their rules."""

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.helpers import apply_dense, apply_relu, create_blobs, create_method, create_task
from tfcl import Learner, UserError
from tfcl.methods.replay.buffer import Buffer
from tfcl.methods.replay.icarl import select_by_herding

SLOTS = np.array([[0, position] for position in range(4)])


def create_rehearsal_case(name, rng, **options):
    """Returns a method, its four stored samples of classes 0 and 1, and a task of 2 and 3."""
    method = create_method(name, capacity=5, known=(2, 4), hidden=(7,), buffer=4, **options)
    stored = create_task(rng.normal(size=(4, 6)), [0, 1, 1, 0])
    method.buffer.add(stored)
    return method, stored, create_task(rng.normal(size=(4, 6)), [2, 3, 3, 2], old_classes=2)


def compute_hidden(method, x):
    return apply_relu(apply_dense(method.network.layers[0], x))


def compute_logits(method, x):
    return apply_dense(method.network.layers[1], compute_hidden(method, x))


def compute_cross_entropy(logits, y):
    return -scipy.special.log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()


def run_step(method, task):
    return float(method.run_rehearsal_step(tf.constant(task.x), tf.constant(task.y), SLOTS))


def test_derpp_loss_matches_numpy(rng):
    method, stored, new = create_rehearsal_case("derpp", rng, alpha=0.3, beta=0.7)
    method.logit_offsets.assign(targets := np.float32(rng.random((1, 4, 5))))
    read_slots = np.int32([3, 0, 2, 2])
    new_logits = compute_logits(method, new.x)
    stored_logits = compute_logits(method, stored.x)
    expected = (
        compute_cross_entropy(new_logits, new.y)
        + 0.3 * np.square(stored_logits[read_slots] - targets[0, read_slots]).mean()
        + 0.7 * compute_cross_entropy(stored_logits, stored.y)
    )
    x = np.vstack([new.x, stored.x, stored.x[read_slots]])
    y = np.concatenate([new.y, stored.y, stored.y[read_slots]])
    loss = method.run_replay_step(x, y, read_slots, np.int32([-1, 2, -1, 0]))
    assert float(loss) == pytest.approx(expected, rel=1e-5)
    expected_targets = [new_logits[3], targets[0, 1], new_logits[1], targets[0, 3]]
    actual_targets = method.min_logits.numpy() + method.logit_offsets.numpy()
    np.testing.assert_allclose(actual_targets[0], expected_targets, atol=1e-5)


def test_derpp_stores_each_sample_with_its_own_logits_and_label():
    """With a negligible learning rate, the logits of every step are the final ones."""
    learner = Learner("derpp", hidden=(8,), learning_rate=1e-12, batch_size=6, buffer=20, epochs=2)
    x, y = create_blobs("abcd")
    method = learner.partial_fit(x[:80], y[:80]).partial_fit(x[80:], y[80:]).method_
    stored_x, stored_y = method.buffer.get_samples()
    rows = np.abs(stored_x[:, None] - learner.transform(x)).sum(axis=2).argmin(axis=1)
    np.testing.assert_array_equal(rows // 40, stored_y)
    assert 4 < np.count_nonzero(stored_y < 2) < 16
    targets = method.min_logits.numpy() + method.logit_offsets.numpy()
    np.testing.assert_allclose(targets[0], compute_logits(method, stored_x), atol=1e-5)


def test_er_ace_loss_matches_numpy(rng):
    method, stored, new = create_rehearsal_case("er_ace", rng)
    expected = compute_cross_entropy(
        compute_logits(method, new.x)[:, 2:4], new.y - 2
    ) + compute_cross_entropy(compute_logits(method, stored.x)[:, :4], stored.y)
    assert run_step(method, new) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("is_conflicting", [True, False])
def test_agem_projects_only_a_conflicting_gradient(is_conflicting, rng, monkeypatch):
    method, stored, new = create_rehearsal_case("agem", rng)
    new = create_task(stored.x + 0.1 * new.x, new.y if is_conflicting else stored.y)
    applied = []
    monkeypatch.setattr(
        type(method.optimizer), "apply", lambda _, gradients: applied.append(gradients)
    )
    run_step(method, new)
    unprojected = [method._compute_gradients(task.x, task.y)[1] for task in (new, stored)]
    gradient, reference, actual = (
        np.concatenate([np.ravel(tensor) for tensor in tensors.values()])
        for tensors in (*unprojected, *applied)
    )
    assert (gradient @ reference < 0) == is_conflicting
    coefficient = is_conflicting * (gradient @ reference) / (reference @ reference)
    np.testing.assert_allclose(actual, gradient - coefficient * reference, atol=1e-6)


def test_herding_matches_brute_force_greedy_selection(rng):
    features = rng.normal(size=(30, 5))
    expected_rows = []
    for _ in range(8):
        distances = {
            row: np.linalg.norm(
                features[[*expected_rows, row]].mean(axis=0) - features.mean(axis=0)
            )
            for row in range(30)
            if row not in expected_rows
        }
        expected_rows.append(min(distances, key=distances.get))
    assert select_by_herding(features, 8) == expected_rows
    assert sorted(select_by_herding(features[:3], 8)) == [0, 1, 2]


def test_icarl_divides_buffer_evenly_and_predicts_nearest_exemplar_mean():
    learner = Learner("icarl", hidden=(16,), iterations=5, buffer=12).partial_fit(
        *create_blobs("ab")
    )
    previous_exemplars, _ = learner.method_.buffer.get_samples()
    method = learner.partial_fit(*create_blobs("cd")).method_
    x, y = method.buffer.get_samples()
    assert y.tolist() == np.repeat(range(4), 3).tolist()
    np.testing.assert_array_equal(x[:6], previous_exemplars[[0, 1, 2, 6, 7, 8]])

    def normalize_rows(rows):
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    means = normalize_rows(normalize_rows(compute_hidden(method, x)).reshape(4, 3, -1).mean(axis=1))
    queries = create_blobs("abcd", seed=1)[0]
    features = normalize_rows(compute_hidden(method, learner.transform(queries)))
    nearest = np.linalg.norm(features[:, None] - means, axis=2).argmin(axis=1)
    np.testing.assert_array_equal(learner.predict(queries), learner.classes_[nearest])
    with pytest.raises(UserError, match="each of 13 classes, but buffer=12"):
        learner.partial_fit(*create_blobs("efghijklm"))


def test_icarl_targets_are_labels_for_new_classes_and_teacher_sigmoids_for_old(rng):
    method, _, new = create_rehearsal_case("icarl", rng)
    method._task_sample_counts.assign([0, 0, 1, 1, 0])
    actual = method.losses(new.x, new.y, method.mask_logits(method.network(new.x)))
    teacher_probabilities = scipy.special.expit(method._teacher(new.x).numpy()[:, :2])
    targets = np.hstack([teacher_probabilities, np.eye(2)[new.y - 2]])
    p = scipy.special.expit(compute_logits(method, new.x))
    expected = -(targets * np.log(p[:, :4]) + (1 - targets) * np.log(1 - p[:, :4])).sum(axis=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_buffer_replays_classes_of_unequal_size_equally_often(rng):
    buffer = Buffer(6, 2, reservoir_count=4)
    task = create_task(rng.random((11, 2)), [0] * 9 + [1] * 2)
    assert not len(buffer.select_slots(task))
    buffer.add(task)
    x, y = buffer.gather_samples(buffer.select_slots(task))
    assert np.bincount(y).tolist() == [6, 6]
    assert len(np.unique(x, axis=0)) == 8


def test_er_buffer_size_is_constant_when_classes_are_added():
    learner = Learner("er", hidden=(8,), iterations=1, buffer=30)
    for labels in (range(3), range(3, 20)):
        assert len(learner.partial_fit(*create_blobs(labels)).method_.buffer.get_samples()[1]) == 30


def test_ncm_predicts_maximum_cosine_before_and_after_forget(rng):
    x = rng.normal(size=(90, 5)) + 0.3
    y = np.arange(90) % 3
    learner = Learner("ncm").partial_fit(x[:40], y[:40]).partial_fit(x[40:], y[40:])
    means = np.array([x[y == label].mean(axis=0) for label in range(3)])
    cosines = x @ means.T / np.linalg.norm(means, axis=1)
    np.testing.assert_array_equal(learner.predict(x), cosines.argmax(axis=1))
    learner.forget([0])
    np.testing.assert_array_equal(learner.predict(x), 1 + cosines[:, 1:].argmax(axis=1))


def test_small_tasks_do_not_fill_the_derpp_buffer_with_copies():
    learner = Learner("derpp", hidden=(4,), buffer=100, epochs=3).fit(*create_blobs("ab"))
    x, y = create_blobs("c", samples=2)
    stored_x, stored_y = learner.partial_fit(x, y).method_.buffer.get_samples()
    assert np.bincount(stored_y).tolist() == [40, 40, 2]
    assert len(np.unique(stored_x, axis=0)) == 82
