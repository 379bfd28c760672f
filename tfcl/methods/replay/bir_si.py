"""Brain-inspired replay with synaptic intelligence on the weights that classify."""

from typing import Any

from tfcl.methods.base import Report, Task
from tfcl.methods.regularized.si import PathPenalty
from tfcl.methods.replay.bir import BrainInspiredReplay
from tfcl.methods.replay.options import BrainInspiredSIOptions
from tfcl.training.state import collect_variables


class BrainInspiredReplaySI(BrainInspiredReplay[BrainInspiredSIOptions]):
    """`bir` plus `si`'s penalty on the encoder and the classifier (van de Ven et al., 2020)."""

    penalty: PathPenalty

    def build(self) -> None:
        super().build()
        penalized_weights = collect_variables(
            {"encoder": self.vae.encoder, "classifier": self.vae.classifier}
        )
        self.penalty = PathPenalty(penalized_weights, self.options.strength)

    def declare_state(self) -> dict[str, Any]:
        return super().declare_state() | {
            "penalty": self.penalty,
        }

    def learn(self, task: Task) -> Report:
        with self.penalty.track_task():
            return super().learn(task)
