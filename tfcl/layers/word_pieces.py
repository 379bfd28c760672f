"""BERT's tokenizer as a layer."""

from typing import Any

import keras
import tensorflow as tf

from tfcl.common.errors import UserError

# Matches the characters that each form a separate word: punctuation and Chinese characters.
_SINGLE_CHARACTER_WORD_PATTERN = (
    r"([!-/:-@\[-`{-~\p{P}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}])"
)
_MAX_WORD_LENGTH = 100  # In characters, of up to four bytes each.
_MAX_CHARACTERS_PER_TOKEN = 50  # `call` truncates texts first, which bounds their cost.


def import_tensorflow_text() -> Any:
    try:
        import tensorflow_text
    except ImportError as error:
        raise UserError(
            "Text encoders need tensorflow-text. Install tfcl's `pretrained` extra; on "
            "Windows, for which tensorflow-text has no wheel, do so under WSL."
        ) from error
    return tensorflow_text


@keras.saving.register_keras_serializable("tfcl")
class WordPieces(keras.Layer):
    """Maps [batch] strings to token ids and a mask, both padded to the longest text.

    It requires the package tensorflow-text, and so does an export that contains it.

    Args:
        vocabulary: The tokens, with [UNK], `start_token` and `end_token` among them.
        window: The maximum number of tokens, with the start and end tokens, that `call` keeps.
        lowercase: Whether to lowercase texts and strip accents, as uncased models require.
        start_token: Precedes each text.
        end_token: Follows each text.
    """

    def __init__(
        self,
        vocabulary: list[str],
        window: int,
        lowercase: bool,
        start_token: str = "[CLS]",
        end_token: str = "[SEP]",
        **kwargs: Any,
    ) -> None:
        tensorflow_text = import_tensorflow_text()
        super().__init__(**kwargs)
        self.window = window
        self.lowercase = lowercase
        self._vocabulary = "\n".join(vocabulary)
        self.start_token_id = vocabulary.index(start_token)
        self.end_token_id = vocabulary.index(end_token)
        self.unknown_token_id = vocabulary.index("[UNK]")
        self._normalize = tensorflow_text.normalize_utf8
        self._tokenize = tensorflow_text.FastWordpieceTokenizer(
            vocabulary,
            token_out_type=tf.int32,
            no_pretokenization=True,
            max_bytes_per_word=4 * _MAX_WORD_LENGTH,
        ).tokenize

    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Maps [batch] strings to int32 ids, without the start and end tokens."""
        texts = tf.strings.regex_replace(texts, r"[\t\n\r\p{Z}]", " ")
        texts = tf.strings.regex_replace(texts, r"[\p{C}\x{FFFD}]", "")
        if self.lowercase:
            texts = tf.strings.regex_replace(self._normalize(texts, "NFD"), r"\p{Mn}", "")
            texts = tf.strings.lower(texts, encoding="utf-8")
        texts = tf.strings.regex_replace(texts, _SINGLE_CHARACTER_WORD_PATTERN, r" \1 ")
        words = tf.strings.split(
            tf.strings.regex_replace(texts, rf"\S{{{_MAX_WORD_LENGTH + 1},}}", "[UNK]")
        )
        return self._tokenize(words).merge_dims(1, 2)

    def call(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        max_length = _MAX_CHARACTERS_PER_TOKEN * self.window
        texts = tf.strings.substr(texts, 0, max_length, unit="UTF8_CHAR")
        tokens = self.tokenize(texts)[:, : self.window - 2]
        column_shape = (tf.shape(texts)[0], 1)
        start_tokens = tf.fill(column_shape, self.start_token_id)
        end_tokens = tf.fill(column_shape, self.end_token_id)
        tokens = tf.concat([start_tokens, tokens, end_tokens], axis=1)
        return tokens.to_tensor(), tf.ones_like(tokens).to_tensor()

    def compute_output_spec(self, texts: keras.KerasTensor) -> tuple[keras.KerasTensor, ...]:
        return tuple(keras.KerasTensor((texts.shape[0], None), "int32") for _ in range(2))

    def get_config(self) -> dict[str, Any]:
        vocabulary = self._vocabulary.split("\n")
        return super().get_config() | {
            "window": self.window,
            "lowercase": self.lowercase,
            "vocabulary": vocabulary,
            "start_token": vocabulary[self.start_token_id],
            "end_token": vocabulary[self.end_token_id],
        }
