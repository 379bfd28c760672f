import gc
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from tests.checkpoints import write_image_encoder, write_sentence_encoder
from tfcl.cli.command import start_tensorflow
from tfcl.data.dataset import Dataset, Labelled
from tfcl.data.readers.sources import load_dataset

os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The suite runs in two processes; one thread each is faster than having them compete.
for variable in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# The models are tiny, so compiling them takes longer than running them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
start_tensorflow()

import tensorflow as tf  # noqa: E402

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# Tracing allocates many long-lived objects, which frequent collections would scan repeatedly.
gc.freeze()
gc.set_threshold(200_000)


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFCL_DATA_DIR", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def seed_initial_weights():
    random.seed(0)  # Keras seeds its initializers from it.


@pytest.fixture(scope="session")
def digit_samples():
    return load_dataset("digits", None)


@pytest.fixture(scope="session")
def digits(digit_samples):
    """The digits data set with plain NumPy arrays as samples."""
    splits = (digit_samples.train, digit_samples.test)
    return Dataset("digits", *(Labelled(split.x.values, split.y) for split in splits))


@pytest.fixture
def simulate_gpu(monkeypatch):
    """Returns a function that enables tfcl's GPU code paths. They still run on the CPU."""

    def patch_modules():
        for name, module in list(sys.modules.items()):
            if name.startswith("tfcl.") and hasattr(module, "has_gpu"):
                monkeypatch.setattr(module, "has_gpu", lambda: True)

    return patch_modules


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def command():
    """Returns a function that runs `python -m tfcl.NAME` in a subprocess."""

    def run_command(name, *arguments, **options):
        argv = [sys.executable, "-m", f"tfcl.{name}", *map(str, arguments)]
        return subprocess.run(argv, capture_output=True, text=True, check=False, **options)

    return run_command


@pytest.fixture
def sentence_encoder(tmp_path):
    return write_sentence_encoder(tmp_path)


@pytest.fixture
def image_encoder(tmp_path):
    return write_image_encoder(tmp_path)
