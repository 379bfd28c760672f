"""A-GEM: projects each gradient so that it does not increase the loss on stored samples."""

import tensorflow as tf

from tfcl.methods.base import Report, Task
from tfcl.methods.replay.options import BufferOptions
from tfcl.methods.replay.rehearsal import Rehearsal
from tfcl.training.optimizers import Tensors, compute_gradients
from tfcl.training.state import collect_trainable_variables


class AveragedGEM(Rehearsal[BufferOptions]):
    """Chaudhry et al., "Efficient lifelong learning with A-GEM" (2019).

    With g the gradient on the new samples and r that on stored ones, it steps along

        g − min(g·r, 0) / (r·r) · r
    """

    def learn(self, task: Task) -> Report:
        report = self.train_with_rehearsal(task)
        self.buffer.add(task)
        return report

    def run_rehearsal_step(self, x: tf.Tensor, y: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
        loss, gradients = self._compute_gradients(x, y)
        stored_x, stored_y = self.gather_replay(slots)
        # An empty buffer's zeros would distort batch norm's moving averages.
        stored_x = tf.where(self.get_replay_mask() > 0, stored_x, x)
        _, reference = self._compute_gradients(stored_x, stored_y)
        conflict = self.get_replay_mask() * tf.minimum(
            _compute_dot_product(gradients, reference), 0
        )
        coefficient = tf.math.divide_no_nan(conflict, _compute_dot_product(reference, reference))
        self.optimizer.apply(
            {name: gradients[name] - coefficient * reference[name] for name in gradients}
        )
        return loss

    def _compute_gradients(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        def compute_loss() -> tf.Tensor:
            logits = self.mask_logits(self.network(x, training=True))
            return tf.reduce_mean(self.losses(x, y, logits))

        return compute_gradients(compute_loss, collect_trainable_variables(self.network))


def _compute_dot_product(a: Tensors, b: Tensors) -> tf.Tensor:
    """Uses `tf.tensordot`, which XLA compiles and runs faster than `tf.reduce_sum`."""
    return tf.add_n([tf.tensordot(a[name], b[name], a[name].shape.rank) for name in a])
