import keras
import numpy as np
import tensorflow as tf

from tfcl.common.batching import map_batches
from tfcl.training.batches import Batches
from tfcl.training.devices import disable_tf32
from tfcl.training.loop import Loop
from tfcl.training.optimizers import Adam


def test_tasks_of_fifty_sizes_share_one_compilation():
    total = tf.Variable(0.0)
    loop = Loop(lambda key, x: total.assign_add(tf.reduce_sum(x)), block_steps=4)
    compiled = loop.compiled
    shapes = set()

    def record_shapes(*arguments):  # XLA compiles once for each combination of shapes.
        shapes.add(tuple(tuple(tensor.shape) for tensor in tf.nest.flatten(arguments)))
        return compiled(*arguments)

    loop.compiled = record_shapes
    for row_count in range(2, 52):
        batches = Batches.from_arrays(np.ones(row_count, np.float32), size=3, seed=0)
        assert loop.run(batches, step_count=row_count, seed=row_count) == row_count
    assert total == 3 * sum(range(2, 52))
    assert len(shapes) == compiled.experimental_get_tracing_count() == 1
    loop.run(Batches.from_arrays(np.ones(5, np.float32), size=3, seed=0), 1, 0)
    assert {shape[-1] for shape in shapes} == {(4, 3), (1, 3)}  # One step uses a block of 1.


def test_until_ends_a_run_in_the_middle_of_a_block():
    step_count = tf.Variable(0.0)
    loop = Loop(
        lambda key, x: step_count.assign_add(1), until=lambda: step_count >= 11, block_steps=4
    )
    assert loop.run(Batches.from_arrays(np.ones(5), size=2, seed=0), 100, 0) == 11


def test_each_step_and_seed_gives_distinct_random_values_under_xla():
    random_values = tf.Variable(tf.zeros(6))

    def step(key, x):
        random_values.scatter_nd_update([[key[1]]], tf.random.stateless_uniform([1], key))
        return 0.0

    loop = Loop(step, block_steps=4)
    runs = []
    for seed in (1, 1, 2):
        loop.run(Batches.from_arrays(np.ones(5), size=2, seed=0), 6, seed)
        runs.append(random_values.numpy().tolist())
    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 12


def test_every_epoch_contains_every_sample_once():
    batches = Batches.from_arrays(np.arange(7), size=3, seed=0)
    epochs = np.concatenate([batches.take(steps)[0] for steps in (1, 4, 2)]).reshape(3, 7)
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len(np.unique(epochs, axis=0)) == 3


def test_map_batches_includes_the_last_partial_batch():
    outputs = map_batches(lambda x: {"twice": 2 * x}, np.arange(10), 4)
    assert outputs["twice"].tolist() == list(range(0, 20, 2))


def test_adam_matches_its_formula():
    weight = keras.Variable([1.0, -2.0])
    expected = np.array([1.0, -2.0])
    momentum = 0
    velocity = 0
    adam = Adam({"weight": weight}, 0.1)
    for step in range(1, 6):
        adam.minimize(lambda: tf.reduce_sum(weight**4))
        momentum = 0.9 * momentum + 0.4 * expected**3
        velocity = 0.999 * velocity + 0.016 * expected**6
        denominator = np.sqrt(velocity / (1 - 0.999**step)) + 1e-8
        expected = expected - 0.1 * momentum / (1 - 0.9**step) / denominator
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-4)


def test_tf32_is_restored():
    with disable_tf32():
        assert not tf.config.experimental.tensor_float_32_execution_enabled()
    assert tf.config.experimental.tensor_float_32_execution_enabled()
