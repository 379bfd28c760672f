"""DINOv2's network, with features from any of its blocks."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfcl.layers.transformer import Affine, LayerNorm, TransformerBlock


@keras.saving.register_keras_serializable("tfcl")
class VisionTransformer(keras.Layer):
    """Maps normalized RGB images of `side` x `side` pixels to [batch, features].

    Args:
        side: A multiple of `patch_size`.
        patch_size: The height and width of a token, in pixels.
        block: The arguments of each `TransformerBlock`.
        readouts: The parts of the features, after the final layer norm. Each is a block's number,
            from 1; "class" for its class token, or the "mean" or "max" of its patch tokens; and the
            number of equal slices of that vector to average, which gives it less weight.
    """

    def __init__(
        self,
        side: int,
        patch_size: int,
        block: dict[str, Any],
        readouts: Sequence[Sequence[Any]],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.patch_size = patch_size
        self.grid_size = side // patch_size
        self.readouts = tuple(map(tuple, readouts))
        self.width = width = block["width"]
        self.patch_projection = Affine(3 * patch_size**2, width)
        # The first includes the class token.
        self.positions = self.add_weight((1 + self.grid_size**2, width), "zeros")
        block_count = max(readout[0] for readout in readouts)
        self.blocks = [TransformerBlock(**block, is_pre_norm=True) for _ in range(block_count)]
        self.norm = LayerNorm(width, block["epsilon"])
        self.built = True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        grid_size = self.grid_size
        patch_rows = tf.reshape(images, (-1, self.patch_size, grid_size, 3 * self.patch_size))
        patches = tf.reshape(
            tf.transpose(patch_rows, (0, 2, 1, 3)), (-1, grid_size**2, 3 * self.patch_size**2)
        )
        x = tf.pad(self.patch_projection(patches), [(0, 0), (1, 0), (0, 0)]) + self.positions
        features = []
        for number, block in enumerate(self.blocks, 1):
            readouts = [readout[1:] for readout in self.readouts if readout[0] == number]
            reads_patches = any(kind != "class" for kind, _ in readouts)
            x = block(x, first_only=number == len(self.blocks) and not reads_patches)
            for kind, slice_count in readouts:
                tokens = self.norm(x[:, :1] if kind == "class" else x[:, 1:])
                vector = (tf.reduce_max if kind == "max" else tf.reduce_mean)(tokens, axis=1)
                slices = tf.reshape(vector, (-1, slice_count, self.width // slice_count))
                features.append((number, tf.reduce_mean(slices, axis=1)))
        features.sort(key=lambda item: -item[0])  # The last block's come first.
        return tf.concat([values for _, values in features], axis=1)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (input_shape[0], sum(self.width // readout[2] for readout in self.readouts))
