"""Tables that have texts or images beside their other columns."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.base import clone

from tests.helpers import write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import edit, learn, main, predict
from tfcl.preprocessing import pipeline
from tfcl.preprocessing.embeddings import EmbeddingEncoder


def create_tickets(row_count, seed):
    """The label needs both the text and the amount."""
    rng = np.random.default_rng(seed)
    is_lost = rng.random(row_count) < 0.5
    amounts = rng.uniform(0, 100, row_count)
    bodies = np.where(is_lost, "lost card", "cafe") + rng.choice(["", "!", " cards"], row_count)
    return pd.DataFrame({"body": bodies, "amount": amounts}), np.where(
        is_lost ^ (amounts > 50), "a", "b"
    )


def test_mixed_model_beats_each_part_and_is_stored(sentence_encoder, tmp_path):
    x, y = create_tickets(300, seed=0)
    x_test, y_test = create_tickets(200, seed=1)
    learner = Learner(extractor=sentence_encoder, text_columns=["body"])
    assert clone(learner).fit(x[["body"]], y).score(x_test, y_test) < 0.65
    assert Learner().fit(x[["amount"]], y).score(x_test, y_test) < 0.65
    learner.fit(x[:250], y[:250]).save(tmp_path / "model")
    loaded = Learner.load(tmp_path / "model").partial_fit(x[250:], y[250:])
    assert loaded.score(x_test, y_test) > 0.9
    assert loaded.explain(x_test[:2]).columns.tolist() == ["body", "amount"]
    assert loaded.get_feature_names_out()[[0, -1]].tolist() == ["body (feature 0)", "amount"]
    with pytest.raises(UserError, match="takes a table with the columns body, amount"):
        loaded.predict(["lost card"])


def test_one_number_is_not_outweighed_by_a_noisy_embedding(sentence_encoder, monkeypatch, rng):
    monkeypatch.setattr(EmbeddingEncoder, "width", 520)  # Too many columns for trees.
    monkeypatch.setattr(
        EmbeddingEncoder, "read_fields", lambda _, table, name: rng.normal(size=(len(table), 520))
    )
    x, x_test = create_tickets(100, seed=0)[0], create_tickets(200, seed=1)[0]
    learner = Learner(extractor=sentence_encoder, text_columns=["body"]).fit(x, x["amount"] > 50)
    assert learner.score(x_test, x_test["amount"] > 50) > 0.9


@pytest.mark.parametrize("method", ["mixture", "slda"])
def test_texts_images_and_numbers_by_command_and_in_the_export(
    method, sentence_encoder, image_encoder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(pipeline, "TEXT_ENCODER", sentence_encoder)
    paths = sorted(write_images(tmp_path / "photos", {"a": 40, "b": 200}, count=10).rglob("*.png"))
    frame = create_tickets(20, seed=0)[0].assign(subject=["card", None] * 10, photo=paths)
    frame.assign(kind=[path.parent.name for path in paths]).to_csv(tmp_path / "a.csv", index=False)
    flags = [f"--model_dir={tmp_path / 'model'}", f"--dataset={tmp_path / 'a.csv'}"]
    roles = ["--label_column=kind", "--text_column=subject,body", "--image_column=photo"]
    learn.main([*flags, *roles, f"--extractor={image_encoder}", f"--method={method}"])
    learn.main(flags)
    assert "nothing has changed" in capsys.readouterr().out
    predict.main([flags[0], f"--inputs={tmp_path / 'a.csv'}"])
    assert [row.split(",")[1] for row in capsys.readouterr().out.split()[1:]] == list(
        "a" * 10 + "b" * 10
    )

    inputs = {
        "body": tf.constant(frame["body"].tolist()),
        "amount": tf.constant(frame["amount"], tf.float32),
        "subject": tf.constant(frame["subject"].fillna("").tolist()),
        "photo": tf.constant([path.read_bytes() for path in paths]),
    }
    exported = tf.saved_model.load(tmp_path / "model/saved_model")
    expected = Learner.load(tmp_path / "model").predict_proba(frame)
    np.testing.assert_allclose(exported.serve(inputs)["probabilities"], expected, atol=0.05)
    if method == "mixture":
        edit.main([flags[0], "--drop_columns=body,photo"])
        frame[["amount", "subject"]].to_csv(tmp_path / "b.csv", index=False)
        capsys.readouterr()
        predict.main([flags[0], f"--inputs={tmp_path / 'b.csv'}"])
        assert len(capsys.readouterr().out.split()) == 21


def test_model_of_texts_ignores_the_other_columns_of_later_files(sentence_encoder, tmp_path):
    x, y = create_tickets(20, seed=0)
    flags = [f"--model_dir={tmp_path / 'model'}", f"--dataset={tmp_path / 'a.csv'}"]
    x[["body"]][:10].assign(kind=y[:10]).to_csv(tmp_path / "a.csv", index=False)
    learn.main(
        [*flags, "--label_column=kind", "--text_column=body", f"--extractor={sentence_encoder}"]
    )
    x[10:].assign(kind=y[10:]).to_csv(tmp_path / "a.csv", index=False)
    learn.main(flags)
    learner = Learner.load(tmp_path / "model")
    assert len(learner.tasks) == 2
    assert len(learner.predict(["cafe"])) == 1


def test_experiment_on_a_mixed_table(sentence_encoder, tmp_path):
    x, y = create_tickets(60, seed=0)
    x.assign(kind=y).to_csv(tmp_path / "a.csv", index=False)
    flags = [f"--dataset={tmp_path / 'a.csv'}", "--label_column=kind", "--text_column=body"]
    main.main(
        [
            *flags,
            f"--extractor={sentence_encoder}",
            "--split=a/b",
            f"--output_dir={tmp_path / 'run'}",
        ]
    )
    assert Learner.load(tmp_path / "run").feature_names_in_.tolist() == ["body", "amount"]
