"""Training examples for the noise estimator: the features of a simulated image, and the truth."""

from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.noise.bands import BLOCK_SIZE, view_as_blocks
from ksvd_denoise.noise.features import extract_features, get_block_indices, get_block_starts
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.noise.network import NoiseLogits
from ksvd_denoise.noise.variance import resample_grid
from tools.simulate import instruments, line_art, noises
from tools.simulate.subjects import sample_key, sample_log_uniform
from tools.simulate.truth import get_true_model

SIGMA_FLOOR = 0.5 / 255  # In an image from 0 to 1, weaker noise is negligible.
SEPARATE_CHANNELS_PROBABILITY = 0.14
OCCLUSION_WEIGHTS = {"none": 78, "bars": 8, "padding": 4, "lines": 5, "missing": 5}
# For each channel count, the sampling weight of each simulator
SIMULATOR_WEIGHTS = {
    1: {
        noises.simulate_gaussian_noise: 25,
        noises.simulate_weak_noise: 22,
        noises.simulate_photon_noise: 27,
        noises.simulate_speckle: 4,
        noises.simulate_film_grain: 12,
        noises.simulate_stripe_noise: 3,
        noises.simulate_star_field: 3,
        noises.simulate_compressed_noise: 5,
        noises.simulate_camera_noise: 45,
        noises.simulate_noise_free: 24,
        line_art.simulate_line_art: 10,
        noises.simulate_jpeg_artifacts: 2,
        noises.simulate_film_scan: 7,
        instruments.simulate_dense_scene: 48,
        instruments.simulate_wide_range: 22,
        instruments.simulate_computed_image: 4,
        instruments.simulate_reconstruction: 7,
        instruments.simulate_bayer_frame: 4,
        instruments.simulate_coherent_speckle: 7,
    },
    3: {
        noises.simulate_gaussian_noise: 22,
        noises.simulate_weak_noise: 5,
        noises.simulate_night_sky: 5,
        noises.simulate_photon_noise: 5,
        noises.simulate_speckle: 2,
        noises.simulate_film_grain: 5,
        noises.simulate_stripe_noise: 2,
        noises.simulate_compressed_noise: 7,
        noises.simulate_camera_noise: 39,
        noises.simulate_noise_free: 16,
        noises.simulate_jpeg_artifacts: 2,
        noises.simulate_film_scan: 8,
        instruments.simulate_dense_scene: 12,
        instruments.simulate_wide_range: 6,
        instruments.simulate_computed_image: 2,
    },
}


class TrainingExample(NamedTuple):
    """The network's inputs, as in `BlockFeatures`, and its targets; or a batch of these."""

    features: Any
    band_log_sigmas: Any
    fine_log_sigmas: Any
    knot_weights: Any
    valid_mask: Any
    knot_sigmas: Any  # Relative to `BlockFeatures.scale`
    field: Any
    spectrum: Any
    labels: Any  # In the order of `NoiseLogits`
    label_mask: Any  # 1 for the labels that are defined for this example
    sigma_floor: Any  # `SIGMA_FLOOR`, relative to `BlockFeatures.scale`


def _simulate_separate_channels(rng, size, photographs):
    """Return three channels that must be denoised separately.

    They are fluorescence channels with little crosstalk, of which one may be pure noise, or the
    bands of one scene at very different gains. Only the `is_rgb` label is trained on this sample,
    so its `clean` image is a placeholder.
    """
    simulator_weights = {noises.simulate_photon_noise: 4, noises.simulate_gaussian_noise: 1}
    if rng.random() < 0.2:
        noisy = noises.simulate_sample(rng, size, 3, photographs, simulator_weights).noisy
        noisy[rng.integers(3)] *= sample_log_uniform(rng, 8, 1000) ** rng.choice([1, -1])
        return noises.NoisySample(noisy, noisy, has_noise=False)
    is_same_detector = rng.random() < 0.5
    if is_same_detector:
        simulator_weights = {noises.simulate_photon_noise: 3, noises.simulate_bright_spots: 1}
    samples = [
        noises.simulate_sample(rng, size, 1, photographs, simulator_weights) for _ in range(3)
    ]
    sigmas = np.float32([np.std(sample.noisy - sample.clean) + 1e-6 for sample in samples])
    noisy = np.concatenate([sample.noisy for sample in samples]) / sigmas[:, None, None]
    noisy += rng.choice([0, 0.3]) * rng.random((3, 1, 1)) * samples[0].clean / sigmas[0]
    if rng.random() < 0.4:
        noisy[0] = rng.normal(0, 1, noisy[0].shape)
    noisy *= rng.lognormal(0, 0.3 if is_same_detector else 0.8, (3, 1, 1))
    noisy = noisy[rng.permutation(3)]
    return noises.NoisySample(noisy, noisy, has_noise=False)


