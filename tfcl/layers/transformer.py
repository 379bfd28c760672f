"""The transformer block that the image and text encoders share.

A .keras file stores weights by attribute name, so those of these layers are part of the format.
"""

from typing import Any

import keras
import tensorflow as tf


class TransformerBlock(keras.Layer):
    """Self-attention and a GELU network, each with a residual connection and a layer norm.

    Args:
        width: The size of a token.
        head_count: The number of attention heads.
        hidden_width: That of the GELU network.
        epsilon: That of the layer norms.
        is_pre_norm: Whether a norm precedes its part, as in ViT, or follows the sum, as in BERT.
    """

    def __init__(
        self,
        width: int,
        head_count: int,
        hidden_width: int,
        epsilon: float,
        is_pre_norm: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.head_count = head_count
        self.is_pre_norm = is_pre_norm
        self.attention_norm = LayerNorm(width, epsilon)
        self.query = Affine(width, width, name="query")  # Divided by √(head width).
        self.key_value = Affine(width, 2 * width, name="key_value")
        self.projection = Affine(width, width)
        self.network_norm = LayerNorm(width, epsilon)
        self.expansion = Affine(width, hidden_width)
        self.contraction = Affine(hidden_width, width)
        self.built = True

    def call(
        self, x: tf.Tensor, bias: tf.Tensor | None = None, first_only: bool = False
    ) -> tf.Tensor:
        """Maps [batch, tokens, width] to the same or, with `first_only`, to one token.

        `bias` is added to the attention logits, [batch, heads, tokens, tokens].
        """
        width = x.shape[2]
        inputs = self.attention_norm(x) if self.is_pre_norm else x
        keys, values = map(self._split_heads, tf.split(self.key_value(inputs), 2, axis=2))
        if first_only:
            x = x[:, :1]
            inputs = inputs[:, :1]
            bias = None if bias is None else bias[:, :, :1]
        logits = tf.matmul(self._split_heads(self.query(inputs)), keys, transpose_b=True)
        attended = tf.nn.softmax(logits if bias is None else logits + bias) @ values
        attended = tf.reshape(tf.transpose(attended, (0, 2, 1, 3)), (-1, _count_tokens(x), width))
        x += self.projection(attended)
        if self.is_pre_norm:
            return x + self.contraction(self.expansion(self.network_norm(x), applies_gelu=True))
        x = self.attention_norm(x)
        return self.network_norm(x + self.contraction(self.expansion(x, applies_gelu=True)))

    def _split_heads(self, x: tf.Tensor) -> tf.Tensor:
        shape = (-1, _count_tokens(x), self.head_count, x.shape[2] // self.head_count)
        return tf.transpose(tf.reshape(x, shape), (0, 2, 1, 3))


class Affine(keras.Layer):
    """A dense layer on tokens. It multiplies matrices, so that oneDNN fuses the bias and GELU."""

    def __init__(self, input_width: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = self.add_weight((input_width, width), "zeros", name="kernel")
        self.bias = self.add_weight((width,), "zeros", name="bias")
        self.built = True

    def call(self, x: tf.Tensor, applies_gelu: bool = False) -> tf.Tensor:
        y = tf.nn.bias_add(tf.reshape(x, (-1, x.shape[2])) @ self.kernel.value, self.bias.value)
        return tf.reshape(tf.nn.gelu(y) if applies_gelu else y, (-1, _count_tokens(x), y.shape[1]))


class LayerNorm(keras.Layer):
    """Normalizes the last axis, in fewer passes over the data than Keras's layer."""

    def __init__(self, width: int, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.gamma = self.add_weight((width,), "ones", name="gamma")
        self.beta = self.add_weight((width,), "zeros", name="beta")
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x -= tf.reduce_mean(x, -1, keepdims=True)
        x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + self.epsilon)
        return tf.nn.bias_add(x * self.gamma, self.beta.value)


def _count_tokens(x: tf.Tensor) -> int | tf.Tensor:
    return x.shape[1] or tf.shape(x)[1]
