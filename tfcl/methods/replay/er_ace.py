"""ER-ACE: replay in which new samples do not lower the logits of classes outside their batch."""

import tensorflow as tf

from tfcl.methods.base import MASKED_LOGIT, Report, Task
from tfcl.methods.losses import compute_cross_entropy
from tfcl.methods.replay.options import BufferOptions
from tfcl.methods.replay.rehearsal import Rehearsal


class AsymmetricReplay(Rehearsal[BufferOptions]):
    """Caccia et al., "New insights on reducing abrupt representation change in online continual
    learning" (2022).

        loss = CE(new, over the classes in their batch) + CE(stored, over all known classes)

    Only stored samples separate new classes from old ones, so a task is stored before training.
    """

    def learn(self, task: Task) -> Report:
        self.buffer.add(task)
        return self.train_with_rehearsal(task)

    def run_rehearsal_step(self, x: tf.Tensor, y: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
        stored_x, stored_y = self.gather_replay(slots)
        labels = tf.one_hot(tf.concat([y, stored_y], 0), self.capacity)
        is_stored = tf.range(labels.shape[0])[:, None] >= x.shape[0]
        is_included = is_stored | tf.reduce_any(labels[: x.shape[0]] > 0, axis=0)

        def compute_loss() -> tf.Tensor:
            logits = self.mask_logits(self.network(tf.concat([x, stored_x], 0), training=True))
            return 2 * tf.reduce_mean(
                compute_cross_entropy(labels, tf.where(is_included, logits, MASKED_LOGIT))
            )

        return self.optimizer.minimize(compute_loss)
