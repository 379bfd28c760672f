"""Samples that are rows of a table, whose columns contain numbers, categories or dates."""

import collections
import contextlib
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from tfcl.common.errors import UserError, format_suggestion
from tfcl.data import dates
from tfcl.data.arrays import Arrays
from tfcl.data.images import Images
from tfcl.data.numbers import DecimalEvidence, DecimalMark, WrittenNumbers
from tfcl.data.samples import PartialShape, Samples, Shape, mix_bits
from tfcl.data.texts import Texts

type ContentKind = Literal["texts", "images"]
type ColumnKind = Literal["numbers", "categories", "dates"] | ContentKind

SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MISSING_MARKERS = ("", "na", "n/a", "nan", "null", "?", "-", "<na>", "nat", *SPREADSHEET_ERRORS)
# A pattern and its replacement: programs add a decimal point to a code, or drop its leading zeros.
INTEGER_CODE = (r"^(-?)0*(\d+)(\.0+)?$", r"\1\2")
MAX_CELL_MAGNITUDE = 1e19  # Nanoseconds since 1970 fit.
# So many numbers beside a repeated text, such as 4+, or with a unit, are ordinal categories.
_MAX_ORDINAL_CATEGORIES = 10
_MAX_INSPECTED_TEXTS = 2000
_NAN_BITS = np.uint64(0x7FC00000)


