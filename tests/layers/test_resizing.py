import keras
import numpy as np
import pytest
import tensorflow as tf

from tfcl.layers import SmoothResizing


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(5, 31), (12, 12), (40, 12)])
def test_smooth_resizing_matches_tensorflow_antialiased_resizing(interpolation, size, rng):
    images = np.float32(rng.random((2, *size, 3)))
    expected = tf.image.resize(images, (12, 12), interpolation, antialias=True)
    np.testing.assert_allclose(SmoothResizing(12, interpolation)(images), expected, atol=1e-5)


def test_inference_call_does_not_update_downstream_batch_norms(rng):
    inputs = keras.Input((None, None, 3))
    norm = keras.layers.BatchNormalization()
    keras.Model(inputs, norm(SmoothResizing(4)(inputs)))(np.float32(rng.random((2, 9, 9, 3))))
    assert not norm.moving_mean.numpy().any()
