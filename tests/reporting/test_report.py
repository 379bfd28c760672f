import csv
import json
import shutil
import subprocess

import pytest

from tfcl import UserError
from tfcl.cli.commands import main, report
from tfcl.experiment.run_directory import read_results
from tfcl.methods import METHODS
from tfcl.reporting.comparisons import create_charts
from tfcl.reporting.groups import read_sections
from tfcl.reporting.published import find_published_value
from tfcl.reporting.text import escape_latex, escape_markdown

pytestmark = pytest.mark.xdist_group("report")
PUBLISHED_SETTINGS = {"dataset": "mnist", "method": "ar", "split": "D7-1^3A"}
SPECIAL_CHARACTERS = "=<script>_&%$猫"


@pytest.fixture(scope="module")
def template_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    main.main(["--dataset=digits", "--method=ncm", "--split=0-4/5-9", f"--output_dir={directory}"])
    return json.loads((directory / "results.json").read_text())


@pytest.fixture
def write_runs(template_results, tmp_path):
    """Returns a function that writes a copy of `template_results` per (settings, results) pair."""

    def write_results(*runs):
        for index, (settings, results) in enumerate(runs):
            run = (
                template_results
                | settings
                | results
                | {"settings": template_results["settings"] | settings}
            )
            (tmp_path / str(index)).mkdir()
            (tmp_path / str(index) / "results.json").write_text(json.dumps(run))

    return write_results


def test_only_seeds_and_class_orders_are_averaged_and_text_is_escaped(write_runs, tmp_path):
    write_runs(
        (PUBLISHED_SETTINGS, {"final_accuracy": 0.7, "forgetting": 0.2}),
        (PUBLISHED_SETTINGS, {"final_accuracy": 0.7}),
        (PUBLISHED_SETTINGS | {"seed": 1}, {"final_accuracy": 0.8, "forgetting": 0.2}),
        (PUBLISHED_SETTINGS | {"seed": 2}, {"final_accuracy": 0.9, "forgetting": 0.2}),
        (PUBLISHED_SETTINGS | {"schedule_scale": 0.1}, {"final_accuracy": 0.1, "forgetting": 0.05}),
        (PUBLISHED_SETTINGS | {"shots": 5}, {"final_accuracy": 0.3}),
        *(({"dataset": SPECIAL_CHARACTERS, "class_order": order}, {}) for order in (None, 5)),
    )
    report.main([f"--runs_dir={tmp_path}", "--metrics=final_accuracy,forgetting"])
    page, markdown, latex, csv_text = (
        (tmp_path / name).read_text(encoding="utf-8")
        for name in ("report.html", "summary.md", "summary.tex", "summary.csv")
    )
    assert "| ar | **0.800 ± 0.100, n=3 (0.75)** | 0.300 |" in markdown
    assert "| ar, schedule ×0.1 | **0.050 (0.10)** |" in markdown
    assert r"ar & \textbf{80.0} $\pm$ 10.0 (75) & 30.0 \\" in latex
    assert r"\toprule" in latex
    assert "<script>" not in page
    assert "http" not in page.replace("base64", "").split("src=")[0]
    assert [(row["dataset"], row["runs"]) for row in csv.DictReader(csv_text.splitlines())] == [
        (f"'{SPECIAL_CHARACTERS}", "2"),
        *(("mnist", run_count) for run_count in "311"),
    ]
    assert escape_latex(SPECIAL_CHARACTERS) == r"=\textless{}script\textgreater{}\_\&\%\$猫"
    assert escape_latex(SPECIAL_CHARACTERS) in latex
    assert escape_markdown(SPECIAL_CHARACTERS) in markdown
    for suffix, magic_bytes in (("pdf", b"%PDF"), ("svg", b"<?xml")):
        figure_path = tmp_path / "report_figures" / f"mnist_D7-1_3A_accuracy.{suffix}"
        assert figure_path.read_bytes().startswith(magic_bytes)
    if shutil.which("pdflatex"):
        argv = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "report.tex"]
        assert subprocess.run(argv, cwd=tmp_path, check=False).returncode == 0


def test_metrics_flag_selects_the_metric_for_every_split(write_runs, tmp_path):
    write_runs(({}, {"final_accuracy": 0.123}), ({"split": "T6"}, {"final_accuracy": 0.456}))
    report.main([f"--runs_dir={tmp_path}", "--metrics=final_accuracy"])
    assert "| ncm | 0.456 | 0.123 |" in (tmp_path / "summary.md").read_text()
    with pytest.raises(UserError, match="Only streams"):
        report.main([f"--runs_dir={tmp_path}", "--metrics=anytime_accuracy"])


def create_axes_by_chart(directory, protocol):
    (section,) = read_sections(directory)
    metric_names = ["average_incremental_task_accuracy"]
    return {
        chart.name: chart.figure.axes for chart in create_charts(section, protocol, metric_names)
    }


