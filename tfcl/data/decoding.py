"""Decodes one image, handling its EXIF orientation, color profile, transparency and bit depth."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import Image, ImageCms

from tfcl.data.samples import Shape

pillow_heif.register_heif_opener()

Source = Path | bytes | Image.Image
DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    LookupError,
    RuntimeError,
    Image.DecompressionBombError,
)
# Pillow either identifies these formats without decoding them, or runs an external program.
_EXCLUDED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF"}
_FORMATS_BY_SUFFIX = {
    suffix: name
    for suffix, name in Image.registered_extensions().items()
    if name not in _EXCLUDED_FORMATS
}
_FORMATS = [name for name in Image.ID if name not in _EXCLUDED_FORMATS]
# Pillow would read only their thumbnails.
_CAMERA_RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2"}
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSITIONS = {  # The transposition that undoes each EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_12_BIT_VALUE = 4095


class Resizing(NamedTuple):
    """How an image gets a shape. If it `crops`, it keeps its aspect ratio and loses its ends."""

    interpolation: str = "bicubic"
    crops: bool = False


STRETCHING = Resizing()


def has_image_suffix(name: str | Path) -> bool:
    return _FORMATS_BY_SUFFIX.get(Path(name).suffix.lower()) in _FORMATS


def expand_image_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path.expanduser fails on ~photo.jpg.


def is_image(path: Path) -> bool:
    """Returns whether `path` has an image suffix or, as some downloads have none, image content."""
    if has_image_suffix(path):
        return True
    if path.suffix.lower() in _CAMERA_RAW_SUFFIXES or not path.is_file():
        return False
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except DECODING_ERRORS:
        return False


@contextlib.contextmanager
def _open_image(source: Source) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source
    else:  # Given a path, Pillow memory-maps the file, which corrupts a rotated TIFF's pixels.
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        with file, Image.open(file, formats=_FORMATS) as image:
            yield image


def read_header(source: Source) -> tuple[tuple[int, int], bool]:
    """Returns (height, width) after orientation, and whether it is grayscale, without decoding."""
    with _open_image(source) as image:
        # Pillow applies a TIFF's orientation itself.
        is_transposed = image.format != "TIFF" and _get_orientation(image) > 4
        is_grayscale = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return image.size if is_transposed else image.size[::-1], is_grayscale


def _get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation in [1, 8], even if it is stored as a string or a byte."""
    tag = image.getexif().get(_EXIF_ORIENTATION_TAG)
    return next(
        (number for number in _TRANSPOSITIONS if tag in (number, str(number), bytes([number]))), 1
    )


def read_content(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source
    return source.read_bytes() if isinstance(source, Path) else source.tobytes()


def load_image(source: Source, shape: Shape, resizing: Resizing = STRETCHING) -> np.ndarray:
    """Decodes an image to sRGB, applies its EXIF orientation and composites it over white.

    Args:
        source: A path, a file's content or a PIL image.
        shape: The (height, width, channels) to resize to, with 1 or 3 channels.
        resizing: How to do so.

    Returns:
        A uint8 array of `shape`.
    """
    height, width, channels = shape
    with _open_image(source) as image:
        if image is not source:
            # JPEG decodes faster at a fraction of its size; twice the target keeps the quality.
            image.draft(None, (2 * max(height, width),) * 2)
        image.load()
        # Not `exif_transpose`, which writes all tags back and fails on one of a wrong type.
        transposition = _TRANSPOSITIONS.get(_get_orientation(image))
        profile = image.info.get("icc_profile")
        image = _convert_to_8_bit(
            image if transposition is None else image.transpose(transposition)
        )
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        image = image if image.mode in ("CMYK", "L") else image.convert("RGB")
        image = _resize_image(image, width, height, resizing)
        if profile:  # Resizing first makes this cheap.
            with contextlib.suppress(OSError, ImageCms.PyCMSError):  # Viewers ignore a broken one.
                image = _create_color_transform(profile, image.mode).apply(image)
        return np.asarray(image.convert("L" if channels == 1 else "RGB")).reshape(shape)


def _resize_image(image: Image.Image, width: int, height: int, resizing: Resizing) -> Image.Image:
    resample = Image.Resampling[resizing.interpolation.upper()]
    if not resizing.crops:
        return image.resize((width, height), resample)
    # The pixels that resizing the shorter side and cropping would give, without computing others.
    sizes = np.array(image.size)
    resized_sizes = sizes * width // sizes.min()
    starts = (resized_sizes - width) // 2
    box = np.concatenate([starts, starts + width]) * np.tile(sizes, 2) / np.tile(resized_sizes, 2)
    return image.resize((width, height), resample, tuple(box.tolist()))


@functools.lru_cache(maxsize=16)
def _create_color_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    # Without its cache of the last pixel, threads can share a transform.
    target = ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(
        io.BytesIO(profile), target, mode, "RGB", flags=ImageCms.Flags.NOCACHE
    )


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if not image.mode.startswith("I"):
        return image
    pixels = np.asarray(image)  # 16-bit grayscale, which `convert` would saturate.
    if 0 < pixels.max() <= _MAX_12_BIT_VALUE or pixels.max() >= 2**16:
        raise ValueError(f"its 16-bit values reach {pixels.max()}, so their full range is unknown")
    is_transparent = pixels == image.info.get("transparency", -1)
    return Image.fromarray(
        np.where(is_transparent, 255, pixels / 257).round().clip(0).astype("uint8")
    )
