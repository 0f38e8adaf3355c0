"""Denoising of a camera's sensor values, whose noise is white and depends only on the intensity."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.dtypes import check_dtype_range, convert_dtype
from ksvd_denoise.arrays.filters import interpolate_missing
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import BoolArray
from ksvd_denoise.io.sensor import BLOCK_SITES, Sensor
from ksvd_denoise.noise.impulses import remove_mosaic_impulses
from ksvd_denoise.noise.sensor import estimate_sensor_noise, fit_variance_line
from ksvd_denoise.options import DenoiseOptions
from ksvd_denoise.progress import Progress, ignore_progress
from ksvd_denoise.restoration.demosaic import DemosaicOperation
from ksvd_denoise.restoration.denoise_operation import (
    DenoiseStatistics,
    check_noise_type,
    get_hot_pixel_policy,
)
from ksvd_denoise.restoration.denoise_tile import get_removed_fraction
from ksvd_denoise.restoration.dictionary_selection import DictionaryChoice
from ksvd_denoise.restoration.tiling import Slab, Tile, process_tiles

_ROUNDING_VARIANCE = 1 / 12
# The minimum relative growth of the variance from black to white. With less, the stabilized values
# are nearly constant, and float32 cannot resolve the signal in them.
_MIN_VARIANCE_GROWTH = 0.02
_CLIPPING_MARGIN = 3  # In sigmas above white, so that clipping does not bias the noise below it.


@dataclass(frozen=True, eq=False)
class RawOperation:
    """Removes hot pixels from a sensor's mosaic, demosaics and denoises it, and develops it."""

    sensor: Sensor
    options: DenoiseOptions
    sigma: float  # The typical noise, in the sensor's units
    slope: float  # The noise's variance is slope * intensity + intercept.
    intercept: float
    neighbours: int = 0

    @classmethod
    def fit(cls, sensor: Sensor, options: DenoiseOptions) -> Self:
        """Take the noise from `options`, or else estimate it on the whole mosaic."""
        check_noise_type(options.noise)
        if options.sigma is not None:
            return cls(sensor, options, options.sigma, 0, options.sigma**2)
        noise = options.noise or estimate_sensor_noise(sensor.intensity)
        return cls(sensor, options, noise.sigma, *fit_variance_line(noise))

    def process_slab(
        self, stack: Stack, slab: Slab, output: NDArray[Any], progress: Progress
    ) -> DenoiseStatistics:
        """Fill `output`, of shape (1, 3, height, width), from the mosaic in `stack`."""
        crop = self.options.crop
        region = Tile.from_crop(crop, stack.size)
        mosaic, n_hot_pixels = self._remove_hot_pixels(stack, region)
        self._neutralize_highlights(mosaic, self.sensor.saturated_mask[region.padded])
        max_intensity = float(np.fmax.reduce(stack.values, axis=None))
        intensities, choice = self._denoise_mosaic(mosaic, max_intensity, progress)
        pixels = self.sensor.develop(
            intensities[region.inner], (crop.top, crop.left) if crop else (0, 0)
        )
        check_dtype_range(pixels, output.dtype)
        output[0] = np.moveaxis(convert_dtype(pixels, output.dtype), 2, 0)
        return DenoiseStatistics(self.sigma, [n_hot_pixels], choice)

    def _remove_hot_pixels(self, stack: Stack, region: Tile) -> tuple[NDArray[np.float32], int]:
        """Return a copy of the padded `region` with hot pixels interpolated, and their count."""
        intensity, policy = stack.values[0, 0], get_hot_pixel_policy(self.options)
        result, counts = intensity[region.padded].copy(), []

        def process_tile(tile: Tile, _: Progress) -> NDArray[np.float32]:
            """Return the padded `tile` without hot pixels. Missing values stay NaN."""
            values = np.array(intensity[tile.padded])
            missing_mask = np.isnan(values)
            for phase in np.ndindex(2, 2):
                colour = values[phase[0] :: 2, phase[1] :: 2]
                colour[...] = interpolate_missing(colour, np.isnan(colour))
            impulse_mask = remove_mosaic_impulses(values, policy) & ~missing_mask
            counts.append(np.count_nonzero(impulse_mask[tile.inner]))
            values[missing_mask] = np.nan
            return values

        if policy != "keep":
            process_tiles(
                result, process_tile, ignore_progress, image_size=stack.size, origin=region.origin
            )
        return result, int(sum(counts))

    def _neutralize_highlights(
        self, mosaic: NDArray[np.float32], saturated_mask: BoolArray
    ) -> None:
        """Make the saturated photosites of `mosaic` neutral, and clip all at white, in place.

        A saturated photosite becomes at least as bright, after white balance, as the darkest
        unsaturated one in its Bayer block. Clipping before demosaicking prevents ringing.
        """
        gains = self.sensor.white_balance / self.sensor.white_balance.min()
        site_gains = [float(gains["RGB".index(colour)]) for colour in self.sensor.pattern]
        white = self.sensor.white_intensity
        floor = np.full(mosaic[BLOCK_SITES[0]].shape, white, np.float32)
        for site, gain in zip(BLOCK_SITES, site_gains, strict=True):
            blocks = floor[*map(slice, mosaic[site].shape)]
            np.fmin(blocks, mosaic[site] * gain, out=blocks, where=~saturated_mask[site])
        for site, gain in zip(BLOCK_SITES, site_gains, strict=True):
            values, blocks = mosaic[site], floor[*map(slice, mosaic[site].shape)]
            np.maximum(values, blocks / gain, out=values, where=saturated_mask[site])
            sigma = math.sqrt(self.slope * white / gain + self.intercept)
            np.minimum(values, white / gain + _CLIPPING_MARGIN * sigma, out=values)

    def _denoise_mosaic(
        self, mosaic: NDArray[np.float32], max_intensity: float, progress: Progress
    ) -> tuple[NDArray[np.float32], DictionaryChoice]:
        """Return the (height, width, 3) denoised intensities of `mosaic`, and the dictionary used.

        `mosaic` is overwritten.
        """
        has_noise = bool(self.slope or self.intercept)
        intercept = max(self.intercept, _ROUNDING_VARIANCE)
        slope = max(self.slope, _MIN_VARIANCE_GROWTH * intercept / max(max_intensity, 1))
        # The square root of the variance has constant noise (the Anscombe transform).
        stabilized = np.sqrt(np.maximum(slope * mosaic + intercept, 0), out=mosaic)
        # After white balance, neutral surfaces have no chroma.
        gains = np.sqrt(self.sensor.white_balance).astype(np.float32)
        for index, colour in enumerate(self.sensor.pattern):
            stabilized[index // 2 :: 2, index % 2 :: 2] *= gains["RGB".index(colour)]

        sigma = has_noise * slope / 2 * float(gains @ [0.25, 0.5, 0.25])
        options = replace(self.options, sigma=sigma, noise=None, crop=None)
        result = np.empty((*mosaic.shape, 3), np.float32)
        choice = DemosaicOperation(self.sensor.pattern, options).process_plane(
            Stack(stabilized[None, None]), np.moveaxis(result, 2, 0)[None], progress
        )

        result /= gains
        result **= 2
        # The squared mean of a square root is too low by the root's variance.
        removed_variance = 1 - (1 - get_removed_fraction(options.strength)) ** 2
        result -= intercept - removed_variance * has_noise * slope**2 / 4
        result /= slope
        return result, choice
