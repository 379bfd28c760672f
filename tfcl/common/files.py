"""Atomic writes, directory locks and versioned JSON files."""

import contextlib
import ctypes
import errno
import filecmp
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from tfcl.common.errors import UserError
from tfcl.common.progress import logger

TEMPORARY_PREFIX = ".tfcl-"
_AT_FDCWD = -100  # From <linux/fcntl.h>.
_RENAME_EXCHANGE = 2  # From <linux/fs.h>.
OPEN_FILE_TIMEOUT_SECONDS = 10.0
_RETRY_INTERVAL_SECONDS = 0.05
_WINDOWS_OPEN_FILE_ERRORS = (5, 32)  # ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION.
_NFS_OPEN_FILE_ERRORS = (errno.EBUSY, errno.ENOTEMPTY)


@contextlib.contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, which replaces `target` on success.

    If the context raises, `target` is unchanged. If `target` is a symbolic link, the path that it
    resolves to is replaced.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path, backup_path = get_temporary_paths(target)

    def clean_up_paths() -> None:
        if backup_path.exists() and not target.exists():  # Interrupted between the renames below.
            replace(backup_path, target)
        remove(temporary_path, backup_path)

    clean_up_paths()
    try:
        yield temporary_path
        for path in [temporary_path, *temporary_path.rglob("*")]:
            if path.is_file() and not path.is_symlink() and os.access(path, os.W_OK):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if not target.is_dir():
            replace(temporary_path, target)
        elif not _exchange_directories(temporary_path, target):  # A rename cannot replace it.
            replace(target, backup_path)
            replace(temporary_path, target)
    finally:
        clean_up_paths()


def sync_directory(directory: Path) -> None:
    """Makes the renames in `directory` survive a power failure. Windows has no such call."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def get_temporary_paths(target: Path) -> tuple[Path, Path]:
    """Returns where `write_atomically` puts the new version of `target`, and the old one."""
    new, old = (
        target.with_name(f"{TEMPORARY_PREFIX}{age}-{target.name}") for age in ("new", "old")
    )
    return new, old


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swaps two directories atomically. Returns False if the OS or the file system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second))
    return rename is not None and rename(*arguments, _RENAME_EXCHANGE) == 0


def deduplicate_file(file: Path, candidates: Iterable[Path]) -> None:
    """Replaces `file` with a hard link to the first candidate of equal owner and content."""
    for candidate in candidates:
        with contextlib.suppress(OSError):  # The candidate is missing or cannot be linked.
            has_same_owner = candidate.stat().st_uid == file.stat().st_uid
            if (
                has_same_owner
                and not candidate.samefile(file)
                and filecmp.cmp(candidate, file, shallow=False)
            ):
                with write_atomically(file) as temporary_path:
                    temporary_path.hardlink_to(candidate.resolve())
                return


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            _retry_while_open(shutil.rmtree, path)
        else:
            _retry_while_open(Path.unlink, path, missing_ok=True)


def replace(source: Path, target: Path) -> None:
    """Renames `source` to `target`, replacing a file of that name."""
    _retry_while_open(os.replace, source, target)


def _retry_while_open(operation: Callable[..., object], *paths: Path, **options: bool) -> None:
    """Retries a rename or removal that fails because another process has a file open.

    Windows rejects both. NFS keeps a removed file as `.nfs…` until it is closed, so its directory
    cannot be removed. After `OPEN_FILE_TIMEOUT_SECONDS` the `OSError` is raised.
    """
    deadline = time.monotonic() + OPEN_FILE_TIMEOUT_SECONDS
    while True:
        try:
            operation(*paths, **options)
            return
        except OSError as error:
            is_open = (
                getattr(error, "winerror", None) in _WINDOWS_OPEN_FILE_ERRORS
                or error.errno in _NFS_OPEN_FILE_ERRORS
            )
            if not is_open:
                raise
            if time.monotonic() >= deadline:
                message = f"{error.strerror}; another program may have it open"
                raise OSError(error.errno, message, str(paths[-1])) from error
        time.sleep(_RETRY_INTERVAL_SECONDS)


def list_entries(directory: Path) -> list[Path]:
    """Returns the sorted entries of an output directory, except locks and temporary files."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file, but a directory is required. Use another path.")
    ignored_prefixes = (TEMPORARY_PREFIX, ".DS_Store", ".nfs")
    return sorted(
        path for path in directory.glob("*") if not path.name.startswith(ignored_prefixes)
    )


@contextlib.contextmanager
def lock_directory(directory: Path, wait: bool = True) -> Iterator[None]:
    """Acquires the exclusive, re-entrant write lock of `directory`.

    If another writer has it, this blocks or, unless `wait`, raises `TimeoutError`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory.resolve() / f"{TEMPORARY_PREFIX}lock", is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        if not wait:
            raise
        logger.info("Waiting for another process that writes to %s.", directory)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path, max_version: int) -> dict[str, Any]:
    """Returns a JSON object after checking that its `format_version` is in [1, `max_version`]."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format_version"] = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise create_corruption_error(path, error) from error
    if version < 1:
        raise create_corruption_error(path, f"format_version must be at least 1, but is {version}")
    if version > max_version:
        raise UserError(
            f"{path} has format version {version}, but this release reads up to version "
            f"{max_version}. Upgrade tfcl."
        )
    return content


def create_corruption_error(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is corrupt or was not written by tfcl ({cause}). Restore it from a backup."
    )
