"""`Samples`, the interface that every input is converted to: its kind, batches and hashes."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Protocol, Self

import numpy as np

from tfcl.common.progress import track_progress
from tfcl.data.units import Units

Kind = Literal["vector", "image", "table", "text"]
Shape = tuple[int, ...]
PartialShape = tuple[int | None, ...]  # None matches any size.
_LOAD_BATCH_SIZE = 256
_THUMBNAIL_SIDE = 128


class SupportsExtract(Protocol):
    def extract(self, x: Samples) -> np.ndarray: ...


class Samples(abc.ABC):
    """A sequence of samples, in memory or on disk."""

    kind: Kind
    has_unique_content = False  # Whether equal hashes imply identity, not only equal values.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, rows: np.ndarray | slice) -> Self: ...

    @abc.abstractmethod
    def compute_hashes(self) -> np.ndarray:
        """Returns uint64 [samples] hashes, each of which depends only on the sample's content."""

    def compute_content_hashes(self) -> np.ndarray:
        """Is like `compute_hashes`, but also equal for a sample that is written differently."""
        return self.compute_hashes()

    @abc.abstractmethod
    def get_native_shape(self, side: int | None = None) -> Shape:
        """Returns the shape of one sample. Resizable samples use `side` as height and width."""

    @abc.abstractmethod
    def resolve_shape(self, accepted_shape: PartialShape, default_shape: Shape) -> Shape:
        """Returns the shape at which to load the samples for a model, or raises `UserError`.

        Args:
            accepted_shape: The model's input shape, without the batch axis.
            default_shape: The shape that resizable samples default to.
        """

    @abc.abstractmethod
    def iterate_batches(self, shape: Shape, size: int) -> Iterator[np.ndarray]:
        """Yields arrays [batch, *shape] of about `size` samples each."""

    def infer_units(self) -> Units | None:
        """Returns the pixel range of the values, or None if they have no known range."""
        return None

    def check_units(self, units: Units) -> None:  # noqa: B027
        """Raises `UserError` if a sample is clearly outside the range of `units`."""

    def check_readable(self) -> None:  # noqa: B027
        """Raises one `UserError` for all the samples that `iterate_batches` would fail on."""

    def check_learnable(self, shape: Shape) -> None:  # noqa: B027
        """Raises `UserError` if loading at `shape` would discard discriminative information."""

    def are_photos(self) -> bool:
        """Returns whether these are images that need a pretrained backbone, unlike small digits."""
        return False

    def get_names(self, rows: Iterable[int]) -> list[str]:
        """Returns a display name for each sample. `rows` are their indices in the full input."""
        return [f"sample {row}" for row in rows]

    def create_thumbnails(self) -> Sequence[np.ndarray]:
        """Returns a uint8 RGB or grayscale thumbnail of each sample, which must be an image."""
        shape = add_channel_axis(self.get_native_shape(_THUMBNAIL_SIDE))
        images: np.ndarray = self.load(shape).astype(np.float32)
        images = images if images.shape[3] == 3 else images.mean(axis=3)
        if self.infer_units() != "levels" or images.max() < 128:
            images = 255 * (images - images.min()) / (np.ptp(images) or 1)
        return list(images.astype(np.uint8))

    def get_input_shape(self, default_shape: Shape) -> Shape:
        """Returns the shape of a sample as it was passed, or `default_shape` for files, which have
        none.
        """
        return default_shape

    def load(self, shape: Shape) -> np.ndarray:
        """Returns all samples as one array [samples, *shape]."""
        return concatenate_batches(
            self.iterate_batches(shape, _LOAD_BATCH_SIZE), len(self), "Reading"
        )

    def compute_features(self, extractor: SupportsExtract) -> np.ndarray:
        """Returns [samples, features]. A subclass with cached features may ignore `extractor`."""
        return extractor.extract(self)


def concatenate_batches(
    batches: Iterable[np.ndarray], row_count: int, description: str
) -> np.ndarray:
    """Concatenates batches into a preallocated array, to avoid a second copy in memory.

    Args:
        batches: Arrays that differ only in their first dimension.
        row_count: The total number of rows.
        description: The name under which progress is reported.
    """
    result = np.empty(0)
    offset = 0
    with track_progress(description, row_count) as report_progress:
        for batch in batches:
            if offset == 0:
                result = np.empty((row_count, *batch.shape[1:]), batch.dtype)
            result[offset : offset + len(batch)] = batch
            offset += len(batch)
            report_progress(offset)
    return result


def add_channel_axis(shape: PartialShape) -> Shape:
    """Returns (height, width) as (height, width, 1), and any other sample shape unchanged."""
    return (*shape, 1) if len(shape) == 2 else shape  # type: ignore[return-value]


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Maps uint64 values so that every bit affects the high and the low bits of the result."""
    values = (values ^ values >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ values >> np.uint64(29)
