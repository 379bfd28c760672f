"""Groups finished runs, so that only seeds and class orders are averaged."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfcl.common.errors import UserError
from tfcl.common.files import create_corruption_error
from tfcl.data.readers.columns import Columns
from tfcl.data.readers.sources import is_named_dataset
from tfcl.data.splits import NAMED_SPLITS
from tfcl.experiment.run_directory import RESULTS_FILENAME, Results, read_results
from tfcl.experiment.settings import TASK_PROTOCOL_OPTIONS, describe_protocol
from tfcl.extractors.options import ExtractorOptions
from tfcl.methods import METHODS
from tfcl.options import format_value
from tfcl.reporting.metrics import PAPER_METRIC_NAMES, get_metric_value
from tfcl.reporting.published import list_caveats

_AVERAGED_SETTINGS = ("seed", "class_order")
# `extractor_classes` depends on the split, so a different value does not imply different inputs.
_INPUT_KEYS = {"data", *Columns.get_names(), *ExtractorOptions.get_names()} - {"extractor_classes"}


class MetricSummary(NamedTuple):
    mean: float
    std: float | None  # The sample standard deviation. None for a single run.
    run_count: int


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed and class order."""

    runs: list[Results]
    first_run_directory: Path
    label: str = ""

    @property
    def first_run(self) -> Results:
        return self.runs[0]

    @property
    def protocol(self) -> str:
        return ", ".join([self.first_run["split"], *describe_protocol(self.first_run["settings"])])

    @property
    def class_orders(self) -> str:
        """Names the seeds of `--class_order`, or is empty if no run has one."""
        orders = {run["settings"]["class_order"] for run in self.runs}
        names = ["original"] * (None in orders) + list(map(str, sorted(orders - {None})))
        return "" if orders == {None} else f"class order {'+'.join(names)}"

    @property
    def caveats(self) -> list[str]:
        return list_caveats(self.first_run) + [self.class_orders] * bool(self.class_orders)

    @property
    def ranking_key(self) -> str:
        """Is equal for groups whose methods had the same inputs, so that they may be ranked."""
        conditions = _get_conditions(self.first_run)
        names = sorted({*_INPUT_KEYS, "weights", "backbone", "augment"})
        leaked_count = self.first_run.get("pretrained_on_later_classes") or 0
        return json.dumps([[conditions[name] for name in names], leaked_count, self.class_orders])

    def summarize_metric(self, metric_name: str) -> MetricSummary | None:
        """Returns the statistics over the runs that have the metric, or None if no run has it."""
        values = [
            value for run in self.runs if (value := get_metric_value(run, metric_name)) is not None
        ]
        std = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return MetricSummary(float(np.mean(values)), std, len(values)) if values else None


@dataclasses.dataclass(frozen=True)
class Section:
    """The groups of one data set, scored either all on test data or all on validation data."""

    dataset: str
    groups: list[Group]

    @property
    def shared_caveats(self) -> list[str]:
        first_caveats, *other_lists = (group.caveats for group in self.groups)
        return [
            caveat for caveat in first_caveats if all(caveat in caveats for caveats in other_lists)
        ]

    @property
    def title(self) -> str:
        suffix = f" ({', '.join(self.shared_caveats)})" if self.shared_caveats else ""
        return f"{self.dataset}{suffix}"

    @property
    def groups_by_protocol(self) -> dict[str, list[Group]]:
        def get_sort_key(group: Group) -> tuple[int, str]:
            return _find_sort_index(NAMED_SPLITS, group.first_run["split"]), group.protocol

        return group_items(sorted(self.groups, key=get_sort_key), lambda group: group.protocol)

    @property
    def groups_by_label(self) -> dict[str, list[Group]]:
        return group_items(self.groups, lambda group: group.label)


def read_sections(runs_directory: Path) -> list[Section]:
    """Reads every `results.json` below `runs_directory`, and returns a section per data set."""

    def get_sort_key(group: Group) -> tuple[int, str]:
        return _find_sort_index(METHODS, group.first_run["method"]), group.first_run["scenario"]

    groups = sorted(_read_groups(runs_directory), key=get_sort_key)
    groups_by_dataset = group_items(groups, lambda group: group.first_run["settings"]["dataset"])
    name_counts = collections.Counter(Path(dataset).name for dataset in groups_by_dataset)

    def get_display_name(dataset: str) -> str:
        name = Path(dataset).name
        return dataset if is_named_dataset(dataset) or name_counts[name] > 1 else name

    return [
        _assign_labels(Section(get_display_name(dataset), section_groups))
        for dataset in sorted(groups_by_dataset)
        for _, section_groups in sorted(
            group_items(
                groups_by_dataset[dataset],
                lambda group: str(group.first_run["settings"]["validate"]),
            ).items()
        )
    ]


