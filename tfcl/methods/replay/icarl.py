"""iCaRL: distills through sigmoids, and predicts the nearest mean of stored exemplars."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfcl.backend import tensorflow_backend
from tfcl.backend.transforms import compute_cosine_logits
from tfcl.common.batching import map_batches
from tfcl.common.errors import UserError
from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.replay.buffer import Buffer
from tfcl.methods.replay.options import ExemplarOptions
from tfcl.methods.scenarios import TrainingSet
from tfcl.training.state import copy_weights, create_zeros


class ExemplarMeans(Classifier[ExemplarOptions]):
    """Rebuffi et al., "iCaRL: incremental classifier and representation learning" (2017).

    On the task and the exemplars, it minimizes each known class's binary cross-entropy: against
    the label for the task's classes, and against the teacher model's sigmoid for the others. The
    `buffer` exemplars are divided evenly among the classes, and selected by herding on the
    L2-normalized last hidden layer.
    """

    def build(self) -> None:
        super().build()
        self.buffer = Buffer(self.options.buffer, self.size)
        self._teacher = self.make_network()
        self._task_sample_counts = create_zeros(self.capacity)  # Per class, in the current task.
        self._class_directions = create_zeros(
            self.capacity, self.network.layers[-1].kernel.shape[0]
        )

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "buffer": self.buffer,
        }

    def learn(self, task: Task) -> Report:
        if task.class_count > self.options.buffer:
            raise UserError(
                f"icarl needs one exemplar for each of {task.class_count} classes, but "
                f"buffer={self.options.buffer}. Fit a new model with a larger buffer."
            )
        sample_counts = np.bincount(task.y, minlength=self.capacity).astype(np.float32)
        if task.is_continuation:
            self._task_sample_counts.assign_add(sample_counts)
        else:
            copy_weights(self.network, self._teacher)
            self._task_sample_counts.assign(sample_counts)
        x, y = self.buffer.get_samples()
        combined_task = dataclasses.replace(task, x=np.vstack([x, task.x]), y=np.append(y, task.y))
        if task.stream:  # A step replays as many exemplars as it has new samples.
            slots = self.buffer.select_slots(task)
            training_set = TrainingSet.create_with_replay(
                task,
                self.options.batch_size,
                "constant",
                lambda _: self.buffer.gather_samples(slots),
            )
        else:
            training_set = TrainingSet.from_task(combined_task, self.options.batch_size)
        report = self.train_network(self._loop, task, training_set)
        self._update_exemplars(combined_task, updated_class_ids=set(task.y.tolist()))
        return report if task.stream else dataclasses.replace(report, replayed_samples=len(y))

    def losses(self, x: tf.Tensor, y: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        teacher_probabilities = tf.stop_gradient(tf.sigmoid(self._teacher(x)))
        targets = tf.where(
            self._task_sample_counts > 0, tf.one_hot(y, self.capacity), teacher_probabilities
        )
        class_mask = tf.sequence_mask(self.known.value, self.capacity, tf.float32)
        return tf.reduce_sum(class_mask * (tf.nn.softplus(logits) - targets * logits), axis=1)

    def _update_exemplars(self, combined_task: Task, updated_class_ids: set[int]) -> None:
        """Fills the buffer from `combined_task`, which has the old exemplars and the new samples.

        Herding is repeated only for `updated_class_ids`. Exemplars are stored in herding order, so
        those of any other class are truncated.
        """
        exemplars_per_class = self.options.buffer // combined_task.class_count
        class_rows = dict(combined_task.group_by_class())
        candidates = np.concatenate([class_rows[class_id] for class_id in updated_class_ids])
        features = map_batches(self._compute_features, combined_task.x[candidates])
        for class_id in updated_class_ids:
            class_features, features = np.split(features, [len(class_rows[class_id])])
            selected = select_by_herding(class_features, exemplars_per_class)
            class_rows[class_id] = class_rows[class_id][selected]
        exemplar_rows = np.concatenate([rows[:exemplars_per_class] for rows in class_rows.values()])
        self.buffer.replace_samples(combined_task.x[exemplar_rows], combined_task.y[exemplar_rows])

    def _compute_features(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self.network.layers[:-1]:
            x = layer(x)
        return tf.math.l2_normalize(x, 1, 1e-30)

    def refresh(self) -> None:
        x, y = self.buffer.get_samples()
        sums = tf.math.unsorted_segment_sum(
            map_batches(self._compute_features, x), y, self.capacity
        )
        self._class_directions.assign(tf.math.l2_normalize(sums, 1, 1e-30))

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        return compute_cosine_logits(
            self._compute_features(x), self._class_directions, tensorflow_backend
        )


def select_by_herding(features: np.ndarray, count: int) -> list[int]:
    """Returns the indices of at most `count` rows of [samples, N] `features`, in selection order.

    Each row minimizes the distance between the mean of the selected rows and the mean of all rows.
    """
    selected_rows = []
    mean = features.mean(axis=0)
    residual = np.zeros_like(mean)
    costs = np.square(features).sum(axis=1) / 2
    for _ in range(min(count, len(features))):
        residual += mean
        row = int(np.argmin(costs - features @ residual))
        selected_rows.append(row)
        residual -= features[row]
        costs[row] = np.inf
    return selected_rows
