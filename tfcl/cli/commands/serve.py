"""Serves a model over HTTP. Updates, and any host but loopback, need a token in TFCL_TOKEN.

python -m tfcl.serve --model_dir=pets
"""

import gc
import importlib.util
import os
import socket
import sys

from tfcl.cli.command import start_tensorflow
from tfcl.cli.flags import parse_flags
from tfcl.cli.models import ModelOptions, model_requires_tensorflow
from tfcl.common.errors import UserError
from tfcl.options import Options, option
from tfcl.storage.manifest import find_model_directory

_REQUIRED_MODULES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")
# A prediction needs the GIL many times, and would wait Python's 5 ms each time during an update.
_SWITCH_INTERVAL_SECONDS = 2e-4


class ServeOptions(Options):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", low=0, high=65535)
    allow_updates: bool = option(False, "Enables /learn and /remove.")


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [ModelOptions, ServeOptions])
    directory = find_model_directory(flags.create_options(ModelOptions).directory).resolve()
    options = flags.create_options(ServeOptions)
    if not all(map(importlib.util.find_spec, _REQUIRED_MODULES)):
        raise UserError("tfcl serve needs FastAPI and uvicorn. Install tfcl's `serve` extra.")

    from tfcl.serving.http.middleware import is_loopback

    token = os.environ.get("TFCL_TOKEN", "").strip()
    is_local = is_loopback(options.host)
    if not token and (options.allow_updates or not is_local):
        flag = "--allow_updates" if options.allow_updates else f"--host={options.host}"
        raise UserError(f"{flag} needs a secret bearer token in the variable TFCL_TOKEN.")
    if model_requires_tensorflow(directory):
        start_tensorflow()

    import uvicorn
    from threadpoolctl import threadpool_limits

    from tfcl.serving.http.app import create_app
    from tfcl.serving.http.store import ModelStore

    store = ModelStore(directory, flags.plugins)
    app = create_app(store, token, options.allow_updates, is_local)
    with _open_socket(options.host, options.port) as listener:
        if options.allow_updates:
            store.prepare_for_updates()
        host = f"[{options.host}]" if ":" in options.host else options.host
        print(f"Serving {directory} on http://{host}:{listener.getsockname()[1]}", flush=True)
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        gc.freeze()
        with threadpool_limits(1, "blas"):  # So that an update leaves the other cores free.
            uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run(
                [listener]
            )


def _open_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on --host={host} --port={port}: {error.strerror}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
