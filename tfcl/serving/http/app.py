"""The routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import prometheus_client
import pydantic_core
from fastapi import FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.requests import ClientDisconnect

from tfcl.common.errors import UserError
from tfcl.common.progress import logger
from tfcl.data.labels import convert_labels
from tfcl.model.model import Model
from tfcl.serving.http import openapi
from tfcl.serving.http.bodies import read_request
from tfcl.serving.http.middleware import AdmissionMiddleware
from tfcl.serving.http.predictions import Batcher, Job
from tfcl.serving.http.schemas import InputSchema
from tfcl.serving.http.store import KeyReusedError, ModelStore, Update

POLL_SECONDS = 0.25
_RETRY_SECONDS = 2
_Key = Annotated[str, Header(alias="Idempotency-Key")]


class Service:
    """The handlers of the routes, whose docstrings are their descriptions in OpenAPI."""

    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._batcher = Batcher()
        self._writer = ThreadPoolExecutor(1)
        self._schemas: dict[str, InputSchema] = {}
        self.registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self.registry)
        for name, description, get_value in (
            ("tfcl_classes", "Learned classes.", lambda: len(store.model.labels)),
            ("tfcl_samples", "Learned samples.", lambda: store.model.history.count_samples()),
            ("tfcl_batches", "Batches of predictions.", lambda: self._batcher.batch_count),
        ):
            prometheus_client.Gauge(name, description, registry=self.registry).set_function(
                get_value
            )

    def get_model_and_schema(self) -> tuple[Model, InputSchema]:
        model = self._store.model
        if (key := InputSchema.compute_key(model)) not in self._schemas:
            self._schemas = {key: InputSchema(model)}
        return model, self._schemas[key]

    async def predict(self, request: Request) -> Response:
        """Predicts from the latest revision, without waiting for an update."""
        model, schema = self.get_model_and_schema()
        inputs, options = await read_request(request, schema, is_update=False)
        with _convert_errors("inputs"):
            content = await self._batcher.predict(Job(model, schema, inputs, options))
        return Response(
            pydantic_core.to_json(content, inf_nan_mode="null"), media_type="application/json"
        )

    async def learn(self, request: Request, key: _Key = "") -> openapi.UpdateResponse:
        """Learns samples, and answers once the new revision is on disk."""
        return await self._apply_update("learn", request, key)

    async def remove(self, request: Request, key: _Key = "") -> openapi.UpdateResponse:
        """Subtracts samples that were learned with these labels."""
        return await self._apply_update("remove", request, key)

    async def _apply_update(
        self, operation: Any, request: Request, key: str
    ) -> openapi.UpdateResponse:
        model, schema = self.get_model_and_schema()
        inputs, options = await read_request(request, schema, is_update=True)
        with _convert_errors("labels"):
            y = model.labels.cast_labels(convert_labels(options.labels, len(inputs), "labels"))

        def update_store() -> str:
            data = schema.convert_labelled(inputs, y)
            return self._store.apply_update(Update(operation, data, options.similar_labels, key))

        with _convert_errors("inputs or labels"):
            revision = await asyncio.get_running_loop().run_in_executor(self._writer, update_store)
        return openapi.UpdateResponse(revision=revision)

    async def describe_model(self) -> dict[str, Any]:
        """The model's settings, inputs, classes and history."""
        model = self._store.model
        encoder = model.preprocessor.encoder
        counts = model.history.count_class_samples()
        classes = model.labels.classes.tolist()
        return {
            "revision": model.revision,
            "method": model.settings.training.method,
            "options": model.settings.options.to_dict(),
            "extractor": model.settings.extractor.extractor,
            "inputs": {
                "kind": model.preprocessor.kind,
                "shape": encoder.shape,
                "columns": encoder.column_kinds,
            },
            "samples": model.history.count_samples(),
            "classes": [{"label": label, "samples": counts.get(label)} for label in classes],
            "tasks": [task.to_config() for task in model.history.tasks],
            "edits": [edit.to_config() for edit in model.history.edits],
        }

    async def get_health(self) -> dict[str, str]:
        """Answers once the model is loaded."""
        return {"status": "ready"}

    async def get_metrics(self) -> Response:
        """Metrics in Prometheus's text format."""
        content = prometheus_client.generate_latest(self.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @contextlib.asynccontextmanager
    async def maintain_store(self, _: FastAPI) -> AsyncIterator[None]:
        """Follows the directory and refreshes its export while the application runs."""

        async def poll_directory() -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                try:
                    await asyncio.to_thread(self._store.follow_directory)
                    await asyncio.to_thread(self._store.refresh_export)
                except Exception as error:  # The directory may yet be repaired.
                    logger.warning("Still serving %s. %s", self._store.model.revision[:12], error)
                    await asyncio.sleep(_RETRY_SECONDS)

        task = asyncio.create_task(poll_directory())
        yield
        task.cancel()
        await asyncio.to_thread(self._store.refresh_export, is_urgent=True)


@contextlib.contextmanager
def _convert_errors(field: str) -> Iterator[None]:
    try:
        yield
    except KeyReusedError as error:
        raise HTTPException(409, str(error)) from None
    except UserError as error:
        raise HTTPException(422, f"{field}: {error}".encode(errors="replace").decode()) from None
    except OSError as error:
        logger.error("An update failed: %s", error)
        raise HTTPException(503, "The model's directory cannot be written. Retry later.") from None


def create_app(store: ModelStore, token: str, allows_updates: bool, is_local: bool) -> FastAPI:
    """Returns the application. If it `is_local`, its OpenAPI document needs no `token`."""
    service = Service(store)
    app = FastAPI(
        title="tfcl",
        version="1",  # Of the HTTP interface.
        docs_url=None,  # These pages load scripts from other hosts.
        redoc_url=None,
        lifespan=service.maintain_store,
        redirect_slashes=False,
        responses={"4XX": {"model": openapi.ErrorResponse}},
    )
    app.post("/predict", response_model=openapi.PredictResponse)(service.predict)
    app.post("/learn")(service.learn)
    app.post("/remove")(service.remove)
    app.get("/model")(service.describe_model)
    app.get("/health")(service.get_health)
    app.get("/metrics", response_class=PlainTextResponse)(service.get_metrics)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))

    def create_document() -> dict[str, Any]:
        return openapi.create_document(app, service.get_model_and_schema()[1], bool(token))

    app.openapi = create_document  # type: ignore[method-assign]
    app.add_middleware(
        AdmissionMiddleware,
        token=token,
        public_paths={"/health", "/openapi.json"} if is_local else {"/health"},
        allows_updates=allows_updates,
        registry=service.registry,
    )
    return app
