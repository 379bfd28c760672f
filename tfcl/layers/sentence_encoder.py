"""A BERT-like sentence encoder, from strings to vectors."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfcl.layers.transformer import LayerNorm, TransformerBlock

POOLING_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")
_TOKENS_PER_GROUP = 2048
_MASKED_LOGIT = -1e9


@keras.saving.register_keras_serializable("tfcl")
class SentenceEncoder(keras.Layer):
    """Maps [batch] strings to [batch, features].

    A text beyond the window is divided into equal parts, whose embeddings are averaged.

    Args:
        tokenizer: A `WordPieces` or a `SentencePieces` layer, or its configuration.
        vocabulary_size: The number of token embeddings.
        window: The maximum number of tokens, with the prompt and the start and end tokens.
        block_count: The number of transformer blocks.
        block: The other arguments of each `TransformerBlock`.
        pooling: The `POOLING_MODES` whose results are concatenated.
        prompt: Precedes every text.
        has_distance_bias: Whether attention depends on the distance between tokens, as in MPNet.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocabulary_size: int,
        window: int,
        block_count: int,
        block: dict[str, Any],
        pooling: Sequence[str],
        prompt: str = "",
        has_distance_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        is_config = isinstance(tokenizer, dict)
        self.tokenizer = keras.layers.deserialize(tokenizer) if is_config else tokenizer
        self._config = {
            "vocabulary_size": vocabulary_size,
            "window": window,
            "block_count": block_count,
            "block": block,
            "pooling": pooling,
            "prompt": prompt,
            "has_distance_bias": has_distance_bias,
        }
        self.window = window
        self.pooling = tuple(pooling)
        self.width = width = block["width"]
        self._prefix = [self.tokenizer.start_token_id]
        with tf.init_scope():
            self._prefix += self.tokenizer.tokenize(tf.constant([prompt])).values.numpy().tolist()
        # A multilingual table is most of the model, so each row is stored as int8 with a scale.
        self.token_codes = self.add_weight(
            (vocabulary_size, width), "zeros", "int8", trainable=False
        )
        self.token_scales = self.add_weight((vocabulary_size, 1), "zeros", trainable=False)
        self.positions = self.add_weight((window, width), "zeros")
        self.distance_biases = None
        if has_distance_bias:  # By the key's index minus the query's, from 1 − window.
            self.distance_biases = self.add_weight((block["head_count"], 2 * window - 1), "zeros")
        self.norm = LayerNorm(width, block["epsilon"])
        self.blocks = [TransformerBlock(**block, is_pre_norm=False) for _ in range(block_count)]
        self.built = True

    def call(self, texts: tf.Tensor) -> tf.Tensor:
        tokens = self.tokenizer.tokenize(texts)
        token_counts = tf.cast(tokens.row_lengths(), tf.int32)
        max_count = self.window - len(self._prefix) - 1
        part_counts = tf.maximum(-(-token_counts // max_count), 1)
        part_indices = tf.ragged.range(part_counts)
        text_indices = part_indices.value_rowids()
        totals, divisors = (tf.gather(x, text_indices) for x in (token_counts, part_counts))
        lengths = totals // divisors + tf.cast(part_indices.values < totals % divisors, tf.int32)
        parts = tf.RaggedTensor.from_row_lengths(tokens.values, tf.cast(lengths, tf.int64), False)
        part_count = tf.size(lengths)
        prefixes = tf.tile([self._prefix], (part_count, 1))
        suffixes = tf.fill((part_count, 1), self.tokenizer.end_token_id)
        embeddings = self._encode_by_length(tf.concat([prefixes, parts, suffixes], axis=1))
        return tf.math.unsorted_segment_mean(embeddings, text_indices, tf.size(texts))

    def _encode_by_length(self, sequences: tf.RaggedTensor) -> tf.Tensor:
        """Encodes groups of similar length, which bounds both the padding and the memory."""
        lengths = tf.cast(sequences.row_lengths(), tf.int32)
        order = tf.argsort(lengths, direction="DESCENDING", stable=True)
        feature_count = len(self.pooling) * self.width

        def encode_group(start: tf.Tensor, results: tf.TensorArray) -> tuple[Any, ...]:
            count = tf.maximum(_TOKENS_PER_GROUP // lengths[order[start]], 1)
            rows = order[start : start + count]
            pooled = self._encode_padded(
                tf.gather(sequences, rows).to_tensor(), tf.gather(lengths, rows)
            )
            return start + count, results.write(results.size(), pooled)

        results = tf.TensorArray(
            tf.float32, 0, dynamic_size=True, infer_shape=False, element_shape=(None, feature_count)
        )
        _, results = tf.while_loop(
            lambda start, _: start < tf.size(order),
            encode_group,
            (0, results),
            parallel_iterations=1,
        )
        return tf.gather(results.concat(), tf.math.invert_permutation(order))

    def _encode_padded(self, token_ids: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        indices = tf.range(tf.shape(token_ids)[1])
        mask = tf.cast(indices < lengths[:, None], tf.float32)
        bias = (1 - mask)[:, None, None] * _MASKED_LOGIT
        if self.distance_biases is not None:
            distances = indices - indices[:, None] + self.window - 1
            bias += tf.gather(self.distance_biases.value, distances, axis=1)
        codes = tf.cast(tf.gather(self.token_codes.value, token_ids), tf.float32)
        x = codes * tf.gather(self.token_scales.value, token_ids)
        x = self.norm(x + tf.gather(self.positions.value, indices))
        for block in self.blocks:
            first_only = block is self.blocks[-1] and self.pooling == ("cls_token",)
            x = block(x, bias, first_only=first_only)
        return tf.concat([_pool_tokens(x, mask[:, :, None], mode) for mode in self.pooling], axis=1)

    def compute_output_spec(self, texts: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((texts.shape[0], len(self.pooling) * self.width))

    def get_config(self) -> dict[str, Any]:
        tokenizer = keras.layers.serialize(self.tokenizer)
        return {**super().get_config(), **self._config, "tokenizer": tokenizer}


def _pool_tokens(x: tf.Tensor, mask: tf.Tensor, mode: str) -> tf.Tensor:
    if mode == "cls_token":
        return x[:, 0]
    if mode == "max_tokens":
        return tf.reduce_max(x + (1 - mask) * _MASKED_LOGIT, axis=1)
    exponent = 1 if mode == "mean_tokens" else 0.5
    return tf.reduce_sum(x * mask, axis=1) / tf.reduce_sum(mask, axis=1) ** exponent
