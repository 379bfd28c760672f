"""Transformations that several scorers share, for either backend."""

from tfcl.backend import Array, Backend

_COSINE_LOGIT_SCALE = 16  # Affects the probabilities, and no label.
_MIN_LOG_OUTPUT = 0.01


def apply_signed_power(x: Array, power: float, xp: Backend) -> Array:
    """Returns sign(x)·|x|^power, elementwise."""
    if power == 1:
        return x
    return xp.sign(x) * (xp.sqrt(xp.abs(x)) if power == 0.5 else xp.abs(x) ** power)


def normalize_rows(x: Array, xp: Backend, min_squared_norm: float = 1e-30) -> Array:
    """Scales each row of [rows, n] to unit length. A row of zeros is unchanged."""
    return x / xp.sqrt(xp.maximum(xp.sum_squares(x), min_squared_norm))[:, None]


def compute_cosine_logits(x: Array, class_directions: Array, xp: Backend) -> Array:
    """Returns [batch, classes] logits that are proportional to cosines.

    Args:
        x: [batch, features].
        class_directions: [classes, features], with rows of unit length.
        xp: The backend.
    """
    return _COSINE_LOGIT_SCALE * xp.multiply_transposed(normalize_rows(x, xp), class_directions)


def compute_regression_logits(outputs: Array, xp: Backend) -> Array:
    """Returns logits for the outputs of a least-squares fit to one-hot targets.

    They are log(outputs), continued along its tangent below 0.01 so that the order is preserved.
    """
    tangent = xp.minimum(outputs - _MIN_LOG_OUTPUT, 0) * (1 / _MIN_LOG_OUTPUT)
    return xp.log(xp.maximum(outputs, _MIN_LOG_OUTPUT)) + tangent
