import keras
import numpy as np
import pytest
import tensorflow as tf

from tfcl import Learner, UserError
from tfcl.data.arrays import Arrays
from tfcl.extractors.extractor import Extractor
from tfcl.extractors.options import ExtractorOptions


def test_mirroring_averages_both_views_and_is_saved_and_served(digits, tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(2, 3)])
    x = np.float32(digits.train.x[:60])
    y = digits.train.y[:60]
    learner = Learner("slda", extractor=model, extractor_mirror=True).partial_fit(x, y)
    learner.save(tmp_path / "model")
    learner = Learner.load(tmp_path / "model")
    expected = (model(x) + model(x[:, :, ::-1])).numpy().reshape(60, -1) / 2
    np.testing.assert_allclose(learner.transform(x), expected, atol=1e-4)

    learner.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_array_equal(served.serve(x[:, :, ::-1])["label"], learner.predict(x))


def test_batch_size_is_bounded_by_the_largest_activation(monkeypatch):
    model = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.UpSampling2D(256), keras.layers.GlobalMaxPool2D()]
    )
    batch_sizes = []
    iterate_batches = Arrays.iterate_batches

    def record_batch_size(samples, shape, batch_size):
        batch_sizes.append(batch_size)
        return iterate_batches(samples, shape, batch_size)

    monkeypatch.setattr(Arrays, "iterate_batches", record_batch_size)
    Extractor(model, (4, 4, 1)).extract(Arrays.from_values(np.ones((20, 4, 4, 1))))
    assert batch_sizes == [2**23 // 1024**2]


def test_extractor_mirror_rejects_vectors():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    with pytest.raises(UserError, match="needs images"):
        Learner(extractor=model, extractor_mirror=True).partial_fit(np.eye(3), [0, 1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extractor_mirror": True}, "needs an extractor"),
        ({"extractor": "supcon", "extractor_blocks": "1"}, "resnet32 and resnet18 only"),
        ({"extractor": "resnet18", "extractor_blocks": "2,9"}, "at most 8"),
    ],
)
def test_options_incompatible_with_the_extractor_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        ExtractorOptions(**options)
