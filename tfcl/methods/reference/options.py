"""Options of the reference methods."""

from tfcl.methods.options import ClassifierOptions
from tfcl.options import option


class FineTuningOptions(ClassifierOptions):
    first_learning_rate: float = option(1e-3, "The learning rate in the first task.", above=0)


class JointOptions(ClassifierOptions):
    single_task = True
