"""Forgetting, renaming and joining classes, and merging two models.

Each function returns a new model and leaves its arguments unchanged.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfcl.common.errors import UserError, format_suggestion
from tfcl.data.labels import Classes, Label, LabelMap, Similar, convert_labels
from tfcl.data.tables import normalize_name
from tfcl.methods.interfaces import BaseMethod, Editable, ReadsColumns, compute_capacity
from tfcl.model.file_records import FileRecord
from tfcl.model.history import EditRecord
from tfcl.model.model import Model
from tfcl.model.settings import Settings, format_prior
from tfcl.options import format_value
from tfcl.preprocessing.categorical import MIN_CATEGORY_ROWS
from tfcl.preprocessing.table import TableEncoder
from tfcl.storage.manifest import compute_next_revision

_MAX_OVERLAP_FRACTION = 0.1  # Two sites may have a few photos in common.


def forget_classes(model: Model, labels: Iterable[Label]) -> Model:
    forgotten = _validate_labels(model, labels)
    _check_editable(model, "forget a class", must_be_separable=True)
    if model.settings.extractor.is_trained:
        raise UserError(
            "This model's extractor was trained on its data, and cannot forget a class. "
            "Start a new model without the class."
        )
    if set(forgotten) >= set(model.labels.labels):
        raise UserError("That would forget every class. Delete the model instead.")
    encoder = model.preprocessor.encoder
    if isinstance(model.method, ReadsColumns) and isinstance(encoder, TableEncoder):
        kept_ids = np.flatnonzero(~np.isin(model.labels.labels, forgotten))
        is_kept = model.method.count_levels(kept_ids) > MIN_CATEGORY_ROWS - 0.5
        edited = model.replace_encoder(encoder.select_categories(is_kept))
        edited = _rename_classes(edited, dict.fromkeys(forgotten))
    else:
        edited = _rename_classes(model, dict.fromkeys(forgotten))
        if encoder.depends_on_samples:
            feature_sums = edited.require_feature_remap().sum_features()
            mean_features = feature_sums / edited.history.count_samples()
            edited = edited.replace_encoder(encoder.refit(mean_features))
    edited = erase_revisions(edited, model)
    return record_edit(edited, "forget", len(forgotten), forgotten)


def relabel_classes(
    model: Model, new_labels: Mapping[Label, Label], similar_labels: Similar | None = None
) -> Model:
    """Renames classes simultaneously. Those that end with the same label are joined."""
    old_labels = _validate_labels(model, new_labels)
    targets = convert_labels(list(new_labels.values()), len(new_labels), "the new labels")
    renamed = set(old_labels)
    unchanged = tuple(label for label in model.labels.classes.tolist() if label not in renamed)
    if unchanged:  # Labels may change their type only if every class is renamed.
        targets = model.labels.cast_labels(targets)
    targets = LabelMap(unchanged).resolve_similar(targets, similar_labels)
    pairs = list(zip(old_labels, targets.tolist(), strict=True))
    return record_edit(_rename_classes(model, dict(pairs)), "relabel", len(pairs), pairs)


def merge_models(model: Model, other: Model, similar_labels: Similar | None = None) -> Model:
    _check_editable(model, "merge with another model")
    if cause := _find_incompatibility(model, other):
        raise UserError(
            f"The models cannot be merged, since {cause}. Fit both with the same settings."
        )
    _check_disjoint(model, other)
    encoder = model.preprocessor.encoder
    if encoder.depends_on_samples:
        encoder = encoder.merge(other.preprocessor.encoder)
        model = model.replace_encoder(encoder)
        other = other.replace_encoder(encoder)
    source_labels = other.labels.classes
    target_labels = model.labels.resolve_similar(
        model.labels.cast_labels(source_labels), similar_labels
    )
    other = _rename_classes(
        other, dict(zip(source_labels.tolist(), target_labels.tolist(), strict=True))
    )

    labels = model.labels.add_labels(np.array(other.labels.labels))
    if other.labels.declared:
        labels = labels.declare_labels(np.array(other.labels.declared))
    target_ids = labels.get_class_ids(np.array(other.labels.labels))
    sources = [(model.method, np.arange(len(model.labels))), (other.method, target_ids)]
    tasks = model.history.tasks + other.history.clear_revisions().tasks
    other_hashes = _remap_hashes(other.sample_hashes, target_ids)
    merged = dataclasses.replace(
        model,
        method=_combine_methods(sources, len(labels)),
        labels=labels,
        history=dataclasses.replace(
            model.history, tasks=tasks, files=model.history.files + _remap_files(other, target_ids)
        ),
        sample_hashes=np.vstack([model.sample_hashes, other_hashes]),
    )
    return record_edit(merged, "merge", len(other.labels), other.revision)


def drop_columns(model: Model, names: Iterable[str]) -> Model:
    """Removes columns from a model of a table. Later tables may still have them."""
    names = [normalize_name(str(name)) for name in ([names] if np.isscalar(names) else names)]
    encoder = model.preprocessor.encoder
    if not isinstance(encoder, TableEncoder):
        raise UserError(
            f"Only a model of a table has columns, not one of {model.preprocessor.kind}s."
        )
    edited = model.replace_encoder(encoder.drop_columns(names))
    if isinstance(edited.method, ReadsColumns):  # Replaces the trees that used the columns.
        method = _combine_methods(
            [(edited.method, np.arange(len(model.labels)))], len(model.labels)
        )
        edited = dataclasses.replace(edited, method=method)
    return record_edit(edited, "drop_columns", 0, names)


def _validate_labels(model: Model, labels: Iterable[Label]) -> list[Label]:
    """Returns `labels` in the model's label type, or raises if one is not among its classes."""
    labels = [labels] if isinstance(labels, str | int | np.generic) else list(labels)
    if not labels:
        raise UserError("No class is named. Give at least one label.")
    converted = model.labels.cast_labels(convert_labels(labels, len(labels), "the labels")).tolist()
    classes = model.labels.classes.tolist()
    for label in set(converted) - set(classes):
        hint = format_suggestion(str(label), map(str, classes))
        raise UserError(f"The model has no class {label!r}; see tfcl describe.{hint}")
    return converted


