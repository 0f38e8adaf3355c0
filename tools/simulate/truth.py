"""The ground-truth noise model of a simulated sample."""

from dataclasses import replace

import numpy as np

from ksvd_denoise.arrays.colour import convert_to_opponent
from ksvd_denoise.noise.bands import BLOCK_SIZE, average_bands, compute_dct, view_as_blocks
from ksvd_denoise.noise.clipping import tabulate_clipping
from ksvd_denoise.noise.model import NoiseModel

N_BINS = 8


def get_true_model(sample):
    """Return the `NoiseModel` of a `NoisySample`, and the expected value of `sample.noisy`.

    What `sample` does not state is measured from the difference of its two images.
    """
    clean, noisy = sample.clean, sample.noisy
    n_channels = len(clean)
    value_ranges = np.stack([noisy.min(axis=(1, 2)), noisy.max(axis=(1, 2))], 1).astype(float)
    model = NoiseModel.from_sigma(value_ranges, 1, is_colour=n_channels == 3)
    field = np.broadcast_to(sample.field, clean.shape)
    mean = clean.copy()
    if sample.variance_function:
        levels = model.levels.clip(clean.min(), clean.max())
        sigmas = np.sqrt(sample.variance_function(levels[:, None])[:, 0] + 1e-12)
    else:
        errors = (noisy - clean) / field
        moments = list(map(_measure_error_moments, clean, errors, model.levels, strict=True))
        biases, sigmas = np.array(moments).swapaxes(0, 1)
        mean += _interpolate_tables(clean, model.levels, biases)
    pixel_sigmas = _interpolate_tables(clean, model.levels, sigmas) * field
    model = replace(
        model,
        sigmas=sigmas,
        channel_sigmas=np.sqrt(np.mean(pixel_sigmas**2, axis=(1, 2), dtype=float)),
        limits=np.where(value_ranges == sample.limits, value_ranges, model.limits),
        field=np.sqrt(np.mean(view_as_blocks(field) ** 2, axis=(3, 4), dtype=float)),
    )
    if np.isfinite(model.limits).any():
        tables = [tabulate_clipping(model, channel) for channel in range(n_channels)]
        biases = [table.means - table.levels for table in tables]
        mean += field * _interpolate_tables(mean, [table.levels for table in tables], biases)
    if sample.is_white:
        return model.whiten(), mean
    noise = (noisy - mean) / np.sqrt(np.mean(pixel_sigmas**2, axis=0))
    blocks = view_as_blocks(convert_to_opponent(np.roll(noise, BLOCK_SIZE // 4, (1, 2))))
    powers = average_bands(compute_dct(blocks) ** 2).mean(axis=(1, 2), dtype=float)
    return replace(model, spectrum=np.sqrt(powers)), mean


def _interpolate_tables(image, levels, tables):
    """Map each channel of `image` through its row of `tables`, tabulated at its row of `levels`."""
    return np.float32(list(map(np.interp, image, levels, tables, strict=True)))


def _measure_error_moments(clean, errors, levels):
    """Return the mean and standard deviation of `errors` where `clean` equals each of `levels`."""
    order = np.argsort(clean[::2, ::2], axis=None)
    clean, errors = clean[::2, ::2].ravel()[order], errors[::2, ::2].ravel()[order]
    # The bins are midway between equal counts and equal widths.
    positions = np.linspace(0, 1, len(order)) + (clean - clean[0]) / (np.ptp(clean) or 1)
    split_indices = np.searchsorted(positions, np.arange(1, N_BINS) * 2 / N_BINS)
    bins = np.split(np.arange(len(order)), split_indices)
    bins = [indices for indices in bins if len(indices) > 100]
    centres = [clean[indices].mean() for indices in bins]
    biases = [errors[indices].mean() for indices in bins]
    sigmas = [errors[indices].std() + 1e-4 for indices in bins]
    return np.interp(levels, centres, biases), np.interp(levels, centres, sigmas)
