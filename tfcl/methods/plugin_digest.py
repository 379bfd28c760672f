"""The digest of a plugin's code, by which a run of older code is detected."""

import ast
import hashlib
import importlib.util
import inspect
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from tfcl.methods import METHODS

_BUILT_IN_VERSIONS = {"derpp": "format 3"}  # Methods whose results have changed.


def compute_code_digest(name: str) -> str | None:
    """Returns a digest of a method's module and of the modules that it imports, transitively.

    Other installed packages are excluded. The result is None for an unchanged built-in method,
    and for a plugin that has no source file.
    """
    method = METHODS[name].method
    module = None if isinstance(method, str) else inspect.getmodule(method)
    if not (module and module.__spec__ and module.__spec__.has_location):
        return _BUILT_IN_VERSIONS.get(name)
    own_package = module.__name__.partition(".")[0]
    sources: dict[str, bytes] = {}
    pending = [module.__spec__]
    while pending:
        specification = pending.pop()
        if (path := str(specification.origin)) not in sources:
            sources[path] = Path(path).read_bytes()
            for imported_name in _list_imports(sources[path], specification.parent):
                pending += _find_own_modules(imported_name, own_package)
    return hashlib.sha256(b"".join(sources.values())).hexdigest()[:20]


def _list_imports(source: bytes, package: str | None) -> Iterator[str]:
    """Yields every name that may be an imported module, also within functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _find_own_modules(name: str, own_package: str) -> list[ModuleSpec]:
    """Returns the Python modules along the dotted `name`, unless they belong to a library."""
    parts = name.split(".")
    library_directories = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    specifications = []
    with suppress(ImportError, ValueError):  # The last part may be an attribute.
        for length in range(1, len(parts) + 1):
            specification = importlib.util.find_spec(".".join(parts[:length]))
            origin = (specification and specification.origin) or ""
            is_library = parts[0] == "tfcl" or origin.startswith(library_directories)
            if not specification or (is_library and parts[0] != own_package):
                break
            specifications += [specification] * origin.endswith(".py")
    return specifications