def _check_editable(model: Model, operation: str, must_be_separable: bool = False) -> None:
    if not isinstance(model.method, Editable) or (must_be_separable and not model.method.separable):
        methods = "fecam or ncm" if must_be_separable else "fecam, ncm, slda or ranpac"
        raise UserError(
            f"{model.settings.training.method} cannot {operation}, since its classes share "
            f"weights. Start a new model; mixture, {methods} could."
        )


def _check_disjoint(model: Model, other: Model) -> None:
    shared_count = len(np.intersect1d(model.sample_hashes[:, 0], other.sample_hashes[:, 0]))
    smaller_count = min(len(model.sample_hashes), len(other.sample_hashes))
    shared_tasks = model.history.get_fingerprints() & other.history.get_fingerprints()
    if shared_tasks or shared_count > _MAX_OVERLAP_FRACTION * smaller_count:
        raise UserError(
            "Both models have learned the same samples, which would count twice. Merge only models "
            "that were fitted to different samples."
        )


def _rename_classes(model: Model, new_labels: Mapping[Label, Label | None]) -> Model:
    """Classes that get the same label are joined, and those that get None are removed."""

    def rename_distinct(labels: Classes) -> Classes:
        renamed = dict.fromkeys(new_labels.get(label, label) for label in labels)
        return tuple(label for label in renamed if label is not None)

    labels = LabelMap(rename_distinct(model.labels.labels), rename_distinct(model.labels.declared))
    class_ids: dict[Label | None, int] = {label: i for i, label in enumerate(labels.labels)}
    target_ids = np.array(
        [class_ids.get(new_labels.get(label, label), -1) for label in model.labels.labels]
    )
    method = model.method
    if len(labels) < len(model.labels):
        _check_editable(model, "join two classes")
        method = _combine_methods([(method, target_ids)], len(labels))
    tasks = tuple(filter(None, (task.rename_classes(new_labels) for task in model.history.tasks)))
    return dataclasses.replace(
        model,
        settings=_rename_prior(model.settings, new_labels),
        method=method,
        labels=labels,
        history=dataclasses.replace(
            model.history, tasks=tasks, files=_remap_files(model, target_ids)
        ),
        sample_hashes=_remap_hashes(model.sample_hashes, target_ids),
    )


