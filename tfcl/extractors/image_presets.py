"""Pretrained backbones for images: DINOv2, and whatever keras-hub loads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from tfcl.common.errors import UserError, summarize_error
from tfcl.extractors.extractor import Extractor
from tfcl.extractors.hub import Repository, assign_block
from tfcl.layers import SmoothResizing, VisionTransformer

_BICUBIC = 3  # Pillow's resampling code, which Transformers uses.
_DINOV2_MODULES = {
    "attention_norm": "norm1",
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "projection": "attention.output.dense",
    "network_norm": "norm2",
    "expansion": "mlp.fc1",
    "contraction": "mlp.fc2",
}
# Those of `VisionTransformer`, for 12 blocks. They were chosen on validation data.
_READOUTS = {
    "pooled": ((12, "class", 1),),
    "multilevel": (
        (12, "class", 1),
        (12, "max", 2),
        (11, "class", 2),
        (10, "max", 2),
        (6, "max", 4),
        (3, "mean", 4),
    ),
}


class _Processor(NamedTuple):
    """A model's own preprocessing: resizing, cropping, and x·scale + offset.

    Attributes:
        crop_fraction: The part of the shorter side that is kept, or None to stretch the image.
    """

    side: int
    crop_fraction: float | None
    interpolation: str
    scale: Any
    offset: Any


def load_image_preset(
    name: str, image_size: int | None, channel_count: int, features: str = "pooled"
) -> Extractor:
    """Returns an extractor of images of any size, with values from 0 to 255.

    Args:
        name: A hub name, a keras-hub preset or a local directory.
        image_size: The height and width of the network's input. By default, the preset's.
        channel_count: 1 or 3.
        features: "pooled" gives the authors' embedding. "multilevel" reads several blocks of
            DINOv2, on the whole image.
    """
    is_hub_name = name.startswith("hf://") or (name.count("/") == 1 and "://" not in name)
    repository = Repository(name) if is_hub_name or Path(name).expanduser().is_dir() else None
    config = repository.config if repository else {}
    if repository and config.get("model_type") == "dinov2" and not config.get("use_swiglu_ffn"):
        processor = _read_processor(repository)
        side = (image_size or processor.side) // config["patch_size"] * config["patch_size"]
        if not side:
            raise UserError(f"--image_size must be at least {config['patch_size']} for {name}.")
        backbone = _load_dinov2(repository, side, _READOUTS[features])
    elif features != "pooled":
        raise UserError(f"--extractor_features={features} is for DINOv2, not for {name}.")
    else:
        processor, backbone = _load_with_keras_hub(name, repository, image_size)
        side = image_size or processor.side

    crop_fraction = processor.crop_fraction if features == "pooled" else None
    resized_side = int(side / (crop_fraction or 1) + 1e-6)
    margin = (resized_side - side) // 2
    inputs = keras.Input((None, None, channel_count))
    x = inputs if channel_count == 3 else layers.Concatenate()([inputs] * 3)
    x = SmoothResizing(resized_side, processor.interpolation, crops=bool(crop_fraction))(x)
    x = layers.Cropping2D([(margin, resized_side - side - margin)] * 2)(x)
    x = layers.Rescaling(processor.scale, processor.offset)(x)
    is_model = isinstance(backbone, keras.Model)
    x = backbone(keras.tree.map_structure(lambda _: x, backbone.input) if is_model else x)
    if len(x.shape) == 4:
        x = layers.GlobalAveragePooling2D()(x)
    elif len(x.shape) == 3:  # A transformer's tokens, of which the first is the class token.
        x = x[:, 0]
    return Extractor(
        keras.Model(inputs, x, name="pretrained"),
        (resized_side, resized_side, channel_count),
        revision=repository.revision if repository else "",
    )


def _read_processor(repository: Repository) -> _Processor:
    """Reads the preprocessing of a timm or a Transformers checkpoint."""
    if config := repository.config.get("pretrained_cfg"):
        side = config["input_size"][1]
        crop_fraction = None if config.get("crop_mode") == "squash" else config.get("crop_pct", 1)
        interpolation = config["interpolation"]
        mean, std = np.array([config["mean"], config["std"]])
    else:
        config = repository.read_json("preprocessor_config.json")
        resized_side, side = (
            size if isinstance(size, int) else min(size.values())
            for size in (config["size"], config.get("crop_size") or config["size"])
        )
        crop_fraction = (
            side / resized_side if config.get("do_center_crop") else config.get("crop_pct")
        )
        interpolation = "bicubic" if config.get("resample") == _BICUBIC else "bilinear"
        mean, std = np.array([config["image_mean"], config["image_std"]])
    return _Processor(
        side, crop_fraction, interpolation, (1 / 255 / std).tolist(), (-mean / std).tolist()
    )


def _load_dinov2(
    repository: Repository, side: int, readouts: tuple[tuple[int, str, int], ...]
) -> VisionTransformer:
    config = repository.config
    width = config["hidden_size"]
    network = VisionTransformer(
        side,
        config["patch_size"],
        {
            "width": width,
            "head_count": config["num_attention_heads"],
            "hidden_width": int(width * config["mlp_ratio"]),
            "epsilon": config.get("layer_norm_eps", 1e-6),
        },
        [[-(-number * config["num_hidden_layers"] // 12), *other] for number, *other in readouts],
    )
    weights = repository.read_weights()
    kernel, bias = (
        weights[f"embeddings.patch_embeddings.projection.{k}"] for k in ("weight", "bias")
    )
    network.patch_projection.set_weights([kernel.transpose(2, 3, 1, 0).reshape(-1, width), bias])
    class_position, patch_positions = np.split(weights["embeddings.position_embeddings"][0], [1])
    grid = patch_positions.reshape(round(len(patch_positions) ** 0.5), -1, width)
    interpolation = compute_bicubic_matrix(len(grid), network.grid_size)
    grid = np.einsum("ai,bj,ijc->abc", interpolation, interpolation, grid, optimize=True)
    class_token = class_position + weights["embeddings.cls_token"][0]
    network.positions.assign(np.vstack([class_token, grid.reshape(-1, width)], dtype=np.float32))
    network.norm.set_weights([weights["layernorm.weight"], weights["layernorm.bias"]])
    for index, block in enumerate(network.blocks):
        prefix = f"encoder.layer.{index}"
        assign_block(block, weights, {k: f"{prefix}.{v}" for k, v in _DINOV2_MODULES.items()})
        for number, layer in enumerate((block.projection, block.contraction), 1):
            scales = weights[f"{prefix}.layer_scale{number}.lambda1"]
            layer.set_weights([value * scales for value in layer.get_weights()])
    return network


def compute_bicubic_matrix(old_length: int, length: int) -> np.ndarray:
    """Returns [length, old_length]: PyTorch's interpolation, with a = −3/4 and repeated edges."""
    centers = (np.arange(length) + 0.5) * old_length / length - 0.5
    indices = np.arange(-2, old_length + 2)
    distance = np.abs(indices - centers[:, None])
    inner = (1.25 * distance - 2.25) * distance**2 + 1
    outer = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance < 1, inner, outer * (distance < 2))
    return weights @ np.eye(old_length)[indices.clip(0, old_length - 1)]


