"""Trains an extractor from scratch on all GPUs, and resumes an interrupted run."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfcl.common.files import write_atomically
from tfcl.common.progress import logger, track_progress
from tfcl.common.seeds import derive_seed
from tfcl.extractors.augmentation import Augmentation
from tfcl.extractors.training_pass import (
    list_batch_norms,
    run_training_pass,
    update_moving_averages,
)
from tfcl.training.batches import Batches
from tfcl.training.devices import check_gpu_is_used, has_gpu
from tfcl.training.loop import Loop

CHECKPOINT_SECONDS = 60
_INITIAL_LEARNING_RATE_FRACTION = 0.04  # Relative to the peak learning rate.
_MIN_MOVING_AVERAGE_STEPS = 50  # Batch norm's moving averages need this many to converge.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The model and the training configuration of one type of extractor.

    Attributes:
        extractor: Maps raw images to features. It is the result of pre-training.
        network: The extractor followed by a head that only training uses.
        augment: Is applied to each batch.
        loss: Maps the outputs and the class ids of a whole batch to a scalar.
        optimizer: Creates the optimizer, given the total number of steps.
        batch_size: The number of images per step, over all replicas.
    """

    extractor: keras.Model
    network: keras.Model
    augment: Augmentation
    loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    optimizer: Callable[[int], keras.Optimizer]
    batch_size: int


