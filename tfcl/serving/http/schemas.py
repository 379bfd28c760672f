"""The requests that one model accepts, as pydantic models, and their conversion to `Samples`."""

import base64
import re
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from fastapi import HTTPException
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    create_model,
)

from tfcl.data.arrays import MAX_MAGNITUDE, Arrays
from tfcl.data.dataset import Labelled
from tfcl.data.images import Images
from tfcl.data.samples import Samples
from tfcl.data.tables import INTEGER_CODE, MAX_CELL_MAGNITUDE, Table
from tfcl.data.texts import Texts
from tfcl.model.model import Model
from tfcl.preprocessing.table import TableEncoder
from tfcl.serving.http import limits

_Number = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
_ImageFile = Annotated[
    StrictStr,
    AfterValidator(lambda text: base64.b64decode(text, validate=True)),
    Field(description="An image file in base 64.", json_schema_extra={"contentEncoding": "base64"}),
]
_Label = (
    Annotated[StrictStr, Field(max_length=limits.MAX_LABEL_CHARACTERS)] | StrictBool | StrictInt
)
_CELL_TYPES: dict[str, Any] = {
    "numbers": Annotated[float, Field(ge=-MAX_CELL_MAGNITUDE, le=MAX_CELL_MAGNITUDE)] | None,
    "categories": StrictStr
    | StrictBool
    | StrictInt
    | Annotated[float, Field(allow_inf_nan=False)]
    | None,
    # Only ISO 8601, since the order of day and month would depend on the rest of a batch.
    "dates": Annotated[str, Field(pattern=r"^([0-9]{4}-[0-9]{2}-[0-9]{2}([T ].*)?)?$")] | None,
    "texts": StrictStr | None,
    "images": _ImageFile,
}
_ROLE_TYPES: dict[str, Any] = {
    "id": Annotated[StrictStr, Field(min_length=1)] | StrictInt,
    "weight": Annotated[float, Field(gt=0, allow_inf_nan=False)],
}


class PredictOptions(BaseModel, extra="forbid"):
    top_k: int = Field(1, ge=1, le=limits.MAX_TOP_K, description="Above 1, adds `top`.")
    reject: float | None = Field(
        None, ge=0, le=1, description="Below this typicality, `label` is null."
    )
    explain: int = Field(0, ge=0, description="The number of columns in `reasons`.")


class UpdateOptions(BaseModel, extra="forbid"):
    labels: list[_Label] = Field(description="One for each input.")
    similar_labels: Literal["same", "distinct"] | None = None


