import csv
import io
import json

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from tests.helpers import create_blobs, write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import evaluate, learn, predict


def test_evaluate_matches_scikit_learn_metrics(rng):
    x, y = create_blobs("abc")
    learner = Learner().fit(x, y)
    noisy_x = x + rng.normal(0, 9, x.shape)
    summary = learner.evaluate(np.vstack([noisy_x, x[:2]]), [*y, "z", "z"])
    precision, recall, _, _ = precision_recall_fscore_support(
        y, learner.predict(noisy_x), average=None
    )
    assert (summary["accuracy"], summary["unknown_samples"]) == (learner.score(noisy_x, y), 2)
    np.testing.assert_allclose(
        [(c["precision"], c["recall"]) for c in summary["classes"]], np.c_[precision, recall]
    )
    assert (
        sum(row["samples"] for row in summary["confusions"])
        == round(120 * (1 - summary["accuracy"]))
        > 0
    )


def test_evaluation_page_shows_misclassified_images_and_escapes_labels(tmp_path, capsys):
    colours = {"<script>": (200, 0, 0), "blue": (0, 0, 200)}
    learn.main(
        [f"--model_dir={tmp_path / 'model'}", f"--dataset={write_images(tmp_path / 'a', colours)}"]
    )
    test_directory = write_images(tmp_path / "b", colours, seed=1)
    (test_directory / "blue/0.png").rename(test_directory / "<script>/wrong.png")
    evaluate.main(
        [
            f"--model_dir={tmp_path / 'model'}",
            f"--dataset={test_directory}",
            f"--output_dir={tmp_path / 'out'}",
        ]
    )
    assert "1  of <script> predicted as blue" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/evaluation.json").read_text())["accuracy"] == 11 / 12
    page = (tmp_path / "out/evaluation.html").read_text()
    assert (page.count("<img"), "wrong.png" in page, "<script>" in page) == (1, True, False)


def test_learn_reports_accuracy_on_known_classes_before_the_update(tmp_path, capsys):
    for seed, labels in enumerate(("ab", "bc")):
        np.savez(
            tmp_path / "data.npz", **dict(zip("xy", create_blobs(labels, seed=seed), strict=True))
        )
        learn.main([f"--model_dir={tmp_path / 'model'}", f"--dataset={tmp_path / 'data.npz'}"])
    output = capsys.readouterr().out
    assert "right on 100.0% of 40 new samples of known classes" in output
    assert "hard to tell" not in output


def test_predict_writes_top_k_labels_and_rejects_atypical_inputs(tmp_path, capsys):
    np.save(
        tmp_path / "x.npy", np.vstack([create_blobs("a")[0].mean(0), create_blobs("z", 1)[0][0]])
    )
    flags = [f"--model_dir={tmp_path / 'model'}", f"--inputs={tmp_path / 'x.npy'}", "--reject=0.05"]
    Learner().fit(*create_blobs("abc")).save(tmp_path / "model")
    predict.main([*flags, "--top_k=2"])
    in_distribution, out_of_distribution = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert list(in_distribution) == [
        "input",
        "label",
        "probability",
        "label_2",
        "probability_2",
        "typicality",
    ]
    assert (in_distribution["label"], out_of_distribution["label"]) == ("a", "")
    assert float(in_distribution["probability"]) > float(in_distribution["probability_2"])
    Learner("slda").fit(*create_blobs("abc")).save(tmp_path / "model", overwrite=True)
    with pytest.raises(UserError, match="slda does not compute"):
        predict.main(flags)


@pytest.mark.parametrize("task_count", [1, 30])
def test_typicality_is_uniform_in_distribution_and_low_out_of_distribution(task_count):
    def create_heavy_tailed_blobs(labels, seed):
        x, y = create_blobs(labels, 100, size=40, seed=seed)
        return x + np.random.default_rng(seed).standard_t(4, x.shape), y

    learner = Learner()
    for seed, labels in enumerate(np.array_split(np.arange(30), task_count)):
        learner.partial_fit(*create_heavy_tailed_blobs(labels, seed))
    in_distribution = learner.outputs(create_heavy_tailed_blobs(range(30), 99)[0])["typicality"]
    out_of_distribution = learner.outputs(create_heavy_tailed_blobs([77], 99)[0])["typicality"]
    assert 0.02 < np.mean(in_distribution < 0.05) < 0.09
    assert 0.35 < np.mean(in_distribution < 0.5) < 0.65
    assert out_of_distribution.max() < 0.01
