"""The Avalanche baseline of `benchmarks.rehearsal`. Needs an interpreter that has Avalanche.

python avalanche_side.py MNIST.npz METHOD EPOCH_COUNT SEED_COUNT
"""

import json
import sys
import time
import warnings

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import AGEM, DER, ER_ACE, Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

warnings.simplefilter("ignore")
path, method, epoch_count, seed_count = sys.argv[1:]
data = np.load(path)
datasets = {}
for part in ("train", "test"):
    x = data[f"x_{part}"].reshape(-1, 784)
    y = data[f"y_{part}"].ravel()
    tensors = torch.tensor(x / np.float32(255)), torch.tensor(y).long()
    datasets[part] = torch.utils.data.TensorDataset(*tensors)
    datasets[part].targets = y.tolist()
benchmark = nc_benchmark(*datasets.values(), n_experiences=5, task_labels=False, shuffle=False)

strategy_type, strategy_arguments = {
    "er": (Replay, {"mem_size": 500}),
    "derpp": (DER, {"mem_size": 500, "batch_size_mem": 50, "alpha": 0.5, "beta": 0.5}),
    "er_ace": (ER_ACE, {"mem_size": 500, "batch_size_mem": 50}),
    "agem": (AGEM, {"patterns_per_exp": 100, "sample_size": 50}),
}[method]

for seed in range(int(seed_count)):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10)
    )
    strategy = strategy_type(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 1e-3),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=50,
        train_epochs=int(epoch_count),
        evaluator=EvaluationPlugin(loggers=[]),
        **strategy_arguments,
    )
    started = time.perf_counter()
    for experience in benchmark.train_stream:
        strategy.train(experience)
    seconds = time.perf_counter() - started
    x, y = datasets["test"].tensors
    print(json.dumps([(model(x).argmax(1) == y).float().mean().item(), seconds]))
