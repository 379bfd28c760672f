"""Expands a sweep's flags into jobs, with the papers' grids as defaults."""

import collections
import itertools
import re
import typing
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any

from tfcl.cli.flagfiles import BUNDLED_FLAGFILE_DIRECTORY, list_bundled_flagfiles
from tfcl.cli.flags import (
    EXPERIMENT_OPTION_GROUPS,
    Flags,
    collect_fields,
    get_method_by_flag,
    parse_flags,
)
from tfcl.cli.paper_grids import DEFAULT_GRID, GRIDS, PAPER_GRIDS, PUBLISHED_SCENARIOS, Case, Grid
from tfcl.common.errors import UserError, format_suggestion
from tfcl.experiment.plan import DigestCache, check_data_is_readable
from tfcl.experiment.run_directory import RunLocator
from tfcl.experiment.settings import TASK_PROTOCOL_OPTIONS, Experiment
from tfcl.experiment.sweeps import Job
from tfcl.methods import METHODS, Training
from tfcl.methods.options import SCENARIOS
from tfcl.options import Options, format_value, option

MAX_RUNS = 100_000
_LIST_FLAGS = ("method", "dataset", "split", "scenario", "seed")


class SweepOptions(Options):
    methods: tuple[str, ...] = option(
        (), "Methods to run. Default: each paper's, plus mixture, slda, fecam and ranpac."
    )
    datasets: tuple[str, ...] = option((), "Data set names or paths. Default: both papers'.")
    splits: tuple[str, ...] = option(
        (), "Class splits. Default: each data set's. Within a split, write + for a comma."
    )
    scenarios: tuple[str, ...] = option(
        (),
        "Scenarios, each run with the methods that support it. Default: the published ones.",
        choices=SCENARIOS,
    )
    seeds: tuple[int, ...] = option(
        (), "Random seeds. Default: ten for the first paper, three for the second.", low=0
    )
    class_orders: tuple[int, ...] = option((), "Seeds that shuffle the classes.", low=0)
    protocol: tuple[str, ...] = option(
        (),
        "Flags of tfcl.main that are set together, as in split=B60-Inc5,shots=5. May be repeated.",
        repeated=True,
    )
    vary: tuple[str, ...] = option(
        (),
        "Values for any flag of tfcl.main, as in ltp_cycles=0,5,10. May be repeated.",
        repeated=True,
    )
    quick: bool = option(
        False, "Run every method on digits with short schedules: offline, in minutes."
    )
    list: bool = option(False, "Print the runs without starting them.")
    parallel: int | None = option(
        None, "Number of concurrent runs. Default: one per GPU, or one per two cores.", low=1
    )
    scheduler: str = option("", "Address of a Dask scheduler to run on.")
    output_dir: str = option("runs", "The parent directory of all runs.")


def create_jobs(sweep: SweepOptions, flags: Flags) -> list[Job]:
    """Returns a validated job for each run. A job's directory name depends on all its settings."""
    forwarded_flags = {
        name: [value]
        for name, value in flags.values.items()
        if name not in SweepOptions.get_names()
    }
    variations: list[tuple[str, list[Any]]] = list(map(_parse_variation, sweep.vary))
    variations += [("class_order", list(sweep.class_orders))] * bool(sweep.class_orders)
    name_counts = collections.Counter(
        [*flags.command_line_names, *(name for name, _ in variations)]
    )
    if repeated := [name for name, _ in variations if name_counts[name] > 1]:
        raise UserError(f"{repeated[0]} is set twice. Give all its values in one list.")
    forwarded_flags |= dict(variations)
    if singular_flags := [name for name in _LIST_FLAGS if name in forwarded_flags]:
        raise UserError(
            f"A sweep takes a list: write --{singular_flags[0]}s instead of {singular_flags[0]}."
        )
    if sweep.quick:
        forwarded_flags.setdefault("schedule_scale", [0.1])

    protocols = list(map(_parse_protocol, sweep.protocol))
    protocol_flags = {name for protocol in protocols for name in protocol}
    flagfile_flags = flags.values.keys() - flags.command_line_names
    if conflicts := sorted(protocol_flags & forwarded_flags.keys() - flagfile_flags):
        raise UserError(
            f"{conflicts[0]} is set both by a --protocol and by another flag. Remove one."
        )
    if sweep.splits and protocols and all("split" in protocol for protocol in protocols):
        raise UserError("Every --protocol sets its split, so --splits has no effect. Remove it.")

    jobs = {}
    pending_experiments: dict[Hashable, Experiment] = {}  # One for each data set.
    used_flags: set[str] = set()
    method_by_flag = get_method_by_flag()
    digest_cache = DigestCache()
    run_locator = RunLocator(Path(sweep.output_dir).expanduser().absolute(), digest_cache)
    for base_argument, case in _generate_combinations(sweep, forwarded_flags):
        base_values = parse_flags([base_argument], None, EXPERIMENT_OPTION_GROUPS).values
        method = case["method"]
        method_flags = {
            name: values
            for name, values in forwarded_flags.items()
            if method_by_flag.get(name, method) == method
        }
        used_flags |= {
            name for name in (*forwarded_flags, *case) if method_by_flag.get(name, method) == method
        }
        seeds = sweep.seeds or range(GRIDS.get(base_values["dataset"], DEFAULT_GRID).seed_count)
        for seed, *values in itertools.product(seeds, *method_flags.values()):
            run_values = {
                **base_values,
                **dict(zip(method_flags, values, strict=True)),
                **case,
                "seed": seed,
            }
            experiment = Flags(run_values, plugins=flags.plugins).create_experiment()
            directory = run_locator.find_path(experiment)
            jobs[directory] = Job(
                directory,
                tuple(f"--{name}={value}" for name, value in experiment.get_flags().items()),
            )
            if not jobs[directory].is_finished:
                pending_experiments.setdefault((experiment.data, experiment.columns), experiment)
            if len(jobs) > MAX_RUNS:
                raise UserError(f"The grid has more than {MAX_RUNS:,} runs. Pass fewer values.")
    if not jobs:
        raise UserError(
            f"None of --methods supports --scenarios={format_value(sweep.scenarios)}. "
            "Change one of the two."
        )
    # A flagfile may also configure methods that the sweep does not run.
    if unused := sorted({*forwarded_flags, *protocol_flags} - used_flags - flagfile_flags):
        raise UserError(
            f"{unused[0]} belongs to {method_by_flag[unused[0]]}, "
            "which is not among --methods. Add it."
        )
    for experiment in () if sweep.list else pending_experiments.values():
        check_data_is_readable(experiment)
    return list(jobs.values())


