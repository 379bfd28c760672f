"""A run's directory, with its settings, progress and results."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.data.readers.columns import NO_COLUMNS
from tfcl.experiment import metrics
from tfcl.experiment.settings import Experiment, Protocol, remove_implied_classes
from tfcl.extractors.options import ExtractorOptions
from tfcl.methods import METHODS
from tfcl.options import compute_digest

FORMAT_VERSION = 3
RESULTS_FILENAME = "results.json"
_PROGRESS_FILE = "progress.json"
_OUTPUT_NAMES = (RESULTS_FILENAME, "model", "saved_model", "figures", "tensorboard", "flags.cfg")
_EXTRACTOR_PATTERNS = ("model/extractor-*", "saved_model/variables/variables.data-00000-*")

Results = dict[str, Any]


class Digests(NamedTuple):
    """The digests of the files that a run's flags refer to. None is treated as unchanged."""

    data: str | None
    extractor: str | None = None
    code: str | None = None  # See `compute_code_digest`.

    def to_record(self) -> dict[str, str | None]:
        """Returns the digests by their keys in `results.json`."""
        return {f"{name}_digest": value for name, value in self._asdict().items()}

    def list_changed_inputs(self, record: Results) -> list[str]:
        """Returns a description of each input whose digest differs from that in `record`."""
        descriptions = ("data", "extractor weights", "method code")
        return [
            description
            for description, (key, digest) in zip(
                descriptions, self.to_record().items(), strict=True
            )
            if digest and record.get(key) not in (None, digest)
        ]


def read_results(path: Path) -> Results:
    """Returns a `results.json` or `progress.json`, migrated to the current format."""
    results = files.read_json(path, FORMAT_VERSION)
    try:
        results["settings"] = _fill_default_settings(results["settings"])
        if results["format_version"] <= 2 and results["settings"]["method"] == "derpp":
            results["code_digest"] = "format 2"  # It stored its logits after each task.
        return _migrate_format_1(results) if results["format_version"] == 1 else results
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise files.create_corruption_error(path, repr(error)) from error


def _fill_default_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds the options that are newer than the run. Their defaults preserve the old behaviour."""
    method = settings["method"]
    options = METHODS[method].options().to_dict() if method in METHODS else {}
    return remove_implied_classes(
        {"class_prior": "auto", "backbone": None, "augment": []}
        | ExtractorOptions().to_dict()
        | NO_COLUMNS.to_dict()
        | Protocol().to_dict()
        | {f"{method}_{name}": value for name, value in options.items()}
        | settings
    )


def _migrate_format_1(results: Results) -> Results:
    """Adds "device" and the metrics that format 1 lacks but its accuracy matrix determines."""
    if matrix := results.get("accuracy_matrix"):
        test_sample_counts = [task["test_samples"] for task in results["tasks"]]
        results |= metrics.compute_base_and_novel_accuracies(matrix[-1], test_sample_counts)
        results["backward_transfer"] = metrics.compute_backward_transfer(matrix)
    return results | {"device": "unknown"}


class RunLocator:
    """Finds the directories of a sweep's runs, named after each experiment and its digest.

    Args:
        root: The parent of the run directories.
        get_digests: Returns the current digests of an experiment's input files. It is called only
            if a run with the same settings exists.
    """

    def __init__(self, root: Path, get_digests: Callable[[Experiment], Digests]) -> None:
        self._root = root
        self._get_digests = get_digests
        self._paths_by_name = collections.defaultdict(list)
        for path in files.list_entries(root):
            self._paths_by_name[path.name.rpartition("_")[0]].append(path)

    def find_path(self, experiment: Experiment) -> Path:
        """Returns the directory of the existing run of `experiment`, or else a new one.

        An existing run is matched by its settings, so the release that computed the digest in its
        name is irrelevant. If its input files have changed, it is kept and the path is a new one.
        """
        digest = experiment.compute_digest()
        settings = experiment.get_settings()
        has_stale_run = False
        for directory in self._paths_by_name[experiment.name]:
            paths = _list_record_paths(directory)
            if paths and (record := read_results(paths[0])).get("settings") == settings:
                if not self._get_digests(experiment).list_changed_inputs(record):
                    return directory
                has_stale_run = True
        if has_stale_run:
            digest = compute_digest([digest, self._get_digests(experiment)])
        if _list_record_paths(self._root / f"{experiment.name}_{digest[:8]}"):
            digest = compute_digest([digest, settings])  # A default has changed since that run.
        return self._root / f"{experiment.name}_{digest[:8]}"


def _list_record_paths(directory: Path) -> list[Path]:
    return [
        directory / name
        for name in (RESULTS_FILENAME, _PROGRESS_FILE)
        if (directory / name).exists()
    ]


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """The output directory of the run with these `settings` and input `digests`."""

    path: Path
    settings: dict[str, Any]
    digests: Digests

    def read_finished_results(self, overwrite: bool) -> Results | None:
        """Returns the results if the run is finished and `overwrite` is false, else None.

        Raises:
            UserError: The directory is neither empty nor a run or, without `overwrite`, its run
                has other settings or inputs.
        """
        entries = files.list_entries(self.path)
        record_paths = _list_record_paths(self.path)
        if entries and not record_paths:
            raise UserError(
                f"{self.path} contains {entries[0].name} and is not a run directory. "
                "Pass a new or empty --output_dir."
            )
        if not record_paths:
            return None
        record = read_results(record_paths[0])
        if overwrite:
            return None
        stored_settings = record.get("settings", {})
        changed_flags = [
            f"--{name}"
            for name in self.settings | stored_settings
            if stored_settings.get(name) != self.settings.get(name)
        ]
        if differences := changed_flags[:4] or self.digests.list_changed_inputs(record):
            raise UserError(
                f"{self.path} contains a run with other {', '.join(differences)}. "
                "Pass another --output_dir, or add --overwrite."
            )
        return record if record_paths[0].name == RESULTS_FILENAME else None

    def open(self, overwrite: bool) -> list[dict[str, Any]]:
        """Marks the directory as a run, and returns the evaluated stages of an interrupted one."""
        if overwrite:
            # The progress is invalidated first, so that a kill cannot leave a partly deleted run
            # that appears resumable.
            self._write_record(_PROGRESS_FILE, {"stages": [], "data_digest": "being replaced"})
            files.remove(*(self.path / name for name in _OUTPUT_NAMES))
        elif (self.path / _PROGRESS_FILE).exists():
            return read_results(self.path / _PROGRESS_FILE)["stages"]
        self.write_progress([])
        return []

    def write_progress(self, stages: list[dict[str, Any]]) -> None:
        self._write_record(_PROGRESS_FILE, {"stages": stages})

    def deduplicate_extractor(self) -> None:
        """Replaces the extractor's files by hard links to identical ones of a sibling run."""
        path = self.path.resolve()
        for file in (file for pattern in _EXTRACTOR_PATTERNS for file in path.glob(pattern)):
            files.deduplicate_file(
                file, (sibling / file.relative_to(path) for sibling in path.parent.glob("*"))
            )

    def write_results(self, results: Results) -> Results:
        """Writes `results.json`, removes `progress.json`, and returns the results as stored."""
        self._write_record(RESULTS_FILENAME, results)
        files.remove(self.path / _PROGRESS_FILE)
        return read_results(self.path / RESULTS_FILENAME)

    def _write_record(self, file_name: str, content: dict[str, Any]) -> None:
        header = {"format_version": FORMAT_VERSION, **self.digests.to_record()}
        files.write_json(self.path / file_name, header | content | {"settings": self.settings})
