"""What CSV files and worksheets have in common: rows above and below the data."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfcl.common.errors import UserError
from tfcl.data.numbers import DecimalEvidence
from tfcl.data.tables import normalize_name

MAX_TITLE_ROWS = 50
_MIN_SUMMED_ROWS = 3
_TOTAL_PATTERN = r"(?i)\W*((grand|sub) ?)?(totals?|totale|sum|summe|somme|suma|gesamt|totaal)\W*"


class Request(NamedTuple):
    """What the caller knows about a file's columns.

    Attributes:
        expected: Names by which the header is recognized.
        literal: Columns to keep as they are written, in which only an empty cell is missing.
        categorical: Columns that must not become numbers.
    """

    expected: Collection[str]
    literal: Collection[str]
    categorical: Collection[str]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The cells of a table file.

    Attributes:
        frame: Its index numbers the rows as an editor does. A column's name may be empty or
            repeated.
        first_row: The number of the first row below the header.
        decimal_evidence: See `Table`.
        skipped: Descriptions of the rows that are not data.
    """

    frame: pd.DataFrame
    first_row: int
    decimal_evidence: DecimalEvidence = None
    skipped: tuple[str, ...] = ()


def score_header(row: Sequence[object], expected: Collection[str]) -> tuple[int, int]:
    """Returns the number of `expected` names in `row`, and of its cells that are not empty."""
    names = [normalize_name(str(cell)) for cell in row if not pd.isna(cell)]
    return len(set(expected).intersection(names)), sum(map(bool, names))


def remove_non_data_rows(sheet: Sheet, path: Path) -> Sheet:
    """Removes repeated headers, and the empty rows, notes and totals at the end."""
    frame = sheet.frame
    skipped = []
    named_indices = np.flatnonzero(frame.columns != "")
    if len(named_indices) > 1 and all(frame.dtypes.iloc[i].kind == "O" for i in named_indices):
        is_header = np.logical_and.reduce(
            [
                frame.iloc[:, i].astype(str).str.strip(" \ufeff") == frame.columns[i]
                for i in named_indices
            ]
        )
        skipped += [f"row {row}, which repeats the header" for row in frame.index[is_header]]
        frame = frame[~is_header]
    end = len(frame)
    while end:
        if frame.iloc[end - 1].notna().any():
            if not (description := _describe_footer(frame.iloc[:end])):
                break
            skipped.append(f"row {frame.index[end - 1]}, {description}")
        end -= 1
    if not end:
        raise UserError(f"{path} has no rows below its header. Give it a header and data.")
    return dataclasses.replace(sheet, frame=frame.iloc[:end], skipped=tuple(skipped))


def _describe_footer(frame: pd.DataFrame) -> str | None:
    """Returns what the last row is, if it is a note or the total of the rows above."""
    last = frame.iloc[-1]
    filled_indices = np.flatnonzero(last.notna())
    texts = {i: last.iloc[i] for i in filled_indices if isinstance(last.iloc[i], str)}
    new_texts = [text for i, text in texts.items() if (frame.iloc[:-1, i] != text).all()]
    if frame.shape[1] > 1 and filled_indices.tolist() == [0] and new_texts:
        is_prose = len(new_texts[0].split()) > 1 or not any(map(str.isalnum, new_texts[0]))
        others = frame.iloc[:-1, 0].dropna().astype(str).tail(MAX_TITLE_ROWS)
        is_complete_above = frame.iloc[-MAX_TITLE_ROWS:, 1:].notna().any(axis=1).mean() > 0.5
        if (
            is_prose
            and is_complete_above
            and (frame.shape[1] > 2 or not others.str.contains(" ").any())
        ):
            return "a note"

    numbers = pd.to_numeric(last, errors="coerce").to_numpy(float)
    sum_count = 0
    for index in np.flatnonzero(np.abs(numbers) > 0):
        values = pd.to_numeric(frame.iloc[:-1, index], errors="coerce")
        if not np.isclose(numbers[index], float(values.sum()), rtol=1e-4, atol=0):
            break
        sum_count += int(np.count_nonzero(values.fillna(0))) >= _MIN_SUMMED_ROWS
    is_named = pd.Series(new_texts, dtype="str").str.fullmatch(_TOTAL_PATTERN).any()
    # A class may be called "total", but then the row's numbers are no sums.
    has_few_cells = len(filled_indices) < frame.shape[1]
    return "a total" if sum_count > 1 or (is_named and (sum_count or has_few_cells)) else None
