"""The real tensorflow-datasets, with its downloads mocked by local files."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds

from tfcl import UserError
from tfcl.data.readers.sources import load_dataset


@pytest.fixture(autouse=True)
def disable_gcs(monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)


def test_svhn_keeps_seven_percent_of_extra_for_pretraining(tmp_path, monkeypatch, rng):
    for split, sample_count in {"train": 10, "test": 4, "extra": 100}.items():
        x = rng.integers(0, 255, (32, 32, 3, sample_count), np.uint8)
        y = 1 + np.arange(sample_count)[:, None] % 10
        scipy.io.savemat(tmp_path / f"{split}.mat", {"X": x, "y": y})
    monkeypatch.setattr(
        tfds.download.DownloadManager,
        "download",
        lambda _, urls: {split: tmp_path / f"{split}.mat" for split in urls},
    )
    dataset = load_dataset("svhn", tmp_path)
    assert sorted(dataset.train.y) == list(range(10))
    assert (dataset.source, len(dataset.test), len(dataset.extra)) == ("tfds:svhn_cropped", 4, 7)


def test_emnist_images_are_transposed(tmp_path, monkeypatch):
    expected_image = np.triu(np.full((28, 28), 255, np.uint8))
    for split in ("train", "test"):
        (tmp_path / f"{split}_data").write_bytes(
            struct.pack(">4i", 2051, 1, 28, 28) + expected_image.T.tobytes()
        )
        (tmp_path / f"{split}_labels").write_bytes(struct.pack(">2ib", 2049, 1, 46))
    builder = tfds.builder_cls("emnist")

    def generate_splits(self, manager):
        return {
            split: self._generate_examples(
                1, tmp_path / f"{split}_data", tmp_path / f"{split}_labels"
            )
            for split in ("train", "test")
        }

    monkeypatch.setattr(builder, "_split_generators", generate_splits)
    train = load_dataset("emnist", tmp_path).train
    np.testing.assert_array_equal(train.x.values[0, ..., 0], expected_image)
    assert train.y.tolist() == [46]


def test_a_download_error_names_the_path_for_a_local_copy(tmp_path, monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(
        tfds.download.DownloadManager, "download_and_extract", raise_connection_error
    )
    with pytest.raises(UserError, match=r"mnist .*no route.*mnist\.npz"):
        load_dataset("mnist", tmp_path)
    np.savez(tmp_path / "mnist.npz", x_train=np.eye(2), y_train=[0, 1])
    assert load_dataset("mnist", tmp_path).source == "stand-in mnist.npz"


def test_parallel_runs_download_once(tmp_path, monkeypatch):
    builder = tfds.builder_cls("mnist")
    downloads = []

    def generate_splits(self, manager):
        downloads.append(time.sleep(0.3))
        return {"train": [(0, {"image": np.zeros((28, 28, 1), np.uint8), "label": 3})]}

    monkeypatch.setattr(builder, "_split_generators", generate_splits)
    with ThreadPoolExecutor() as pool:
        datasets = list(pool.map(lambda _: load_dataset("mnist", tmp_path), range(2)))
    assert [dataset.train.y.tolist() for dataset in datasets] == [[3], [3]]
    assert len(downloads) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("titanic", "tables or texts"),
        ("imdb_reviews", "tables or texts"),
        ("tf_flowers", "differ in size"),
        ("lfw", "not one class label"),
        ("dsprites", "supervised_keys is None"),
    ],
)
def test_an_unsupported_dataset_is_rejected_before_its_download(
    name, message, tmp_path, monkeypatch
):
    downloads = []
    monkeypatch.setattr(
        tfds.core.DatasetBuilder, "download_and_prepare", lambda builder: downloads.append(builder)
    )
    with pytest.raises(UserError, match=message):
        load_dataset(f"tfds:{name}", tmp_path)
    assert not downloads
