"""Adiabatic Replay: a mixture that replays only samples that are similar to the new data."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfcl.backend import tensorflow_backend
from tfcl.backend.transforms import compute_regression_logits
from tfcl.common.batching import map_batches
from tfcl.common.progress import track_progress
from tfcl.common.seeds import derive_seed
from tfcl.layers import AnnealingControl, GaussianMixture, Readout
from tfcl.layers.annealing import DECAY
from tfcl.layers.gaussian_mixture import MAX_SQRT_PRECISION
from tfcl.methods.base import Generative, Method, Report, Task
from tfcl.methods.replay.options import AdiabaticReplayOptions
from tfcl.methods.scenarios import TrainingSet
from tfcl.training.devices import disable_tf32
from tfcl.training.keys import create_key, fold_in_key
from tfcl.training.loop import Loop

_IDENTITY_SIGMA = 0.2  # Below this σ, the neighborhood is the identity to five digits.
_CONVERGENCE_STEPS = 5000  # The steps in which the means converge at the default learning rate.
_ANNEALING_WINDOW_STEPS = 100
_MAX_READOUT_RATE_MULTIPLIER = 50  # For a short schedule or a stream.
_NOISE_DAMPING = 0.1  # The factor of the noise on variants in the authors' released code.
_MIN_RELATIVE_SCORE = -28.0  # A score this far below the maximum has a responsibility under 10⁻¹².


class AdiabaticReplay(Method[AdiabaticReplayOptions], Generative):
    """Krawczyk and Gepperth, "Adiabatic replay for continual learning" (2023).

    A Gaussian mixture on a torus maximizes the batch mean of max_j Σ_k g_jk·score_k(x), while
    annealing narrows the neighborhood g. A linear read-out maps its responsibilities to classes.
    Before a task, one variant per new sample is drawn from a similar component and labelled by the
    previous model. Batches are half new samples and half variants, so a task's cost depends only
    on its sample count.
    """

    def build(self) -> None:
        options = self.options
        self.mixture = GaussianMixture(
            options.components, options.learn_precisions, options.learn_weights, name="mixture"
        )
        self.mixture.build((None, self.size))
        self.readout = Readout(self.capacity, name="readout")
        self.readout.build((None, options.components))
        self.initial_learning_rate = keras.Variable(
            options.learning_rate, dtype="float32", trainable=False
        )
        self._readout_rate_multiplier = keras.Variable(1.0, trainable=False)
        annealing = AnnealingControl(window=self.scheduled(_ANNEALING_WINDOW_STEPS))
        annealing.build(())
        self._annealing = annealing
        self._loops = (
            Loop(
                functools.partial(self.run_step, use_neighborhood=True),
                until=lambda: annealing.is_finished | (annealing.sigma < _IDENTITY_SIGMA),
            ),
            Loop(
                functools.partial(self.run_step, use_neighborhood=False),
                until=lambda: annealing.is_finished,
            ),
        )

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "mixture": self.mixture,
            "readout.readout.kernel": self.readout.kernel,
            "first_rate": self.initial_learning_rate,
        }

    def learn(self, task: Task) -> Report:
        options = self.options
        annealing = self._annealing
        activated_fraction = None
        if task.old_class_count:
            best_components = map_batches(lambda x: tf.argmax(self.mixture(x), axis=1), task.x)
            activated_fraction = len(np.unique(best_components)) / options.components
        else:
            self.mixture.move_origin(task.x.mean(axis=0))

        training_set = TrainingSet.create_with_replay(
            task, options.batch_size, "constant", lambda _: self._generate_replay(task)
        )
        max_steps = self.steps_for(task, options.epochs * training_set.steps_per_epoch)
        annealing.restart(self._compute_initial_sigma(task), max_steps)
        multiplier = (
            _MAX_READOUT_RATE_MULTIPLIER if task.stream else 1 / self.training.schedule_scale
        )
        self._readout_rate_multiplier.assign(min(max(multiplier, 1), _MAX_READOUT_RATE_MULTIPLIER))
        batches = training_set.create_batches()
        step_count = 0
        with disable_tf32(), track_progress("Annealing", float(annealing.needed)) as advance:
            for loop in self._loops:
                step_count += loop.run(
                    batches, max_steps, task.seed, lambda _: advance(float(annealing.reductions))
                )
        self.initial_learning_rate.assign(self._compute_learning_rate())
        metrics = {"activated_components": activated_fraction}
        return dataclasses.replace(training_set.create_report(step_count), figures=metrics)

    def _compute_initial_sigma(self, task: Task) -> float:
        first_task_sigma = math.sqrt(self.options.components / 8)
        if task.stream:  # A task is one step, so the neighborhood narrows with each mini-batch.
            return max(first_task_sigma * DECAY**task.index, self.options.replay_sigma)
        return self.options.replay_sigma if task.old_class_count else first_task_sigma

    def run_step(
        self, key: tf.Tensor, x: tf.Tensor, y: tf.Tensor, _: tf.Tensor, *, use_neighborhood: bool
    ) -> tf.Tensor:
        """Updates the mixture, the read-out and the annealing. Returns the negated objective."""
        # A shortened schedule takes larger steps, though none that would overshoot a sample.
        base_rate = self._compute_learning_rate()
        scaled_rate = base_rate * _CONVERGENCE_STEPS / tf.cast(self._annealing.budget, tf.float32)
        learning_rate = tf.maximum(base_rate, tf.minimum(scaled_rate, MAX_SQRT_PRECISION**-2))
        objective, scores = self.mixture.apply_gradient_step(
            x, learning_rate, self._annealing.sigma if use_neighborhood else None
        )
        options = self.options
        readout_rate = self._readout_rate_multiplier * (
            options.readout_learning_rate / options.readout_outputs
        )
        self.readout.apply_gradient_step(compute_responsibilities(scores, axis=0), y, readout_rate)
        self._annealing(objective)
        return -objective

    def _compute_learning_rate(self) -> tf.Tensor:
        reduction_count = tf.cast(self._annealing.reductions, tf.float32)
        decayed_rate = self.initial_learning_rate * DECAY**reduction_count
        return tf.maximum(
            decayed_rate, min(self.options.final_learning_rate, self.options.learning_rate)
        )

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        return compute_regression_logits(
            self.readout(compute_responsibilities(self.mixture(x))), tensorflow_backend
        )

    def _generate_replay(self, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """Returns one variant per row of `task.x`, and the old class predicted for each."""
        seed = derive_seed(task.seed, "variants")
        keys = (create_key(seed, batch_index) for batch_index in range(len(task.y)))
        variants = map_batches(lambda x: self.generate_variants(x, next(keys)), task.x)
        class_ids = map_batches(
            lambda x: tf.argmax(self.mask_logits(self.logits(x), old_classes_only=True), 1),
            variants,
        )
        return variants, class_ids

    def generate_variants(self, x: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Returns [batch, features]: per row of `x`, a sample from one of its `top` components."""
        activations = compute_responsibilities(self.mixture(x))
        if self.options.query == "readout":
            activations = self.readout.invert(self.readout(activations))
        top_count = min(self.options.top, self.options.components)
        top_activations, top_indices = tf.math.top_k(activations, top_count)
        ranks = tf.random.stateless_categorical(tf.math.log(top_activations + 1e-30), 1, key)
        return self._draw_samples(tf.gather(top_indices, ranks[:, 0], batch_dims=1), key)

    def pictures(self) -> dict[str, tf.Tensor]:
        return super().pictures() | {"prototypes": self.mixture.means}

    def responses(self, x: np.ndarray) -> dict[str, tf.Tensor]:
        return {"variants": self.generate_variants(x, create_key(0))}

    def sample(self, count: int, key: tf.Tensor) -> tf.Tensor:
        return self._draw_samples(
            tf.random.stateless_categorical(self.mixture.logits[None], count, key)[0], key
        )

    def _draw_samples(self, component_indices: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Returns [batch, features] in [0, 1], one sample per entry of `component_indices`."""
        means = self.mixture.means
        sqrt_precisions = tf.gather(
            tf.broadcast_to(self.mixture.sqrt_precisions, means.shape), component_indices
        )
        deviation = (
            1 / sqrt_precisions
            if self.options.noise == "full"
            else tf.where(sqrt_precisions < MAX_SQRT_PRECISION, _NOISE_DAMPING / sqrt_precisions, 0)
        )
        noise_key = fold_in_key(key, "noise")
        noise = deviation * tf.random.stateless_normal(tf.shape(sqrt_precisions), noise_key)
        x = tf.clip_by_value(tf.gather(means, component_indices) + noise, 0, 1)
        normalize = self.options.normalize_variants
        # Most images have a white pixel. Most feature vectors stay far below 1.
        if normalize or (normalize is None and self.kind == "image"):
            return tf.math.divide_no_nan(x, tf.reduce_max(x, axis=1, keepdims=True))
        return x


def compute_responsibilities(scores: tf.Tensor, axis: int = 1) -> tf.Tensor:
    """Returns the softmax of `scores` along `axis`, with 0 for negligible values.

    Unlike `tf.nn.softmax`, it neither transposes nor produces denormals, which are slow.
    """
    relative_scores = scores - tf.reduce_max(scores, axis, keepdims=True)
    exponentials = tf.where(
        relative_scores < _MIN_RELATIVE_SCORE,
        0.0,
        tf.exp(tf.maximum(relative_scores, _MIN_RELATIVE_SCORE)),
    )
    return exponentials * (1 / tf.reduce_sum(exponentials, axis, keepdims=True))
