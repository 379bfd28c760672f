import pytest

from tfcl import UserError
from tfcl.cli.flagfiles import BUNDLED_FLAGFILE_DIRECTORY, format_flagfile
from tfcl.cli.flags import EXPERIMENT_OPTION_GROUPS, parse_flags


def parse_experiment(*arguments):
    return parse_flags(arguments, None, EXPERIMENT_OPTION_GROUPS).create_experiment()


def test_every_bundled_flagfile_is_valid_and_named_after_its_method_and_dataset():
    paths = list(BUNDLED_FLAGFILE_DIRECTORY.glob("*.cfg"))
    assert len(paths) > 90
    for path in paths:
        experiment = parse_experiment(f"--flagfile={path}")
        assert path.stem.startswith(f"{experiment.model.training.method}_{experiment.data.dataset}")


def test_flagfile_accepts_bom_crlf_quotes_comments_and_includes(tmp_path):
    (tmp_path / "base.cfg").write_text("--method=ar\n--seed=1\n")
    lines = [
        "# Mine",
        "--flagfile=base.cfg",
        '  --dataset="my #1 photos"  # note',
        "--seed 4",
        "--ar_learn_weights",
        "--split='0/1' ",
    ]
    (tmp_path / "mine.cfg").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    experiment = parse_experiment("--flagfile", str(tmp_path / "mine.cfg"), "--ar_top=2")
    assert (experiment.data.dataset, experiment.protocol.split, experiment.model.training.seed) == (
        "my #1 photos",
        "0/1",
        4,
    )
    assert (experiment.model.options.learn_weights, experiment.model.options.top) == (True, 2)


@pytest.mark.parametrize("dataset", ["digits", "/a b/it's #1.npz", '/say "hi" # twice'])
def test_formatted_flagfile_round_trips_the_settings(dataset, tmp_path):
    original = parse_experiment(
        "--flagfile=ltp_cifar100.cfg", f"--dataset={dataset}", "--noltp_latent_matching"
    )
    (tmp_path / "flags.cfg").write_text(format_flagfile(original.get_flags()))
    assert (
        parse_experiment(f"--flagfile={tmp_path / 'flags.cfg'}").get_settings()
        == original.get_settings()
    )


def test_copied_flagfile_resolves_its_bundled_dataset_include(tmp_path):
    (tmp_path / "mine.cfg").write_text(
        (BUNDLED_FLAGFILE_DIRECTORY / "ar_svhn_small.cfg").read_text()
    )
    assert (
        parse_experiment(f"--flagfile={tmp_path / 'mine.cfg'}").model.extractor.extractor
        == "supcon_small"
    )


def test_flagfile_flags_of_another_method_are_ignored():
    assert (
        parse_experiment("--flagfile=flags/ar_emnist.cfg", "--method=dgr").model.training.scenario
        == "balanced"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sead=1"], "Did you mean --seed"),
        (["--seed=x"], "--seed must be an integer"),
        (["--schedule_scale=nan"], "finite"),
        (["--method=ar", "--ar_components=10"], "--ar_components must be a square"),
        (["--method=er", "--ar_components=4"], "belongs to ar"),
        (["--method=mir", "--scenario=balanced"], "mir does not have"),
        (["--validate", "false"], "Unexpected argument 'false'"),
        (["--flagfile=flags/ar_svhm.cfg"], "Did you mean ar_svhn.cfg"),
    ],
)
def test_invalid_flags_raise_descriptive_errors(arguments, message):
    with pytest.raises(UserError, match=message):
        parse_experiment("--dataset=digits", *arguments)
