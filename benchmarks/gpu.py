"""Times training steps on a GPU, with deterministic operations as in the commands.

python -m benchmarks.gpu                          # needs only TensorFlow
python -m benchmarks.gpu --torch_python=PYTHON    # beside that interpreter's eager PyTorch
python -m benchmarks.gpu --export=DIRECTORY       # for benchmarks/jax_steps.py; needs no GPU
"""

import argparse
import dataclasses
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf

from benchmarks import measure_best_seconds
from benchmarks.network_steps import create_method_and_batches
from benchmarks.pretraining import build_optimizer, create_inputs, get_torch_arguments
from benchmarks.stablehlo import export_function
from tfcl.extractors.pretraining import create_training_step
from tfcl.training.batches import Batches
from tfcl.training.devices import describe_device, disable_tf32, has_fast_bfloat16, has_gpu
from tfcl.training.keys import create_key
from tfcl.training.loop import Loop

WIDE_SIGMA = 5.0


class Case(NamedTuple):
    loop: Loop
    batches: Batches
    step_count: int  # Per timed round.
    torch_kind: str
    torch_arguments: dict[str, Any]
    # If XLA compiles only a part of the loop: that function, followed by its arguments.
    compiled_part: tuple[Any, ...] | None = None


def create_ar_case(feature_count, is_wide):
    method, _, batches = create_method_and_batches("ar", (feature_count,), {})
    method._annealing.restart(WIDE_SIGMA, 2**31)
    torch_arguments = {
        "feature_count": feature_count,
        "component_count": method.options.components,
        "batch_size": method.options.batch_size,
        "class_count": method.capacity,
        "sigma": WIDE_SIGMA if is_wide else None,
    }
    loop = method._loops[0 if is_wide else 1]
    return Case(loop, batches, 4 * loop.get_block_size(batches), "ar", torch_arguments)


def create_dense_case():
    method, _, batches = create_method_and_batches("sft", (784,), {})
    torch_arguments = {
        "widths": [method.size, *method.options.hidden, method.capacity],
        "batch_size": method.options.batch_size,
    }
    step_count = 4 * method._loop.get_block_size(batches)
    return Case(method._loop, batches, step_count, "dense", torch_arguments)


def create_pretraining_case(extractor, dtype):
    recipe, images, class_ids = create_inputs(extractor)
    optimizer = build_optimizer(recipe)

    def create_step(recipe):
        return create_training_step(recipe, optimizer, tf.distribute.get_strategy(), dtype)

    step_without_augmentation = create_step(dataclasses.replace(recipe, augment=lambda x, _: x))
    return Case(
        Loop(create_step(recipe), xla=False, block_steps=4),
        Batches.from_arrays(images, class_ids, size=len(images), seed=0),
        step_count=40 if has_gpu() else 4,
        torch_kind="pretraining",
        torch_arguments=get_torch_arguments(recipe, images, dtype),
        compiled_part=(
            tf.function(step_without_augmentation, jit_compile=True, autograph=False),
            *map(tf.constant, (create_key(0), images, class_ids)),
        ),
    )


def generate_cases(dtype):
    """Yields each name and case, with TF32 set as it is when that method trains."""
    with disable_tf32():
        for feature_count in (784, 2048):
            for name, is_wide in (("wide", True), ("narrow", False)):
                yield f"ar_{name}_{feature_count}", create_ar_case(feature_count, is_wide)
    yield "dense", create_dense_case()
    for extractor in ("supcon", "supcon_small"):
        yield extractor, create_pretraining_case(extractor, dtype)


def write_torch_cases(cases, directory):
    content = {
        name: {
            "kind": case.torch_kind,
            "arguments": case.torch_arguments,
            "step_count": case.step_count,
        }
        for name, case in cases.items()
    }
    (directory / "cases.json").write_text(json.dumps(content), encoding="utf-8")
    return directory / "cases.json"


def export_cases(directory):
    """Writes the graphs that a GPU with bfloat16 would compile, and PyTorch's cases."""
    directory.mkdir(parents=True, exist_ok=True)
    cases = {}
    with mock.patch.object(tf.config, "list_logical_devices", return_value=["GPU"]):
        for name, case in generate_cases("bfloat16"):
            cases[name] = case
            if case.compiled_part:
                export_function(directory / name, 1, *case.compiled_part)
            else:
                block_size = case.loop.get_block_size(case.batches)
                arguments = [*map(tf.constant, (0, 0, block_size)), case.batches.take(block_size)]
                export_function(directory / name, block_size, case.loop.compiled, *arguments)
    write_torch_cases(cases, directory)


def measure_step_seconds(case):
    def run_round():
        if case.loop.run(case.batches, case.step_count, 0) != case.step_count:
            raise RuntimeError(f"The loop stopped before step_count={case.step_count}.")

    return measure_best_seconds(run_round) / case.step_count


def measure_cases(torch_python):
    dtype = "bfloat16" if has_fast_bfloat16() else "float32"
    print(f"{describe_device()}; pre-training in {dtype}")
    for name, case in generate_cases(dtype):
        step_seconds = measure_step_seconds(case)
        line = f"{name:16}{step_seconds * 1e3:9.3f} ms"
        if torch_python:
            with tempfile.TemporaryDirectory() as directory:
                script = Path(__file__).with_name("torch_steps.py")
                command = [torch_python, script, write_torch_cases({name: case}, Path(directory))]
                torch_seconds = json.loads(subprocess.check_output(command))[name]
            line += f", PyTorch {torch_seconds * 1e3:9.3f} ms: {torch_seconds / step_seconds:.1f}x"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Times training steps on a GPU.")
    parser.add_argument("--torch_python", help="An interpreter that has PyTorch.")
    parser.add_argument("--export", type=Path, help="Write StableHLO here instead of timing.")
    flags = parser.parse_args()
    if flags.export:
        export_cases(flags.export)
    else:
        measure_cases(flags.torch_python)
