"""How a table file is read, and the role of each of its columns."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tfcl.options import OptionError, Options, option

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson")
_TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".xlsx")
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
_FILE_OPTION_NAMES = ("encoding", "decimal", "sheet")


class Columns(Options):
    label_column: str = option("", "The column of a table file that contains the labels.")
    text_column: str = option("", "The columns that contain texts, as in subject,body.")
    image_column: str = option(
        "", "The column that contains each image's path, relative to the file's directory."
    )
    id_column: str = option("", "The column that identifies each row, so that it counts once.")
    weight_column: str = option("", "The column that contains each row's weight.")
    ignore_columns: tuple[str, ...] = option((), "Columns of a table to exclude.")
    category_columns: tuple[str, ...] = option(
        (), "Columns that contain codes, such as postcodes, though they look like numbers."
    )
    encoding: str = option(
        "", "The encoding of a CSV file, such as cp1251. Default: UTF-8, UTF-16 or Windows-1252."
    )
    decimal: str | None = option(
        None, "The decimal mark, . or , if the file does not show which.", choices=(".", ",")
    )
    sheet: str = option("", "The worksheet of an .xlsx file, if several have the columns.")

    def __post_init__(self) -> None:
        super().__post_init__()
        roles: dict[str, str] = {}
        for flag, name in self.get_roles().items():
            # An image's path may also be its id.
            if roles.setdefault(name, flag) != flag and (roles[name], flag) != (
                "image_column",
                "id_column",
            ):
                raise OptionError(
                    roles[name], f"and --{flag} both name {name!r}. Name two columns."
                )

    def get_roles(self) -> dict[str, str]:
        """Returns the column that each flag of a single column names, if it is set."""
        return {
            flag: name for flag, name in vars(self).items() if flag.endswith("_column") and name
        }

    def get_content_kinds(self, file_names: Collection[str] = ()) -> dict[str, Any]:
        """Returns "texts" or "images" by column. A comma separates names unless a column has it."""
        text_names = (
            [self.text_column] if self.text_column in file_names else self.text_column.split(",")
        )
        kinds = dict.fromkeys(map(str.strip, text_names), "texts") | {self.image_column: "images"}
        return {name: kind for name, kind in kinds.items() if name}

    def get_reusable_flags(self) -> dict[str, Any]:
        """Returns the flags that a model stores as the defaults for its next file."""
        return {k: v for k, v in self.get_non_defaults().items() if k not in _FILE_OPTION_NAMES}


NO_COLUMNS = Columns()


class ColumnDefaults(NamedTuple):
    """What a model knows about the columns of its earlier files."""

    categories: tuple[str, ...] = ()  # These are read as text, even where they look like numbers.
    ignored: tuple[str, ...] = ()  # A later file need not have these.
    names: tuple[str, ...] = ()  # All that the model uses, by which a header is recognized.
    kind: str = ""  # Of its samples. A model of texts or images ignores the other columns.
    optional_flags: tuple[str, ...] = ()  # Flags whose columns a file need not have.


NO_COLUMN_DEFAULTS = ColumnDefaults()


def get_table_suffix(path: Path) -> str | None:
    """Returns the lowercase suffix of a table file, before that of its compression, or None."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSION_SUFFIXES:
        suffix = Path(path.stem).suffix.lower()
        return suffix if suffix in (*CSV_SUFFIXES, *JSON_SUFFIXES) else None
    return suffix if suffix in _TABLE_SUFFIXES else None
