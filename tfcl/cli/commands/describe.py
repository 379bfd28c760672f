"""Prints a model's settings, input format, classes and history.

python -m tfcl.describe --model_dir=pets
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from tfcl.cli.command import start_tensorflow
from tfcl.cli.flags import parse_flags
from tfcl.cli.models import ModelOptions
from tfcl.common.errors import format_list
from tfcl.methods import METHODS
from tfcl.options import format_value
from tfcl.serving.consistency import recover_directory
from tfcl.storage import manifest

_MAX_HISTORY_ENTRIES = 30


def main(arguments: list[str]) -> None:
    directory = manifest.find_model_directory(
        parse_flags(arguments, __doc__, [ModelOptions]).create_options(ModelOptions).directory
    )
    recover_directory(directory, start_tensorflow)
    saved = manifest.read_manifest(directory)
    names_by_role = {role: [name] for role, name in saved["files"].items()}
    names_by_role["weights"] += itertools.chain(*saved.get("chunks", {}).values())
    sizes = (
        f"{role} {sum((directory / name).stat().st_size for name in names) / 1e6:.1f} MB"
        for role, names in names_by_role.items()
    )
    options = (
        f"{name}={format_value(value)}"
        for name, value in saved["options"].items()
        if value is not None
    )
    revisions = [extractor["revision"] for extractor in saved["inputs"]["extractors"].values()]
    properties = {
        "Method": f"{saved['training']['method']} ({', '.join(options)})",
        "Inputs": _format_inputs(saved["inputs"]),
        "Extractor": saved["extractor"]["extractor"]
        + "".join(f" @{revision}" for revision in revisions if revision),
        "Size": ", ".join(sizes),
        "Revision": saved["revision"][:12] + " (can be undone)" * ("previous" in saved),
    }
    if (entry := METHODS.get(saved["training"]["method"])) and entry.options.stores_samples:
        properties["Stores"] = "real samples, though its exports do not"
    for name, value in properties.items():
        print(f"{name:11}{value}")

    counts = _count_class_samples(saved)
    print(f"\n{len(counts)} classes, in the order of the probabilities, with their sample counts:")
    for label, count in counts.items():
        print(f"{'?' if count is None else f'{count:,}':>10}  {label}")
    history = list(_format_history(saved))
    print(
        "\nHistory:"
        if len(history) <= _MAX_HISTORY_ENTRIES
        else f"\nThe last of {len(history):,} steps:"
    )
    print(*(f"  {line}" for line in history[-_MAX_HISTORY_ENTRIES:]), sep="\n")


def _format_inputs(inputs: dict[str, Any]) -> str:
    if columns := inputs.get("columns"):
        descriptions = (
            f"{name} ({len(config['categories'])} categories)" if "categories" in config else name
            for name, config in columns.items()
        )
        return f"a table with the columns {', '.join(descriptions)}"
    shape = "x".join(map(str, inputs["read_at"] or inputs["shape"]))
    return "texts" if inputs["kind"] == "text" else f"{inputs['kind']}s of {shape} values"


def _count_class_samples(saved: manifest.Manifest) -> dict[Any, int | None]:
    """Returns the sample count by label, or None where format 1 recorded a task without counts."""
    counts = collections.Counter[Any]()
    uncounted_labels = set()
    for task in saved["tasks"]:
        if task["counts"]:
            counts.update(dict(zip(task["classes"], task["counts"], strict=True)))
        else:
            uncounted_labels.update(task["classes"])
    labels = sorted({*saved["labels"], *saved["announced"]})
    return {label: None if label in uncounted_labels else counts[label] for label in labels}


def _format_history(saved: manifest.Manifest) -> Iterator[str]:
    """Yields one line for each task and each edit, in chronological order."""
    edits = collections.deque(saved["edits"])
    for task_index, task in enumerate([*saved["tasks"], None]):
        while edits and (not task or edits[0]["after_tasks"] <= task_index):
            edit = edits.popleft()
            class_count = edit["classes"]
            yield edit["edit"] + f": {class_count} class{'es' * (class_count != 1)}" * (
                class_count > 0
            )
        if task:
            yield f"learn: {task['samples']:,} samples of {format_list(task['classes'], 5)}"