@dataclasses.dataclass(frozen=True)
class Table(Samples):
    """A DataFrame, and how to read its cells.

    Attributes:
        frame: Its index names the rows in messages.
        decimal_mark: Of the numbers that are given as text. By default it is inferred.
        decimal_evidence: What the file showed about it, in cells that are numbers now.
        content_kinds: The columns that the user has declared as texts or images.
    """

    frame: pd.DataFrame
    decimal_mark: DecimalMark | None = None
    decimal_evidence: DecimalEvidence = None
    content_kinds: Mapping[str, ContentKind] = dataclasses.field(default_factory=dict)
    kind = "table"

    @classmethod
    def from_values(cls, frame: pd.DataFrame) -> Self:
        old_names = frame.columns.tolist()
        names = [normalize_name(str(name)) for name in old_names]
        check_distinct(names)
        if frame.empty:
            raise UserError(f"The table is empty (shape {frame.shape}). Give it rows and columns.")
        return cls(frame if names == old_names else frame.set_axis(names, axis=1))

    @functools.cached_property
    def _series(self) -> dict[str, pd.Series]:
        return dict(self.frame.items())

    @property
    def columns(self) -> list[str]:
        return list(self._series)

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, frame=self.frame.iloc[rows])

    def compute_hashes(self) -> np.ndarray:
        hashes = np.zeros(len(self), np.uint64)
        for name in sorted(self.columns):
            if self.content_kinds.get(name) == "images":
                column_hashes = self.read_contents(name, "images").compute_hashes()
            elif _has_numeric_type(column := self._series[name]):
                column_hashes = pd.util.hash_array(_convert_to_floats(column))
            else:
                codes, values = self._factorize(name)
                texts = np.array([*map(str, values.tolist()), np.nan], object)
                column_hashes = pd.util.hash_array(texts)[codes]
            hashes = hashes * np.uint64(1_000_003) + column_hashes
        return hashes

    def compute_content_hashes(self) -> np.ndarray:
        hashes = np.zeros(len(self), np.uint64)
        for name in sorted(self.columns):
            if self.content_kinds.get(name) == "images":
                hashes = mix_bits(hashes + self.read_contents(name, "images").compute_hashes())
                continue
            values = None
            with contextlib.suppress(UserError):  # The encoder reports it, if the column is used.
                if (kind := self.infer_kind(name)) in ("numbers", "dates"):
                    values = (
                        self.read_numbers(name)
                        if kind == "numbers"
                        else self.read_dates(name, None)
                    )
            if values is None:
                codes, texts = self.read_categories(name)
                column_hashes = np.append(pd.util.hash_array(np.array(texts, object)), _NAN_BITS)[
                    codes
                ]
            else:  # Parsers and spreadsheets differ in the last digits of a float64.
                column_hashes = (values.astype(np.float32) + np.float32(0)).view(np.uint32)
                column_hashes = np.where(np.isnan(values), _NAN_BITS, column_hashes)
            hashes = mix_bits(hashes + column_hashes)
        return hashes

    def read_contents(self, name: str, kind: ContentKind) -> Samples:
        """Returns a column as `Images`, or as `Texts` in which a missing value is empty."""
        column = self._series[name].astype(object)
        if kind == "images":
            return Images.from_values(column)
        return Texts.from_values(list(map(str, column.fillna(""))))

    def get_native_shape(self, side: int | None = None) -> Shape:
        return (self.frame.shape[1],)

    def resolve_shape(self, accepted_shape: PartialShape, default_shape: Shape) -> Shape:
        return self[:1]._convert_to_arrays().resolve_shape(accepted_shape)

    def iterate_batches(self, shape: Shape, batch_size: int) -> Iterator[np.ndarray]:
        """For a model that was fitted to arrays: all columns as numbers, in their order."""
        return self._convert_to_arrays().iterate_batches(shape, batch_size)

    def _convert_to_arrays(self) -> Arrays:
        columns = [self.read_numbers(name) for name in self.columns]
        return Arrays.from_values(np.column_stack(columns).astype(np.float32))

    def get_names(self, rows: Iterable[int]) -> list[str]:
        return [f"row {label}" for label in self.frame.index]

    def check_has_columns(self, names: Iterable[str], known_names: Iterable[str]) -> None:
        for name in names:
            if name not in self._series:
                suggestion = format_suggestion(name, set(self.columns) - set(known_names))
                hint = suggestion or " Add it, empty if necessary."
                raise UserError(f"The table lacks the model's column {name!r}.{hint}")

    def declares_categories(self, name: str) -> bool:
        return isinstance(self._series[name].dtype, pd.CategoricalDtype)

    def is_empty_column(self, name: str) -> bool:
        if _has_numeric_type(column := self._series[name]):
            return bool(np.isnan(_convert_to_floats(column)).all())
        return not self.read_categories(name)[1]

    def infer_kind(self, name: str) -> ColumnKind:
        """Returns what most of a column's cells are, even if others cannot be read as such."""
        column = self._series[name]
        if name in self.content_kinds:
            return self.content_kinds[name]
        if self.declares_categories(name):
            return "categories"
        if _has_numeric_type(column):
            return "numbers"
        if column.dtype.kind == "M":
            return "dates"
        codes, texts = self._read_texts(name)
        counts = np.bincount(codes[codes >= 0], minlength=len(texts))
        step = len(texts) // _MAX_INSPECTED_TEXTS + 1
        texts = texts[::step]
        counts = counts[::step]
        is_date = pd.Series(texts, dtype="str").str.fullmatch(dates.DATE_PATTERN).to_numpy(bool)
        if 2 * counts[is_date].sum() > counts.sum():
            return "dates"
        numbers = WrittenNumbers.from_texts(texts)
        is_number = numbers.find_numbers()
        has_few_numbers = is_number.sum() <= _MAX_ORDINAL_CATEGORIES
        are_integers = not any(re.search(r"\d[.,]\d*[1-9]", t) for t in np.array(texts)[is_number])
        has_label = (counts[~is_number] > 1).any() or (
            numbers.get_unit().isalpha() and counts.mean() > 2
        )
        is_ordinal = has_few_numbers and are_integers and has_label
        return (
            "categories" if is_ordinal or 2 * counts[is_number].sum() < counts.sum() else "numbers"
        )

    def read_numbers(self, name: str, decimal_mark: DecimalMark | None = None) -> np.ndarray:
        """Returns a column as float64, with NaN for missing values.

        Args:
            name: The column.
            decimal_mark: Applies if the table does not show which one it uses.
        """
        column = self._series[name]
        if _has_numeric_type(column):
            values = _convert_to_floats(column)
            is_invalid = np.abs(values) > MAX_CELL_MAGNITUDE
        else:
            codes, _ = self._read_texts(name)
            mark = self.find_decimal_mark(name, decimal_mark) or "."
            values = np.append(self.split_numbers(name).parse(mark), np.nan)[codes]
            is_invalid = (codes >= 0) & ~(np.abs(values) <= MAX_CELL_MAGNITUDE)
        self._check_cells(
            name, is_invalid, "numbers", f"a number up to {MAX_CELL_MAGNITUDE:g} like the others"
        )
        return values

    def find_decimal_mark(self, name: str, default: DecimalMark | None) -> DecimalMark | None:
        """Returns the mark of a column of numbers, or None if it makes no difference.

        If both marks fit, as for 1,250, it is that of the other columns, else `default`.
        """
        if _has_numeric_type(self._series[name]):
            return None
        numbers = self.split_numbers(name)
        marked = numbers.texts[numbers.parts["digits"].str.contains("[.,]")]
        if self.decimal_mark or marked.empty:
            return self.decimal_mark
        if len(marks := numbers.find_decimal_marks()) == 2:
            marks = self._evident_decimal_marks or ({default} if default else marks)
        has_comma = marked.str.contains(",").any()
        if len(marks) == 2 and not has_comma and self.decimal_evidence not in ("both", "unclear"):
            return "."
        if len(marks) == 2:
            raise UserError(
                f"The column {name!r} has numbers such as {marked.iloc[0]!r}, in which the "
                f"{'comma' if has_comma else 'point'} may mark thousands or decimals. Give the "
                "decimal mark with --decimal, or convert the column to numbers."
            )
        return next(iter(marks), ".")

    @functools.cached_property
    def _evident_decimal_marks(self) -> set[DecimalMark]:
        """The marks of the columns of numbers that can be read in only one way."""
        if self.decimal_evidence in (".", ","):
            return {self.decimal_evidence}
        if self.decimal_evidence == "both":
            return {".", ","}
        marks: set[DecimalMark] = set()
        for name, column in self._series.items():
            if not _has_numeric_type(column) and self.infer_kind(name) == "numbers":
                column_marks = self.split_numbers(name).find_decimal_marks()
                marks |= column_marks if len(column_marks) == 1 else set()
        return marks

    def read_dates(self, name: str, is_day_first: bool | None) -> np.ndarray:
        """Returns a column as seconds since 1970, with NaN for missing values."""
        column = self._series[name]
        if column.dtype.kind == "M":
            return dates.convert_to_seconds(column)
        codes, texts = self._read_texts(name)
        series = pd.Series(texts, dtype="str")
        if is_day_first is None:
            is_day_first = dates.infer_day_first(series)
        values = np.append(dates.parse_dates(series, bool(is_day_first)), np.nan)[codes]
        self._check_cells(name, (codes >= 0) & np.isnan(values), "dates", "a date like 2024-01-31")
        return values

    def infer_day_first(self, name: str) -> bool | None:
        """Returns whether a column of dates starts with the day, or None if it does not show it."""
        if self._series[name].dtype.kind == "M":
            return None
        return dates.infer_day_first(pd.Series(self._read_texts(name)[1], dtype="str"))

    def _check_cells(self, name: str, is_invalid: np.ndarray, kind: str, example: str) -> None:
        if is_invalid.any():
            index = is_invalid.argmax()
            raise UserError(
                f"The column {name!r} contains {kind}, but has "
                f"{str(self._series[name].iloc[index])!r} "
                f"in row {self.frame.index[index]}. Write {example}, or leave the cell empty. "
                "Otherwise read the column as categories (--category_columns) or exclude it "
                "(--ignore_columns)."
            )

    def read_categories(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Returns each cell's index among the column's sorted categories, or −1, and those.

        Case, extra spaces and a code's leading zeros are ignored.
        """
        key = (name, "categories")
        if key not in self._cache:
            codes, texts = self._read_texts(name)
            pattern = re.compile(INTEGER_CODE[0])
            texts = [pattern.sub(INTEGER_CODE[1], collapse_spaces(text)) for text in texts]
            self._cache[key] = _merge_equal_texts(codes, texts)
        return self._cache[key]

    def split_numbers(self, name: str) -> WrittenNumbers:
        key = (name, "numbers")
        if key not in self._cache:
            self._cache[key] = WrittenNumbers.from_texts(self._read_texts(name)[1])
        return self._cache[key]

    def _read_texts(self, name: str) -> tuple[np.ndarray, list[str]]:
        key = (name, "texts")
        if key not in self._cache:
            codes, values = self._factorize(name)
            texts = [normalize_name(str(value)).lower() for value in values.tolist()]
            self._cache[key] = _merge_equal_texts(codes, texts)
        return self._cache[key]

    def _factorize(self, name: str) -> tuple[np.ndarray, Any]:
        key = (name, "values")
        if key not in self._cache:
            try:
                column = self._series[name]
                self._cache[key] = pd.factorize(
                    column.values if column.dtype == object else column.array
                )
            except (TypeError, NotImplementedError) as error:
                raise UserError(
                    f"The cells of the column {name!r} contain several values each. Give each "
                    "value a column, or give embeddings as an array."
                ) from error
        return self._cache[key]

    @functools.cached_property
    def _cache(self) -> dict[tuple[str, str], Any]:
        """Each step of reading a column, since an update reads it several times."""
        return {}


def normalize_name(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def collapse_spaces(text: str) -> str:
    """Replaces each run of white space, such as a no-break space, by one space."""
    return " ".join(text.split())


def check_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        name = collections.Counter(names).most_common(1)[0][0]
        raise UserError(f"Two columns are called {name!r}. Rename or remove one.")


def _merge_equal_texts(codes: np.ndarray, texts: list[str]) -> tuple[np.ndarray, list[str]]:
    """Renumbers `codes`, which index `texts`, by the sorted texts that are not missing markers."""
    indices = {text: i for i, text in enumerate(sorted(set(texts).difference(MISSING_MARKERS)))}
    return np.array([*(indices.get(text, -1) for text in texts), -1], np.int32)[codes], list(
        indices
    )


def _has_numeric_type(column: pd.Series) -> bool:
    return column.dtype.kind in "biufm"


def _convert_to_floats(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if isinstance(column.dtype, np.dtype):  # Much faster for small tables.
        return np.asarray(column.values, float)
    return column.to_numpy(float, na_value=np.nan)
