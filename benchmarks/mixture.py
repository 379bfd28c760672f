"""Times the mixture against scikit-learn, on 150 classes of 384 features."""

import numpy as np
from sklearn.linear_model import LogisticRegression, SGDClassifier

from benchmarks import RNG, create_embeddings, measure_best_seconds, measure_seconds
from tfcl import Learner

CLASS_COUNT = 150
FEATURE_COUNT = 384
ROW_COUNT = 12_000


def create_unit_embeddings(labels):
    """Returns unit vectors whose classes overlap like those of sentence embeddings."""
    x = create_embeddings(labels, FEATURE_COUNT)
    x += 1.5 * RNG.standard_normal(x.shape, np.float32)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def measure_update_seconds(model, x, y, should_predict):
    """Returns the median duration of 40 updates by ten rows, each with an optional prediction."""

    def update_model(rows):
        model.partial_fit(x[rows], y[rows])
        if should_predict:
            model.predict(x[rows])

    batches = np.arange(400).reshape(-1, 10)
    return np.median([measure_seconds(lambda rows=rows: update_model(rows)) for rows in batches])


def measure_product_seconds(head, x):
    """Returns the duration of the matrix products of a `LowRankHead` on `x`, in 12 batches."""
    kernel = np.vstack([head.whitener, head.means, head.directions[:, :-1], head.class_directions])
    batches = np.split(x, 12)
    return measure_best_seconds(lambda: [(kernel @ batch.T).shape for batch in batches])


def print_comparison(name, seconds, peer_seconds, peer_name):
    print(
        f"{name:34} {seconds * 1e3:8.1f} ms; {peer_name} {peer_seconds * 1e3:8.1f} ms: "
        f"{peer_seconds / seconds:.2f}x as fast"
    )


if __name__ == "__main__":
    y = np.arange(ROW_COUNT) % CLASS_COUNT
    new_y = RNG.integers(CLASS_COUNT, size=1000)
    x = create_unit_embeddings(y)
    new_x = create_unit_embeddings(new_y)
    durations = [
        measure_best_seconds(lambda cls=cls: cls().fit(x, y).predict(new_x), round_count=2)
        for cls in (Learner, LogisticRegression)
    ]
    print_comparison("Learn 12,000 rows, predict once", *durations, "LogisticRegression")

    learner = Learner().fit(x, y)
    sgd = SGDClassifier().partial_fit(x, y, np.arange(CLASS_COUNT))
    for name, should_predict in (("Update by ten", False), ("Update by ten, predict ten", True)):
        durations = [
            measure_update_seconds(model, new_x, new_y, should_predict) for model in (learner, sgd)
        ]
        print_comparison(name, *durations, "SGDClassifier")

    product_seconds = measure_product_seconds(learner.method_.scorer.head, x)
    predict_seconds = measure_best_seconds(lambda: learner.predict(x))
    print_comparison("Predict 12,000 rows", predict_seconds, product_seconds, "matrix products")
