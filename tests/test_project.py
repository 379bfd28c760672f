"""Package-wide invariants: import layering, start-up imports, pins and the docs' examples."""

import ast
import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tfcl.__main__ import COMMANDS
from tfcl.cli.flags import parse_flags
from tfcl.methods import METHODS

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORY = ROOT / "tfcl"
# A package may import only from later layers, which also excludes cycles between packages.
LAYERS = [
    ("__main__", *COMMANDS),
    ("cli",),
    ("reporting", "testing"),
    ("experiment",),
    ("__init__",),
    ("learner",),
    ("serving",),
    ("model",),
    ("preprocessing",),
    ("methods",),
    ("extractors",),
    ("layers",),
    ("storage",),
    ("statistics", "training"),
    ("data",),
    ("backend", "options"),
    ("common",),
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}


def get_package_name(path):
    """Returns the name of the top-level package or module of tfcl that contains `path`."""
    return path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")


def find_imported_packages(path):
    """Yields (line number, top-level name in tfcl) for each import, including deferred ones."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}:{node.lineno} has a relative import."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        for name in names:
            root_package, target, *_ = [*name.split("."), "__init__"]
            if root_package == "tfcl":
                # Any other name, such as `__version__`, is an attribute of tfcl/__init__.py.
                yield node.lineno, target if target in LAYER_INDEX else "__init__"


def test_layers_list_every_package_once():
    packages = {get_package_name(path) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert sorted(name for names in LAYERS for name in names) == sorted(packages)


def test_packages_import_only_from_lower_layers():
    violations = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        package = get_package_name(path)
        violations += [
            f"{path}:{line_number} imports {target}"
            for line_number, target in find_imported_packages(path)
            if target != package and LAYER_INDEX[target] <= LAYER_INDEX[package]
        ]
    assert violations == []


@pytest.mark.parametrize("name", COMMANDS)
def test_help_does_not_import_tensorflow(name):
    command = [sys.executable, "-X", "importtime", "-m", f"tfcl.{name}", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"python -m tfcl.{name}" in process.stdout
    assert not re.search(
        r"\| +(tensorflow|keras|sklearn|pandas|matplotlib)$", process.stderr, re.MULTILINE
    )


def test_constraints_are_exact_pins_without_hosts_or_paths():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    assert {"numpy", "setuptools", "tensorflow"} <= {pin.partition("==")[0] for pin in pins}
    assert [pin for pin in pins if not re.fullmatch(r"[\w.-]+==[\w.]+", pin)] == []


def test_make_prints_the_install_command_for_a_missing_python(tmp_path):
    command = ["make", "demo", f"PYTHON={tmp_path / 'python'}", f"VENV={tmp_path / 'venv'}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert f"uv python install {(ROOT / '.python-version').read_text().strip()}" in result.stderr
    assert not list(tmp_path.iterdir())


def test_python_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(METHODS, "nearest", None)  # Teardown unregisters the example's method.
    block_count = 0
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        namespace = {}
        for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            exec(compile(code, page.name, "exec"), namespace)
            block_count += 1
    assert block_count >= 5


def test_commands_in_the_docs_have_valid_flags():
    class FlagsParsed(Exception):
        """Stops a command after its flags are parsed."""

    def parse_flags_and_stop(*arguments):
        parse_flags(*arguments)
        raise FlagsParsed

    text = "".join(
        page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    text = text.replace("\\\n", "").replace("./run_all.sh", "python -m tfcl.sweep")
    text = re.sub(r"^tfcl (?=[a-z]+ --)", "python -m tfcl.", text, flags=re.MULTILINE)
    text = re.sub(r".*--plugins=.*", "", text)  # tests/cli/test_plugins.py runs those.
    commands = re.findall(r"^python -m tfcl\.(\w+)(.*)", text, re.MULTILINE)
    assert len(commands) >= 10
    for name, arguments in commands:
        module = importlib.import_module(f"tfcl.cli.commands.{name}")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(FlagsParsed):
            patch.setattr(module, "parse_flags", parse_flags_and_stop)
            module.main(shlex.split(arguments.partition(" > ")[0], comments=True))
