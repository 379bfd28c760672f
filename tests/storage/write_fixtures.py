"""Writes models, a run and features in the current format, with their predictions.

Run it once per released format, from a checkout of the release, and commit its output:

    python -m tests.storage.write_fixtures tests/storage/format_N
"""

import contextlib
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd

from tests.helpers import SMALL_OPTIONS, create_blobs
from tests.storage.fixture_data import (
    create_images,
    create_table,
    create_texts,
    register_plugin,
)
from tfcl import Learner
from tfcl.cli.commands import edit, extract, learn, main
from tfcl.methods import METHODS


def write_methods(directory):
    """Yields each method's predictions as saved, and after loading and one more task."""
    x = create_blobs("abcd", samples=3, seed=1)[0]
    register_plugin()
    for name in list(METHODS):
        learner = Learner(name, **SMALL_OPTIONS.get(name, {}))
        for labels in ["abc"] if name == "joint" else ["bc", "a"]:
            learner.partial_fit(*create_blobs(labels))
        learner.save(directory / name)
        yield name, learner.predict_proba(x)
        if name != "joint":
            learner = Learner.load(directory / name).partial_fit(*create_blobs("d"))
            yield f"{name}.continued", learner.predict_proba(x)


def write_tables(directory):
    for method in ("mixture", "slda", "sft"):
        learner = Learner(method, **SMALL_OPTIONS.get(method, {}))
        learner.partial_fit(*create_table([0, 1])).partial_fit(*create_table([1, 2], seed=1))
        learner.save(directory / f"table_{method}")
        yield f"table_{method}", learner.predict_proba(create_table([0, 1, 2], 5, seed=2)[0])


def write_images(directory):
    network = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Conv2D(6, 3, strides=2, activation="relu"),
        ]
    )
    learners = {
        "images": Learner(rank=4),
        "extractor_keras": Learner(extractor=network, rank=4),
        "extractor_patches": Learner("ncm", extractor="patches"),
    }
    for name, learner in learners.items():
        learner.partial_fit(*create_images([0, 1])).partial_fit(*create_images([2]))
        learner.save(directory / name)
        yield name, learner.predict_proba(create_images([0, 1, 2], "test")[0][::9])


def write_texts(directory, temporary_directory):
    from tests.extractors.test_presets import sentence_encoder

    encoder = Path(sentence_encoder.__wrapped__(temporary_directory))
    texts, labels = create_texts()
    learner = Learner(extractor=encoder.name).fit(texts, labels)
    learner.save(directory / "texts")
    yield "texts", learner.predict_proba(texts)


def write_labels(directory):
    """Writes a model with Boolean labels, and one with a declared class that has no samples."""
    x, y = create_blobs([0, 1])
    for name, learner in {
        "boolean_labels": Learner().fit(x, y == 1),
        "declared_class": Learner().partial_fit(x, y, classes=[0, 1, 7]),
    }.items():
        learner.save(directory / name)
        yield name, learner.predict_proba(x[::8])


def write_edited_model(directory):
    """Writes a model from CSV files through the commands, with an export and an undoable edit."""
    model_flag = f"--model_dir={directory / 'edited'}"
    for index, labels in enumerate(([0, 1], [1, 2])):
        frame, y = create_table(labels, seed=index)
        frame.assign(plan=pd.Series(y).map("plan {}".format)).to_csv(f"{index}.csv", index=False)
        learn.main([model_flag, f"--dataset={index}.csv", "--label_column=plan"])
    frame = create_table([0, 1, 2], 5, seed=2)[0]
    yield "edited.undone", Learner.load(directory / "edited").predict_proba(frame)
    edit.main([model_flag, "--relabel=plan 2:plan 1"])
    yield "edited", Learner.load(directory / "edited").predict_proba(frame)


def write_run(directory):
    flags = ["--dataset=digits", "--method=mixture", "--mixture_rank=4", "--split=0-1/2"]
    main.main([*flags, "--data_dir=/data", "--output_dir=run"])  # Only recorded, in flags.cfg.
    shutil.copytree("run", directory / "run")
    yield "run", Learner.load("run").predict_proba(create_images([0, 1, 2], "test")[0][::9])


def write_features(directory):
    x, y = create_images([0, 1])
    np.savez("images.npz", x_train=x[::20], y_train=y[::20], x_test=x[1::40], y_test=y[1::40])
    flags = ["--dataset=images.npz", "--extractor=patches", "--data_dir=cache"]
    extract.main([*flags, f"--output_dir={directory / 'features'}"])


def write_fixtures(directory):
    keras.utils.set_random_seed(0)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        predictions = dict(
            itertools.chain(
                write_methods(directory),
                write_tables(directory),
                write_images(directory),
                write_texts(directory, Path(temporary_directory)),
                write_labels(directory),
                write_edited_model(directory),
                write_run(directory),
            )
        )
        write_features(directory)
    np.savez_compressed(directory / "expected.npz", **predictions)
    for lock_file in directory.rglob(".tfcl-lock"):
        lock_file.unlink()


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).absolute())
