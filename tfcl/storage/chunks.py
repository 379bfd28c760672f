"""Divides large arrays so that a small change of a model changes few files."""

import numpy as np

from tfcl.data.samples import mix_bits

MIN_CHUNKED_BYTES = 2**18  # A smaller array stays whole.
_MIN_MEAN_CHUNK_BYTES = 2**15
_CHUNK_COUNT = 64  # Of a large array, within a factor of two.


def split_rows(array: np.ndarray) -> list[np.ndarray]:
    """Returns consecutive parts of `array`, whose boundaries depend on the rows' content.

    Inserting a row therefore changes one part, and does not shift all the later ones.
    """
    row_bytes = array[0].nbytes
    sums = array.reshape(len(array), -1).sum(axis=1, dtype=np.float64)
    # A power of two, so that it seldom changes as the array grows.
    period = 2 ** (max(_MIN_MEAN_CHUNK_BYTES // row_bytes, len(array) // _CHUNK_COUNT)).bit_length()
    is_boundary = mix_bits(sums.view(np.uint64)) % np.uint64(period) == 0
    is_boundary[1:] &= sums[1:] != sums[:-1]  # A run of equal rows is not divided.
    max_row_count = 4 * period
    return [
        part[start : start + max_row_count]
        for part in np.split(array, np.flatnonzero(is_boundary))
        for start in range(0, len(part), max_row_count)
    ]
