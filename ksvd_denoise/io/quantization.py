"""How a lossy file quantized its samples."""

from typing import NamedTuple

from ksvd_denoise.arrays.types import Float64Array

JPEG_BLOCK_SIZE = 8


class QuantizationTable(NamedTuple):
    """The quantization of one component of a JPEG file: Y, Cb or Cr.

    Attributes
    ----------
    steps : (8, 8) array
        The step of each DCT coefficient, by vertical and horizontal frequency.
    subsampling : (int, int)
        The number of image rows and columns that one sample covers.
    """

    steps: Float64Array
    subsampling: tuple[int, int]
