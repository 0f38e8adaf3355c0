"""A Bayer mosaic as four channels of half its size, so that denoising does not mix its colours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.errors import InputError
from ksvd_denoise.options import MIN_NOISE_REGION_SIZE, Crop, DenoiseOptions


def split_mosaic(mosaic: NDArray[Any]) -> NDArray[Any]:
    """Return the 2×2 blocks of `mosaic`, which may be masked, with shape (n_rows, n_columns, 4).

    An incomplete block is completed from the previous one.
    """
    rows, columns = (np.pad(np.arange(size), (0, size % 2), "reflect") for size in mosaic.shape)
    block_rows, block_columns = rows.reshape(-1, 1, 2, 1), columns.reshape(1, -1, 1, 2)
    return mosaic[block_rows, block_columns].reshape(len(rows) // 2, -1, 4)


def merge_mosaic(blocks: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Return the mosaic of this size that `split_mosaic` splits into `blocks`."""
    n_rows, n_columns, _ = blocks.shape
    mosaic = blocks.reshape(n_rows, n_columns, 2, 2).swapaxes(1, 2).reshape(2 * n_rows, -1)
    return mosaic[:height, :width]


def convert_noise_regions(regions: Sequence[Crop]) -> tuple[Crop, ...]:
    """Return `regions` in blocks, or raise `InputError` if one has too few pixels of a colour."""
    min_size = 2 * MIN_NOISE_REGION_SIZE
    for region in regions:
        if min(region.width, region.height) < min_size:
            raise InputError(
                f"noise_region={region} is smaller than {min_size}×{min_size} in a Bayer mosaic"
            )
    return tuple(map(_convert_to_blocks, regions))


def adapt_options(options: DenoiseOptions) -> DenoiseOptions:
    """Return `options` with their rectangles in blocks. A crop must not change the pattern."""
    crop = options.crop
    if crop and any(value % 2 for value in crop):
        raise InputError(
            f"crop={crop} must be four even numbers, because the image is a Bayer mosaic"
        )
    regions = convert_noise_regions(options.noise_region)
    return replace(options, crop=crop and _convert_to_blocks(crop), noise_region=regions)


def _convert_to_blocks(rectangle: Crop) -> Crop:
    """Return `rectangle` in units of 2×2 blocks."""
    return Crop(*(value // 2 for value in rectangle))
