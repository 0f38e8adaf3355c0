"""Denoising as an `Operation`: fitting to sample planes, and processing a slab tile by tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.channels import find_duplicate_channels, has_variation
from ksvd_denoise.arrays.dtypes import check_dtype_range, convert_dtype
from ksvd_denoise.arrays.nodata import FillPolicy
from ksvd_denoise.arrays.stack import Stack, select_evenly
from ksvd_denoise.arrays.types import Float64Array
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.errors import InputError, OptionError
from ksvd_denoise.io.quantization import QuantizationTable
from ksvd_denoise.noise.estimation import (
    create_white_model,
    determine_noise_model,
    estimate_noise_model,
)
from ksvd_denoise.noise.impulses import remove_impulses
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.options import DenoiseOptions, HotPixels, Mode
from ksvd_denoise.progress import Progress, ignore_progress, scale_progress, split_progress
from ksvd_denoise.restoration.compression import apply_compression_bound
from ksvd_denoise.restoration.denoise_tile import NoisyTile, denoise_tile, get_sigma_factor
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.dictionary_selection import DictionaryChoice, choose_dictionary
from ksvd_denoise.restoration.normalization import NormalizedStack
from ksvd_denoise.restoration.plane_relations import estimate_plane_gains
from ksvd_denoise.restoration.quantization import quantize_stack
from ksvd_denoise.restoration.tiling import Slab, Tile, process_tiles
from ksvd_denoise.stages.base import StageInput
from ksvd_denoise.stages.presets import PRESETS, CodingSettings
from ksvd_denoise.stages.static_detail import restore_static_detail
from ksvd_denoise.validation import describe_value

_MIN_SAMPLE_PIXELS = 2**16  # Of one plane
# The fraction of the progress bar that fitting takes
_FIT_FRACTIONS: dict[Mode | None, float] = {"fixed": 0.02, None: 0.1, "tune": 0.2, "learn": 0.5}


class DenoiseStatistics(NamedTuple):
    """What was removed from the output planes of one slab."""

    sigma: float
    hot_pixel_counts: list[int]  # One for each plane
    choice: DictionaryChoice


def get_hot_pixel_policy(options: DenoiseOptions) -> HotPixels:
    """Return the policy in effect. A given `sigma` states that all noise is Gaussian."""
    if options.hot_pixels != "auto":
        return options.hot_pixels
    return PRESETS[options.preset].hot_pixels if options.sigma is None else "keep"


def get_fill_policy(options: DenoiseOptions) -> FillPolicy:
    """Return which fill values a volume is to treat as missing."""
    return "except_dead_pixels" if options.hot_pixels == "remove" else "all"


def split_fit_progress(options: DenoiseOptions, progress: Progress) -> tuple[Progress, Progress]:
    """Return the parts of `progress` for fitting and for processing."""
    fraction = _FIT_FRACTIONS[options.effective_mode]
    return scale_progress(progress, 0, fraction), scale_progress(progress, fraction, 1)


def check_noise_type(noise: object) -> None:
    """Raise `OptionError` unless the `noise` option is a `NoiseModel` or None."""
    if not isinstance(noise, NoiseModel | None):
        raise OptionError(
            f"noise must be a NoiseModel, got {describe_value(noise)}; pass a number as sigma"
        )


@dataclass(frozen=True, eq=False)
class DenoiseOperation:
    """A fitted noise model and dictionary, and the options to apply them with."""

    noise: NoiseModel
    choice: DictionaryChoice
    options: DenoiseOptions
    has_only_compression_error: bool = False  # Whether `noise` is from a JPEG file's tables

    @classmethod
    def fit(
        cls,
        planes: Sequence[Stack],
        options: DenoiseOptions,
        progress: Progress = ignore_progress,
        tables: Sequence[QuantizationTable] = (),
    ) -> Self:
        """Estimate the noise of sample `planes`, and choose the dictionary for them.

        The `tables` of a JPEG file bound the estimate from below.
        """
        noise = estimate = _get_noise_model(planes, options)
        if not options.has_given_noise:
            noise = apply_compression_bound(estimate, planes[0], tables, options.channels)
        if noise is not estimate:
            options = replace(options, noise=noise, noise_region=())
            # Compression causes no impulses, so it alone is no reason to search for them.
            if options.hot_pixels == "auto" and not (estimate.sigma or estimate.has_impulses):
                options = replace(options, hot_pixels="keep")
        progress(0.1)
        build_samples = cache(partial(_build_samples, planes, noise, options))
        n_channels = 3 if noise.is_colour else 1
        choice = choose_dictionary(
            options, n_channels, build_samples, scale_progress(progress, 0.1, 1)
        )
        progress(1)
        return cls(noise, choice, options, noise is not estimate)

    @property
    def dictionary(self) -> Dictionary:
        """The atoms that patches are coded with."""
        return self.choice.dictionary

    @property
    def neighbours(self) -> int:
        """The maximum number of planes on each side that are denoised jointly."""
        return self.options.neighbours if PRESETS[self.options.preset].uses_neighbours else 0

    def process_slab(
        self, stack: Stack, slab: Slab, output: NDArray[Any], progress: Progress
    ) -> DenoiseStatistics:
        """Fill `output` with the denoised output planes of `stack`, cropped as the options say."""
        options, planes = self.options, slab.planes.inner
        _check_channel_count(stack.n_channels, self.noise)
        check_dtype_range(stack.source, output.dtype, float(self.noise.sigmas.max()))
        noise, gains = self._estimate_slab_noise(stack, slab)
        groups, original_indices = self._select_channel_groups(stack, noise)
        n_pixels = stack.n_planes * math.prod(stack.size) * max(1, len(groups))
        settings = CodingSettings(options.sparsity, options.error_gain, options.stride, n_pixels)
        hot_pixel_counts = [np.zeros(len(output), int)]

        def process_tile(tile: Tile, tile_progress: Progress) -> NDArray[Any]:
            """Return the output planes of the padded `tile`, with each channel group denoised."""
            result = convert_dtype(stack.values[planes, :, *tile.padded], output.dtype)
            if not groups:
                return result
            values = stack.read_region(*tile.padded)
            hot_pixel_mask = np.zeros(result[:, 0].shape, bool)
            for group, group_progress in split_progress(groups, tile_progress):
                noisy = NoisyTile(
                    values if len(group) == stack.n_channels else values[:, group],
                    noise.select_channels(group),
                    None if gains is None else gains[:, group],
                    tile.origin,
                    stack.size,
                )
                stages = PRESETS[options.preset].build_stages(
                    resolve_dictionary(self.dictionary, len(group)),
                    slab.relation.radius,
                    settings,
                )
                # Only a series that is longer than the window of fusion shows more than that does.
                if noise.has_static_texture and 1 < 2 * slab.relation.radius + 1 < stack.n_planes:
                    stages.append(restore_static_detail)
                policy = get_hot_pixel_policy(options)
                denoised = denoise_tile(noisy, stages, options, policy, group_progress)
                hot_pixel_mask |= denoised.impulse_mask[planes].any(axis=1)
                rounded = quantize_stack(
                    denoised.values[planes], noisy.model, tile.origin, output.dtype
                )
                for channel, original_index in enumerate(original_indices):
                    if original_index in group:
                        index = group.index(original_index)
                        changed_mask = denoised.changed_mask[planes, index]
                        np.copyto(result[:, channel], rounded[:, index], where=changed_mask)
            hot_pixel_counts.append(np.count_nonzero(hot_pixel_mask[:, *tile.inner], axis=(1, 2)))
            return result

        process_tiles(
            output,
            process_tile,
            progress,
            image_size=stack.size,
            origin=(options.crop.top, options.crop.left) if options.crop else (0, 0),
            values_per_pixel=stack.n_planes * max(map(len, groups), default=1),
        )
        return DenoiseStatistics(noise.sigma, np.sum(hot_pixel_counts, 0).tolist(), self.choice)

    def _estimate_slab_noise(
        self, stack: Stack, slab: Slab
    ) -> tuple[NoiseModel, Float64Array | None]:
        """Return the noise model for `stack`, and any gains of its planes on that model."""
        # A single plane cannot tell static texture from noise.
        if self.options.estimates_noise and not self.noise.has_static_texture:
            if slab.relation.noise == "independent":
                return estimate_noise_model([stack], self.options.channels), None
            has_strength = self.options.strength or self.options.chroma_strength
            if slab.relation.noise == "scaled" and self.noise.sigma and has_strength:
                return self.noise, estimate_plane_gains(stack, self.noise)
        return self.noise, None

    def _select_channel_groups(
        self, stack: Stack, noise: NoiseModel
    ) -> tuple[list[list[int]], list[int]]:
        """Return the channel groups to process, and for each channel the first that equals it."""
        options, policy = self.options, get_hot_pixel_policy(self.options)
        has_only_impulses = noise.has_impulses and not noise.sigma
        removes_impulses = policy == "remove" or (policy == "auto" and has_only_impulses)
        channels = stack.get_comparable_channels()
        original_indices = find_duplicate_channels(channels)
        groups = _group_channels(channels, original_indices, noise, include_clean=removes_impulses)
        if not options.strength and policy != "remove":
            groups = [group for group in groups if options.chroma_strength and len(group) == 3]
        return groups, original_indices


def denoise_slab(
    values: NDArray[Any],
    slab: Slab,
    options: DenoiseOptions,
    output: NDArray[Any],
    progress: Progress,
) -> DenoiseStatistics:
    """Fit to the stack `values`, the result of another operation, and denoise it to `output`."""
    fit_progress, slab_progress = split_fit_progress(options, progress)
    volume = Volume.from_array(values, 1, get_fill_policy(options))
    operation = DenoiseOperation.fit(volume.read_sample_planes(), options, fit_progress)
    return operation.process_slab(volume.read_slab((0, slice(None))), slab, output, slab_progress)


def _get_noise_model(planes: Sequence[Stack], options: DenoiseOptions) -> NoiseModel:
    """Return the model that `options.sigma` or `options.noise` gives, or else an estimate."""
    check_noise_type(options.noise)
    if options.sigma is not None:
        return create_white_model(planes, options.sigma, options.channels)
    if options.noise is None:
        return determine_noise_model(planes, options.channels, options.noise_region)
    _check_channel_count(planes[0].n_channels, options.noise)
    return (
        options.noise.reinterpret_channels(options.channels) if options.channels else options.noise
    )


def _check_channel_count(n_channels: int, noise: NoiseModel) -> None:
    """Raise `InputError` unless `noise` describes `n_channels` channels."""
    if n_channels != (expected := len(noise.channel_sigmas)):
        raise InputError(f"image has {n_channels} channel(s), but the noise model has {expected}")


def _build_samples(
    planes: Sequence[Stack], noise: NoiseModel, options: DenoiseOptions, n_pixels: int
) -> list[StageInput]:
    """Return about `n_pixels` of `planes`, for each noisy channel group that the atoms apply to."""
    samples, policy = [], get_hot_pixel_policy(options)
    min_pixels = min(math.prod(planes[0].size), _MIN_SAMPLE_PIXELS)
    planes = select_evenly(planes, max(1, n_pixels // min_pixels))
    for plane in planes:
        values = plane.read_sample(max(min_pixels, n_pixels // len(planes)))
        for group in _group_channels(values[0], find_duplicate_channels(values[0]), noise):
            if len(group) == (3 if noise.is_colour else 1):
                model, factor = noise.select_channels(group), get_sigma_factor(options.strength)
                normalized = NormalizedStack.from_values(values[:, group], model, factor)
                if policy != "keep" and noise.has_impulses:
                    remove_impulses(normalized.values, policy)
                samples.append(normalized.build_stage_input())
    return samples


def _group_channels(
    channels: NDArray[Any],
    original_indices: list[int],
    noise: NoiseModel,
    *,
    include_clean: bool = False,
) -> list[list[int]]:
    """Return the indices of the channels that are denoised jointly: three colours, or each alone.

    Constant and duplicate channels are omitted, as are those without noise unless `include_clean`.
    """
    indices = [
        index
        for index, channel in enumerate(channels)
        if original_indices[index] == index
        and (include_clean or noise.channel_sigmas[index])
        and has_variation(channel)
    ]
    return [indices] if noise.is_colour and len(indices) == 3 else [[index] for index in indices]
