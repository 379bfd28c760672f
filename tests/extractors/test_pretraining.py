import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax

from tfcl.common.seeds import seed_initializers
from tfcl.extractors import augmentation, pretraining
from tfcl.extractors.options import ExtractorOptions
from tfcl.extractors.pretraining import Recipe, pretrain
from tfcl.extractors.resnets import create_resnet_recipe
from tfcl.extractors.supcon import compute_n_pairs_loss, create_compact_recipe, create_supcon_recipe
from tfcl.training.keys import create_key


def test_n_pairs_loss_matches_its_formula(rng):
    z = rng.normal(size=(6, 3))
    y = np.array([0, 0, 1, 2, 2, 2])
    normalized = z / np.linalg.norm(z, axis=1, keepdims=True)
    row_losses = [
        -log_softmax(normalized @ normalized[i] / 0.05)[y == y[i]].mean() for i in range(6)
    ]
    assert float(compute_n_pairs_loss(np.float32(z), tf.constant(y))) == pytest.approx(
        np.mean(row_losses), rel=1e-5
    )


@pytest.mark.parametrize(
    "augment",
    [
        augmentation.rotate_images,
        augmentation.scale_brightness,
        lambda x, key: augmentation.shift_images(x, key, max_shift=4),
    ],
)
def test_augmentation_is_stateless_and_preserves_the_image_center(augment):
    images = tf.pad(tf.ones((8, 10, 10, 1)), [[0, 0], [11, 11], [11, 11], [0, 0]])
    first, repeated, reseeded = (augment(images, create_key(seed)).numpy() for seed in (0, 0, 1))
    assert (first == repeated).all()
    assert (first != reseeded).any()
    assert first[:, 15:17, 15:17].min() > 0.7


def test_invert_images_returns_each_image_or_its_negative(rng):
    images = np.float32(rng.integers(0, 256, (40, 4, 4, 3)))
    augmented = augmentation.invert_images(tf.constant(images), create_key(0)).numpy()
    is_unchanged, is_inverted = (
        (augmented == x).all(axis=(1, 2, 3)) for x in (images, 255 - images)
    )
    assert (is_unchanged ^ is_inverted).all()
    assert 10 < is_unchanged.sum() < 30


def create_resnet_factory(name, **options):
    return lambda images: create_resnet_recipe(
        ExtractorOptions(extractor=name, **options), images, 5
    )


@pytest.mark.parametrize(
    ("create_recipe", "image_size", "feature_count"),
    [
        (create_supcon_recipe, 32, 2048),
        (lambda images: create_compact_recipe(images, ()), 32, 192),
        (create_resnet_factory("resnet32"), 32, 4096),
        (create_resnet_factory("resnet32", extractor_pool=4), 32, 1024),
        (
            create_resnet_factory("resnet32", extractor_pool=4, extractor_blocks=(10, 11, 15)),
            32,
            512 + 2048,
        ),
        (create_resnet_factory("resnet18"), 84, 4608),
    ],
)
def test_feature_counts_match_the_papers(create_recipe, image_size, feature_count):
    recipe = create_recipe(np.zeros((2, image_size, image_size, 3), np.uint8))
    assert recipe.extractor.output_shape == (None, feature_count)


def build_functional_model(*stack):
    x = inputs = keras.Input((8, 8, 1))
    for layer in stack:
        x = layer(x)
    return keras.Model(inputs, x)


def pretrain_kernel(digits, strategy, checkpoint=None):
    """Pre-trains a small network for three epochs, and returns its convolution kernel."""
    with strategy.scope(), seed_initializers(0):
        model = build_functional_model(
            keras.layers.Conv2D(2, 3), keras.layers.Flatten(), keras.layers.Dense(4)
        )
    recipe = Recipe(
        model,
        model,
        augmentation.compose_augmentations(augmentation.flip_images, augmentation.rotate_images),
        compute_n_pairs_loss,
        lambda step_count: keras.optimizers.SGD(0.01, 0.9),
        16,
    )
    pretrain(
        recipe,
        digits.train.x[:40],
        digits.train.y[:40],
        epoch_count=3,
        seed=0,
        strategy=strategy,
        checkpoint=checkpoint,
    )
    return model.get_weights()[0]


def test_short_pretraining_gives_normalized_features(digits):
    model = build_functional_model(keras.layers.BatchNormalization(), keras.layers.Flatten())
    recipe = Recipe(
        model, model, lambda x, _: x, compute_n_pairs_loss, lambda _: keras.optimizers.SGD(), 64
    )
    x = digits.train.x[:64] * 15
    y = digits.train.y[:64]
    extractor = pretrain(recipe, x, y, epoch_count=1, seed=0, strategy=tf.distribute.get_strategy())
    assert 0.5 < np.std(extractor(x)) < 1.1


@pytest.mark.parametrize("has_gpu", [False, True])
def test_two_replicas_compute_the_loss_over_the_whole_batch(digits, has_gpu, monkeypatch):
    monkeypatch.setattr(pretraining, "has_gpu", lambda: has_gpu)
    mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    np.testing.assert_allclose(
        pretrain_kernel(digits, mirrored),
        pretrain_kernel(digits, tf.distribute.get_strategy()),
        atol=1e-4,
    )


def test_the_compiled_step_of_one_gpu_equals_the_cpu_step(digits, simulate_gpu):
    def pretrain_extractor():
        with seed_initializers(0):
            model = build_functional_model(
                keras.layers.Conv2D(2, 3, use_bias=False),
                keras.layers.BatchNormalization(),
                keras.layers.MaxPool2D(),
                keras.layers.Flatten(),
                keras.layers.Dense(4),
            )
        recipe = Recipe(
            model,
            model,
            augmentation.rotate_images,
            compute_n_pairs_loss,
            lambda _: keras.optimizers.SGD(),
            16,
        )
        x = digits.train.x[:40]
        y = digits.train.y[:40]
        strategy = tf.distribute.get_strategy()
        return pretrain(recipe, x, y, epoch_count=2, seed=0, strategy=strategy).get_weights()

    expected_weights = pretrain_extractor()
    simulate_gpu()
    for weight, expected in zip(pretrain_extractor(), expected_weights, strict=True):
        np.testing.assert_allclose(weight, expected, rtol=1e-3, atol=1e-4)


def test_interrupted_pretraining_resumes_exactly(digits, tmp_path, monkeypatch):
    strategy = tf.distribute.get_strategy()
    derive_seed = pretraining.derive_seed
    epochs = []
    expected_kernel = pretrain_kernel(digits, strategy)

    def interrupt_once(seed, epoch):
        epochs.append(epoch)
        if epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return derive_seed(seed, epoch)

    monkeypatch.setattr(pretraining, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(pretraining, "derive_seed", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        pretrain_kernel(digits, strategy, tmp_path / "checkpoint.npz")
    np.testing.assert_array_equal(
        pretrain_kernel(digits, strategy, tmp_path / "checkpoint.npz"), expected_kernel
    )
    assert epochs == [0, 1, 2, 2]
