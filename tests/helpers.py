import numpy as np
import pandas as pd
from PIL import Image

from tfcl.methods import METHODS, Training, get_method_class
from tfcl.methods.base import Task
from tfcl.testing import create_blobs as create_blobs

SMALL = {"hidden": (32,), "batch_size": 16, "learning_rate": 0.01, "iterations": 150}
SMALL_VAE = SMALL | {"latent": 4, "gating": 0.2, "iterations": 300}
SMALL_OPTIONS = {
    "ar": {"components": 25, "schedule_scale": 0.3},
    "sft": SMALL | {"first_learning_rate": 0.01},
    "dgr": SMALL
    | {
        "latent": 4,
        "encoder": (32,),
        "decoder": (32,),
        "generator_learning_rate": 0.01,
        "generator_epochs": 60,
    },
    "mir": {
        "samples": 400,
        "rounds": 2,
        "ascents": 1,
        "classifier_steps": 5,
        "learning_rate": 0.1,
        "generator_learning_rate": 0.003,
    },
    "ltp": SMALL_VAE | {"cycles": 1},
    "bir": SMALL_VAE,
    "bir_si": SMALL_VAE | {"strength": 0.1},
    "ranpac": {"projections": 64},
    **dict.fromkeys(("joint", "er", "derpp", "er_ace", "agem", "icarl"), SMALL),
    **dict.fromkeys(("ewc", "si", "lwf"), SMALL),
}


def create_method(name, size=6, capacity=4, known=(0, 0), scenario=None, **options):
    """Returns an unfitted method. `known` is its class count before and after the current task."""
    training = Training(method=name, scenario=scenario)
    method = get_method_class(name)(METHODS[name].options(**options), training, (size,), capacity)
    method.known_before.assign(known[0])
    method.known.assign(known[1])
    return method


def create_task(x, y, old_classes=0):
    return Task(np.float32(x), np.int32(y), int(old_classes > 0), old_classes, seed=1)


def write_images(directory, colors, count=6, size=(10, 8), seed=0):
    """Writes `count` noisy images per class of `colors`, a map from class name to mean color."""
    generator = np.random.default_rng(seed)
    for name, color in colors.items():
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.clip(color + generator.normal(0, 12, (*size, 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(directory / name / f"{index}.png")
    return directory


def apply_dense(layer, x):
    return x @ layer.kernel.numpy() + (layer.bias.numpy() if layer.use_bias else 0)


def apply_relu(x):
    return np.maximum(x, 0)


def create_animals(row_count=120, seed=0, labels=("cat", "None")):
    """Returns a table whose `body mass` and `habitat` predict the label, with missing values."""
    rng = np.random.default_rng(seed)
    y = np.array(labels)[np.arange(row_count) % len(labels)]
    frame = pd.DataFrame(
        {
            "body mass": [1000.5 * len(label) + rng.integers(200) for label in y],
            "habitat": [f"près de {label}" for label in y],
            "tame": rng.random(row_count) < 0.5,
            "age": pd.array(rng.integers(9, size=row_count), "Int64"),
        }
    )
    frame.loc[::7, "body mass"] = np.nan
    frame.loc[3::7, ["habitat", "age"]] = None
    return frame, y
