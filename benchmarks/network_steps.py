"""Times each network's compiled step against its matrix products, eager mode and `Model.fit`."""

import functools
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from benchmarks import measure_best_seconds
from tfcl.methods import METHODS, Training, get_method_class
from tfcl.methods.replay import bir
from tfcl.training.batches import Batches
from tfcl.training.keys import create_key
from tfcl.training.loop import Loop

MNIST_SHAPE = (28, 28, 1)
DENSE_OPTIONS = {"convolutional": False}
PAPER_OPTIONS = {"hidden": (2000, 2000), "batch_size": 256, "reconstruction": "squared"}


def get_classifier_step(method):
    return method.step


def get_replay_step(method):
    return lambda key, x, y, _: method.step(key, x, y, replay=True)


def get_generator_step(method):
    return method.run_generator_step


CASES = {
    "sft, joint, er, dgr classifier": ("sft", MNIST_SHAPE, DENSE_OPTIONS, get_classifier_step),
    "dgr generator, dense": ("dgr", MNIST_SHAPE, DENSE_OPTIONS, get_generator_step),
    "dgr generator, 2048 features": ("dgr", (2048,), {}, get_generator_step),
    **{name: (name, MNIST_SHAPE, {}, get_classifier_step) for name in ("ewc", "si", "lwf")},
    **{name: (name, MNIST_SHAPE, {}, get_replay_step) for name in ("bir", "bir_si", "ltp", "mir")},
    "ltp, 4096 features": ("ltp", (4096,), PAPER_OPTIONS, get_replay_step),
}


def create_method_and_batches(name, shape, options):
    """Returns a method with 7 old and 3 new classes, random (x, y, weights), and their batches."""
    method_options = METHODS[name].options(**options)
    kind = "image" if len(shape) == 3 else "vector"
    method = get_method_class(name)(method_options, Training(method=name), shape, 16, kind)
    method.set_class_counts(7, 10)
    x = np.random.default_rng(0).random((2000, method.size), np.float32)
    arrays = (x, np.arange(2000, dtype=np.int32) % 10, np.ones(2000, np.float32))
    return method, arrays, Batches.from_arrays(*arrays, size=method.options.batch_size, seed=0)


def measure_step_seconds(step, batches, **options):
    """Returns the duration of one step in a `Loop` with these `options`, from runs of 0.3 s."""
    loop = Loop(step, **options)
    estimated_seconds = measure_best_seconds(lambda: loop.run(batches, 1, 0), round_count=1)
    step_count = max(2, int(0.3 / estimated_seconds))
    return measure_best_seconds(lambda: loop.run(batches, step_count, 0)) / step_count


def measure_product_seconds(step, batch):
    """Returns the duration of one compiled call with only the matrix products of `step`."""

    def run_unrolled_loop(iteration_count, body, value):
        return functools.reduce(lambda value, n: body(n, value), range(iteration_count), value)

    with mock.patch.object(bir, "run_inner_loop", run_unrolled_loop):
        graph = (
            tf.function(step, autograph=False).get_concrete_function(create_key(0), *batch).graph
        )
    products = [
        op for op in graph.get_operations() if op.type == "MatMul" and op.outputs[0].consumers()
    ]
    operands = [[tf.random.normal(tensor.shape) for tensor in op.inputs] for op in products]
    transposes = [(op.get_attr("transpose_a"), op.get_attr("transpose_b")) for op in products]
    multiply = tf.function(
        lambda pairs: [tf.matmul(*p, *t) for p, t in zip(pairs, transposes, strict=True)],
        jit_compile=True,
    )
    return measure_best_seconds(lambda: multiply(operands), 3)


def benchmark_dense_step(label):
    name, shape, options, get_step = CASES[label]
    method, _, batches = create_method_and_batches(name, shape, options)
    step = get_step(method)
    batch = [array[0] for array in batches.take(1)]
    step_seconds = measure_step_seconds(step, batches)
    line = f"{label}: {step_seconds * 1e3:.1f} ms"
    if name != "mir":
        line += f", {step_seconds / measure_product_seconds(step, batch):.2f}x its products"
    if shape == MNIST_SHAPE:
        eager_seconds = measure_best_seconds(lambda: step(create_key(0), *batch), round_count=2)
        line += f", {step_seconds / eager_seconds:.2f} of eager"
    print(line, flush=True)


class KerasVAE(keras.Model):
    """Wraps `dgr`'s generator for `Model.fit`. Its outputs are the per-sample losses."""

    def __init__(self, method):
        super().__init__()
        self.networks = [method.encoder, method.decoder]
        self.compute_sample_losses = method.compute_generator_losses

    def call(self, inputs):
        return self.compute_sample_losses(create_key(0), *inputs)


def benchmark_convolutional_steps():
    method, (x, y, _), batches = create_method_and_batches("sft", MNIST_SHAPE, {})
    method.network.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    fit_seconds = measure_best_seconds(lambda: method.network.fit(x, y, 100, verbose=0)) / 20
    step_seconds = measure_step_seconds(method.step, batches, convolutional=True)
    print(f"CNN: {step_seconds * 1e3:.1f} ms, fit {fit_seconds * 1e3:.1f} ms")

    method, _, batches = create_method_and_batches("dgr", MNIST_SHAPE, {})
    vae = KerasVAE(method)
    vae.compile("adam", lambda _, losses: losses)
    fit_seconds = (
        measure_best_seconds(lambda: vae.fit((x, y), y, 100, verbose=0), round_count=2) / 20
    )
    step_seconds = measure_step_seconds(method.run_generator_step, batches, convolutional=True)
    print(f"Convolutional VAE: {step_seconds * 1e3:.1f} ms, fit {fit_seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    for label in sys.argv[1:] or [*CASES, "convolutional"]:
        if label in CASES:
            benchmark_dense_step(label)
        else:
            benchmark_convolutional_steps()
