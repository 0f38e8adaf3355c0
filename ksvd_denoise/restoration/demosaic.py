"""`demosaic`, which treats a Bayer mosaic as a colour image that lacks two thirds of its values."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ksvd_denoise.arrays.channels import get_value_range
from ksvd_denoise.arrays.dtypes import convert_dtype, promote_to_float
from ksvd_denoise.arrays.filters import blur_binomial, interpolate_missing
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import BoolArray, Float64Array
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.errors import InputError
from ksvd_denoise.noise.bands import BAND_FRACTIONS
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.options import BayerPattern, DenoiseOptions, DictionaryLike
from ksvd_denoise.progress import Progress, ignore_progress, scale_progress, split_progress
from ksvd_denoise.restoration.denoise_operation import denoise_slab
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.dictionary_selection import DictionaryChoice
from ksvd_denoise.restoration.masked_input import (
    create_masked_input,
    estimate_missing_values,
    measure_contrast,
)
from ksvd_denoise.restoration.tiling import (
    ArrayWriter,
    Slab,
    Tile,
    VolumeTask,
    process_tiles,
    process_volumes,
)
from ksvd_denoise.stages.presets import build_demosaicking_stages
from ksvd_denoise.validation import check_choice

# The error of demosaicking under white noise of sigma 1, in each band of each opponent channel.
# `tools/fit_constants.py` measures it.
NOISE_BANDS = np.array(
    [
        [1.83, 1.77, 1.74, 1.70, 1.64, 1.46, 1.76, 1.68],
        [1.72, 1.31, 0.94, 0.64, 0.38, 0.23, 0.90, 0.75],
        [1.21, 0.95, 0.68, 0.46, 0.32, 0.22, 0.62, 0.55],
    ]
)
_INTERPOLATION_FRACTION = 0.6  # Of the progress bar, if denoising follows


def demosaic(
    mosaic: ArrayLike,
    pattern: BayerPattern,
    *,
    sigma: float | None = None,
    dictionary: DictionaryLike = "natural",
    progress: Progress = ignore_progress,
) -> NDArray[Any]:
    """Convert a Bayer mosaic to a colour image.

    Parameters
    ----------
    mosaic : (height, width) array
        At least 2×2, of any integer or float dtype. Masked and NaN values are filled in too.
    pattern : {"RGGB", "BGGR", "GRBG", "GBRG"}
        The colours of the top-left 2×2 pixels, row by row.
    sigma : float, optional
        Also remove white noise of this standard deviation, in the mosaic's own units. By default
        the recorded values are unchanged.
    dictionary : Dictionary, path or {"natural", "dct"}
        The atoms that patches are coded with.
    progress : callable, optional
        Called with the fraction of the work that is done.

    Returns
    -------
    (height, width, 3) array
        RGB of the same dtype and units.

    Examples
    --------
    >>> demosaic(np.tile([[200, 100], [100, 50]], (8, 8)), "RGGB")[5, 5]
    array([200, 100,  50])
    """
    operation = DemosaicOperation(pattern, DenoiseOptions(sigma=sigma, dictionary=dictionary))
    check_mosaic_shape(np.shape(mosaic))
    volume = Volume.from_array(mosaic, None)
    result = np.empty((*volume.size, 3), np.asarray(mosaic).dtype)
    process_volumes([VolumeTask(volume, operation, ArrayWriter.from_image(result, 2))], progress)
    return result


def check_mosaic_shape(shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `shape` is that of one channel with a whole Bayer block."""
    if len(shape) != 2 or min(shape) < 2:
        raise InputError(f"mosaic must be one channel of at least 2×2 pixels, got shape {shape}")


