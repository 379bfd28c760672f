"""The NumPy projection of `ranpac` equals the one that TensorFlow drew for stored models."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfcl import Learner
from tfcl.common.seeds import derive_seed, seed_initializers
from tfcl.statistics.philox import draw_stateless_normal

# Covers float32 rounding in log, sin and cos. A merge tolerates 1e-4.
TOLERANCE = 1e-5


@pytest.mark.parametrize("seed", [0, 1, 10**9, 2**31 - 1])
# The last shape spans two blocks of counters, and its size is not a multiple of 4.
@pytest.mark.parametrize("shape", [(1,), (3, 5), (6, 64), (257, 301)])
def test_draw_stateless_normal_matches_tensorflow(shape, seed):
    with tf.device("CPU"):
        expected = tf.random.stateless_normal(shape, [seed, 0]).numpy()
    actual = draw_stateless_normal(shape, seed)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, strict=True)


@pytest.mark.parametrize("seed", [0, 7])
def test_ranpac_projection_matches_the_seeded_keras_initializer(seed, rng):
    # This is how `RanPAC.build` drew the projection at commit b5b6737.
    with tf.device("CPU"), seed_initializers(derive_seed(seed, "weights")):
        expected = keras.Variable(keras.initializers.RandomNormal(0, 1), (13, 50)).numpy()
    learner = Learner("ranpac", projections=50, seed=seed)
    learner.partial_fit(rng.random((20, 13)), np.arange(20) % 2)
    actual = learner.method_.state.projection
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, strict=True)
