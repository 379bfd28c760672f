"""The inputs of the stored fixtures. Changing them invalidates the stored predictions."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from sklearn.datasets import load_digits

import tfcl
from tfcl.methods.base import Method, Report


def create_table(labels, row_count=40, seed=0):
    """Returns `row_count` rows per label: numeric and categorical columns with missing values."""
    y = np.repeat(labels, row_count)
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "income": generator.normal(3000 + 1500 * y, 500).round(),
            "age": generator.normal(50 - 8 * y, 6).round(1),
            "region": np.array(["north", "south", "süd-ost", "west"])[
                y + generator.integers(2, size=len(y))
            ],
            "member": generator.random(len(y)) < 0.2 + 0.3 * y,
        }
    )
    for column in ("age", "region"):
        frame.loc[generator.random(len(y)) < 0.15, column] = np.nan
    return frame, y


def create_images(labels, split="train"):
    digits = load_digits()
    is_test = np.arange(len(digits.target)) % 5 == 0
    selected = np.isin(digits.target, labels) & (is_test == (split == "test"))
    return digits.images[selected, ..., None].astype(np.uint8), digits.target[selected]


def create_texts():
    texts = ["Café!", "cafe", "cafes", "cafe cafe !", "lost card", "cards lost", "card", "lost !"]
    return texts, ["food"] * 4 + ["bank"] * 4


class ProjectedMean(Method):
    """A plugin whose state is in a variable, a dictionary, a list and nested layers."""

    def build(self):
        layers = [keras.layers.Dense(8, "tanh", name="first"), keras.layers.Dense(8, name="second")]
        self.network = keras.Sequential([keras.Input((self.size,)), *layers])
        self.totals = {"sums": [keras.Variable("zeros", (self.capacity, 8))]}
        self.counts = keras.Variable("zeros", (self.capacity, 1))

    def learn(self, task):
        memberships = tf.one_hot(task.y, self.capacity, axis=0)
        self.totals["sums"][0].assign_add(memberships @ self.network(task.x))
        self.counts.assign_add(tf.reduce_sum(memberships, axis=1, keepdims=True))
        return Report(steps=1)

    def logits(self, x):
        means = self.totals["sums"][0] / tf.maximum(self.counts, 1)
        return -tf.norm(self.network(x)[:, None] - means, axis=2)


def register_plugin():
    tfcl.register("plugin", ProjectedMean)
