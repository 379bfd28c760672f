"""Corrects a saved model, and refreshes MODEL_DIR/saved_model.

    python -m tfcl.edit --model_dir=pets --forget=cat,dog
    python -m tfcl.edit --model_dir=pets --relabel=Dog:dog
    python -m tfcl.edit --model_dir=pets --merge=other_pets
    python -m tfcl.edit --model_dir=pets --remove=photos/withdrawn
    python -m tfcl.edit --model_dir=pets --undo

Put a backslash before a comma or a colon that is part of a label.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfcl.cli.command import start_tensorflow
from tfcl.cli.datasets import print_dataset_summary, resolve_columns
from tfcl.cli.flags import parse_flags
from tfcl.cli.models import LabelOptions, ModelOptions
from tfcl.common import files
from tfcl.common.errors import UserError, format_list
from tfcl.data.dataset import Dataset
from tfcl.data.labels import Label
from tfcl.data.readers.columns import Columns
from tfcl.data.readers.local import read_dataset
from tfcl.options import option
from tfcl.storage import manifest

if TYPE_CHECKING:
    from tfcl.model.model import Model


class EditOptions(LabelOptions):
    forget: str = option("", "Classes to erase from the model's files. This cannot be undone.")
    relabel: str = option("", "Pairs old:new. If the new label exists, the two classes are joined.")
    merge: str = option("", "The directory of a model to merge in, which is not modified.")
    remove: str = option("", "A data set of learned samples to subtract. This cannot be undone.")
    drop_columns: tuple[str, ...] = option((), "Columns of a table to stop using.")
    undo: bool = option(False, "Restore the revision before the last learn or edit.")


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [ModelOptions, EditOptions, Columns])
    directory = flags.create_options(ModelOptions).directory
    options = flags.create_options(EditOptions)
    edits = (options.forget, options.relabel, options.merge, options.remove, options.drop_columns)
    if any(edits) == options.undo:
        raise UserError(
            "Give either --undo, or --forget, --relabel, --merge, --remove or --drop_columns. "
            "See --help."
        )
    if manifest.find_model_directory(directory) != directory:
        raise UserError(
            f"--model_dir={directory} is a run directory. "
            "Copy its subdirectory `model`, and edit the copy."
        )
    manifest.read_manifest(
        directory
    )  # Reports an invalid directory before the slow TensorFlow import.

    removed = None
    if options.remove:
        path = Path(options.remove).expanduser()
        if not path.exists():
            raise UserError(f"--remove={options.remove} does not exist. Give a data set's path.")
        removed = read_dataset(path, *resolve_columns(directory, flags))
        print_dataset_summary(removed)

    start_tensorflow()
    from tfcl.model.persistence import load_model
    from tfcl.serving import consistency
    from tfcl.storage import model_directory

    with files.lock_directory(directory):
        try:
            if options.undo:
                model = consistency.undo_with_export(directory)
            else:
                model = _apply_edits(load_model(directory), options, removed)
                consistency.save_with_export(model, directory, undoable=True)
                consistency.refresh_export(model, directory)
        finally:  # Also after an error, since an earlier command may have been killed.
            consistency.recover_directory(directory)
    if (options.forget or options.remove) and (
        user_files := model_directory.list_user_files(directory)
    ):
        print(
            "Check these files, which may still contain what was forgotten: "
            f"{format_list(user_files, 50)}."
        )
    print(f"{directory} has {len(model.labels)} classes. Serve {directory / 'saved_model'}.")


def _apply_edits(model: Model, options: EditOptions, removed: Dataset | None) -> Model:
    from tfcl.model import editing
    from tfcl.model.identity import read_file_stamp
    from tfcl.model.persistence import load_model
    from tfcl.model.removal import remove_samples

    if removed:
        file_stamp = read_file_stamp(removed.source)
        old_count = model.history.count_samples()
        model = remove_samples(model, removed.train, options.similar_label_policy, file_stamp)
        print(f"Removing {old_count - model.history.count_samples():,} samples.")
    if options.merge:
        other_model = load_model(Path(options.merge).expanduser())
        model = editing.merge_models(model, other_model, options.similar_label_policy)
    if options.drop_columns:
        model = editing.drop_columns(model, options.drop_columns)
    if options.relabel:
        label_mapping: dict[Label, Label] = {}
        for pair in _split_unescaped(options.relabel, ","):
            if len(parts := _split_unescaped(pair, ":")) != 2 or not all(parts):
                raise UserError(f"--relabel has {pair!r}. Write old:new, as in Dog:dog.")
            old_label, new_label = map(_unescape_separators, parts)
            if old_label in label_mapping:
                raise UserError(f"--relabel renames {old_label!r} twice. Give it one name.")
            label_mapping[old_label] = _parse_label(model, new_label)
        model = editing.relabel_classes(model, label_mapping, options.similar_label_policy)
    if options.forget:
        model = editing.forget_classes(
            model, map(_unescape_separators, _split_unescaped(options.forget, ","))
        )
    return model


def _parse_label(model: Model, text: str) -> Label:
    """Casts `text` to the type of the model's labels, or returns it unchanged if that fails.

    A flag value has no type, so 7 or True may be a string, an integer or a boolean.
    """
    try:
        return model.labels.cast_labels(np.array([text])).item()
    except UserError:
        return text


def _split_unescaped(text: str, separator: str) -> list[str]:
    return re.split(rf"(?<!\\){separator}", text)


def _unescape_separators(text: str) -> str:
    return re.sub(r"\\([,:])", r"\1", text)
