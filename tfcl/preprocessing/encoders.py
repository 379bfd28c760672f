"""The interface of encoders, and the encoders of arrays, images and texts."""

import abc
import dataclasses
import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.sparse import csr_array

from tfcl.common.errors import UserError
from tfcl.data.arrays import Arrays
from tfcl.data.samples import Kind, Samples, Shape, add_channel_axis

if TYPE_CHECKING:
    from tfcl.extractors.extractor import Extractor

MAX_FEATURES = 2**18


class Encoder(abc.ABC):
    """An immutable map from samples to numbers. `tfcl.serving.inputs` has its TensorFlow form.

    Attributes:
        shape: The shape of a sample as the user supplies it.
        depends_on_samples: Whether it stores statistics or names from the learned samples.
    """

    shape: Shape
    depends_on_samples = False

    @property
    def decoding_shape(self) -> Shape | None:
        """The shape that image files are decoded at, if that is not `shape`."""
        return None

    @property
    def extractors(self) -> dict[str, Extractor]:
        """Its frozen networks, by their role in a model's directory."""
        return {}

    @property
    def column_names(self) -> list[str]:
        """For a table: all columns of the first task, including those that are not encoded."""
        return []

    @property
    def column_kinds(self) -> dict[str, str]:
        """For a table: "numbers", "categories", "dates", "texts" or "images" for each encoded
        column.
        """
        return {}

    @property
    def output_kind(self) -> Kind:
        return "vector"

    @abc.abstractmethod
    def encode(self, samples: Samples) -> np.ndarray:
        """Returns [samples, features] or [samples, height, width, channels]."""

    def extend(self, samples: Samples) -> Self:
        """Returns the encoder for a later task, or raises `UserError`."""
        samples.check_learnable(add_channel_axis(self.decoding_shape or self.shape))
        return self

    def ensure_capacity(self) -> Self:
        """Returns an encoder, possibly wider, that has a feature for each known category."""
        return self

    def merge(self, other: Self) -> Self:
        """Returns an encoder for the samples of both, which have the same columns."""
        return self

    def refit(self, mean_features: np.ndarray) -> Self:
        """Returns the encoder for only those samples whose encodings have this mean."""
        return self

    def compute_feature_map(self, target: Self) -> csr_array | None:
        """Returns the matrix from this encoder's output to `target`'s, or None for the identity."""
        return None

    def to_config(self) -> dict[str, Any]:
        return {"shape": self.shape, "read_at": self.decoding_shape}


@dataclasses.dataclass(frozen=True)
class IdentityEncoder(Encoder):
    """Passes the samples' own values through."""

    kind: Kind
    shape: Shape

    def __post_init__(self) -> None:
        if math.prod(self.shape) > MAX_FEATURES:
            raise UserError(
                f"A sample has {math.prod(self.shape)} values; the limit is {MAX_FEATURES}. "
                "Downsample the samples or use an extractor."
            )

    @property
    def output_kind(self) -> Kind:
        return self.kind

    def encode(self, samples: Samples) -> np.ndarray:
        return samples.load(add_channel_axis(self.shape))


@dataclasses.dataclass(frozen=True)
class BackboneEncoder(Encoder):
    """Computes the features of a frozen network."""

    extractor: Extractor
    shape: Shape

    @property
    def decoding_shape(self) -> Shape:
        return self.extractor.shape

    @property
    def extractors(self) -> dict[str, Extractor]:
        return {"extractor": self.extractor}

    def encode(self, samples: Samples) -> np.ndarray:
        return Arrays.from_values(
            samples.compute_features(self.extractor), "the extractor's output"
        ).values
