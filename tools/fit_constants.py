"""Fit and print `BIAS_PER_SKEW` and `NOISE_BANDS`, which are then copied into the source code."""

import numpy as np

from ksvd_denoise import demosaic, denoise
from ksvd_denoise.arrays.colour import convert_to_opponent
from ksvd_denoise.arrays.filters import compute_local_mean
from ksvd_denoise.noise.bands import average_bands, compute_dct, view_as_blocks
from ksvd_denoise.stages.mean_correction import BIAS_PER_SKEW, N_LEVELS, compute_skew_terms
from tools.simulate import noises
from tools.simulate.subjects import NATURAL_SUBJECTS, draw_subject, sample_log_uniform

IMAGE_SIZE = 128


def fit_bias_per_skew(rng, photographs, n_images):
    """Return the least-squares value of `BIAS_PER_SKEW` on simulated camera images.

    Each image is weighted by the inverse of its mean squared error, as in a mean PSNR.
    """
    moments = []
    for _ in range(n_images):
        sample = noises.simulate_sample(
            rng, IMAGE_SIZE, 3, photographs, {noises.simulate_camera_noise: 1}
        )
        result = denoise(sample.noisy, channel_axis=0, preset="fast")
        skew_terms = compute_skew_terms((sample.noisy - result)[None])
        derivative = compute_local_mean(-skew_terms, N_LEVELS)  # Of `result` by the constant
        error = sample.clean - result
        products = np.array([np.mean(derivative * error), np.mean(derivative**2)])
        moments.append(products / np.mean(error**2))
    numerator, denominator = np.sum(moments, axis=0)
    return BIAS_PER_SKEW + numerator / denominator


def measure_demosaic_spectrum(rng, photographs, n_images):
    """Return the RMS demosaicking error per unit of white noise, shape (3, N_BANDS).

    The rows are the opponent channels.
    """
    powers = []
    for _ in range(n_images):
        rgb = draw_subject(rng, IMAGE_SIZE, 3, photographs, NATURAL_SUBJECTS)
        sigma = sample_log_uniform(rng, 0.01, 0.08)
        mosaic = rgb[1].copy()
        mosaic[::2, ::2], mosaic[1::2, 1::2] = rgb[0, ::2, ::2], rgb[2, 1::2, 1::2]
        result = demosaic(rng.normal(mosaic, sigma), "RGGB")
        blocks = view_as_blocks(convert_to_opponent((np.moveaxis(result, 2, 0) - rgb) / sigma))
        powers.append(average_bands(compute_dct(blocks) ** 2).mean(axis=(1, 2)))
    return np.sqrt(np.mean(powers, axis=0))


def fit_constants(photographs, iteration_scale=1.0, report=print):
    """Pass both constants to `report`. `iteration_scale` multiplies the number of images."""
    rng = np.random.default_rng(0)
    bias_per_skew = fit_bias_per_skew(rng, photographs, int(iteration_scale * 150) + 2)
    report(f"BIAS_PER_SKEW = {bias_per_skew:.2f}")
    spectrum = measure_demosaic_spectrum(rng, photographs, int(iteration_scale * 60) + 1)
    report(f"NOISE_BANDS = {spectrum.round(2).tolist()}")
