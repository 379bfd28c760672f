"""The exception for invalid user input, and formatters for its messages."""

import difflib
import textwrap
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """An invalid flag, file or array. The message names it, the cause and the fix."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the closest of `valid_names`, or "" if none is close."""
    names_by_key = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.casefold(), names_by_key, n=1)
    return f" Did you mean {names_by_key[matches[0]]}?" if matches else ""


def format_list(items: Sequence[object], max_count: int = 12) -> str:
    """Returns the first `max_count` items separated by commas, and the count of the others."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + suffix


def format_skipped(items: Sequence[object]) -> str:
    """Returns the sentence that lists the files, directories or columns that were not read."""
    return f"Skipped: {format_list(items, 50)}."


def summarize_error(error: BaseException) -> str:
    """Returns the first line of the message, truncated at a word to at most 200 characters."""
    return textwrap.shorten(str(error).strip().partition("\n")[0], 200, placeholder=" …")
