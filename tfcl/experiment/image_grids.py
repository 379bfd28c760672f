"""PNG grids of the images that a method stores or generates, saved for each task."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from tfcl.common.files import write_atomically
from tfcl.data.samples import Samples
from tfcl.model.model import Model


def save_state_images(model: Model, directory: Path, task_number: int) -> None:
    """Saves a grid for each entry of the method's `pictures`, if its inputs are images."""
    if _has_image_inputs(model):
        for name, images in model.method.pictures().items():
            _save_grid(images, model.method.shape, directory / f"{name}_{task_number:02}.png")


def save_responses(model: Model, queries: Samples, directory: Path, task_number: int) -> None:
    """Saves a grid for each entry of the method's `responses`, with `queries` as its first row."""
    if _has_image_inputs(model):
        x = model.preprocessor.transform(queries)
        for name, images in model.method.responses(x).items():
            path = directory / f"{name}_{task_number:02}.png"
            _save_grid(np.concatenate([x, images]), model.method.shape, path, column_count=len(x))


def _has_image_inputs(model: Model) -> bool:
    return model.method.kind == "image" and model.method.shape[2] in (1, 3)


def _save_grid(
    flat_images: np.ndarray, shape: tuple[int, ...], path: Path, column_count: int = 0
) -> None:
    """Saves [images, features] in the range 0 to 1. With `column_count=0`, the grid is square."""
    images = (np.clip(flat_images, 0, 1) * 255).astype(np.uint8).reshape(-1, *shape)
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    rows = padded.reshape(-1, column_count or math.isqrt(len(padded)), *padded.shape[1:])
    grid = Image.fromarray(np.vstack([np.hstack(row) for row in rows]).squeeze())
    scale = max(1, 32 // max(shape[:2]))
    grid = grid.resize((scale * grid.width, scale * grid.height), Image.Resampling.NEAREST)
    with write_atomically(path) as temporary_path:
        grid.save(temporary_path)
