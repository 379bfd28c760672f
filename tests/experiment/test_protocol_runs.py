"""End-to-end runs under each protocol."""

import dataclasses
import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfcl
from tests.helpers import SMALL_OPTIONS, create_blobs, create_task
from tfcl import Learner
from tfcl.cli.commands import main
from tfcl.cli.flags import EXPERIMENT_OPTION_GROUPS, parse_flags
from tfcl.common import files
from tfcl.data.conversion import convert_samples
from tfcl.data.dataset import Labelled
from tfcl.experiment.plan import create_plan, hold_out_test_set
from tfcl.experiment.run_directory import RunDirectory
from tfcl.methods import METHODS
from tfcl.methods.base import Method, Report
from tfcl.methods.closed_form.ncm import NearestClassMean
from tfcl.methods.scenarios import TrainingSet, compute_current_fraction
from tfcl.model.model import Model
from tfcl.model.settings import Settings

CLOSED_FORM_METHODS = ("mixture", "ncm", "slda", "fecam", "ranpac")


def run_experiment(directory, *flags):
    main.main(["--dataset=digits", *flags, f"--output_dir={directory}"])
    return json.loads((directory / "results.json").read_text())


def fit_stream(settings, *intervals):
    model, _ = Model.create_unfitted(settings, intervals[0])
    for interval in intervals:
        model = model.fit_task(interval, stream_batch_size=10)
    return model


def test_metrics_match_predictions_of_the_saved_model(digits, tmp_path):
    results = run_experiment(
        tmp_path, "--method=ncm", "--split=B4-Inc3", "--class_order=7", "--shots=2"
    )
    order = np.random.RandomState(7).permutation(10)
    tasks = np.split(order, [4, 7])
    assert [task["tested_classes"] for task in results["tasks"]] == [
        task.tolist() for task in tasks
    ]
    assert [task["samples"] for task in results["tasks"]][1:] == [6, 6]

    x = digits.test.x
    y = digits.test.y
    probabilities = Learner.load(tmp_path).predict_proba(x)
    is_correct = probabilities.argmax(axis=1) == y
    is_base = np.isin(y, tasks[0])
    task_masks = np.array(
        [np.isin(range(10), next(task for task in tasks if label in task)) for label in y]
    )
    expected = {
        "base_accuracy": is_correct[is_base].mean(),
        "novel_accuracy": is_correct[~is_base].mean(),
        "class_accuracy": np.mean([is_correct[y == label].mean() for label in range(10)]),
        "task_incremental_accuracy": np.mean((probabilities * task_masks).argmax(axis=1) == y),
    }
    assert {name: results[name] for name in expected} == pytest.approx(expected)
    assert "anytime_accuracy" not in results


def test_stream_passes_each_sample_to_a_plugin_once(digits, tmp_path, monkeypatch):
    mini_batches = []

    class Spy(Method):
        def build(self):
            pass

        def learn(self, task):
            mini_batches.append(task)
            return Report(steps=1)

        def logits(self, x):
            return tf.zeros((tf.shape(x)[0], self.capacity))

    monkeypatch.setitem(METHODS, "spy", None)
    tfcl.register("spy", Spy)
    results = run_experiment(
        tmp_path, "--method=spy", "--split=B0-Inc5", "--stream=10", "--blur=0.2"
    )
    received_x = np.concatenate([mini_batch.x for mini_batch in mini_batches])
    assert sorted(map(bytes, received_x)) == sorted(map(bytes, np.float32(digits.train.x / 16)))
    # Only a task's last mini-batch may be shorter.
    assert sum(len(mini_batch.y) != 10 for mini_batch in mini_batches) <= 2
    assert [mini_batch.index for mini_batch in mini_batches] == list(range(len(mini_batches)))
    for previous, mini_batch in itertools.pairwise(mini_batches):
        assert mini_batch.old_class_count == previous.class_count
        assert set(range(mini_batch.old_class_count, mini_batch.class_count)) <= set(mini_batch.y)
    assert sum(task["steps"] for task in results["tasks"]) == len(mini_batches)
    assert len(results["tasks"][0]["classes"]) == 10
    assert results["anytime_curve"][-1] == [len(digits.train), results["final_accuracy"]]


def test_interrupted_stream_resumes_to_the_same_results(tmp_path, monkeypatch):
    flags = ["--split=B0-Inc5", "--stream=50", "--imbalance=5"]
    uninterrupted = run_experiment(tmp_path / "uninterrupted", *flags)
    write_progress = RunDirectory.write_progress

    def interrupt_after_first_stage(directory, stages):
        if stages:
            raise KeyboardInterrupt
        write_progress(directory, stages)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "write_progress", interrupt_after_first_stage)
        run_experiment(tmp_path / "interrupted", *flags)
    resumed = run_experiment(tmp_path / "interrupted", *flags)
    assert 0.7 < uninterrupted["anytime_accuracy"] < 1
    for name in ("anytime_curve", "accuracy_matrix"):
        assert resumed[name] == uninterrupted[name]


