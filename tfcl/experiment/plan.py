"""Loads an experiment's data and validates it against the split, before any training."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Hashable

import numpy as np

from tfcl.common.errors import UserError, format_skipped
from tfcl.common.progress import logger
from tfcl.data.dataset import Dataset, Labelled
from tfcl.data.labels import Classes, Label
from tfcl.data.readers.sources import load_dataset
from tfcl.data.samples import Samples
from tfcl.data.splits import format_split, resolve_split
from tfcl.experiment.protocols import select_long_tail
from tfcl.experiment.run_directory import Digests
from tfcl.experiment.settings import Experiment, Protocol
from tfcl.extractors.options import FIRST_TASK, ExtractorOptions
from tfcl.methods.plugin_digest import compute_code_digest

_TRAINING_FRACTION = 0.8


@dataclasses.dataclass(frozen=True)
class Plan:
    """An experiment's settings, resolved against its data.

    Attributes:
        dataset: The raw samples. It always has a test set.
        split: The classes of each task.
        extractor: The options, with `auto` and the pre-training classes resolved.
        pretraining_set: The samples that a ResNet may be pre-trained on, or None if the protocol
            allows all training samples of its classes.
        digests: Of the data, the extractor's file and the plugin's code.
        leaked_class_count: The number of later tasks' classes that the extractor is pre-trained on.
    """

    dataset: Dataset
    split: list[Classes]
    extractor: ExtractorOptions
    pretraining_set: Labelled | None
    digests: Digests
    leaked_class_count: int


def create_plan(experiment: Experiment) -> Plan:
    """Loads the data and returns the plan, or raises `UserError` if the protocol cannot apply."""
    dataset = _load_with_test_set(experiment)
    protocol = experiment.protocol
    assert dataset.test is not None
    labels = np.unique(dataset.train.y).tolist()
    split = resolve_split(protocol.split, labels, class_order=protocol.class_order)
    split = [sum(split, ())] if protocol.domains else split
    check_test_samples(split, dataset.test, protocol)
    _check_view_support(dataset.train.x, protocol)
    if (class_count := sum(map(len, split))) < len(labels):
        logger.info(
            "--split=%s uses %d of the %d classes.", protocol.split, class_count, len(labels)
        )

    extractor = experiment.model.extractor.resolve_auto(dataset.train.x)
    classes = _resolve_pretraining_classes(extractor, labels, split, protocol)
    if classes and (extractor.extractor_classes or extractor.trains_on_first_task):
        is_literal = protocol.class_order is None and extractor.extractor_classes != FIRST_TASK
        flag_value = (is_literal and extractor.extractor_classes) or format_split(classes, labels)
        extractor = dataclasses.replace(extractor, extractor_classes=flag_value)
    if leaked_class_count := len({*classes} & {*sum(split[1:], ())}):
        logger.warning(
            "Pre-training uses %d classes of later tasks. --extractor_classes=%s excludes them.",
            leaked_class_count,
            FIRST_TASK,
        )
    pretraining_set = None
    if extractor.trains_on_first_task and (protocol.imbalance > 1 or protocol.validate):
        pretraining_set = _select_pretraining_set(dataset, sum(split, ()), protocol)
    code_digest = compute_code_digest(experiment.model.training.method)
    digests = Digests(_compute_data_digest(dataset), extractor.compute_file_digest(), code_digest)
    return Plan(dataset, split, extractor, pretraining_set, digests, leaked_class_count)


def _resolve_pretraining_classes(
    extractor: ExtractorOptions, labels: list[Label], split: list[Classes], protocol: Protocol
) -> Classes:
    flag_value = extractor.extractor_classes
    if not extractor.is_trained:
        return ()
    if flag_value == FIRST_TASK or (not flag_value and extractor.trains_on_first_task):
        return split[0]
    tasks = resolve_split(
        flag_value or "joint", labels, "--extractor_classes", protocol.class_order
    )
    return sum(tasks, ())


def _select_pretraining_set(
    dataset: Dataset, split_classes: Classes, protocol: Protocol
) -> Labelled:
    """Returns the training set without the samples that `validate` and `imbalance` remove."""
    train = (hold_out_test_set(dataset) if protocol.validate else dataset).train
    rows_by_label = select_long_tail(train.y, split_classes, protocol.imbalance)
    is_selected = ~np.isin(train.y, split_classes)
    is_selected[np.concatenate(list(rows_by_label.values()))] = True
    return train[is_selected]


def _load_with_test_set(experiment: Experiment) -> Dataset:
    """Loads the experiment's data set, and holds out a test set if it has none."""
    dataset = load_dataset(experiment.data.dataset, experiment.data.directory, experiment.columns)
    if dataset.skipped:
        logger.info(format_skipped(dataset.skipped))
    if dataset.test is None:
        logger.info("%s has no test set, so 20%% of each class is held out.", dataset.source)
        return hold_out_test_set(dataset)
    return dataset


def check_data_is_readable(experiment: Experiment) -> None:
    """Raises `UserError` if the data set is local and cannot be loaded."""
    if not experiment.data.requires_download:
        _load_with_test_set(experiment)


def _compute_data_digest(dataset: Dataset) -> str:
    assert dataset.test is not None
    fingerprints = dataset.train.compute_fingerprint() + dataset.test.compute_fingerprint()
    return hashlib.sha256(fingerprints.encode()).hexdigest()[:20]


class DigestCache:
    """Computes the digests of a sweep's input files on demand, and reads each file only once."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, Digests] = {}

    def __call__(self, experiment: Experiment) -> Digests:
        """Returns the digests. `data` is None for a download, which is immutable, or on error."""
        extractor = experiment.model.extractor
        key = (experiment.data, experiment.columns, extractor.extractor)
        if key not in self._cache:
            data_digest = None
            with contextlib.suppress(UserError):
                if not experiment.data.requires_download:
                    data_digest = _compute_data_digest(_load_with_test_set(experiment))
            self._cache[key] = Digests(data_digest, extractor.compute_file_digest())
        code_digest = compute_code_digest(experiment.model.training.method)
        return self._cache[key]._replace(code=code_digest)


def check_test_samples(split: list[Classes], test_set: Labelled, protocol: Protocol) -> None:
    """Raises `UserError` if a task of `split` has no sample in `test_set`."""
    for task_number, classes in enumerate(split, 1):
        if not np.isin(test_set.y, classes).any():
            raise UserError(
                f"Task {task_number} of --split={protocol.split} has no test samples. "
                "Add test samples of its classes, or merge it with another task."
            )


def _check_view_support(x: Samples, protocol: Protocol) -> None:
    """Raises `UserError` if `domains` or `views` cannot transform samples of the kind of `x`."""
    is_permuted = protocol.domains.startswith("permuted")
    supported_kinds = ("image", "vector") if is_permuted else ("image",)
    for name in ("domains", "views"):
        if (value := getattr(protocol, name)) and x.kind not in supported_kinds:
            raise UserError(
                f"--{name}={value} requires {'s or '.join(supported_kinds)}s, but the samples are "
                f"{x.kind}s. Remove --{name}."
            )


def hold_out_test_set(dataset: Dataset) -> Dataset:
    """Returns `dataset` with the last 20% of each class's training samples as its test set."""
    train, test = dataset.train.split_by_fraction(_TRAINING_FRACTION)
    if not len(test):
        raise UserError(
            f"{dataset.source} has too few samples to hold out 20% of a class. Add a test set."
        )
    return dataclasses.replace(dataset, train=train, test=test)
