"""Runs a grid of experiments: by default, both papers'. Other flags are forwarded to every run.

    python -m tfcl.sweep --quick
    python -m tfcl.sweep --methods=ar,mixture --datasets=mnist --seeds=0,1,2
    python -m tfcl.sweep --methods=ltp --datasets=cifar100 --splits=T6 --vary=ltp_cycles=0,5,10

Finished runs are skipped, and interrupted ones resume.
"""

import shlex

from tfcl.cli.flags import EXPERIMENT_OPTION_GROUPS, parse_flags
from tfcl.cli.grid import SweepOptions, create_jobs
from tfcl.common.errors import UserError
from tfcl.experiment.run_directory import RESULTS_FILENAME, read_results
from tfcl.experiment.sweeps import run_locally, run_on_cluster


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [SweepOptions, *EXPERIMENT_OPTION_GROUPS])
    sweep = flags.create_options(SweepOptions)
    jobs = create_jobs(sweep, flags)
    if sweep.list:
        for job in jobs:
            print(
                shlex.join(
                    [
                        "python",
                        "-m",
                        "tfcl.main",
                        *job.flags,
                        f"--output_dir={job.output_directory}",
                    ]
                )
            )
        return

    pending_jobs = [job for job in jobs if not job.is_finished]
    failures = []
    print(f"{len(jobs)} runs, of which {len(jobs) - len(pending_jobs)} are finished.", flush=True)
    completed_jobs = (
        run_on_cluster(pending_jobs, sweep.scheduler)
        if sweep.scheduler
        else run_locally(pending_jobs, sweep.parallel)
    )
    for completed_count, (job, failure) in enumerate(completed_jobs, 1):
        outcome = (
            "failed"
            if failure
            else f"{read_results(job.output_directory / RESULTS_FILENAME)['final_accuracy']:.4f}"
        )
        print(
            f"[{completed_count}/{len(pending_jobs)}] {job.output_directory.name}: {outcome}",
            flush=True,
        )
        if failure:
            failures.append(f"\n  {failure}")
    if failures:
        raise UserError(f"{len(failures)} of {len(jobs)} runs failed:{''.join(failures)}")
    report_command = ["python", "-m", "tfcl.report", f"--runs_dir={sweep.output_dir}"]
    print(
        "Next:",
        shlex.join(report_command + [f"--plugins={','.join(flags.plugins)}"] * bool(flags.plugins)),
    )
