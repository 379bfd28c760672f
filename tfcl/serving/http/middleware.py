"""Authorizes, limits and counts requests before their bodies are read."""

import collections
import ipaddress
import secrets
import time

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tfcl.serving.http import limits

_QUEUES = {"/predict": "predictions", "/learn": "updates", "/remove": "updates"}
_MAX_PENDING = {
    "predictions": limits.MAX_PENDING_PREDICTIONS,
    "updates": limits.MAX_PENDING_UPDATES,
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AdmissionMiddleware:
    """ASGI middleware.

    Args:
        app: The application.
        token: If not empty, every path but `public_paths` needs it as a bearer token.
        public_paths: See `token`.
        allows_updates: Whether /learn and /remove are enabled.
        registry: Receives the metrics of requests.
    """

    def __init__(
        self,
        app: ASGIApp,
        token: str,
        public_paths: set[str],
        allows_updates: bool,
        registry: CollectorRegistry,
    ) -> None:
        self._app = app
        self._token = token.encode()
        self._public_paths = public_paths
        self._allows_updates = allows_updates
        self._pending_counts = collections.Counter[str]()
        self._pending_bytes = 0
        self._requests = Counter(
            "tfcl_requests", "Answered requests.", ["path", "status"], registry=registry
        )
        self._seconds = Histogram(
            "tfcl_request_seconds", "Time to answer.", ["path"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        path = scope["path"] if scope["path"] in _QUEUES else "other"  # Labels must be bounded.
        received_bytes = 0

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._requests.labels(path, message["status"]).inc()
                self._seconds.labels(path).observe(time.perf_counter() - started)
            await send(message)

        async def receive_within_limits() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            self._pending_bytes += len(message.get("body", b""))
            self._check_size(received_bytes)
            return message

        try:
            self._check_request(scope["path"], Headers(scope=scope))
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await response(scope, receive, send_and_count)
            return
        queue = _QUEUES.get(path, "")
        self._pending_counts[queue] += 1
        try:
            await self._app(scope, receive_within_limits, send_and_count)
        finally:
            self._pending_counts[queue] -= 1
            self._pending_bytes -= received_bytes

    def _check_request(self, path: str, headers: Headers) -> None:
        queue = _QUEUES.get(path)
        if queue == "updates" and not self._allows_updates:
            raise HTTPException(403, "Updates are off. Start the server with --allow_updates.")
        if not self._token:  # A web page can reach loopback under a DNS name of its own.
            host = headers.get("host", "localhost")
            if not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
                raise HTTPException(403, "Host: any name but loopback's needs TFCL_TOKEN.")
        elif path not in self._public_paths:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if not (
                secrets.compare_digest(token.encode("latin-1"), self._token)
                and scheme.lower() == "bearer"
            ):
                raise HTTPException(
                    401,
                    "Authorization: send Bearer and the server's TFCL_TOKEN.",
                    {"WWW-Authenticate": "Bearer"},
                )
        if queue:
            self._check_size(int(headers.get("content-length", 0)))
            if self._pending_counts[queue] >= _MAX_PENDING[queue]:
                raise _create_overload_error(f"{_MAX_PENDING[queue]} {queue}")

    def _check_size(self, byte_count: int) -> None:
        if byte_count > limits.MAX_BODY_BYTES:
            raise HTTPException(413, f"body: more than {limits.MAX_BODY_BYTES:,} bytes.")
        if self._pending_bytes > limits.MAX_PENDING_BYTES:
            raise _create_overload_error(f"{limits.MAX_PENDING_BYTES:,} bytes")


def _create_overload_error(description: str) -> HTTPException:
    return HTTPException(429, f"{description} are pending. Retry later.", {"Retry-After": "1"})
