"""How the planes of a volume relate: whether they show one scene, and have the same noise."""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from ksvd_denoise.arrays.filters import downsample, interpolate_missing, reduce_windows
from ksvd_denoise.arrays.stack import Stack, select_evenly
from ksvd_denoise.arrays.types import Float64Array, FloatArray
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.noise.estimation import estimate_noise_model
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.noise.variance import interpolate_variance
from ksvd_denoise.options import VOLUME_AXES, StackAxis

N_COMPARED_PAIRS = 6
COMPARISON_SIZE = 32  # Planes are compared at about this size, where noise and motion are small.
MAX_SHIFT = COMPARISON_SIZE // 8  # The largest drift between planes that is searched, at that size
MIN_SIMILARITY = 0.5  # Halfway from unrelated to identical
# The noise estimate of a smaller plane is too uncertain to scale or replace that of its volume.
MIN_ESTIMATION_PIXELS = {"scaled": 96**2, "independent": 48**2}
# One plane's estimate is very rarely off by the first ratio, and rarely by the second.
CERTAIN_NOISE_RATIO = 1.3
LIKELY_NOISE_RATIO = 1.08
GAIN_SAMPLE_PIXELS = 2**16

# Each plane has the volume's noise model, that model times a gain, or a model of its own.
NoiseSharing = Literal["shared", "scaled", "independent"]


class PlaneRelation(NamedTuple):
    """Which planes of a volume are processed jointly."""

    axis: int  # 0 for time, 1 for depth
    radius: int  # Planes on each side that an output plane depends on
    noise: NoiseSharing


def find_plane_relation(
    volume: Volume, neighbours: int, along: StackAxis | None = None
) -> PlaneRelation:
    """Choose the axis along which joint processing of up to `neighbours` planes gains most.

    `along` selects the axis instead; in a volume with one stack axis, either name selects that.
    """
    lengths = volume.shape[:2]
    if along is None:
        axis, is_related = _estimate_axis(volume, neighbours)
    else:
        axis = VOLUME_AXES.index(along)
        axis, is_related = axis if lengths[axis] > 1 else 1 - axis, True
    noise: NoiseSharing = "scaled" if is_related else "independent"
    if lengths[axis] == 1 or math.prod(volume.size) < MIN_ESTIMATION_PIXELS[noise]:
        noise = "shared"
    return PlaneRelation(axis, min(neighbours, lengths[axis] - 1) if is_related else 0, noise)


