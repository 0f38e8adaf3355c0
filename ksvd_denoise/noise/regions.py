"""Measure the noise directly, in regions that the user states to be featureless.

A region is split into cells, and a quadratic trend is subtracted from each. The power of the
remainder in each frequency band gives the spectrum, and its total gives the variance at the
region's intensity. No network takes part, so coarse grain is not mistaken for detail.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.arrays.stack import Stack, select_evenly
from ksvd_denoise.arrays.types import Float64Array, FloatArray
from ksvd_denoise.errors import InputError
from ksvd_denoise.noise.bands import (
    BAND_FRACTIONS,
    BLOCK_SIZE,
    DCT_BASIS,
    average_bands,
    compute_dct,
)
from ksvd_denoise.noise.impulses import remove_impulses
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.options import MIN_NOISE_REGION_SIZE, Crop

MAX_CELL_SIZE = 4 * BLOCK_SIZE  # The trend then removes little of the lowest band.
MAX_CELLS = 64  # For each region. They measure its sigma to about 0.2%.
MIN_VALID_PIXELS = MIN_NOISE_REGION_SIZE**2 // 2
# In standard errors. A smaller difference between bands or regions is attributed to chance.
SIGNIFICANCE = 3.5
MIN_RELATIVE_VARIANCE = 1 / 16  # Bounds the extrapolation below the darkest region.
_BAND_SIZES = BAND_FRACTIONS * (BLOCK_SIZE**2 - 1)  # In DCT coefficients


class _Measurement(NamedTuple):
    """Sums over cells. The last axis of a two-dimensional field is the frequency band."""

    n_pixels: Float64Array  # A scalar
    level_sums: Float64Array  # (n_channels,)
    energies: Float64Array  # For each channel
    spectrum_energies: Float64Array  # For each row of `NoiseModel.spectrum`
    counts: Float64Array  # (N_BANDS,): the energies that white noise of variance 1 would have
    dc_energies: Float64Array  # (n_channels,): of the block means, which belong to no band
    dc_count: Float64Array  # A scalar

    @property
    def levels(self) -> Float64Array:
        """The mean intensity of each channel."""
        return self.level_sums / self.n_pixels

    @property
    def variances(self) -> Float64Array:
        """The variance of the noise in each channel."""
        powers = self.energies / self.counts
        # The trend removes the mean of a single block, so the lowest band counts as one more.
        dc_powers = (self.dc_energies + powers[:, 0]) / (self.dc_count + 1)
        return np.asarray((powers @ _BAND_SIZES + dc_powers) / BLOCK_SIZE**2)


def measure_region_noise(
    planes: Sequence[Stack], regions: Sequence[Crop], template: NoiseModel
) -> NoiseModel:
    """Return the model of the noise in `regions` of `planes`.

    `template` supplies `levels` and `is_colour`. Raise `InputError` if a region is outside a plane
    or has too few valid pixels.
    """
    template = NoiseModel.from_sigma(template.levels[:, [0, -1]], 0, is_colour=template.is_colour)
    scale = float(abs(template.levels).max()) or 1  # Unscaled squares could overflow.
    measurements = [_measure_region(planes, region, scale, template) for region in regions]
    spectrum = _pool_spectra(measurements, is_colour=template.is_colour)
    # The relative variance of a variance that is estimated from one pixel
    uncertainty = 2 * float((spectrum**4 @ BAND_FRACTIONS).max())

    samples = [plane.read_sample(2**16 // len(planes))[0] / scale for plane in planes]
    variances, mean_variances = [], []
    for channel, levels in enumerate(template.levels / scale):
        curve = _fit_variance_curve(measurements, channel, levels, uncertainty)
        values = np.concatenate([sample[channel].ravel() for sample in samples])
        values = np.append(values[np.isfinite(values)], measurements[0].levels[channel])
        variances.append(curve)
        mean_variances.append(np.interp(values, levels, curve).mean())
    return replace(
        template,
        sigmas=np.sqrt(variances) * scale,
        channel_sigmas=np.sqrt(mean_variances) * scale,
        spectrum=spectrum,
    )


def _measure_region(
    planes: Sequence[Stack], region: Crop, scale: float, template: NoiseModel
) -> _Measurement:
    """Return the sums over up to `MAX_CELLS` cells of `region` in `planes`, divided by `scale`."""
    for plane in planes:
        region.check_bounds(*plane.size, name="noise_region")
    windows = list(product(planes, *map(_split_into_cells, region.window)))
    cells = [
        plane.read_region(rows, columns)[0] / scale
        for plane, rows, columns in select_evenly(windows, MAX_CELLS)
    ]
    cells = [cell for cell in cells if np.isfinite(cell).all(axis=0).sum() >= MIN_VALID_PIXELS]
    if not cells:
        raise InputError(f"noise_region={region} has fewer than {MIN_VALID_PIXELS} valid pixels")
    return _sum_measurements([_measure_cell(cell, is_colour=template.is_colour) for cell in cells])


def _split_into_cells(interval: slice) -> list[slice]:
    """Return equal parts of `interval` that are at most `MAX_CELL_SIZE` long."""
    n_cells = -((interval.start - interval.stop) // MAX_CELL_SIZE)
    edges = np.linspace(interval.start, interval.stop, n_cells + 1).round().astype(int)
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _sum_measurements(measurements: Sequence[_Measurement]) -> _Measurement:
    """Return the measurement of all the cells of `measurements`."""
    return _Measurement(*(np.sum(field, axis=0) for field in zip(*measurements, strict=True)))


def _measure_cell(cell: Float64Array, *, is_colour: bool) -> _Measurement:
    """Measure one cell of shape (n_channels, height, width), which has NaN for missing values."""
    valid_mask = np.isfinite(cell).all(axis=0)
    y, x = np.indices(valid_mask.shape)[:, valid_mask] / MAX_CELL_SIZE
    trend_basis = np.zeros((6, *valid_mask.shape))
    monomials = np.column_stack([np.ones_like(x), x, y, x * x, x * y, y * y])
    trend_basis[:, valid_mask] = np.linalg.qr(monomials).Q.T

    def subtract_trend(values: Float64Array) -> Float64Array:
        """Return `values` minus their least-squares trend."""
        weights = np.tensordot(values, trend_basis, ([1, 2], [1, 2]))
        return values - np.tensordot(weights, trend_basis, 1)

    # The median is exact for a constant channel, which therefore gets a variance of exactly 0.
    medians = np.median(cell[:, valid_mask], axis=1)
    centred = np.where(valid_mask, cell - medians[:, None, None], 0)
    residual = subtract_trend(_interpolate_impulses(centred) * valid_mask)

    coefficients = compute_dct(_extract_blocks(residual))
    mixed = np.tensordot(RGB_TO_OPPONENT, coefficients, 1) if is_colour else coefficients
    # White noise has no energy at missing pixels, and none along the trend.
    responses = DCT_BASIS**2 @ _extract_blocks(valid_mask.astype(float)) @ DCT_BASIS.T**2
    responses -= np.sum(compute_dct(_extract_blocks(trend_basis)) ** 2, axis=0)
    n_pixels = valid_mask.sum(dtype=float)
    n_blocks = valid_mask.size / BLOCK_SIZE**2  # Without overlap

    def sum_bands(powers: FloatArray) -> Float64Array:
        """Return the energy in each band of the cell, from the `powers` of its blocks."""
        return np.asarray(average_bands(powers.mean(axis=-3)) * _BAND_SIZES * n_blocks)

    return _Measurement(
        n_pixels,
        n_pixels * medians + centred.sum(axis=(1, 2)),
        sum_bands(coefficients**2),
        sum_bands(mixed**2),
        sum_bands(responses),
        np.asarray(n_blocks * np.mean(coefficients[..., 0, 0] ** 2, axis=-1), float),
        np.asarray(n_blocks * np.mean(responses[..., 0, 0])),
    )


def _interpolate_impulses(centred: Float64Array) -> Float64Array:
    """Return the channels of `centred` without the impulses that denoising removes by default."""
    scale = abs(centred).max() or 1
    normalized = (centred / scale).astype(np.float32)[:, None]
    impulse_mask = remove_impulses(normalized, "auto")
    return np.where(impulse_mask[:, 0], scale * normalized[:, 0].astype(float), centred)


def _extract_blocks(values: Float64Array) -> Float64Array:
    """Return blocks that overlap by about half, (..., n_blocks, BLOCK_SIZE, BLOCK_SIZE)."""
    starts_by_axis = [
        np.linspace(0, length - BLOCK_SIZE, 2 * length // BLOCK_SIZE - 1).round().astype(int)
        for length in values.shape[-2:]
    ]
    blocks = [
        values[..., top : top + BLOCK_SIZE, left : left + BLOCK_SIZE]
        for top, left in product(*starts_by_axis)
    ]
    return np.stack(blocks, axis=-3)


def _pool_spectra(measurements: Sequence[_Measurement], *, is_colour: bool) -> Float64Array:
    """Return the common spectrum of the regions. A row is flat unless it differs significantly."""
    energies = counts = np.zeros_like(measurements[0].energies)
    for measurement in measurements:
        variances = measurement.variances[:, None]
        if is_colour:
            variances = np.full_like(variances, variances.mean())
        energies = energies + measurement.spectrum_energies / np.where(variances, variances, 1)
        counts = counts + measurement.counts * (variances > 0)
    powers = np.divide(energies, counts, out=np.ones_like(energies), where=counts > 0)
    mean_powers = powers @ BAND_FRACTIONS[:, None]
    deviations = abs(powers - mean_powers) * np.sqrt(counts / 2)
    is_white = (deviations <= SIGNIFICANCE * mean_powers).all(axis=1, keepdims=True)
    return np.sqrt(np.where(is_white, mean_powers, powers))


def _fit_variance_curve(
    measurements: Sequence[_Measurement], channel: int, levels: Float64Array, uncertainty: float
) -> Float64Array:
    """Return the variance of `channel` at `levels`: constant, unless the regions differ in it."""
    # Regions whose intensities differ by less than the noise are one knot of the curve.
    knots: list[_Measurement] = []
    for measurement in sorted(measurements, key=lambda item: item.levels[channel]):
        tolerance = np.sqrt(measurement.variances[channel])
        if knots and measurement.levels[channel] - knots[-1].levels[channel] <= tolerance:
            knots[-1] = _sum_measurements([knots[-1], measurement])
        else:
            knots.append(measurement)
    knot_levels = np.array([knot.levels[channel] for knot in knots])
    variances = np.array([knot.variances[channel] for knot in knots])
    n_pixels = np.array([knot.n_pixels for knot in knots])
    mean_variance = np.average(variances, weights=n_pixels)
    standard_errors = mean_variance * np.sqrt(uncertainty / n_pixels)
    if len(knots) == 1 or (abs(variances - mean_variance) <= SIGNIFICANCE * standard_errors).all():
        return np.full_like(levels, mean_variance)

    # An increasing variance is extrapolated, but grows no faster than that of photon noise.
    slope = max(0, (variances[-1] - variances[-2]) / (knot_levels[-1] - knot_levels[-2]))
    if knot_levels[-1] > levels[0]:
        slope = min(slope, variances[-1] / (knot_levels[-1] - levels[0]))
    curve = np.interp(levels, knot_levels, variances)
    curve += slope * (levels - levels.clip(knot_levels[0], knot_levels[-1]))
    return np.asarray(curve.clip(MIN_RELATIVE_VARIANCE * variances.min()))