def build_standardization(images: np.ndarray) -> keras.Layer:
    """Returns a layer that scales each channel of `images` to mean 0 and variance 1."""
    pixels = images[:: -(-len(images) // 5000)].reshape(-1, images.shape[-1])
    mean = pixels.mean(0, np.float64)
    std = pixels.std(0, np.float64)
    std[std == 0] = 1
    return keras.layers.Rescaling((1 / std).tolist(), (-mean / std).tolist())


def create_one_cycle_schedule(
    peak_learning_rate: float, step_count: int, warmup_steps: int
) -> keras.optimizers.schedules.CosineDecay:
    """Returns a schedule with a linear warmup, then a cosine decay to 0 at `step_count`."""
    return keras.optimizers.schedules.CosineDecay(
        peak_learning_rate * _INITIAL_LEARNING_RATE_FRACTION,
        step_count - warmup_steps,
        warmup_target=peak_learning_rate,
        warmup_steps=warmup_steps,
    )


def create_training_step(
    recipe: Recipe, optimizer: keras.Optimizer, strategy: tf.distribute.Strategy, dtype: str
) -> Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]:
    """Returns `step(key, images, class_ids)`, which shards a batch evenly over the replicas.

    XLA supports neither rotations nor distribution strategies. On one GPU it compiles everything
    except the augmentation; on several, the forward and backward pass. On a CPU, where oneDNN's
    convolutions are faster, it compiles only the update.
    """
    network = recipe.network
    replica_count = strategy.num_replicas_in_sync
    weights = network.trainable_variables
    is_single_gpu = has_gpu() and replica_count == 1

    def compile_if(condition: bool, function: Callable[..., Any]) -> Callable[..., Any]:
        return tf.function(function, jit_compile=True, autograph=False) if condition else function

    def apply_gradients(gradients: list[tf.Tensor]) -> None:
        optimizer.apply(gradients, weights)

    run_forward_pass = compile_if(
        has_gpu() and replica_count > 1,
        functools.partial(run_training_pass, network, dtype=dtype, uses_xla=has_gpu()),
    )
    # Replicas exchange gradients inside the update, which a compiled function cannot do.
    update_weights = compile_if(not has_gpu() and replica_count == 1, apply_gradients)

    @functools.partial(compile_if, is_single_gpu)
    def run_replica_step(images: tf.Tensor, class_ids: tf.Tensor) -> tf.Tensor:
        context = tf.distribute.get_replica_context()
        shard_size = images.shape[0] // replica_count
        shard_indices = context.replica_id_in_sync_group * shard_size + tf.range(shard_size)
        shard = tf.ensure_shape(tf.gather(images, shard_indices), (shard_size, *images.shape[1:]))
        with tf.GradientTape() as tape:
            outputs, moments = run_forward_pass(shard)
            # A contrastive loss compares every pair, so each replica gathers all outputs.
            loss = recipe.loss(context.all_gather(outputs, axis=0), class_ids) / replica_count
        update_weights(tape.gradient(loss, weights))
        update_moving_averages(network, moments)
        return loss

    def run_step(key: tf.Tensor, images: tf.Tensor, class_ids: tf.Tensor) -> tf.Tensor:
        augmented = recipe.augment(tf.cast(images, tf.float32), key)
        losses = strategy.run(run_replica_step, (augmented, class_ids))
        return strategy.reduce("SUM", losses, axis=None)

    return run_step


def pretrain(
    recipe: Recipe,
    images: np.ndarray,
    class_ids: np.ndarray,
    *,
    epoch_count: int,
    seed: int,
    strategy: tf.distribute.Strategy,
    dtype: str = "float32",
    checkpoint: Path | None = None,
    slow_hint: str = "",
) -> keras.Model:
    """Trains `recipe.network`, and returns a copy of `recipe.extractor`.

    Args:
        recipe: Must have been created in the scope of `strategy`.
        images: [samples, height, width, channels].
        class_ids: [samples].
        epoch_count: The number of epochs, including those in `checkpoint`.
        seed: The seed of the shuffling and the augmentation.
        strategy: Distributes each batch over devices.
        dtype: The data type of convolutions.
        checkpoint: The file to resume from if it exists. It is written after the last epoch, and
            after any epoch that ends at least `CHECKPOINT_SECONDS` after the previous save.
        slow_hint: Is logged if training will take more than an hour.
    """
    check_gpu_is_used()
    replica_count = strategy.num_replicas_in_sync
    batch_size = -(-min(recipe.batch_size, len(images)) // replica_count) * replica_count
    steps_per_epoch = -(-len(images) // batch_size)
    total_step_count = epoch_count * steps_per_epoch
    with strategy.scope():
        optimizer = recipe.optimizer(total_step_count)
        optimizer.build(recipe.network.trainable_variables)

    def get_step_count() -> int:
        return int(optimizer.iterations.numpy())

    state = [*recipe.network.variables, *optimizer.variables]
    first_epoch = 0
    if checkpoint and checkpoint.exists():
        with np.load(checkpoint) as saved:
            for variable, name in zip(state, saved, strict=True):
                variable.assign(saved[name])
        first_epoch = get_step_count() // steps_per_epoch
        logger.info("%d of %d epochs of pre-training are cached.", first_epoch, epoch_count)

    loop = Loop(create_training_step(recipe, optimizer, strategy, dtype), xla=False, block_steps=4)
    last_save_time = time.monotonic()
    with track_progress("Pre-training", total_step_count, slow_hint) as advance:
        for epoch in range(first_epoch, epoch_count):
            epoch_seed = derive_seed(seed, epoch)
            batches = Batches.from_arrays(images, class_ids, size=batch_size, seed=epoch_seed)
            loop.run(batches, steps_per_epoch, epoch_seed, lambda _: advance(get_step_count()))
            is_save_due = time.monotonic() - last_save_time >= CHECKPOINT_SECONDS
            if checkpoint and (is_save_due or epoch + 1 == epoch_count):
                with write_atomically(checkpoint) as temporary_path:
                    np.savez(temporary_path, *(variable.numpy() for variable in state))
                last_save_time = time.monotonic()

    if total_step_count < _MIN_MOVING_AVERAGE_STEPS:
        _calibrate_batch_norms(recipe.network, images[:: -(-len(images) // recipe.batch_size)])
    # A copy created outside the strategy has unmirrored variables, which work on any device.
    extractor = keras.models.clone_model(recipe.extractor)
    extractor.set_weights(recipe.extractor.get_weights())
    return extractor


def _calibrate_batch_norms(network: keras.Model, images: np.ndarray) -> None:
    """Sets the moving averages from the moments of `images`.

    After few steps they lag behind the weights, which would give very large features.
    """
    _, moments = run_training_pass(network, tf.constant(images, tf.float32))
    for norm, (mean, variance) in zip(list_batch_norms(network), moments, strict=True):
        norm.moving_mean.assign(mean)
        # A few similar images can have a variance near 0, which would inflate other features.
        norm.moving_variance.assign(np.maximum(norm.moving_variance.numpy(), variance))
