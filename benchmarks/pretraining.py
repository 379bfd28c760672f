"""Times one pre-training step on a CPU, against stock Keras and, if it is installed, PyTorch.

python -m benchmarks.pretraining [supcon supcon_small resnet32 resnet18]
"""

import importlib.util
import sys

import numpy as np
import tensorflow as tf

from benchmarks import RNG, measure_seconds
from tfcl.extractors.factory import create_recipe
from tfcl.extractors.options import ExtractorOptions
from tfcl.extractors.pretraining import create_training_step
from tfcl.training.devices import describe_device, has_fast_bfloat16
from tfcl.training.keys import create_key

CLASS_COUNT = 10
ROUND_COUNT = 5


def build_optimizer(recipe):
    optimizer = recipe.optimizer(1000)
    optimizer.build(recipe.network.trainable_variables)
    return optimizer


def create_tfcl_step(recipe, images, class_ids, dtype):
    step = create_training_step(
        recipe, build_optimizer(recipe), tf.distribute.get_strategy(), dtype
    )
    step = tf.function(step, autograph=False)
    return lambda: float(step(create_key(0), images, class_ids))


def create_keras_step(recipe, images, class_ids):
    """Returns a call of `train_on_batch`, which includes no augmentation."""
    recipe.network.compile(
        recipe.optimizer(1000), lambda y, out: recipe.loss(out, tf.cast(y, "int64"))
    )
    return lambda: recipe.network.train_on_batch(np.float32(images), class_ids)


def get_torch_arguments(recipe, images, dtype):
    """Returns the arguments of `torch_steps.create_pretraining_step`, as JSON values."""
    layer_indices = {id(layer.output): index for index, layer in enumerate(recipe.network.layers)}
    layers = [
        {
            "kind": type(layer).__name__,
            "config": layer.get_config(),
            "input_width": tf.nest.flatten(layer.input)[0].shape[-1],
            "source_indices": [layer_indices[id(x)] for x in tf.nest.flatten(layer.input)],
        }
        for layer in recipe.network.layers[1:]
    ]
    return {
        "layers": layers,
        "batch_shape": images.shape,
        "class_count": CLASS_COUNT,
        "is_contrastive": recipe.extractor.name.startswith("supcon"),
        "dtype": dtype,
    }


def create_inputs(name):
    """Returns the extractor's recipe, and one batch of random images and class ids."""
    side = 84 if name == "resnet18" else 32
    images = RNG.integers(0, 256, (256, side, side, 3), np.uint8)
    recipe = create_recipe(ExtractorOptions(extractor=name), images, CLASS_COUNT)
    return recipe, images[: recipe.batch_size], RNG.integers(0, CLASS_COUNT, recipe.batch_size)


def compare_steps(name):
    recipe, *batch = create_inputs(name)
    steps = {
        "tfcl": create_tfcl_step(recipe, *batch, "float32"),
        "Keras": create_keras_step(recipe, *batch),
    }
    if has_fast_bfloat16():
        steps["tfcl, bfloat16"] = create_tfcl_step(recipe, *batch, "bfloat16")
    if importlib.util.find_spec("torch"):
        from benchmarks.torch_steps import create_pretraining_step

        torch_arguments = get_torch_arguments(recipe, batch[0], "float32")
        steps["PyTorch"] = create_pretraining_step(**torch_arguments, device="cpu")
    # Interleaved, so that a change in machine load affects all equally. The first round compiles.
    rounds = [[measure_seconds(step) for step in steps.values()] for _ in range(ROUND_COUNT + 1)]
    durations = np.median(rounds[1:], axis=0)
    for label, seconds in zip(steps, durations, strict=True):
        print(f"{name:14}{label:16}{seconds:6.3f} s {seconds / durations[0]:5.2f}x", flush=True)


if __name__ == "__main__":
    print(describe_device())
    for name in sys.argv[1:] or ("supcon", "supcon_small", "resnet32", "resnet18"):
        compare_steps(name)
