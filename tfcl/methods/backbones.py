"""The trainable ResNets of `--backbone`."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfcl.data.samples import Shape
from tfcl.extractors.resnets import apply_basic_blocks, apply_normalized_convolution
from tfcl.extractors.training_pass import run_training_pass, update_moving_averages
from tfcl.methods.options import BACKBONES
from tfcl.training.devices import has_gpu


class Backbone(keras.Layer):
    """A CIFAR ResNet, from flattened images in [0, 1] to [batch, features].

    Args:
        architecture: A key of `BACKBONES`.
        image_shape: (height, width, channels).
    """

    def __init__(self, architecture: str, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        widths, blocks_per_stage = BACKBONES[architecture]
        # PyTorch's default, for which the published learning rates were chosen.
        initializer = {
            "class_name": "VarianceScaling",
            "config": {"scale": 1 / 3, "distribution": "uniform"},
        }
        images = keras.Input(image_shape)
        x = layers.Rescaling(4.0, -2.0)(images)
        x = layers.ReLU()(apply_normalized_convolution(x, widths[0], 3, 1, initializer))
        x = apply_basic_blocks(x, widths, blocks_per_stage, initializer)[-1]
        self.network = keras.Model(images, layers.GlobalAveragePooling2D()(x))
        self.built = True

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        images = tf.reshape(x, (-1, *self.network.input_shape[1:]))
        if not training:
            return self.network(images, training=False)
        features, moments = run_training_pass(self.network, images, uses_xla=has_gpu())
        update_moving_averages(self.network, moments)
        return features

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (input_shape[0], self.network.output_shape[1])
