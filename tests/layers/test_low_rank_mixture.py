"""Tests the initial weights of `LowRankMixture`, and that layers saved by tfcl 0.2 still load.

Commit 2c6915c wrote the files in format_2/. The model has two layers, with one output each:
"fitted" is the head of a fitted mixture, and "constructed" is `LowRankMixture(3, 2, True)` with
random weights. The .npz file has inputs `x`, and each layer's scores under that commit.
"""

import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from tfcl.layers import LowRankMixture

MODEL_PATH = Path(__file__).with_name("format_2") / "low_rank_mixture.keras"
EXPECTED_CONFIGS = {
    "fitted": {
        "component_count": 32,
        "direction_count": 76,
        "class_count": 3,
        "feature_count": 5,
        "submodel_count": 2,
        "is_whitened": True,
        "precision": "float64",
    },
    "constructed": {
        "component_count": 3,
        "direction_count": 6,
        "class_count": 3,
        "feature_count": None,
        "submodel_count": 1,
        "is_whitened": True,
        "precision": "float32",
    },
}


def assert_scores_match_format_2(model):
    with np.load(MODEL_PATH.with_suffix(".npz")) as expected:
        scores = model(expected["x"])
        assert scores.keys() == EXPECTED_CONFIGS.keys()
        for name, actual in scores.items():
            np.testing.assert_allclose(actual, expected[name], rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("is_whitened", [False, True])
def test_initial_weights_are_equal_components_at_the_origin(is_whitened, rng):
    x = np.float32(rng.normal(size=(5, 3)))
    layer = LowRankMixture(
        component_count=4, direction_count=8, class_count=2, is_whitened=is_whitened
    )
    expected = np.log(2) - np.log(np.linalg.norm(x, axis=1, keepdims=True))
    np.testing.assert_allclose(layer(x), np.tile(expected, 2), atol=1e-3)


@pytest.mark.parametrize("name", EXPECTED_CONFIGS)
def test_format_2_config_is_migrated(name):
    with zipfile.ZipFile(MODEL_PATH) as archive:
        layers = json.loads(archive.read("config.json"))["config"]["layers"]
    (old_config,) = (layer["config"] for layer in layers if layer["name"] == name)
    assert {"slots", "rank", "whitened", "sizes"} <= old_config.keys()
    config = LowRankMixture.from_config(old_config).get_config()
    assert {key: config[key] for key in EXPECTED_CONFIGS[name]} == EXPECTED_CONFIGS[name]


def test_format_2_model_gives_the_same_scores_after_loading_and_saving(tmp_path):
    model = keras.saving.load_model(MODEL_PATH)
    assert_scores_match_format_2(model)
    model.save(tmp_path / "model.keras")
    assert_scores_match_format_2(keras.saving.load_model(tmp_path / "model.keras"))
