"""The composite encoder of a table: one `ColumnEncoder` per column, side by side."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import scipy.sparse

from tfcl.common.errors import UserError, format_list, format_suggestion
from tfcl.common.progress import logger
from tfcl.data.samples import Kind, Samples, Shape
from tfcl.data.schema import Schema
from tfcl.data.tables import Table
from tfcl.preprocessing.categorical import CategoricalEncoder, are_sentences
from tfcl.preprocessing.column import ColumnEncoder
from tfcl.preprocessing.dates import DateEncoder
from tfcl.preprocessing.embeddings import EXTRACTOR_ROLES, EmbeddingEncoder
from tfcl.preprocessing.encoders import MAX_FEATURES, Encoder
from tfcl.preprocessing.numeric import NumericEncoder
from tfcl.statistics.column_profile import ColumnProfile

if TYPE_CHECKING:
    from tfcl.extractors.extractor import Extractor

_BLOCK_ROWS = 1000  # A block is written column by column, so it must fit in the cache.
_ENCODER_TYPES: dict[str, Any] = {
    encoder_type.kind: encoder_type
    for encoder_type in (NumericEncoder, CategoricalEncoder, DateEncoder)
}


@dataclasses.dataclass(frozen=True)
class TableEncoder(Encoder):
    """Matches columns by name.

    Attributes:
        columns: The encoder of each column that is used.
        names: All columns so far, including the excluded ones.
        is_dense: Whether it gives dense features, and not the compact rows of `schema`.
        optional_names: Columns that a table may lack: those added later or once ignored.
    """

    columns: dict[str, ColumnEncoder]
    names: list[str]
    is_dense: bool
    optional_names: tuple[str, ...] = ()
    depends_on_samples = True

    @classmethod
    def fit(cls, table: Table, is_dense: bool, extractors: Mapping[str, Extractor]) -> Self:
        """`extractors` has one for each of the table's `content_kinds`, by its role."""
        columns = {
            name: _create_column(table, name, is_dense, extractors) for name in table.columns
        }
        encoder = cls(columns, table.columns, is_dense)
        if is_dense:  # Otherwise the method finds identifiers, with the evidence of all tasks.
            encoder = encoder._exclude_identifiers(table)
        if encoder.width > MAX_FEATURES:
            raise UserError(f"A row has {encoder.width} features; the limit is {MAX_FEATURES}.")
        return encoder.extend(table)

    def _exclude_identifiers(self, table: Table) -> Self:
        names = [name for name, column in self.columns.items() if column.kind == "numbers"]
        if len(self.columns) < 2 or not names:
            return self
        numbers = np.column_stack([table.read_numbers(name) for name in names])
        is_identifier = ColumnProfile.from_rows(
            numbers, np.ones(len(names), bool)
        ).find_identifiers()
        excluded_names = list(itertools.compress(names, is_identifier))
        if not 0 < len(excluded_names) < len(self.columns):
            return self
        logger.warning(
            "Excluded as identifiers, since they never repeat: %s.", format_list(excluded_names)
        )
        return self.drop_columns(excluded_names)

    @classmethod
    def from_config(cls, config: dict[str, Any], extractors: Mapping[str, Extractor]) -> Self:
        columns = {
            name: EmbeddingEncoder(column["kind"], extractors[EXTRACTOR_ROLES[column["kind"]]])
            if column["kind"] in EXTRACTOR_ROLES
            else _ENCODER_TYPES[column["kind"]].from_config(column)
            for name, column in config["columns"].items()
        }
        return cls(columns, config["names"], config["dense"], tuple(config["optional"]))

    def to_config(self) -> dict[str, Any]:
        return super().to_config() | {
            "columns": {name: column.to_config() for name, column in self.columns.items()},
            "names": self.names,
            "dense": self.is_dense,
            "optional": list(self.optional_names),
        }

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return (len(self.names),)

    @property
    def extractors(self) -> dict[str, Extractor]:
        return {
            EXTRACTOR_ROLES[column.kind]: column.extractor
            for column in self.columns.values()
            if isinstance(column, EmbeddingEncoder)
        }

    @property
    def column_names(self) -> list[str]:
        return self.names

    @property
    def column_kinds(self) -> dict[str, str]:
        return {name: column.kind for name, column in self.columns.items()}

    @property
    def output_kind(self) -> Kind:
        return "vector" if self.is_dense else "table"

    @functools.cached_property
    def schema(self) -> Schema:
        fields = [
            (*field, isinstance(column, EmbeddingEncoder))
            for name, column in self.columns.items()
            for field in column.list_fields(name).items()
        ]
        names, vocabularies, is_embedding = zip(*fields, strict=True)
        return Schema(names, vocabularies, tuple(np.flatnonzero(is_embedding).tolist()))

    @property
    def width(self) -> int:
        return sum(self._get_width(name) for name in self.columns)

    def _get_width(self, name: str) -> int:
        column = self.columns[name]
        return column.width if self.is_dense else len(column.list_fields(name))

    @functools.cached_property
    def feature_slices(self) -> dict[str, slice]:
        """Each column's features within an encoded row."""
        bounds = itertools.accumulate(map(self._get_width, self.columns), initial=0)
        slices = itertools.starmap(slice, itertools.pairwise(bounds))
        return dict(zip(self.columns, slices, strict=True))

    def encode(self, samples: Samples) -> np.ndarray:
        """Returns float32 dense features, or float64 compact rows."""
        table = self._convert_to_table(samples)
        fields = {name: column.read_fields(table, name) for name, column in self.columns.items()}
        features = np.empty((len(table), self.width), np.float32 if self.is_dense else float)
        for start in range(0, len(features), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = np.empty_like(features[rows], order="F")
            for name, column in self.columns.items():
                if self.is_dense:
                    column.expand_fields(fields[name][rows], block[:, self.feature_slices[name]])
                else:
                    block[:, self.feature_slices[name]] = fields[name][rows]
            features[rows] = block
        return features

    def extend(self, samples: Samples) -> Self:
        """Adds the task's categories. For compact rows, it also adds the task's new columns."""
        table = self._convert_to_table(samples)
        new_names = [name for name in table.columns if name not in self.names]
        if new_names and self.is_dense:
            raise UserError(
                f"The model was not started with the column {new_names[0]!r}, and only the mixture "
                "can add one. Exclude it (--ignore_columns), or start a new model."
            )
        columns = self.columns | {
            name: _create_column(table, name, False, self.extractors) for name in new_names
        }
        for name, column in columns.items():
            if isinstance(column, NumericEncoder) and not (column.has_values or self.is_dense):
                column = _create_column(table, name, False, self.extractors)
            columns[name] = column.extend(table, name)
        if columns == self.columns:
            return self
        optional_names = (*self.optional_names, *new_names)
        return type(self)(columns, self.names + new_names, self.is_dense, optional_names)

    def drop_columns(self, names: Collection[str]) -> Self:
        """Returns an encoder that ignores these columns from now on."""
        for name in names:
            if name not in self.columns:
                suggestion = format_suggestion(name, self.columns)
                raise UserError(f"The model has no column {name!r}; see tfcl describe.{suggestion}")
        columns = {name: column for name, column in self.columns.items() if name not in names}
        if not columns:
            raise UserError("That would drop every column. Delete the model instead.")
        return dataclasses.replace(self, columns=columns)

    def select_categories(self, is_kept: np.ndarray) -> Self:
        """Returns an encoder with only the categories whose levels of `schema` are `is_kept`."""

        def select_in_column(name: str, column: ColumnEncoder) -> ColumnEncoder:
            if not isinstance(column, CategoricalEncoder):
                return column
            first_level = self.schema.level_starts[self.feature_slices[name].start] + 1
            return column.select_categories(is_kept[first_level:])

        return self._map_columns(select_in_column)

    def ensure_capacity(self) -> Self:
        return self._map_columns(lambda _, column: column.ensure_capacity())

    def merge(self, other: Self) -> Self:
        return self._map_columns(lambda name, column: column.merge(other.columns[name]))

    def refit(self, mean_features: np.ndarray) -> Self:
        return self._map_columns(
            lambda name, column: column.refit(mean_features[self.feature_slices[name]])
        )

    def compute_feature_map(self, target: Self) -> scipy.sparse.csr_array | None:
        blocks = scipy.sparse.lil_array((self.width, target.width))
        for name, column in target.columns.items():
            block = self.columns[name].compute_feature_map(column)
            blocks[self.feature_slices[name], target.feature_slices[name]] = block
        feature_map = blocks.tocsr()
        is_identity = (
            self.width == target.width
            and not (feature_map - scipy.sparse.eye_array(self.width)).count_nonzero()
        )
        return None if is_identity else feature_map

    def _convert_to_table(self, samples: Samples) -> Table:
        """Returns a table with all of `columns`. An array's are `names`, in order."""
        if not isinstance(samples, Table):
            if samples.kind in ("text", "image") and self.extractors:
                raise UserError(
                    f"The model takes a table with the columns {format_list(self.names)}."
                )
            return Table(pd.DataFrame(samples.load(self.shape), columns=self.names))
        samples.check_has_columns(self._list_required(self.columns), self.names)
        if absent_names := [name for name in self.optional_names if name not in samples.columns]:
            frame = samples.frame.assign(**dict.fromkeys(absent_names, np.nan))
            return dataclasses.replace(samples, frame=frame)
        return samples

    def _list_required(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.optional_names]

    def _map_columns(self, function: Callable[[str, ColumnEncoder], ColumnEncoder]) -> Self:
        columns = {name: function(name, column) for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns)


def _create_column(
    table: Table, name: str, is_dense: bool, extractors: Mapping[str, Extractor]
) -> ColumnEncoder:
    match kind := table.infer_kind(name):
        case "texts" | "images":
            if EXTRACTOR_ROLES[kind] not in extractors:
                raise UserError(
                    f"The model has no extractor for the {kind} in {name!r}. Start a new one."
                )
            return EmbeddingEncoder(kind, extractors[EXTRACTOR_ROLES[kind]])
        case "categories" if "text_extractor" in extractors and _has_free_text(table, name):
            return EmbeddingEncoder("texts", extractors["text_extractor"])
        case "categories":
            return CategoricalEncoder.create(table, name, is_dense)
        case "dates":
            return DateEncoder()
    return NumericEncoder.fit_dense(table, name) if is_dense else NumericEncoder()


def _has_free_text(table: Table, name: str) -> bool:
    texts = table.read_categories(name)[1]
    return (
        not table.declares_categories(name) and 2 * len(texts) > len(table) and are_sentences(texts)
    )
