"""Times AR against the textbook step on a Fashion-MNIST sequence, and the mixture against AR.

Times are those of whole tasks, including tracing, compilation and the generation of variants.
"""

import numpy as np
import tensorflow as tf

from benchmarks import measure_best_seconds, measure_seconds
from benchmarks.textbook import TextbookAR
from tfcl import Learner
from tfcl.data.dataset import Labelled
from tfcl.data.readers.sources import load_dataset, resolve_data_directory
from tfcl.data.splits import resolve_split


def fit_sequence(learner, data):
    for classes in resolve_split("D5-1^5A", range(10)):
        task = data.select_classes(classes)
        learner.partial_fit(task.x, task.y)
    learner.predict(data.x[:1])  # The mixture derives its scorer on the first prediction.


def compare_with_textbook(name, data, schedule_scale):
    """Prints AR's step time and its baselines. Returns the seconds of the whole sequence."""
    learner = Learner("ar", schedule_scale=schedule_scale)
    total_seconds = measure_seconds(lambda: fit_sequence(learner, data))
    tasks = learner.tasks
    step_count = sum(task["steps"] for task in tasks)
    step_seconds = sum(task["train_seconds"] for task in tasks) / step_count

    x = tf.constant(learner.transform(data.x[:225]))
    textbook = TextbookAR(x, tf.zeros((225, 10)))
    batch = (x[:100], tf.constant(data.y[:100]), tf.constant(1.0), 0.01, 0.005)
    textbook_seconds = measure_best_seconds(lambda: textbook.step(*batch), 20)
    multiply = tf.function(lambda a, b: tf.matmul(a, b, transpose_b=True), jit_compile=True)
    rows = tf.tile(x[:100], (20, 1))
    product_seconds = measure_best_seconds(lambda: multiply(rows, x), 10) / 20
    print(
        f"{name}: step {step_seconds * 1e3:.3f} ms, textbook {textbook_seconds * 1e3:.1f} ms: "
        f"{textbook_seconds / step_seconds:.0f}x"
    )
    print(
        f"  matrix product at peak throughput {product_seconds * 1e3:.3f} ms: "
        f"at most {textbook_seconds / product_seconds:.0f}x"
    )
    for field in ("steps", "train_seconds"):
        print(
            f"  {field}: {[round(task[field], 1) for task in tasks]}, last / second "
            f"{tasks[-1][field] / tasks[1][field]:.2f}"
        )
    return total_seconds


if __name__ == "__main__":
    fashion = load_dataset("fashion_mnist", resolve_data_directory(None)).train
    fashion = Labelled(fashion.x.values, fashion.y)
    ar_seconds = compare_with_textbook("Fashion-MNIST", fashion, 1)
    mixture_seconds = measure_seconds(lambda: fit_sequence(Learner("mixture"), fashion))
    print(
        f"The sequence: ar {ar_seconds:.1f} s, mixture {mixture_seconds:.1f} s: "
        f"{ar_seconds / mixture_seconds:.1f}x"
    )

    projection = np.random.default_rng(0).standard_normal((784, 2048), np.float32)
    features = np.maximum(fashion.x[:30_000].reshape(-1, 784) @ projection, 0)
    compare_with_textbook(
        "2048 random features of it, half the schedule", Labelled(features, fashion.y[:30_000]), 0.5
    )
