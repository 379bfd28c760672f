"""Sequential fine-tuning: the lower bound, which does nothing against forgetting."""

from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.reference.options import FineTuningOptions


class FineTuning(Classifier[FineTuningOptions]):
    """Minimizes cross-entropy on each task, at a lower learning rate after the first."""

    by_call = False

    def learn(self, task: Task) -> Report:
        options = self.options
        self.optimizer.rate.assign(
            options.learning_rate if task.index else options.first_learning_rate
        )
        return super().learn(task)
