import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from tests.helpers import write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import learn
from tfcl.data import images
from tfcl.extractors import factory
from tfcl.extractors.extractor import Extractor
from tfcl.extractors.options import PHOTO_BACKBONE
from tfcl.extractors.patches import build_patch_extractor

COLOURS = dict(zip(("red", "green", "blue"), 220 * np.eye(3), strict=True))


def run_learn(dataset_path, *flags):
    learn.main(
        [f"--model_dir={dataset_path.parent / 'model'}", f"--dataset={dataset_path}", *flags]
    )
    return Learner.load(dataset_path.parent / "model")


@pytest.mark.parametrize(
    ("size", "flags", "presets"),
    [((40, 50), [], [PHOTO_BACKBONE]), ((40, 50), ["--extractor=none"], []), ((28, 28), [], [])],
)
def test_automatic_extractor_selects_a_backbone_only_for_large_images(
    size, flags, presets, tmp_path, monkeypatch
):
    requested_presets = []
    monkeypatch.setattr(
        factory,
        "load_image_preset",
        lambda name, *_: (
            requested_presets.append(name)
            or Extractor(build_patch_extractor((8, 8, 3), 0), (8, 8, 3))
        ),
    )
    run_learn(write_images(tmp_path / "photos", COLOURS, size=size), *flags)
    assert requested_presets == presets


def test_missing_hub_client_error_names_the_extra_and_the_extractor_flag(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match=r"`pretrained` extra, or pass --extractor=none"):
        run_learn(write_images(tmp_path / "photos", COLOURS, size=(40, 50)))


def test_learn_decodes_and_fits_only_new_images_of_a_directory(tmp_path, monkeypatch, capsys):
    photos = write_images(tmp_path / "photos", COLOURS)
    run_learn(photos)
    assert "Found 18 training images in 3 classes: blue (6)" in capsys.readouterr().out
    shutil.copy(
        write_images(tmp_path / "more", COLOURS, seed=1) / "red/0.png", photos / "red/new.png"
    )
    (photos / "red/0.png").rename(photos / "red/renamed.png")
    loaded_filenames = set()
    load_image = images.load_image
    monkeypatch.setattr(
        images,
        "load_image",
        lambda path, **options: loaded_filenames.add(path.name) or load_image(path, **options),
    )
    assert [task["samples"] for task in run_learn(photos).tasks] == [18, 1]
    assert loaded_filenames == {"new.png"}
    assert len(run_learn(photos).tasks) == 2


def test_all_corrupt_images_are_reported_before_saving(tmp_path):
    for part in ("train", "test"):
        valid_image = write_images(tmp_path / "photos" / part, COLOURS) / "red/0.png"
        valid_image.with_name("cut.png").write_bytes(valid_image.read_bytes()[:150])
    with pytest.raises(UserError, match=r"train/red/cut\.png.*test/red/cut\.png"):
        run_learn(tmp_path / "photos")
    assert not (tmp_path / "model/model.json").exists()


def test_greyscale_model_rejects_colour_images(tmp_path):
    grey_images = [Image.new("L", (8, 8), level) for level in (30, 225)]
    learner = Learner().fit(grey_images, ["dark", "light"])
    learner.partial_fit([Image.new("RGB", (8, 8), (120, 121, 120))], ["medium"])
    with pytest.raises(UserError, match="is in colour"):
        learner.partial_fit([Image.new("RGB", (8, 8), (200, 60, 60))], ["red"])


def test_paths_pil_images_and_a_csv_of_paths_give_equal_probabilities(tmp_path):
    for index, (name, colour) in enumerate(COLOURS.items()):
        write_images(tmp_path / "photos", {name: colour}, size=(9 + index, 12))
    paths = sorted((tmp_path / "photos").glob("*/*.png"))
    labels = [path.parent.name for path in paths]
    rows = (f"{path.relative_to(tmp_path)},{path.parent.name}\n" for path in paths)
    (tmp_path / "list.csv").write_text("file,kind\n" + "".join(rows))
    expected = run_learn(tmp_path / "list.csv", "--image_column=file", "--label_column=kind")
    assert expected.score(paths, labels) == 1
    for x in (np.array(paths, str), [Image.open(path) for path in paths]):
        np.testing.assert_array_equal(
            Learner().fit(x, labels).predict_proba(x), expected.predict_proba(paths)
        )


def test_patch_extractor_model_is_accurate_after_loading(digits, tmp_path):
    Learner(extractor="patches").fit(digits.train.x[:300], digits.train.y[:300]).save(
        tmp_path / "model"
    )
    assert Learner.load(tmp_path / "model").score(digits.test.x, digits.test.y) > 0.85
