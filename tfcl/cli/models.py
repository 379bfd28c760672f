"""Flags that the commands on saved models share."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from tfcl.cli.command import start_tensorflow
from tfcl.data.labels import Similar
from tfcl.methods import METHODS
from tfcl.options import OptionError, Options, option
from tfcl.storage import manifest

if TYPE_CHECKING:
    from tfcl.model.model import Model


class ModelOptions(Options):
    model_dir: str = option("", "The model directory.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model_dir:
            raise OptionError("model_dir", "is required. See --help.")

    @property
    def directory(self) -> Path:
        return Path(self.model_dir).expanduser()


def load_model_for_prediction(directory: Path) -> Model:
    """Loads a model, and starts TensorFlow only if its method or extractor requires it."""
    from tfcl.model.persistence import load_model
    from tfcl.serving.consistency import recover_directory

    recover_directory(directory, start_tensorflow)
    if model_requires_tensorflow(directory):
        start_tensorflow()
    return load_model(directory)


def model_requires_tensorflow(directory: Path) -> bool:
    config = manifest.read_manifest(manifest.find_model_directory(directory))
    entry = METHODS.get(config["training"]["method"])
    return bool(config["inputs"]["extractors"]) or bool(entry and entry.options.requires_tensorflow)


class LabelOptions(Options):
    similar_labels: str | None = option(
        None,
        "Whether a new label that differs from another only by case, spaces or leading zeros is "
        "the same class or a distinct one. Default: it is rejected.",
        choices=("same", "distinct"),
    )

    @property
    def similar_label_policy(self) -> Similar | None:
        return cast("Similar | None", self.similar_labels)
