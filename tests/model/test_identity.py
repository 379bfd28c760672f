"""`learn` counts each sample once, follows moved images, and lists doubtful labels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import create_blobs, write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import edit, evaluate, learn
from tfcl.model.suspects import find_suspects
from tfcl.serving import consistency

ROWS = pd.DataFrame(create_blobs("ab", 40, size=3)[0]).assign(kind=list("a" * 40 + "b" * 40))
ROWS = ROWS.sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.fixture(autouse=True)
def skip_exports(monkeypatch, tmp_path):
    monkeypatch.setattr(consistency, "refresh_export", lambda *_: None)
    monkeypatch.chdir(tmp_path)


def learn_rows(frame, *flags, name="rows.csv"):
    frame.to_parquet(name) if name.endswith("parquet") else frame.to_csv(name, index=False)
    learn.main(["--model_dir=model", f"--dataset={name}", "--label_column=kind", *flags])
    return count_samples()


def count_samples():
    return sum(task["samples"] for task in Learner.load("model").tasks)


def test_file_that_grows_at_either_end_is_learned_once():
    assert learn_rows(ROWS[20:50]) == 30
    assert learn_rows(ROWS[20:51]) == 31
    assert learn_rows(ROWS[10:51].rename(columns=str), name="rows.parquet") == 41
    assert learn_rows(ROWS) == 80
    assert learn_rows(ROWS[20:50]) == 80


def test_equal_rows_in_another_file_are_new():
    def create_log(code, count):
        return pd.DataFrame(
            {"kind": ["pass"] * 6 + ["fail"] * count, "code": ["ok"] * 6 + [code] * count}
        )

    assert learn_rows(create_log("e1", 6)) == 12
    assert learn_rows(create_log("e2", 7)) == 25


def test_tiny_file_is_recognized_while_unchanged_but_has_no_guessable_digest():
    learn_rows(ROWS[:40])
    shutil.copytree("model", "twin")
    assert learn_rows(ROWS[40:41]) == 41
    learn.main(["--model_dir=model", "--dataset=rows.csv"])
    assert count_samples() == 41

    ROWS[40:41].to_csv("guess.csv", index=False)
    learn.main(["--model_dir=twin", "--dataset=guess.csv"])
    first, second = (json.loads(read_manifest_text(name)) for name in ("model", "twin"))
    assert first["tasks"][-1]["fingerprint"] == ""
    assert first["revision"] != second["revision"]
    assert first["learned_files"][-1]["digest"] != second["learned_files"][-1]["digest"]


def read_manifest_text(name):
    return (Path(name) / "model.json").read_text()


def test_corrected_file_is_learned_after_the_old_one_is_removed(capsys):
    learn_rows(ROWS[:40], name="first.csv")
    wrong = ROWS[40:].assign(kind=ROWS["kind"].where(ROWS.index != 41, "c"))
    learn_rows(wrong, name="wrong.csv")
    assert learn_rows(ROWS[40:]) == 80
    assert "under another label" in capsys.readouterr().out
    edit.main(["--model_dir=model", "--remove=wrong.csv"])
    assert count_samples() == 40
    assert learn_rows(ROWS[40:]) == 80
    assert Learner.load("model").classes_.tolist() == ["a", "b"]


def test_ids_identify_rows_in_any_order(capsys):
    rows = ROWS.assign(key=[f"{n:04}" for n in ROWS.index], weight=2)
    assert (
        learn_rows(pd.concat([rows[:50], rows[:3]]), "--id_column=key", "--weight_column=weight")
        == 50
    )
    assert learn_rows(rows.assign(key=ROWS.index).sample(frac=1, random_state=1)) == 80
    assert Learner.load("model").feature_names_in_.tolist() == ["0", "1", "2"]
    learn_rows(pd.concat([rows[:1].assign(key="x", kind="a"), rows[:1].assign(key="x", kind="b")]))
    assert "id x (a) and id x (b)" in capsys.readouterr().out

    rows[:4].to_csv("removed.csv", index=False)
    evaluate.main(["--model_dir=model", "--dataset=removed.csv"])
    assert "4 of the 4 scored samples are duplicates" in capsys.readouterr().out
    edit.main(["--model_dir=model", "--remove=removed.csv"])
    with pytest.raises(UserError, match="not learned these samples under these labels: id 0"):
        edit.main(["--model_dir=model", "--remove=removed.csv"])


def test_moved_image_is_relabelled_and_copies_are_named(tmp_path, capsys):
    train = write_images(tmp_path / "photos/train", {"a": (200, 9, 9), "b": (9, 9, 200)})
    (train / "a/0.png").rename(train / "b/moved.png")
    learn.main(["--model_dir=model", "--dataset=photos/train"])
    (train / "b/moved.png").rename(train / "a/0.png")
    shutil.copytree(train, tmp_path / "photos/test")
    learn.main(["--model_dir=model", "--dataset=photos"])
    classes = Learner.load("model").method_.state.classes
    assert [sum(c.sample_count for c in part) for part in classes] == pytest.approx([6, 6])
    assert "12 of the 12 scored samples are duplicates" in capsys.readouterr().out

    shutil.copy(train / "a/1.png", train / "b/copy.png")
    learn.main(["--model_dir=model", "--dataset=photos/train"])
    assert "1.png (a) and photos/train/b/copy.png (b)" in capsys.readouterr().out


def test_undo_copy_is_kept_only_if_it_differs_by_enough_rows(tmp_path):
    learn_rows(ROWS[:50])
    before = Learner.load("model").method_.state
    learn_rows(ROWS[:79])
    assert len(list((tmp_path / "model").glob("weights-*"))) == 2
    for old, new in zip(
        before.columns.cells, Learner.load("model").method_.state.columns.cells, strict=True
    ):
        is_new = ~np.isin(new.means[:, 0], old.means[:, 0])
        assert new.weights[is_new].min() >= 5
        assert np.isin(old.means[:, 0], new.means[:, 0]).all()
    learn_rows(ROWS)
    assert len(list((tmp_path / "model").glob("weights-*"))) == 1
    with pytest.raises(UserError, match="nothing to undo"):
        edit.main(["--model_dir=model", "--undo"])


@pytest.mark.parametrize("method", ["mixture", "ncm"])
def test_suspects_are_the_flipped_labels(method, capsys):
    x, y = create_blobs("abc")
    y[[3, 50, 100]] = ["b", "c", "a"]
    np.savez("data.npz", x=x, y=y)
    learn.main(["--model_dir=model", "--dataset=data.npz", f"--method={method}"])
    lines = capsys.readouterr().out.partition("mislabelled:\n")[2].splitlines()[:-1]
    assert sorted(line.partition(":")[0].strip() for line in lines) == [
        "sample 100",
        "sample 3",
        "sample 50",
    ]


def test_suspects_include_the_samples_that_no_fold_fits(monkeypatch):
    monkeypatch.setattr("tfcl.model.suspects._MAX_FITTED_SAMPLES", 200)
    x, y = create_blobs("abc", 200)
    y[:200:25] = "b"
    suspects = find_suspects(Learner().fit(*create_blobs("z"))._model, x, y)
    assert suspects.checked_count == 600
    assert sorted(suspects.rows) == list(range(0, 200, 25))


def test_suspects_in_a_task_of_one_class_compete_with_the_known_classes():
    model = Learner().fit(*create_blobs("ab"))._model
    x = np.vstack([create_blobs("c")[0], create_blobs("a", 1, seed=1)[0]])
    suspects = find_suspects(model, x, np.full(41, "c"))
    assert (suspects.rows.tolist(), suspects.predicted_labels.tolist()) == ([40], ["a"])


def test_pandas_indexes_in_different_orders_are_rejected():
    with pytest.raises(UserError, match="index labels in different orders"):
        Learner().fit(ROWS.drop(columns="kind"), ROWS["kind"].sort_values())


def test_file_that_gains_a_column_is_learned_once():
    learn_rows(ROWS[:60])
    assert learn_rows(ROWS.assign(extra=np.arange(80) % 7)) == 80


@pytest.mark.parametrize("direction", [1, -1])
def test_file_that_is_edited_in_the_middle_is_learned_once(direction, caplog):
    learn_rows(ROWS[:60][::direction])
    assert learn_rows(ROWS.drop(index=range(25, 30))[::direction]) == 80
    assert "55 rows begin and end as a learned file did" in caplog.text


def test_file_in_which_each_class_grows_is_learned_once():
    learn_rows(ROWS[:60].sort_values("kind", kind="stable"))
    assert learn_rows(ROWS.sort_values("kind", kind="stable")) == 80


def test_repeated_ids_are_named_and_a_test_file_needs_none(capsys):
    frame = ROWS.assign(key=np.arange(80))
    assert learn_rows(pd.concat([frame, frame[:2]]), "--id_column=key") == 80
    assert "Skipped 2 repetitions of: id 0, id 1." in capsys.readouterr().out
    ROWS.to_csv("test.csv", index=False)
    evaluate.main(["--model_dir=model", "--dataset=test.csv"])
    assert "Accuracy on 80 samples" in capsys.readouterr().out