@dataclass(frozen=True)
class DemosaicOperation:
    """Demosaics each plane, and then denoises it if `options.sigma` is set."""

    pattern: BayerPattern
    options: DenoiseOptions
    neighbours: int = 0

    def __post_init__(self) -> None:
        check_choice("pattern", self.pattern, get_args(BayerPattern))

    def process_slab(
        self, stack: Stack, slab: Slab, output: NDArray[Any], progress: Progress
    ) -> None:
        """Fill `output`, of shape (n_planes, 3, height, width), from a stack of mosaics."""
        for index, plane_progress in split_progress(range(stack.n_planes), progress):
            self.process_plane(stack.select_plane(index), output[index : index + 1], plane_progress)

    def process_plane(
        self, mosaic: Stack, output: NDArray[Any], progress: Progress
    ) -> DictionaryChoice:
        """Fill `output`, of shape (1, 3, height, width), from one `mosaic`.

        Return the dictionary of the denoising, or without that the one of the demosaicking.
        """
        sigma, dictionary = self.options.sigma or 0, resolve_dictionary(self.options.dictionary, 3)
        sample, sample_mask = interpolate_bilinear(mosaic.read_sample(), self.pattern)
        if not (has_values := sample_mask.any(axis=(0, 2, 3))).all():
            raise InputError(f"every {'RGB'[has_values.argmin()]} value of the mosaic is missing")
        offset, scale = np.median(sample[..., ::4, ::4]), measure_contrast(sample, sample_mask)
        stages = build_demosaicking_stages(dictionary, self.pattern)
        colour = np.empty_like(output, promote_to_float(output.dtype)) if sigma else output

        def process_tile(tile: Tile, tile_progress: Progress) -> NDArray[Any]:
            """Return the padded `tile` in colour, with the recorded values unchanged."""
            values = mosaic.read_region(*tile.padded)
            initial, valid_mask = interpolate_bilinear(values, self.pattern)
            stage_input = create_masked_input(
                (initial - offset) / scale, valid_mask, sigma / scale, origin=tile.origin
            )
            estimate = estimate_missing_values(stage_input, stages, initial.shape, tile_progress)
            estimate = (estimate * scale + offset).clip(*get_value_range(values))
            recorded = mosaic.values[..., *tile.padded]
            return np.where(valid_mask, recorded, convert_dtype(estimate, colour.dtype))

        fraction = _INTERPOLATION_FRACTION if sigma else 1
        process_tiles(
            colour, process_tile, scale_progress(progress, 0, fraction), values_per_pixel=3
        )
        if not sigma:
            return DictionaryChoice(dictionary)
        noise = _create_demosaicked_noise_model(sigma, get_value_range(sample))
        options = replace(self.options, sigma=None, noise=noise, hot_pixels="keep")
        slab, progress = Slab.from_single_plane(), scale_progress(progress, fraction, 1)
        return denoise_slab(colour, slab, options, output, progress).choice


def interpolate_bilinear(
    mosaics: Float64Array, pattern: BayerPattern
) -> tuple[Float64Array, BoolArray]:
    """Return bilinear RGB for a stack of `mosaics`, and the mask of the recorded, finite values."""
    valid_mask = np.zeros((len(mosaics), 3, *mosaics.shape[2:]), bool)
    for index, colour in enumerate(pattern):
        valid_mask[:, "RGB".index(colour), index // 2 :: 2, index % 2 :: 2] = True
    valid_mask &= np.isfinite(mosaics)
    weights = blur_binomial(valid_mask.astype(np.float64))
    means = blur_binomial(np.where(valid_mask, mosaics, 0)) / np.where(weights, weights, 1)
    return np.where(valid_mask, mosaics, interpolate_missing(means, weights == 0)), valid_mask


def _create_demosaicked_noise_model(sigma: float, value_range: tuple[float, float]) -> NoiseModel:
    """Return the correlated noise that demosaicking makes of white noise of this `sigma`."""
    gain = float(np.sqrt(np.mean(NOISE_BANDS**2 @ BAND_FRACTIONS)))
    white = NoiseModel.from_sigma(np.array([value_range] * 3), sigma * gain, is_colour=True)
    return replace(white, spectrum=NOISE_BANDS / gain)
