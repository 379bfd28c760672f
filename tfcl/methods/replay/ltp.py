"""Looking through the past: brain-inspired replay with two latent losses, and cycling."""

import keras
import tensorflow as tf

from tfcl.layers.stacks import build_sequential
from tfcl.layers.vae import Gaussian
from tfcl.methods.base import Report, Task
from tfcl.methods.replay.bir import BrainInspiredReplay, ForwardPass
from tfcl.methods.replay.options import LookingThroughThePastOptions


class LookingThroughThePast(BrainInspiredReplay[LookingThroughThePastOptions]):
    """Khan, Cygert, Deja, Trzciński and Twardowski, "Looking through the past: better knowledge
    retention for generative replay in continual learning" (2023).

    With d = ½·mean((μ − μ′)² + (v − v′)²) between two latents' means and log-variances, it adds
    to `bir`:

    - latent matching: d between a current sample and its reconstruction;
    - latent distillation: d between the encoder and the teacher's encoder on a replayed sample;
    - cycling: generated samples pass through the teacher model `cycles` times before replay.
    """

    def build(self) -> None:
        super().build()
        self.cycle_count = self.options.cycles
        width = self.options.hidden[0]
        # A linear output layer and the encoder's first layer fold into one, often smaller, matrix.
        if self.cycle_count and self.vae.has_linear_output and width < 2 * self.size:
            folded = keras.layers.Dense(width, "relu", kernel_initializer="zeros")
            self._folded_encoder = build_sequential(
                width, [folded, *self._teacher.encoder.layers[1:]]
            )

    def learn(self, task: Task) -> Report:
        if self._folded_encoder and task.index:
            output_layer = self.vae.output
            input_layer = self.vae.encoder.layers[0]
            folded = self._folded_encoder.layers[0]
            folded.kernel.assign(tf.matmul(output_layer.kernel, input_layer.kernel))
            folded.bias.assign(
                tf.tensordot(output_layer.bias, input_layer.kernel, 1) + input_layer.bias
            )
        return super().learn(task)

    def compute_extra_losses(
        self, forward: ForwardPass
    ) -> tuple[tf.Tensor | float, tf.Tensor | float]:
        current_rows = slice(forward.current_sample_count)
        replayed_rows = slice(forward.current_sample_count, None)
        matching_loss = 0.0
        distillation_loss = 0.0
        if self.options.latent_matching:
            reconstructions = self.vae.apply_output_activation(forward.decoded[current_rows])
            reencoded, _ = self.vae.encode(reconstructions)
            matching_loss = _compute_latent_distance(
                forward.latent.select_rows(current_rows), reencoded
            )
        if self.options.latent_distillation and forward.teacher_latent:
            distillation_loss = _compute_latent_distance(
                forward.latent.select_rows(replayed_rows), forward.teacher_latent
            )
        return matching_loss, distillation_loss


def _compute_latent_distance(a: Gaussian, b: Gaussian) -> tf.Tensor:
    return (
        tf.reduce_mean(tf.square(a.mean - b.mean) + tf.square(a.log_variance - b.log_variance)) / 2
    )
