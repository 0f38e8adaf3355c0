"""Estimate a `NoiseModel` from images.

The steps are: sample a grid of blocks, remove their impulses, compute their features, run the
network, build the simplest model that is consistent with its logits, and verify that model.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from ksvd_denoise.arrays.channels import can_be_colour, find_duplicate_channels, get_value_range
from ksvd_denoise.arrays.stack import Stack, select_evenly
from ksvd_denoise.arrays.types import Float64Array, FloatArray
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.noise.bands import BLOCK_SIZE, view_as_blocks
from ksvd_denoise.noise.clipping import detect_clipping_limits
from ksvd_denoise.noise.dithering import is_dithered
from ksvd_denoise.noise.features import (
    MAX_GRID_SIZE,
    BlockFeatures,
    extract_features,
    get_block_indices,
    get_block_starts,
)
from ksvd_denoise.noise.frame_differences import limit_by_frame_differences
from ksvd_denoise.noise.impulses import DENSE_FRACTION, remove_impulses
from ksvd_denoise.noise.layers import load_layers
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.noise.network import NoiseLogits, NoisePrediction, predict_noise
from ksvd_denoise.noise.regions import measure_region_noise
from ksvd_denoise.noise.variance import resample_grid
from ksvd_denoise.options import Channels, Crop, RegionsLike, parse_noise_regions
from ksvd_denoise.parallel import map_parallel
from ksvd_denoise.validation import check_choice

MAX_SAMPLE_PLANES = 48
# A spectrum is white if the logarithm of every band is within this of 0. The estimator's own error
# is about as large.
WHITE_TOLERANCE = 0.2
# An image with a larger fraction of equal adjacent pixels is a graphic, whose dots are content.
GRAPHIC_TIE_FRACTION = 0.6
MIN_IMPULSE_FRACTION = 5e-4  # Without other noise, fewer impulses are highlights or annotations.
COLOUR_GRID_SIZE = 12  # Blocks per axis that suffice to distinguish RGB from unrelated channels
# Denoising the channels of an RGB image separately costs 2 dB, so this threshold favours RGB.
MIN_RGB_LOGIT = -2.5
# Below this, the weighting of the training loss makes the network stop predicting the noise.
MIN_NOISE_LOGIT = -2


class _BlockSample(NamedTuple):
    """The blocks that were sampled from one or more planes."""

    # (n_channels, height, width): the block grids of the planes, concatenated vertically
    montage: Float64Array
    # The y coordinates of the block rows and x coordinates of the block columns, from 0 to 1
    centres: tuple[Float64Array, Float64Array]

    @property
    def value_ranges(self) -> Float64Array:
        """The minimum and maximum of each channel, shape (n_channels, 2)."""
        return np.array([get_value_range(channel) for channel in self.montage])

    @property
    def is_graphic(self) -> bool:
        """Whether most horizontally adjacent pixels are equal, as in text or line art."""
        tie_count = np.count_nonzero(self.montage[..., 1:] == self.montage[..., :-1])
        return bool(tie_count > GRAPHIC_TIE_FRACTION * self.montage.size)

    def view_planes(self) -> FloatArray:
        """Return a view of shape (n_channels, n_planes, n_rows, n_columns, 16, 16)."""
        blocks = view_as_blocks(self.montage)
        return blocks.reshape(len(blocks), -1, len(self.centres[0]), *blocks.shape[2:])

    def select_channel(self, index: int) -> _BlockSample:
        """Return a single-channel sample of channel `index`."""
        return self._replace(montage=self.montage[index : index + 1])


class _NetworkResult(NamedTuple):
    """The network's input and output for one sample, without batch axes."""

    block_features: BlockFeatures
    prediction: NoisePrediction

    @property
    def logits(self) -> NoiseLogits:
        """The predicted logits, by name."""
        return NoiseLogits(*self.prediction.logits)


