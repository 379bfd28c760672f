"""From a user's samples to a method's features: validate, encode, scale."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tfcl.data.dataset import Labelled
from tfcl.data.samples import Kind, Samples
from tfcl.data.tables import Table
from tfcl.data.units import Units
from tfcl.extractors.options import TEXT_ENCODER, ExtractorOptions
from tfcl.methods.options import MethodOptions
from tfcl.preprocessing.embeddings import EXTRACTOR_ROLES
from tfcl.preprocessing.encoders import BackboneEncoder, Encoder, IdentityEncoder
from tfcl.preprocessing.scaling import Scaling
from tfcl.preprocessing.table import TableEncoder

if TYPE_CHECKING:
    import keras

    from tfcl.extractors.extractor import Extractor


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Fitted to the first task, so that no later data affects earlier results.

    Attributes:
        kind: The kind of samples that it takes.
        encoder: Maps them to numbers.
        units: The pixel range of the first task, which later samples are validated against.
        scaling: Is applied to the encoder's output.
    """

    kind: Kind
    encoder: Encoder
    units: Units | None
    scaling: Scaling

    @classmethod
    def fit(
        cls,
        data: Labelled,
        extractor_options: ExtractorOptions,
        method_options: MethodOptions,
        extractor: keras.Model | Extractor | None,
    ) -> tuple[Self, np.ndarray]:
        """Returns the preprocessor, and `encode(data.x)`.

        `extractor` is used instead of the one that `extractor_options` names.
        """
        encoder = _fit_encoder(data, extractor_options, extractor, method_options.reads_columns)
        encoded = encoder.encode(data.x)
        scaling = Scaling()
        is_image = encoder.output_kind == "image"
        if method_options.needs_unit_range and method_options.standardizes and not is_image:
            scaling = Scaling.fit_moments(encoded)
        elif is_image or method_options.needs_unit_range:
            scaling = Scaling.fit(encoded, method_options.uses_nominal_range)
        return cls(data.x.kind, encoder, data.x.infer_units(), scaling), encoded

    @property
    def extractor(self) -> Extractor | None:
        return self.encoder.extractor if isinstance(self.encoder, BackboneEncoder) else None

    def compute_extractor_digest(self) -> str | None:
        extractors = sorted(self.encoder.extractors.items())
        return "".join(extractor.compute_digest() for _, extractor in extractors) or None

    def encode(self, samples: Samples) -> np.ndarray:
        """Returns the encoder's output, unscaled so that images keep their compact type."""
        if self.units:
            samples.check_units(self.units)
        return self.encoder.encode(samples)

    def scale_encoded(self, encoded: np.ndarray) -> np.ndarray:
        """Maps the result of `encode` to float32 [samples, features], copying only if needed.

        A table's compact rows stay float64.
        """
        if self.encoder.output_kind == "table":
            return encoded
        features = encoded.reshape(len(encoded), -1).astype(np.float32, copy=False)
        return self.scaling.transform(features)

    def transform(self, samples: Samples) -> np.ndarray:
        """Returns float32 [samples, features], as a method receives them."""
        return self.scale_encoded(self.encode(samples)).astype(np.float32, copy=False)

    def to_config(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "units": self.units,
            "low": self.scaling.low,
            "span": self.scaling.span,
            "extractors": {
                role: {"shape": extractor.shape, "revision": extractor.revision}
                for role, extractor in self.encoder.extractors.items()
            },
            **self.encoder.to_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], extractors: Mapping[str, Extractor]) -> Self:
        encoder: Encoder
        if extractor := extractors.get("extractor"):
            encoder = BackboneEncoder(extractor, tuple(config["shape"]))
        elif "columns" in config:
            encoder = TableEncoder.from_config(config, extractors)
        else:
            encoder = IdentityEncoder(config["kind"], tuple(config["shape"]))
        return cls(config["kind"], encoder, config["units"], Scaling(config["low"], config["span"]))


def _fit_encoder(
    data: Labelled,
    options: ExtractorOptions,
    extractor: keras.Model | Extractor | None,
    reads_columns: bool,
) -> Encoder:
    x = data.x
    has_extractor = extractor is not None or options.extractor != "none"
    if isinstance(x, Table) and (x.content_kinds or not has_extractor):
        extractors = {}
        # The user's extractor is for the images or, without any, for the texts.
        for name, kind in sorted(x.content_kinds.items(), key=lambda item: item[1]):
            if EXTRACTOR_ROLES[kind] not in extractors:
                column = Labelled(x.read_contents(name, kind), data.y)
                extractors[EXTRACTOR_ROLES[kind]] = _create_extractor(options, column, extractor)
                options = ExtractorOptions(extractor=TEXT_ENCODER)
                extractor = None
        return TableEncoder.fit(x, not reads_columns, extractors)
    if not has_extractor:
        return IdentityEncoder(x.kind, x.get_native_shape(options.image_size))
    extractor = _create_extractor(options, data, extractor)
    return BackboneEncoder(extractor, x.get_input_shape(extractor.shape))


def _create_extractor(
    options: ExtractorOptions, data: Labelled, network: keras.Model | Extractor | None
) -> Extractor:
    from tfcl.extractors.extractor import Extractor
    from tfcl.extractors.factory import create_extractor

    return (
        network
        if isinstance(network, Extractor)
        else create_extractor(options, data, model=network)
    )
