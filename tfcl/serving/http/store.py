"""The served model, kept equal to its directory's."""

import collections
import dataclasses
import hashlib
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tfcl.common import files
from tfcl.common.batching import prefer_small_batches
from tfcl.common.errors import UserError, format_list
from tfcl.data.dataset import Labelled
from tfcl.data.labels import Similar
from tfcl.model import identity, persistence, updating
from tfcl.model.model import Model
from tfcl.model.removal import can_remove_samples, remove_samples
from tfcl.serving.consistency import is_export_stale
from tfcl.storage import manifest

MAX_REMEMBERED_KEYS = 10_000
EXPORT_IDLE_SECONDS = 30
MAX_EXPORT_DELAY_SECONDS = 600


class Update(NamedTuple):
    """A request to learn or remove samples.

    Attributes:
        key: The client's Idempotency-Key, or empty.
    """

    operation: Literal["learn", "remove"]
    data: Labelled
    similar_labels: Similar | None
    key: str


class KeyReusedError(UserError):
    pass


class ModelStore:
    """Loads, updates and saves a model. Its methods block, and run one at a time.

    Args:
        directory: A model's directory.
        plugins: Those that another process needs to load the model.

    Attributes:
        model: The latest revision that is on disk. Reading it never waits.
    """

    def __init__(self, directory: Path, plugins: Sequence[str] = ()) -> None:
        self.directory = directory
        self._plugins = plugins
        self._lock = threading.Lock()
        self._extractors: dict[str, Any] = {}
        # By key's hash: the request's digest and the revision. A digest on disk could be guessed.
        self._responses: collections.OrderedDict[int, tuple[bytes, str]] = collections.OrderedDict()
        self._stamp: tuple[int, ...] = ()
        self._load_if_changed(is_forced=True)
        self._last_update_time = -float("inf")
        self._stale_since = time.monotonic() if is_export_stale(directory) else None

    def follow_directory(self) -> None:
        """Loads a revision that another process has written."""
        with self._lock:
            self._load_if_changed()

    def _load_if_changed(self, is_forced: bool = False) -> None:
        if (stamp := self._read_stamp()) != self._stamp or is_forced:
            self._publish(persistence.load_model(self.directory, extractor_cache=self._extractors))
            self._stamp = stamp

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            status = (self.directory / manifest.FILE_NAME).stat()
        except FileNotFoundError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _publish(self, model: Model) -> None:
        """Derives the scorer first, so that no prediction has to."""
        model.predictor.compute_method_outputs(np.zeros((1, model.method.size), np.float32), True)
        self.model = model
        self._is_current = True

    def prepare_for_updates(self) -> None:
        """Divides a large model's weights into chunks, so that the first update is quick too."""
        with self._lock, files.lock_directory(self.directory):
            self._load_if_changed()
            persistence.convert_to_chunks(self.model, self.directory)
            self._stamp = self._read_stamp()

    def apply_update(self, update: Update) -> str:
        """Returns the revision that includes `update`, once it is on disk."""
        with self._lock, files.lock_directory(self.directory), prefer_small_batches():
            try:
                self._load_if_changed(is_forced=not self._is_current)
            except UserError as error:  # It is not the client's fault.
                raise OSError(str(error)) from error
            old_model = self.model
            key_hash = int.from_bytes(hashlib.sha256(update.key.encode()).digest()[:8])
            digest = _compute_digest(update) if update.key else b""
            if update.key and np.uint64(key_hash) in old_model.request_hashes:
                old_digest, revision = self._responses.get(key_hash, (digest, old_model.revision))
                if old_digest != digest:
                    raise KeyReusedError("Idempotency-Key was used for another request.")
                return revision

            # A network is updated in place, so after a failure only the directory has the old one.
            self._is_current = not old_model.settings.options.requires_tensorflow
            model = _update_model(old_model, update)
            hashes = np.append(
                model.request_hashes, np.array([key_hash] * bool(update.key), np.uint64)
            )
            model = dataclasses.replace(
                model, history=model.history.compact(), request_hashes=hashes[-MAX_REMEMBERED_KEYS:]
            )
            persistence.save_model(
                model, self.directory, parent_revision=old_model.revision, is_chunked=True
            )
            self._publish(model)
            self._stamp = self._read_stamp()
            self._last_update_time = time.monotonic()
            self._stale_since = self._stale_since or self._last_update_time
            self._responses[key_hash] = (digest, model.revision)
            if len(self._responses) > MAX_REMEMBERED_KEYS:
                self._responses.popitem(last=False)
            return model.revision

    def refresh_export(self, is_urgent: bool = False) -> None:
        """Rewrites a stale export if updates have paused, or if it has been stale for long."""
        now = time.monotonic()
        if self._stale_since is not None and (
            is_urgent
            or now - self._last_update_time > EXPORT_IDLE_SECONDS
            or now - self._stale_since > MAX_EXPORT_DELAY_SECONDS
        ):
            with self._lock:
                self._stale_since = None
                # Every command repairs the export. Tracing it here would never free its memory.
                flags = [f"--model_dir={self.directory}", f"--plugins={','.join(self._plugins)}"]
                command = [sys.executable, "-m", "tfcl.describe", *flags]
                if is_export_stale(self.directory):
                    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


def _update_model(model: Model, update: Update) -> Model:
    data = update.data
    if update.operation == "remove":
        return remove_samples(
            model, data[~identity.find_repeated_samples(data)], update.similar_labels
        )
    stale = data[:0]
    if data.identity_hashes is not None:  # An image or an id counts once.
        resolved, data, stale, _ = updating.select_samples(model, data, update.similar_labels, "")
        moved_rows, _ = identity.find_moved_samples(model, resolved)
        if len(moved_rows) and not (data.ids is None and can_remove_samples(model)):
            names = format_list(resolved.get_names(moved_rows))
            raise UserError(f"Learned before under another label: {names}. Remove them first.")
    if len(data):
        model = model.fit_task(data, similar_labels=update.similar_labels)
        model = dataclasses.replace(model, history=model.history.mark_last_task_as_served())
    return remove_samples(model, stale, "distinct") if len(stale) else model


def _compute_digest(update: Update) -> bytes:
    parts = (update.operation, update.data.x.compute_hashes().tolist(), update.data.y.tolist())
    return hashlib.sha256(ascii(parts).encode()).digest()[:8]
