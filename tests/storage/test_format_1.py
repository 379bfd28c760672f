"""Loads the fixtures that commit ff17769 wrote, and compares with its probabilities."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import create_blobs
from tfcl import Learner, UserError
from tfcl.cli.commands import learn, main, report, sweep

FIXTURES = Path(__file__).parent / "format_1"
EXPECTED = dict(np.load(FIXTURES / "expected.npz"))
METHOD_NAMES = "ar sft joint er dgr mir bir bir_si ltp ewc si lwf slda fecam ranpac"
# Release 0.2.0 changed how a migrated mixture scores. These are the probabilities that it gives
# (commit 2c6915c) for `mixture_of_images`. They differ from format 1's by up to 0.2.
MIGRATED_MIXTURE_PROBABILITIES = [
    [0.016626, 0.686859, 0.296515],
    [0.000946, 0.995798, 0.003256],
    [0.999972, 0.000011, 0.000017],
    [0.007742, 0.026873, 0.965385],
    [0.000106, 0.000430, 0.999464],
    [0.999990, 0.000005, 0.000005],
    [0.999996, 0.000001, 0.000003],
    [0.005420, 0.992744, 0.001836],
    [0.009185, 0.764958, 0.225857],
    [0.000517, 0.006917, 0.992567],
    [0.002762, 0.987837, 0.009402],
    [0.008314, 0.491972, 0.499715],
    [0.000072, 0.998731, 0.001197],
    [0.027795, 0.604963, 0.367242],
    [0.000036, 0.999728, 0.000236],
    [0.062462, 0.737061, 0.200476],
    [0.001500, 0.997641, 0.000858],
    [0.998850, 0.000611, 0.000539],
    [0.021868, 0.610290, 0.367841],
    [0.000793, 0.998297, 0.000910],
    [0.000031, 0.001035, 0.998934],
    [0.000002, 0.000555, 0.999443],
    [0.000059, 0.022858, 0.977084],
    [0.999955, 0.000020, 0.000025],
]


@pytest.mark.parametrize("name", METHOD_NAMES.split())
def test_method_predicts_the_same_and_continues_training(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    learner = Learner.load(directory)
    np.testing.assert_allclose(learner.predict_proba(EXPECTED["x"]), EXPECTED[name], atol=1e-4)
    learner.save(directory)
    assert json.loads((directory / "model.json").read_text())["format_version"] == 3
    learner = Learner.load(directory)
    np.testing.assert_allclose(learner.predict_proba(EXPECTED["x"]), EXPECTED[name], atol=1e-4)
    if name != "joint":
        assert learner.partial_fit(*create_blobs(["c"])).classes_.tolist() == ["a", "b", "c"]


def test_migrated_mixture_predicts_the_same_and_continues_training(tmp_path):
    """The statistics are migrated, and scored by the current likelihood head."""
    learner = Learner.load(directory := shutil.copytree(FIXTURES / "mixture", tmp_path / "mixture"))
    np.testing.assert_allclose(learner.predict_proba(EXPECTED["x"]), EXPECTED["mixture"], atol=1e-4)
    learner.partial_fit(*create_blobs(["a", "c"], seed=2)).save(directory)
    assert Learner.load(directory).score(*create_blobs("abc", seed=1)) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [("extractor", EXPECTED["extractor"]), ("mixture_of_images", MIGRATED_MIXTURE_PROBABILITIES)],
)
def test_image_model_predicts_the_same_and_continues_training(name, expected, digits, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    images = EXPECTED["images"]
    learner = Learner.load(directory)
    new_task = digits.train.select_classes((3,))
    actual = learner.predict_proba(images)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_array_equal(actual.argmax(axis=1), EXPECTED[name].argmax(axis=1))
    with pytest.raises(UserError, match="same scale"):
        learner.predict(images / 16)
    learner.partial_fit(new_task.x, new_task.y).save(directory)
    test = digits.test.select_classes((0, 1, 2, 3))
    assert Learner.load(directory).score(test.x, test.y) > 0.9


def test_run_is_finished_and_can_be_reported_served_and_continued(tmp_path, capsys):
    runs = shutil.copytree(FIXTURES / "runs", tmp_path / "runs")
    (run,) = runs.iterdir()
    images = np.float32(EXPECTED["images"])
    exported = tf.saved_model.load(run / "saved_model")
    for actual in (
        exported.serve(images)["probabilities"],
        Learner.load(run).predict_proba(images),
    ):
        np.testing.assert_allclose(actual, EXPECTED["run"], atol=1e-4)

    sweep.main(["--datasets=digits", "--methods=slda", "--splits=0-1/2", f"--output_dir={runs}"])
    assert "1 runs, of which 1 are finished" in capsys.readouterr().out
    main.main([f"--flagfile={run / 'flags.cfg'}", f"--output_dir={run}"])
    assert json.loads((run / "results.json").read_text())["format_version"] == 1
    report.main([f"--runs_dir={runs}"])
    assert "slda" in (runs / "summary.md").read_text()
    learn.main([f"--model_dir={tmp_path / 'model'}", f"--start_from={run}", "--dataset=digits"])
    assert len(Learner.load(tmp_path / "model").classes_) == 10
    Learner.load(tmp_path / "model").export(run / "saved_model")
    assert len(tf.saved_model.load(run / "saved_model").classes()) == 10
