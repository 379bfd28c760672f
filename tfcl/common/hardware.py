"""GPU discovery that does not import TensorFlow into this process."""

import os
import shutil
import subprocess
import sys

from tfcl.common.progress import logger

_GPU_COUNT_SCRIPT = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


def list_installed_gpus() -> list[str]:
    """Returns the NVIDIA GPUs visible to this process, as values for CUDA_VISIBLE_DEVICES."""
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible_devices.split(",") if gpu not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    uuids = _run_command("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")
    return [gpu for gpu in uuids if gpu.startswith("GPU-")]


def list_usable_gpus() -> list[str]:
    """Returns the installed GPUs, or warns and returns [] if TensorFlow cannot use them."""
    gpus = list_installed_gpus()
    if gpus and _run_command(sys.executable, "-c", _GPU_COUNT_SCRIPT)[-1:] in ([], ["0"]):
        warn_unused_gpu()
        return []
    return gpus


def warn_unused_gpu() -> None:
    logger.warning(
        "This machine has an NVIDIA GPU, but TensorFlow cannot use it, so tfcl computes on the "
        "CPU. Install tfcl's `gpu` extra and check the driver, or set CUDA_VISIBLE_DEVICES= to "
        "choose the CPU."
    )


def _run_command(*command: str) -> list[str]:
    """Returns the standard output of `command`, split at whitespace."""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
