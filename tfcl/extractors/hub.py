"""The files of a pretrained model, in a local directory or on the Hugging Face hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfcl.common.errors import UserError, summarize_error
from tfcl.layers.transformer import TransformerBlock

type Weights = dict[str, np.ndarray]


class Repository:
    """Reads one revision of a model. Each file is downloaded when it is first read.

    Args:
        name: A directory, or a hub name such as hf://owner/model, with an optional @revision.

    Attributes:
        revision: The hub's commit hash, or empty for a directory.
        config: The content of config.json.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._directory = path if (path := Path(name).expanduser()).is_dir() else None
        self._hub_id, _, self.revision = name.removeprefix("hf://").partition("@")
        config_path = self.fetch_file("config.json")
        self.revision = "" if self._directory else config_path.parent.name
        self.config: dict[str, Any] = json.loads(config_path.read_bytes())

    @property
    def location(self) -> str:
        """The name by which keras-hub finds it."""
        return str(self._directory or f"hf://{self._hub_id}")

    def fetch_file(self, file_name: str) -> Path:
        """Returns the local path of a file, or raises `MissingFileError`."""
        if self._directory:
            if not (self._directory / file_name).is_file():
                raise MissingFileError(f"The extractor {self.name} has no {file_name}.")
            return self._directory / file_name
        try:
            from huggingface_hub import hf_hub_download
            from huggingface_hub.errors import EntryNotFoundError
        except ImportError as error:
            raise UserError(
                f"The extractor {self.name} needs huggingface-hub. Install tfcl's `pretrained` "
                "extra, or pass --extractor=none."
            ) from error
        try:
            return Path(hf_hub_download(self._hub_id, file_name, revision=self.revision or None))
        except Exception as error:  # The client raises many types.
            error_type = MissingFileError if isinstance(error, EntryNotFoundError) else UserError
            raise error_type(
                f"Cannot load the extractor {self.name}: it has no {file_name}, or the hub is "
                f"unreachable ({summarize_error(error)}). Check the name, as in "
                "hf://facebook/dinov2-small, or pass a directory as --extractor."
            ) from error

    def read_json(self, file_name: str, default: Any = None) -> Any:
        """Returns a file's content. If it is missing, returns `default` unless that is None."""
        try:
            return json.loads(self.fetch_file(file_name).read_bytes())
        except MissingFileError:
            if default is None:
                raise
            return default

    def read_weights(self, subdirectory: str = "") -> Weights:
        """Returns float32 weights. A PyTorch .bin file is a pickle, so it is never read."""
        from safetensors.numpy import load_file

        weights = load_file(self.fetch_file(f"{subdirectory}/model.safetensors".lstrip("/")))
        return {name: value.astype(np.float32, copy=False) for name, value in weights.items()}

    def reject_unless(self, is_supported: object, feature: str) -> None:
        if not is_supported:
            raise UserError(
                f"The extractor {self.name} has {feature}, which tfcl does not support. Choose "
                "another."
            )


class MissingFileError(UserError):
    pass


def assign_block(block: TransformerBlock, weights: Weights, names: Mapping[str, str]) -> None:
    """Copies a block's weights from PyTorch's layout.

    Args:
        block: The destination.
        weights: The checkpoint.
        names: The checkpoint's module for each part of the block, with key and value separate.
    """

    def get_parameters(part: str) -> list[np.ndarray]:
        return [weights[f"{names[part]}.weight"].T, weights[f"{names[part]}.bias"]]

    for part in ("attention_norm", "projection", "network_norm", "expansion", "contraction"):
        getattr(block, part).set_weights(get_parameters(part))
    head_width = block.query.bias.shape[0] // block.head_count
    block.query.set_weights([value * head_width**-0.5 for value in get_parameters("query")])
    pairs = zip(get_parameters("key"), get_parameters("value"), strict=True)
    block.key_value.set_weights([np.concatenate(pair, axis=-1) for pair in pairs])
