"""Times tfcl's compiled steps under JAX's XLA, beside PyTorch, on a host without TensorFlow.

    python -m benchmarks.gpu --export=DIRECTORY    # on any host with tfcl
    python benchmarks/jax_steps.py DIRECTORY

Batches are already on the device, and pre-training has no augmentation, on both sides.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")  # As in the commands.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.extend.backend

jax.config.update("jax_enable_x64", True)


def load_inputs(path_stem, shapes):
    generator = np.random.default_rng(0)
    with np.load(path_stem.with_suffix(".npz")) as stored:
        return [
            jax.device_put(x if list(x.shape) == shape else generator.choice(x, shape))
            for x, shape in zip(stored.values(), shapes, strict=True)
        ]


def measure_step_seconds(path_stem, step_count):
    """Returns the best of three rounds after a warm-up round. As in `Loop.run`, the host reads
    the results of each block of steps.
    """
    program = json.loads(path_stem.with_suffix(".json").read_bytes())
    inputs = load_inputs(path_stem, program["input_shapes"])
    backend = jax.extend.backend.get_backend()
    executable = backend.compile_and_load(program["stablehlo"], jax.devices()[:1])
    steps_per_call = program["steps_per_call"]
    calls_per_block = 4 if steps_per_call == 1 else 1  # Pre-training's blocks have four steps.
    durations = []
    for _ in range(4):
        started = time.perf_counter()
        call_count = step_count // steps_per_call
        for call_number in range(1, call_count + 1):
            outputs = executable.execute(inputs)
            for output_index, input_index in program["updates"]:
                inputs[input_index] = outputs[output_index]
            if call_number % calls_per_block == 0 or call_number == call_count:
                *step_counts, loss = jax.device_get(outputs[: program["result_count"]])
                if not np.isfinite(loss) or step_counts not in ([], [steps_per_call]):
                    raise RuntimeError(f"{path_stem.name}: loss={loss}, steps={step_counts}.")
        durations.append((time.perf_counter() - started) / step_count)
    return min(durations[1:])


if __name__ == "__main__":
    cases_path = Path(sys.argv[1], "cases.json")
    torch_command = [sys.executable, Path(__file__).with_name("torch_steps.py"), cases_path]
    torch_seconds = json.loads(subprocess.check_output(torch_command))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name, case in json.loads(cases_path.read_bytes()).items():
        step_seconds = measure_step_seconds(cases_path.with_name(name), case["step_count"])
        print(
            f"{name:16}{step_seconds * 1e3:9.3f} ms, PyTorch {torch_seconds[name] * 1e3:9.3f} ms: "
            f"{torch_seconds[name] / step_seconds:.1f}x",
            flush=True,
        )
