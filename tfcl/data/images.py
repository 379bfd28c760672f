"""Samples that are image files, their bytes or PIL images, of any sizes, streamed in batches."""

import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from tfcl.common.errors import UserError, format_list
from tfcl.data.decoding import (
    DECODING_ERRORS,
    STRETCHING,
    Resizing,
    Source,
    expand_image_path,
    load_image,
    read_content,
    read_header,
)
from tfcl.data.samples import PartialShape, Samples, Shape
from tfcl.data.units import Units

_MAX_NATIVE_SIDE = 128
_DEFAULT_SIDE = 64
# Images up to these sizes, such as digits, do not count as photos.
_MAX_ICON_SIDE = 32
_MAX_GRAYSCALE_ICON_SIDE = 64
_THUMBNAIL_SHAPE = (8, 8, 3)
_GRAYSCALE_TOLERANCE = 12  # The maximum channel difference of a grayscale image saved as RGB.


@dataclasses.dataclass(frozen=True)
class Images(Samples):
    """Images that are decoded lazily, one batch at a time."""

    sources: tuple[Source, ...]
    resizing: Resizing = STRETCHING
    kind = "image"
    has_unique_content = True

    @classmethod
    def from_values(cls, items: Iterable[Any]) -> Self:
        return cls(tuple(_convert_source(item, row) for row, item in enumerate(items)))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(
            tuple(self.sources[row] for row in np.arange(len(self))[rows]), self.resizing
        )

    def compute_hashes(self) -> np.ndarray:
        return self._hashes

    @functools.cached_property
    def _hashes(self) -> np.ndarray:
        digests = self._map_sources(
            lambda source: hashlib.sha256(read_content(source)).digest()[:8]
        )
        return np.frombuffer(b"".join(digests), "<u8")

    @functools.cached_property
    def _headers(self) -> tuple[set[tuple[int, int]], bool]:
        """The distinct (height, width) pairs, and whether all images are grayscale."""
        sizes, grayscale_flags = zip(*self._map_sources(read_header), strict=True)
        return set(sizes), all(grayscale_flags)

    def get_native_shape(self, side: int | None = None) -> Shape:
        """Returns (height, width, channels) to decode at.

        The size is `side` if given, else that of the images if it is uniform and at most
        `_MAX_NATIVE_SIDE`, else `_DEFAULT_SIDE`.
        """
        (size, *other_sizes), is_grayscale = self._headers
        if side or other_sizes or max(size) > _MAX_NATIVE_SIDE:
            size = (side or _DEFAULT_SIDE,) * 2
        return (*size, 1 if is_grayscale else 3)

    def compute_max_pixel_count(self) -> int:
        return max(height * width for height, width in self._headers[0])

    def are_photos(self) -> bool:
        sizes, is_grayscale = self._headers
        return max(map(max, sizes)) > (
            _MAX_GRAYSCALE_ICON_SIDE if is_grayscale and len(sizes) == 1 else _MAX_ICON_SIDE
        )

    def resolve_shape(self, accepted_shape: PartialShape, default_shape: Shape) -> Shape:
        if len(accepted_shape) != 3 or default_shape[2] not in (1, 3):
            raise UserError(
                f"The model expects samples of shape {accepted_shape}, not image files."
            )
        return default_shape

    def iterate_batches(self, shape: Shape, size: int) -> Iterator[np.ndarray]:
        """Prefetches the next batch while the caller processes the current one."""
        decode_image = functools.partial(
            load_image, shape=self.resolve_shape(shape, shape), resizing=self.resizing
        )
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        with ThreadPoolExecutor() as pool:
            starts = range(0, len(self), size)
            pending_batches = (
                pool.map(decode_image, self.sources[start : start + size]) for start in starts
            )
            current_batch = next(pending_batches)
            for _ in starts:
                next_batch = next(pending_batches, iter(()))
                try:
                    batch = np.stack(list(current_batch))
                except DECODING_ERRORS:
                    self.check_readable()  # Raises an error that lists every unreadable image.
                    raise
                yield batch
                current_batch = next_batch

    def check_readable(self) -> None:
        self._map_sources(functools.partial(load_image, shape=_THUMBNAIL_SHAPE))

    def check_learnable(self, shape: Shape) -> None:
        if shape[2:] == (1,) and not self._headers[1]:
            channel_ranges = np.ptp(self.load(_THUMBNAIL_SHAPE), axis=3).max(axis=(1, 2))
            if channel_ranges.max() > _GRAYSCALE_TOLERANCE:
                name = self.get_names(range(len(self)))[channel_ranges.argmax()]
                raise UserError(
                    f"{name} is in colour, but the model was fitted on grayscale images, so its "
                    "RGB channels would be merged. Convert the images to grayscale, or start a "
                    "new model whose first task has an RGB image."
                )

    def get_names(self, rows: Iterable[int]) -> list[str]:
        pairs = zip(self.sources, rows, strict=True)
        return [
            str(source) if isinstance(source, Path) else f"image {row}" for source, row in pairs
        ]

    def infer_units(self) -> Units:
        return "levels"

    def check_units(self, units: Units) -> None:
        if units != "levels":
            raise UserError(
                "Image files are decoded to [0, 255], but the model was fitted on normalized "
                "pixels, such as [0, 1]. Pass arrays on the same scale."
            )

    def _map_sources(self, function: Callable[[Source], Any]) -> list[Any]:
        """Returns `function` of each source, or raises one `UserError` listing all failures."""

        def call_function(source: Source) -> Any:
            try:
                return function(source)
            except DECODING_ERRORS as error:
                return error

        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(call_function, self.sources))
        failures = [
            f"{name} ({_format_cause(result)})"
            for name, result in zip(self.get_names(range(len(self))), results, strict=True)
            if isinstance(result, Exception)
        ]
        if failures:
            raise UserError(
                f"Cannot read {format_list(failures, 100)}. "
                "Remove them or save them as 8-bit JPEG or PNG."
            )
        return results


def _convert_source(item: Any, row: int) -> Source:
    if isinstance(item, Image.Image):
        try:
            item.load()  # Load eagerly, since two threads cannot read the same open file.
        except (AssertionError, *DECODING_ERRORS) as error:
            cause = str(error) or "its file is closed"
            raise UserError(f"Cannot read image {row} ({cause}). Pass its path.") from error
        return item
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if not isinstance(item, str | os.PathLike):
        raise UserError(
            f"Sample {row} is {item!r}, but other samples are images. Pass paths, bytes or PIL "
            "images."
        )
    return expand_image_path(item)


def _format_cause(error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return "not a format that Pillow reads"
    return getattr(error, "strerror", None) or str(error)
