"""Process setup for every command: TensorFlow's import, progress display and error reporting."""

import contextlib
import gc
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tfcl.common import progress
from tfcl.common.errors import UserError

_LOG_INTERVAL_SECONDS = 20


def run_command(main: Callable[[list[str]], None]) -> None:
    """Calls `main` with `sys.argv[1:]`, and reports expected errors without a traceback.

    The exit status is 1 after a `UserError`, an `OSError` or an out-of-memory error, and 130 after
    an interrupt.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's locale may not encode every label.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    handler = logging.StreamHandler()
    progress.logger.addHandler(handler)
    progress.logger.setLevel(logging.INFO)
    progress.logger.propagate = False
    progress.display.set(_show_progress_bar if sys.stderr.isatty() else _log_progress)
    try:
        main(sys.argv[1:])
        sys.stdout.flush()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Finished tasks are saved; rerun to resume.", file=sys.stderr)
        sys.exit(130)
    except _get_memory_error_types():
        sys.exit(
            "Error: Out of memory. Split the data into smaller tasks, use smaller samples or "
            "batches, or stop other processes on the GPU."
        )
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(
            f"Error: {path_prefix}{error.strerror or error}. Previously saved files are intact; "
            "fix the cause and rerun the command."
        )


def _get_memory_error_types() -> tuple[type[Exception], ...]:
    tf = sys.modules.get("tensorflow")
    return (MemoryError, tf.errors.ResourceExhaustedError) if tf else (MemoryError,)


def start_tensorflow() -> None:
    """Imports TensorFlow without its start-up messages, some of which no setting disables."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    stderr = os.dup(2)
    gc.disable()  # Collections during and after the import cost a second and free nothing.
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), 2)
            import tensorflow as tf

            if tf.config.list_physical_devices("GPU"):
                # Without deterministic kernels, a seed does not reproduce a run.
                tf.config.experimental.enable_op_determinism()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        gc.freeze()
        gc.enable()
    for name in ("tensorflow", "absl", "huggingface_hub"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def _show_progress_bar(description: str, total: float) -> Iterator[progress.ProgressCallback]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task_id = bar.add_task(description, total=total)
        yield lambda completed: bar.update(task_id, completed=completed)


@contextlib.contextmanager
def _log_progress(description: str, total: float) -> Iterator[progress.ProgressCallback]:
    """Logs at most one progress line per `_LOG_INTERVAL_SECONDS`, for non-terminal output."""
    estimator = progress.EtaEstimator(total)
    last_log_time = time.monotonic()

    def report_progress(completed: float) -> None:
        nonlocal last_log_time
        remaining = estimator.estimate_remaining(completed)
        if remaining is not None and time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            percent = 100 * completed / total
            progress.logger.info("%s: %.0f%%, %s remaining", description, percent, remaining)
            last_log_time = time.monotonic()

    yield report_progress
