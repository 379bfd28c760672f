"""The OpenAPI document of one model."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tfcl.serving.http.schemas import InputSchema, PredictOptions, UpdateOptions

type Label = str | int | bool


class RankedLabel(BaseModel):
    label: Label
    probability: float


class Reason(BaseModel):
    column: str
    contribution: float


class Prediction(BaseModel):
    label: Label | None
    probability: float
    typicality: float | None
    top: list[RankedLabel] = []
    reasons: list[Reason] = []


class PredictResponse(BaseModel):
    revision: str
    predictions: list[Prediction]


class UpdateResponse(BaseModel):
    revision: str


class ErrorResponse(BaseModel):
    detail: str


def create_document(app: FastAPI, schema: InputSchema, needs_token: bool) -> dict[str, Any]:
    """Adds the request bodies, which FastAPI cannot know since they change with the model."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    references, definitions = models_json_schema(
        [(schema.predict_type, "validation"), (schema.update_type, "validation")],
        ref_template="#/components/schemas/{model}",
    )
    document["components"]["schemas"] |= definitions["$defs"]
    for path, request_type, options in (
        ("/predict", schema.predict_type, PredictOptions),
        ("/learn", schema.update_type, UpdateOptions),
        ("/remove", schema.update_type, UpdateOptions),
    ):
        content = {"application/json": {"schema": references[request_type, "validation"]}}
        if schema.kind == "image":
            form = options.model_json_schema()
            file = {"type": "string", "format": "binary"}
            form["properties"]["files"] = {"type": "array", "items": file, "minItems": 1}
            form["required"] = [*form.get("required", ()), "files"]
            content["multipart/form-data"] = {"schema": form}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    if needs_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document
