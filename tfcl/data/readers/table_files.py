"""Table files, each row of which is a table's row, or has a text or an image's path."""

import dataclasses
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from tfcl.common.errors import UserError, format_list, format_skipped, format_suggestion
from tfcl.common.progress import logger
from tfcl.data.dataset import Dataset, Labelled, convert_weights
from tfcl.data.decoding import expand_image_path
from tfcl.data.labels import convert_labels
from tfcl.data.readers.columns import (
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    ColumnDefaults,
    Columns,
    get_table_suffix,
)
from tfcl.data.readers.sheets import Request, Sheet, remove_non_data_rows
from tfcl.data.samples import Samples
from tfcl.data.tables import INTEGER_CODE, SPREADSHEET_ERRORS, Table, check_distinct


def read_table_dataset(path: Path, columns: Columns, column_defaults: ColumnDefaults) -> Dataset:
    sheet, names = _read_sheet(path, columns, column_defaults)
    if not columns.label_column:
        raise UserError(
            f"Which column of {path} contains the labels? Give --label_column one of "
            f"{format_list(names, 30)}."
        )
    absent_flags = [f for f in column_defaults.optional_flags if getattr(columns, f) not in names]
    columns = Columns.from_dict(columns.to_dict() | dict.fromkeys(absent_flags, ""))
    for flag in ("label_column", "id_column", "weight_column"):
        _check_has_columns(path, names, flag, getattr(columns, flag))
    _check_has_columns(path, names, "category_columns", *columns.category_columns)
    new_ignored = set(columns.ignore_columns) - set(column_defaults.ignored)
    _check_has_columns(path, names, "ignore_columns", *new_ignored)
    frame = sheet.frame
    if frame[columns.label_column].hasnans:
        frame = frame.dropna(how="all")

    codes, labels = pd.factorize(_read_required(frame, columns.label_column, path))
    y = convert_labels(labels.to_numpy(object), len(labels), str(path))[codes]
    weights = None
    if name := columns.weight_column:
        values = _create_table(frame[[name]], sheet, columns).read_numbers(name)
        weights = convert_weights(values, len(y), f"The column {name!r} of {path}")
    ids = None
    if name := columns.id_column:
        # Spreadsheets drop a code's leading zeros, and pandas adds a decimal point.
        texts = _read_required(frame, name, path).str.replace(*INTEGER_CODE, regex=True)
        ids = texts.to_numpy(object)
    data = Labelled(
        _create_samples(frame, sheet, columns, path, column_defaults.kind), y, weights, ids
    )
    return Dataset(str(path), data, skipped=sheet.skipped)


def read_table_inputs(
    path: Path, columns: Columns, column_defaults: ColumnDefaults
) -> tuple[Samples, list[str] | list[int]]:
    """Returns the samples, and for each its id, else its path, else its row number from 0."""
    sheet, _ = _read_sheet(path, columns, column_defaults)
    if skipped_rows := [item for item in sheet.skipped if item.startswith("row")]:
        logger.info(format_skipped(skipped_rows))
    frame = sheet.frame.dropna(how="all") if columns.image_column else sheet.frame
    name = next((n for n in (columns.id_column, columns.image_column) if n in frame), None)
    input_names = frame[name].fillna("") if name else frame.index - sheet.first_row
    return _create_samples(frame, sheet, columns, path, column_defaults.kind), input_names.tolist()


