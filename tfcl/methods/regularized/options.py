"""Options of the regularized methods."""

from tfcl.methods.options import IterationOptions
from tfcl.options import option


class ElasticWeightOptions(IterationOptions):
    strength: float = option(100.0, "Weight λ of the penalty.", low=0)


class SynapticIntelligenceOptions(IterationOptions):
    strength: float = option(5.0, "Weight c of the penalty.", low=0)


class WithoutForgettingOptions(IterationOptions):
    temperature: float = option(2.0, "Temperature of distillation.", above=0)
    distillation: float = option(1.0, "Weight of distillation.", low=0)