def estimate_noise(
    image: ArrayLike,
    *,
    channel_axis: int | None = None,
    channels: Channels | None = None,
    noise_region: RegionsLike | None = None,
) -> NoiseModel:
    """Estimate the noise of an image from the image itself.

    Parameters
    ----------
    image : (height, width), (planes, height, width) or (time, planes, height, width) array
        With one more axis if `channel_axis` is given. Of any integer or float type and any range.
        Masked, NaN and infinite values are ignored. A stack gets one model, from up to 48 evenly
        spaced planes.
    channel_axis : int, optional
        The axis of `image` that holds the channels. By default there is none. Required if `image`
        has more than two axes and the last has length 4 or less.
    channels : {"rgb", "separate"}, optional
        Whether three channels are one colour image or unrelated images. By default this is
        estimated too. Any other number of channels is always separate, and so are three of which
        one is constant or a duplicate.
    noise_region : (left, top, width, height) or a sequence of them, optional
        Featureless regions of at least 16×16 pixels. Everything in them beyond a smooth trend is
        measured as noise.

    Returns
    -------
    NoiseModel
        In the units of `image`. Its `sigma` is 0 if no noise is detected, or if the height or
        width is less than 8 pixels.

    Raises
    ------
    InputError
        If `image` has an unsupported shape or type, or another argument is invalid.

    Examples
    --------
    >>> noisy = np.random.default_rng(0).normal(100, 5, (256, 256))
    >>> round(estimate_noise(noisy).sigma)
    5
    """
    volume = Volume.from_array(image, channel_axis, "all")
    regions = parse_noise_regions(noise_region)
    return determine_noise_model(volume.read_sample_planes(), channels, regions)


def determine_noise_model(
    planes: Sequence[Stack], channels: Channels | None, regions: Sequence[Crop]
) -> NoiseModel:
    """Return the noise that is measured in `regions` of `planes`, or else the blind estimate."""
    if regions:
        return measure_region_noise(planes, regions, create_white_model(planes, 1, channels))
    return estimate_noise_model(planes, channels)


def estimate_noise_model(
    planes: Sequence[Stack], channels: Channels | None = None, grid_size: int = MAX_GRID_SIZE
) -> NoiseModel:
    """Return one model for `planes` that share their noise, from about `grid_size`² blocks."""
    sample = _sample_blocks(planes, grid_size, channels)
    if is_dithered(sample.montage):
        return create_white_model(planes, 0, channels)
    impulse_fraction = max(map_parallel(_remove_channel_impulses, sample.montage))
    model = _estimate_from_sample(sample, channels)
    min_fraction = DENSE_FRACTION if sample.is_graphic else MIN_IMPULSE_FRACTION
    return replace(model, has_impulses=bool(impulse_fraction >= min_fraction))


def create_white_model(
    planes: Sequence[Stack], sigma: float, channels: Channels | None = None
) -> NoiseModel:
    """Return a model of white Gaussian noise with a known `sigma`.

    The value range, the clipping limits and, unless `channels` is given, `is_colour` are estimated
    from `planes`.
    """
    sample = _sample_blocks(planes, MAX_GRID_SIZE, channels)
    is_colour = channels != "separate" and can_be_colour(sample.montage)
    if is_colour and sigma and not channels:
        is_colour = _is_rgb(_run_network(_sample_blocks(planes, COLOUR_GRID_SIZE, channels)))
    model = NoiseModel.from_sigma(sample.value_ranges, sigma, is_colour=is_colour)
    if not sigma or sample.montage.shape[1] < BLOCK_SIZE:
        return model
    limits = [
        detect_clipping_limits(blocks, levels[[0, -1]], sigma)
        for blocks, levels in zip(view_as_blocks(sample.montage), model.levels, strict=True)
    ]
    return replace(model, limits=np.array(limits))