def _estimate_axis(volume: Volume, neighbours: int) -> tuple[int, bool]:
    """Return the best axis for joint processing, and whether its planes show one scene.

    Only the content decides, because unrelated pages are often saved with a depth or time axis.
    """
    lengths = n_times, n_slices = volume.shape[:2]
    similarities = [
        _measure_similarity(lambda time: volume.read_plane(time, n_slices // 2), n_times),
        _measure_similarity(lambda depth: volume.read_plane(n_times // 2, depth), n_slices),
    ]
    # Among related axes, prefer that with more usable neighbours and smaller differences.
    time_score, depth_score = (
        (
            similarity > MIN_SIMILARITY,
            min(length - 1, 2 * neighbours or length) / (1.01 - similarity),
        )
        for length, similarity in zip(lengths, similarities, strict=True)
    )
    axis = int(depth_score >= time_score)
    return axis, similarities[axis] > MIN_SIMILARITY


def _measure_similarity(read_plane: Callable[[int], Stack], n_planes: int) -> float:
    """Return the median similarity of a few pairs of adjacent planes, or 0 for a single plane."""
    similarities = [
        _compare_planes(read_plane(index), read_plane(index + 1))
        for index in select_evenly(range(n_planes - 1), N_COMPARED_PAIRS)
    ]
    return float(np.median(similarities or 0))


def _compare_planes(first: Stack, second: Stack) -> float:
    """Return 1 if two planes' coarse structures differ only by noise and drift, 0 if unrelated."""
    pair = np.array([plane.read_sample()[0].mean(axis=0) for plane in (first, second)])
    missing_masks = ~np.isfinite(pair)
    if missing_masks.all(axis=(1, 2)).any() or min(pair.shape[1:]) < 4:
        return 0
    # Interlaced planes have no valid pixel in common, so their gaps are closed first.
    valid_mask = ~reduce_windows(np.logical_and, missing_masks, 1).any(axis=0)
    if not valid_mask.any():
        return 0
    pair = interpolate_missing(pair, missing_masks)
    pair = np.where(valid_mask, pair - pair[:, valid_mask].mean(axis=1)[:, None, None], 0)
    pair /= abs(pair).max() or 1
    # Downsampling removes three quarters of the power of white noise, and little of the scene's.
    difference = pair[0] - pair[1]
    noise_power = (np.mean(difference**2) - np.mean(downsample(difference) ** 2)) / 3
    pair = downsample(pair)
    while min(pair.shape[1:]) >= 2 * COMPARISON_SIZE:
        pair, noise_power = downsample(pair), noise_power / 4
    total_power = 2 * np.mean(pair**2)
    change_power = max(0, total_power - 2 * _compute_max_covariance(pair) - noise_power)
    return float(1 - change_power / (total_power or 1))


def _compute_max_covariance(pair: FloatArray) -> float:
    """Return the largest mean product of two planes over circular shifts of up to `MAX_SHIFT`."""
    first, second = np.fft.rfft2(pair)
    covariances = np.fft.irfft2(first * second.conj(), pair.shape[1:]) / pair[0].size
    # In a small plane, one of many shifts would match by chance.
    shifts = [min(MAX_SHIFT, size * MAX_SHIFT // COMPARISON_SIZE) for size in pair.shape[1:]]
    return float(covariances[np.ix_(*(range(-shift, shift + 1) for shift in shifts))].max())


def estimate_plane_gains(stack: Stack, model: NoiseModel) -> Float64Array:
    """Return the ratio of each plane's noise to that of `model`, as (n_planes, n_channels).

    Ratios that are within the error of a single plane's estimate are returned as 1.
    """

    @cache
    def estimate_gains(index: int) -> Float64Array:
        """Return the gain of each channel of plane `index`, from a noise model of its own."""
        plane = stack.select_plane(index)
        plane_model = estimate_noise_model(
            [plane], "rgb" if model.is_colour else "separate", grid_size=12
        )
        sample = plane.read_sample(GAIN_SAMPLE_PIXELS)[0]
        actual, expected = _get_mean_sigmas(plane_model, sample), _get_mean_sigmas(model, sample)
        return np.divide(actual, expected, np.ones_like(actual), where=actual * expected > 0)

    # The estimator is slow, so it first sees the planes that are most likely to differ.
    indices = range(stack.n_planes)
    rough_gains = np.array([_measure_rough_gains(stack.select_plane(i), model) for i in indices])
    extreme_indices = {*rough_gains.argmin(axis=0).tolist(), *rough_gains.argmax(axis=0).tolist()}
    extreme_gains = [estimate_gains(index) for index in extreme_indices]
    if abs(np.log(extreme_gains)).max() <= np.log(CERTAIN_NOISE_RATIO):
        return np.ones_like(rough_gains)
    gains = np.array([estimate_gains(index) for index in indices])
    return np.where(abs(np.log(gains)) > np.log(LIKELY_NOISE_RATIO), gains, 1)


def _measure_rough_gains(plane: Stack, model: NoiseModel) -> Float64Array:
    """Return the median diagonal Haar coefficient of each channel, over the sigma of `model`."""
    sample = plane.read_sample(GAIN_SAMPLE_PIXELS)[0]
    details = abs(np.diff(np.diff(sample, axis=1), axis=2)[:, ::2, ::2])
    # Constant regions have no noise, and NaN compares as false.
    medians = [np.median(values[values > 0]) if (values > 0).any() else 0 for values in details]
    sigmas = _get_mean_sigmas(model, sample)
    return np.divide(medians, sigmas, np.zeros_like(sigmas), where=sigmas > 0)


def _get_mean_sigmas(model: NoiseModel, sample: Float64Array) -> Float64Array:
    """Return the mean standard deviation that `model` gives each channel of `sample`, or 0."""
    sigmas = np.zeros(len(sample))
    for channel, local_means in enumerate(downsample(downsample(sample))):
        levels = local_means[np.isfinite(local_means)]
        if levels.size and model.channel_sigmas[channel]:
            table = model.levels[channel], model.sigmas[channel] ** 2
            sigmas[channel] = np.sqrt(interpolate_variance(levels, *table)).mean()
    return sigmas
