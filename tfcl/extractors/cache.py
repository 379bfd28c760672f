"""The feature cache: one directory per key, with four .npy files and their extractor."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfcl.common import files
from tfcl.common.errors import UserError
from tfcl.common.progress import logger
from tfcl.data.dataset import Dataset, Labelled
from tfcl.data.labels import Classes, Label
from tfcl.data.readers.local import read_dataset
from tfcl.data.splits import format_split, resolve_split
from tfcl.extractors.extractor import Extractor
from tfcl.extractors.factory import create_extractor
from tfcl.extractors.keras_files import load_keras_file, save_keras_file
from tfcl.extractors.options import CONTRASTIVE_EXTRACTORS, ExtractorOptions

FORMAT_VERSION = 1
_MANIFEST_FILENAME = "features.json"
_EXTRACTOR_FILENAME = "extractor.keras"
# Other options enter a key only if they are not the default, so a new option changes no key.
_REQUIRED_KEY_OPTIONS = (
    *("extractor", "extractor_epochs", "extractor_seed", "extractor_classes", "extractor_pool"),
    "image_size",
)


def ensure_cached_features(
    pretraining_set: Labelled,
    dataset: Dataset,
    options: ExtractorOptions,
    data_dir: Path,
    slow_hint: str = "",
) -> Path:
    """Returns the cache directory with the features of `dataset`, and creates it if necessary.

    One process creates it while any others wait for its lock.

    Args:
        pretraining_set: The samples to pre-train the extractor on.
        dataset: The samples to extract features from.
        options: The extractor's options.
        data_dir: The root of the cache.
        slow_hint: Is logged if pre-training will take more than an hour.
    """
    digests = [
        _compute_ordered_digest(subset)
        for subset in (pretraining_set, dataset.train, dataset.test)
        if subset
    ]
    if options.extractor_classes and options.is_trained:
        options = _resolve_cached_classes(
            options, np.unique(pretraining_set.y).tolist(), digests, data_dir
        )
    directory = data_dir / "features" / _compute_cache_key(options, digests)
    with files.lock_directory(directory):
        if not (directory / _MANIFEST_FILENAME).exists():
            extractor = _ensure_cached_extractor(
                options, pretraining_set, digests[0], data_dir, slow_hint
            )
            _write_features(directory, extractor, dataset)
            manifest = {
                "format_version": FORMAT_VERSION,
                "source": dataset.source,
                "shape": extractor.shape,
                "revision": extractor.revision,
            }
            files.write_json(directory / _MANIFEST_FILENAME, manifest | _serialize_options(options))
    logger.info("Features are cached in %s.", directory)
    return directory


def _resolve_cached_classes(
    options: ExtractorOptions, labels: list[Label], digests: list[str], data_dir: Path
) -> ExtractorOptions:
    """Returns `options` with an equivalent `extractor_classes` string that is already cached.

    A key contains that string, so an equivalent one would otherwise repeat the pre-training. If
    none is cached, the string is the canonical one.
    """

    def parse_classes(text: str) -> Classes:
        return tuple(sorted(sum(resolve_split(text, labels, "--extractor_classes"), ())))

    def is_cached(candidate: ExtractorOptions) -> bool:
        features_key = _compute_cache_key(candidate, digests)
        pretraining_key = _compute_cache_key(candidate.pretraining_options, digests[:1])
        paths = (data_dir / "features" / features_key, data_dir / "pretraining" / pretraining_key)
        return any(path.exists() for path in paths)

    original_text = str(options.extractor_classes)
    classes = parse_classes(original_text)
    texts = [format_split(classes, labels), original_text]
    range_text = f"0-{len(classes) - 1}"
    with contextlib.suppress(UserError):  # Labels need not start at 0.
        if parse_classes(range_text) == classes:
            texts.append(range_text)
    candidates = [dataclasses.replace(options, extractor_classes=text) for text in texts]
    return next(filter(is_cached, candidates), candidates[0])


def ensure_cached_view(
    directory: Path, identity: bytes, extract: Callable[[], np.ndarray]
) -> np.ndarray:
    """Returns the features of transformed samples, from the cache if possible.

    Args:
        directory: The result of `ensure_cached_features`, which identifies the extractor.
        identity: Identifies the samples and their transformation.
        extract: Computes the features on a cache miss.
    """
    views_directory = directory.parents[1] / "views" / directory.name
    path = views_directory / f"{hashlib.sha256(identity).hexdigest()[:20]}.npy"
    with files.lock_directory(views_directory):
        if not path.exists():
            with files.write_atomically(path) as temporary_path:
                np.save(temporary_path, extract())
    return np.load(path)


def _ensure_cached_extractor(
    options: ExtractorOptions, data: Labelled, digest: str, data_dir: Path, slow_hint: str
) -> Extractor:
    """Creates the extractor. Its checkpoint is cached, for reuse with other feature options."""
    if not options.needs_pretraining:
        return create_extractor(options, data)
    directory = data_dir / "pretraining" / _compute_cache_key(options.pretraining_options, [digest])
    with files.lock_directory(directory):
        return create_extractor(options, data, directory / "checkpoint.npz", slow_hint=slow_hint)


def _serialize_options(options: ExtractorOptions) -> dict[str, Any]:
    epochs = {"extractor_epochs": options.epochs} if options.is_trained else {}
    return options.to_dict() | epochs


def _compute_cache_key(options: ExtractorOptions, digests: list[str]) -> str:
    key_names = {*_REQUIRED_KEY_OPTIONS, *options.get_non_defaults()}
    identity = {
        name: value for name, value in _serialize_options(options).items() if name in key_names
    }
    identity["data"] = digests
    identity["extractor"] = options.compute_file_digest() or options.extractor
    return hashlib.sha256(json.dumps([FORMAT_VERSION, identity]).encode()).hexdigest()[:20]


def read_features(directory: Path) -> tuple[Dataset, Extractor]:
    manifest = files.read_json(directory / _MANIFEST_FILENAME, FORMAT_VERSION)
    model_path = directory / _EXTRACTOR_FILENAME
    extractor = Extractor(
        load_keras_file(model_path),
        tuple(manifest["shape"]),
        manifest["extractor"],
        model_path,
        manifest.get("revision", ""),
    )
    return dataclasses.replace(read_dataset(directory), source=manifest["source"]), extractor


def split_pretraining_set(dataset: Dataset, options: ExtractorOptions) -> tuple[Labelled, Dataset]:
    """Returns the pre-training set and the tasks' dataset. For SupCon they are disjoint."""
    if options.extractor not in CONTRASTIVE_EXTRACTORS:
        return dataset.train, dataset
    if dataset.extra:
        return dataset.extra, dataset
    logger.info(
        "There is no `extra` split: half of the training set pre-trains SupCon, and the tasks use "
        "the other half."
    )
    task_set, pretraining_set = dataset.train.split_by_fraction(0.5)
    return pretraining_set, dataclasses.replace(dataset, train=task_set)


def _compute_ordered_digest(subset: Labelled) -> str:
    """Returns a digest that also covers the order of the labels, on which seeded runs depend."""
    return subset.compute_fingerprint() + hashlib.sha256(subset.y.tobytes()).hexdigest()


def _write_features(directory: Path, extractor: Extractor, dataset: Dataset) -> None:
    with files.write_atomically(directory / _EXTRACTOR_FILENAME) as temporary_path:
        save_keras_file(extractor.model, temporary_path)
    for name, subset in (("train", dataset.train), ("test", dataset.test)):
        if subset:
            for prefix, values in (("x", subset.x.compute_features(extractor)), ("y", subset.y)):
                with files.write_atomically(directory / f"{prefix}_{name}.npy") as temporary_path:
                    np.save(temporary_path, values)