def _sample_blocks(
    planes: Sequence[Stack], grid_size: int, channels: Channels | None
) -> _BlockSample:
    """Return about `grid_size` × `grid_size` evenly spaced blocks in total from `planes`.

    If every plane is smaller than half a block, the montage is a single row of pixels instead.
    """
    if channels is not None:
        check_choice("channels", channels, get_args(Channels))
    planes = select_evenly(planes, MAX_SAMPLE_PLANES)
    planes = [plane for plane in planes if min(plane.size) >= BLOCK_SIZE // 2] or planes
    max_shape = np.array([plane.size for plane in planes]).max(axis=0)
    if min(planes[0].size) < BLOCK_SIZE // 2:
        pixel_row = planes[0].read_sample()[0].reshape(planes[0].n_channels, 1, -1)
        return _BlockSample(pixel_row, (max_shape, max_shape))
    max_count = max(4, round(grid_size / len(planes) ** 0.5))
    if len(planes) == 1:
        bounds = _find_content_bounds(planes[0])
    else:
        bounds = [(0, length) for length in max_shape]
    starts_by_axis = [
        get_block_starts(start, max(stop, start + BLOCK_SIZE), max_count) for start, stop in bounds
    ]

    def read_blocks(plane: Stack) -> Float64Array:
        """Return the block grid of `plane`, with the positions scaled to its shape."""
        indices_by_axis = []
        for starts, length, max_length in zip(starts_by_axis, plane.size, max_shape, strict=True):
            scaled_starts = starts * max(0, length - BLOCK_SIZE) // max(1, max_length - BLOCK_SIZE)
            indices = get_block_indices(scaled_starts)
            # A plane that is smaller than a block is reflected at its last index.
            indices_by_axis.append(length - 1 - abs(length - 1 - indices))
        return np.asarray(plane.read_region(*indices_by_axis)[0])

    montage = np.concatenate([read_blocks(plane) for plane in planes], axis=1)
    y_centres, x_centres = (
        (starts + BLOCK_SIZE / 2) / length
        for starts, length in zip(starts_by_axis, max_shape, strict=True)
    )
    return _BlockSample(montage, (y_centres, x_centres))


def _find_content_bounds(plane: Stack) -> list[tuple[int, int]]:
    """Return the (start, stop) of the rows and of the columns inside any constant border.

    An axis whose content is no longer than a block gets its full range.
    """
    values = plane.get_comparable_channels()[:, 0]
    bounds = []
    for lines in values, values.swapaxes(1, 2):
        _, n_lines, line_length = lines.shape
        subsampled = lines[:, :, :: max(1, line_length // 96)].swapaxes(1, 2).copy()
        has_variation = np.fmin.reduce(subsampled, axis=1) < np.fmax.reduce(subsampled, axis=1)
        indices = np.flatnonzero(has_variation.any(axis=0))
        if len(indices) and indices[-1] - indices[0] >= BLOCK_SIZE:
            bounds.append((int(indices[0]), int(indices[-1]) + 1))
        else:
            bounds.append((0, n_lines))
    return bounds


def _remove_channel_impulses(channel: Float64Array) -> float:
    """Interpolate the impulses of the 2-D `channel` in place; return their fraction of it."""
    low, high = get_value_range(channel)
    if not high > low:
        return 0
    missing_mask = np.isnan(channel)
    normalized = ((channel - low) / (high - low)).astype(np.float32)
    if missing_mask.any():
        normalized[missing_mask] = np.median(normalized[~missing_mask])
    impulse_mask = remove_impulses(normalized[None, None], "auto")[0, 0] & ~missing_mask
    channel[impulse_mask] = low + (high - low) * normalized[impulse_mask].astype(float)
    return float(impulse_mask.mean())


def _estimate_from_sample(sample: _BlockSample, channels: Channels | None) -> NoiseModel:
    """Return the model of `sample`, as one RGB image or else channel by channel."""
    if channels != "separate" and can_be_colour(sample.montage):
        result = _run_network(sample)
        if channels == "rgb" or _is_rgb(result):
            return _build_verified_model(sample, result)
    source_indices = find_duplicate_channels(sample.montage)
    models = {}
    for index in set(source_indices):
        channel_sample = sample.select_channel(index)
        models[index] = _build_verified_model(channel_sample, _run_network(channel_sample))
    return NoiseModel.concatenate([models[index] for index in source_indices])


def _build_verified_model(sample: _BlockSample, result: _NetworkResult | None) -> NoiseModel:
    """Return the network's model, reduced to what the differences between planes allow."""
    model = _build_model(sample, result)
    if not model.sigma:
        return model
    return limit_by_frame_differences(model, sample.view_planes(), sample.centres)


def _run_network(sample: _BlockSample) -> _NetworkResult | None:
    """Return the prediction for a sample of 1 or 3 channels, or None if it has no valid block."""
    if sample.montage.shape[1] < BLOCK_SIZE:
        return None
    block_features = extract_features(view_as_blocks(sample.montage))
    if block_features is None:
        return None
    layers = load_layers("colour" if len(sample.montage) == 3 else "grey")
    outputs = predict_noise(np, layers, *(array[None] for array in block_features.network_inputs))
    prediction = NoisePrediction(*(array[0].astype(float) for array in outputs))
    return _NetworkResult(block_features, prediction)


def _is_rgb(result: _NetworkResult | None) -> bool:
    """Return whether three channels are one colour image. True if there is no `result`."""
    return result is None or bool(result.logits.is_rgb > MIN_RGB_LOGIT)


def _build_model(sample: _BlockSample, result: _NetworkResult | None) -> NoiseModel:
    """Return the simplest model that is consistent with the logits; sigma 0 without a `result`."""
    value_ranges = sample.value_ranges
    model = NoiseModel.from_sigma(value_ranges, 0, is_colour=len(sample.montage) == 3)
    if result is None or result.logits.has_noise < MIN_NOISE_LOGIT:
        return model
    block_features, prediction = result
    labels = NoiseLogits(*prediction.logits > 0)
    has_single_sigma = labels.has_equal_channel_sigmas and labels.is_signal_independent
    valid_mask, scale = block_features.valid_mask[..., 0] > 0, block_features.scale
    # The fraction of the valid blocks that belongs to each knot, shape (n_channels, N_KNOTS)
    knot_fractions = block_features.knot_weights[:, valid_mask.ravel()].mean(axis=1, dtype=float)

    log_sigmas, log_field = prediction.log_sigmas, prediction.log_field
    if labels.is_signal_independent and not labels.is_spatially_uniform:
        # Training fixes only the product of curve and field, so the field takes over the curve.
        deviations = log_sigmas - log_sigmas.mean(axis=1, keepdims=True)
        block_deviations = np.einsum("cbk,ck->b", block_features.knot_weights, deviations)
        log_field = log_field + block_deviations.reshape(log_field.shape) / len(log_sigmas)
        log_sigmas = log_sigmas - deviations

    # Normalize the field to a geometric mean of 1, and move its mean into the sigmas.
    mean_log_field = log_field[valid_mask].mean()
    field = np.exp(log_field - mean_log_field)
    field_power = 1 if labels.is_spatially_uniform else np.mean(field[valid_mask] ** 2)
    knot_sigmas = np.exp(log_sigmas + mean_log_field)
    if labels.is_signal_independent:
        knot_sigmas[:] = np.exp(np.sum(knot_fractions * np.log(knot_sigmas), axis=1, keepdims=True))
    if has_single_sigma:
        knot_sigmas[:] = np.exp(np.log(knot_sigmas).mean())

    is_photon_noise = labels.is_photon_noise and not labels.is_signal_independent
    sigmas, gain, black_level = model.sigmas.copy(), model.gain.copy(), model.black_level.copy()
    for channel, knots in enumerate(block_features.knots):
        origin = knots[0]
        levels, knot_levels = (model.levels[channel] - origin) / scale, (knots - origin) / scale
        knot_variances = knot_sigmas[channel] ** 2
        # Across a gap between knots, interpolating sigma gives the lower, so safer, variance.
        exponent = 2 if is_photon_noise else 1
        variances = np.interp(levels, knot_levels, knot_sigmas[channel] ** exponent) ** (
            2 / exponent
        )
        if is_photon_noise and knot_levels[-1]:
            weights = np.sqrt(knot_fractions[channel] + 0.02)
            weights /= knot_variances + knot_variances.mean()
            slope, intercept = np.polyfit(knot_levels, knot_variances, 1, w=weights)
            if slope > 0:
                # Extrapolate: small bright or dark features exceed the range of the block means.
                variances += slope * (levels - levels.clip(0, knot_levels[-1]))
                gain[channel] = slope * scale
                black_level[channel] = origin - intercept / slope * scale
        sigmas[channel] = np.sqrt(variances.clip(knot_variances.min() / 2))

    mean_variances = field_power * np.sum(knot_fractions * knot_sigmas**2, axis=1)
    is_clipped = labels.is_white & np.array([labels.is_clipped_below, labels.is_clipped_above])
    model = replace(
        model,
        sigmas=sigmas * scale,
        channel_sigmas=np.sqrt(mean_variances) * scale,
        limits=np.where(is_clipped, value_ranges, model.limits),
        field=model.field if labels.is_spatially_uniform else _resample_field(field, sample),
        spectrum=np.exp(prediction.log_spectrum),
        gain=gain,
        black_level=black_level,
    )
    if has_single_sigma:
        model = replace(model, channel_sigmas=np.full(len(knot_sigmas), model.sigma))
    is_white = labels.is_white or abs(prediction.log_spectrum).max() < WHITE_TOLERANCE
    return model.whiten() if is_white else model


def _resample_field(block_field: Float64Array, sample: _BlockSample) -> Float64Array:
    """Average `block_field`, one value per block of `sample`, over the planes and resample it.

    The result covers a whole plane uniformly: (n_channels, MAX_GRID_SIZE, MAX_GRID_SIZE).
    """
    y_centres, x_centres = sample.centres
    mean_field = block_field.reshape(-1, len(y_centres), len(x_centres)).mean(axis=0)
    image_coordinates = (np.arange(MAX_GRID_SIZE) + 0.5) / MAX_GRID_SIZE
    grid_coordinates = (
        np.interp(image_coordinates, centres, (np.arange(len(centres)) + 0.5) / len(centres))
        for centres in sample.centres
    )
    field = resample_grid(mean_field, *grid_coordinates)
    return np.repeat(field[None], len(sample.montage), axis=0)
