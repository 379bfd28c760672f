"""The options that define an experiment."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfcl.data.readers.columns import NO_COLUMNS, Columns
from tfcl.data.readers.sources import (
    DATASET_NAMES,
    is_named_dataset,
    requires_download,
    resolve_data_directory,
)
from tfcl.data.splits import NAMED_SPLITS
from tfcl.extractors.options import CONTRASTIVE_EXTRACTORS, FIRST_TASK, RESNETS
from tfcl.methods.options import MAX_LAYER_WIDTH
from tfcl.model.settings import Settings
from tfcl.options import OptionError, Options, compute_digest, format_value, option

TASK_PROTOCOL_OPTIONS = ("shots", "imbalance", "stream", "blur", "domains", "views")


class DataOptions(Options):
    dataset: str = option(
        "",
        f"{', '.join(DATASET_NAMES)}, tfds:NAME, or a path: a .csv, an .npz, a directory of .npy "
        "files "
        "or a directory with a subdirectory per class.",
    )
    data_dir: str = option(
        "",
        "The directory for downloads and cached features. Default: TFCL_DATA_DIR, else the "
        "user's cache directory.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dataset:
            raise OptionError("dataset", "is required, as in --dataset=digits. See --help.")

    @property
    def directory(self) -> Path:
        return resolve_data_directory(self.data_dir)

    @property
    def requires_download(self) -> bool:
        """Whether `dataset` is loaded with tensorflow-datasets, which requires TensorFlow."""
        return requires_download(self.dataset, self.directory)


class Protocol(Options):
    """The options that divide a data set into tasks and control their evaluation."""

    split: str = option(
        "D7-1^3A",
        f"{', '.join(NAMED_SPLITS)}, joint, sizes as in B50-Inc10 or B0-Inc10, or explicit "
        "tasks, as in 0-6/7/8,9. With --domains, the default is joint.",
    )
    class_order: int | None = option(
        None, "Shuffles the classes with this seed, as PyCIL does.", low=0, high=2**32 - 1
    )
    shots: int | None = option(
        None, "Training samples per class in every task but the first.", low=1
    )
    imbalance: float = option(
        1.0,
        "Class sizes decrease geometrically by this ratio, from the first class to the last.",
        low=1,
    )
    stream: int | None = option(
        None,
        "Trains in one pass over the data, in mini-batches of this size.",
        low=1,
        high=MAX_LAYER_WIDTH,
    )
    blur: float = option(
        0.0,
        "Distributes this fraction of each class's samples over the other tasks.",
        low=0,
        high=1,
    )
    domains: str = option(
        "", "One task per domain, each with all classes, as in permuted:10 or rotated:4."
    )
    views: int = option(
        0,
        "Adds this many cropped and flipped copies of each image to every task but the first.",
        low=0,
        high=100,
    )
    validate: bool = option(
        False, "Holds out 20% of the training set and evaluates on it, for tuning settings."
    )
    analyses: bool = option(
        False, "Evaluates a generative method's samples: precision-recall, Fréchet distance, PCA."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.domains and not re.fullmatch(r"(permuted|rotated):[1-9]\d{0,2}", self.domains):
            raise OptionError(
                "domains",
                f"must be permuted:N or rotated:N with N from 1 to 999, but is {self.domains!r}.",
            )
        for name, conflicting_name, reason in (
            ("blur", "domains", "every task has every class"),
            ("views", "domains", "each task already has a transformation"),
            ("views", "stream", "each sample is used once"),
        ):
            if getattr(self, name) and getattr(self, conflicting_name):
                raise OptionError(
                    name,
                    f"cannot be combined with --{conflicting_name}, where {reason}. Remove one.",
                )


def describe_protocol(settings: Mapping[str, Any]) -> list[str]:
    """Returns a text such as "shots 5" for each non-default option in `TASK_PROTOCOL_OPTIONS`."""
    defaults = Protocol()
    return [
        f"{name} {format_value(settings[name]).removesuffix('.0')}"
        for name in TASK_PROTOCOL_OPTIONS
        if settings[name] != getattr(defaults, name)
    ]


def remove_implied_classes(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns `settings` with `extractor_classes=None` if its value has no effect.

    A ResNet is pre-trained on the first task by default, so naming that task defines the same run.
    """
    implied_values: tuple[str, ...]
    if settings["extractor"] in RESNETS or settings["extractor_adapter"]:
        first_task = NAMED_SPLITS.get(settings["split"], settings["split"]).partition("/")[0]
        implied_values = (FIRST_TASK,) if settings["domains"] else (FIRST_TASK, first_task)
    else:  # Only the extractors that tfcl pre-trains use `extractor_classes`.
        implied_values = () if settings["extractor"] in CONTRASTIVE_EXTRACTORS else (FIRST_TASK,)
    if settings["extractor_classes"] in implied_values:
        return settings | {"extractor_classes": None}
    return settings


class Output(Options):
    output_dir: str = option("", "The run's directory. Default: runs/METHOD_DATASET_SPLIT_seedN.")
    overwrite: bool = option(False, "Restarts the run, replacing the one in --output_dir.")
    tensorboard: bool = option(False, "Also writes the accuracies as TensorBoard logs.")


@dataclasses.dataclass(frozen=True)
class Experiment:
    data: DataOptions
    protocol: Protocol
    model: Settings
    columns: Columns = NO_COLUMNS
    plugins: tuple[str, ...] = ()

    def get_settings(self) -> dict[str, Any]:
        """Returns every setting that affects the results, by flag name. Paths are absolute."""
        method = self.model.training.method
        dataset = self.data.dataset
        extractor = self.model.extractor.extractor
        settings = {
            **self.model.training.to_dict(),
            "dataset": dataset if is_named_dataset(dataset) else _resolve_path(dataset),
            **self.columns.to_dict(),
            **self.protocol.to_dict(),
            **self.model.extractor.to_dict(),
            "extractor": _resolve_path(extractor) if extractor.endswith(".keras") else extractor,
            **{f"{method}_{name}": value for name, value in self.model.options.to_dict().items()},
        }
        return remove_implied_classes(settings)

    def get_flags(self) -> dict[str, str]:
        """Returns the flags that reproduce the experiment from any working directory."""
        values = self.get_settings() | {"data_dir": self.data.directory, "plugins": self.plugins}
        return {name: format_value(value) for name, value in values.items()}

    def compute_digest(self) -> str:
        """Returns a digest of the non-default settings, which a new option does not change."""
        settings = self.get_settings()
        paths = {name: settings[name] for name in ("dataset", "extractor")}
        return compute_digest(
            [
                self.protocol.get_non_defaults() | self.columns.get_non_defaults(),
                self.model.get_non_defaults() | paths,
            ]
        )

    @property
    def name(self) -> str:
        protocol = self.protocol
        training = self.model.training
        task_parts = [protocol.split[:40], *describe_protocol(protocol.to_dict())]
        order_parts = [] if protocol.class_order is None else [f"order{protocol.class_order}"]
        parts = [training.method, Path(self.data.dataset).stem, *task_parts, *order_parts]
        return re.sub(r"[^\w.^-]", "_", "_".join([*parts, f"seed{training.seed}"]))


def _resolve_path(path: str) -> str:
    return str(Path(path).expanduser().resolve())
