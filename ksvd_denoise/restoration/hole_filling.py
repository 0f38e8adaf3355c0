"""Filling the holes of a stack tile by tile, from coarse to fine where they are wide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.channels import get_value_range
from ksvd_denoise.arrays.dtypes import convert_dtype
from ksvd_denoise.arrays.filters import blur_binomial, downsample, interpolate_missing, upsample
from ksvd_denoise.arrays.nodata import build_mask
from ksvd_denoise.arrays.stack import Stack, select_sample_indices
from ksvd_denoise.arrays.types import BoolArray, FloatArray
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.options import DenoiseOptions, Mode
from ksvd_denoise.progress import Progress, ignore_progress, scale_progress
from ksvd_denoise.restoration.adaptation import adapt_dictionary
from ksvd_denoise.restoration.masked_input import (
    create_masked_input,
    estimate_missing_values,
    measure_contrast,
)
from ksvd_denoise.restoration.tiling import TILE_MARGIN, Tile, process_tiles
from ksvd_denoise.stages.base import Stage
from ksvd_denoise.stages.presets import (
    build_channel_inpainting_stages,
    build_inpainting_stages,
    build_scattered_inpainting_stages,
)

WIDE_HOLE_SIZE = 8  # A hole that contains a block of this size is first filled at half resolution.
INTERIOR_BLOCK_SIZE = 4  # In an empty block of this size, atoms are fitted to that coarse result.
# The mean weight of the valid pixels in a binomial blur at the missing ones. It is 3/8 if half of
# the pixels are missing at random, and 1/4 in a stroke that is two pixels wide.
MIN_SCATTERED_VALID_FRACTION = 1 / 3


def select_widest_range(planes: Sequence[Stack]) -> Stack:
    """Return the plane with the widest value range, since the first may be blank."""
    return max(planes, key=lambda plane: np.ptp(get_value_range(plane.read_sample(2**14))))


@dataclass(frozen=True)
class HoleFiller:
    """The parameters that all tiles and scales of one channel, or of three colours, share."""

    dictionary: Dictionary
    offset: float
    scale: float  # The stages work on (value - offset) / scale.
    sigma: float
    radius: int  # Planes on each side that a plane is filled from

    @classmethod
    def fit(
        cls, stack: Stack, dictionary: Dictionary, mode: Mode, sigma: float, radius: int
    ) -> Self:
        """Measure the normalization on a plane of `stack`, and adapt `dictionary` to that plane."""
        indices = select_sample_indices(stack.n_planes, stack.size)
        plane = select_widest_range([stack.select_plane(index) for index in indices])
        if np.isnan(sample := plane.read_sample()).all():
            sample = plane.read_region()
        valid_mask = np.isfinite(sample)
        offset = float(np.median(sample[valid_mask]))
        initial = interpolate_missing(sample, ~valid_mask)
        scale = measure_contrast(initial, valid_mask)
        stage_input = create_masked_input((initial - offset) / scale, valid_mask)
        if mode != "fixed":
            adapted = adapt_dictionary(dictionary, [stage_input], mode, DenoiseOptions())
            dictionary = adapted or dictionary
        return cls(dictionary, offset, scale, sigma, radius)

    def fill_stack(
        self, stack: Stack, planes: slice, output: NDArray[Any], progress: Progress
    ) -> None:
        """Copy these `planes` of `stack` to `output`, with their missing values estimated."""
        if (mask := stack.mask) is None:
            output[...] = stack.values[planes]
            progress(1)
            return
        coarse = None
        if _find_empty_blocks(mask, WIDE_HOLE_SIZE).any():
            coarse = self._fill_at_half_resolution(stack, scale_progress(progress, 0, 0.25))
            progress = scale_progress(progress, 0.25, 1)

        def process_tile(tile: Tile, tile_progress: Progress) -> NDArray[Any]:
            """Return the requested planes of the padded `tile`, with their holes filled."""
            result = stack.values[..., *tile.padded].astype(output.dtype)
            holes = mask[..., *tile.padded]
            if not holes[planes].any():
                return result[planes]
            values = stack.read_region(*tile.padded)
            initial, fit_mask = self._initialize_holes(values, holes, tile, coarse)
            box: Any = ..., *_find_bounding_box(holes)
            stage_input = create_masked_input(
                initial[box], ~holes[box], self.sigma / self.scale, fit_mask[box]
            )
            stages = self._select_stages(holes[box])
            estimate = estimate_missing_values(
                stage_input, stages, initial[box].shape, tile_progress
            )
            estimate = estimate * self.scale + self.offset
            if not holes.all():
                estimate = estimate.clip(*get_value_range(values))
            np.copyto(result[box], convert_dtype(estimate, output.dtype), where=holes[box])
            return result[planes]

        values_per_pixel = stack.n_planes * stack.n_channels
        process_tiles(output, process_tile, progress, values_per_pixel=values_per_pixel)

    def _select_stages(self, holes: BoolArray) -> list[Stage]:
        """Return the stages that suit the pattern of the mask `holes`."""
        # Where most holes lack only some channels, the other channels are the best guide.
        if holes.any(axis=1).sum() > 2 * holes.all(axis=1).sum():
            return build_channel_inpainting_stages(self.dictionary, self.radius)
        if not self.radius and is_scattered(holes):
            return build_scattered_inpainting_stages(self.dictionary)
        return build_inpainting_stages(self.dictionary, self.radius)

    def _initialize_holes(
        self, values: FloatArray, holes: BoolArray, tile: Tile, coarse: FloatArray | None
    ) -> tuple[FloatArray, BoolArray]:
        """Return the normalized `values` with interpolated holes, and the mask to fit atoms to."""
        normalized = (values - self.offset) / self.scale
        if coarse is None:
            return interpolate_missing(normalized, holes), ~holes
        rows, columns = (slice(axis.start // 2, (axis.stop + 1) // 2) for axis in tile.padded)
        initial = np.where(holes, upsample(coarse[..., rows, columns], holes.shape), normalized)
        interior = _find_empty_blocks(holes, INTERIOR_BLOCK_SIZE)
        interior = interior.repeat(INTERIOR_BLOCK_SIZE, axis=2).repeat(INTERIOR_BLOCK_SIZE, axis=3)
        return initial, ~holes | interior[..., : holes.shape[2], : holes.shape[3]]

    def _fill_at_half_resolution(self, stack: Stack, progress: Progress) -> NDArray[np.float32]:
        """Return the normalized `stack` at half resolution, with its holes filled."""

        def downsample_tile(tile: Tile, _: Progress) -> NDArray[Any]:
            """Return the mean of the valid values in each 2×2 block, or NaN if it has none."""
            window = [slice(2 * axis.start, 2 * axis.stop) for axis in tile.padded]
            values = (stack.read_region(*window) - self.offset) / self.scale
            weights = downsample(np.isfinite(values).astype(np.float32))
            return downsample(np.nan_to_num(values)) / np.where(weights, weights, np.nan)

        n_planes, n_channels, height, width = stack.source.shape
        coarse = np.empty((n_planes, n_channels, -(-height // 2), -(-width // 2)), np.float32)
        values_per_pixel = 4 * n_planes * n_channels
        process_tiles(coarse, downsample_tile, ignore_progress, values_per_pixel=values_per_pixel)
        filler = replace(self, offset=0.0, scale=1.0, sigma=self.sigma / self.scale / 2)
        filler.fill_stack(Stack(coarse.copy(), build_mask(coarse)), slice(None), coarse, progress)
        return coarse


def is_scattered(holes: BoolArray) -> bool:
    """Return whether the missing pixels of the stack `holes` have valid ones close by."""
    missing_mask = holes.any(axis=1, keepdims=True)
    valid_fractions = blur_binomial(np.float32(1) - missing_mask)[missing_mask]
    has_wide_hole = _find_empty_blocks(missing_mask, WIDE_HOLE_SIZE).any()
    return bool(valid_fractions.mean() > MIN_SCATTERED_VALID_FRACTION and not has_wide_hole)


def _find_empty_blocks(mask: BoolArray, block_size: int) -> BoolArray:
    """Return for each block of a square grid whether `mask` is true in all of it."""
    for axis in 2, 3:
        mask = np.logical_and.reduceat(mask, range(0, mask.shape[axis], block_size), axis=axis)
    return mask


def _find_bounding_box(holes: BoolArray) -> list[slice]:
    """Return the rows and the columns that contain all `holes`, with a margin."""
    rows, columns = (np.flatnonzero(holes.any(axis=axes)) for axes in ((0, 1, 3), (0, 1, 2)))
    return [
        slice(max(0, indices[0] - TILE_MARGIN), indices[-1] + 1 + TILE_MARGIN)
        for indices in (rows, columns)
    ]
