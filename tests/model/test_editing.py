import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.helpers import SMALL, create_blobs, write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import describe, edit, learn

OPTIONS = {"mixture": {}, "slda": {}, "fecam": {}, "ranpac": {"projections": 64, "ridge": 1}}
# These lie between the classes, where probabilities are not saturated.
QUERY_SAMPLES = create_blobs("abcd", seed=5)[0] / 2


def fit_tasks(name, *tasks):
    learner = Learner(name, **OPTIONS[name])
    for task in tasks:
        learner.partial_fit(*task)
    return learner


def assert_equivalent(learner, reference):
    assert learner.classes_.tolist() == reference.classes_.tolist()
    actual = learner.predict_proba(QUERY_SAMPLES)
    expected = reference.predict_proba(QUERY_SAMPLES)
    if learner.method == "mixture":  # Its clusters depend on how the samples were batched.
        assert np.mean(actual.argmax(1) == expected.argmax(1)) > 0.95
    else:
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("name", OPTIONS)
def test_merging_equals_fitting_one_model(name, tmp_path):
    first_task = create_blobs("abc")
    second_task = create_blobs("dcb", seed=1)
    learner = fit_tasks(name, first_task)
    other_learner = fit_tasks(name, second_task)
    learner.save(tmp_path / "model")
    learner.merge(other_learner).save(tmp_path / "model")
    assert_equivalent(Learner.load(tmp_path / "model"), fit_tasks(name, first_task, second_task))
    assert other_learner.classes_.tolist() == ["b", "c", "d"]


@pytest.mark.parametrize("name", OPTIONS)
def test_relabeling_to_an_existing_class_merges_both(name):
    x, _ = create_blobs("a", seed=1)
    relabeled = fit_tasks(name, create_blobs("abcd"), (x, ["wrong"] * 40)).relabel({"wrong": "a"})
    assert_equivalent(relabeled, fit_tasks(name, create_blobs("abcd"), (x, ["a"] * 40)))


@pytest.mark.parametrize("name", ["mixture", "fecam"])
@pytest.mark.parametrize("is_table", [False, True])
def test_state_after_forgetting_is_independent_of_the_forgotten_class(name, is_table, tmp_path):
    def create_task(labels, seed, town="here"):
        x, y = create_blobs(labels, seed=seed)
        x = x * (1 + seed) + seed
        return (pd.DataFrame(x).assign(town=town) if is_table else x), y

    states = []
    for seed in (1, 2):
        learner = fit_tasks(
            name, create_task(["secret"], seed, f"hidden {seed}"), create_task("abc", 0)
        )
        if is_table and name == "fecam":
            with pytest.raises(UserError, match="fecam cannot"):
                learner.forget(["secret"])
            return
        learner.forget(["secret"]).save(directory := tmp_path / str(seed))
        config = json.loads((directory / "model.json").read_text())
        states.append((config["inputs"], config["files"]))  # The file's name is its digest.
        assert learner.score(*create_task("abc", 0)) == 1
    assert states[0] == states[1]


def test_any_method_renames_labels_but_rejects_unsupported_edits():
    x, y = create_blobs([1, 2])
    learner = Learner("sft", **SMALL).fit(x, y)
    assert learner.relabel({1: 2, 2: 1}).score(x, 3 - y) == 1
    assert learner.relabel({1: "one", 2: "two"}).predict(x[:1]).tolist() == ["two"]
    for apply_edit in (
        lambda: learner.forget(["one"]),
        lambda: learner.relabel({"one": "two"}),
        lambda: learner.merge(learner),
    ):
        with pytest.raises(UserError, match="sft cannot"):
            apply_edit()
    with pytest.raises(UserError, match="slda cannot forget"):
        fit_tasks("slda", create_blobs("ab")).forget(["a"])


def test_tables_with_different_categories_and_missing_values_merge(rng):
    def create_table(labels, seed):
        x, y = create_blobs(labels, 60, size=2, seed=seed)
        x[::4, 0] = np.nan
        return pd.DataFrame(x, columns=["u", "v"]).assign(town=np.char.add("near ", y)), y

    other_frame, y = create_table("cd", 1)
    other_learner = Learner().fit(other_frame[["town", "v", "u"]], y)
    learner = Learner().fit(*create_table("ab", 0)).merge(other_learner)
    assert learner.score(*create_table("abcd", 2)) > 0.99


def create_dense_extractor():
    return keras.Sequential([keras.Input((12,)), keras.layers.Dense(12)])


@pytest.mark.parametrize(
    ("fit_other_learner", "message"),
    [
        (lambda: Learner("slda").fit(*create_blobs("c")), "methods differ"),
        (
            lambda: Learner(extractor=create_dense_extractor()).fit(*create_blobs("c")),
            "extractors differ",
        ),
        (lambda: Learner().fit(*create_blobs("c", size=5)), "shapes differ"),
        (lambda: Learner().fit(*create_blobs("ab")), "count twice"),
        (lambda: Learner().fit(*create_blobs("A")), "nearly 'a'"),
    ],
)
def test_merging_incompatible_models_is_rejected(fit_other_learner, message):
    with pytest.raises(UserError, match=message):
        Learner().fit(*create_blobs("ab")).merge(fit_other_learner())


