"""Saves and exports that are interrupted at every file system operation."""

import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import create_blobs
from tfcl import Learner
from tfcl.cli.commands import describe, edit, learn
from tfcl.common import files
from tfcl.serving import export
from tfcl.storage import export_metadata

FILE_OPERATIONS = [
    (os, "fsync"),
    (os, "replace"),
    (os, "rename"),
    (os, "unlink"),
    (files, "_exchange_directories"),
]


def interrupt_each_operation(write, directory, monkeypatch):
    """Interrupts `write(directory)` at each operation in turn.

    Yields:
        For each operation, "killed" with a copy of `directory` from before any cleanup, and then
        "interrupted" with `directory` after the `KeyboardInterrupt` has propagated.
    """
    initial_copy = shutil.copytree(directory.parent, directory.parent.with_name("start"))
    for step in itertools.count():
        shutil.rmtree(directory.parent)
        shutil.copytree(initial_copy, directory.parent)
        killed_copy = directory.parent.with_name(f"killed {step}")
        call_indices = itertools.count()

        def wrap_operation(function, step=step, call_indices=call_indices, killed_copy=killed_copy):
            def call_or_interrupt(*arguments, **options):
                if next(call_indices) == step:
                    shutil.copytree(directory.parent, killed_copy)  # The state after SIGKILL.
                    raise KeyboardInterrupt
                return function(*arguments, **options)

            return call_or_interrupt

        with monkeypatch.context() as patch:
            for module, name in FILE_OPERATIONS:
                patch.setattr(module, name, wrap_operation(getattr(module, name)))
            try:
                write(directory)
            except KeyboardInterrupt:
                pass
            else:
                assert step > 5
                return
        yield "killed", killed_copy / directory.name
        yield "interrupted", directory


@pytest.fixture
def learner():
    return Learner("slda").partial_fit(*create_blobs([0, 1]))


def test_interrupted_first_save_can_be_repeated(learner, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    for _, directory in interrupt_each_operation(
        learner.save, tmp_path / "work/model", monkeypatch
    ):
        learner.save(directory)
        assert Learner.load(directory).classes_.tolist() == [0, 1]


def test_interrupted_save_leaves_the_old_or_the_new_model(learner, tmp_path, monkeypatch):
    learner.save(tmp_path / "work/model")
    learner.partial_fit(*create_blobs([2]))
    for _, directory in interrupt_each_operation(
        learner.save, tmp_path / "work/model", monkeypatch
    ):
        assert len(Learner.load(directory).classes_) in (2, 3)
        learner.save(directory)
        assert len(Learner.load(directory).classes_) == 3


@pytest.mark.parametrize("can_exchange", [True, False])
def test_interrupted_export_leaves_the_old_or_the_new_export(
    can_exchange, learner, tmp_path, monkeypatch
):
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange_directories", lambda *_: False)
    learner.export(tmp_path / "work/served")
    (tmp_path / "work/served/notes").write_text("user data")
    learner.partial_fit(*create_blobs([2]))
    for interruption, directory in interrupt_each_operation(
        learner.export, tmp_path / "work/served", monkeypatch
    ):
        if interruption == "killed" and not can_exchange and not directory.exists():
            learner.export(directory)  # It first restores the old export.
        assert len(tf.saved_model.load(directory).classes()) in (2, 3)
        assert (directory / "notes").read_text() == "user data"


@pytest.mark.parametrize("flag", ["--forget=secret", "--undo", "--relabel=secret:known"])
def test_next_command_makes_the_model_and_its_export_agree(flag, tmp_path, monkeypatch):
    def write_stub_export(model, path):
        """Has the files of a SavedModel, since tracing one at each step would take minutes."""
        with files.write_atomically(path) as new_path:
            (new_path / "variables").mkdir(parents=True)
            for name in ("variables/variables.index", "variables/variables.data-00000-of-00001"):
                (new_path / name).touch()
            (new_path / "saved_model.pb").write_text(" ".join(model.labels.classes))
            metadata = {
                "format_version": export_metadata.FORMAT_VERSION,
                "revision": model.revision,
            }
            files.write_json(new_path / export_metadata.METADATA_PATH, metadata)

    monkeypatch.setattr(export, "export_model", write_stub_export)
    for labels in (["a", "b"], ["secret"]):
        np.savez(tmp_path / "task.npz", **dict(zip("xy", create_blobs(labels), strict=True)))
        learn.main(
            [
                f"--model_dir={tmp_path / 'work/model'}",
                f"--dataset={tmp_path / 'task.npz'}",
                "--method=ncm",
            ]
        )

    for _, directory in interrupt_each_operation(
        lambda directory: edit.main([f"--model_dir={directory}", flag]),
        tmp_path / "work/model",
        monkeypatch,
    ):
        classes = Learner.load(directory).classes_.tolist()
        if "forget" in flag and "secret" not in classes:
            assert "secret" not in (directory / "saved_model/saved_model.pb").read_text()
        describe.main([f"--model_dir={directory}"])
        assert (directory / "saved_model/saved_model.pb").read_text().split() == classes
        if "forget" in flag and "secret" not in classes:
            assert len(list(directory.glob("*weights-*"))) == 1


def test_save_refreshes_the_export(learner, tmp_path):
    learner.save(tmp_path / "model")
    learner.export(tmp_path / "model/saved_model")
    learner.relabel({0: 7}).save(tmp_path / "model")
    assert tf.saved_model.load(tmp_path / "model/saved_model").classes().numpy().tolist() == [1, 7]
