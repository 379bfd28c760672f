"""Imports the code that --plugins names, which registers methods."""

import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from tfcl.cli.command import start_tensorflow
from tfcl.common.errors import UserError
from tfcl.methods import ENTRY_POINT_GROUP, load_installed_plugins


def load_plugins(names: Sequence[str]) -> tuple[str, ...]:
    """Imports the installed plugins, and the `.py` files or modules in `names`.

    Returns:
        `names` with absolute file paths, so that a process in another directory can load them.
    """
    if names or importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        start_tensorflow()  # A plugin's import of TensorFlow would print start-up messages.
        load_installed_plugins()
    return tuple(_load_file(name) if name.endswith(".py") else _load_module(name) for name in names)


def _load_file(name: str) -> str:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"--plugins={name} does not exist. Give a .py file or a module's name.")
    specification = importlib.util.spec_from_file_location(f"tfcl_plugin_{path.stem}", path)
    assert specification and specification.loader
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    sys.path.append(str(path.parent))  # Like a script, a plugin may import sibling modules.
    specification.loader.exec_module(module)
    return str(path)


def _load_module(name: str) -> str:
    sys.path.append(str(Path.cwd()))  # `python -m` searches it, so `tfcl COMMAND` does too.
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"Cannot import --plugins={name} ({error}). Install it, or give the path of a .py file."
        ) from error
    return name
