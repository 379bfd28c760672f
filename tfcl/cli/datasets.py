"""Loads data with a saved model's column settings, and prints summaries of it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from tfcl.cli.command import start_tensorflow
from tfcl.cli.flags import Flags
from tfcl.common.errors import format_list, format_skipped
from tfcl.data.dataset import Dataset
from tfcl.data.readers.columns import ColumnDefaults, Columns
from tfcl.data.readers.sources import load_dataset
from tfcl.experiment.settings import DataOptions
from tfcl.storage import manifest


def resolve_columns(model_dir: Path, flags: Flags) -> tuple[Columns, ColumnDefaults]:
    """Returns the column options and defaults for reading a table.

    Args:
        model_dir: A model or run directory, which need not exist. Its model supplies the column
            flags of its last update, and the names of its categorical and ignored columns.
        flags: Parsed flags, which override the saved ones.
    """
    directory = manifest.find_model_directory(model_dir)
    if manifest.contains_model(directory):
        saved = manifest.read_manifest(directory)
    else:
        saved = {"columns": {}, "inputs": {}}
    column_configs = saved["inputs"].get("columns", {})
    for kind in ("text", "image") if column_configs else ():  # Edits and Python change these.
        names = [name for name, config in column_configs.items() if config["kind"] == f"{kind}s"]
        saved["columns"][f"{kind}_column"] = ",".join(names)
    merged_flags = dataclasses.replace(flags, values=saved["columns"] | dict(flags.values))
    columns = merged_flags.create_options(Columns)
    categories = tuple(
        name for name, config in column_configs.items() if config["kind"] == "categories"
    )
    ignored = tuple(saved["columns"].get("ignore_columns", ()))
    return columns, ColumnDefaults(
        categories, ignored, tuple(column_configs), saved["inputs"].get("kind", "")
    )


def load_dataset_for_model(
    model_dir: Path, flags: Flags, is_scored: bool = False
) -> tuple[Dataset, Columns]:
    """Loads `--dataset`. If it `is_scored`, it may lack the model's id and weight columns."""
    data = flags.create_options(DataOptions)
    if data.requires_download:
        start_tensorflow()
    columns, column_defaults = resolve_columns(model_dir, flags)
    if is_scored:
        optional_flags = tuple({"id_column", "weight_column"} - flags.values.keys())
        column_defaults = column_defaults._replace(optional_flags=optional_flags)
    return load_dataset(data.dataset, data.directory, columns, column_defaults), columns


def print_dataset_summary(dataset: Dataset) -> None:
    for name, part in (("training", dataset.train), ("test", dataset.test)):
        if part:
            labels, counts = np.unique(part.y, return_counts=True)
            classes = [f"{label} ({count:,})" for label, count in zip(labels, counts, strict=True)]
            noun = {"vector": "sample", "table": "row"}.get(part.x.kind, part.x.kind)
            print(
                f"Found {len(part):,} {name} {noun}s in {len(labels)} classes: "
                f"{format_list(classes)}."
            )
    if dataset.skipped:
        print(format_skipped(dataset.skipped))
    print(end="", flush=True)


def print_column_kinds(kinds: dict[str, str]) -> None:
    """Prints each column's inferred kind, since inference may read category codes as numbers."""
    for kind in sorted(set(kinds.values())):
        print(
            f"Read as {kind}: {format_list([name for name in kinds if kinds[name] == kind], 50)}."
        )


def print_accuracy(summary: dict[str, Any], noun: str = "samples") -> None:
    unknown_count = summary["unknown_samples"]
    skipped_note = f" ({unknown_count:,} of unknown classes skipped)" if unknown_count else ""
    print(f"Accuracy on {summary['samples']:,} {noun}{skipped_note}: {summary['accuracy']:.4f}")
