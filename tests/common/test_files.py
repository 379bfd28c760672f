"""Renames and removals while another process has a file open, with simulated system errors."""

import errno
import os
import shutil

import pytest

from tfcl.common import files


def create_sharing_violation():
    error = PermissionError(errno.EACCES, "The file is being used by another process")
    error.winerror = 32
    return error


def fail_first_calls(monkeypatch, module, name, error, failure_count):
    """Returns the list to which each call's arguments are appended."""
    operation = getattr(module, name)
    calls = []

    def call_operation(*arguments, **options):
        calls.append(arguments)
        if len(calls) <= failure_count:
            raise error
        return operation(*arguments, **options)

    monkeypatch.setattr(module, name, call_operation)
    return calls


def test_a_write_waits_for_a_windows_reader_to_close_the_file(tmp_path, monkeypatch):
    files.write_text(path := tmp_path / "model.json", "old")
    fail_first_calls(monkeypatch, os, "replace", create_sharing_violation(), 3)
    files.write_text(path, "new")
    assert path.read_text() == "new"


def test_a_write_times_out_and_preserves_a_file_that_stays_open(tmp_path, monkeypatch):
    files.write_text(path := tmp_path / "model.json", "old")
    monkeypatch.setattr(files, "OPEN_FILE_TIMEOUT_SECONDS", 0.1)
    fail_first_calls(monkeypatch, os, "replace", create_sharing_violation(), 1000)
    with pytest.raises(OSError, match=r"may have it open.*model\.json"):
        files.write_text(path, "new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_other_errors_are_not_retried(tmp_path, monkeypatch):
    calls = fail_first_calls(monkeypatch, os, "replace", PermissionError(errno.EACCES, "Denied"), 1)
    with pytest.raises(PermissionError):
        files.write_text(tmp_path / "model.json", "new")
    assert len(calls) == 1


def test_a_directory_is_replaced_on_nfs_while_its_old_files_are_open(tmp_path, monkeypatch):
    (target := tmp_path / "export").mkdir()
    (target / "old").touch()
    monkeypatch.setattr(files, "_exchange_directories", lambda *_: False)
    fail_first_calls(monkeypatch, shutil, "rmtree", OSError(errno.EBUSY, "Busy"), 2)
    with files.write_atomically(target) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "new").touch()
    assert sorted(tmp_path.rglob("*")) == [target, target / "new"]


def test_list_entries_ignores_a_removed_file_that_nfs_keeps_open(tmp_path):
    (tmp_path / ".nfs000000000001").touch()
    assert files.list_entries(tmp_path) == []
