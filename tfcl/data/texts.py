"""Samples that are texts."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tfcl.common.errors import UserError
from tfcl.data.samples import PartialShape, Samples, Shape, SupportsExtract

MAX_TEXT_BYTES = 2**20
_BYTES_PER_SENTENCE = 40
_MIN_COST_BYTES = 20  # For the start and end tokens.


@dataclasses.dataclass(frozen=True)
class Texts(Samples):
    values: np.ndarray  # dtype object, since a fixed-width dtype pads to the longest text.
    kind = "text"

    @classmethod
    def from_values(cls, texts: Sequence[Any]) -> Self:
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                raise UserError(
                    f"Sample {row} is {text!r}, but texts must be strings. Remove or replace it."
                )
            if len(text) > MAX_TEXT_BYTES // 4 and len(_encode_text(text)) > MAX_TEXT_BYTES:
                raise UserError(
                    f"Text {row} exceeds the limit of {MAX_TEXT_BYTES:,} bytes. Split it."
                )
        return cls(np.array(texts, object))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.values[rows])

    def compute_hashes(self) -> np.ndarray:
        digests = (hashlib.sha256(_encode_text(text)).digest()[:8] for text in self.values)
        return np.frombuffer(b"".join(digests), "<u8")

    def get_native_shape(self, side: int | None = None) -> Shape:
        return ()

    def resolve_shape(self, accepted_shape: PartialShape, default_shape: Shape) -> Shape:
        if accepted_shape:
            raise UserError(f"The model expects arrays of shape {accepted_shape}, not texts.")
        return ()

    def iterate_batches(self, shape: Shape, size: int) -> Iterator[np.ndarray]:
        """Yields UTF-8 batches of about `size` sentences, or fewer texts of equal padded size."""
        self.resolve_shape(shape, shape)
        batch: list[bytes] = []
        for text in map(_encode_text, self.values):
            if (
                batch
                and (len(batch) + 1) * max(len(text), _MIN_COST_BYTES) > size * _BYTES_PER_SENTENCE
            ):
                yield np.array(batch, object)
                batch = []
            batch.append(text)
        yield np.array(batch, object)

    def compute_features(self, extractor: SupportsExtract) -> np.ndarray:
        """Batches the texts by length, since a batch is padded to its longest text."""
        order = np.argsort([len(_encode_text(text)) for text in self.values], kind="stable")
        return extractor.extract(self[order])[np.argsort(order)]

    def get_names(self, rows: Iterable[int]) -> list[str]:
        return self.values.tolist()


def _encode_text(text: str) -> bytes:
    return text.encode(errors="replace")
