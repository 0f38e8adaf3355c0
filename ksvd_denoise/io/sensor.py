"""The undeveloped content of a camera raw file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import BoolArray, Shape2D
from ksvd_denoise.options import BayerPattern

# The photosites at each of the four positions of a Bayer block, row by row.
BLOCK_SITES = tuple(np.s_[y::2, x::2] for y, x in np.ndindex(2, 2))
# Saturated photosites differ by up to this fraction of the range, because of read noise.
_SATURATION_SPREAD = 0.01
_MAX_OUTLIERS = 16  # This many defective photosites may exceed the saturation level.


class Sensor(NamedTuple):
    """The Bayer mosaic of a camera raw file.

    Attributes
    ----------
    intensity : (height, width) array
        The sensor values minus the black level, with NaN where they equal the no-data value.
    pattern : str
        The colours of the top left 2×2 block, such as "RGGB".
    white_balance : (3,) array
        The white balance gains of red, green and blue.
    white_intensity : float
        The intensity that is developed as white, in the colour with the lowest gain.
    saturated_mask : (height, width) array
        The photosites whose intensity is only a lower bound.
    develop : callable
        Converts demosaicked intensities, shape (height, width, 3), to a 16-bit sRGB image. Its
        second argument is their first row and column in `intensity`.
    """

    intensity: NDArray[np.float32]
    pattern: BayerPattern
    white_balance: NDArray[np.float64]
    white_intensity: float
    saturated_mask: BoolArray
    develop: Callable[[NDArray[np.float32], Shape2D], NDArray[np.uint16]]


def find_saturation_level(counts: NDArray[Any], black_level: int, white_level: int) -> int:
    """Return the value from which `counts` are saturated, which is at most `white_level`.

    Many sensors saturate below the level that their files state. Their histogram then ends in a
    peak, whereas that of a scene falls off. Only the upper half of the range is searched.
    """
    bright = counts[counts > (black_level + white_level) // 2]
    if len(bright) <= _MAX_OUTLIERS:
        return white_level
    top = int(np.partition(bright, -_MAX_OUTLIERS)[-_MAX_OUTLIERS])
    spread = round(_SATURATION_SPREAD * (top - black_level))
    n_below, n_peak = np.histogram(bright, top + np.array([-2, -1, 1]) * spread)[0].tolist()
    is_peak = n_peak >= max(2 * n_below, _MAX_OUTLIERS) and top < white_level - spread
    return top - spread if is_peak else white_level
