"""Loads the docs' example method as a plugin in every command."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import distributed
import keras
import numpy as np
import pytest

import tfcl
from tests.helpers import create_blobs
from tfcl import Learner, UserError
from tfcl.cli.commands import main, sweep
from tfcl.cli.plugins import load_plugins
from tfcl.methods import METHODS
from tfcl.methods.base import Method, Report
from tfcl.methods.plugin_digest import compute_code_digest

DOCS_PAGE = (Path(__file__).parents[2] / "docs/your-own-method.md").read_text(encoding="utf-8")
PLUGIN_SOURCE = re.findall(r"```python\n(.*?)```", DOCS_PAGE, re.DOTALL)[0]


@pytest.fixture
def run_tfcl(tmp_path):
    """Returns a function that runs `tfcl ARGUMENTS` in a directory that contains the plugin."""
    (tmp_path / "my_methods.py").write_text(PLUGIN_SOURCE, encoding="utf-8")

    def run_process(*arguments, expected_status=0, **environment):
        process = subprocess.run(
            [sys.executable, "-m", "tfcl", *arguments],
            cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, check=False,
        )  # fmt: skip
        assert process.returncode == expected_status, process.stderr
        return process.stdout + process.stderr

    return run_process


def test_plugin_is_imported_only_by_flag_or_entry_point(run_tfcl, tmp_path):
    np.savez(tmp_path / "data.npz", **dict(zip("xy", create_blobs("ab"), strict=True)))
    run_tfcl(
        "learn",
        "--plugins=my_methods.py",
        "--method=nearest",
        "--dataset=data.npz",
        "--model_dir=m",
    )
    predict_arguments = ("predict", "--model_dir=m", "--inputs=data.npz")
    assert run_tfcl(*predict_arguments, "--plugins", "my_methods").count(",b,") == 40
    assert "--plugins" in run_tfcl(*predict_arguments, expected_status=1)

    (dist_info := tmp_path / "mine-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[tfcl.methods]\nnearest = my_methods\n")
    assert run_tfcl(*predict_arguments, PYTHONPATH=str(tmp_path)).count(",b,") == 40


def test_plugin_runs_in_local_and_dask_sweeps_and_appears_in_the_report(run_tfcl, tmp_path):
    grid = ("sweep", "--plugins=my_methods.py", "--methods=nearest", "--datasets=digits")
    run_tfcl(*grid, "--nearest_sharpness=2")
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:  # fmt: skip
        run_tfcl(*grid, "--nearest_sharpness=3", f"--scheduler={cluster.scheduler_address}")
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/results.json")]
    assert [result["final_accuracy"] > 0.85 for result in results] == [True, True]
    run_tfcl("report")
    assert "sharpness=3" in (tmp_path / "runs/summary.md").read_text()


def test_plugin_passes_the_conformance_command(run_tfcl):
    assert run_tfcl("conformance", "--plugins=my_methods.py", "--method=nearest").count("ok  ") >= 9


def test_dispatcher_prints_the_version_and_suggests_commands(run_tfcl):
    assert run_tfcl("--version") == run_tfcl("learn", "--version") == f"tfcl {tfcl.__version__}\n"
    assert "Did you mean learn" in run_tfcl("lern", expected_status=1)


class ClassCounter(Method):
    def build(self):
        self.sums = [keras.Variable("zeros", (self.capacity,))]

    def learn(self, task):
        self.sums[0].assign_add(np.bincount(task.y, minlength=self.capacity))
        return Report()

    def logits(self, x):
        return 0 * x[:, :1] + self.sums[0]


class CounterWithArrayAttribute(ClassCounter):
    def build(self):
        self.means = np.zeros(3)


class CounterWithIntegerAttribute(ClassCounter):
    def learn(self, task):
        self.tasks = task.index
        return super().learn(task)


@pytest.fixture
def registry_cleanup():
    """Unregisters the method `counter` after the test."""
    yield
    METHODS.pop("counter", None)


def test_variables_in_lists_are_saved(registry_cleanup, tmp_path):
    tfcl.register("counter", ClassCounter)
    Learner("counter").fit(np.eye(3), [0, 1, 1]).save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").predict(np.eye(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("method", "name"),
    [(CounterWithArrayAttribute, "means"), (CounterWithIntegerAttribute, "tasks")],
)
def test_untracked_state_raises_user_error(method, name, registry_cleanup):
    tfcl.register("counter", method)
    with pytest.raises(UserError, match=f"attribute {name} .* could not be saved"):
        Learner("counter").fit(np.eye(2), [0, 1])


@pytest.mark.parametrize(
    "arguments", [("ar", ClassCounter), ("a b", ClassCounter), ("counter", int)]
)
def test_invalid_registrations_are_rejected(arguments):
    with pytest.raises(UserError, match="Cannot register"):
        tfcl.register(*arguments)


def test_sweep_uses_a_new_directory_when_plugin_code_or_defaults_change(
    registry_cleanup, tmp_path, capsys
):
    def list_run_flags(source, *flags):
        """Writes `source` as the plugin, and returns the flags of each run of the sweep."""
        (tmp_path / "plugin.py").write_text(source, encoding="utf-8")
        grid = [f"--plugins={tmp_path / 'plugin.py'}", "--methods=nearest", "--datasets=digits"]
        capsys.readouterr()
        sweep.main([*grid, "--list", f"--output_dir={tmp_path}", *flags])
        return [shlex.split(line)[3:] for line in capsys.readouterr().out.splitlines()]

    (flags,) = list_run_flags(PLUGIN_SOURCE)
    main.main(flags)
    assert list_run_flags(PLUGIN_SOURCE) == [flags]
    assert list_run_flags(PLUGIN_SOURCE + "\n# Edited.\n")[0][-1] != flags[-1]
    with pytest.raises(UserError, match="other method code"):
        main.main(flags)
    (changed_flags,) = list_run_flags(re.sub(r"option\([\d.]+", "option(7.5", PLUGIN_SOURCE))
    assert "--nearest_sharpness=7.5" in changed_flags
    assert changed_flags[-1] != flags[-1]


def test_report_converts_metrics_to_python_numbers_and_rejects_reserved_names():
    assert json.dumps(Report(figures={"m": np.float32(0.5)}).figures) == '{"m": 0.5}'
    with pytest.raises(UserError, match="records samples already"):
        Report(figures={"samples": 500})


def test_plugin_digest_covers_the_modules_that_it_imports(registry_cleanup, tmp_path):
    (tmp_path / "plugin.py").write_text(
        f"{PLUGIN_SOURCE}\ndef f():\n    from plugin_parts import a"
    )
    (tmp_path / "plugin_parts.py").write_text("import plugin_constants\na = 1")
    digests = set()
    for source in ("b = 1", "b = 2", "b = 2"):
        (tmp_path / "plugin_constants.py").write_text(source)
        load_plugins([str(tmp_path / "plugin.py")])
        digests.add(compute_code_digest("nearest"))
    assert len(digests) == 2
