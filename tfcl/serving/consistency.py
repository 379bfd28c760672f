"""Keeps a model's directory and the SavedModel in it at the same revision.

TensorFlow is imported only if the export must be written.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.common.progress import logger
from tfcl.storage import export_metadata, manifest, model_directory
from tfcl.storage.export_metadata import DIRECTORY_NAME, read_export_metadata

if TYPE_CHECKING:
    from tfcl.model.model import Model


def refresh_export(model: Model, directory: Path) -> None:
    """Writes the export in a model's directory unless it is current."""
    current = {"format_version": export_metadata.FORMAT_VERSION, "revision": model.revision}
    if read_export_metadata(directory / DIRECTORY_NAME) != current:
        from tfcl.serving.export import export_model

        export_model(model, directory / DIRECTORY_NAME)


def save_with_export(
    model: Model, directory: Path, overwrite: bool = False, undoable: bool = False
) -> None:
    """Saves a model, and refreshes the directory's export if it has one.

    If samples were removed, the export is replaced first, so that it never has what the model has
    lost. Otherwise the model is, so that a failed export loses no task.
    """
    from tfcl.model.persistence import save_model

    if not (directory / DIRECTORY_NAME).exists():
        save_model(model, directory, overwrite, undoable)
        return
    refresh = functools.partial(refresh_export, model, directory)
    with files.lock_directory(directory):
        save_model(
            model,
            directory,
            overwrite,
            undoable,
            refresh if model.history.erased_revisions else None,
        )
        refresh()


def undo_with_export(directory: Path) -> Model:
    """Restores the previous revision, and returns it. If the export fails, nothing changes."""
    from tfcl.model.persistence import load_model

    with files.lock_directory(directory):
        model = load_model(directory, previous=True)
        refresh_export(model, directory)
        model_directory.undo_last_change(directory)
    return model


def recover_directory(directory: Path, start_tensorflow: Callable[[], None] = lambda: None) -> None:
    """Completes an interrupted write: deletes leftover files and rewrites a stale export.

    It does nothing while another process writes, and only warns if it cannot write.
    """
    if not manifest.contains_model(directory) or not any(_find_damage(directory)):
        return
    try:
        with files.lock_directory(directory, wait=False):
            leftovers, is_stale = _find_damage(directory)
            if is_stale:
                from tfcl.model.persistence import load_model

                start_tensorflow()
                refresh_export(load_model(directory), directory)
            files.remove(*leftovers)
    except TimeoutError:
        pass
    except (OSError, UserError) as error:
        logger.warning(
            "The export in %s is not current, and cannot be replaced: %s", directory, error
        )


def is_export_stale(directory: Path) -> bool:
    return manifest.contains_model(directory) and _find_damage(directory)[1]


def _find_damage(directory: Path) -> tuple[list[Path], bool]:
    """Returns the leftovers of interrupted writes, and whether the export has another revision."""
    content = manifest.read_manifest(directory)
    export = (directory / DIRECTORY_NAME).resolve()
    new_export, old_export = files.get_temporary_paths(export)
    revision = read_export_metadata(export).get("revision", content["revision"])
    is_stale = revision != content["revision"] or (old_export.exists() and not export.exists())
    leftovers = [path for path in (new_export, old_export) if path.exists()]
    return leftovers + model_directory.list_unused_files(directory, content), is_stale
