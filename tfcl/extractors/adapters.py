"""Adapts a pretrained transformer to the first task with LoRA (Hu et al., 2021)."""

import re

import keras
import numpy as np
import tensorflow as tf

from tfcl.common.errors import UserError
from tfcl.common.progress import track_progress
from tfcl.data.dataset import Labelled
from tfcl.extractors.extractor import Extractor

_ADAPTED_PATH = re.compile(r"(query|value|qkv)[^/]*/kernel$")
_RANK = 8
_BATCH_SIZE = 16
_LEARNING_RATE = 1e-3
_INVERSE_TEMPERATURE = 16.0


def adapt_extractor(extractor: Extractor, data: Labelled, epoch_count: int, seed: int) -> None:
    """Adds a trained product A·B of low rank to each of the attention's input kernels, in place.

    A cosine classifier, which starts from the class means, provides the loss and is discarded. The
    network keeps its layers, so it is saved and exported like any other.
    """
    kernels = [w for w in extractor.model.weights if _ADAPTED_PATH.search(w.path)]
    if not kernels:
        raise UserError(
            "--extractor_adapter=lora needs a transformer, but the extractor has no query or value "
            "kernels. Remove the flag, or use one such as hf://facebook/dinov2-small."
        )
    generator = np.random.default_rng(seed)
    class_ids = np.unique(data.y, return_inverse=True)[1]
    features = extractor.extract(data.x)
    center = features.mean(axis=0)
    class_sums = tf.math.unsorted_segment_sum(features - center, class_ids, class_ids.max() + 1)
    prototypes = keras.Variable(tf.math.l2_normalize(class_sums, 1))
    originals = [tf.identity(kernel.value) for kernel in kernels]
    factors = [_create_factors(kernel, generator) for kernel in kernels]
    step_count = epoch_count * -(-len(data) // _BATCH_SIZE)
    optimizer = keras.optimizers.Adam(
        keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, step_count)
    )
    weights = [prototypes, *tf.nest.flatten(factors)]
    optimizer.build(weights)

    @tf.function(autograph=False, reduce_retracing=True)
    def run_step(x: tf.Tensor, y: tf.Tensor) -> None:
        sources = [prototypes.value, *(kernel.value for kernel in kernels)]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            directions = tf.math.l2_normalize(extractor.compute_features(x) - center, 1)
            cosines = tf.matmul(directions, tf.math.l2_normalize(prototypes, 1), transpose_b=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                y, _INVERSE_TEMPERATURE * cosines
            )
            loss = tf.reduce_mean(losses)
        gradient, *kernel_gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        gradients = [gradient]
        for kernel_gradient, (a, b) in zip(kernel_gradients, factors, strict=True):
            matrix = tf.reshape(kernel_gradient, (a.shape[0], -1))
            gradients += [
                tf.matmul(matrix, b, transpose_b=True),
                tf.matmul(a, matrix, transpose_a=True),
            ]
        optimizer.apply(gradients, weights)
        for kernel, original, (a, b) in zip(kernels, originals, factors, strict=True):
            kernel.assign(original + tf.reshape(a @ b, kernel.shape))

    shape = data.x.resolve_shape(extractor.accepted_shape, extractor.shape)
    samples = extractor.prepare_samples(data.x)
    with track_progress("Adapting", epoch_count * len(data)) as advance:
        for epoch in range(epoch_count):
            order = generator.permutation(len(data))
            for start in range(0, len(data), _BATCH_SIZE):
                rows = order[start : start + _BATCH_SIZE]
                batch = np.concatenate(list(samples[rows].iterate_batches(shape, len(rows))))
                run_step(tf.constant(batch.astype(extractor.dtype.as_numpy_dtype)), class_ids[rows])
                advance(epoch * len(data) + start + len(rows))


def _create_factors(kernel: keras.Variable, generator: np.random.Generator) -> list[keras.Variable]:
    """Returns a random A, in units of the kernel's values, and B = 0."""
    input_size = kernel.shape[0]
    a = generator.normal(0, float(np.std(kernel.numpy())), (input_size, _RANK))
    b = np.zeros((_RANK, np.prod(kernel.shape[1:])))
    return [keras.Variable(np.float32(a)), keras.Variable(np.float32(b))]
