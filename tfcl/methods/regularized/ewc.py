"""Elastic weight consolidation: protects weights in proportion to their Fisher information."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfcl.common.seeds import derive_seed
from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.losses import compute_cross_entropy
from tfcl.methods.regularized.options import ElasticWeightOptions
from tfcl.methods.regularized.penalty import QuadraticPenalty
from tfcl.training.keys import create_key
from tfcl.training.optimizers import Tensors, compute_gradients
from tfcl.training.state import collect_trainable_variables

_MAX_BLOCK_ELEMENTS = 2**23
_MAX_ESTIMATE_SAMPLES = 1000


class ElasticWeightConsolidation(Classifier[ElasticWeightOptions]):
    """Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks" (2017).

        loss = cross-entropy + (λ/2)·Σ_tasks Σ F·(θ − θ*)²

    with θ* the weights after a task, and F the diagonal of its Fisher information. The terms of a
    stream's mini-batches are averaged, because the strength of a sum would grow with their number.
    """

    penalty: QuadraticPenalty

    def build(self) -> None:
        super().build()
        self.penalty = QuadraticPenalty(
            collect_trainable_variables(self.network), self.options.strength / 2
        )

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "penalty": self.penalty,
        }

    def learn(self, task: Task) -> Report:
        report = super().learn(task)
        layer_types = {type(layer) for layer in self.network.layers}
        is_dense = layer_types == {keras.layers.Dense}
        fishers = self.compute_fisher(task.x) if is_dense else self.estimate_fisher(task)
        # The tasks' quadratic terms sum to one quadratic, so memory and time are constant.
        weights = collect_trainable_variables(self.network)
        for name, fisher in fishers.items():
            importance = self.penalty.importance[name]
            anchor = self.penalty.anchor[name]
            if task.stream:
                importance.assign(importance * (task.index / (task.index + 1)))
                fisher /= task.index + 1
            importance.assign_add(fisher)
            anchor.assign_add(tf.math.divide_no_nan(fisher, importance) * (weights[name] - anchor))
        return report

    def estimate_fisher(self, task: Task) -> Tensors:
        """Returns the mean squared gradient of any network, for labels drawn from its outputs."""
        generator = np.random.default_rng(derive_seed(task.seed, "fisher"))
        rows = generator.permutation(len(task.y))[:_MAX_ESTIMATE_SAMPLES]
        fisher: Tensors = {}
        for row in rows.tolist():
            squares = self._compute_squared_gradients(task.x[row, None], create_key(task.seed, row))
            fisher = {name: fisher.get(name, 0) + square for name, square in squares.items()}
        return {name: total / len(rows) for name, total in fisher.items()}

    @tf.function(autograph=False)
    def _compute_squared_gradients(self, x: tf.Tensor, key: tf.Tensor) -> Tensors:
        def compute_loss() -> tf.Tensor:
            logits = self.mask_logits(self.network(x))
            class_ids = tf.random.stateless_categorical(tf.stop_gradient(logits), 1, key)[0]
            return compute_cross_entropy(tf.one_hot(class_ids, self.capacity), logits)

        _, gradients = compute_gradients(compute_loss, collect_trainable_variables(self.network))
        return {name: tf.square(gradient) for name, gradient in gradients.items()}

    def compute_fisher(self, x: np.ndarray) -> Tensors:
        """Returns a dense network's exact diagonal Fisher information, by weight name.

        It is the mean over samples of Σ_c p_c·(∂ log p_c/∂θ)², for the known classes c.
        """
        elements_per_row = int(self.known) * max(self.capacity, *self.options.hidden)
        rows_per_block = max(1, _MAX_BLOCK_ELEMENTS // elements_per_row)
        fisher: Tensors = {}
        for start in range(0, len(x), rows_per_block):
            block = tf.constant(x[start : start + rows_per_block])
            for name, block_sum in self._sum_fisher(block).items():
                fisher[name] = fisher.get(name, 0) + block_sum / len(x)
        return fisher

    def _sum_fisher(self, x: tf.Tensor) -> Tensors:
        """Returns the diagonal Fisher information summed over the rows of `x`, by weight name.

        A dense layer's gradient for one sample is input ⊗ error, so its square factorizes.
        """
        layers = self.network.layers
        inputs = [x]
        for layer in layers:
            inputs.append(layer(inputs[-1]))
        probabilities = tf.nn.softmax(self.mask_logits(inputs.pop()))
        class_count = int(self.known)
        # [batch, class_count, units]: √p_c times the gradient of log p_c at a layer's output.
        errors = tf.sqrt(probabilities[:, :class_count, None]) * (
            tf.eye(class_count, self.capacity) - probabilities[:, None, :]
        )
        fisher = {}
        for layer, layer_input in zip(reversed(layers), reversed(inputs), strict=True):
            squared_errors = tf.reduce_sum(tf.square(errors), axis=1)
            fisher[f"{layer.name}.kernel"] = tf.matmul(
                tf.square(layer_input), squared_errors, transpose_a=True
            )
            fisher[f"{layer.name}.bias"] = tf.reduce_sum(squared_errors, axis=0)
            if layer_input is not x:
                relu_derivatives = tf.sign(layer_input)[:, None, :]
                errors = tf.tensordot(errors, layer.kernel, [2, 1]) * relu_derivatives
        return fisher
