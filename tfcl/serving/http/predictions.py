"""Predicts concurrent requests in one batch."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from fastapi import HTTPException

from tfcl.common.errors import UserError
from tfcl.model.explanation import explain_predictions
from tfcl.model.model import Model
from tfcl.serving.http import limits
from tfcl.serving.http.schemas import InputSchema, PredictOptions

_MAX_BATCH_SAMPLES = 64  # A larger request is a batch of its own.

type Response = dict[str, Any]


class Job(NamedTuple):
    model: Model
    schema: InputSchema
    inputs: list[Any]
    options: PredictOptions


class Batcher:
    """Runs one batch at a time. The requests that arrive meanwhile form the next, with no delay."""

    def __init__(self) -> None:
        self._pending: list[tuple[Job, asyncio.Future[Response]]] = []
        self._executor = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None
        self.batch_count = 0

    async def predict(self, job: Job) -> Response:
        future = asyncio.get_running_loop().create_future()
        self._pending.append((job, future))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._run_batches())
        return await future

    async def _run_batches(self) -> None:
        while self._pending:
            jobs, futures = zip(*self._take_batch(), strict=True)
            self.batch_count += 1
            loop = asyncio.get_running_loop()
            results = await loop.run_in_executor(self._executor, _predict_or_isolate, jobs)
            for future, result in zip(futures, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    def _take_batch(self) -> list[tuple[Job, asyncio.Future[Response]]]:
        """Removes the oldest requests that are for the same revision."""
        model = self._pending[0][0].model
        job_count = 0
        sample_count = 0
        for job, _ in self._pending:
            sample_count += len(job.inputs)
            if job_count and (job.model is not model or sample_count > _MAX_BATCH_SAMPLES):
                break
            job_count += 1
        batch = self._pending[:job_count]
        del self._pending[:job_count]
        return batch


def _predict_or_isolate(jobs: tuple[Job, ...]) -> list[Response | Exception]:
    """If the batch fails, runs each job alone, so that only the faulty ones fail."""
    try:
        return list(_predict_jobs(jobs))
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    return [_predict_or_isolate((job,))[0] for job in jobs]


def _predict_jobs(jobs: tuple[Job, ...]) -> list[Response]:
    model, schema, *_ = jobs[0]
    samples = schema.convert_inputs([item for job in jobs for item in job.inputs])
    outputs = model.predictor.predict(samples, max(job.options.top_k for job in jobs))
    responses = []
    start = 0
    for job in jobs:
        rows = slice(start, start + len(job.inputs))
        start = rows.stop
        predictions = _format_predictions({k: v[rows] for k, v in outputs.items()}, job.options)
        if job.options.explain:
            _add_reasons(predictions, job)
        responses.append({"revision": model.revision, "predictions": predictions})
    return responses


def _format_predictions(outputs: dict[str, np.ndarray], options: PredictOptions) -> list[Response]:
    if options.reject is not None and "typicality" not in outputs:
        raise HTTPException(422, "reject: only the mixture computes typicality.")
    labels = outputs["top_labels"][:, : options.top_k].tolist()
    probabilities = outputs["probabilities"][:, : options.top_k].astype(float).round(6).tolist()
    typicalities: list[Any] = [None] * len(labels)
    if "typicality" in outputs:
        typicalities = outputs["typicality"].astype(float).round(6).tolist()
    predictions = []
    for row_labels, row_probabilities, typicality in zip(
        labels, probabilities, typicalities, strict=True
    ):
        top = [
            {"label": a, "probability": b}
            for a, b in zip(row_labels, row_probabilities, strict=True)
        ]
        prediction = top[0] | {"typicality": typicality}
        if options.reject is not None and prediction["typicality"] < options.reject:
            prediction["label"] = None
        predictions.append(prediction | {"top": top} if options.top_k > 1 else prediction)
    return predictions


def _add_reasons(predictions: list[Response], job: Job) -> None:
    if len(job.inputs) * job.model.method.size > limits.MAX_EXPLAINED_CELLS:
        raise HTTPException(413, f"explain: inputs has over {limits.MAX_EXPLAINED_CELLS:,} values.")
    try:
        names, contributions = explain_predictions(
            job.model.predictor, job.schema.convert_inputs(job.inputs)
        )
    except UserError as error:
        raise HTTPException(422, f"explain: {error}") from None
    for prediction, values in zip(predictions, contributions, strict=True):
        prediction["reasons"] = [
            {"column": names[index], "contribution": round(float(values[index]), 4)}
            for index in np.argsort(-values, kind="stable")[: job.options.explain]
        ]
