"""Warnings about texts that an encoder represents poorly."""

import keras
import numpy as np
import tensorflow as tf

from tfcl.common.progress import logger
from tfcl.data.texts import Texts
from tfcl.layers import SentenceEncoder, SentencePieces, WordPieces
from tfcl.training.state import list_layers

_MAX_INSPECTED_CHARACTERS = 10_000
_MIN_UNKNOWN_FRACTION = 0.5
_MIN_DILUTING_WINDOWS = 2


def report_poorly_encoded_texts(model: keras.Model, x: Texts) -> None:
    """Warns of texts of mostly unknown tokens, and of texts that span many windows."""
    layers = list_layers(model)
    tokenizer = next((t for t in layers if isinstance(t, WordPieces | SentencePieces)), None)
    windows = [layer.window for layer in layers if isinstance(layer, SentenceEncoder)]
    max_token_count = _MIN_DILUTING_WINDOWS * min(windows, default=_MAX_INSPECTED_CHARACTERS)
    texts = [
        text[:_MAX_INSPECTED_CHARACTERS]
        for text in x.values
        if not text.isascii() or len(text) > max_token_count
    ]
    if not (tokenizer and texts):
        return
    tokens = tokenizer.tokenize(tf.constant([text.encode(errors="replace") for text in texts]))
    fractions = tf.reduce_mean(tf.cast(tokens == tokenizer.unknown_token_id, tf.float32), 1)
    if len(indices := np.flatnonzero(fractions >= _MIN_UNKNOWN_FRACTION)):
        logger.warning(
            "The text encoder cannot read %d of %d texts, such as %r, so their results are "
            "arbitrary. Start a model with an --extractor for their script.",
            len(indices),
            len(x),
            texts[indices[0]][:40],
        )
    if long_count := np.count_nonzero(tokens.row_lengths() > max_token_count):
        logger.warning(
            "%d of %d texts have more than %d tokens. Their embeddings average all of their parts, "
            "so a short passage has little effect. Remove signatures and other repeated text.",
            long_count,
            len(x),
            max_token_count,
        )
