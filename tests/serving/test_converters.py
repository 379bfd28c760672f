"""LiteRT and ONNX exports, in their standard runtimes."""

import json
import zipfile

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.helpers import SMALL, create_blobs
from tfcl import Learner, UserError
from tfcl.cli.commands import export
from tfcl.layers import SmoothResizing

FORMATS = ["litert", "onnx"]


def run_export(path, format, **inputs):
    if format == "litert":
        return Interpreter(str(path)).get_signature_runner()(**inputs)
    session = onnxruntime.InferenceSession(path)
    return dict(
        zip(
            (output.name for output in session.get_outputs()),
            session.run(None, inputs),
            strict=True,
        )
    )


def assert_export_matches(learner, x, path, format, /, **inputs):
    expected = learner.outputs(x)
    actual = run_export(path, format, **(inputs or {"x": x}))
    assert actual.keys() == expected.keys()
    assert (
        actual.pop("label").astype(expected["label"].dtype).tolist() == expected["label"].tolist()
    )
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixture", {}),
        ("slda", {}),
        ("fecam", {}),
        ("ranpac", {"projections": 32}),
        ("ar", {"components": 9, "schedule_scale": 0.05}),
        ("sft", SMALL),
    ],
)
def test_vector_model_matches_the_learner(name, options, format, tmp_path):
    x, y = create_blobs(["b", "a", "c"], 70)
    learner = Learner(name, **options).fit(x[:141], y[:141])
    learner.export(tmp_path / "model", format=format)
    for batch in (x[:1], x[::9]):
        assert_export_matches(learner, batch, tmp_path / "model", format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("row_indices", [[0, 40], [*range(30), 40]])
def test_classes_without_directions(row_indices, format, tmp_path):
    x, y = create_blobs(["a", "b"], 40)
    x = x[np.argsort(y)]
    y = np.sort(y)
    (learner := Learner().fit(x[row_indices], y[row_indices])).export(tmp_path / "model", format)
    assert_export_matches(learner, x[::9], tmp_path / "model", format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("uses_keras_resizing", [False, True])
def test_export_command_converts_an_extractor_for_any_image_size(
    uses_keras_resizing, format, digits, tmp_path
):
    layers = [
        keras.layers.Resizing(6, 6, "bicubic", antialias=True)
        if uses_keras_resizing
        else SmoothResizing(6, "bicubic"),
        keras.layers.Rescaling(1 / 16),
        keras.layers.Conv2D(3, 3, activation="gelu"),
        keras.layers.BatchNormalization(),
    ]
    learner = Learner(extractor=keras.Sequential([keras.Input((None, None, 1)), *layers]))
    learner.fit(digits.train.x, digits.train.y).save(tmp_path / "model")
    export.main(
        [f"--model_dir={tmp_path / 'model'}", f"--format={format}", f"--output={tmp_path / 'out'}"]
    )
    x = np.float32(digits.test.x[:20])
    for batch in (x, x.repeat(2, axis=1)):
        assert_export_matches(learner, batch, tmp_path / "out", format)


@pytest.mark.parametrize("format", FORMATS)
def test_numeric_table_is_converted(format, tmp_path):
    x, y = create_blobs([0, 1], size=2)
    x[::5, 0] = np.nan
    frame = pd.DataFrame(x, columns=["x", "y"])
    (learner := Learner().fit(frame, y)).export(tmp_path / "model", format)
    assert_export_matches(
        learner, frame, tmp_path / "model", format, x=x[:, 0].copy(), y=x[:, 1].copy()
    )


def read_metadata(path, format, name):
    if format == "litert":
        return json.loads(zipfile.Path(path, f"{name}.json").read_bytes())
    return json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map[name])


@pytest.mark.parametrize("format", FORMATS)
def test_categories_and_dates_are_converted_with_the_vocabulary_and_the_classes(
    format, tmp_path, rng
):
    frame = pd.DataFrame({"home town": rng.choice(["Köln", "Oslo", None], 250)})
    frame["day"] = pd.to_datetime(rng.integers(18_000, 19_000, 250) * 86_400 + 40_000, unit="s")
    y = np.where((frame["home town"] == "Oslo") ^ (frame["day"].dt.year > 2020), "é", "a")
    (learner := Learner().fit(frame, y)).export(path := tmp_path / "model", format)
    assert read_metadata(path, format, "classes") == ["a", "é"]
    vocabulary = read_metadata(path, format, "categories")["home_town"]
    indices = np.int32(pd.Index(vocabulary).get_indexer(frame["home town"].str.lower()))
    seconds = np.float32(frame["day"].dt.as_unit("s").astype("int64"))
    outputs = run_export(path, format, home_town=indices, day=seconds)
    assert np.abs(outputs["probabilities"] - learner.predict_proba(frame)).mean() < 0.005


@pytest.mark.parametrize("format", FORMATS)
def test_int8_export_is_small_and_gives_the_same_labels(format, tmp_path):
    x, y = create_blobs("abc", size=400)
    extractor = keras.Sequential(
        [keras.Input((400,)), keras.layers.Dense(800), keras.layers.Dense(50)]
    )
    learner = Learner("ncm", extractor=extractor).fit(x, y)
    learner.save(tmp_path / "model")
    flags = [f"--model_dir={tmp_path / 'model'}", f"--output={tmp_path / 'out'}", "--quantize=int8"]
    export.main([*flags, f"--format={format}"])
    assert (tmp_path / "out").stat().st_size < 1.2 * extractor.count_params()
    assert run_export(tmp_path / "out", format, x=x)["label"].astype(str).tolist() == y.tolist()
    with pytest.raises(UserError, match="Only the formats litert and onnx"):
        learner.export(tmp_path / "other", quantize="int8")


@pytest.mark.parametrize("format", FORMATS)
def test_vision_transformer_is_converted(format, image_encoder, digits, tmp_path):
    x = np.float32(digits.train.x[:40] * 15)
    learner = Learner("ncm", extractor=image_encoder).fit(x, digits.train.y[:40])
    learner.export(tmp_path / "out", format)
    assert_export_matches(learner, x[:3, :, 1:].copy(), tmp_path / "out", format)
