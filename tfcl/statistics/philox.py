"""TensorFlow's stateless normal generator, in NumPy.

A seed must give the same random projection as in every stored model, or the two cannot be merged.
The generator is Philox-4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3",
2011); NumPy has only the 64-bit variant.
"""

import math
from typing import Any

import numpy as np

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_SEED_SCRAMBLING_KEY = (0x3EC8F720, 0x02461E29)
_LOW_BITS = 0xFFFFFFFF
_BLOCK_COUNTERS = 2**14  # Keeps the intermediate arrays in the cache.


def draw_stateless_normal(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns the float32 values of `tf.random.stateless_normal(shape, [seed, 0])` on a CPU."""
    *key, counter_2, counter_3 = _encrypt_counter([seed, 0, 0, 0], list(_SEED_SCRAMBLING_KEY))
    value_count = math.prod(shape)
    normals = np.empty((-(-value_count // 4), 4), np.float32)
    for start in range(0, len(normals), _BLOCK_COUNTERS):
        block = normals[start : start + _BLOCK_COUNTERS]
        counters = np.arange(start, start + len(block), dtype=np.uint64)
        words = np.stack(_encrypt_counter([counters, 0, counter_2, counter_3], key), axis=1)
        uniforms = (words & 0x7FFFFF).astype(np.float32) / 2**23
        # The Box-Muller transform.
        radii = np.sqrt(-2 * np.log(np.maximum(uniforms[:, 0::2], 1e-7)))
        angles = 2 * np.pi * uniforms[:, 1::2]
        block[:, 0::2] = radii * np.sin(angles)
        block[:, 1::2] = radii * np.cos(angles)
    return normals.ravel()[:value_count].reshape(shape)


def _encrypt_counter(counter: list[Any], key: list[int]) -> list[Any]:
    """Maps four 32-bit words, each an int or a uint64 array, to four random ones."""
    for _ in range(10):
        product_0 = _MULTIPLIERS[0] * counter[0]
        product_1 = _MULTIPLIERS[1] * counter[2]
        counter = [
            (product_1 >> 32) ^ counter[1] ^ key[0],
            product_1 & _LOW_BITS,
            (product_0 >> 32) ^ counter[3] ^ key[1],
            product_0 & _LOW_BITS,
        ]
        key = [(word + step) & _LOW_BITS for word, step in zip(key, _KEY_INCREMENTS, strict=True)]
    return counter
