"""Runs the loop's GPU code path on the CPU, and checks its compiled graphs and its results."""

import re

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import SMALL_OPTIONS, create_blobs
from tfcl import Learner
from tfcl.methods import METHODS
from tfcl.training.batches import Batches
from tfcl.training.loop import DivergedError, Loop

CLOSED_FORM_METHODS = ("mixture", "ncm", "slda", "fecam", "ranpac")
CASES = [(name, {}) for name in METHODS if name not in CLOSED_FORM_METHODS]
CASES.append(("ar", {"learn_precisions": True, "learn_weights": True}))


def find_gpu_bottlenecks(loop, batches):
    """Returns the constructs that would serialize the loop on a GPU or synchronize the host."""
    get_ir = loop.compiled.experimental_get_compiler_ir(*[tf.constant(0)] * 3, batches.take(3))
    bottlenecks = set()
    if re.search(r"= \(?b?f\d+\[.* scatter\(", get_ir("hlo")):  # The CPU's passes expand these.
        bottlenecks.add("float scatter")
    optimized_lines = get_ir("optimized_hlo").splitlines()
    if any(" while(" in line and "known_trip_count" not in line for line in optimized_lines):
        bottlenecks.add("dynamic trip count")
    if any(" conditional(" in line for line in optimized_lines):
        bottlenecks.add("conditional")
    return bottlenecks


def collect_gpu_bottlenecks(name, options, monkeypatch):
    """Returns `find_gpu_bottlenecks` of each loop that the method runs in two tasks of images."""
    bottlenecks = {}

    def inspect_loop(loop, batches, steps, seed, advance=None):
        if loop not in bottlenecks:
            bottlenecks[loop] = find_gpu_bottlenecks(loop, batches)
        return steps

    monkeypatch.setattr(Loop, "run", inspect_loop)
    learner = Learner(name, **SMALL_OPTIONS[name] | options)
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 1))
    for labels in ([0, 1], [2, 2])[: 1 if name == "joint" else 2]:
        learner.partial_fit(images, labels)
    return list(bottlenecks.values())


def test_cpu_path_has_a_float_scatter_and_a_dynamic_trip_count(monkeypatch):
    bottlenecks = collect_gpu_bottlenecks("ar", {}, monkeypatch)
    assert bottlenecks == [{"float scatter", "dynamic trip count"}] * 2


@pytest.mark.parametrize(("name", "options"), CASES)
def test_compiled_loops_have_a_fixed_trip_count_and_no_float_scatter(
    name, options, simulate_gpu, monkeypatch
):
    simulate_gpu()
    bottlenecks = collect_gpu_bottlenecks(name, options, monkeypatch)
    assert bottlenecks
    assert not any(bottlenecks)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ar", {"schedule_scale": 0.03}),
        ("ar", {"schedule_scale": 0.03, "learn_precisions": True, "learn_weights": True}),
        ("derpp", {"iterations": 7}),
        ("si", {"iterations": 7}),
        ("ltp", {"iterations": 7}),
        ("mir", {"samples": 50}),
    ],
)
def test_gpu_path_and_cpu_path_learn_the_same_state(name, options, simulate_gpu):
    def fit_two_tasks():
        learner = Learner(name, **SMALL_OPTIONS[name] | options)
        learner.partial_fit(*create_blobs("ab")).partial_fit(*create_blobs("c"))
        return [task["steps"] for task in learner.tasks], learner.method_.get_state()

    expected_steps, expected_state = fit_two_tasks()
    simulate_gpu()
    steps, state = fit_two_tasks()
    assert steps == expected_steps
    for key, expected in expected_state.items():
        np.testing.assert_allclose(state[key], expected, rtol=1e-3, atol=1e-4, err_msg=key)


@pytest.mark.parametrize(("steps", "limit"), [(1, 99), (3, 99), (8, 99), (10, 99), (10, 6), (9, 0)])
def test_masked_steps_do_not_update_variables(steps, limit, simulate_gpu):
    simulate_gpu()
    step_count = tf.Variable(0.0)
    last_index = tf.Variable(-1, dtype=tf.int64)

    def step(key, x):
        last_index.assign(tf.cast(key[1], tf.int64))  # Written but never read.
        step_count.assign_add(1)
        return tf.where(key[1] < min(steps, limit), 1.0, np.nan)

    loop = Loop(step, until=lambda: step_count >= limit, block_steps=4)
    assert loop.run(Batches.from_arrays(np.ones(5), size=2, seed=0), steps, 0) == min(steps, limit)
    assert step_count == min(steps, limit)
    assert last_index == min(steps, limit) - 1


def test_a_non_finite_loss_of_an_active_step_is_reported(simulate_gpu):
    simulate_gpu()
    loop = Loop(lambda key, x: tf.where(key[1] == 2, np.nan, 0.0), block_steps=4)
    with pytest.raises(DivergedError):
        loop.run(Batches.from_arrays(np.ones(5), size=2, seed=0), 3, 0)
