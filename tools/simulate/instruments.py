"""Simulators of scientific instruments: wide dynamic range, raw mosaics and coherent speckle.

They have the signature of those in `tools.simulate.noises`.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from tools.simulate.dense_subjects import draw_dense_scene
from tools.simulate.noises import NoisySample
from tools.simulate.subjects import (
    NATURAL_SUBJECTS,
    SCIENTIFIC_SUBJECTS,
    blur_gaussian,
    generate_smooth_field,
    sample_key,
    sample_log_uniform,
)

SNR_RANGE = 0.7, 1000  # The standard deviation of the scene over that of the noise
TYPICAL_SIGMA = 0.05  # Samples are scaled to this median sigma, like those from 0 to 1.


def simulate_dense_scene(rng, subjects, size):
    """Simulate a detector's noise on a scene that has no flat region."""
    return _detect_scene(rng, _draw_tinted_scene(rng, subjects.n_channels, size))


def simulate_wide_range(rng, subjects, size):
    """Simulate a detector's noise on an ordinary scene, at any signal-to-noise ratio."""
    scene = subjects.draw_image(rng.choice([NATURAL_SUBJECTS, SCIENTIFIC_SUBJECTS]))
    if rng.random() < 0.35:  # A dense object on an ordinary background
        is_object = generate_smooth_field(rng, size, size * rng.uniform(0.3, 1)) > rng.uniform(0, 1)
        contrast = sample_log_uniform(rng, 0.5, 3000)
        scene = scene + contrast * is_object * _draw_tinted_scene(rng, len(scene), size)
    return _detect_scene(rng, scene)


def simulate_reconstruction(rng, subjects, size):
    """Simulate a tomogram: uniform materials of high contrast, with weak band-limited noise."""
    surface = generate_smooth_field(rng, size, size * rng.uniform(0.2, 0.8))
    thresholds = np.sort(rng.normal(0, 1, rng.integers(2, 6)))
    scene = rng.lognormal(0, 1, len(thresholds) + 1)[np.digitize(surface, thresholds)][None]
    scene = scene + rng.uniform(0, 0.05) * subjects.draw_image(SCIENTIFIC_SUBJECTS, n_channels=1)
    psf_sigma = sample_log_uniform(rng, 0.5, 1.3)
    noise = blur_gaussian(rng.standard_normal(scene.shape), psf_sigma)
    noise -= rng.uniform(0, 1) * blur_gaussian(noise, 2 * psf_sigma)  # The ramp filter
    clean = blur_gaussian(scene, psf_sigma) * sample_log_uniform(rng, 5, 500)
    step = sample_log_uniform(rng, 0.05, 0.7)
    noisy = np.rint((clean + noise / noise.std()) / step) * step
    return NoisySample(
        TYPICAL_SIGMA * clean, TYPICAL_SIGMA * noisy, lambda levels: TYPICAL_SIGMA**2 + 0 * levels
    )


def simulate_computed_image(rng, subjects, size):
    """Simulate a dense scene that was computed, and so has no noise."""
    scene = _draw_tinted_scene(rng, subjects.n_channels, size)
    if rng.random() < 0.4:
        scene = np.rint(scene * 255) / 255
    return NoisySample(scene, scene, has_noise=False)


def simulate_bayer_frame(rng, subjects, size):
    """Simulate the single-channel mosaic of a colour sensor, before demosaicking."""
    scene = subjects.draw_image(rng.choice([NATURAL_SUBJECTS, SCIENTIFIC_SUBJECTS]), n_channels=3)
    scene = scene**2.2 * rng.uniform([0.3, 0.8, 0.3], [0.9, 1, 0.9])[:, None, None]
    channel_indices = ((np.indices((size, size)) + rng.integers(2, size=(2, 1, 1))) % 2).sum(axis=0)
    mosaic = np.choose(channel_indices, scene)[None]
    return _count_photons(rng, (mosaic + 0.005) * sample_log_uniform(rng, 20, 30_000))


