import pytest

from tfcl import UserError
from tfcl.cli.flags import EXPERIMENT_OPTION_GROUPS, parse_flags
from tfcl.experiment.run_directory import Digests, RunDirectory


def parse_settings(*extra_flags):
    flags = ["--dataset=digits", "--extractor=patches", *extra_flags]
    return parse_flags(flags, None, EXPERIMENT_OPTION_GROUPS).create_experiment().get_settings()


DIGESTS = Digests("data")
DEFAULT_SETTINGS = parse_settings()
MIRROR_SETTINGS = parse_settings("--extractor_mirror")


@pytest.mark.parametrize(
    ("stored_settings", "new_settings"),
    [(DEFAULT_SETTINGS, MIRROR_SETTINGS), (MIRROR_SETTINGS, DEFAULT_SETTINGS)],
)
def test_run_with_different_setting_is_rejected(stored_settings, new_settings, tmp_path):
    RunDirectory(tmp_path, stored_settings, DIGESTS).write_results({})
    assert RunDirectory(tmp_path, stored_settings, DIGESTS).read_finished_results(overwrite=False)
    with pytest.raises(UserError, match="other --extractor_mirror"):
        RunDirectory(tmp_path, new_settings, DIGESTS).read_finished_results(overwrite=False)


def test_run_with_different_extractor_digest_is_rejected(tmp_path):
    RunDirectory(tmp_path, DEFAULT_SETTINGS, Digests("data", "old")).write_results({})
    with pytest.raises(UserError, match="other extractor weights"):
        RunDirectory(tmp_path, DEFAULT_SETTINGS, Digests("data", "new")).read_finished_results(
            overwrite=False
        )


def test_option_missing_from_stored_settings_gets_its_default(tmp_path):
    old_settings = {
        name: value for name, value in DEFAULT_SETTINGS.items() if name != "extractor_mirror"
    }
    RunDirectory(tmp_path, old_settings, DIGESTS).write_results({})
    assert RunDirectory(tmp_path, DEFAULT_SETTINGS, DIGESTS).read_finished_results(overwrite=False)
