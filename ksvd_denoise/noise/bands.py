"""The spatial frequency bands in which a noise spectrum is specified.

The bands partition the DCT coefficients of a block, except the DC coefficient. `N_RINGS` radial
bands run from low to high frequency. Two more hold horizontal and vertical stripe noise.
"""

import numpy as np

from ksvd_denoise.arrays.types import FloatArray

BLOCK_SIZE = 16
N_RINGS = 6
N_BANDS = N_RINGS + 2
PATCH_SCALE_BANDS = slice(2, 4)  # The rings that hold most of the detail of a patch

_RING_EDGES = [1, 2, 3.5, 6, 9.5, 14]  # The lowest radial DCT index of each ring
_RADIAL_INDICES = np.hypot(*np.indices((BLOCK_SIZE, BLOCK_SIZE)))

# The band of each DCT coefficient, or -1 for the DC coefficient
BAND_INDICES = np.digitize(_RADIAL_INDICES, _RING_EDGES) - 1
BAND_INDICES[3:, 0] = N_RINGS  # Constant along each row
BAND_INDICES[0, 3:] = N_RINGS + 1  # Constant along each column

_BAND_MASKS = BAND_INDICES.reshape(-1, 1) == np.arange(N_BANDS)
BAND_FRACTIONS = _BAND_MASKS.sum(axis=0) / _BAND_MASKS.sum()  # Of the non-DC coefficients
_AVERAGING_MATRIX = (_BAND_MASKS / _BAND_MASKS.sum(axis=0)).astype(np.float32)

_COSINES = np.cos(np.outer(np.arange(BLOCK_SIZE), np.arange(BLOCK_SIZE) + 0.5) * np.pi / BLOCK_SIZE)
DCT_BASIS = (_COSINES / np.linalg.norm(_COSINES, axis=1, keepdims=True)).astype(np.float32)


def compute_dct(blocks: FloatArray) -> FloatArray:
    """Return the orthonormal 2-D DCT-II of `blocks`, shape (..., BLOCK_SIZE, BLOCK_SIZE)."""
    return np.asarray(DCT_BASIS @ blocks @ np.ascontiguousarray(DCT_BASIS.T))


def average_bands(values: FloatArray) -> FloatArray:
    """Return the band means, (..., N_BANDS), of `values`, (..., BLOCK_SIZE, BLOCK_SIZE)."""
    return np.asarray(values.reshape(*values.shape[:-2], -1) @ _AVERAGING_MATRIX)


def view_as_blocks(image: FloatArray) -> FloatArray:
    """Return a view of `image` with shape (..., n_rows, n_columns, BLOCK_SIZE, BLOCK_SIZE).

    The height and width of `image` must be multiples of `BLOCK_SIZE`.
    """
    *leading_shape, height, width = image.shape
    n_rows, n_columns = height // BLOCK_SIZE, width // BLOCK_SIZE
    split = image.reshape(*leading_shape, n_rows, BLOCK_SIZE, n_columns, BLOCK_SIZE)
    return split.swapaxes(-3, -2)
