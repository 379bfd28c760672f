"""The mixture's options."""

from tfcl.methods.closed_form.options import ClosedFormOptions
from tfcl.options import option


class MixtureOptions(ClosedFormOptions):
    reads_columns = True

    components: int = option(
        225, "The budget of components that all classes share.", low=1, high=2**16
    )
    rank: int = option(24, "Principal directions a component.", low=1, high=256)
    whitening: float | None = option(
        None,
        "Weight of the pooled covariance against a round one in the shared noise. Default: 0 for "
        "images, else derived from the numbers of samples and inputs.",
        low=0,
        high=100,
    )
    noise: float | None = option(
        None,
        "The shared noise, in within-class variances. Default: 1.5 for images, else up to 0.2.",
        above=0,
    )
    power: float | None = option(
        None,
        "Inputs are raised to this power, keeping their sign. Default: 0.5 for images, else 1.",
        above=0,
        high=1,
    )