class InputSchema:
    """The inputs of `model`, and of any revision that has the same `compute_key`.

    Attributes:
        predict_type: `PredictOptions` with `inputs`.
        update_type: `UpdateOptions` with `inputs`.
    """

    def __init__(self, model: Model) -> None:
        encoder = model.preprocessor.encoder
        self.kind = model.preprocessor.kind
        self.max_sample_count = (
            limits.MAX_EXTRACTED_SAMPLES if encoder.extractors else limits.MAX_SAMPLES
        )
        self._column_kinds = kinds = encoder.column_kinds
        self._content_kinds: Any = {n: k for n, k in kinds.items() if k in ("texts", "images")}
        self._is_numeric = np.array([kind == "numbers" for kind in kinds.values()], bool)
        names = pd.Index(list(kinds), object)
        self._names = names[self._is_numeric].append(names[~self._is_numeric])
        self.predict_type, self.update_type = (
            self._create_request_type(name, options, _create_input_type(model, name))
            for name, options in (("Predict", PredictOptions), ("Update", UpdateOptions))
        )

    @staticmethod
    def compute_key(model: Model) -> str:
        encoder = model.preprocessor.encoder
        optional_names = getattr(encoder, "optional_names", ())
        parts = (encoder.shape, encoder.column_kinds, optional_names, list(encoder.extractors))
        return repr((model.preprocessor.kind, *parts, model.column_flags))

    def _create_request_type(
        self, name: str, options: type[BaseModel], input_type: Any
    ) -> type[BaseModel]:
        inputs = Field(min_length=1, max_length=self.max_sample_count, fail_fast=True)
        return create_model(f"{name}Request", __base__=options, inputs=(list[input_type], inputs))

    def check_size(self, inputs: list[Any]) -> None:
        """Rejects more text than the encoder reads in about a minute."""
        indices = [i for i, kind in enumerate(self._column_kinds.values()) if kind == "texts"]
        texts = (
            inputs
            if self.kind == "text"
            else [getattr(row, str(i)) for i in indices for row in inputs]
        )
        if sum(len(text or "") for text in texts) > limits.MAX_TEXT_CHARACTERS:
            raise HTTPException(
                413, f"inputs: more than {limits.MAX_TEXT_CHARACTERS:,} characters."
            )

    def convert_inputs(self, inputs: list[Any]) -> Samples:
        """Converts validated `inputs`. No string is ever taken for a path."""
        if self.kind == "text":
            return Texts.from_values(inputs)
        if self.kind == "table":
            return self._convert_rows(inputs)
        if not all(isinstance(item, bytes) for item in inputs):
            return Arrays.from_values(inputs, "inputs")
        return _check_pixel_counts(Images(tuple(inputs)))

    def convert_labelled(self, inputs: list[Any], y: np.ndarray) -> Labelled:
        """Adds the rows' ids and weights, if the model has such columns."""
        ids = weights = None
        if hasattr(inputs[0], "id"):
            ids = np.array([re.sub(*INTEGER_CODE, str(row.id).strip()) for row in inputs], object)
        if hasattr(inputs[0], "weight"):
            weights = np.array([row.weight for row in inputs])
        return Labelled(self.convert_inputs(inputs), y, weights, ids)

    def _convert_rows(self, rows: list[BaseModel]) -> Table:
        cells = np.array(
            [list(vars(row).values())[: len(self._column_kinds)] for row in rows], object
        )
        blocks = [  # pandas takes far longer to join many columns than two blocks.
            pd.DataFrame(cells[:, self._is_numeric].astype(float), copy=False),
            pd.DataFrame(cells[:, ~self._is_numeric], dtype=object, copy=False),
        ]
        frame = pd.concat(blocks, axis=1, ignore_index=True)
        frame.columns = self._names
        table = Table(frame, content_kinds=self._content_kinds)
        for name, kind in self._content_kinds.items():
            if kind == "images":
                _check_pixel_counts(Images.from_values(frame[name]))
        return table


def _create_input_type(model: Model, request_name: str) -> Any:
    encoder = model.preprocessor.encoder
    if model.preprocessor.kind == "text":
        return StrictStr
    if isinstance(encoder, TableEncoder):
        return _create_row_type(encoder, model.column_flags, request_name)
    array_type: Any = _Number
    for size in reversed(encoder.shape):  # Each further size of image would need its own trace.
        array_type = Annotated[
            list[array_type], Field(min_length=size, max_length=size, fail_fast=True)
        ]
    return _ImageFile | array_type if model.preprocessor.kind == "image" else array_type


def _create_row_type(encoder: TableEncoder, column_flags: dict[str, Any], request_name: str) -> Any:
    """Its fields are numbered in the order of the columns, whose names may be any strings.

    An update may not have unknown columns, since their values would be lost.
    """
    fields: dict[str, Any] = {}
    for name, kind in encoder.column_kinds.items():
        default: Any = None if name in encoder.optional_names else ...
        fields[str(len(fields))] = (_CELL_TYPES[kind], Field(default, alias=name))
    if request_name == "Update":
        roles = {role: column_flags.get(f"{role}_column") for role in ("label", "id", "weight")}
        for role, cell_type in _ROLE_TYPES.items():
            if roles[role] and roles[role] not in encoder.columns:
                fields[role] = (cell_type, Field(alias=roles[role]))
        used_names = {field.alias for _, field in fields.values()}
        known_names = {*encoder.names, *column_flags.get("ignore_columns", ()), roles["label"]}
        for name in sorted(filter(None, known_names - used_names)):
            fields[str(len(fields))] = (Any, Field(None, alias=name, description="Ignored."))
    config = ConfigDict(extra="forbid" if request_name == "Update" else "ignore")
    return create_model(f"{request_name}Row", __config__=config, **fields)


def _check_pixel_counts(images: Images) -> Images:
    if images.compute_max_pixel_count() > limits.MAX_IMAGE_PIXELS:
        raise HTTPException(
            413, f"files: an image has more than {limits.MAX_IMAGE_PIXELS:,} pixels."
        )
    return images
