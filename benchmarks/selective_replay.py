"""Reproduces the first paper's Fig. 2: which of MNIST's 0, 4 and 6 a query with 9s replays."""

import numpy as np

from tfcl import Learner
from tfcl.data.readers.sources import load_dataset, resolve_data_directory
from tfcl.training.keys import create_key

if __name__ == "__main__":
    mnist = load_dataset("mnist", resolve_data_directory(None)).train
    first_task = mnist.select_classes((0, 4, 6))
    nines = mnist.select_classes((9,))
    for query in ("readout", "responsibilities"):
        learner = Learner("ar", components=25, query=query).partial_fit(first_task.x, first_task.y)
        variants = learner.method_.generate_variants(
            learner.transform(nines.x), create_key(0)
        ).numpy()
        labels = learner.predict(255 * variants.reshape(nines.x.values.shape))
        print(query, {label: f"{np.mean(labels == label):.1%}" for label in (0, 4, 6)})
