"""Deciding whether a result differs enough from a JPEG input to be worth encoding again."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.io.plane import Plane
from ksvd_denoise.io.quantization import JPEG_BLOCK_SIZE
lazy from ksvd_denoise.io.formats.jpeg import simulate_encoding

# The squared change must exceed the squared error of encoding by this safety factor, so that
# encoding gains even if only half of the change is an improvement.
MIN_CHANGE_RATIO = 2
_CHUNK_HEIGHT = 16 * JPEG_BLOCK_SIZE  # Bounds memory. Blocks are encoded independently.


def is_change_negligible(format: str, source: Plane, result: NDArray[Any]) -> bool:
    """Return whether `result` differs from `source`, but too little to outweigh its encoding.

    Both the mean squared and the largest difference must be small, so that a local change, such
    as the removal of one hot pixel, is not lost. Only the `format` JPEG is examined.
    """
    if format != "jpeg":
        return False
    squared_sums, maxima = np.zeros(2), np.zeros(2)
    for top in range(0, len(result), _CHUNK_HEIGHT):
        rows = slice(top, top + _CHUNK_HEIGHT)
        candidates = source.pixels[rows], simulate_encoding(Plane(result[rows])).pixels
        squares = np.square(np.subtract(candidates, result[rows], dtype=np.float32)).reshape(2, -1)
        squared_sums += squares.sum(axis=1, dtype=float)
        maxima = np.maximum(maxima, squares.max(axis=1))
    change, encoding_error = np.transpose([squared_sums, maxima])
    return bool(change.any() and (change <= MIN_CHANGE_RATIO * encoding_error).all())
