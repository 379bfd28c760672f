"""Parses and formats splits, which assign classes to tasks."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from tfcl.common.errors import UserError, format_list, format_suggestion
from tfcl.data.labels import Classes, Label


def _format_base_50_split(increment: int) -> str:
    """Returns the split of 100 classes into a task of 50 and then tasks of `increment`."""
    later_tasks = (f"{start}-{start + increment - 1}" for start in range(50, 100, increment))
    return "/".join(["0-49", *later_tasks])


NAMED_SPLITS = {
    "D7-1^3A": "0-6/7/8/9",
    "D7-1^3B": "3-9/0/1/2",
    "D5-1^5A": "0-4/5/6/7/8/9",
    "D5-1^5B": "5-9/0/1/2/3/4",
    "D2-2^4A": "0-1/2-3/4-5/6-7/8-9",
    "D2-2^4B": "8-9/6-7/4-5/2-3/0-1",
    "D20-1^5A": "0-19/20/21/22/23/24",
    "D20-1^5B": "5-24/0/1/2/3/4",
    "T6": _format_base_50_split(10),
    "T11": _format_base_50_split(5),
    "T26": _format_base_50_split(2),
}
_INCREMENT_SPLIT_PATTERN = re.compile(r"B(\d{1,9})-Inc(\d{1,9})")


def resolve_split(
    split: str, labels: Sequence[Label], flag: str = "--split", class_order: int | None = None
) -> list[Classes]:
    """Returns the labels of each task.

    Args:
        split: "joint", a key of `NAMED_SPLITS`, a base and an increment as in "B50-Inc10", or
            classes as in "0-6/7/8,9". With non-numeric labels, a number that is not itself a
            label is an index into `labels`.
        labels: The sorted labels of the data set.
        flag: The flag that error messages name.
        class_order: The seed of a permutation. The k-th label is replaced with the permutation's
            k-th, as in PyCIL.
    """
    if all(isinstance(label, str) and label.isdecimal() for label in labels):
        labels = sorted(labels, key=int)  # "2" precedes "10".
    if split == "joint":
        tasks = [tuple(labels)]
    elif sizes := _INCREMENT_SPLIT_PATTERN.fullmatch(split):
        tasks = _split_by_increment(labels, int(sizes[1]), int(sizes[2]), f"{flag}={split}")
    else:
        tasks = _parse_explicit_split(split, labels, flag)
    if class_order is None:
        return tasks
    order = np.random.RandomState(class_order).permutation(len(labels))
    permuted_labels = {label: labels[index] for label, index in zip(labels, order, strict=True)}
    return [tuple(permuted_labels[label] for label in task) for task in tasks]


def format_split(classes: Classes, labels: Sequence[Label]) -> str:
    """Returns one task in split syntax, with the index of any label that would be misparsed."""
    return ",".join(
        str(labels.index(label) if re.search(r"[,/]|^\s|\s$", str(label)) else label)
        for label in classes
    )


def _split_by_increment(
    labels: Sequence[Label], base: int, increment: int, argument: str
) -> list[Classes]:
    """Returns a task of `base` classes, then tasks of `increment`; the last may be smaller."""
    if not increment or base > len(labels):
        raise UserError(
            f"{argument} does not fit the data's {len(labels)} classes. The base must be at "
            f"most {len(labels)} and the increment at least 1."
        )
    boundaries = [0, *range(base or increment, len(labels), increment), len(labels)]
    return [tuple(labels[start:end]) for start, end in itertools.pairwise(boundaries)]


def _parse_explicit_split(split: str, labels: Sequence[Label], flag: str) -> list[Classes]:
    labels_by_name = {str(label): label for label in labels}
    if isinstance(labels[0], str):
        if all(name.isdecimal() for name in labels_by_name):  # Directories named 7 or 007.
            labels_by_name = {
                str(int(name)): label for name, label in labels_by_name.items()
            } | labels_by_name
        else:
            labels_by_name = {
                str(index): label for index, label in enumerate(labels)
            } | labels_by_name

    def create_error(problem: str) -> UserError:
        return UserError(f"{flag}={split} {problem}")

    def get_label(name: str) -> Label:
        if name in labels_by_name:
            return labels_by_name[name]
        raise create_error(
            f"names class {name}, which the data does not have (it has {format_list(labels)}). "
            "Pass classes as in 0-6/7/8,9, or sizes as in B50-Inc10, or joint, or one of "
            f"{', '.join(NAMED_SPLITS)}."
            + format_suggestion(split, [*NAMED_SPLITS, *_suggest_increment_split(split)])
        )

    tasks: list[Classes] = []
    seen_labels: set[Label] = set()
    for task in NAMED_SPLITS.get(split, split).split("/"):
        classes: list[Label] = []
        for item in map(str.strip, task.split(",")):
            if not item:
                raise create_error("has an empty task or class. Remove the extra / or comma.")
            if item not in labels_by_name and (
                bounds := re.fullmatch(r"(\d{1,18})-(\d{1,18})", item)
            ):
                if int(bounds[1]) > int(bounds[2]):
                    raise create_error(
                        f"has the descending range {item}. Write {bounds[2]}-{bounds[1]}."
                    )
                classes += map(get_label, map(str, range(int(bounds[1]), int(bounds[2]) + 1)))
            else:
                classes.append(get_label(item))
        for label in classes:
            if label in seen_labels:
                raise create_error(f"names class {label} twice. Put each class in one task.")
            seen_labels.add(label)
        tasks.append(tuple(classes))
    return tasks


def _suggest_increment_split(split: str) -> list[str]:
    """Returns the valid spelling of a split such as "b50_inc10", as a list of 0 or 1 items."""
    sizes = re.fullmatch(r"b\W*(\d+)[\W_]*inc\W*(\d+)", split, re.IGNORECASE)
    return [f"B{sizes[1]}-Inc{sizes[2]}"] if sizes else []
