"""Gen-MIR: replays the generated samples whose loss the next update would increase most."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfcl.common.progress import track_progress
from tfcl.layers import GatedDense, GaussianHead
from tfcl.layers.stacks import build_fan_in_dense
from tfcl.layers.vae import Gaussian
from tfcl.methods.base import Method, Report, Task
from tfcl.methods.interfaces import Autoencoding
from tfcl.methods.losses import compute_binary_cross_entropy, compute_cross_entropy
from tfcl.methods.replay.options import InterferedRetrievalOptions
from tfcl.methods.scenarios import TrainingSet, compute_current_weight
from tfcl.training.keys import fold_in_key
from tfcl.training.loop import Loop, run_inner_loop
from tfcl.training.optimizers import Adam, compute_gradients
from tfcl.training.state import Stateful, collect_variables, copy_weights

_LATENT_SIZE = 50
_WARM_UP_SAMPLES = 1000
_CLASSIFIER_WIDTH = 400
_CLASSIFIER_DROPOUT_RATE = 0.2
_VAE_WIDTH = 128
_VAE_DROPOUT_RATE = 0.4


def _apply_dropout(x: tf.Tensor, rate: float, key: tf.Tensor | None) -> tf.Tensor:
    """Returns `x` unchanged if `key` is None, as it is outside training."""
    return (
        x
        if key is None
        else tf.nn.experimental.stateless_dropout(x, rate, fold_in_key(key, "drop"))
    )


class GatedClassifier(Stateful):
    def __init__(self, feature_count: int, class_count: int) -> None:
        self.hidden = GatedDense(_CLASSIFIER_WIDTH, "relu", name="hidden")
        self.head = GatedDense(class_count, name="head")
        self.hidden.build((None, feature_count))
        self.head.build((None, _CLASSIFIER_WIDTH))

    def declare_state(self) -> dict[str, Any]:
        return {
            "hidden": self.hidden,
            "head": self.head,
        }

    def __call__(self, x: tf.Tensor, key: tf.Tensor | None = None) -> tf.Tensor:
        return self.head(_apply_dropout(self.hidden(x), _CLASSIFIER_DROPOUT_RATE, key))


class SmallVAE(Stateful):
    def __init__(self, feature_count: int) -> None:
        self.encoder = build_fan_in_dense(feature_count, _VAE_WIDTH, "encoder", "relu")
        self.head = GaussianHead(_LATENT_SIZE)
        self.head.build((None, _VAE_WIDTH))
        self.decoder = build_fan_in_dense(_LATENT_SIZE, _VAE_WIDTH, "decoder", "relu")
        self.output = build_fan_in_dense(_VAE_WIDTH, feature_count, "output")

    def declare_state(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder,
            "head": self.head,
            "decoder": self.decoder,
            "output": self.output,
        }

    def encode(self, x: tf.Tensor, key: tf.Tensor | None = None) -> Gaussian:
        mean, raw_variance = self.head(_apply_dropout(self.encoder(x), _VAE_DROPOUT_RATE, key))
        return Gaussian(mean, tf.math.log(tf.nn.softplus(raw_variance) + 1e-12))

    def decode(self, z: tf.Tensor, key: tf.Tensor | None = None) -> tf.Tensor:
        return self.output(_apply_dropout(self.decoder(z), _VAE_DROPOUT_RATE, key))

    def generate(self, z: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(self.decode(z))

    def compute_losses(self, x: tf.Tensor, beta: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Returns [batch] reconstruction losses plus `beta` times a one-sample KL estimate."""
        latent = self.encode(x, key)
        z = latent.draw(key)
        divergence = latent.compute_log_density(z) + tf.reduce_sum(tf.square(z), axis=1) / 2
        return (
            compute_binary_cross_entropy(x, self.decode(z, fold_in_key(key, "decoder")))
            + beta * divergence
        )


