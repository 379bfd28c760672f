import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import create_blobs, create_task
from tfcl import Learner
from tfcl.methods.replay.buffer import assign_reservoir_slots
from tfcl.methods.scenarios import TrainingSet


@pytest.mark.parametrize(
    ("scenario", "replayed_count", "current_per_batch", "weights"),
    [("constant", 30, 10, [1, 1]), ("balanced", 120, 4, [1, 1]), ("weighted", 30, 10, [0.2, 0.8])],
)
def test_scenario_sets_replay_count_batch_composition_and_weights(
    scenario, replayed_count, current_per_batch, weights
):
    task = create_task(np.ones((30, 2)), 8 + np.arange(30) % 2, old_classes=8)
    training_set = TrainingSet.create_with_replay(
        task, 20, scenario, lambda count: (np.zeros((count, 2)), np.zeros(count, int))
    )
    _, y, actual_weights = (array.numpy() for array in training_set.create_batches().take(5))
    assert training_set.replayed_sample_count == replayed_count
    assert ((y >= 8).sum(axis=1) == current_per_batch).all()
    np.testing.assert_allclose(actual_weights, np.where(y >= 8, *weights))


def test_reservoir_stores_every_sample_with_equal_probability(rng):
    stored_counts = np.zeros(12)
    for _ in range(3000):
        reservoir = {}
        for seen_count, new_count in ((0, 2), (2, 7), (9, 3)):
            reservoir |= {
                position: seen_count + row
                for position, row in assign_reservoir_slots(seen_count, new_count, 3, rng).items()
            }
        stored_counts[list(reservoir.values())] += 1
    np.testing.assert_allclose(stored_counts / 3000, 0.25, atol=0.03)


def test_er_stores_50_samples_per_class_and_exports_none(tmp_path):
    x, y = create_blobs([0, 1], samples=80)
    learner = Learner("er", hidden=(8,), iterations=1).partial_fit(x, y)
    stored = learner.method_.buffer.x.numpy()[1]
    class_rows = {row.tobytes() for row in learner.transform(x[y == 1])}
    assert len({row.tobytes() for row in stored} & class_rows) == 50
    learner.export(tmp_path / "served")
    shapes = [tuple(weight.shape) for weight in tf.saved_model.load(tmp_path / "served").weights]
    assert sorted(shapes) == [(8,), (8, 16), (12, 8), (16,)]
