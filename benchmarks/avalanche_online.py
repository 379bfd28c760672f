"""The Avalanche baseline of `benchmarks.online`. Needs an interpreter that has Avalanche.

python avalanche_online.py CIFAR10.npz METHOD SAMPLE_COUNT SEED
"""

import json
import sys
import time
import warnings

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios import split_online_stream
from avalanche.models import SlimResNet18
from avalanche.training import DER, ER_ACE, Replay
from avalanche.training.plugins import EvaluationPlugin

warnings.simplefilter("ignore")
path, method, sample_count, seed = sys.argv[1:]
data = np.load(path)
datasets = []
for part, count in (("train", int(sample_count)), ("test", int(sample_count) // 5)):
    x = torch.tensor(data[f"x_{part}"][:count]).permute(0, 3, 1, 2).contiguous() / 63.75 - 2
    y = data[f"y_{part}"].ravel()[:count]
    datasets.append(torch.utils.data.TensorDataset(x, torch.tensor(y).long()))
    datasets[-1].targets = y.tolist()
benchmark = nc_benchmark(*datasets, n_experiences=5, task_labels=False, shuffle=False)

strategy_type, learning_rate, strategy_arguments = {
    "er": (Replay, 0.1, {}),
    "derpp": (DER, 0.03, {"batch_size_mem": 10, "alpha": 0.2, "beta": 0.5}),
    "er_ace": (ER_ACE, 0.03, {"batch_size_mem": 10}),
}[method]
torch.manual_seed(int(seed))
model = SlimResNet18(10)
strategy = strategy_type(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), learning_rate),
    criterion=torch.nn.CrossEntropyLoss(),
    mem_size=500,
    train_mb_size=10,
    train_epochs=1,
    evaluator=EvaluationPlugin(loggers=[]),
    **strategy_arguments,
)
started = time.process_time()
for experience in split_online_stream(benchmark.train_stream, 10, access_task_boundaries=False):
    strategy.train(experience)
seconds = time.process_time() - started
model.eval()
with torch.no_grad():
    x, y = datasets[1].tensors
    predicted = torch.cat([model(batch).argmax(1) for batch in x.split(100)])
print(json.dumps([(predicted == y).float().mean().item(), seconds]))
