"""Seeds: every random draw is a function of the model's seed and the draw's purpose."""

import contextlib
import random
import threading
import zlib
from collections.abc import Iterator

import numpy as np

_PYTHON_RANDOM_LOCK = threading.RLock()


def derive_seed(seed: int, *purpose: int | str) -> int:
    """Returns a 31-bit seed that is statistically independent for each `purpose`."""
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return int(np.random.SeedSequence([seed, len(words), *words]).generate_state(1)[0] >> 1)


@contextlib.contextmanager
def seed_initializers(seed: int) -> Iterator[None]:
    """Makes the initial weights of Keras layers created in this context a function of `seed`.

    Keras seeds initializers from Python's global generator, whose state is restored on exit.
    """
    with _PYTHON_RANDOM_LOCK:
        previous_state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(previous_state)
