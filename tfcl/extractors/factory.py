"""Creates an extractor from a custom Keras model, from a preset, or by pre-training."""

from pathlib import Path

import keras
import numpy as np

from tfcl.common.errors import UserError
from tfcl.common.seeds import seed_initializers
from tfcl.data.dataset import Labelled
from tfcl.data.samples import Samples, add_channel_axis
from tfcl.data.splits import resolve_split
from tfcl.extractors.adapters import adapt_extractor
from tfcl.extractors.extractor import Extractor
from tfcl.extractors.image_presets import load_image_preset
from tfcl.extractors.keras_files import copy_model, load_keras_file
from tfcl.extractors.options import FIRST_TASK, ExtractorOptions
from tfcl.extractors.patches import build_patch_extractor
from tfcl.extractors.pretraining import Recipe, pretrain
from tfcl.extractors.resnets import create_resnet_recipe
from tfcl.extractors.supcon import create_compact_recipe, create_supcon_recipe
from tfcl.extractors.text_presets import load_text_preset
from tfcl.training.devices import create_gpu_strategy, has_fast_bfloat16

_DEFAULT_SLOW_HINT = "To shorten it, use --extractor=supcon_small or fewer --extractor_epochs."


def create_extractor(
    options: ExtractorOptions,
    data: Labelled,
    checkpoint: Path | None = None,
    model: keras.Model | None = None,
    slow_hint: str = "",
) -> Extractor:
    """Wraps `model`, loads the extractor that `options` names, or pre-trains it on `data`.

    Args:
        options: The extractor's options.
        data: Determines the input shape, and is the pre-training set.
        checkpoint: The file in which pre-training saves its state, and from which it resumes.
        model: A custom model, which is copied and used instead of `options.extractor`.
        slow_hint: Is logged if pre-training will take more than an hour.
    """
    name = options.extractor
    x = data.x
    if model is not None:
        extractor = _wrap_custom_model(copy_model(model), x, options.image_size)
    elif name.endswith(".keras"):
        extractor = _wrap_custom_model(
            load_keras_file(Path(name).expanduser()), x, options.image_size
        )
    elif x.kind == "text" and not (options.needs_pretraining or name == "patches"):
        extractor = load_text_preset(name)
    elif x.kind != "image":
        raise UserError(
            f"--extractor={name} takes images, but the samples are {x.kind}s. Use --extractor=none."
        )
    elif name == "patches":
        shape = add_channel_axis(x.get_native_shape(options.image_size))
        extractor = Extractor(build_patch_extractor(shape, options.extractor_seed), shape)
    elif options.needs_pretraining:
        extractor = _pretrain_extractor(options, data, checkpoint, slow_hint)
    else:
        extractor = _load_preset_extractor(options, x)
    if options.extractor_adapter:
        adapt_extractor(
            extractor, _select_training_set(options, data), options.epochs, options.extractor_seed
        )
    return extractor.to_mirrored() if options.extractor_mirror else extractor


def create_recipe(options: ExtractorOptions, images: np.ndarray, class_count: int) -> Recipe:
    if options.extractor == "supcon":
        return create_supcon_recipe(images)
    if options.extractor == "supcon_small":
        return create_compact_recipe(images, options.extractor_symmetries)
    return create_resnet_recipe(options, images, class_count)


def _wrap_custom_model(model: keras.Model, x: Samples, image_size: int | None) -> Extractor:
    """Returns an extractor of `model`, whose unspecified input dimensions are those of `x`."""
    accepted_shape = tuple(model.inputs[0].shape[1:])
    native_shape = accepted_shape if all(accepted_shape) else x.get_native_shape(image_size)
    default_shape = tuple(
        accepted or native for accepted, native in zip(accepted_shape, native_shape, strict=False)
    )
    return Extractor(model, x.resolve_shape(accepted_shape, default_shape))


def _load_preset_extractor(options: ExtractorOptions, x: Samples) -> Extractor:
    name = options.extractor
    # Image files can be decoded as RGB, so three channels are the default.
    channel_count = add_channel_axis(x.get_input_shape((1, 1, 3)))[2]
    if channel_count not in (1, 3):
        raise UserError(
            f"--extractor={name} takes grayscale or RGB images, not {channel_count} channels."
        )
    if x.infer_units() == "fractions":
        raise UserError(f"--extractor={name} takes pixel values from 0 to 255. Rescale the images.")
    return load_image_preset(name, options.image_size, channel_count, options.extractor_features)


def _select_training_set(options: ExtractorOptions, data: Labelled) -> Labelled:
    if options.extractor_classes and options.extractor_classes != FIRST_TASK:
        labels = np.unique(data.y).tolist()
        tasks = resolve_split(options.extractor_classes, labels, "--extractor_classes")
        data = data.select_classes(sum(tasks, ()))
    if (class_count := len(np.unique(data.y))) < 2:
        raise UserError(
            f"Pre-training needs at least two classes, but received {class_count}. "
            "Add classes to --extractor_classes."
        )
    return data


def _pretrain_extractor(
    options: ExtractorOptions, data: Labelled, checkpoint: Path | None, slow_hint: str
) -> Extractor:
    data = _select_training_set(options, data)
    labels, class_ids = np.unique(data.y, return_inverse=True)
    images = data.x.load(add_channel_axis(data.x.get_native_shape(options.image_size)))
    strategy = create_gpu_strategy()
    dtype = options.extractor_precision
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bfloat16() else "float32"
    with strategy.scope(), seed_initializers(options.extractor_seed):
        recipe = create_recipe(options, images, len(labels))
    model = pretrain(
        recipe,
        images,
        class_ids,
        epoch_count=options.epochs,
        seed=options.extractor_seed,
        strategy=strategy,
        dtype=dtype,
        checkpoint=checkpoint,
        slow_hint=slow_hint or _DEFAULT_SLOW_HINT,
    )
    return Extractor(model, images.shape[1:])
