"""Tests GPU detection, resource handling and their messages, without a GPU."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

from tfcl.cli.command import run_command
from tfcl.common import hardware, progress
from tfcl.experiment import sweeps
from tfcl.training import devices


@pytest.fixture
def captured_log(caplog, monkeypatch):
    monkeypatch.setattr(progress.logger, "propagate", True)
    caplog.set_level(logging.INFO, "tfcl")
    return caplog


def test_unusable_gpu_logs_a_warning(monkeypatch, captured_log):
    monkeypatch.setattr(hardware, "list_installed_gpus", lambda: ["GPU-1"])
    devices.check_gpu_is_used.__wrapped__()
    assert "`gpu` extra" in captured_log.text


@pytest.mark.parametrize(("usable_count", "expected_gpus"), [(0, {None}), (1, {"0"})])
def test_a_sweep_counts_only_gpus_that_tensorflow_can_use(usable_count, expected_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(hardware, "_GPU_COUNT_SCRIPT", f"print({usable_count})")
    assert {allocation.gpu for allocation in sweeps.allocate_resources(None)} == expected_gpus


def test_dask_worker_job_inherits_user_variables_but_not_dask_defaults(tmp_path, monkeypatch):
    fake_interpreter = tmp_path / "python"
    fake_interpreter.write_text(
        '#!/bin/sh\necho "$OMP_NUM_THREADS,$MALLOC_TRIM_THRESHOLD_,$MKL_NUM_THREADS"\n'
    )
    fake_interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(fake_interpreter))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setenv("MKL_NUM_THREADS", "6")
    job = sweeps.Job(tmp_path / "run", ())
    assert sweeps.run_job_on_worker(job) is None
    assert job.log_path.read_text() == ",,6\n"


@pytest.mark.parametrize(("initial_value", "expected"), [(None, "true"), ("false", "false")])
def test_importing_tfcl_enables_gpu_memory_growth_by_default(initial_value, expected, monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    if initial_value:
        monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", initial_value)
    code = "import os, tfcl; print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected


def test_resource_exhausted_error_exits_with_a_message(monkeypatch):
    def raise_resource_exhausted(_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(progress.logger, name, [] if name == "handlers" else 0)
    with ThreadPoolExecutor() as pool, pytest.raises(SystemExit, match="Out of memory"):
        # The progress display is a context variable, so the thread isolates it.
        pool.submit(run_command, raise_resource_exhausted).result()


@pytest.mark.parametrize(("total", "warning_count"), [(300, 0), (720, 1)])
def test_job_longer_than_an_hour_warns_once(total, warning_count, monkeypatch, captured_log):
    with progress.track_progress("Pre-training", total, "Use a smaller model.") as advance:
        for step in range(5):
            monkeypatch.setattr(progress.time, "monotonic", lambda step=step: 10.0 * step)
            advance(step)
    assert captured_log.text.count("about 2.0 hours. Use a smaller model.") == warning_count
