"""Continual learning for TensorFlow: train a classifier on new classes without the old data."""

import os
from typing import TYPE_CHECKING

from tfcl.common.errors import UserError
from tfcl.methods import register

if TYPE_CHECKING:
    from tfcl.learner import Learner

__all__ = ["Learner", "UserError", "register"]
__version__ = "0.2.0"

# TensorFlow disables oneDNN on many CPUs, where convolutions then run several times slower.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# By default TensorFlow reserves all of a GPU's memory for the first process that uses it.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def __getattr__(name: str) -> type:
    # The import is lazy, so that --help and flag errors load neither TensorFlow nor scikit-learn.
    if name == "Learner":
        from tfcl.learner import Learner

        return Learner
    raise AttributeError(f"module 'tfcl' has no attribute {name!r}")
