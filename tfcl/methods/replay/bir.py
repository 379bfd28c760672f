"""Brain-inspired replay: one VAE that classifies, generates, and distills from a teacher copy."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfcl.layers import ClassPrior, ContextGate, GaussianHead
from tfcl.layers.stacks import build_fan_in_dense, build_sequential
from tfcl.layers.vae import Gaussian
from tfcl.methods.base import Report, Task, draw_class_ids
from tfcl.methods.classifier import Network
from tfcl.methods.interfaces import Autoencoding
from tfcl.methods.losses import compute_binary_cross_entropy, compute_cross_entropy
from tfcl.methods.replay.options import BrainInspiredOptions
from tfcl.methods.scenarios import TrainingSet, compute_current_weight
from tfcl.training.keys import fold_in_key
from tfcl.training.loop import Loop, run_inner_loop
from tfcl.training.state import Stateful, copy_weights


class FeedbackVAE(Stateful):
    """An encoder that also classifies, a Gaussian prior for each class, and a gated decoder."""

    def __init__(self, feature_count: int, class_count: int, options: BrainInspiredOptions) -> None:
        self.has_linear_output = options.reconstruction == "squared"
        encoder_shapes = itertools.pairwise((feature_count, *options.hidden))
        decoder_shapes = itertools.pairwise((options.latent, *reversed(options.hidden)))
        self.encoder = build_sequential(
            feature_count,
            [
                build_fan_in_dense(*shape, f"hidden_{index}", "relu")
                for index, shape in enumerate(encoder_shapes)
            ],
        )
        self.classifier = build_fan_in_dense(options.hidden[-1], class_count, "logits")
        self.head = GaussianHead(options.latent, variance_bias=False)
        self.head.build((None, options.hidden[-1]))
        self.prior = ClassPrior(class_count, name="prior")
        self.prior.build((None, options.latent))
        self.decoder = {
            str(index): build_fan_in_dense(*shape, "hidden")
            for index, shape in enumerate(decoder_shapes)
        }
        self.gates = {
            name: ContextGate(class_count, options.gating, name="gate") for name in self.decoder
        }
        for name, gate in self.gates.items():
            gate.build((None, self.decoder[name].units))
        self.output = build_fan_in_dense(options.hidden[0], feature_count, "output")

    def declare_state(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder,
            "classifier": self.classifier,
            "head": self.head,
            "prior": self.prior,
            "decoder": self.decoder,
            "gates": self.gates,
            "output": self.output,
        }

    def encode(self, x: tf.Tensor) -> tuple[Gaussian, tf.Tensor]:
        """Returns the latent distribution of [batch, features], and [batch, classes] logits."""
        hidden = self.encoder(x)
        return self.head(hidden).clip_log_variance(), self.classifier(hidden)

    def decode_hidden(self, z: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns the decoder's last hidden layer for `z`, gated by one-hot or soft `labels`."""
        for name, layer in self.decoder.items():
            z = tf.nn.relu(self.gates[name](layer(z), labels))
        return z

    def decode(self, z: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns the [batch, features] output before its activation."""
        return self.output(self.decode_hidden(z, labels))

    def apply_output_activation(self, decoded: tf.Tensor) -> tf.Tensor:
        return decoded if self.has_linear_output else tf.sigmoid(decoded)

    def compute_reconstruction_error(self, x: tf.Tensor, decoded: tf.Tensor) -> tf.Tensor:
        if self.has_linear_output:
            return tf.reduce_mean(tf.square(x - decoded), axis=1) / 2
        return compute_binary_cross_entropy(x, decoded) / x.shape[1]

    def generate(
        self,
        class_ids: tf.Tensor,
        key: tf.Tensor,
        cycle_count: int,
        folded_encoder: keras.Model | None = None,
    ) -> tf.Tensor:
        """Returns [batch, features], one sample per class id.

        Args:
            class_ids: [batch], whose priors and gates are used.
            key: For the latent draws.
            cycle_count: The number of times that each sample is encoded and decoded again.
            folded_encoder: Maps the decoder's last hidden layer directly to the encoder's, and
                replaces the output layer and the encoder in a cycle.
        """
        labels = tf.one_hot(class_ids, self.prior.classes)

        def compute_output(hidden: tf.Tensor) -> tf.Tensor:
            return self.apply_output_activation(self.output(hidden))

        def run_cycle(cycle_index: tf.Tensor, hidden: tf.Tensor) -> tf.Tensor:
            encoded = (
                folded_encoder(hidden) if folded_encoder else self.encoder(compute_output(hidden))
            )
            z = self.head(encoded).clip_log_variance().draw(fold_in_key(key, cycle_index))
            return self.decode_hidden(z, labels)

        hidden = self.decode_hidden(self.prior.get_gaussian(class_ids).draw(key), labels)
        return compute_output(
            run_inner_loop(cycle_count, run_cycle, hidden) if cycle_count else hidden
        )


class ForwardPass(NamedTuple):
    """The intermediate values from which a subclass computes extra loss terms."""

    current_sample_count: int
    latent: Gaussian  # Of the current samples, then of the replayed ones.
    decoded: tf.Tensor
    teacher_latent: Gaussian | None  # Of the replayed samples.


class BrainInspiredReplay[OptionsT: BrainInspiredOptions](Network[OptionsT], Autoencoding):
    """Van de Ven, Siegelmann and Tolias, "Brain-inspired replay for continual learning with
    artificial neural networks" (2020).

    With w the current task's weight, it minimizes w·L(current) + (1 − w)·L(replayed), where

        L = reconstruction + (log q(z | x) − log Σ_c y_c·N(z; m_c, u_c)) / divisor + prediction

    For current samples y is one-hot and `prediction` is cross-entropy. Replayed ones are drawn
    from the teacher model at every step, and y is its softened output, which `prediction` distills.
    """

    # `learn` copies the teacher model, so a call per mini-batch would disable distillation.
    by_call = False
    cycle_count = 0
    _folded_encoder: keras.Model | None = None  # For cycles through the teacher model.

    def build(self) -> None:
        self.vae = FeedbackVAE(self.size, self.capacity, self.options)
        self._teacher = FeedbackVAE(self.size, self.capacity, self.options)
        self.optimizer = self.create_optimizer(self.vae)
        self._current_weight = keras.Variable(1.0, trainable=False)
        self._first_loop = Loop(lambda key, x, y, _: self.step(key, x, y, replay=False))
        self._replay_loop = Loop(lambda key, x, y, _: self.step(key, x, y, replay=True))

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "vae": self.vae,
            self.optimizer.key: self.optimizer,
        }

    def learn(self, task: Task) -> Report:
        options = self.options
        scenario = self.training.scenario
        copy_weights(self.vae, self._teacher)
        if scenario == "weighted" and options.weighting == "tasks":
            task_count = task.stage.number if task.stage else task.index + 1
            self._current_weight.assign(1 / task_count)
        else:
            self._current_weight.assign(compute_current_weight(task, scenario))
        loop = self._replay_loop if task.index else self._first_loop
        report = self.train_network(loop, task, TrainingSet.from_task(task, options.batch_size))
        replayed_count = report.steps * (task.stream or options.batch_size) * bool(task.index)
        return dataclasses.replace(report, replayed_samples=replayed_count)

    def step(self, key: tf.Tensor, x: tf.Tensor, y: tf.Tensor, *, replay: bool) -> tf.Tensor:
        labels = tf.one_hot(y, self.capacity)
        teacher_latent = None
        if replay:
            class_ids = draw_class_ids(x.shape[0], fold_in_key(key, "classes"), self.known_before)
            replayed = self._teacher.generate(
                class_ids, fold_in_key(key, "replay"), self.cycle_count, self._folded_encoder
            )
            teacher_latent, teacher_logits = self._teacher.encode(replayed)
            soft_labels = tf.nn.softmax(
                self.mask_logits(teacher_logits, old_classes_only=True) / self.options.temperature
            )
            x = tf.concat([x, replayed], 0)
            labels = tf.concat([labels, soft_labels], 0)
        return self.optimizer.minimize(
            lambda: self.compute_loss(key, x, labels, teacher_latent), self.penalty
        )

    def compute_loss(
        self, key: tf.Tensor, x: tf.Tensor, labels: tf.Tensor, teacher_latent: Gaussian | None
    ) -> tf.Tensor:
        """Returns the scalar loss of one batch of current and replayed samples.

        Args:
            key: For the latent draws.
            x: [batch, features], the current samples, then as many replayed ones, if any.
            labels: [batch, capacity], one-hot for current samples and soft for replayed ones.
            teacher_latent: The teacher model's encoding of the replayed samples, or None.
        """
        options = self.options
        vae = self.vae
        current_count = x.shape[0] if teacher_latent is None else x.shape[0] // 2
        is_replayed = tf.range(x.shape[0]) >= current_count
        latent, logits = vae.encode(x)
        z = latent.draw(key)
        decoded = vae.decode(z, labels)

        divergence = (latent.compute_log_density(z) - vae.prior(z, labels)) / (
            options.latent_divisor or self.size
        )
        temperature = tf.where(is_replayed, options.temperature, 1.0)[:, None]
        prediction = compute_cross_entropy(labels, self.mask_logits(logits) / temperature)
        prediction *= tf.where(is_replayed, options.distillation, 1.0)
        losses = vae.compute_reconstruction_error(x, decoded) + divergence + prediction

        weight = self._current_weight.value
        forward = ForwardPass(current_count, latent, decoded, teacher_latent)
        extra_current_loss, extra_replay_loss = self.compute_extra_losses(forward)
        loss = tf.reduce_sum(tf.where(is_replayed, 1 - weight, weight) * losses) / current_count
        return loss + weight * extra_current_loss + (1 - weight) * extra_replay_loss

    def compute_extra_losses(
        self, forward: ForwardPass
    ) -> tuple[tf.Tensor | float, tf.Tensor | float]:
        """Returns further scalar loss terms for the current samples and for the replayed ones."""
        return 0.0, 0.0

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        return self.vae.classifier(self.vae.encoder(x))

    def sample_with_cycles(self, count: int, key: tf.Tensor, cycle_count: int) -> tf.Tensor:
        return self.vae.generate(
            draw_class_ids(count, fold_in_key(key, "classes"), self.known), key, cycle_count
        )

    def sample(self, count: int, key: tf.Tensor) -> tf.Tensor:
        return self.sample_with_cycles(count, key, self.cycle_count)

    def compute_latents(self, x: tf.Tensor) -> tf.Tensor:
        return self.vae.encode(x)[0].mean
