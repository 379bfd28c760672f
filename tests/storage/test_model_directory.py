import errno
import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import create_blobs
from tfcl import Learner, UserError
from tfcl.cli.commands import learn
from tfcl.preprocessing.pipeline import Preprocessor


@pytest.fixture
def saved_learner(tmp_path):
    learner = Learner("slda").partial_fit(*create_blobs([0, 1]))
    learner.save(tmp_path / "model")
    return learner, tmp_path / "model"


@pytest.mark.parametrize("failing_call_index", range(5))
def test_failure_at_any_write_leaves_a_complete_model(
    saved_learner, failing_call_index, monkeypatch
):
    learner, directory = saved_learner
    learner.partial_fit(*create_blobs([2]))
    call_indices = iter(range(99))

    def wrap_operation(function):
        def call_or_fail(*arguments):
            if next(call_indices) == failing_call_index:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return call_or_fail

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", wrap_operation(os.fsync))
        patch.setattr(os, "replace", wrap_operation(os.replace))
        with pytest.raises(OSError, match="No space"):
            learner.save(directory)
    assert Learner.load(directory).classes_.tolist() == [0, 1]
    learner.save(directory)
    assert Learner.load(directory).classes_.tolist() == [0, 1, 2]
    assert len(list(directory.glob("weights-*"))) == 1


def test_second_writer_cannot_discard_the_first_writers_task(saved_learner):
    learner, directory = saved_learner
    other_learner = Learner.load(directory).partial_fit(*create_blobs([3]))
    learner.partial_fit(*create_blobs([2])).save(directory)
    with pytest.raises(UserError, match="is not an ancestor"):
        other_learner.save(directory)
    other_learner.save(directory, overwrite=True)
    assert Learner.load(directory).classes_.tolist() == [0, 1, 3]


def test_unrelated_directory_is_rejected_and_unchanged(saved_learner, tmp_path):
    learner, _ = saved_learner
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.txt").write_text("user data")
    for write in (learner.save, learner.export):
        with pytest.raises(UserError, match="new or empty"):
            write(tmp_path / "thesis")
    assert [path.name for path in (tmp_path / "thesis").iterdir()] == ["draft.txt"]


def test_newer_format_requires_an_upgrade(saved_learner):
    manifest = saved_learner[1] / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        Learner.load(saved_learner[1])


@pytest.mark.parametrize(
    ("pattern", "corrupt_file"),
    [
        ("model.json", lambda path: path.write_text("{")),
        ("model.json", lambda path: path.write_text('{"format_version": 1}')),
        ("weights-*", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("weights-*", Path.unlink),
        (
            "model.json",
            lambda path: path.write_text(path.read_text().replace('"shape": [', '"shape": [0,')),
        ),
    ],
)
def test_error_names_the_corrupt_file(saved_learner, pattern, corrupt_file):
    (path,) = saved_learner[1].glob(pattern)
    corrupt_file(path)
    with pytest.raises(UserError, match=f"{path.name} is corrupt"):
        Learner.load(saved_learner[1])


def test_tfsm_layer_serves_grayscale_images(digits, tmp_path):
    learner = Learner("slda").partial_fit(digits.train.x, digits.train.y)
    learner.export(tmp_path / "served")
    layer = keras.layers.TFSMLayer(str(tmp_path / "served"))
    np.testing.assert_array_equal(
        layer(np.float32(digits.test.x))["label"], learner.predict(digits.test.x)
    )


@pytest.mark.parametrize(
    "edit_config",
    [
        lambda config: config["labels"].pop(),
        lambda config: config["labels"].append(5),
        lambda config: config.update(shape=[5]),
        lambda config: config["inputs"].update(shape=[5]),
        lambda config: config.update(shape=[5], inputs=config["inputs"] | {"shape": [5]}),
        lambda config: config.update(capacity=1),
        lambda config: config["options"].update(shrinkage="much"),
        lambda config: config["tasks"][0].pop("revision"),
        lambda config: config["inputs"].update(columns={}),
        lambda config: config["inputs"].update(columns={"a": {"slots": 8}}, names=["a"]),
    ],
)
def test_inconsistent_manifest_is_reported_as_corrupt(saved_learner, edit_config):
    path = saved_learner[1] / "model.json"
    edit_config(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"model\.json is corrupt"):
        Learner.load(saved_learner[1])


def test_capacity_that_does_not_match_the_variables_is_reported_as_corrupt(tmp_path):
    """Only a method on TensorFlow pads its stored variables to `capacity` classes."""
    Learner("sft", hidden=(8,), iterations=5).fit(*create_blobs([0, 1])).save(tmp_path / "model")
    path = tmp_path / "model/model.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"capacity": 2 * config["capacity"]}))
    with pytest.raises(UserError, match=r"model\.json is corrupt"):
        Learner.load(tmp_path / "model")


def test_internal_error_in_loading_is_not_reported_as_corruption(saved_learner, monkeypatch):
    monkeypatch.setattr(Preprocessor, "from_config", lambda *_: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        Learner.load(saved_learner[1])


def learn_class(label, directory):
    x, y = create_blobs([label])
    np.savez(directory.parent / "data.npz", x=x, y=y)
    learn.main([f"--model_dir={directory}", f"--dataset={directory.parent / 'data.npz'}"])


def test_weights_without_a_manifest_are_not_deleted(saved_learner):
    (saved_learner[1] / "model.json").unlink()
    expected_paths = sorted(saved_learner[1].iterdir())
    with pytest.raises(UserError, match=r"model\.json is missing"):
        learn_class(2, saved_learner[1])
    assert sorted(saved_learner[1].iterdir()) == expected_paths


def test_symlinked_or_incomplete_export_is_refreshed(saved_learner, tmp_path):
    learner, directory = saved_learner
    learner.export(tmp_path / "live")
    (directory / "saved_model").symlink_to(tmp_path / "live")
    for _ in range(2):
        learn_class(2, directory)
        assert (directory / "saved_model").is_symlink()
        assert len(tf.saved_model.load(tmp_path / "live").classes()) == 3
        (tmp_path / "live/saved_model.pb").unlink()


def test_export_to_the_working_directory_is_rejected(saved_learner, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(UserError, match="Use a subdirectory"):
        saved_learner[0].export(".")


def test_extractor_that_cannot_be_loaded_is_not_saved(tmp_path):
    model = keras.Sequential([keras.Input((12,)), keras.layers.Lambda(lambda x: 2 * x)])
    with pytest.raises(UserError, match="Lambda"):
        Learner("slda", extractor=model).fit(*create_blobs([0, 1])).save(tmp_path / "model")