class InterferedRetrieval(Method[InterferedRetrievalOptions], Autoencoding):
    """Aljundi et al., "Online continual learning with maximally interfered retrieval" (2019).

    For each new batch, a virtual copy of a network takes one step on it. Latents z then maximize

        objective = interference·(loss of the virtual copy on decoder(z)) − entropy + diversity

    and the teacher decoder's outputs for them are replayed. This is done for the VAE, then for the
    classifier.
    """

    # `learn` copies the teacher models, so a call per mini-batch would disable distillation.
    by_call = False

    def build(self) -> None:
        self.classifier = GatedClassifier(self.size, self.capacity)
        self._teacher_classifier = GatedClassifier(self.size, self.capacity)
        self._virtual_classifier = GatedClassifier(self.size, self.capacity)
        self.vae = SmallVAE(self.size)
        self._teacher_vae = SmallVAE(self.size)
        self._virtual_vae = SmallVAE(self.size)
        self.adam = Adam(collect_variables(self.vae), self.options.generator_learning_rate)
        self._current_weight = keras.Variable(1.0, trainable=False)
        self._first_loop = Loop(
            lambda key, x, y, _: self.step(key, x, y, replay=False), block_steps=32
        )
        self._replay_loop = Loop(
            lambda key, x, y, _: self.step(key, x, y, replay=True), block_steps=16
        )

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "classifier": self.classifier,
            "vae": self.vae,
            "adam": self.adam,
        }

    def learn(self, task: Task) -> Report:
        options = self.options
        copy_weights(self.classifier, self._teacher_classifier)
        copy_weights(self.vae, self._teacher_vae)
        self._current_weight.assign(compute_current_weight(task, self.training.scenario))
        sample_count = (task.index == 0 and options.first_samples) or options.samples
        batch_size = task.stream or options.batch_size
        step_count = self.steps_for(task, sample_count / batch_size)
        training_set = TrainingSet.from_task(task, batch_size)
        loop = self._replay_loop if task.index else self._first_loop
        with track_progress("Training", step_count) as advance:
            loop.run(training_set.create_batches(), step_count, task.seed, advance)
        replayed_count = 2 * step_count * options.rounds * options.batch_size * bool(task.index)
        report = training_set.create_report(step_count)
        return dataclasses.replace(report, replayed_samples=replayed_count)

    def step(self, key: tf.Tensor, x: tf.Tensor, y: tf.Tensor, *, replay: bool) -> tf.Tensor:
        """Trains the VAE, then the classifier, on one batch. Returns the sum of their losses."""
        options = self.options
        labels = tf.one_hot(y, self.capacity)
        seen_count = tf.cast(key[1] + 1, tf.float32) * x.shape[0]  # key[1] is the step's index.
        beta = tf.minimum(seen_count / self.scheduled(_WARM_UP_SAMPLES), 1)
        vae_x = x
        classifier_x = x
        weights = tf.fill(x.shape[:1], 1 / x.shape[0])
        if replay:
            vae_x = tf.concat([x, self.retrieve_for_vae(x, beta, fold_in_key(key, "vae"))], 0)
            retrieved = self.retrieve_for_classifier(x, labels, fold_in_key(key, "classifier"))
            classifier_x = tf.concat([x, retrieved], 0)
            labels = tf.concat([labels, tf.nn.softmax(self._compute_teacher_logits(retrieved))], 0)
            # Doubled, so that the constant scenario's w = ½ scales neither term.
            replay_weight = (
                2 * (1 - self._current_weight) * options.replay_weight / retrieved.shape[0]
            )
            weights = tf.concat(
                [2 * self._current_weight * weights, tf.fill(retrieved.shape[:1], replay_weight)], 0
            )

        def run_vae_step(step_index: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            return self.adam.minimize(
                lambda: tf.reduce_sum(
                    weights * self.vae.compute_losses(vae_x, beta, fold_in_key(key, step_index))
                )
            )

        def run_classifier_step(step_index: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            def compute_loss() -> tf.Tensor:
                logits = self.mask_logits(
                    self.classifier(classifier_x, fold_in_key(key, -1 - step_index))
                )
                return tf.reduce_sum(weights * compute_cross_entropy(labels, logits))

            return self._apply_sgd_step(compute_loss, self.classifier, destination=self.classifier)

        vae_loss = run_inner_loop(options.generator_steps, run_vae_step, 0.0)
        return vae_loss + run_inner_loop(options.classifier_steps, run_classifier_step, 0.0)

    def _apply_sgd_step(
        self, compute_loss: Callable[[], tf.Tensor], network: Stateful, destination: Stateful
    ) -> tf.Tensor:
        """Writes `network`'s weights after one SGD step to `destination`. Returns the loss."""
        weights = collect_variables(network)
        loss, gradients = compute_gradients(compute_loss, weights)
        for name, target in collect_variables(destination).items():
            target.assign(weights[name] - self.options.learning_rate * gradients[name])
        return loss

    def retrieve_for_classifier(self, x: tf.Tensor, labels: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        self._apply_sgd_step(
            lambda: tf.reduce_mean(
                compute_cross_entropy(labels, self.mask_logits(self.classifier(x)))
            ),
            self.classifier,
            destination=self._virtual_classifier,
        )
        return self._retrieve_samples(self.compute_classifier_interference, key)

    def retrieve_for_vae(self, x: tf.Tensor, beta: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        self._apply_sgd_step(
            lambda: tf.reduce_mean(self.vae.compute_losses(x, beta, key)),
            self.vae,
            destination=self._virtual_vae,
        )
        return self._retrieve_samples(self.compute_vae_interference, key)

    def compute_classifier_interference(
        self, x: tf.Tensor, teacher_probabilities: tf.Tensor
    ) -> tf.Tensor:
        return compute_cross_entropy(
            teacher_probabilities, self.mask_logits(self._virtual_classifier(x))
        )

    def compute_vae_interference(self, x: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return (
            self._virtual_vae.encode(x).compute_kl_divergence()
            - self._teacher_vae.encode(x).compute_kl_divergence()
        )

    def compute_retrieval_objective(
        self,
        z: tf.Tensor,
        previous_latents: tf.Tensor,
        round_count: tf.Tensor,
        compute_interference: Callable[..., tf.Tensor],
    ) -> tf.Tensor:
        """Returns a scalar that rewards interference, low teacher entropy and diversity.

        Args:
            z: [batch, latent], the latents of this round.
            previous_latents: [rounds, batch, latent]. Diversity is the mean squared difference
                between `z` and the first `round_count` entries.
            round_count: The number of completed rounds.
            compute_interference: Maps the decoded samples and the teacher's probabilities for them
                to [batch] values.
        """
        x = self._teacher_vae.generate(z)
        logits = self._compute_teacher_logits(x)
        probabilities = tf.nn.softmax(logits)
        entropy = compute_cross_entropy(probabilities, logits)
        round_mask = tf.sequence_mask(round_count, previous_latents.shape[0], tf.float32)
        distances = tf.reduce_mean(tf.square(z - previous_latents), axis=(1, 2))
        diversity = tf.reduce_sum(round_mask * distances) / tf.maximum(tf.reduce_sum(round_mask), 1)
        interference = self.options.interference * compute_interference(x, probabilities)
        return tf.reduce_mean(interference - entropy) + diversity

    def _retrieve_samples(
        self, compute_interference: Callable[..., tf.Tensor], key: tf.Tensor
    ) -> tf.Tensor:
        """Returns [rounds · batch_size, features], decoded from the optimized latents."""
        options = self.options
        initial_latents = tf.random.stateless_normal(
            (options.rounds, options.batch_size, _LATENT_SIZE), fold_in_key(key, "prior")
        )

        def run_round(round_index: tf.Tensor, latents: tf.Tensor) -> tf.Tensor:
            def apply_gradient_step(_: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(z)
                    objective = self.compute_retrieval_objective(
                        z, latents, round_index, compute_interference
                    )
                return z + tape.gradient(objective, z)

            z = run_inner_loop(options.ascents, apply_gradient_step, initial_latents[round_index])
            z = tf.where(tf.reduce_all(tf.math.is_finite(z)), z, initial_latents[round_index])
            return tf.where(tf.range(options.rounds)[:, None, None] == round_index, z, latents)

        return self._teacher_vae.generate(
            tf.reshape(
                run_inner_loop(options.rounds, run_round, initial_latents), (-1, _LATENT_SIZE)
            )
        )

    def _compute_teacher_logits(self, x: tf.Tensor) -> tf.Tensor:
        return self.mask_logits(self._teacher_classifier(x), old_classes_only=True)

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        return self.classifier(x)

    def sample_with_cycles(self, count: int, key: tf.Tensor, cycle_count: int) -> tf.Tensor:
        x = self.vae.generate(tf.random.stateless_normal((count, _LATENT_SIZE), key))
        for cycle_index in range(cycle_count):
            x = self.vae.generate(self.vae.encode(x).draw(fold_in_key(key, cycle_index)))
        return x

    def compute_latents(self, x: tf.Tensor) -> tf.Tensor:
        return self.vae.encode(x).mean
