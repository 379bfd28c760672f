"""Deep generative replay: a conditional VAE generates samples of the old classes."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.common.batching import map_batches
from tfcl.common.progress import track_progress
from tfcl.common.seeds import derive_seed
from tfcl.layers import ConditionalDecoder, ConditionalEncoder
from tfcl.methods.base import Report, Task, draw_class_ids
from tfcl.methods.classifier import Classifier
from tfcl.methods.interfaces import Autoencoding
from tfcl.methods.losses import compute_binary_cross_entropy
from tfcl.methods.replay.options import GenerativeReplayOptions
from tfcl.methods.scenarios import TrainingSet
from tfcl.training.keys import create_key, fold_in_key
from tfcl.training.loop import Loop
from tfcl.training.optimizers import Adam
from tfcl.training.state import collect_variables


class GenerativeReplay(Classifier[GenerativeReplayOptions], Autoencoding):
    """Shin et al., "Continual learning with deep generative replay" (2017), with a VAE.

    Before a task, the generator draws samples of the old classes and the old classifier labels
    them. On those and the new samples, the generator minimizes

        BCE(x, decoder(z, y)) + KL(q(z | x, y) ‖ N(0, I))

    and the classifier its cross-entropy.
    """

    def build(self) -> None:
        super().build()
        options = self.options
        is_image = self.kind == "image"
        convolutional = is_image and options.convolutional
        self.encoder = ConditionalEncoder(
            options.encoder or ((512, 256) if is_image else (2000, 2000)),
            options.latent,
            self.shape if convolutional else None,
        )
        self.decoder = ConditionalDecoder(
            options.decoder or ((256, 512) if is_image else (128, 512, 1024)),
            self.shape,
            convolutional,
        )
        self.encoder.build((None, self.size), (None, self.capacity))
        self.decoder.build((None, options.latent), (None, self.capacity))
        weights = collect_variables({"encoder": self.encoder, "decoder": self.decoder})
        self.generator_adam = Adam(weights, options.generator_learning_rate)
        self._generator_loop = Loop(
            self.run_generator_step, convolutional=convolutional, block_steps=64
        )

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "encoder": self.encoder,
            "decoder": self.decoder,
            "generator_adam": self.generator_adam,
        }

    def learn(self, task: Task) -> Report:
        options = self.options
        training_set = TrainingSet.create_with_replay(
            task,
            options.batch_size,
            self.training.scenario,
            lambda count: self._generate_replay(task, count),
        )
        step_count = self.steps_for(task, options.generator_epochs * training_set.steps_per_epoch)
        with track_progress("Training the generator", step_count) as advance:
            self._generator_loop.run(training_set.create_batches(), step_count, task.seed, advance)
        classifier_report = self.train_network(self._loop, task, training_set)
        return training_set.create_report(step_count + classifier_report.steps)

    def _generate_replay(self, task: Task, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns `count` samples of old classes, and their class ids.

        The ids are the classifier's predictions, not those that the decoder was conditioned on.
        """
        key = create_key(derive_seed(task.seed, "replay"))
        condition_ids = draw_class_ids(count, key, self.known_before).numpy()
        keys = (fold_in_key(key, batch_index) for batch_index in range(count))
        x = map_batches(
            lambda class_ids: self._generate_samples(class_ids, next(keys)), condition_ids, 256
        )
        return x, map_batches(
            lambda x: tf.argmax(self.mask_logits(self.network(x), old_classes_only=True), 1), x
        )

    def run_generator_step(
        self, key: tf.Tensor, x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor
    ) -> tf.Tensor:
        return self.generator_adam.minimize(
            lambda: tf.reduce_mean(weights * self.compute_generator_losses(key, x, y))
        )

    def compute_generator_losses(self, key: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Returns the [batch] negative ELBOs of samples `x`, conditioned on class ids `y`."""
        labels = tf.one_hot(y, self.capacity)
        latent = self.encoder(x, labels)
        return (
            compute_binary_cross_entropy(x, self.decoder(latent.draw(key), labels))
            + latent.compute_kl_divergence()
        )

    def _generate_samples(
        self, class_ids: tf.Tensor, key: tf.Tensor, cycle_count: int = 0
    ) -> tf.Tensor:
        labels = tf.one_hot(class_ids, self.capacity)
        z = tf.random.stateless_normal((len(class_ids), self.options.latent), key)
        x = tf.sigmoid(self.decoder(z, labels))
        for cycle_index in range(cycle_count):
            x = tf.sigmoid(
                self.decoder(self.encoder(x, labels).draw(fold_in_key(key, cycle_index)), labels)
            )
        return x

    def sample_with_cycles(self, count: int, key: tf.Tensor, cycle_count: int) -> tf.Tensor:
        return self._generate_samples(
            draw_class_ids(count, fold_in_key(key, "classes"), self.known), key, cycle_count
        )

    def compute_latents(self, x: tf.Tensor) -> tf.Tensor:
        class_ids = tf.argmax(self.mask_logits(self.network(x)), axis=1)
        return self.encoder(x, tf.one_hot(class_ids, self.capacity)).mean
