"""The training loop: a method supplies a step function, and many steps run in one compiled call."""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfcl.common.errors import UserError
from tfcl.common.progress import ProgressCallback
from tfcl.training.batches import BatchSource
from tfcl.training.devices import has_gpu
from tfcl.training.keys import create_key

_CPU_BLOCK_BYTES = 2**24  # Small enough for a block of batches to stay in the cache.
_GPU_BLOCK_BYTES = 2**27  # Larger, to reduce the number of calls.
_compile_durations: contextvars.ContextVar[list[float]] = contextvars.ContextVar("durations")


@contextlib.contextmanager
def record_compilations() -> Iterator[list[float]]:
    """Yields a list that receives the seconds of each compilation of a `Loop`."""
    durations: list[float] = []
    with _compile_durations.set(durations):
        yield durations


class DivergedError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "Training produced non-finite values, so the model is unchanged. "
            "Lower the learning rate, or check the data for extreme values."
        )


class Loop:
    """Runs `step(key, *batch)`, which updates variables and returns its loss.

    Batches arrive in blocks of a fixed shape, so tasks of every size share one compilation.

    Args:
        step: Takes the step's random key, then one tensor for each array of the batches.
        until: Ends the run early once it returns true.
        convolutional: Whether `step` has convolutions. If so, XLA is disabled on a CPU, where
            oneDNN's convolutions are faster.
        xla: Whether XLA can compile the step at all.
        block_steps: The maximum number of steps between progress reports. Lower it for slow steps.
    """

    def __init__(
        self,
        step: Callable[..., tf.Tensor],
        *,
        until: Callable[[], tf.Tensor] | None = None,
        convolutional: bool = False,
        xla: bool = True,
        block_steps: int = 256,
    ) -> None:
        xla = xla and (has_gpu() or not convolutional)
        # XLA copies a GPU loop's condition to the host on every iteration unless the trip count
        # is a constant. Without XLA, the int32 counters are in host memory already.
        has_fixed_trip_count = xla and has_gpu()

        def run_block(
            seed: tf.Tensor, first_step: tf.Tensor, max_steps: tf.Tensor, block: list[tf.Tensor]
        ) -> list[tf.Tensor]:
            """Returns the number of steps taken, at most `max_steps`, and their total loss."""

            def get_arguments(index: tf.Tensor) -> list[tf.Tensor]:
                return [create_key(seed, first_step + index), *(array[index] for array in block)]

            def should_step(index: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
                return (index < max_steps) & ~until() if until else index < max_steps

            def run_step(index: tf.Tensor, loss_sum: tf.Tensor) -> list[tf.Tensor]:
                return [index + 1, loss_sum + step(*get_arguments(index))]

            def run_masked_step(index: tf.Tensor, totals: list[tf.Tensor]) -> list[tf.Tensor]:
                is_active = should_step(index)
                loss = _call_masked(step, get_arguments(index), is_active)
                return [totals[0] + tf.cast(is_active, tf.int32), totals[1] + loss]

            if has_fixed_trip_count:
                return run_inner_loop(block[0].shape[0], run_masked_step, [0, 0.0])
            return tf.while_loop(should_step, run_step, [0, 0.0], parallel_iterations=1)

        self.compiled = tf.function(run_block, jit_compile=xla, autograph=False)
        self._block_steps = block_steps
        self._compiled_shapes: set[tf.TensorShape] = set()

    def get_block_size(self, batches: BatchSource) -> int:
        """Returns the number of batches that one compiled call receives."""
        block_bytes = _GPU_BLOCK_BYTES if has_gpu() else _CPU_BLOCK_BYTES
        return max(1, min(self._block_steps, block_bytes // batches.batch_bytes))

    def run(
        self,
        batches: BatchSource,
        step_count: int,
        seed: int,
        advance: ProgressCallback = lambda _: None,
    ) -> int:
        """Runs at most `step_count` steps, and returns the number taken.

        Args:
            batches: The source of each step's arrays.
            step_count: The number of steps, unless `until` ends the run early.
            seed: The seed of the steps' random keys.
            advance: Receives the number of completed steps after each block.

        Raises:
            DivergedError: If a step's loss is not finite.
        """
        # A stream's mini-batch is a single step, which needs no full block.
        block_size = 1 if step_count == 1 else self.get_block_size(batches)
        completed_count = 0
        while completed_count < step_count:
            max_steps = min(block_size, step_count - completed_count)
            block = batches.take(block_size)
            self._ensure_compiled(block)
            scalars = map(tf.constant, (seed, completed_count, max_steps))
            taken_count, loss_sum = self.compiled(*scalars, block)
            if not math.isfinite(loss_sum):
                raise DivergedError
            completed_count += int(taken_count)
            advance(completed_count)
            if int(taken_count) < max_steps:
                break
        return completed_count

    def _ensure_compiled(self, block: list[tf.Tensor]) -> None:
        """Runs no steps on a block of a new shape, so that compilation is timed separately."""
        if block[0].shape not in self._compiled_shapes:
            started = time.perf_counter()
            self.compiled(*[tf.constant(0)] * 3, block)[0].numpy()
            _compile_durations.get([]).append(time.perf_counter() - started)
            self._compiled_shapes.add(block[0].shape)


def _call_masked(
    step: Callable[..., tf.Tensor], arguments: list[tf.Tensor], is_active: tf.Tensor
) -> tf.Tensor:
    """Calls `step`. Unless `is_active`, its variables keep their values and its loss is 0.

    Unlike a conditional, this never synchronizes with the host. XLA fuses each selection into the
    variable's update, and removes it for a variable that is only read.
    """
    traced_step = tf.function(step, autograph=False).get_concrete_function(*arguments)
    previous_values = [variable.read_value() for variable in traced_step.variables]
    loss = traced_step(*arguments)
    for variable, previous_value in zip(traced_step.variables, previous_values, strict=True):
        variable.assign(tf.where(is_active, variable, previous_value))
    return tf.where(is_active, loss, 0.0)


def run_inner_loop(iteration_count: int, body: Callable[[tf.Tensor, Any], Any], value: Any) -> Any:
    """Repeats `value = body(index, value)` inside a step, and returns the final value.

    `body` is compiled once, for any `iteration_count`.
    """
    return tf.while_loop(
        lambda index, _: index < iteration_count,
        lambda index, value: (index + 1, body(index, value)),
        (0, value),
        parallel_iterations=1,
    )[1]
