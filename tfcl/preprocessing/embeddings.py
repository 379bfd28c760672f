"""The encoder of a table's column of texts or images."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tfcl.data.tables import ContentKind, Table
from tfcl.preprocessing.column import ColumnEncoder

if TYPE_CHECKING:
    from tfcl.extractors.extractor import Extractor

EXTRACTOR_ROLES = {"texts": "text_extractor", "images": "image_extractor"}


@dataclasses.dataclass(frozen=True)
class EmbeddingEncoder(ColumnEncoder):
    """One numeric field for each of an extractor's features."""

    kind: ContentKind  # type: ignore[misc]
    extractor: Extractor

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind}

    @property
    def width(self) -> int:
        return self.extractor.feature_count

    def list_fields(self, name: str) -> dict[str, tuple[str, ...] | None]:
        return dict.fromkeys(f"{name} (feature {index})" for index in range(self.width))

    def read_fields(self, table: Table, name: str) -> np.ndarray:
        return table.read_contents(name, self.kind).compute_features(self.extractor)

    def expand_fields(self, fields: np.ndarray, out: np.ndarray) -> None:
        out[:] = fields

    def extend(self, table: Table, name: str) -> Self:
        return self
