import unicodedata

import numpy as np
import pytest

from tfcl import UserError
from tfcl.data.conversion import convert_samples
from tfcl.data.dataset import Labelled
from tfcl.data.labels import convert_labels
from tfcl.data.readers.local import read_dataset, read_inputs


@pytest.mark.parametrize(
    "y",
    [
        [2, 0, 1],
        np.uint8([2, 0, 1]),
        [2.0, 0.0, 1.0],
        [[2], [0], [1]],
        np.eye(3)[[2, 0, 1]],
        np.array([2, 0, 1], object),
    ],
)
def test_numeric_labels_are_converted_to_int64(y):
    labels = convert_labels(y, 3)
    assert (labels.dtype, labels.tolist()) == (np.int64, [2, 0, 1])


@pytest.mark.parametrize(
    "y", [["é"], ["é".encode()], [unicodedata.normalize("NFD", "é")], np.array(["é"], object)]
)
def test_text_labels_are_converted_to_nfc_strings(y):
    assert convert_labels(y, 1).tolist() == ["é"]


@pytest.mark.parametrize(
    "y",
    [
        [0.5, 1],
        ["caf\udce9", "a"],
        [np.nan, 1],
        [None, 1],
        [[1, 1], [0, 1]],
        np.array(["a", np.nan], object),
        ["a", np.nan],
        ["a", 1],
        [1],
        3,
    ],
)
def test_invalid_labels_are_rejected(y):
    with pytest.raises(UserError):
        convert_labels(y, 2)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[0, 1], [np.inf, 0]], "Sample 1"),
        ([[0, 1], [0, np.nan]], "Sample 1"),
        ([[0, 1], [2]], "differ"),
        ([["a"]], "real numbers"),
        ([1, 2], "shape"),
        (np.zeros((2, 3, 8, 8)), "channels first"),
    ],
)
def test_invalid_samples_are_rejected(x, message):
    with pytest.raises(UserError, match=message):
        convert_samples(x)


def test_fingerprint_ignores_only_row_order_and_dtype(rng):
    x = rng.integers(0, 255, (20, 4))
    y = np.arange(20) % 3
    fingerprint = Labelled(convert_samples(x), y).compute_fingerprint()
    assert (
        Labelled(convert_samples(np.float32(x[::-1])), y[::-1]).compute_fingerprint() == fingerprint
    )
    assert fingerprint not in {
        Labelled(convert_samples(other_x), other_y).compute_fingerprint()
        for other_x, other_y in [(x, y[::-1]), (x[:, ::-1], y), (x, y + 1)]
    }


def test_npz_files_and_npy_directories_are_read(tmp_path):
    x = np.eye(3)
    y = np.arange(3)
    np.savez_compressed(tmp_path / "short.npz", x=x, y=y, notes=np.array([{}]))
    for name, array in {"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2]}.items():
        np.save(tmp_path / name, array)
    assert read_dataset(tmp_path / "short.npz").test is None
    assert read_dataset(tmp_path).test.y.tolist() == [0, 1]
    assert len(read_inputs(tmp_path / "x_test.npy")[0]) == 2
    assert len(read_inputs(tmp_path / "short.npz")[0]) == 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.eye(2)}, "no x_train; it has images"),
        ({"x": np.eye(2), "y": [0, 1], "x_test": np.eye(2)}, "no y_test"),
        ({"x": np.eye(2), "y": [0]}, "2 samples but 1 labels"),
        ({"x": np.eye(2), "y": np.array(["a", None])}, "never unpickles"),
        (
            {"x": np.eye(2), "y": [0, 1], "x_test": np.eye(3), "y_test": [0, 1, 1]},
            "differ in shape",
        ),
    ],
)
def test_invalid_npz_contents_are_rejected(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize("content", [b"", b"text", b"PK\x03\x04cut short"])
def test_a_corrupt_npz_file_is_rejected(content, tmp_path):
    (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(UserError, match="corrupt"):
        read_dataset(tmp_path / "data.npz")
