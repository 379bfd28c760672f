"""Runs one experiment: data, features, every task, results and a SavedModel.

    python -m tfcl.main --flagfile=flags/ar_svhn.cfg
    python -m tfcl.main --method=mixture --dataset=digits --split=0-6/7/8,9

The same command resumes an interrupted run.
"""

import importlib.util
from pathlib import Path

from tfcl.cli.command import start_tensorflow
from tfcl.cli.flagfiles import format_flagfile, list_bundled_flagfiles
from tfcl.cli.flags import EXPERIMENT_OPTION_GROUPS, parse_flags
from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.common.progress import logger
from tfcl.experiment.plan import Plan, create_plan
from tfcl.experiment.run_directory import Results, RunDirectory
from tfcl.experiment.settings import Experiment, Output


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments, __doc__, [*EXPERIMENT_OPTION_GROUPS, Output])
    experiment = flags.create_experiment()
    output = flags.create_options(Output)
    if output.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard requires TensorBoard. Install tfcl's `tensorboard` extra.")
    if experiment.data.requires_download:
        start_tensorflow()
    plan = create_plan(experiment)
    path = Path(output.output_dir or Path("runs", experiment.name)).expanduser()
    run_directory = RunDirectory(path, experiment.get_settings(), plan.digests)
    if results := run_directory.read_finished_results(output.overwrite):
        logger.info("This run is finished already. Add --overwrite to repeat it.")
    else:
        results = _run_experiment(experiment, plan, run_directory, output.overwrite)

    from tfcl.cli.summary import print_summary
    from tfcl.reporting.figures import save_run_figures

    with files.lock_directory(path):
        save_run_figures(results, path / "figures")
        if output.tensorboard:
            start_tensorflow()
            from tfcl.experiment.runner import write_tensorboard

            write_tensorboard(results, path / "tensorboard")
    print_summary(results)
    print(f"The results, figures and models are in {path}.")


def _run_experiment(
    experiment: Experiment, plan: Plan, run_directory: RunDirectory, overwrite: bool
) -> Results:
    start_tensorflow()
    from tfcl.experiment.runner import Runner
    from tfcl.training.devices import describe_device

    logger.info("Device: %s", describe_device())
    # An invalid extractor raises here, before any file is overwritten.
    runner = Runner(experiment, plan, run_directory, _format_small_flagfile_hint(experiment))
    with files.lock_directory(run_directory.path):
        # Another process may have finished the run before this one acquired the lock.
        if results := run_directory.read_finished_results(overwrite):
            return results
        stages = run_directory.open(overwrite)
        files.write_text(run_directory.path / "flags.cfg", format_flagfile(experiment.get_flags()))
        return runner.run(stages)


def _format_small_flagfile_hint(experiment: Experiment) -> str:
    """Returns a hint that names the CPU-sized flagfile for the experiment, or "" without one."""
    name = f"{experiment.model.training.method}_{experiment.data.dataset}_small.cfg"
    if name not in list_bundled_flagfiles():
        return ""
    return f"--flagfile=flags/{name} is a smaller setting that runs much faster."