def _parse_variation(text: str) -> tuple[str, list[str]]:
    name, values = _parse_assignment(text, f"--vary={text}", "ltp_cycles=0,5,10")
    return name, [_decode_commas(name, value) for value in values.split(",")]


def _parse_protocol(text: str) -> Case:
    argument = f"--protocol={text}"
    case = dict(
        _parse_assignment(part, argument, "split=B60-Inc5,shots=5") for part in text.split(",")
    )
    if list_flags := [name for name in _LIST_FLAGS if name in case and name != "split"]:
        raise UserError(f"{argument} cannot set {list_flags[0]}. Use --{list_flags[0]}s.")
    return {name: _decode_commas(name, value) for name, value in case.items()}


def _parse_assignment(text: str, argument: str, example: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if name not in (fields := collect_fields(EXPERIMENT_OPTION_GROUPS)) or not value:
        raise UserError(
            f"{argument} must give values to flags of tfcl.main, as in {example}."
            + format_suggestion(name, fields.keys() - {name})
        )
    return name, value


def _decode_commas(name: str, value: str) -> str:
    """Replaces each plus in `value` by a comma, except in the exponent of a float flag."""
    field_type = collect_fields(EXPERIMENT_OPTION_GROUPS)[name].type
    is_float = float in (field_type, *typing.get_args(field_type))
    return re.sub(r"(?<![eE])\+" if is_float else r"\+", ",", value)


def _generate_combinations(
    sweep: SweepOptions, forwarded_flags: Collection[str]
) -> Iterator[tuple[str, Case]]:
    """Yields one item for each combination of data set, method, protocol and scenario.

    An item is the argument that supplies the base flags, and the values that override them.
    """
    for dataset in sweep.datasets or (("digits",) if sweep.quick else PAPER_GRIDS):
        grid = GRIDS.get(dataset, DEFAULT_GRID)
        for method in sweep.methods or grid.methods:
            scenarios = _select_scenarios(sweep, method, is_published=dataset in GRIDS)
            for case, scenario in itertools.product(
                _generate_cases(sweep, grid, method, forwarded_flags), scenarios
            ):
                base_argument = _select_base_argument(method, dataset, case["split"])
                yield base_argument, case | {"method": method, "scenario": scenario}


def _select_scenarios(sweep: SweepOptions, method: str, is_published: bool) -> tuple[str, ...]:
    default = str(Flags({"method": method}).create_options(Training).scenario)
    if sweep.scenarios:
        return tuple(s for s in sweep.scenarios if s in METHODS[method].options.scenarios)
    return PUBLISHED_SCENARIOS.get(method, (default,)) if is_published else (default,)


def _generate_cases(
    sweep: SweepOptions, grid: Grid, method: str, forwarded_flags: Collection[str]
) -> Iterator[Case]:
    """Yields each protocol with the split that it sets, else with `--splits`, else the grid's."""

    def omit_forwarded_flags(case: Case) -> Case:
        return {name: value for name, value in case.items() if name not in forwarded_flags}

    for protocol in list(map(_parse_protocol, sweep.protocol)) or [{}]:
        task_flags = {*protocol, *forwarded_flags} & {*TASK_PROTOCOL_OPTIONS}
        if "split" in protocol:
            yield protocol
        elif sweep.splits:
            yield from (protocol | {"split": split.replace("+", ",")} for split in sweep.splits)
        elif "domains" in task_flags:
            yield protocol | {"split": grid.joint_case["split"]}
        elif METHODS[method].options.single_task and not task_flags:
            yield omit_forwarded_flags(grid.joint_case) | protocol
        else:
            yield from (protocol | {"split": split} for split in grid.splits)
            if not protocol:
                yield from map(omit_forwarded_flags, grid.extra_cases.get(method, ()))


def _select_base_argument(method: str, dataset: str, split: str) -> str:
    """Returns the argument for the most specific bundled flagfile, or `--dataset` if none matches.

    That of `mixture`, or else of `er`, is the fallback that supplies the data's flags.
    """
    names = (
        f"{method}_{dataset}_{split}.cfg",
        f"{method}_{dataset}.cfg",
        f"mixture_{dataset}.cfg",
        f"er_{dataset}.cfg",
    )
    bundled_names = list_bundled_flagfiles()
    matches = [name for name in names if name in bundled_names]
    return (
        f"--flagfile={BUNDLED_FLAGFILE_DIRECTORY / matches[0]}"
        if matches
        else f"--dataset={dataset}"
    )
