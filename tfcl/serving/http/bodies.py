"""Reads and validates a request's body, in memory."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import pydantic
import pydantic_core
from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from tfcl.serving.http import limits
from tfcl.serving.http.schemas import InputSchema, PredictOptions, UpdateOptions

_MAX_INLINE_BYTES = 2**16  # A larger body is parsed in a thread.
_MAX_REPORTED_ERRORS = 5


class _InMemoryParser(MultiPartParser):
    spool_max_size = limits.MAX_BODY_BYTES  # Starlette would write a larger upload to disk.


async def read_request(
    request: Request, schema: InputSchema, is_update: bool
) -> tuple[list[Any], Any]:
    """Returns the validated inputs, and the `UpdateOptions` or `PredictOptions`.

    Options may also be in the query string.
    """
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT_SECONDS):
            body = await request.body()
    except TimeoutError:
        raise HTTPException(408, "The body did not arrive in time.") from None
    try:
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return await _parse_form(request, body, schema, is_update)
        arguments = (body, dict(request.query_params), schema, is_update)
        if len(body) > _MAX_INLINE_BYTES:
            return await asyncio.to_thread(_parse_json, *arguments)
        return _parse_json(*arguments)
    except pydantic.ValidationError as error:
        details = error.errors(include_input=False)[:_MAX_REPORTED_ERRORS]
        is_too_large = any((d["type"], d["loc"]) == ("too_long", ("inputs",)) for d in details)
        messages = (f"{'.'.join(map(str, d['loc'])) or 'body'}: {d['msg']}." for d in details)
        raise HTTPException(413 if is_too_large else 422, " ".join(messages)) from None


def _parse_json(
    body: bytes, query: dict[str, str], schema: InputSchema, is_update: bool
) -> tuple[list[Any], Any]:
    try:
        content = pydantic_core.from_json(body)
    except ValueError as error:
        raise HTTPException(422, f"body: not JSON ({error}).") from None
    request_type = schema.update_type if is_update else schema.predict_type
    parsed: Any = request_type.model_validate(
        query | content if isinstance(content, dict) else content
    )
    schema.check_size(parsed.inputs)
    return parsed.inputs, parsed


async def _parse_form(
    request: Request, body: bytes, schema: InputSchema, is_update: bool
) -> tuple[list[Any], Any]:
    if schema.kind != "image":
        raise HTTPException(415, f"files: the model takes {schema.kind} inputs, as JSON.")

    async def stream_body() -> AsyncGenerator[bytes]:
        yield body

    count = limits.MAX_EXTRACTED_SAMPLES
    try:
        form = await _InMemoryParser(
            request.headers, stream_body(), max_files=count, max_fields=2 * count
        ).parse()
    except (MultiPartException, ValueError) as error:
        message = getattr(error, "message", str(error))
        raise HTTPException(413 if "Too many" in message else 422, f"files: {message}") from None
    contents = [await part.read() for part in form.getlist("files") if isinstance(part, UploadFile)]
    if not 0 < len(contents) == len(form.getlist("files")):
        raise HTTPException(422, "files: upload one or more image files under this name.")
    fields: dict[str, Any] = {**request.query_params, **form}
    del fields["files"]
    if is_update:
        return contents, UpdateOptions.model_validate(fields | {"labels": form.getlist("labels")})
    return contents, PredictOptions.model_validate(fields)
