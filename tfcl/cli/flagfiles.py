"""Reads and writes flagfiles. absl's reader is not used: it keeps quotes and comments in values."""

import re
from collections.abc import Mapping
from pathlib import Path

from tfcl.common.errors import UserError, format_suggestion

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
BUNDLED_FLAGFILE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "flags"
    if (_PACKAGE_DIRECTORY / "flags").is_dir()
    else _PACKAGE_DIRECTORY.parent / "flags"
)
_FLAG_LINE_PATTERN = re.compile(
    r"""(--?\w+)(?:(?:\s*=\s*|\s+(?!#))(?:"(.*?)"|'(.*?)'|(.*?)))?(?:\s+#.*)?"""
)


def list_bundled_flagfiles() -> list[str]:
    return [file.name for file in BUNDLED_FLAGFILE_DIRECTORY.glob("*.cfg")]


def read_flagfile(name: str, parents: tuple[Path, ...] = ()) -> list[str]:
    """Returns a flagfile's flags as command-line arguments, with nested flagfiles expanded.

    Args:
        name: The path. It is resolved against the directory of the including flagfile, then the
            working directory, then the directory of the bundled flagfiles.
        parents: The chain of including flagfiles, outermost first, for cycle detection.
    """
    requested_path = Path(name).expanduser()
    candidates = [parent.parent / requested_path for parent in parents[-1:]] + [requested_path]
    if requested_path.parent in (Path(), Path("flags")):
        candidates.append(BUNDLED_FLAGFILE_DIRECTORY / requested_path.name)
    elif requested_path.parent == Path("datasets"):  # Copies of bundled flagfiles include these.
        candidates.append(BUNDLED_FLAGFILE_DIRECTORY / requested_path)
    path = next((candidate.resolve() for candidate in candidates if candidate.is_file()), None)
    if path is None:
        raise UserError(
            f"--flagfile={name} does not exist. "
            f"The bundled flagfiles are in {BUNDLED_FLAGFILE_DIRECTORY}."
            + format_suggestion(requested_path.name, list_bundled_flagfiles())
        )
    if path in parents:
        raise UserError(f"{path} includes itself. Remove that --flagfile line.")
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error

    arguments = []
    for line_number, line in enumerate(lines, 1):
        if not line or line.startswith(("#", "//")):
            continue
        if not (match := _FLAG_LINE_PATTERN.fullmatch(line)):
            raise UserError(
                f"Line {line_number} of {path} is not a flag: {line[:60]!r}. Write --name=value."
            )
        flag = match[1]
        value = match[match.lastindex or 1]
        if flag.lstrip("-") == "flagfile":
            arguments += read_flagfile(value, (*parents, path))
        else:
            arguments.append(flag if match.lastindex == 1 else f"{flag}={value}")
    return arguments


def format_flagfile(flags: Mapping[str, str]) -> str:
    def quote_value(value: str) -> str:
        quote = "'" if '"' in value else '"'
        return quote + value + quote if re.search(r"""[\s"'#]""", value) else value

    return "".join(f"--{name}={quote_value(value)}\n" for name, value in flags.items())