def simulate_coherent_speckle(rng, subjects, size):
    """Simulate oversampled radar or ultrasound speckle, as intensity, amplitude or decibels."""
    if rng.random() < 0.6:
        scene = subjects.draw_image(NATURAL_SUBJECTS, n_channels=1) ** rng.uniform(1, 2.2) + 0.02
    else:  # Uniform tissue with inclusions
        inclusions = generate_smooth_field(rng, size, rng.uniform(30, 120)) > rng.uniform(0.5, 1.5)
        scene = np.where(inclusions, sample_log_uniform(rng, 0.01, 8), 1)[None]
    psf_sigmas = [sample_log_uniform(rng, 0.45, 1.2), sample_log_uniform(rng, 0.5, 2.5)]
    psf_sigmas = rng.permutation(psf_sigmas) if rng.random() < 0.5 else [psf_sigmas[0]] * 2
    n_looks = sample_key(rng, {1: 6, 2: 1, 4: 2})
    waves = rng.standard_normal((2 * n_looks, size, size), np.float32)
    speckle = np.mean(ndimage.gaussian_filter(waves, (0, *psf_sigmas)) ** 2, axis=0)
    speckle /= speckle.mean()
    kind = sample_key(rng, {"intensity": 2, "amplitude": 2, "decibels": 3})
    if kind == "decibels":
        slope = rng.uniform(0.04, 0.1)
        clean = 0.55 + slope * (np.log(scene / np.median(scene)) + np.log(speckle).mean())
        noisy = 0.55 + slope * np.log(scene / np.median(scene) * speckle)
        return NoisySample(clean, np.rint(noisy.clip(0, 1) * 255) / 255)
    if kind == "amplitude":
        scene, speckle = np.sqrt(scene), np.sqrt(speckle) / np.sqrt(speckle).mean()
    return NoisySample(scene, scene * speckle, lambda levels: levels**2 * speckle.var())


def _draw_tinted_scene(rng, n_channels, size):
    """Return a dense scene of shape (n_channels, size, size), with a smooth colour map."""
    scene = draw_dense_scene(rng, size)[None]
    if n_channels == 1:
        return scene
    return scene ** rng.lognormal(0, 0.2, (3, 1, 1)) * rng.uniform(0.5, 1, (3, 1, 1))


def _detect_scene(rng, scene):
    """Return `scene`, which is non-negative, with white, photon or multiplicative noise."""
    size, contrast = scene.shape[-1], float(scene.std()) or 1
    snr = sample_log_uniform(rng, *SNR_RANGE)
    scene = scene.astype(float) / contrast + sample_log_uniform(rng, 0.003, 3)
    reference_level = scene.mean()
    if rng.random() < 0.12:  # A steep background
        ramp = np.tensordot(rng.normal(size=2), np.indices((size, size)) / size, 1)
        scene = scene + (ramp - ramp.min()) * sample_log_uniform(rng, 2, 200)
    if rng.random() < 0.12:  # A much brighter area
        top, left, height, width = (
            rng.uniform([0, 0, 0.05, 0.05], [0.8, 0.8, 0.5, 0.5]) * size
        ).astype(int)
        scene[:, top : top + height, left : left + width] += sample_log_uniform(rng, 10, 3e5) / snr
    kind = sample_key(rng, {"white": 10, "photon": 10, "multiplicative": 1})
    if kind == "photon":
        sample = _count_photons(rng, scene * snr**2 * reference_level)
    elif kind == "multiplicative":
        n_looks = sample_log_uniform(rng, 1, 1000)
        noisy = scene * rng.gamma(n_looks, 1 / n_looks, scene.shape)
        sample = _rescale_sample(scene, noisy, lambda levels: levels**2 / n_looks)
    else:
        noisy = rng.normal(scene, 1 / snr)
        if rng.random() < 0.5:
            step = sample_log_uniform(rng, 0.02, 1) / snr
            noisy = np.rint(noisy / step) * step
        sample = _rescale_sample(scene, noisy, lambda levels: 1 / snr**2 + 0 * levels)
    if rng.random() < 0.1:
        saturation = np.float32(np.quantile(sample.noisy, rng.uniform(0.9, 0.999)))
        return replace(
            sample, noisy=sample.noisy.clip(None, saturation), limits=(-np.inf, saturation)
        )
    return sample


def _count_photons(rng, expected_counts):
    """Return a sample of Poisson counts, perhaps with read noise."""
    noisy = rng.poisson(expected_counts).astype(float)
    read_sigma = rng.choice([0, sample_log_uniform(rng, 0.3, 10)])
    if read_sigma:
        step = sample_log_uniform(rng, 0.03, 1) * read_sigma
        noisy = np.rint(rng.normal(noisy, read_sigma) / step) * step
    sample = _rescale_sample(expected_counts, noisy, lambda levels: levels.clip(0) + read_sigma**2)
    return replace(sample, is_photon_noise=True)


def _rescale_sample(clean, noisy, variance_function):
    """Return a sample of white noise, in units in which the median sigma is `TYPICAL_SIGMA`."""
    scale = TYPICAL_SIGMA / np.sqrt(variance_function(np.median(clean)))
    return NoisySample(
        clean * scale,
        noisy * scale,
        lambda levels: variance_function(levels / scale) * scale**2,
        is_white=True,
    )