@pytest.mark.parametrize("name", METHODS)
def test_every_method_learns_a_stream_in_one_step_per_mini_batch(name, rng):
    batch_count = 120 if name in ("ar", "dgr") else 30  # Their generators converge slowly.
    x, y = create_blobs(range(3), samples=batch_count * 10 // 3)
    order = rng.permutation(len(y))
    settings = Settings.from_keywords({"method": name, **SMALL_OPTIONS.get(name, {})})
    model = fit_stream(settings, Labelled(convert_samples(x[order]), y[order]))
    (task,) = model.history.tasks
    expected_step_count = batch_count * (2 if name == "dgr" else 1)
    assert name in CLOSED_FORM_METHODS or task.step_count == expected_step_count
    assert np.mean(model.predictor.predict(convert_samples(x))["label"] == y) > 0.6


@pytest.mark.parametrize(("name", "option"), [("si", "strength"), ("lwf", "distillation")])
def test_regularization_affects_weights_in_a_stream(name, option):
    x, y = create_blobs(range(2))
    intervals = [Labelled(convert_samples(x), labels) for labels in (y, 1 - y)]
    kernels = [
        fit_stream(
            Settings.from_keywords({"method": name, option: value, **SMALL_OPTIONS[name]}),
            *intervals,
        )
        .method.network.layers[0]
        .kernel.numpy()
        for value in (0, 100)
    ]
    assert np.abs(kernels[0] - kernels[1]).max() > 0.01


def test_stream_batches_are_in_order_and_the_last_is_padded():
    task = dataclasses.replace(create_task(np.zeros((7, 1)), range(7)), stream=3)
    batches = TrainingSet.from_task(task, 100).create_batches().take(3)
    assert batches[1].numpy().tolist() == [[0, 1, 2], [3, 4, 5], [6, 6, 6]]


def test_streamed_table_encoder_is_fitted_on_the_whole_first_task(tmp_path):
    rows = [f"{row % 2},{row % 2 + row / 1000},{'red' * (row == 70)}" for row in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["kind,size,colour", *rows]))
    flags = [f"--dataset={tmp_path / 't.csv'}", "--label_column=kind", "--split=joint"]
    assert (
        run_experiment(tmp_path / "run", *flags, "--stream=10", "--method=slda")["final_accuracy"]
        == 1
    )


@pytest.mark.parametrize("method", ["mixture", "joint"])
def test_permuted_domains_use_all_samples_and_are_learned(method, digits, tmp_path):
    joint_flags = ["--joint_convolutional=false", "--joint_epochs=5", "--joint_learning_rate=1e-3"]
    flags = [f"--method={method}", "--domains=permuted:3", *joint_flags * (method == "joint")]
    results = run_experiment(tmp_path, *flags)
    assert results["data"]["train_samples"] == 3 * len(digits.train)
    assert results["data"]["test_samples"] == 3 * len(digits.test)
    assert len(results["tasks"]) == (1 if method == "joint" else 3)
    assert min(results["base_accuracy"], results["novel_accuracy"]) > 0.85


def test_views_are_extracted_once_and_extractor_files_are_deduplicated(digits, tmp_path):
    layers = [keras.Input((8, 8, 1)), keras.layers.Flatten()]
    layers += [keras.layers.Dense(32, "relu") for _ in range(6)]
    keras.Sequential(layers).save(tmp_path / "extractor.keras")
    flags = [f"--extractor={tmp_path / 'extractor.keras'}", "--split=0-4/5-9", "--views=2"]
    directories = [tmp_path / "runs" / method for method in ("ncm", "slda")]
    for directory in directories:
        first, later = run_experiment(directory, f"--method={directory.name}", *flags)["tasks"]
        assert first["samples"] == np.sum(digits.train.y < 5)
        assert later["samples"] == 3 * np.sum(digits.train.y >= 5)
    assert len(list((tmp_path / "cache" / "views").glob("*/*.npy"))) == 2
    for pattern in ("model/extractor-*", "saved_model/variables/variables.data-00000-*"):
        first_path, second_path = (next(directory.glob(pattern)) for directory in directories)
        assert first_path.samefile(second_path)

    files.remove(directories[0], tmp_path / "cache")
    images = np.float32(digits.test.x)
    export = tf.saved_model.load(directories[1] / "saved_model")
    served = export.serve(images)
    np.testing.assert_array_equal(served["label"], Learner.load(directories[1]).predict(images))


@pytest.mark.parametrize(
    "flags",
    [
        ("--split=B0-Inc3", "--blur=0.1"),
        ("--split=B0-Inc3", "--stream=50"),
        ("--domains=permuted:3",),
    ],
)
def test_current_fraction_follows_the_protocol(flags, tmp_path, monkeypatch):
    fractions = []
    learn = NearestClassMean.learn

    def record_and_learn(method, task):
        fractions.append(compute_current_fraction(task))
        return learn(method, task)

    monkeypatch.setattr(NearestClassMean, "learn", record_and_learn)
    run_experiment(tmp_path, "--method=ncm", *flags)
    assert list(dict.fromkeys(fractions))[:3] == [1, 1 / 2, 1 / 3]


def test_resnet_is_not_pretrained_on_validation_samples():
    flags = ["--dataset=digits", "--extractor=resnet32", "--validate"]
    plan = create_plan(parse_flags(flags, None, EXPERIMENT_OPTION_GROUPS).create_experiment())
    assert (
        plan.pretraining_set.compute_fingerprint()
        == hold_out_test_set(plan.dataset).train.compute_fingerprint()
    )
