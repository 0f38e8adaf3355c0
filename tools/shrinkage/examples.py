"""Training examples for a shrinkage network, computed by the stages that precede it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.colour import convert_to_rgb
from ksvd_denoise.noise.bands import BAND_INDICES, BLOCK_SIZE, DCT_BASIS, N_RINGS
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.normalization import NormalizedStack
from ksvd_denoise.stages.base import run_stages
from ksvd_denoise.stages.presets import (
    PRESETS,
    CodingSettings,
    build_demosaicking_stages,
    build_inpainting_stages,
)
from ksvd_denoise.stages.shrinkage.stage import ShrinkageStage, build_network_inputs
from ksvd_denoise.stages.transforms import DihedralTransform
from tools.simulate import noises
from tools.simulate.missing_values import simulate_missing_values
from tools.simulate.subjects import sample_log_uniform
from tools.simulate.truth import get_true_model

DENOISING_IMAGE_SIZE = 192
MASKED_IMAGE_SIZE = 128
CROP_SIZE = 64
# Standard deviations of the log errors that are applied to the true noise model. Estimated noise is
# never exact, especially if it is not white, and the networks must be robust to that.
WHITE_SIGMA_ERROR = 0.03
PHOTON_SIGMA_ERROR = 0.07
SPECTRUM_ERROR = 0.1
ERROR_FLOOR = 0.02  # Keeps nearly constant images from dominating the loss.
HIGH_STRENGTH_FRACTION = 0.06  # Of the denoising examples
HIGH_STRENGTH_RANGE = 1.6, 60
# The relative frequency of each noise generator, by number of channels
NOISE_WEIGHTS = {
    1: {
        noises.simulate_gaussian_noise: 95,
        noises.simulate_photon_noise: 15,
        noises.simulate_star_field: 3,
        noises.simulate_bright_spots: 2,
        noises.simulate_read_noise: 11,
        noises.simulate_speckle: 2,
        noises.simulate_film_grain: 5,
        noises.simulate_stripe_noise: 2,
        noises.simulate_compressed_noise: 3,
        noises.simulate_camera_noise: 11,
    },
    3: {
        noises.simulate_gaussian_noise: 52,
        noises.simulate_night_sky: 2,
        noises.simulate_photon_noise: 3,
        noises.simulate_speckle: 1,
        noises.simulate_film_grain: 3,
        noises.simulate_stripe_noise: 1,
        noises.simulate_compressed_noise: 5,
        noises.simulate_camera_noise: 35,
    },
}


class Example(NamedTuple):
    """The inputs and the target of a network, for one plane."""

    images: np.ndarray  # (n_images, n_channels, height, width): target, initial estimate, sources
    conditioning: np.ndarray  # As from `build_network_inputs`
    log_spectrum: np.ndarray
    baseline_error: float  # MSE of the whole initial estimate, which normalizes a crop's loss
    loss_mask: np.ndarray  # True for the values that the network may change


def build_preceding_stages(name, n_channels):
    """Return the stages that run before the network `name`, with the built-in dictionary."""
    dictionary = resolve_dictionary("natural", n_channels)
    if name == "inpaint":
        stages = build_inpainting_stages(dictionary)
    elif name == "demosaic":
        stages = build_demosaicking_stages(dictionary)
    else:
        stages = PRESETS["best"].build_stages(dictionary, 0, CodingSettings())
    return stages[: [getattr(stage, "name", None) for stage in stages].index(name)]


def create_denoising_examples(rng, name, n_channels, photographs):
    """Return a list of one example with simulated noise, for the network `name`."""
    sample = noises.simulate_sample(
        rng, DENOISING_IMAGE_SIZE, n_channels, photographs, NOISE_WEIGHTS[n_channels]
    )
    stage_input, target, error_floor = prepare_denoising_input(rng, sample)
    stages = build_preceding_stages(name, n_channels)
    return [create_example(stage_input, target, stages, error_floor)]


def prepare_denoising_input(rng, sample):
    """Return the `StageInput` of `sample`, the target in its units, and the floor of the error."""
    model, noise_free = get_true_model(sample)
    if rng.random() < HIGH_STRENGTH_FRACTION:
        return _prepare_high_strength_input(rng, sample, model, noise_free)
    return *_normalize_sample(sample, noise_free, *_perturb_model(rng, sample, model)), ERROR_FLOOR


def _normalize_sample(sample, noise_free, model, strength):
    """Return the `StageInput` of `sample.noisy`, and `noise_free` in the same units."""
    normalized = NormalizedStack.from_values(sample.noisy[None].astype(float), model, strength)
    return normalized.build_stage_input(), (
        noise_free - normalized.offsets[:, None, None]
    ) / normalized.scale


def _perturb_model(rng, sample, model):
    """Return `model` with random errors in its spectrum, and a random `strength` near 1."""
    if sample.is_white:
        sigma_error = PHOTON_SIGMA_ERROR if sample.is_photon_noise else WHITE_SIGMA_ERROR
        return model, rng.lognormal(0, sigma_error)
    # A random walk towards the coarse bands, where image content makes the estimate less accurate.
    increments = rng.normal(0, SPECTRUM_ERROR, (len(model.spectrum), N_RINGS))
    increments[:, -2:] = 0
    ring_errors = np.cumsum(increments[:, ::-1], axis=1)[:, ::-1]
    log_errors = np.c_[ring_errors, ring_errors.mean(axis=1), ring_errors.mean(axis=1)]
    spectrum = model.spectrum * np.exp(log_errors)
    return replace(model, spectrum=spectrum), rng.lognormal(0, PHOTON_SIGMA_ERROR)


def _prepare_high_strength_input(rng, sample, model, noise_free):
    """Return an input with `strength` above 1, to be smoothed as if its noise were that strong.

    The target is the result of the bundled first network on the image with that much noise. It is
    averaged over both signs of the noise (antithetic sampling), which cancels the residual noise.
    """
    strength = sample_log_uniform(rng, *HIGH_STRENGTH_RANGE)
    stage_input, clean = _normalize_sample(sample, noise_free, model, strength)
    clean = np.float32(clean)[None]
    noise = _simulate_noise(stage_input, rng)
    teacher = [*build_preceding_stages("first", len(noise_free)), ShrinkageStage("first")]
    positive, negative = (
        run_stages(replace(stage_input, values=clean + sign * noise), teacher) for sign in (1, -1)
    )
    target = (positive.image + negative.image)[0] / 2
    error_floor = ERROR_FLOOR / strength**2 + min(ERROR_FLOOR, 0.1 * target.var())
    return stage_input, target, error_floor


def _simulate_noise(stage_input, rng):
    """Return Gaussian noise with the shape, spectrum and variance of `stage_input`."""
    _, n_channels, height, width = stage_input.values.shape
    n_rows, n_columns = -(-height // BLOCK_SIZE), -(-width // BLOCK_SIZE)
    shape = n_channels, n_rows, n_columns, BLOCK_SIZE, BLOCK_SIZE
    coefficients = rng.standard_normal(shape, np.float32)
    coefficients *= stage_input.spectrum[:, None, None, BAND_INDICES.clip(0)]
    blocks = DCT_BASIS.T @ coefficients @ DCT_BASIS
    noise = blocks.swapaxes(2, 3).reshape(n_channels, n_rows * BLOCK_SIZE, -1)[:, :height, :width]
    sigmas = np.sqrt(stage_input.mean_variance).repeat(2, axis=1).repeat(2, axis=2)
    return convert_to_rgb(noise) * sigmas[:, None]


def create_masked_examples(rng, name, n_channels, photographs):
    """Return a list of one example with missing values, for "inpaint" or "demosaic"."""
    stage_input, target, error_floor = simulate_missing_values(
        rng, name, MASKED_IMAGE_SIZE, n_channels, photographs
    )
    stages = build_preceding_stages(name, n_channels)
    return [create_example(stage_input, target[0], stages, error_floor)]


def create_example(stage_input, target, stages, error_floor):
    """Run `stages` on `stage_input`, and return the example for the network that follows them."""
    estimate = run_stages(stage_input, stages)
    sources, conditioning, log_spectrum = build_network_inputs(stage_input, estimate)
    images = np.float32([target, estimate.image[0], *sources[:, 0]])
    baseline_error = np.mean((images[1] - images[0]) ** 2) + error_floor
    if stage_input.valid_mask is None:
        loss_mask = np.broadcast_to(True, target.shape)
    else:
        loss_mask = ~stage_input.valid_mask[0]
    return Example(images, conditioning[0], log_spectrum, np.float32(baseline_error), loss_mask)


def sample_crop(rng, example):
    """Return a random crop of `example`, randomly flipped and transposed unless it has a mask."""
    top, left = rng.integers(0, (example.images.shape[-1] - CROP_SIZE) // 2 + 1, 2)  # In blocks
    transform = DihedralTransform(*rng.choice([1, -1], 2), rng.random() >= 0.5)
    if not example.loss_mask.all():  # The conditioning channels hold the mask's 2×2 phases.
        transform = DihedralTransform()
    pixels = np.s_[..., 2 * top : 2 * top + CROP_SIZE, 2 * left : 2 * left + CROP_SIZE]
    blocks = np.s_[..., top : top + CROP_SIZE // 2, left : left + CROP_SIZE // 2]
    return example._replace(
        images=transform.transform_image(example.images[pixels]),
        conditioning=transform.transform_image(example.conditioning[blocks]),
        log_spectrum=transform.transform_spectrum(example.log_spectrum),
        loss_mask=example.loss_mask[pixels],
    )
