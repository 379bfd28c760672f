"""Options that several families of methods share."""

from typing import ClassVar

from tfcl.options import OptionError, Options, option

SCENARIOS = ("constant", "balanced", "weighted")
# The width of each stage, and the number of blocks per stage.
BACKBONES = {
    "resnet18": ((64, 128, 256, 512), 2),
    "resnet18_slim": ((20, 40, 80, 160), 2),
    "resnet32": ((16, 32, 64), 5),
}
MAX_LAYER_WIDTH = 2**15  # Also the maximum batch size.


class MethodOptions(Options):
    """A method's options, and the properties of it that are needed before TensorFlow is imported.

    Attributes:
        scenarios: The supported scenarios, the default first.
        single_task: Whether the method must receive all its classes in one task.
        stores_samples: Whether its model contains real samples, of which users are notified.
        takes_backbone: Whether it follows `--backbone` and `--augment`.
        requires_tensorflow: Whether it needs TensorFlow to learn and to predict.
        uses_nominal_range: Whether images are scaled by the range of their dtype, which does not
            depend on any class's samples.
    """

    scenarios: ClassVar[tuple[str, ...]] = ("constant",)
    single_task: ClassVar[bool] = False
    stores_samples: ClassVar[bool] = False
    # Whether it implements `ReadsColumns`, and takes sample weights and a class prior.
    reads_columns: ClassVar[bool] = False
    takes_backbone: ClassVar[bool] = False
    requires_tensorflow: ClassVar[bool] = True
    uses_nominal_range: ClassVar[bool] = False

    @property
    def needs_unit_range(self) -> bool:
        """Whether vectors are scaled first, to [0,1] as images are unless `standardizes`."""
        return True

    @property
    def standardizes(self) -> bool:
        """Whether scaled vectors have mean 0 and variance 1, over all their features together."""
        return False

    @property
    def initial_capacity(self) -> int:
        """The number of classes that the variables are initially allocated for."""
        return 16


class NetworkOptions(MethodOptions):
    takes_backbone = True

    hidden: tuple[int, ...] = option(
        (400, 400, 400), "Widths of the dense hidden layers.", low=1, high=MAX_LAYER_WIDTH
    )
    learning_rate: float = option(1e-4, "The learning rate.", above=0)
    optimizer: str = option("adam", "adam or sgd.", choices=("adam", "sgd"))
    momentum: float = option(0.0, "The momentum of sgd.", low=0, high=1)
    weight_decay: float = option(0.0, "Coefficient of the weights in the gradient.", low=0)
    schedule: str = option(
        "constant",
        "The learning rate within each task: constant, cosine, or step (a tenth after 70% and "
        "again after 90% of the steps).",
        choices=("constant", "cosine", "step"),
    )
    batch_size: int = option(100, "Samples per step.", low=2, high=MAX_LAYER_WIDTH)
    epochs: int = option(100, "Epochs per task, unless iterations is set.", low=1)
    iterations: int | None = option(None, "Steps per task. Overrides epochs.", low=1)
    first_iterations: int | None = option(None, "Overrides iterations for the first task.", low=1)
    unit_range: bool | None = option(
        None,
        "Scale vectors to [0,1], or leave them unscaled. By default they are standardized. Images "
        "and the targets of a sigmoid decoder are always in [0,1].",
    )

    @property
    def needs_unit_range(self) -> bool:
        return self.unit_range is not False

    @property
    def standardizes(self) -> bool:
        return self.unit_range is None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise OptionError("hidden", "must have at least one width, as in 400,400.")
        if self.momentum and self.optimizer != "sgd":
            raise OptionError("momentum", "applies to the optimizer sgd only. Remove it.")


class ClassifierOptions(NetworkOptions):
    convolutional: bool = option(True, "Use the paper's CNN for images, instead of dense layers.")


class IterationOptions(NetworkOptions):
    """The network and schedule that brain-inspired replay and the regularized methods share."""

    hidden: tuple[int, ...] = (400, 400)
    learning_rate: float = 1e-3
    batch_size: int = 128
    iterations: int | None = 2000
