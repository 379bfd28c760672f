"""Learns a data set of which a model may know some samples already."""

from typing import NamedTuple

import numpy as np

from tfcl.common.errors import format_list
from tfcl.data.dataset import Labelled
from tfcl.data.labels import LabelMap, Similar
from tfcl.model import identity
from tfcl.model.model import Model
from tfcl.model.removal import can_remove_samples, remove_samples
from tfcl.model.review import TaskReview
from tfcl.model.settings import Settings

# The difference between two revisions gives the moments of a class's new samples.
MIN_UNDOABLE_CLASS_SAMPLES = 5
_CORRECTION_HINT = (
    "To correct a label, give the old row to tfcl edit --remove, then learn the new one."
)


class Selection(NamedTuple):
    """What to do with a data set.

    Attributes:
        data: All of it, with the labels that it is learned under.
        new: The samples to learn.
        stale: Samples that have moved to another class, with their old labels, to remove.
        messages: For the user.
    """

    data: Labelled
    new: Labelled
    stale: Labelled
    messages: list[str]

    @property
    def is_undoable(self) -> bool:
        """Whether the model before the update may be kept beside the one after it."""
        counts = np.unique(self.new.y, return_counts=True)[1]
        return bool((counts >= MIN_UNDOABLE_CLASS_SAMPLES).all())


def select_samples(
    model: Model | None, data: Labelled, similar_labels: Similar | None, file_stamp: str
) -> Selection:
    """Finds the samples that are new to `model`, which is None before the first task."""
    labels = model.labels if model else LabelMap()
    data = data.replace_labels(labels.resolve_similar(labels.cast_labels(data.y), similar_labels))
    messages = list(filter(None, [identity.describe_label_conflicts(data)]))
    is_new = ~identity.find_repeated_samples(data)
    if len(repeated_rows := np.flatnonzero(~is_new)):
        names = format_list(list(dict.fromkeys(data.get_names(repeated_rows[:1000]))))
        messages.append(f"Skipped {len(repeated_rows):,} repetitions of: {names}.")
    stale = data[:0]
    if model:
        is_learned, has_changed_labels = identity.match_samples(model, data, file_stamp)
        is_new &= ~is_learned
        if has_changed_labels:
            messages.append(
                "Some rows were learned before under another label, and are skipped. "
                f"{_CORRECTION_HINT}"
            )
        moved_rows, stale = identity.find_moved_samples(model, data)
        names = format_list(data.get_names(moved_rows)) if len(moved_rows) else ""
        # A row with a known id may have changed, so only an image can be subtracted as it was.
        if names and data.ids is None and can_remove_samples(model):
            is_new[moved_rows] = True
            messages.append(f"Learned before under another label, and now under this one: {names}.")
        elif names:
            stale = data[:0]
            messages.append(
                f"Learned before under another label, and skipped: {names}. {_CORRECTION_HINT}"
            )
    if data.weights is not None:
        is_new &= data.weights > 0
    return Selection(data, data if is_new.all() else data[is_new], stale, messages)


def apply_selection(
    model: Model | Settings, selection: Selection, file_stamp: str
) -> tuple[Model, list[str]]:
    """Learns a selection that has new samples.

    Args:
        model: The model, or the settings of a new one.
        selection: From `select_samples`.
        file_stamp: From `identity.read_file_stamp`.

    Returns:
        The updated model, and findings about the task.
    """
    review = TaskReview()
    if isinstance(model, Settings):
        model = Model.fit_first_task(
            model, selection.new, similar_labels="distinct", before_update=review.observe_task
        )
    else:
        model = model.fit_task(
            selection.new,
            similar_labels="distinct",
            before_update=review.observe_task,
            is_compared=selection.is_undoable,
        )
    findings = review.create_findings(model.predictor)
    if len(selection.stale):
        model = remove_samples(model, selection.stale, "distinct")
    return identity.record_file(model, selection.data, file_stamp), findings
