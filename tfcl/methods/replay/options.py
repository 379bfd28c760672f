"""Options of the replay methods. The defaults are the papers' settings for MNIST-like data."""

import math

from tfcl.methods.options import (
    MAX_LAYER_WIDTH,
    SCENARIOS,
    ClassifierOptions,
    IterationOptions,
    MethodOptions,
    NetworkOptions,
)
from tfcl.options import OptionError, option

_MAX_BUFFER_SIZE = 2**20


class AdiabaticReplayOptions(MethodOptions):
    components: int = option(225, "Components of the mixture, a square number.", low=4, high=10_000)
    batch_size: int = option(100, "Samples per step.", low=2, high=MAX_LAYER_WIDTH)
    epochs: int = option(512, "Maximum epochs per task; annealing usually stops earlier.", low=1)
    learning_rate: float = option(0.011, "Initial learning rate of the means.", above=0)
    final_learning_rate: float = option(0.01, "Minimum learning rate during annealing.", above=0)
    readout_learning_rate: float = option(0.05, "Learning rate of the read-out.", above=0)
    readout_outputs: int = option(10, "Divisor of the read-out's squared error.", low=1)
    replay_sigma: float = option(0.1, "Neighborhood width at the start of later tasks.", above=0)
    query: str = option(
        "readout",
        "How a sample selects components: readout (the authors' code) or responsibilities (Eq. 1).",
        choices=("readout", "responsibilities"),
    )
    top: int = option(
        3, "Number of highest-scoring components that a variant is drawn from.", low=1
    )
    noise: str = option(
        "damped",
        "Noise on variants: damped (the authors' code) or full.",
        choices=("damped", "full"),
    )
    normalize_variants: bool | None = option(
        None, "Divide each variant by its largest value. Default: true for images only."
    )
    learn_precisions: bool = option(False, "Train the precisions, at 0.1 times the learning rate.")
    learn_weights: bool = option(False, "Train the weights, at 0.1 times the learning rate.")

    def __post_init__(self) -> None:
        super().__post_init__()
        side = math.isqrt(self.components)
        if side**2 != self.components:
            raise OptionError(
                "components",
                f"must be a square, such as {side**2} or {(side + 1) ** 2}, "
                f"but is {self.components}.",
            )


class ExperienceReplayOptions(ClassifierOptions):
    scenarios = SCENARIOS
    stores_samples = True

    samples_per_class: int = option(
        50, "Real samples stored per class.", low=1, high=MAX_LAYER_WIDTH
    )
    buffer: int | None = option(
        None,
        "Real samples stored in total. Overrides samples_per_class.",
        low=1,
        high=_MAX_BUFFER_SIZE,
    )


class BufferOptions(ClassifierOptions):
    stores_samples = True

    buffer: int = option(500, "Real samples stored in total.", low=1, high=_MAX_BUFFER_SIZE)


class DarkReplayOptions(BufferOptions):
    alpha: float = option(0.5, "Weight of the squared error on stored logits.", low=0)
    beta: float = option(0.5, "Weight of the cross-entropy on stored labels.", low=0)


class ExemplarOptions(BufferOptions):
    buffer: int = 2000


class GenerativeReplayOptions(NetworkOptions):
    scenarios = ("balanced", "constant", "weighted")

    learning_rate: float = 1e-3
    epochs: int = 50
    convolutional: bool = option(True, "Use convolutions in the generator of images.")
    encoder: tuple[int, ...] = option(
        (),
        "The encoder's dense widths. Default: 512,256 for images, else 2000,2000.",
        low=1,
        high=MAX_LAYER_WIDTH,
    )
    decoder: tuple[int, ...] = option(
        (),
        "The decoder's dense widths. Default: 256,512 for images, else 128,512,1024.",
        low=1,
        high=MAX_LAYER_WIDTH,
    )
    latent: int = option(100, "Latent dimension.", low=1, high=MAX_LAYER_WIDTH)
    generator_learning_rate: float = option(
        1e-4, "Adam's learning rate for the generator.", above=0
    )
    generator_epochs: int = option(200, "Generator epochs per task.", low=1)

    unit_range: bool | None = True
    needs_unit_range = True
    standardizes = False


class InterferedRetrievalOptions(MethodOptions):
    scenarios = ("constant", "weighted")

    samples: int = option(5500, "Samples streamed from each task.", low=1)
    first_samples: int | None = option(None, "Overrides samples for the first task.", low=1)
    batch_size: int = option(10, "New samples per batch.", low=1, high=MAX_LAYER_WIDTH)
    learning_rate: float = option(
        0.01, "Learning rate of the classifier and the virtual step.", above=0
    )
    generator_learning_rate: float = option(
        1e-3, "Adam's learning rate for the generator.", above=0
    )
    classifier_steps: int = option(15, "Classifier steps per batch.", low=1)
    generator_steps: int = option(15, "Generator steps per batch.", low=1)
    rounds: int = option(10, "Batches of latents per retrieval.", low=1, high=1000)
    ascents: int = option(10, "Gradient ascent steps on the latents per round.", low=0)
    interference: float = option(0.1, "Weight of interference in the retrieval objective.", low=0)
    replay_weight: float = option(3.0, "Weight of the replay loss.", low=0)


class BrainInspiredOptions(IterationOptions):
    scenarios = ("weighted", "constant")
    takes_backbone = False
    standardizes = False

    unit_range: bool | None = True
    latent: int = option(100, "Latent dimension.", low=1, high=MAX_LAYER_WIDTH)
    gating: float = option(
        0.8, "Fraction of the decoder's units masked for each class.", low=0, high=1
    )
    reconstruction: str = option(
        "cross_entropy",
        "Reconstruction loss: cross_entropy or squared.",
        choices=("cross_entropy", "squared"),
    )
    latent_divisor: int | None = option(
        None, "Divisor of the latent loss. Default: the input size.", low=1
    )
    temperature: float = option(2.0, "Temperature of distillation.", above=0)
    distillation: float = option(4.0, "Weight of distillation.", low=0)
    weighting: str = option(
        "classes",
        "The current task's weight is its fraction of the classes or of the tasks.",
        choices=("classes", "tasks"),
    )

    @property
    def needs_unit_range(self) -> bool:
        return self.unit_range is not False or self.reconstruction == "cross_entropy"


class BrainInspiredSIOptions(BrainInspiredOptions):
    gating: float = 0.6
    strength: float = option(1e8, "Weight c of the penalty.", low=0)


class LookingThroughThePastOptions(BrainInspiredOptions):
    latent_matching: bool = option(True, "Match the latents of samples and their reconstructions.")
    latent_distillation: bool = option(True, "Match the teacher's latents on replayed samples.")
    cycles: int = option(
        10, "Passes of generated samples through the teacher model.", low=0, high=1000
    )
