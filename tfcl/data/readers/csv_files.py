"""CSV and TSV files, as spreadsheets and scripts save them. pandas parses them."""

import codecs
import contextlib
import csv
import io
import itertools
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from bs4.dammit import UnicodeDammit
from pandas.io.common import get_handle

from tfcl.common.errors import UserError, summarize_error
from tfcl.data.numbers import DecimalEvidence
from tfcl.data.readers.columns import Columns, get_table_suffix
from tfcl.data.readers.sheets import MAX_TITLE_ROWS, Request, Sheet, score_header
from tfcl.data.tables import MISSING_MARKERS, normalize_name

_SEPARATORS = ",;\t|"
_HEAD_BYTES = 2**22
_INSPECTED_ROWS = 1000
_GROUPED_BY_POINTS = r"[-+]?[1-9]\d{0,2}\.\d{3}"
_MISSING_SPELLINGS = [*MISSING_MARKERS, *map(str.upper, MISSING_MARKERS), "NaN"]


def read_csv_sheet(path: Path, columns: Columns, request: Request) -> Sheet:
    with _explain_errors(path):
        with get_handle(path, "rb", compression="infer", is_text=False) as handles:
            head = handles.handle.read(_HEAD_BYTES) + handles.handle.readline()
        head += b"\0" * (len(head) % 2) if head.startswith(codecs.BOM_UTF16_LE) else b""
        encoding = (
            columns.encoding
            or UnicodeDammit(head, user_encodings=["utf-8", "cp1252"]).original_encoding
        )
        encoding = (
            "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else encoding
        )
        text = head.decode(encoding or "utf-8").removeprefix("\ufeff")
        separator, header_index, names = _find_header(
            text, get_table_suffix(path) == ".tsv", request
        )

        def parse_rows(**options: Any) -> pd.DataFrame:
            """The columns are numbered, since their names may be empty or repeated."""
            return pd.read_csv(
                path,
                sep=separator,
                encoding=encoding,
                skiprows=header_index + 1,
                header=None,
                names=range(len(names)),
                index_col=False,
                skipinitialspace=separator != "\t",
                skip_blank_lines=len(names) > 1,  # With one column, that is an empty cell.
                keep_default_na=False,
                na_values={
                    index: [""] if name in request.literal else _MISSING_SPELLINGS
                    for index, name in enumerate(names)
                },
                **options,
            )

        text_indices = [
            i for i, n in enumerate(names) if n in request.literal or n in request.categorical
        ]
        cells = parse_rows(dtype=str, nrows=_INSPECTED_ROWS).drop(columns=text_indices)
        cells = cells.loc[:, [names[index] not in columns.ignore_columns for index in cells]]
        evidence, grouped_indices = _find_decimal_evidence(cells, separator)
        decimal_mark = columns.decimal or evidence
        if decimal_mark in (",", "both", "unclear"):
            text_indices += grouped_indices
        frame = parse_rows(
            dtype=dict.fromkeys(text_indices, str), decimal="," if decimal_mark == "," else "."
        )
        # pandas infers types chunk by chunk, so one code can be text here and a number there.
        if mixed := [i for i in frame if pd.api.types.infer_dtype(frame[i]).startswith("mixed")]:
            frame[mixed] = parse_rows(dtype=str, usecols=mixed)
    first_row = header_index + 2
    frame.index += first_row
    _check_quotes(frame, separator, path)
    return Sheet(frame.set_axis(names, axis=1), first_row, evidence)


def _find_header(text: str, prefers_tabs: bool, request: Request) -> tuple[str, int, list[str]]:
    """Returns the separator, and the index and names of the row that best matches `request`.

    It is the earliest of the rows with most expected names, and then with most cells. Without any
    expected name, it is the first row that is not a lone cell.
    """
    candidates = []
    for rank, separator in enumerate("\t" * prefers_tabs + _SEPARATORS):
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=separator != "\t"
        )
        with contextlib.suppress(csv.Error):  # A very long cell, as after a stray quotation mark.
            for index, row in enumerate(itertools.islice(reader, MAX_TITLE_ROWS)):
                match_count, cell_count = score_header(row, request.expected)
                is_plausible = cell_count > 1 and not request.expected
                key = (
                    match_count,
                    cell_count * bool(match_count),
                    is_plausible,
                    bool(cell_count),
                    -index,
                    cell_count,
                    -rank,
                )
                candidates.append((key, separator, index, row))
    _, separator, index, row = max(candidates, default=((), ",", 0, []))
    return separator, index, list(map(normalize_name, row)) or [""]


def _find_decimal_evidence(
    cells: pd.DataFrame, separator: str
) -> tuple[DecimalEvidence, list[int]]:
    """Returns the decimal mark that the first rows show, and the columns with numbers like 1.250.

    Those must be read as text unless the mark is a point, since pandas would take them for 1.25.
    """
    marks = set()
    grouped_indices = []
    has_ungrouped_integer = False
    for index, column in cells.items():
        texts = column.dropna().str.strip()
        if not texts.str.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?").all():
            continue
        for mark in ".,":
            is_decimal = texts.str.fullmatch(
                rf"[-+]?(\d*|\d{{1,3}}([.,]\d{{3}})+)[{mark}]\d+([eE].*)?"
            )
            if (is_decimal & ~texts.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+")).any():
                marks.add(mark)
        if (is_grouped := texts.str.fullmatch(_GROUPED_BY_POINTS)).any():
            grouped_indices.append(index)
            has_ungrouped_integer |= not is_grouped.all()
    if marks:
        return ("both" if len(marks) > 1 else "." if "." in marks else ","), grouped_indices
    is_unclear = separator == ";" or (separator != "," and has_ungrouped_integer)
    return ("unclear" if is_unclear else None), grouped_indices


def _check_quotes(frame: pd.DataFrame, separator: str, path: Path) -> None:
    """Rejects a cell in which two stray quotation marks have enclosed other rows.

    Its lines divide into exactly the cells of rows, and one of those cells fits its column.
    """
    column_count = frame.shape[1]
    for index, column in frame.select_dtypes(["object", "string"]).items():
        texts = column.dropna().astype(str)
        for row, text in texts[texts.str.contains("\n", regex=False)].items():
            lines = [line.split(separator) for line in text.splitlines() if line]
            lines = [[""] * index + lines[0], *lines[1:]] if lines else []
            widths = [column_count] * (len(lines) - 1) + [index + 1]
            if (
                len(lines) > 1
                and list(map(len, lines)) == widths
                and any(
                    _fits_column(cell, frame[i])
                    for line in lines
                    for i, cell in enumerate(line)
                    if i != index
                )
            ):
                raise UserError(
                    f"A quotation mark in row {row} of {path} opens a cell that contains "
                    f"{len(lines) - 1} further rows. Remove the mark, or save the file with its "
                    "cells quoted."
                )


def _fits_column(cell: str, column: pd.Series) -> bool:
    if column.dtype.kind in "iuf":
        return bool(pd.notna(pd.to_numeric(cell, errors="coerce")))
    return bool((column == cell.strip()).any())


@contextlib.contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # Those are read again.
            yield
    except UserError:
        raise
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"Cannot decode {path} ({summarize_error(error)}). Give its --encoding, such as cp1252."
        ) from error
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise UserError(
            f"The rows of {path} do not fit its header "
            f"({str(error).strip().rpartition('error: ')[2]}). "
            "Put quotation marks around cells that contain the separator, and double those in a "
            "cell."
        ) from error
    except (EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} ({summarize_error(error)}). Save it again.") from error