def _read_sheet(
    path: Path, columns: Columns, column_defaults: ColumnDefaults
) -> tuple[Sheet, list[str]]:
    """Returns the data rows of the columns that are used, and the names of all columns."""
    role_names = {*columns.get_roles().values(), *columns.get_content_kinds()}
    request = Request(
        expected={*role_names, *column_defaults.names, *columns.category_columns},
        literal=role_names - {columns.weight_column},
        categorical={*column_defaults.categories, *columns.category_columns},
    )
    suffix = get_table_suffix(path)
    if suffix in CSV_SUFFIXES:
        from tfcl.data.readers.csv_files import read_csv_sheet

        sheet = remove_non_data_rows(read_csv_sheet(path, columns, request), path)
    else:
        from tfcl.data.readers import typed_files

        if suffix == ".xlsx":
            sheet = remove_non_data_rows(
                typed_files.read_excel_sheet(path, columns.sheet, request), path
            )
        elif suffix in JSON_SUFFIXES:
            sheet = typed_files.read_json_sheet(path)
        else:
            sheet = typed_files.read_parquet_sheet(path)
    if sheet.frame.empty:
        raise UserError(f"{path} has no rows.")

    all_names = sheet.frame.columns.tolist()
    # A column without a name is R's or pandas's row numbers, which would give the labels away.
    skipped = [
        f"column {index + 1}, which has no name"
        for index, name in enumerate(all_names)
        if not name and sheet.frame.iloc[:, index].notna().any()
    ]
    for name, kind in columns.get_content_kinds(all_names).items():
        _check_has_columns(path, list(filter(None, all_names)), f"{kind[:-1]}_column", name)
    used_names = set(role_names)
    if column_defaults.kind not in ("text", "image") or not columns.get_content_kinds():
        used_names |= set(all_names) - {"", *columns.ignore_columns}
    is_used = sheet.frame.columns.isin(used_names)
    frame = sheet.frame.copy(deep=False) if is_used.all() else sheet.frame.loc[:, is_used]
    check_distinct(frame.columns.tolist())
    for name, column in frame.items():
        if name in request.literal:
            frame[name] = _convert_to_text(column)
        elif name in request.categorical:
            frame[name] = _convert_to_text(column).astype("category")
        elif column.dtype == object:
            frame[name] = column.infer_objects()
    sheet = dataclasses.replace(sheet, frame=frame, skipped=(*sheet.skipped, *skipped))
    return sheet, list(filter(None, all_names))


def _convert_to_text(column: pd.Series) -> pd.Series:
    """Returns the cells as a CSV file would have them."""
    if isinstance(column.dtype, pd.StringDtype):
        return column
    if column.dtype.kind == "f":
        return column.astype("str").str.removesuffix(".0")
    return column.astype("str")


def _create_table(frame: pd.DataFrame, sheet: Sheet, columns: Columns) -> Table:
    table = Table.from_values(frame)
    return Table(table.frame, cast("Any", columns.decimal), sheet.decimal_evidence)


def _create_samples(
    frame: pd.DataFrame, sheet: Sheet, columns: Columns, path: Path, model_kind: str
) -> Samples:
    content_kinds = columns.get_content_kinds(frame.columns)
    if name := columns.image_column:
        paths = [_resolve_image_path(cell, path) for cell in _read_required(frame, name, path)]
        frame = frame.assign(**{name: paths})
    other_roles = set(columns.get_roles().values()) - content_kinds.keys()
    table = _create_table(frame.drop(columns=list(other_roles), errors="ignore"), sheet, columns)
    if content_kinds and len(table.columns) == 1 and model_kind != "table":
        return table.read_contents(*content_kinds.popitem())
    return dataclasses.replace(table, content_kinds=content_kinds)


def _resolve_image_path(name: str, table_path: Path) -> Path:
    """Looks in the file's directory, in the one named like the file, and in the working one."""
    path = expand_image_path(name.replace("\\", "/"))
    candidates = (table_path.parent / path, table_path.with_suffix("") / path, path)
    return next(filter(Path.exists, candidates), candidates[0])


def _read_required(frame: pd.DataFrame, name: str, path: Path) -> pd.Series:
    """Returns a column of text, or raises for a cell that is empty or a spreadsheet's error."""
    column = frame[name].fillna("").str.strip()
    invalid_texts = ["", *SPREADSHEET_ERRORS, *map(str.upper, SPREADSHEET_ERRORS)]
    if len(indices := np.flatnonzero(column.isin(invalid_texts))):
        error = f", but the error {column.iloc[indices[0]]}" if column.iloc[indices[0]] else ""
        raise UserError(
            f"Row {column.index[indices[0]]} of {path} has no {name!r}{error}. Fill it in or "
            "remove the row."
        )
    return column


def _check_has_columns(path: Path, file_names: list[str], flag: str, *names: str) -> None:
    for name in filter(None, names):
        if name not in file_names:
            raise UserError(
                f"{path} has no column {name!r} for --{flag}; its header has "
                f"{format_list(file_names, 30)}.{format_suggestion(name, file_names)}"
            )
