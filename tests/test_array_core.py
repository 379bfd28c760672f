"""Arrays and tables need no TensorFlow, and a prediction does not wait for an update."""

import doctest
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfcl.learner
from tests.helpers import SMALL, create_blobs
from tfcl import Learner, register
from tfcl.methods import METHODS, get_method_class
from tfcl.methods.base import Method, Report
from tfcl.training.state import PerClass

PROGRAM = """
import sys
import numpy as np, pandas as pd
from tfcl import Learner
from tfcl.cli.commands import predict

x, y = np.random.default_rng(0).normal(size=(300, 4)), np.arange(300) % 3
table = pd.DataFrame(x).assign(town=np.array(["a", "b", "c"])[y])
table.to_csv("rows.csv", index=False)
for method in ("ncm", "slda", "fecam", "ranpac", "mixture"):
    for samples in (x, table):
        options = {"projections": 32} if method == "ranpac" else {}
        Learner(method, **options).fit(samples, y).save("model", overwrite=True)
        Learner.load("model").partial_fit(samples, y).outputs(samples)
predict.main(["--model_dir=model", "--inputs=rows.csv"])
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""


def test_closed_form_methods_do_not_import_tensorflow(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == 301


@pytest.mark.parametrize(("name", "options"), [("mixture", {}), ("sft", SMALL)])
def test_prediction_uses_the_last_revision_during_an_update(name, options, monkeypatch):
    x, _ = create_blobs("abc")
    learner = Learner(name, **options).fit(*create_blobs("ab"))
    expected = learner.predict_proba(x)
    has_learned, may_return = threading.Event(), threading.Event()
    learn = get_method_class(name).learn

    def learn_and_wait(method, task):
        report = learn(method, task)
        has_learned.set()
        assert may_return.wait(timeout=60)
        return report

    monkeypatch.setattr(get_method_class(name), "learn", learn_and_wait)
    update = threading.Thread(target=learner.partial_fit, args=create_blobs("c"))
    update.start()
    try:
        assert has_learned.wait(timeout=60)
        np.testing.assert_allclose(learner.predict_proba(x), expected, atol=1e-6)
    finally:
        may_return.set()
        update.join()
    assert learner.predict_proba(x).shape == (len(x), 3)


class NestedLayers(Method):
    """Has nested layers with generated names, and a `PerClass` variable."""

    def build(self):
        blocks = [keras.Sequential([keras.layers.Dense(self.size)]) for _ in range(2)]
        self.network = keras.Sequential([keras.Input((self.size,)), *blocks])
        self.sums = PerClass(self.capacity, self.size)

    def learn(self, task):
        self.sums.assign_add(tf.one_hot(task.y, self.capacity, axis=0) @ self.network(task.x))
        return Report(steps=1)

    def logits(self, x):
        return tf.matmul(self.network(x), self.sums, transpose_b=True)


def test_plugin_with_nested_generated_layer_names_is_stored_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "nested", None)
    register("nested", NestedLayers)
    x, y = create_blobs("ab")
    learner = Learner("nested").fit(x, y)
    learner.save(tmp_path / "model")
    assert sum(key.startswith("network.") for key in learner.method_.get_state()) == 4
    loaded = Learner.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(x), learner.predict_proba(x))


def test_per_class_variable_adds_entries_by_target():
    source, total = PerClass(2, 3, class_axis=1), PerClass(2, 2, class_axis=1)
    source.assign([[1, 2, 4], [8, 16, 32]])
    total.add_classes(source, np.array([1, -1, 1]))
    np.testing.assert_array_equal(total.numpy(), [[0, 5], [0, 40]])


def test_learner_docstring_examples():
    results = doctest.testmod(tfcl.learner)
    assert results.attempted >= 10
    assert results.failed == 0
