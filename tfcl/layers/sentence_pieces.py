"""XLM-RoBERTa's tokenizer as a layer."""

import base64
from typing import Any

import keras
import tensorflow as tf

from tfcl.layers.word_pieces import import_tensorflow_text


@keras.saving.register_keras_serializable("tfcl")
class SentencePieces(keras.Layer):
    """A SentencePiece model with fairseq's numbering. It requires tensorflow-text.

    Args:
        model: The content of sentencepiece.bpe.model, in base 64.
    """

    start_token_id = 0
    end_token_id = 2
    unknown_token_id = 3

    def __init__(self, model: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        tokenizer = import_tensorflow_text().FastSentencepieceTokenizer(base64.b64decode(model))
        self._tokenize = tokenizer.tokenize

    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Maps [batch] strings to int32 ids, without the start and end tokens."""
        piece_ids = self._tokenize(texts)
        return tf.where(tf.equal(piece_ids, 0), self.unknown_token_id, piece_ids + 1)
