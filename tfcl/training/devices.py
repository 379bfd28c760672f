"""Device placement of tensors, and the precision of matrix products."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.common import hardware

_MAX_DEVICE_DATA_BYTES = 2**31
_MIN_BFLOAT16_CAPABILITY = (8, 0)  # The compute capability of Ampere.


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def describe_device() -> str:
    """Returns the name of TensorFlow's compute device, such as "2 x NVIDIA H100" or "CPU"."""
    names = [details.get("device_name", "GPU") for details in _list_gpu_details()]
    return f"{len(names)} x {names[0]}" if len(names) > 1 else (names or ["CPU"])[0]


@functools.cache
def check_gpu_is_used() -> None:
    """Warns once if a GPU is installed that TensorFlow cannot use.

    TensorFlow logs this too, but among many other messages.
    """
    if not tf.config.list_physical_devices("GPU") and hardware.list_installed_gpus():
        hardware.warn_unused_gpu()


def has_fast_bfloat16() -> bool:
    """Returns whether the hardware has native bfloat16. Emulation is slower than float32."""
    if has_gpu():
        return all(
            gpu.get("compute_capability", (0, 0)) >= _MIN_BFLOAT16_CAPABILITY
            for gpu in _list_gpu_details()
        )
    cpuinfo_path = Path("/proc/cpuinfo")
    return cpuinfo_path.exists() and bool(
        re.search(r"\b(avx512|amx)_bf16\b", cpuinfo_path.read_text())
    )


def _list_gpu_details() -> list[dict[str, Any]]:
    return list(
        map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    )


def copy_to_device(array: np.ndarray) -> tf.Tensor:
    """Returns `array` as a tensor on the GPU if it fits `_MAX_DEVICE_DATA_BYTES`, else on the host.

    Host tensors are transferred block by block. Raw pixels also stay on the host, since a GPU has
    no gather kernel for bytes.
    """
    fits_device = array.nbytes <= _MAX_DEVICE_DATA_BYTES and array.itemsize >= 4
    with tf.device(None if fits_device else "CPU:0"):
        return tf.identity(array)


def create_gpu_strategy() -> tf.distribute.Strategy:
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Disables TF32, whose 10-bit mantissa is too imprecise for ‖x‖² − 2x·μ + ‖μ‖²."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
