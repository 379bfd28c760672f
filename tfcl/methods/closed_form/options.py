"""Options of the closed-form methods."""

from tfcl.methods.options import MAX_LAYER_WIDTH, MethodOptions
from tfcl.options import option


class ClosedFormOptions(MethodOptions):
    requires_tensorflow = False
    uses_nominal_range = True  # So that separately fitted models can be merged.

    @property
    def needs_unit_range(self) -> bool:
        return False


class StreamingLDAOptions(ClosedFormOptions):
    shrinkage: float = option(
        1e-4, "Fraction of the covariance replaced by its mean variance.", above=0, high=1
    )


class FeCAMOptions(ClosedFormOptions):
    power: float = option(
        0.5, "Inputs are raised to this power, keeping their sign.", above=0, high=1
    )
    shrinkage: float = option(
        1.0, "Multiples of the mean entries added to each covariance.", above=0
    )
    normalize: bool = option(True, "Scale samples and means to unit length.")


class RanPACOptions(ClosedFormOptions):
    projections: int = option(10_000, "Number of random features.", low=1, high=MAX_LAYER_WIDTH)
    ridge: float | None = option(
        None, "Ridge penalty. Default: tuned on a 20% holdout of a task.", above=0
    )