def test_merging_compares_extractor_configurations_as_well_as_weights():
    def fit_with_rescaling(scale, labels):
        extractor = keras.Sequential([keras.Input((8,)), keras.layers.Rescaling(scale)])
        return Learner(extractor=extractor).fit(*create_blobs(labels, size=8))

    assert len(fit_with_rescaling(1, "ab").merge(fit_with_rescaling(1, "cd")).classes_) == 4
    with pytest.raises(UserError, match="extractors differ"):
        fit_with_rescaling(1, "ab").merge(fit_with_rescaling(1 / 255, "cd"))


def test_image_in_two_classes_is_still_recognized_after_one_is_forgotten(tmp_path, capsys):
    image_directory = write_images(tmp_path / "photos", {"cat": (9, 9, 9), "dog": (200, 9, 9)})
    directory = tmp_path / "model"
    shutil.copytree(image_directory / "cat", image_directory / "pet")
    learn.main([f"--model_dir={directory}", f"--dataset={image_directory}"])
    (directory / "old.tflite").touch()
    edit.main([f"--model_dir={directory}", "--forget=cat"])
    shutil.rmtree(image_directory / "cat")
    learn.main([f"--model_dir={directory}", f"--dataset={image_directory}"])
    output = capsys.readouterr().out
    assert "nothing has changed" in output
    assert f"forgotten: {directory / 'old.tflite'}." in output


def test_edit_command_relabels_undoes_and_erases_forgotten_data(tmp_path, capsys):
    directory = tmp_path / "model"
    colors = 220 * np.eye(3)
    model_flag = f"--model_dir={directory}"
    for index, names in enumerate((["secretive"], ["a,b", "c"], ["wrong"])):
        class_colors = dict(zip(names, colors[index % 2 + index // 2 :], strict=False))
        learn.main(
            [
                model_flag,
                f"--dataset={write_images(tmp_path / str(index), class_colors, seed=index)}",
            ]
        )
    assert "'wrong' is hard to tell from 'a,b'" in capsys.readouterr().out

    def edit_and_read_exported_labels(*flags):
        edit.main([model_flag, *flags])
        export = tf.saved_model.load(directory / "saved_model")
        return [label.decode() for label in export.classes().numpy()]

    assert edit_and_read_exported_labels(r"--relabel=wrong:a\,b") == ["a,b", "c", "secretive"]
    assert edit_and_read_exported_labels("--undo") == ["a,b", "c", "secretive", "wrong"]
    fingerprints = [task["fingerprint"] for task in Learner.load(directory).tasks]
    assert edit_and_read_exported_labels("--forget=secretive") == ["a,b", "c", "wrong"]
    stored_bytes = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert b"secretive" not in stored_bytes
    assert fingerprints[0].encode() not in stored_bytes
    assert len(list(directory.glob("weights-*"))) == 1
    assert len(np.load(next(directory.glob("weights-*")))["_marks"]) == 18
    with pytest.raises(UserError, match="nothing to undo"):
        edit_and_read_exported_labels("--undo")
    capsys.readouterr()
    describe.main([model_flag])
    assert "         6  a,b\n" in capsys.readouterr().out


def test_saving_after_forgetting_refreshes_the_export(tmp_path):
    learner = Learner().fit(*create_blobs("abc"))
    learner.save(tmp_path / "model")
    learner.export(tmp_path / "model/saved_model")
    learner.forget(["a"]).save(tmp_path / "model")
    assert len(tf.saved_model.load(tmp_path / "model/saved_model").classes()) == 2


def test_no_sample_is_learned_twice_after_an_edit(tmp_path):
    np.savez(tmp_path / "data.npz", **dict(zip("xy", create_blobs("abc"), strict=True)))
    model_flag = f"--model_dir={tmp_path / 'model'}"
    dataset_flag = f"--dataset={tmp_path / 'data.npz'}"
    learn.main([model_flag, dataset_flag])
    edit.main([model_flag, "--forget=c", "--relabel=b:d"])
    with pytest.raises(UserError, match="count twice"):
        Learner.load(tmp_path / "model").merge(Learner().fit(*create_blobs("abc")))
    learn.main([model_flag, dataset_flag])
    assert [task["classes"] for task in Learner.load(tmp_path / "model").tasks] == [
        ["a", "d"],
        ["c"],
    ]


def test_relabeling_keeps_booleans_and_rejects_similar_labels(tmp_path):
    x, y = create_blobs([True, False])
    Learner().fit(x, y).save(tmp_path / "model")
    edit.main([f"--model_dir={tmp_path / 'model'}", "--relabel=True:False,False:True"])
    assert Learner.load(tmp_path / "model").predict(x).tolist() == (~y).tolist()
    with pytest.raises(UserError, match="nearly 'dog'"):
        Learner().fit(*create_blobs(["dog", "fox"])).relabel({"fox": "Dog"})
