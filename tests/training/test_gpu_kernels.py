"""Every operation of training and serving has a GPU kernel for its types.

The wheel lists its kernels, so this needs no GPU. The tests force tfcl's GPU code paths, and
inspect the traced graphs without running them.
"""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from tests.helpers import SMALL_OPTIONS
from tfcl import Learner
from tfcl.extractors.factory import create_recipe
from tfcl.extractors.options import DEFAULT_EPOCHS, ExtractorOptions
from tfcl.extractors.pretraining import create_training_step
from tfcl.layers import SmoothResizing
from tfcl.methods import METHODS
from tfcl.serving.export import create_serving_function
from tfcl.training.loop import Loop

# A GPU rejects these operations when determinism is enabled.
NONDETERMINISTIC_OPS = {"GPU": {"Bincount", "DenseBincount"}, "XLA_GPU_JIT": {"MaxPoolGrad"}}
STRUCTURAL_OPS = ("Placeholder", "Const", "Identity", "IdentityN", "NoOp")


@pytest.fixture(autouse=True)
def use_gpu_paths(simulate_gpu):
    simulate_gpu()


@functools.cache
def get_registered_kernels(operation):
    return kernels.get_registered_kernels_for_op(operation).kernel


def has_kernel(node, device):
    def satisfies_constraint(constraint):
        attribute = node.attr[constraint.name]
        allowed_dtypes = constraint.allowed_values.list.type
        dtypes = attribute.list.type or [attribute.type]
        return all(dtype in allowed_dtypes for dtype in dtypes if dtype)

    devices = (device, "DEFAULT") if device == "GPU" else (device,)
    return node.op not in NONDETERMINISTIC_OPS[device] and any(
        kernel.device_type in devices and all(map(satisfies_constraint, kernel.constraint))
        for kernel in get_registered_kernels(node.op)
    )


def find_missing_kernels(function, compiled=False):
    """Returns the operations of a concrete function and its callees that have no GPU kernel."""
    graph = function.graph.as_graph_def()
    library = {callee.signature.name: callee for callee in graph.library.function}
    missing = set()

    def visit_nodes(nodes, compiled):
        for node in nodes:
            callees = [library[a.func.name] for a in node.attr.values() if a.func.name]
            for callee in callees:
                visit_nodes(callee.node_def, compiled or callee.attr["_XlaMustCompile"].b)
            is_structural = callees or node.op in STRUCTURAL_OPS
            if not is_structural and not has_kernel(node, "XLA_GPU_JIT" if compiled else "GPU"):
                missing.add(
                    (node.op, *(tf.as_dtype(a.type).name for a in node.attr.values() if a.type))
                )

    visit_nodes(graph.node, compiled)
    return missing


def test_find_missing_kernels_detects_a_cpu_only_operation():
    resize = tf.function(lambda x: tf.image.resize(x, (4, 4), antialias=True))
    missing = find_missing_kernels(resize.get_concrete_function(tf.TensorSpec((1, 8, 8, 3))))
    assert missing == {("ScaleAndTranslate", "float32")}


@pytest.mark.parametrize("name", METHODS)
def test_training_and_serving_operations_have_gpu_kernels(name, rng, monkeypatch):
    missing = set()

    def inspect_loop(loop, batches, step_count, seed, advance=None):
        arguments = (*[tf.constant(0)] * 3, batches.take(1))
        missing.update(find_missing_kernels(loop.compiled.get_concrete_function(*arguments), True))
        return step_count

    monkeypatch.setattr(Loop, "run", inspect_loop)
    learner = Learner(name, **SMALL_OPTIONS.get(name, {}))
    for labels in ([0, 1], [2, 2])[: 1 if name == "joint" else 2]:
        learner.partial_fit(rng.integers(0, 256, (2, 8, 8, 1)), labels)
    learner.predict(np.ones((1, 8, 8, 1)))
    serve, (signatures, *_) = create_serving_function(learner._model)
    missing |= find_missing_kernels(
        tf.function(serve, autograph=False).get_concrete_function(signatures[0])
    )
    assert missing == set()


@pytest.mark.parametrize("name", DEFAULT_EPOCHS)
def test_pretraining_operations_have_gpu_kernels(name):
    images = np.zeros((4, 28, 28, 3), np.uint8)
    recipe = create_recipe(ExtractorOptions(extractor=name), images, 2)
    optimizer = recipe.optimizer(10)
    optimizer.build(recipe.network.trainable_variables)
    step = create_training_step(recipe, optimizer, tf.distribute.get_strategy(), "bfloat16")
    arguments = (tf.zeros(2, tf.int32), tf.constant(images), tf.zeros(4, tf.int64))
    assert (
        find_missing_kernels(tf.function(step, autograph=False).get_concrete_function(*arguments))
        == set()
    )


def test_smooth_resizing_operations_have_gpu_kernels():
    model = keras.Sequential([keras.Input((None, None, 3)), SmoothResizing(8, "bicubic")])
    resize = tf.function(model).get_concrete_function(tf.TensorSpec((None, None, None, 3)))
    assert find_missing_kernels(resize) == set()