def _load_with_keras_hub(
    name: str, repository: Repository | None, image_size: int | None
) -> tuple[_Processor, keras.Model]:
    if repository and "@" in name and repository.revision:
        raise UserError(f"keras-hub loads only the latest revision of {name}. Remove the @ part.")
    location = repository.location if repository else name
    with _open_keras_hub(name) as keras_hub:
        if repository and {"model_type", "pretrained_cfg"} & repository.config.keys():
            processor = _read_processor(repository)
        else:
            converter = keras_hub.layers.ImageConverter.from_preset(location)
            processor = _Processor(
                converter.image_size[0],
                1 if converter.crop_to_aspect_ratio else None,
                converter.interpolation,
                converter.get_config()["scale"] or 1.0,
                converter.get_config()["offset"] or 0.0,
            )
        side = image_size or processor.side
        try:
            return processor, keras_hub.models.Backbone.from_preset(
                location, image_shape=(side, side, 3)
            )
        except ValueError as error:
            if side == processor.side:
                raise
            raise UserError(
                f"{name} does not work at --image_size={image_size}. Remove the flag, and images "
                f"are resized to the preset's input size of {processor.side} pixels."
            ) from error


@contextlib.contextmanager
def _open_keras_hub(name: str) -> Iterator[Any]:
    """Yields the `keras_hub` module, and raises its failures as `UserError`."""
    try:
        import keras_hub
    except ImportError as error:
        raise UserError(f"The extractor {name} needs tfcl's `pretrained` extra.") from error
    try:
        yield keras_hub
    except UserError:
        raise
    except Exception as error:  # Each hub's client raises different exception types.
        raise UserError(
            f"keras-hub cannot load the extractor {name} ({summarize_error(error)}). Check the "
            "name, as in hf://timm/resnet18.a1_in1k, or pass --extractor=none."
        ) from error
