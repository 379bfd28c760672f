import dataclasses

import keras
import numpy as np
import pytest

from tfcl.extractors import cache, pretraining
from tfcl.extractors.extractor import Extractor
from tfcl.extractors.options import ExtractorOptions

SUPCON = ExtractorOptions(extractor="supcon")


def ensure_cached_features(dataset, options, data_directory):
    return cache.ensure_cached_features(
        *cache.split_pretraining_set(dataset, options), options, data_directory
    )


@pytest.fixture
def digits(digit_samples):
    return digit_samples


@pytest.fixture
def pretraining_sets(monkeypatch):
    """Stubs pre-training with a flattening model, and lists the data of each call."""
    recorded_sets = []

    def create_extractor(options, data, checkpoint, slow_hint):
        recorded_sets.append(data)
        return Extractor(
            keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten()]), (8, 8, 1)
        )

    monkeypatch.setattr(cache, "create_extractor", create_extractor)
    return recorded_sets


def test_supcon_pretraining_set_is_disjoint_from_task_data(digits, pretraining_sets, tmp_path):
    features, _ = cache.read_features(ensure_cached_features(digits, SUPCON, tmp_path))
    pretraining_images = {np.float32(image).tobytes() for image in pretraining_sets[0].x.values}
    assert not pretraining_images & {row.tobytes() for row in features.train.x.values}
    assert len(pretraining_sets[0]) + len(features.train) == len(digits.train)

    with_extra = dataclasses.replace(digits, extra=digits.test)
    features, _ = cache.read_features(ensure_cached_features(with_extra, SUPCON, tmp_path))
    assert (len(pretraining_sets[1]), len(features.train)) == (len(digits.test), len(digits.train))


def test_cache_key_depends_on_data_and_options(digits, pretraining_sets, tmp_path):
    variants = [
        (digits, SUPCON),
        (digits, dataclasses.replace(SUPCON, extractor_epochs=256)),  # The default value.
        (digits, dataclasses.replace(SUPCON, extractor_seed=1)),
        (dataclasses.replace(digits, train=digits.train[1:]), SUPCON),
    ]
    directories = [ensure_cached_features(*variant, tmp_path) for variant in variants]
    assert directories[0] == directories[1]
    assert len(set(directories)) == len(pretraining_sets) == 3


def test_cache_key_is_backward_compatible(digits, pretraining_sets, tmp_path):
    assert ensure_cached_features(digits, SUPCON, tmp_path).name == "cd9b4e780bc5bb5b0c93"


def test_other_feature_options_reuse_the_pretraining_checkpoint(digits, tmp_path, monkeypatch):
    small_dataset = dataclasses.replace(digits, train=digits.train[:20], test=None)

    def extract_features(**options):
        options = ExtractorOptions(extractor="resnet32", extractor_epochs=1, **options)
        features, _ = cache.read_features(ensure_cached_features(small_dataset, options, tmp_path))
        return features.train.x.values

    last_block_features = extract_features()
    monkeypatch.delattr(pretraining.Loop, "run")
    pooled_features = extract_features(extractor_blocks=(15, 6), extractor_pool=1)
    assert pooled_features.shape == (20, 32 + 64)
    expected = last_block_features.reshape(20, 4, 64).mean(1)
    np.testing.assert_allclose(pooled_features[:, 32:], expected, atol=1e-5)


def test_equivalent_class_strings_share_a_cache_directory(digit_samples, tmp_path, monkeypatch):
    def cache_features(classes):
        options = ExtractorOptions(extractor="resnet32", extractor_classes=classes)
        return ensure_cached_features(digit_samples, options, tmp_path)

    monkeypatch.setattr(cache, "_ensure_cached_extractor", lambda *_: Extractor(None, (8, 8, 1)))
    monkeypatch.setattr(cache, "_write_features", lambda *_: None)
    with monkeypatch.context() as patch:  # Format 1 did not canonicalize the string.
        patch.setattr(cache, "_resolve_cached_classes", lambda options, *_: options)
        format_1_directory = cache_features("0-2")
    assert cache_features("2,0,1") == format_1_directory
    assert format_1_directory != cache_features("1-3") == cache_features("3,2,1")