def _read_groups(runs_directory: Path) -> list[Group]:
    groups: dict[str, Group] = {}
    run_keys = set()
    for path in sorted(runs_directory.rglob(RESULTS_FILENAME)):
        results = read_results(path)
        if (
            missing_keys := {"settings", "data_digest", "tasks", *PAPER_METRIC_NAMES}
            - results.keys()
        ):
            raise create_corruption_error(path, f"{min(missing_keys)} is missing")
        group_key = json.dumps(_get_conditions(results), sort_keys=True)
        settings = results["settings"]
        ignores_order = settings["split"] == "joint" and settings["imbalance"] == 1
        run_key = (group_key, settings["seed"], None if ignores_order else settings["class_order"])
        if run_key not in run_keys:  # Duplicate runs are counted once.
            groups.setdefault(group_key, Group([], path.parent)).runs.append(results)
            run_keys.add(run_key)
    if not groups:
        raise UserError(
            f"--runs_dir={runs_directory} contains no {RESULTS_FILENAME}. Pass a directory of "
            "finished runs."
        )
    return list(groups.values())


def _get_conditions(results: Results) -> dict[str, Any]:
    """Returns the settings and input digests that must be equal for runs to be averaged."""
    settings = {
        key: value for key, value in results["settings"].items() if key not in _AVERAGED_SETTINGS
    }
    digest_keys = {"data": "data_digest", "weights": "extractor_digest", "code": "code_digest"}
    return settings | {
        name: results.get(key) and results[key][:8] for name, key in digest_keys.items()
    }


def _assign_labels(section: Section) -> Section:
    """Returns `section` with a label for each group.

    A label has the method, the conditions that differ among the method's groups, and the input
    conditions that differ among all groups.
    """
    shared_caveats = section.shared_caveats

    def format_base_label(group: Group) -> str:
        method = group.first_run["method"]
        parts = [method]
        if method not in METHODS or len(METHODS[method].options.scenarios) > 1:
            parts.append(group.first_run["scenario"])
        if method in METHODS and METHODS[method].options.stores_samples:
            parts.append(_describe_buffer(group.first_run))
        parts += [caveat for caveat in group.caveats if caveat not in shared_caveats]
        return ", ".join(parts)

    section_conditions = [_get_conditions(group.first_run) for group in section.groups]
    varying_input_keys = {
        key
        for key in _INPUT_KEYS
        if len({format_value(conditions[key]) for conditions in section_conditions}) > 1
    }
    labelled_groups = []
    for base_label, groups in group_items(section.groups, format_base_label).items():
        group_conditions = [_get_conditions(group.first_run) for group in groups]
        varying_keys = [
            key
            for key in dict.fromkeys(itertools.chain(*group_conditions))
            if key not in ("split", *TASK_PROTOCOL_OPTIONS)
            and (
                any(other.get(key) != group_conditions[0].get(key) for other in group_conditions)
                or key in varying_input_keys
            )
        ]
        for group, conditions in zip(groups, group_conditions, strict=True):
            assignments = (
                f"{key}={format_value(conditions[key])}"
                for key in varying_keys
                if conditions.get(key) is not None
            )
            label = ", ".join([base_label, *assignments])
            labelled_groups.append(dataclasses.replace(group, label=label))
    return Section(section.dataset, labelled_groups)


def _describe_buffer(results: Results) -> str:
    settings = results["settings"]
    count = settings.get(f"{results['method']}_buffer")
    if not count and (class_size := settings.get(f"{results['method']}_samples_per_class")):
        count = class_size * len({label for task in results["tasks"] for label in task["classes"]})
    return f"stores {count} samples" if count else "stores samples"


def _find_sort_index(ordered_names: Iterable[str], name: str) -> int:
    """Returns the index of `name` in `ordered_names`, or their count if it is absent."""
    return [*ordered_names, name].index(name)


def group_items[T](items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    """Returns the items by `key(item)`, in order of first occurrence."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
