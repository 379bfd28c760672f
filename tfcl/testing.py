"""The conformance suite: the contract of every method, built in or from a plugin."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from scipy.special import softmax

from tfcl.common.errors import UserError
from tfcl.learner import Learner
from tfcl.methods import METHODS
from tfcl.methods.base import Generative
from tfcl.training.state import list_layers

FIRST_LABELS = ["zebra", "é b"]
SECOND_LABELS = ["ant", "=cat"]  # These sort before the first task's labels.
_SERVING_SCRIPT = """
import sys, numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
x = np.load(sys.argv[2])
np.save(sys.argv[2], model.serve(x)["probabilities"])
assert "tfcl" not in sys.modules, "The export imports tfcl."
"""


def create_blobs(
    labels: Sequence[Any], samples: int = 40, size: int = 12, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Returns well-separated Gaussian classes. A class's centre depends only on its label.

    Args:
        labels: The class labels.
        samples: The number of samples per class.
        size: The number of features.
        seed: The seed of the unit-variance noise.

    Returns:
        float32 features [len(labels) * samples, size] and their labels, grouped by class.
    """
    y = np.repeat(list(labels), samples)
    centres = [
        np.random.default_rng(list(str(label).encode())).normal(0, 4, size) for label in labels
    ]
    noise = np.random.default_rng(seed).normal(size=(len(y), size))
    return (np.repeat(centres, samples, axis=0) + noise).astype(np.float32), y


class MethodFixture:
    """A method under test, fitted on two tasks once and shared by all checks.

    Args:
        method: A registered method name.
        work_directory: An empty directory. The model after the first task is saved in `first`.
        forgetful: Whether the method may forget its first task.
        **settings: Arguments of `Learner`, such as a short schedule.
    """

    def __init__(
        self, method: str, work_directory: Path, forgetful: bool = False, **settings: Any
    ) -> None:
        self.create_learner = functools.partial(Learner, method, **settings)
        self.learner = self.create_learner()
        self.work_directory = work_directory
        self.may_forget = forgetful
        self.is_single_task = METHODS[method].options.single_task
        self.x = create_blobs(FIRST_LABELS + SECOND_LABELS, seed=1)[0]
        self.fit_first_task(self.learner).save(work_directory / "first")
        self.fit_second_task(self.learner)

    def fit_first_task(self, learner: Learner) -> Learner:
        return learner.partial_fit(
            *create_blobs(FIRST_LABELS + SECOND_LABELS if self.is_single_task else FIRST_LABELS)
        )

    def fit_second_task(self, learner: Learner) -> Learner:
        x, y = create_blobs(SECOND_LABELS)
        return learner if self.is_single_task else learner.partial_fit(x[:-7], y[:-7])


def check_accuracy_on_both_tasks(fixture: MethodFixture) -> None:
    last_accuracy = fixture.learner.score(*create_blobs(SECOND_LABELS, seed=1))
    first_accuracy = fixture.learner.score(*create_blobs(FIRST_LABELS, seed=1))
    assert last_accuracy > 0.85, (
        f"The accuracy on the last task is {last_accuracy:.2f}; expected more than 0.85."
    )
    assert fixture.may_forget or first_accuracy > 0.7, (
        f"The accuracy on the first task is {first_accuracy:.2f}; expected more than 0.7."
    )


def check_probabilities_match_sorted_classes(fixture: MethodFixture) -> None:
    learner = fixture.learner
    x = fixture.x
    probabilities = learner.predict_proba(x)
    np.testing.assert_array_equal(learner.classes_, sorted(FIRST_LABELS + SECOND_LABELS))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_array_equal(learner.classes_[probabilities.argmax(1)], learner.predict(x))
    np.testing.assert_allclose(learner.predict_proba(x[:1]), probabilities[:1], atol=1e-4)


def check_loaded_model_resumes_exactly(fixture: MethodFixture) -> None:
    loaded = Learner.load(fixture.work_directory / "first")
    x = fixture.x
    assert set(loaded.predict(x)) <= set(loaded.tasks[0]["classes"]), (
        "The loaded model predicts classes that are not in its first task."
    )
    np.testing.assert_array_equal(
        fixture.fit_second_task(loaded).predict_proba(x), fixture.learner.predict_proba(x)
    )


def check_deep_copy_predicts_identically(fixture: MethodFixture) -> None:
    copy = deepcopy(fixture.learner)
    np.testing.assert_array_equal(
        copy.predict_proba(fixture.x), fixture.learner.predict_proba(fixture.x)
    )


