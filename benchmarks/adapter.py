"""Compares the default photo model with and without LoRA. Half of the classes are the first task.

python -m benchmarks.adapter DIRECTORY [CLASS_COUNT]
"""

import sys
import time

import numpy as np

from benchmarks.photos import load_photos
from tfcl import Learner

if __name__ == "__main__":
    (x, y), (x_test, y_test) = load_photos(sys.argv[1])
    classes = np.unique(y)[: int(sys.argv[2]) if sys.argv[2:] else None]
    is_tested = np.isin(y_test, classes)
    for adapter in (None, "lora"):
        learner = Learner(extractor_adapter=adapter)
        started = time.process_time()
        for task_classes in np.split(
            np.random.default_rng(0).permutation(classes), [len(classes) // 2]
        ):
            learner.partial_fit(x[np.isin(y, task_classes)], y[np.isin(y, task_classes)])
        seconds = time.process_time() - started
        accuracy = learner.score(x_test[is_tested], y_test[is_tested])
        print(f"{adapter}: {accuracy:.4f} on {is_tested.sum()}; {seconds:.0f} CPU s", flush=True)