def _occlude_image(rng, image):
    """Return a copy of `image`, sometimes with constant bars, padding or lines, or with NaN."""
    image, size = image.copy(), image.shape[-1]
    view = image.swapaxes(1, 2) if rng.random() < 0.5 else image
    low, span = image.min(), np.ptp(image)
    value = low + span * rng.choice([0, 1, rng.random(), -sample_log_uniform(rng, 0.03, 3)])
    match sample_key(rng, OCCLUSION_WEIGHTS):
        case "bars":
            top_height, bottom_height = (rng.uniform(0, 0.4, 2) * size).astype(int)
            view[:, :top_height] = view[:, -bottom_height - 1 :] = value
        case "padding":
            radii = np.hypot(*(np.indices((size, size)) / size - rng.uniform(0.4, 0.6, (2, 1, 1))))
            image[:, radii > rng.uniform(0.3, 0.55)] = value
        case "lines":
            view[:, rng.random(size) < sample_log_uniform(rng, 0.005, 0.06)] = value
            view[:, :, : rng.integers(8)] = value
        case "missing":
            image[:, rng.random((size, size)) < rng.uniform(0.02, 0.75)] = np.nan
    return image


def create_example(rng, size, n_channels, photographs):
    """Return the `TrainingExample` of one simulated image, as float32 arrays."""
    block_starts = get_block_starts(0, size)
    indices = get_block_indices(block_starts)
    block_features = None
    while block_features is None:
        is_separate = n_channels == 3 and rng.random() < SEPARATE_CHANNELS_PROBABILITY
        if is_separate:
            sample = _simulate_separate_channels(rng, size, photographs)
        else:
            simulator_weights = SIMULATOR_WEIGHTS[n_channels]
            sample = noises.simulate_sample(rng, size, n_channels, photographs, simulator_weights)
        montage = _occlude_image(rng, sample.noisy)[:, indices[:, None], indices].astype(float)
        block_features = extract_features(view_as_blocks(montage))

    if sample.has_noise:
        model, _ = get_true_model(sample)
    else:
        model = NoiseModel.from_sigma(np.ones((n_channels, 2)), 0)
    knot_sigmas = np.array(
        list(map(np.interp, block_features.knots, model.levels, model.sigmas, strict=True))
    )
    if sample.variance_function and sample.has_noise:  # The table is too coarse for a wide range.
        knots = block_features.knots.clip(sample.clean.min(), sample.clean.max())
        knot_sigmas = np.sqrt(sample.variance_function(knots[:, None])[:, 0])
    block_centres = (block_starts + BLOCK_SIZE // 2) / size
    is_signal_dependent = (knot_sigmas.max(axis=1) > 1.08 * knot_sigmas.min(axis=1)).any()
    lower_limit, upper_limit = sample.limits
    labels = NoiseLogits(
        has_noise=sample.has_noise,
        is_white=sample.is_white,
        is_signal_independent=not is_signal_dependent,
        is_spatially_uniform=np.isscalar(sample.field),
        is_photon_noise=sample.is_photon_noise and is_signal_dependent,
        is_clipped_below=np.mean(sample.noisy == lower_limit) > 1e-3,
        is_clipped_above=np.mean(sample.noisy == upper_limit) > 1e-3,
        has_equal_channel_sigmas=np.ptp(knot_sigmas, axis=0).max() == 0,
        is_rgb=not is_separate,
    )
    label_mask = NoiseLogits(*[sample.has_noise] * len(labels))
    example = TrainingExample(
        *block_features.network_inputs,
        knot_sigmas=knot_sigmas / block_features.scale,
        field=resample_grid(model.field[0], block_centres, block_centres),
        spectrum=model.spectrum,
        labels=labels,
        label_mask=label_mask._replace(has_noise=not is_separate, is_rgb=True),
        sigma_floor=SIGMA_FLOOR / block_features.scale,
    )
    return TrainingExample(*map(np.float32, example))


def create_examples(config, n_channels, seed, photographs):
    """Return `config.n_examples` examples as one `TrainingExample` with a leading axis."""
    rng = np.random.default_rng([n_channels, config.image_size, seed])
    examples = [
        create_example(rng, config.image_size, n_channels, photographs)
        for _ in range(config.n_examples)
    ]
    return TrainingExample(*map(np.array, zip(*examples, strict=True)))
