"""Eager PyTorch counterparts of tfcl's training steps. Imports neither TensorFlow nor tfcl.

    python benchmarks/torch_steps.py cases.json

`benchmarks.gpu` writes that file. This prints each case's seconds per step, as JSON.
"""

import itertools
import json
import math
import sys
import time
from pathlib import Path

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_ar_step(feature_count, component_count, batch_size, class_count, sigma):
    """Returns the step of `benchmarks.textbook`. `sigma=None` skips the neighbourhood product."""
    x = torch.rand(batch_size, feature_count, device=DEVICE)
    targets = torch.eye(class_count, device=DEVICE)[torch.arange(batch_size) % class_count]
    means = torch.rand(component_count, feature_count, device=DEVICE, requires_grad=True)
    kernel = torch.zeros(component_count, class_count, device=DEVICE, requires_grad=True)
    optimizer = torch.optim.SGD([means, kernel], 0.01)
    side = math.isqrt(component_count)
    cells = torch.cartesian_prod(torch.arange(side), torch.arange(side)).to(DEVICE)
    offsets = (cells[:, None] - cells).abs()
    squared_distances = torch.minimum(offsets, side - offsets).square().sum(2)
    neighbourhood = torch.softmax(-squared_distances / (2 * sigma**2), 1) if sigma else None
    torch.backends.cuda.matmul.allow_tf32 = False  # As in tfcl's step.

    def run_step():
        scores = -10 * (x[:, None] - means).square().sum(2)
        smoothed = scores @ neighbourhood.T if sigma else scores
        errors = scores.detach().softmax(1) @ kernel - targets
        optimizer.zero_grad()
        (errors.square().sum(1).mean() - smoothed.amax(1).mean()).backward()
        optimizer.step()

    return run_step


def create_dense_step(widths, batch_size):
    """Returns a cross-entropy step with fused Adam on a ReLU network of these layer `widths`."""
    layers = [
        layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())
    ]
    network = nn.Sequential(*layers[:-1]).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    x = torch.rand(batch_size, widths[0], device=DEVICE)
    y = torch.randint(widths[-1], (batch_size,), device=DEVICE)
    torch.backends.cuda.matmul.allow_tf32 = True  # TensorFlow's default.

    def run_step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()

    return run_step


def create_module(kind, config, input_width):
    """Converts a Keras layer. The modules pad their inputs, so other layers become identities."""
    match kind:
        case "Conv2D":
            window = config["kernel_size"][0]
            stride = config["strides"][0]
            return nn.Conv2d(
                input_width, config["filters"], window, stride, window // 2, bias=config["use_bias"]
            )
        case "MaxPooling2D":
            window = config["pool_size"][0]
            return nn.MaxPool2d(window, config["strides"][0], (window - 1) // 2)
        case "BatchNormalization":
            return nn.BatchNorm2d(input_width)
        case "ReLU" | "Activation":
            return nn.ReLU(inplace=True)
        case "GlobalAveragePooling2D":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "Dense":
            activation = nn.ReLU() if config["activation"] == "relu" else nn.Identity()
            return nn.Sequential(nn.Linear(input_width, config["units"]), activation)
    return nn.Identity()


def create_pretraining_step(layers, batch_shape, class_count, is_contrastive, dtype, device=DEVICE):
    """Returns a step of the Keras graph in `layers`, channels last and with a fused optimiser."""
    modules = nn.ModuleList(
        create_module(layer["kind"], layer["config"], layer["input_width"]) for layer in layers
    ).to(device, memory_format=torch.channels_last)
    if is_contrastive:
        optimizer = torch.optim.Adam(modules.parameters(), fused=True)
    else:
        optimizer = torch.optim.SGD(modules.parameters(), 0.01, 0.9, nesterov=True, fused=True)
    x = torch.rand(*batch_shape, device=device).permute(0, 3, 1, 2)
    y = torch.randint(class_count, batch_shape[:1], device=device)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.benchmark = True

    def compute_outputs():
        values = [x]
        for layer, module in zip(layers, modules, strict=True):
            first, *others = (values[index] for index in layer["source_indices"])
            values.append(module(sum(others, first)))
        return values[-1]

    def run_step():
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            logits = compute_outputs().float()
        targets = y
        if is_contrastive:
            unit_vectors = nn.functional.normalize(logits)
            logits = unit_vectors @ unit_vectors.T / 0.05
            is_same_class = (y[:, None] == y).float()
            targets = is_same_class / is_same_class.sum(1, keepdim=True)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, targets).backward()
        optimizer.step()

    return run_step


STEP_FACTORIES = {
    "ar": create_ar_step,
    "dense": create_dense_step,
    "pretraining": create_pretraining_step,
}


def measure_step_seconds(run_step, step_count):
    """Returns the best of three rounds after a warm-up round. Each synchronizes only at its end."""
    durations = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(step_count):
            run_step()
        torch.get_device_module(DEVICE).synchronize()
        durations.append((time.perf_counter() - started) / step_count)
    return min(durations[1:])


if __name__ == "__main__":
    results = {}
    for name, case in json.loads(Path(sys.argv[1]).read_bytes()).items():
        step = STEP_FACTORIES[case["kind"]](**case["arguments"])
        results[name] = measure_step_seconds(step, case["step_count"])
    print(json.dumps(results))
