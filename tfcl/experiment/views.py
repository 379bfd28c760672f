"""Deterministic transformations of samples: a task's domain, or a cropped and flipped copy."""

from typing import Literal, NamedTuple

import numpy as np

from tfcl.data.arrays import iterate_row_blocks

_MAX_SHIFT_DIVISOR = 8  # A crop shifts an image by at most 1/8 of its side: 4 of 32 pixels.


class View(NamedTuple):
    """A transformation. Its `repr` is part of the cache key of its features."""

    kind: Literal["identity", "permuted", "rotated", "cropped"] = "identity"
    value: float = 0  # A seed, or an angle in degrees.

    def transform(self, x: np.ndarray) -> np.ndarray:
        """Returns the transformed samples, in the shape of `x`."""
        if self.kind == "identity":
            return x
        if self.kind == "rotated":
            import scipy.ndimage

            images = x.astype(np.float32) if x.dtype == np.float16 else x
            return scipy.ndimage.rotate(images, self.value, (1, 2), reshape=False, order=1)
        generator = np.random.default_rng(int(self.value))
        return (_permute_pixels if self.kind == "permuted" else _crop_and_flip)(x, generator)


IDENTITY_VIEW = View()


def create_domain_views(domains: str) -> list[View]:
    """Returns the N views of "permuted:N" or "rotated:N", of which the first is the identity.

    The angles are evenly spaced in [0°, 180°).
    """
    kind, _, count_text = domains.partition(":")
    domain_count = int(count_text)
    indices = range(1, domain_count)
    if kind == "rotated":
        return [IDENTITY_VIEW, *(View("rotated", 180 * index / domain_count) for index in indices)]
    return [IDENTITY_VIEW, *(View("permuted", index) for index in indices)]


def _permute_pixels(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Applies one permutation to the pixels or features of all samples. Channels stay together."""
    pixels = x.reshape(len(x), -1, x.shape[3] if x.ndim == 4 else 1)
    return pixels.take(generator.permutation(pixels.shape[1]), axis=1).reshape(x.shape)


def _crop_and_flip(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Zero-pads each image, takes a random crop of its size, and flips it with probability 0.5."""
    height, width = x.shape[1:3]
    padding = max(1, min(height, width) // _MAX_SHIFT_DIVISOR)
    top_offsets, left_offsets = generator.integers(2 * padding + 1, size=(2, len(x), 1))
    is_flipped = generator.random((len(x), 1)) < 0.5
    rows = top_offsets + np.arange(height)
    columns = left_offsets + np.where(is_flipped, np.arange(width)[::-1], np.arange(width))
    cropped = np.empty_like(x)
    for block in iterate_row_blocks(x):
        padded = np.pad(x[block], [(0, 0), *[(padding, padding)] * 2, *[(0, 0)] * (x.ndim - 3)])
        image_indices = np.arange(len(padded))[:, None, None]
        cropped[block] = padded[image_indices, rows[block, :, None], columns[block, None, :]]
    return cropped
