"""Writes an XLA-compiled `tf.function` and its inputs for `benchmarks/jax_steps.py`."""

import json
import re

import numpy as np
import tensorflow as tf

MAX_STORED_VALUES = 4096  # Per input. A larger input is resampled from this many of its values.


def export_function(path_stem, steps_per_call, function, *arguments):
    """Writes `path_stem`.json, with the program, and `path_stem`.npz, with its inputs."""
    get_compiler_ir = function.experimental_get_compiler_ir(*arguments)
    graph = function.get_concrete_function(*arguments)
    variables = {variable.handle.ref(): variable for variable in graph.variables}
    captures = [variables.get(tensor.ref(), tensor) for tensor in graph.captured_inputs]
    inputs = [np.asarray(value) for value in [*tf.nest.flatten(arguments), *captures]]

    generator = np.random.default_rng(0)
    stored_inputs = [
        x if x.size <= MAX_STORED_VALUES else generator.choice(x.ravel(), MAX_STORED_VALUES)
        for x in inputs
    ]
    np.savez_compressed(path_stem.with_suffix(".npz"), *stored_inputs)

    module_header = get_compiler_ir("hlo").partition("\n")[0]
    program = {
        "stablehlo": get_compiler_ir("stablehlo"),
        "input_shapes": [x.shape for x in inputs],
        "result_count": len(graph.outputs),
        # Pairs (output index, input index) of the variables that a call updates.
        "updates": [
            (int(match[1]), int(match[2]))
            for match in re.finditer(r"\{(\d+)\}: \((\d+),", module_header)
        ],
        "steps_per_call": steps_per_call,
    }
    path_stem.with_suffix(".json").write_text(json.dumps(program), encoding="utf-8")
