"""Learning without forgetting: distills the previous model's outputs on the new samples."""

import tensorflow as tf

from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.losses import compute_cross_entropy
from tfcl.methods.regularized.options import WithoutForgettingOptions
from tfcl.training.state import copy_weights


class LearningWithoutForgetting(Classifier[WithoutForgettingOptions]):
    """Li and Hoiem, "Learning without forgetting" (2016).

        loss = cross-entropy − k·Σ_c softmax(teacher logits / T)_c·log softmax(logits / T)_c

    on the new samples, with T the temperature and k the weight of distillation.
    """

    # `learn` copies the teacher model, so a call per mini-batch would disable distillation.
    by_call = False

    def build(self) -> None:
        super().build()
        self._teacher = self.make_network()

    def learn(self, task: Task) -> Report:
        copy_weights(self.network, self._teacher)
        return super().learn(task)

    def losses(self, x: tf.Tensor, y: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        temperature = self.options.temperature
        soft_targets = tf.stop_gradient(
            tf.nn.softmax(self.mask_logits(self._teacher(x), old_classes_only=True) / temperature)
        )
        weight = tf.where(self.known_before > 0, self.options.distillation, 0.0)
        return super().losses(x, y, logits) + weight * compute_cross_entropy(
            soft_targets, logits / temperature
        )