def check_seed_reproduces_training(fixture: MethodFixture) -> None:
    refitted = fixture.fit_first_task(fixture.create_learner())
    saved = Learner.load(fixture.work_directory / "first")
    np.testing.assert_array_equal(refitted.predict_proba(fixture.x), saved.predict_proba(fixture.x))


def check_capacity_growth_preserves_predictions(fixture: MethodFixture) -> None:
    method = fixture.learner.method_
    features = fixture.learner.transform(fixture.x)
    before, after = (
        instance.get_snapshot().compute_outputs(features, False)["logits"][
            :, : len(FIRST_LABELS + SECOND_LABELS)
        ]
        for instance in (method, method.ensure_capacity(method.capacity + 1))
    )
    np.testing.assert_allclose(softmax(after, axis=1), softmax(before, axis=1), atol=1e-5)


def check_layers_run_in_training_mode(fixture: MethodFixture) -> None:
    """Batch norm's averages must move, and a layer such as dropout must draw random values."""
    layers = list_layers(fixture.learner.method_)
    hint = "Call the network with training=True in its training step."
    for layer in layers:
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            assert np.any(layer.moving_mean.numpy()), f"{layer.name} has never trained. {hint}"
    if any(isinstance(layer, keras.layers.Dropout) and layer.rate for layer in layers):
        call = keras.layers.Dropout.call
        with mock.patch.object(
            keras.layers.Dropout, "call", autospec=True, side_effect=call
        ) as spy:
            fixture.fit_first_task(fixture.create_learner())
        is_used = any(arguments.kwargs.get("training") for arguments in spy.call_args_list)
        assert is_used, f"Dropout is never applied. {hint}"


def check_sampling_if_generative(fixture: MethodFixture) -> None:
    learner = fixture.learner
    if isinstance(learner.method_, Generative):
        np.testing.assert_equal(learner.sample(5).shape, (5, fixture.x.shape[1]))
        assert not np.array_equal(learner.sample(5), learner.sample(5, seed=1)), (
            "`sample` returns the same samples for the default seed and seed=1."
        )
    else:
        np.testing.assert_raises_regex(UserError, "not generative", learner.sample, 5)


def check_export_serves_without_tfcl(fixture: MethodFixture) -> None:
    learner = fixture.learner
    x = fixture.x[::23]
    export_directory = fixture.work_directory / "served"
    learner.export(export_directory)
    model = tf.saved_model.load(export_directory)
    np.testing.assert_array_equal([c.decode() for c in model.classes().numpy()], learner.classes_)
    outputs = model.signatures["serving_default"](x=x[:1])
    np.testing.assert_equal(outputs["label"].numpy()[0].decode(), learner.predict(x[:1])[0])
    np.save(array_path := fixture.work_directory / "x.npy", x)
    process = subprocess.run(
        [sys.executable, "-c", _SERVING_SCRIPT, export_directory, array_path],
        capture_output=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr.decode()
    np.testing.assert_allclose(np.load(array_path), learner.predict_proba(x), atol=1e-5)


def check_nonsquare_images_small_tasks_and_many_classes(fixture: MethodFixture) -> None:
    generator = np.random.default_rng(0)
    learner = fixture.create_learner(schedule_scale=0.02)
    first_labels = [1000]
    second_labels = [3, 1000, *range(20)]
    for labels in (
        [first_labels + second_labels] if fixture.is_single_task else [first_labels, second_labels]
    ):
        learner.partial_fit(generator.integers(0, 256, (len(labels), 5, 7, 2)), labels)
    np.testing.assert_array_equal(learner.classes_, [*range(20), 1000])
    probabilities = learner.predict_proba(generator.integers(0, 256, (3, 5, 7, 2)))
    assert np.isfinite(probabilities).all(), "Classes of one sample give non-finite probabilities."


CHECKS: tuple[Callable[[MethodFixture], None], ...] = (
    check_accuracy_on_both_tasks,
    check_probabilities_match_sorted_classes,
    check_loaded_model_resumes_exactly,
    check_deep_copy_predicts_identically,
    check_seed_reproduces_training,
    check_capacity_growth_preserves_predictions,
    check_layers_run_in_training_mode,
    check_sampling_if_generative,
    check_export_serves_without_tfcl,
    check_nonsquare_images_small_tasks_and_many_classes,
)


def check_method(method: str, forgetful: bool = False, **settings: Any) -> None:
    """Runs every conformance check on a method.

    Args:
        method: A registered method name.
        forgetful: Whether the method may forget its first task.
        **settings: Arguments of `Learner`, such as a short schedule.

    Raises:
        AssertionError: From the first check that fails.
    """
    with tempfile.TemporaryDirectory() as directory:
        fixture = MethodFixture(method, Path(directory), forgetful, **settings)
        for check in CHECKS:
            check(fixture)
