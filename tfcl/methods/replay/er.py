"""Experience replay: stores a few real samples and mixes them into later tasks."""

from typing import Any

from tfcl.methods.base import Report, Task
from tfcl.methods.classifier import Classifier
from tfcl.methods.replay.buffer import Buffer
from tfcl.methods.replay.options import ExperienceReplayOptions
from tfcl.methods.scenarios import TrainingSet


class ExperienceReplay(Classifier[ExperienceReplayOptions]):
    """Rolnick et al., "Experience replay for continual learning" (2019).

    Minimizes cross-entropy on batches of new and stored samples, mixed according to the scenario.
    It stores `samples_per_class` real samples of each class, or `buffer` in total.
    """

    def build(self) -> None:
        super().build()
        if self.options.buffer:
            self.buffer = Buffer(self.options.buffer, self.size)
        else:
            self.buffer = Buffer(self.options.samples_per_class, self.size, self.capacity)

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "buffer": self.buffer,
        }

    def learn(self, task: Task) -> Report:
        training_set = TrainingSet.create_with_replay(
            task,
            self.options.batch_size,
            self.training.scenario,
            lambda _: self.buffer.gather_samples(self.buffer.select_slots(task)),
        )
        self.buffer.add(task)
        return self.train_network(self._loop, task, training_set)
