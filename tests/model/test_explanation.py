"""Explanations, and the metrics of probabilities."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tfcl import Learner, UserError
from tfcl.cli.commands import evaluate, predict


@pytest.fixture(scope="module")
def churn():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"calls": rng.normal(size=1600), "noise": rng.normal(size=1600)})
    x["plan"] = rng.choice(["basic", "plus", "trial"], 1600, p=[0.45, 0.45, 0.1])
    y = rng.logistic(size=1600) < 2 * x["calls"] + 7 * (x["plan"] == "trial") - 1
    return Learner().fit(x[:1200], y[:1200]), x[1200:], y[1200:]


def test_contributions_name_the_cause_and_add_up_to_the_logit(churn):
    learner, x, _ = churn
    contributions = learner.explain(x)
    assert contributions.index.equals(x.index)
    assert contributions["noise"].abs().mean() < 0.15 * contributions["calls"].abs().mean()
    probabilities = learner.predict_proba(x).astype(float)
    is_positive = probabilities[:, 1] > 0.5
    is_due_to_plan = is_positive & (x["plan"] == "trial") & (x["calls"] < 0)
    assert set(contributions[is_due_to_plan].idxmax(axis=1)) == {"plan"}
    baselines = np.log(probabilities[:, 1] / probabilities[:, 0]) - contributions.sum(axis=1)
    assert np.ptp(baselines[is_positive]) < 1e-3


def test_other_methods_do_not_explain():
    with pytest.raises(UserError, match="Only the mixture explains"):
        Learner("ncm").fit(np.eye(2), [0, 1]).explain(np.eye(2))


def test_commands_explain_and_evaluate(churn, tmp_path, capsys):
    learner, x, y = churn
    learner.save(tmp_path / "model")
    x.assign(left=y, customer=x.index).to_csv(tmp_path / "a.csv", index=False)
    model_flag = f"--model_dir={tmp_path / 'model'}"
    predict.main(
        [model_flag, f"--inputs={tmp_path / 'a.csv'}", "--explain=2", "--id_column=customer"]
    )
    first = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    expected = learner.explain(x[:1]).iloc[0].nlargest(2)
    assert [first["input"], first["reason_1"], first["reason_2"]] == ["1200", *expected.index]
    assert float(first["contribution_1"]) == pytest.approx(expected.iloc[0], abs=1e-3)

    evaluate.main(
        [
            model_flag,
            f"--dataset={tmp_path / 'a.csv'}",
            "--label_column=left",
            f"--output_dir={tmp_path}",
        ]
    )
    summary = json.loads((tmp_path / "evaluation.json").read_text())
    probabilities = learner.predict_proba(x)
    assert summary["log_loss"] == pytest.approx(log_loss(y, probabilities), abs=1e-5)
    assert summary["auroc"] == pytest.approx(roc_auc_score(y, probabilities[:, 1]), abs=1e-4)
    assert sum(row["samples"] for row in summary["reliability"]) == len(y)
    assert (tmp_path / "evaluation.html").read_text().count("<circle") == len(
        summary["reliability"]
    )
