"""Denoising one tile: normalize, remove impulses, run the stages, and mix luma and chroma."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.colour import convert_to_opponent, convert_to_rgb
from ksvd_denoise.arrays.types import BoolArray, Float64Array, Shape2D
from ksvd_denoise.noise.impulses import remove_impulses
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.options import DenoiseOptions, HotPixels
from ksvd_denoise.progress import Progress, scale_progress
from ksvd_denoise.restoration.checkerboard import limit_checkerboard
from ksvd_denoise.restoration.noise_spill import limit_noise_spill
from ksvd_denoise.restoration.normalization import NormalizedStack
from ksvd_denoise.restoration.saturation import find_saturated_pixels
from ksvd_denoise.stages.base import Stage, run_stages


class NoisyTile(NamedTuple):
    """One channel of a tile, or its three colour channels, with their noise."""

    values: Float64Array  # (n_planes, n_channels, height, width), with NaN for missing values
    model: NoiseModel
    gains: Float64Array | None  # (n_planes, n_channels) factors on the model's noise
    origin: Shape2D
    image_size: Shape2D


class DenoisedTile(NamedTuple):
    """The result for a `NoisyTile`. All arrays have the shape of its values."""

    values: Float64Array
    changed_mask: BoolArray  # Where `values` replaces the input
    impulse_mask: BoolArray


def denoise_tile(
    tile: NoisyTile,
    stages: Sequence[Stage],
    options: DenoiseOptions,
    hot_pixels: HotPixels,
    progress: Progress,
) -> DenoisedTile:
    """Remove impulses by the `hot_pixels` policy, and then noise at the strengths in `options`."""
    luma_strength = options.strength
    chroma_strength = options.chroma_strength if tile.values.shape[1] == 3 else luma_strength
    first_strength = luma_strength or chroma_strength
    first_factor = get_sigma_factor(first_strength)
    normalized = NormalizedStack.from_values(tile.values, tile.model, first_factor)

    impulse_mask = np.zeros(tile.values.shape, bool)
    if hot_pixels != "keep":
        impulse_mask = remove_impulses(normalized.values, hot_pixels) & ~normalized.fixed_mask
    if not (first_strength and tile.model.sigma):
        return DenoisedTile(normalized.denormalize(normalized.values), impulse_mask, impulse_mask)

    saturated_mask = np.zeros(tile.values.shape, bool)
    if options.sigma is None:  # A given sigma states that every pixel has Gaussian noise.
        saturated_mask = find_saturated_pixels(tile.values, tile.model) & ~impulse_mask
    chroma_factor = get_sigma_factor(chroma_strength) if chroma_strength else first_factor
    needs_chroma_pass = chroma_factor != first_factor
    first_progress = scale_progress(progress, 0, 0.5) if needs_chroma_pass else progress
    result = _apply_stages(tile, normalized, saturated_mask, stages, first_progress)

    luma_fraction = get_removed_fraction(luma_strength) * (1 - options.keep_grain)
    chroma_fraction = get_removed_fraction(chroma_strength)
    if needs_chroma_pass or min(luma_fraction, chroma_fraction) < 1:
        noisy = normalized.denormalize(normalized.values)
        chroma_result = result
        if needs_chroma_pass:
            values = np.where(impulse_mask, noisy, tile.values)
            renormalized = NormalizedStack.from_values(values, tile.model, chroma_factor)
            chroma_progress = scale_progress(progress, 0.5, 1)
            chroma_result = _apply_stages(
                tile, renormalized, saturated_mask, stages, chroma_progress
            )
        result = noisy - _combine_luma_and_chroma(
            luma_fraction * (noisy - result), chroma_fraction * (noisy - chroma_result)
        )
    normalized.clip_to_input_range(result)
    return DenoisedTile(result, ~(normalized.fixed_mask | saturated_mask), impulse_mask)


def get_sigma_factor(strength: float) -> float:
    """Return the factor on the noise level that the stages are given at `strength`.

    With a factor below 1 they would smooth some areas fully and take the noise of others for
    signal. A `strength` below 1 therefore acts through `get_removed_fraction`.
    """
    return max(strength, 1)


def get_removed_fraction(strength: float) -> float:
    """Return the fraction of the estimated noise that is subtracted at `strength`.

    Noise of `strength` times the actual sigma is a component with `strength**2` of the variance,
    and its conditional mean is that fraction of the whole noise.
    """
    return min(strength, 1) ** 2


def _apply_stages(
    tile: NoisyTile,
    normalized: NormalizedStack,
    saturated_mask: BoolArray,
    stages: Sequence[Stage],
    progress: Progress,
) -> Float64Array:
    """Return the estimate of `stages` for the `normalized` values of `tile`, in its own units."""
    stage_input = normalized.build_stage_input(
        tile.gains, tile.origin, tile.image_size, saturated_mask
    )
    estimate = run_stages(stage_input, stages, progress).image
    estimate = limit_noise_spill(normalized, stage_input, limit_checkerboard(stage_input, estimate))
    return normalized.denormalize_estimate(estimate)


def _combine_luma_and_chroma(
    luma_source: Float64Array, chroma_source: Float64Array
) -> Float64Array:
    """Return the grey or RGB stack with the luma of one stack and the chroma of another."""
    luma, chroma = (
        convert_to_opponent(luma_source)[:, :1],
        convert_to_opponent(chroma_source)[:, 1:],
    )
    return convert_to_rgb(np.concatenate([luma, chroma], axis=1))
