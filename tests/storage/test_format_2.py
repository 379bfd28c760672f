"""Loads the fixtures that commit 2c6915c wrote, and compares with its probabilities."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.helpers import create_blobs
from tests.storage.fixture_data import create_images, create_table, create_texts, register_plugin
from tfcl import Learner
from tfcl.cli.commands import edit, learn, main, report
from tfcl.methods import METHODS

FIXTURES = Path(__file__).parent / "format_2"
EXPECTED = dict(np.load(FIXTURES / "expected.npz"))
TABLE_MIXTURES = ("table_mixture", "edited", "edited.undone")  # They gain heads and a class prior.
METHOD_NAMES = (
    "ar mixture sft joint er derpp er_ace agem icarl dgr mir bir bir_si ltp ewc si lwf "
    "ncm slda fecam ranpac plugin"
)


@pytest.fixture
def copy_fixture(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


def assert_probabilities(directory, x, name):
    """Asserts the stored probabilities before and after another save. Returns the learner."""
    learner = Learner.load(directory)
    probabilities = learner.predict_proba(x)
    if name in TABLE_MIXTURES:
        np.testing.assert_array_equal(probabilities.argmax(1), EXPECTED[name].argmax(1))
        assert np.abs(probabilities - EXPECTED[name]).mean() < 0.02
    else:
        np.testing.assert_allclose(probabilities, EXPECTED[name], atol=1e-4)
    learner.save(copy_directory := directory.with_name(f"copy of {name}"))
    learner = Learner.load(copy_directory)
    np.testing.assert_allclose(learner.predict_proba(x), probabilities, atol=1e-6)
    return learner


@pytest.mark.parametrize("name", METHOD_NAMES.split())
def test_every_method_predicts_and_continues_the_same(name, copy_fixture, monkeypatch):
    monkeypatch.setitem(METHODS, "plugin", None)  # Unregisters it after the test.
    register_plugin()
    x = create_blobs("abcd", samples=3, seed=1)[0]
    learner = assert_probabilities(copy_fixture(name), x, name)
    if name != "joint":  # Training amplifies the rounding differences between processors.
        probabilities = learner.partial_fit(*create_blobs("d")).predict_proba(x)
        expected = EXPECTED[f"{name}.continued"]
        tolerance = 0.15 if name == "derpp" else 0.02  # Format 2's derpp replayed smaller batches.
        np.testing.assert_allclose(probabilities, expected, atol=tolerance)
        np.testing.assert_array_equal(probabilities.argmax(1), expected.argmax(1))


@pytest.mark.parametrize("name", ["table_mixture", "table_slda", "table_sft"])
def test_tables_with_categories_and_missing_values(name, copy_fixture):
    learner = assert_probabilities(copy_fixture(name), create_table([0, 1, 2], 5, seed=2)[0], name)
    learner.partial_fit(*create_table([0, 1, 2], seed=3))
    assert learner.score(*create_table([0, 1, 2], seed=4)) > 0.8


@pytest.mark.parametrize("name", ["images", "extractor_keras", "extractor_patches"])
def test_images_and_extractors(name, copy_fixture):
    x = create_images([0, 1, 2], "test")[0][::9]
    learner = assert_probabilities(copy_fixture(name), x, name).partial_fit(*create_images([3]))
    assert learner.score(*create_images([0, 1, 2, 3], "test")) > 0.85


def test_texts(copy_fixture):
    learner = assert_probabilities(copy_fixture("texts"), create_texts()[0], "texts")
    assert "other" in learner.partial_fit(["我", "我我"], ["other"] * 2).classes_


@pytest.mark.parametrize(
    ("name", "expected_classes"),
    [("boolean_labels", np.array([False, True])), ("declared_class", np.array([0, 1, 7]))],
)
def test_labels_keep_their_type_and_order(name, expected_classes, copy_fixture):
    learner = assert_probabilities(copy_fixture(name), create_blobs([0, 1])[0][::8], name)
    np.testing.assert_array_equal(learner.classes_, expected_classes, strict=True)


def test_edited_model_can_be_served_and_undone_and_skips_learned_files(
    copy_fixture, tmp_path, capsys
):
    directory = copy_fixture("edited")
    frame = create_table([0, 1, 2], 5, seed=2)[0]
    assert_probabilities(directory, frame, "edited")
    assert len(tf.saved_model.load(directory / "saved_model").classes()) == 2

    edit.main([f"--model_dir={directory}", "--undo"])
    assert_probabilities(directory, frame, "edited.undone")
    assert len(tf.saved_model.load(directory / "saved_model").classes()) == 3

    frame, y = create_table([0, 1])
    frame.assign(plan=pd.Series(y).map("plan {}".format)).to_csv(tmp_path / "0.csv", index=False)
    learn.main([f"--model_dir={directory}", f"--dataset={tmp_path / '0.csv'}"])
    assert "nothing has changed" in capsys.readouterr().out


def test_run_is_finished_and_can_be_reported_served_and_continued(copy_fixture, tmp_path):
    run = copy_fixture("run")
    x = create_images([0, 1, 2], "test")[0][::9]
    results = (run / "results.json").read_bytes()
    assert json.loads(results)["format_version"] == 2
    assert_probabilities(run, x, "run")
    exported = tf.saved_model.load(run / "saved_model")
    probabilities = exported.serve(np.float32(x))["probabilities"]
    np.testing.assert_allclose(probabilities, EXPECTED["run"], atol=1e-4)

    main.main([f"--flagfile={run / 'flags.cfg'}", f"--output_dir={run}"])
    assert (run / "results.json").read_bytes() == results
    report.main([f"--runs_dir={tmp_path}"])
    assert "mixture" in (tmp_path / "summary.md").read_text()
    learn.main([f"--model_dir={tmp_path / 'model'}", f"--start_from={run}", "--dataset=digits"])
    assert len(Learner.load(tmp_path / "model").classes_) == 10


def test_extracted_features_load_as_a_dataset(copy_fixture, tmp_path):
    flags = [f"--dataset={copy_fixture('features')}", "--method=ncm", "--split=0/1"]
    main.main([*flags, f"--output_dir={tmp_path / 'run'}"])
    assert json.loads((tmp_path / "run/results.json").read_text())["final_accuracy"] == 1
