"""The base classifier of the fine-tuning, replay and regularized methods."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfcl.common.errors import UserError
from tfcl.common.progress import track_progress
from tfcl.extractors.augmentation import AUGMENTATIONS
from tfcl.layers.stacks import build_sequential, create_convolutions, create_hidden_layers
from tfcl.methods.backbones import Backbone
from tfcl.methods.base import Method, Report, Task
from tfcl.methods.losses import compute_cross_entropy
from tfcl.methods.options import ClassifierOptions, NetworkOptions
from tfcl.methods.scenarios import TrainingSet
from tfcl.training.keys import fold_in_key
from tfcl.training.loop import Loop
from tfcl.training.optimizers import SGD, Adam, Optimizer, Penalty
from tfcl.training.state import collect_variables, list_layers

_CNN_WIDTHS = (512, 128)


class Network[OptionsT: NetworkOptions](Method[OptionsT]):
    """A method whose training length is given in epochs or in iterations."""

    optimizer: Optimizer
    penalty: Penalty | None = None

    def create_optimizer(self, network: Any) -> Optimizer:
        """Returns the optimizer that the options describe, for the variables in `network`."""
        options = self.options
        weights = collect_variables(network)
        arguments = (weights, options.learning_rate, options.weight_decay, options.schedule)
        if options.optimizer == "sgd":
            return SGD(*arguments, momentum_factor=options.momentum)
        return Adam(*arguments)

    def start_schedule(self, task: Task, training_set: TrainingSet) -> int:
        """Restarts the learning rate's schedule, and returns the task's number of steps."""
        options = self.options
        iterations = (task.index == 0 and options.first_iterations) or options.iterations
        step_count = self.steps_for(
            task, iterations or options.epochs * training_set.steps_per_epoch
        )
        self.optimizer.start_schedule(step_count)
        return step_count

    def train_network(self, loop: Loop, task: Task, training_set: TrainingSet) -> Report:
        """Runs `loop` on `training_set` for the number of steps that the options give `task`."""
        step_count = self.start_schedule(task, training_set)
        with track_progress("Training", step_count) as advance:
            return training_set.create_report(
                loop.run(training_set.create_batches(), step_count, task.seed, advance)
            )


class Classifier[OptionsT: NetworkOptions](Network[OptionsT]):
    """Minimizes cross-entropy over the known classes."""

    def build(self) -> None:
        is_enabled = isinstance(self.options, ClassifierOptions) and self.options.convolutional
        self.is_convolutional = is_enabled and self.kind == "image"
        self.network = self.make_network()
        self._layers = list_layers(self.network)
        if self.training.backbone and not any(isinstance(x, Backbone) for x in self._layers):
            raise UserError(
                f"{self.training.method} makes its own network, which ignores --backbone. Remove "
                "the flag, or start the network with self.make_backbone()."
            )
        self.optimizer = self.create_optimizer(self.network)
        self._loop = self.create_loop(self.step)

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "network": self.network,
            self.optimizer.key: self.optimizer,
        }

    def make_network(self) -> keras.Sequential:
        """Returns a new network that maps [batch, size] to [batch, capacity] logits."""
        if self.training.backbone:
            layers = [self.make_backbone()]
        elif self.is_convolutional:
            layers = create_convolutions(self.shape, pooled=True) + create_hidden_layers(
                _CNN_WIDTHS
            )
        else:
            layers = create_hidden_layers(self.options.hidden)
        return build_sequential(
            self.size, [*layers, keras.layers.Dense(self.capacity, name="logits")]
        )

    def create_loop(self, step: Callable[..., tf.Tensor]) -> Loop:
        """Returns the loop of `step`, in which `augment` and dropout follow the step's key."""
        generators = [x.seed_generator for x in self._layers if hasattr(x, "seed_generator")]

        def run_seeded_step(key: tf.Tensor, *batch: tf.Tensor) -> tf.Tensor:
            self._keys = (fold_in_key(key, index) for index in itertools.count())
            for generator in filter(None, generators):
                # A generator increments its second value on each call, so the step is in the first.
                state = fold_in_key(next(self._keys), key[1])
                generator.state.assign(tf.cast(state, generator.state.dtype))
            return step(key, *batch)

        has_convolutions = any(isinstance(x, keras.layers.Conv2D) for x in self._layers)
        return Loop(run_seeded_step, convolutional=has_convolutions)

    def augment(self, x: tf.Tensor) -> tf.Tensor:
        """Applies `--augment` to [batch, size] within a step, differently on each call."""
        for name in self.training.augment:
            images = AUGMENTATIONS[name](tf.reshape(x, (-1, *self.shape)), next(self._keys))
            x = tf.reshape(images, x.shape)
        return x

    def learn(self, task: Task) -> Report:
        return self.train_network(
            self._loop, task, TrainingSet.from_task(task, self.options.batch_size)
        )

    def step(self, key: tf.Tensor, x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Applies one update. Returns the batch mean of `weights` times `losses`."""
        x = self.augment(x)

        def compute_loss() -> tf.Tensor:
            logits = self.mask_logits(self.network(x, training=True))
            return tf.reduce_mean(weights * self.losses(x, y, logits))

        return self.optimizer.minimize(compute_loss, self.penalty)

    def losses(self, x: tf.Tensor, y: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns [batch] losses from samples `x`, class ids `y` and the masked `logits` of `x`."""
        return compute_cross_entropy(tf.one_hot(y, self.capacity), logits)

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        return self.network(x)
