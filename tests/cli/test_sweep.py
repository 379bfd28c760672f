import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import distributed
import numpy as np
import pytest

from tests.helpers import create_blobs
from tfcl import UserError
from tfcl.cli.commands import main, sweep

GRID_FLAGS = [
    "--datasets=digits",
    "--methods=slda",
    "--splits=0-4/5+6",
    "--vary=slda_shrinkage=0.01,0.9",
]
pytestmark = pytest.mark.xdist_group("sweep")


def read_accuracy_matrices(directory):
    return {
        path.parent.name: json.loads(path.read_text())["accuracy_matrix"]
        for path in directory.glob("*/results.json")
    }


@pytest.fixture(scope="module")
def local_sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("local_sweep")
    sweep.main([*GRID_FLAGS, f"--output_dir={directory}"])
    return directory


def test_the_default_grid_covers_both_papers_from_any_directory(tmp_path):
    script = Path(__file__).parents[2] / "run_all.sh"
    arguments = ["env", f"PYTHON={sys.executable}", script, "--list", "--seeds=0"]
    output = subprocess.run(
        arguments, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    runs = [set(shlex.split(line)) for line in output.splitlines()]
    for flags in (
        {"--method=dgr", "--scenario=weighted", "--dataset=svhn", "--extractor=supcon"},
        {"--method=ltp", "--split=T26", "--ltp_cycles=5", "--dataset=mini_imagenet"},
        {"--method=ar", "--split=joint", "--dataset=mnist"},
        {"--method=joint", "--dataset=cifar100", "--extractor_classes=0-49"},
        {"--dataset=cifar100", "--split=T6", "--ltp_cycles=0", "--ltp_latent_matching=false"},
        {"--dataset=cifar100", "--split=T6", "--ltp_cycles=20"},
    ):
        assert any(flags <= run for run in runs)
    assert not list(tmp_path.iterdir())


def test_finished_runs_are_skipped_and_failures_are_reported(local_sweep_directory, capsys):
    assert len(read_accuracy_matrices(local_sweep_directory)) == 2
    with pytest.raises(UserError, match=r"(?s)2 of 4 runs failed.*class 77"):
        sweep.main([*GRID_FLAGS, "--splits=0/77,0-4/5+6", f"--output_dir={local_sweep_directory}"])
    assert "of which 2 are finished" in capsys.readouterr().out


def test_killed_run_is_reported_with_its_signal(tmp_path, monkeypatch):
    stub_interpreter = tmp_path / "python"
    stub_interpreter.write_text("#!/bin/sh\nsleep 0.2\nkill -9 $$\n")
    stub_interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(stub_interpreter))
    with pytest.raises(UserError, match="signal 9"):
        sweep.main([*GRID_FLAGS, f"--output_dir={tmp_path}"])


@pytest.mark.parametrize(
    "flag",
    [
        "--vary=nothing=1",
        "--vary=ltp_cycles=1",
        "--seed=1",
        "--protocol=shot=5",
        "--protocol=er_buffer=5",
        "--protocol=split=joint",
        "--protocol=method=ar",
        "--scenarios=weighted",
        "--slda_shrinkage=7",
        "--vary=shots=1,2 --vary=shots=5",
        "--class_orders=0,1 --class_order=7",
    ],
)
def test_invalid_grid_is_rejected_before_any_run(flag, tmp_path):
    with pytest.raises(UserError):
        sweep.main([*GRID_FLAGS[:3], *flag.split(), f"--output_dir={tmp_path}"])
    assert not list(tmp_path.iterdir())


def test_cluster_sweep_with_a_killed_worker_equals_a_local_sweep(local_sweep_directory, tmp_path):
    with distributed.LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        address = cluster.scheduler_address
        arguments = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--host=127.0.0.1",
        ]
        arguments += [
            "--nthreads=1",
            "--no-nanny",
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
            "--death-timeout=30",
        ]
        workers = [subprocess.Popen(arguments) for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=60)
            client = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "tfcl.sweep",
                    *GRID_FLAGS,
                    f"--scheduler={address}",
                    f"--output_dir={tmp_path}",
                ]
            )
            while len(list(tmp_path.glob("logs/*"))) < 2 and client.poll() is None:
                time.sleep(0.05)
            workers[0].kill()
            assert client.wait(timeout=240) == 0
        finally:
            for worker in workers:
                worker.kill()
    assert read_accuracy_matrices(tmp_path) == read_accuracy_matrices(local_sweep_directory)


def test_an_exception_on_a_worker_is_reported(tmp_path):
    (tmp_path / "logs").touch()  # The worker cannot create its log directory.
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        pytest.raises(UserError, match=r"(?s)2 of 2 runs failed.*FileExistsError.*logs"),
    ):
        sweep.main(
            [*GRID_FLAGS, f"--scheduler={cluster.scheduler_address}", f"--output_dir={tmp_path}"]
        )


def list_runs(capsys, *flags):
    """Returns the flag values, by name, of each run that `sweep --list` prints."""
    sweep.main(["--list", *flags])
    return [
        dict(argument[2:].split("=", 1) for argument in shlex.split(line)[3:])
        for line in capsys.readouterr().out.splitlines()
    ]


def test_plus_decodes_to_a_comma_except_in_an_exponent(capsys):
    flags = ["--vary=extractor_classes=horse+cat", "--vary=slda_shrinkage=0.01e+1"]
    (run,) = list_runs(capsys, *GRID_FLAGS[:3], *flags)
    assert (run["extractor_classes"], run["slda_shrinkage"]) == ("horse,cat", "0.1")


def test_protocols_are_crossed_with_class_orders_and_not_with_each_other(capsys):
    protocols = ["--protocol=split=B6-Inc2,shots=5", "--protocol=domains=rotated:2"]
    runs = list_runs(capsys, *GRID_FLAGS[:2], *protocols, "--class_orders=1,2")
    assert [(run["split"], run["shots"], run["domains"], run["class_order"]) for run in runs] == [
        *(("B6-Inc2", "5", "", order) for order in "12"),
        *(("joint", "", "rotated:2", order) for order in "12"),
    ]
    assert len({run["output_dir"] for run in runs}) == 4


def test_changed_data_gets_a_new_run_directory_and_reverted_data_reuses_the_old_one(
    tmp_path, capsys
):
    dataset_path = tmp_path / "data.npz"
    output_directory = tmp_path / "runs"
    flags = [
        f"--datasets={dataset_path}",
        "--methods=ncm",
        "--splits=0/1",
        f"--output_dir={output_directory}",
    ]
    run_directories = []
    for seed in (0, 1, 0, 1):
        x, y = create_blobs([0, 1], seed=seed)
        np.savez(dataset_path, x_train=x, y_train=y)
        (run,) = list_runs(capsys, *flags)
        run_directories.append(run["output_dir"])
        main.main([f"--{name}={value}" for name, value in run.items()])
        capsys.readouterr()
    assert run_directories[0] != run_directories[1]
    assert run_directories[:2] == run_directories[2:]


def test_missing_data_is_rejected_before_any_run(tmp_path):
    with pytest.raises(UserError, match="absent"):
        sweep.main(
            [
                f"--datasets=digits,{tmp_path / 'absent.npz'}",
                "--methods=ncm",
                f"--output_dir={tmp_path}",
            ]
        )
    assert not list(tmp_path.iterdir())