def _rename_prior(settings: Settings, new_labels: Mapping[Label, Label | None]) -> Settings:
    if not (prior := settings.training.get_prior_by_label()):
        return settings
    new_texts = {str(label): new_label for label, new_label in new_labels.items()}
    renamed = collections.defaultdict[str, float](float)
    for text, probability in prior.items():
        if (label := new_texts.get(text, text)) is not None:
            renamed[str(label)] += probability
    training = dataclasses.replace(settings.training, class_prior=format_prior(renamed))
    return dataclasses.replace(settings, training=training)


def _combine_methods(sources: list[tuple[Any, np.ndarray]], class_count: int) -> BaseMethod[Any]:
    """Returns a new method that has absorbed each `Editable` source with its target class ids."""
    template = sources[0][0]
    method = template.create_unfitted(
        template.shape, compute_capacity(class_count, template.options)
    )
    method.set_class_counts(0, class_count)
    for source, target_ids in sources:
        method.absorb(source, target_ids)
    method.settle()
    return method


def _remap_files(model: Model, target_ids: np.ndarray) -> tuple[FileRecord, ...]:
    return tuple(filter(None, (record.map_classes(target_ids) for record in model.history.files)))


def _remap_hashes(sample_hashes: np.ndarray, target_ids: np.ndarray) -> np.ndarray:
    class_ids = target_ids[sample_hashes[:, 1].astype(int)]
    is_kept = class_ids >= 0
    return np.column_stack([sample_hashes[is_kept, 0], class_ids[is_kept].astype(np.uint64)])


def _find_incompatibility(model: Model, other: Model) -> str | None:
    """Returns the reason why the two models' statistics cannot be added, if there is one."""
    both_have_units = model.preprocessor.units and other.preprocessor.units

    def get_properties(model: Model) -> dict[str, Any]:
        preprocessor = model.preprocessor
        column_kinds = preprocessor.encoder.column_kinds
        options = model.settings.options.get_non_defaults()
        shapes = (preprocessor.encoder.decoding_shape, model.method.shape)
        return {
            "methods": model.settings.training.method,
            "kinds of input": preprocessor.kind,
            "extractors": preprocessor.compute_extractor_digest(),
            "columns": sorted(f"{name} ({kind})" for name, kind in column_kinds.items()),
            "shapes": None if column_kinds else shapes,
            "scalings": preprocessor.scaling,
            "ranges of pixels": preprocessor.units if both_have_units else None,
            "options": " ".join(f"{name}={format_value(value)}" for name, value in options.items())
            or "the defaults",
        }

    other_properties = get_properties(other)
    for name, value in get_properties(model).items():
        if value != other_properties[name]:
            values = "" if name == "extractors" else f" ({value} and {other_properties[name]})"
            return f"their {name} differ{values}"
    extractor = model.preprocessor.extractor
    other_extractor = other.preprocessor.extractor
    if extractor and other_extractor and not extractor.has_same_outputs(other_extractor):
        return "their extractors differ"
    return None


def erase_revisions(edited: Model, original: Model) -> Model:
    """Drops the earlier revisions, which are digests of samples that `edited` no longer has."""
    history = edited.history.clear_revisions()
    history = dataclasses.replace(history, erased_revisions=original.get_revisions())
    return dataclasses.replace(edited, history=history)


def record_edit(
    model: Model, operation: str, class_count: int, change: Any, fingerprint: str = ""
) -> Model:
    """Returns the model's next revision, which `operation` and `change` identify."""
    revision = compute_next_revision(model.revision, [operation, change])
    record = EditRecord(operation, class_count, len(model.history.tasks), revision, fingerprint)
    history = dataclasses.replace(
        model.history,
        edits=(*model.history.edits, record),
        unlisted_revisions=model.get_revisions() | model.history.erased_revisions,
    )
    return dataclasses.replace(model, revision=revision, history=history)