def test_empty_panels_are_omitted_and_bands_span_one_standard_deviation(write_runs, tmp_path):
    write_runs(
        *(
            ({"seed": seed}, {"accuracy_matrix": [[accuracy], [accuracy, accuracy]]})
            for seed, accuracy in enumerate([0.4, 0.6])
        )
    )
    axes_by_chart = create_axes_by_chart(tmp_path, "0-4/5-9")
    assert [axes.get_ylabel() for axes in axes_by_chart["effort"]] == ["Seconds"]
    band_y = axes_by_chart["task_accuracy"][0].collections[0].get_paths()[0].vertices[:, 1]
    assert (band_y.min(), band_y.max()) == pytest.approx((0.5 - 0.02**0.5, 0.5 + 0.02**0.5))


def test_ltp_runs_produce_ablation_table_and_charts(write_runs, template_results, tmp_path):
    ltp_settings = {
        f"ltp_{name}": value for name, value in METHODS["ltp"].options().to_dict().items()
    }
    ltp_settings |= {"method": "ltp", "scenario": "weighted", "dataset": "cifar100", "split": "T6"}
    task_overrides = {
        "epochs": 2,
        "train_seconds": 4,
        "compile_seconds": 1,
        "replayed_samples": 9,
        "precision": [1],
        "recall": [1],
    }
    tasks = [task | task_overrides for task in template_results["tasks"]]
    variants = [{"ltp_cycles": 0, "ltp_latent_distillation": False}, {"ltp_cycles": 0}, {}]
    write_runs(
        *(
            (
                ltp_settings | variant,
                {"average_incremental_task_accuracy": accuracy, "tasks": tasks},
            )
            for variant, accuracy in zip(variants, (0.1, 0.2, 0.3), strict=True)
        )
    )
    report.main([f"--runs_dir={tmp_path}", "--metrics=forgetting"])
    assert "| yes | no | 0 | 0.100 (0.56) |\n| yes | yes | 0 | 0.200 (0.58) |" in (
        (tmp_path / "summary.md").read_text()
    )
    axes_by_chart = create_axes_by_chart(tmp_path, "T6")
    assert axes_by_chart["cycles_1"][0].lines[0].get_xydata().tolist() == [[0, 0.2], [10, 0.3]]
    assert len(axes_by_chart["precision_recall"]) == 3
    assert axes_by_chart["effort"][1].lines[0].get_ydata().tolist() == [1.5, 1.5]


def test_incomparable_runs_have_separate_rows(write_runs, tmp_path):
    write_runs(
        ({"method": "ncm", "image_size": 8}, {"final_accuracy": 0.5, "model_bytes": 12_345}),
        ({"method": "slda", "image_size": 2}, {"final_accuracy": 0.6}),
        ({"method": "fecam", "validate": True}, {"final_accuracy": 0.9}),
        *(({"method": "ar", "split": "joint", "class_order": order}, {}) for order in (1, 2)),
    )
    report.main([f"--runs_dir={tmp_path}", "--metrics=final_accuracy,model_bytes"])
    markdown = (tmp_path / "summary.md").read_text(encoding="utf-8").replace("\\", "")
    assert "| slda, image_size=2 | 0.600 |" in markdown  # No other run has its inputs.
    assert "## digits (validation data): final accuracy" in markdown
    assert "| 0.900 |" in markdown
    assert "0.012" in markdown
    assert "n=2" not in markdown


def test_unlike_conditions_are_named_and_not_ranked_together(write_runs, tmp_path):
    cifar = {"dataset": "cifar10", "extractor": "supcon", "class_order": 3}
    write_runs(
        (cifar | {"method": "ncm"}, {"final_accuracy": 0.9, "pretrained_on_later_classes": 3}),
        (cifar | {"method": "er"}, {"final_accuracy": 0.6}),
        (cifar | {"method": "icarl"}, {"final_accuracy": 0.5}),
        (cifar | {"method": "slda", "class_order": 4}, {"final_accuracy": 0.8}),
    )
    report.main([f"--runs_dir={tmp_path}", "--metrics=final_accuracy"])
    assert (tmp_path / "summary.md").read_text().splitlines()[-4:] == [
        "| er, constant, stores 500 samples, class order 3 | **0.600** |",
        "| icarl, stores 2000 samples, class order 3 | 0.500 |",
        "| ncm, pre-trained on later classes, class order 3 | 0.900 |",
        "| slda, class order 4 | 0.800 |",
    ]


@pytest.mark.parametrize(
    ("split", "cycle_count", "is_published"),
    [("T6", 10, True), ("T6", 20, False), ("T26", 5, True)],
)
def test_published_value_needs_the_papers_cycle_count(
    split, cycle_count, is_published, write_runs, tmp_path
):
    write_runs(
        ({"method": "ltp", "dataset": "cifar100", "split": split, "ltp_cycles": cycle_count}, {})
    )
    assert bool(find_published_value(read_results(tmp_path / "0/results.json"))) == is_published
