"""Runs each experiment of a sweep in a subprocess, locally or on a Dask cluster."""

import dataclasses
import os
import queue
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path

from tfcl.common.errors import UserError, summarize_error
from tfcl.common.hardware import list_usable_gpus
from tfcl.experiment.run_directory import RESULTS_FILENAME

_THREAD_VARIABLES = (
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of `tfcl.main`, with its output directory and its other flags."""

    output_directory: Path
    flags: tuple[str, ...]

    @property
    def log_path(self) -> Path:
        return self.output_directory.parent / "logs" / f"{self.output_directory.name}.log"

    @property
    def is_finished(self) -> bool:
        return (self.output_directory / RESULTS_FILENAME).exists()


@dataclasses.dataclass(frozen=True)
class ResourceAllocation:
    """The CPU cores and the GPU that one run may use. The defaults impose no restriction."""

    cores: tuple[int, ...] = ()
    gpu: str | None = None


def run_job(
    job: Job, allocation: ResourceAllocation, environment: Mapping[str, str] = os.environ
) -> str | None:
    """Runs `tfcl.main` in a subprocess. Returns None on success, else the cause of the failure."""
    environment = dict(environment)
    if allocation.cores:
        environment |= dict.fromkeys(_THREAD_VARIABLES, str(len(allocation.cores)))
    if allocation.gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = allocation.gpu
    command = [
        sys.executable,
        "-m",
        "tfcl.main",
        *job.flags,
        f"--output_dir={job.output_directory}",
    ]
    job.log_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        job.log_path.open("ab") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, env=environment) as process,
    ):
        if allocation.cores and sys.platform == "linux":
            # XLA derives the size of its thread pool only from the CPU affinity.
            os.sched_setaffinity(process.pid, allocation.cores)
        if process.wait() < 0:  # A process that a signal killed has logged no cause.
            log_file.write(
                b"Killed by signal %d; 9 often means out of memory.\n" % -process.returncode
            )
    if process.returncode == 0:
        return None
    log_lines = job.log_path.read_text(encoding="utf-8", errors="replace").splitlines()
    return f"{job.log_path}: {log_lines[-1] if log_lines else 'no output'}"


def run_job_on_worker(job: Job) -> str | None:
    """Calls `run_job` on a Dask worker, without the environment variables of its `Nanny`.

    They would restrict the run to one BLAS thread and make `free` return memory eagerly.
    """
    import dask.config
    import distributed  # noqa: F401  Importing it registers its default configuration.

    nanny_environment = dask.config.get("distributed.nanny.pre-spawn-environ")
    nanny_items = {(name, str(value)) for name, value in nanny_environment.items()}
    return run_job(job, ResourceAllocation(), dict(os.environ.items() - nanny_items))


def allocate_resources(parallel_count: int | None) -> list[ResourceAllocation]:
    """Returns an allocation for each of `parallel_count` concurrent runs.

    With `parallel_count=None`, there is one per GPU or, without GPUs, one per two cores.
    """
    cores = list(range(os.cpu_count() or 1))
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
    gpus = list_usable_gpus()
    run_count = parallel_count or len(gpus) or max(1, len(cores) // 2)
    return [
        ResourceAllocation(
            tuple(cores[index % len(cores) :: run_count]), gpus[index % len(gpus)] if gpus else None
        )
        for index in range(run_count)
    ]


def run_locally(
    jobs: Sequence[Job], parallel_count: int | None
) -> Iterator[tuple[Job, str | None]]:
    """Yields each job on completion, with the result of `run_job`."""
    available: queue.Queue[ResourceAllocation] = queue.Queue()
    for allocation in allocate_resources(parallel_count):
        available.put(allocation)

    def run_with_allocation(job: Job) -> tuple[Job, str | None]:
        allocation = available.get()
        try:
            return job, run_job(job, allocation)
        finally:
            available.put(allocation)

    pool = futures.ThreadPoolExecutor(available.qsize())
    try:
        for future in futures.as_completed([pool.submit(run_with_allocation, job) for job in jobs]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_on_cluster(jobs: Sequence[Job], address: str) -> Iterator[tuple[Job, str | None]]:
    """Yields each job on completion, with the result of `run_job` or the cause of a Dask error.

    Dask reassigns a lost worker's job to another, which resumes it from the shared directory.
    """
    try:
        import distributed
    except ImportError as error:
        raise UserError("--scheduler requires Dask. Install tfcl's `cluster` extra.") from error
    try:
        client = distributed.Client(address)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot connect to --scheduler={address}. Start `dask scheduler` at that address."
        ) from error
    with client:
        jobs_by_future = {client.submit(run_job_on_worker, job, pure=False): job for job in jobs}
        for future in distributed.as_completed(jobs_by_future):
            job = jobs_by_future[future]
            try:
                failure = future.result()
            except Exception as error:  # Raised by the worker or by Dask.
                failure = (
                    f"{job.output_directory.name}: {type(error).__name__}: {summarize_error(error)}"
                )
            yield job, failure
