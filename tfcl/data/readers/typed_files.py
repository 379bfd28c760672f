"""Table files whose cells have types: Parquet, JSON Lines and Excel."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.json
from pandas.io.common import get_handle

from tfcl.common.errors import UserError, format_list, summarize_error
from tfcl.data.readers.sheets import MAX_TITLE_ROWS, Request, Sheet, score_header
from tfcl.data.tables import normalize_name


def read_parquet_sheet(path: Path) -> Sheet:
    with _explain_errors(path, "Parquet"):
        frame = pd.read_parquet(path)
    return _create_sheet(frame.reset_index(drop=not any(frame.index.names)))


def read_json_sheet(path: Path) -> Sheet:
    with _explain_errors(path, "JSON Lines"):
        try:
            with get_handle(path, "rb", compression="infer", is_text=False) as handles:
                frame = pyarrow.json.read_json(handles.handle).to_pandas()
        except (
            pyarrow.ArrowInvalid
        ):  # Only this slower reader takes a key with values of two types.
            frame = pd.read_json(
                path,
                lines=True,
                dtype=False,
                convert_dates=False,
                precise_float=True,
                encoding="utf-8-sig",
            )
    return _create_sheet(frame)


def read_excel_sheet(path: Path, sheet_name: str, request: Request) -> Sheet:
    """Reads the named worksheet, or else the only one whose header matches `request` best."""
    with _explain_errors(path, "Excel"), pd.ExcelFile(path, engine="calamine") as workbook:
        names = [name for name in workbook.sheet_names if sheet_name in ("", name)]
        if not names:
            raise UserError(
                f"{path} has no --sheet={sheet_name}, only {format_list(workbook.sheet_names)}."
            )
        grids = {
            name: workbook.parse(
                name, header=None, dtype=object, keep_default_na=False, na_values=[""]
            )
            for name in names
        }
    headers = {}
    for name, grid in grids.items():
        scores = [score_header(row, request.expected) for row in grid[:MAX_TITLE_ROWS].to_numpy()]
        scores = [(matches, count if matches else min(count, 2)) for matches, count in scores]
        if scores:
            headers[name] = (max(scores)[0], scores.index(max(scores)))
    if not headers:
        raise UserError(f"{path} has no rows. Give it a header and data.")
    best_names = [name for name in headers if headers[name][0] == max(headers.values())[0]]
    if len(best_names) > 1 and headers[best_names[0]][0]:
        raise UserError(
            f"Several worksheets of {path} have the columns: {format_list(best_names)}. Choose "
            "one with --sheet."
        )
    grid = grids[best_names[0]]
    header_index = headers[best_names[0]][1]
    frame = grid[header_index + 1 :].set_axis(grid.iloc[header_index].fillna("").tolist(), axis=1)
    return _create_sheet(frame, header_index + 2)


def _create_sheet(frame: pd.DataFrame, first_row: int = 1) -> Sheet:
    frame = frame.set_axis([normalize_name(str(name)) for name in frame.columns], axis=1)
    return Sheet(frame.set_axis(pd.RangeIndex(first_row, first_row + len(frame))), first_row)


@contextlib.contextmanager
def _explain_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except UserError, FileNotFoundError, PermissionError, MemoryError:
        raise
    except Exception as error:  # Each library has its own exception types.
        raise UserError(
            f"{path} is not a valid {format_name} file ({summarize_error(error)})."
        ) from error
