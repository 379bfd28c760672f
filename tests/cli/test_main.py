import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import extract, main
from tfcl.experiment.runner import Runner

QUICK_AR_FLAGS = ["--flagfile=flags/ar_digits.cfg", "--schedule_scale=0.2", "--ar_components=49"]
QUICK_AR_FLAGS += ["--ar_epochs=512"]


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def test_demo_writes_all_artifacts_and_logs_only_progress(command, digits, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # This run is long enough to gain from optimised code.
    process = command(
        "main", "--flagfile=flags/ar_digits.cfg", "--output_dir=run", "--tensorboard", cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    assert all(
        line.startswith(("Device: CPU", "Task", "Accuracy", "Annealing"))
        for line in process.stderr.splitlines()
    )
    results = read_results(tmp_path / "run")
    assert results["final_accuracy"] > 0.9
    assert results["device"] == "CPU"
    assert f"Final accuracy {results['final_accuracy']:.4f}" in process.stdout
    assert [len(row) for row in results["accuracy_matrix"]] == [1, 2, 3, 4]
    assert results["data"]["test_samples"] == len(digits.test)
    for name in (
        "figures/accuracy.png",
        "figures/prototypes_04.png",
        "figures/variants_02.png",
        "tensorboard/events*",
    ):
        assert list((tmp_path / "run").glob(name))
    model = tf.saved_model.load(tmp_path / "run" / "saved_model")
    outputs = model.serve(np.float32(digits.test.x))
    assert np.mean(outputs["label"] == digits.test.y) == pytest.approx(results["final_accuracy"])


def test_user_error_prints_one_line_and_writes_no_files(command, tmp_path):
    process = command("main", "--dataset=digits", "--split=0-6/99", cwd=tmp_path)
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_resumed_run_equals_an_uninterrupted_run(stop_signal, tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "tfcl.main",
        *QUICK_AR_FLAGS,
        f"--output_dir={tmp_path / 'resumed'}",
    ]
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while (
            not (tmp_path / "resumed" / "model" / "model.json").exists() and process.poll() is None
        ):
            time.sleep(0.01)
        os.kill(process.pid, stop_signal)
        assert "Traceback" not in process.stderr.read()
    assert not (tmp_path / "resumed" / "results.json").exists()
    main.main([f"--flagfile={tmp_path / 'resumed' / 'flags.cfg'}", arguments[-1]])
    main.main([*QUICK_AR_FLAGS, f"--output_dir={tmp_path / 'reference'}"])
    resumed_weights, reference_weights = (
        next((tmp_path / name / "model").glob("weights-*")).name
        for name in ("resumed", "reference")
    )
    assert resumed_weights == reference_weights
    assert (
        read_results(tmp_path / "resumed")["accuracy_matrix"]
        == read_results(tmp_path / "reference")["accuracy_matrix"]
    )


def test_overwrite_is_required_for_another_run_and_preserves_user_files(tmp_path, monkeypatch):
    flags = ["--dataset=digits", "--method=slda", f"--output_dir={tmp_path / 'run'}"]
    main.main([*flags, "--split=joint"])
    with pytest.raises(UserError, match="other --split"):
        main.main(flags)
    with pytest.raises(UserError, match="not a run"):
        main.main([*flags, f"--output_dir={tmp_path}", "--overwrite"])
    (tmp_path / "run" / "notes.txt").write_text("user file")
    main.main([*flags, "--overwrite"])
    assert len(read_results(tmp_path / "run")["tasks"]) == 4
    assert (tmp_path / "run" / "notes.txt").exists()
    monkeypatch.delattr(Runner, "run")
    main.main(flags)  # The run is finished, so `Runner.run` is not called.


def test_joint_trains_one_task_and_validate_excludes_the_test_set(digits, tmp_path):
    main.main(
        [
            "--dataset=digits",
            "--method=joint",
            "--schedule_scale=0.01",
            "--validate",
            f"--output_dir={tmp_path / 'run'}",
        ]
    )
    results = read_results(tmp_path / "run")
    assert len(results["tasks"]) == 1
    assert results["data"]["train_samples"] + results["data"]["test_samples"] == len(digits.train)


def test_supcon_features_are_cached_and_the_export_matches_the_run(digits, tmp_path):
    part = digits.train.select_classes((0, 1, 2))[:30]
    np.savez(
        tmp_path / "few.npz", x_train=part.x, y_train=part.y, x_test=part.x[:9], y_test=part.y[:9]
    )
    flags = [f"--dataset={tmp_path / 'few.npz'}", "--extractor=supcon", "--extractor_epochs=1"]
    extract.main([*flags, f"--output_dir={tmp_path / 'features'}"])
    assert np.load(tmp_path / "features" / "x_test.npy").shape == (9, 2048)
    main.main([*flags, "--method=slda", "--split=0-1/2", f"--output_dir={tmp_path / 'run'}"])
    assert len(list((tmp_path / "cache" / "features").iterdir())) == 1
    model = tf.saved_model.load(tmp_path / "run" / "saved_model")
    outputs = model.serve(np.float32(part.x[:9]))
    assert np.mean(outputs["label"] == part.y[:9]) == pytest.approx(
        read_results(tmp_path / "run")["final_accuracy"]
    )


def test_ltp_with_a_resnet_writes_generation_metrics_for_image_directories(tmp_path):
    for part in ("train", "test"):
        write_images(
            tmp_path / "cache" / "mini_imagenet" / part, {"n01": 0, "n02": 120, "n03": 240}
        )
    small_flags = "--extractor_epochs=1 --image_size=16 --split=0-1/2"
    small_flags += " --ltp_hidden=8 --ltp_latent=3 --schedule_scale=0.001"
    main.main(
        [
            "--flagfile=flags/ltp_mini_imagenet.cfg",
            *small_flags.split(),
            f"--output_dir={tmp_path / 'run'}",
        ]
    )
    first, last = read_results(tmp_path / "run")["tasks"]
    assert len(first["precision"]) == len(last["recall"]) == 101
    assert list(first["frechet"]) == list(last["frechet"]) == ["0", "1", "2", "5", "10", "20"]
    assert {path.stem for path in (tmp_path / "run" / "figures").iterdir()} == {
        "accuracy",
        "frechet",
        "pca",
        "precision_recall",
    }
    assert Learner.load(tmp_path / "run").get_params()["extractor_classes"] == "n01,n02"
