"""Train the classifier of `ksvd_denoise.noise.impulses` on simulated defects."""

import numpy as np
import torch

from ksvd_denoise.noise.impulses import (
    MAX_TRAINING_CANDIDATES,
    find_candidates,
    predict_impulse_logits,
)
from tools.simulate import impulse_like, noises
from tools.simulate.camera import apply_jpeg_compression
from tools.simulate.subjects import draw_graphic, render_sharp_stars, sample_key, sample_log_uniform
from tools.small_networks import train_network

IMAGE_SIZE = 128
N_EXAMPLES = 56_000
N_STEPS = 18_000
BATCH_SIZE = 64


def simulate_sharp_stars(rng, _subjects, size):
    """Simulate stars so sharp that only their faint wings distinguish them from hot pixels."""
    clean = render_sharp_stars(rng, size, impulse_like.MIN_PSF_SIGMA)[None]
    gain = rng.choice([0, sample_log_uniform(rng, 0.01, 0.5)])
    noisy = clean + np.sqrt(1 + clean * gain) * rng.standard_normal(clean.shape)
    return noises.NoisySample(clean, noisy)


def simulate_scanned_page(rng, subjects, _size):
    """Simulate text, whose full stops and dots must be kept, with noise or JPEG ringing."""
    clean = subjects.draw_image({draw_graphic: 1})
    if rng.random() < 0.5:  # Pure black and white, which clip the ringing
        clean = (clean - clean.min()) / (np.ptp(clean) or 1)
    sigma = rng.choice([0, sample_log_uniform(rng, 0.003, 0.05)])
    noisy = clean + sigma * rng.standard_normal(clean.shape)
    if rng.random() < 0.6:
        noisy = apply_jpeg_compression(rng, noisy)
    return noises.NoisySample(clean, noisy)


SIMULATOR_WEIGHTS = {
    noises.simulate_gaussian_noise: 20,
    noises.simulate_photon_noise: 30,
    noises.simulate_speckle: 4,
    noises.simulate_film_grain: 2,
    noises.simulate_compressed_noise: 4,
    noises.simulate_camera_noise: 3,
    noises.simulate_noise_free: 25,
    simulate_sharp_stars: 22,
    simulate_scanned_page: 16,
    impulse_like.simulate_line_art: 40,
    impulse_like.simulate_crowded_stars: 25,
    impulse_like.simulate_bayer_frame: 3,
    impulse_like.simulate_heavy_tailed_noise: 6,
}


def add_weak_hot_pixels(rng, sample):
    """Return the noisy plane of `sample` with sparse hot pixels, and a mask of them.

    Their amplitude is relative to the noise, and may be a small fraction of the image's range.
    """
    plane = sample.noisy[0]
    amplitude = np.std(plane - sample.clean[0]) * sample_log_uniform(rng, 8, 80)
    impulse_mask = (rng.random(plane.shape) < sample_log_uniform(rng, 1e-4, 3e-3)) & (amplitude > 0)
    offsets = impulse_mask * amplitude * rng.lognormal(0, 0.3, plane.shape)
    return np.float32(plane + offsets), impulse_mask


def create_example(rng, photographs):
    """Return one simulated image's candidates, shape (MAX_TRAINING_CANDIDATES, n_features + 2).

    The last two columns are the valid mask, which is 0 for padding, and the label.
    """
    while True:
        sample = noises.simulate_sample(rng, IMAGE_SIZE, 1, photographs, SIMULATOR_WEIGHTS)
        plane = sample.noisy[0]
        impulse_mask = np.zeros(plane.shape, bool)
        defects = sample_key(rng, {"none": 50, "any": 38, "weak": 12})
        if defects == "any":
            (plane,), (impulse_mask,) = noises.add_impulses(rng, plane[None])
        elif defects == "weak":
            plane, impulse_mask = add_weak_hot_pixels(rng, sample)
        if rng.random() < 0.12:  # The decision must not depend on the range of the image.
            plane, object_mask = impulse_like.add_bright_object(rng, plane)
            impulse_mask = impulse_mask & ~object_mask
        if rng.random() < 0.15:  # In a narrow strip, many candidates are at the border.
            plane, impulse_mask = plane[:12], impulse_mask[:12]
        coordinates, features = find_candidates(plane)
        if len(features):
            break
    indices = rng.permutation(len(features))[:MAX_TRAINING_CANDIDATES]
    rows = np.c_[features, np.ones(len(features)), impulse_mask[coordinates]][indices]
    return np.pad(rows, [(0, MAX_TRAINING_CANDIDATES - len(rows)), (0, 0)]).astype(np.float32)


def train_classifier(photographs, iteration_scale=1.0, report=print):
    """Train the classifier, and overwrite its bundled weights.

    `iteration_scale` multiplies the numbers of examples and steps. `report` gets progress lines.
    """
    rng = np.random.default_rng(1)
    n_examples = int(iteration_scale * N_EXAMPLES) + 2
    examples = np.array([create_example(rng, photographs) for _ in range(n_examples)])
    examples = torch.tensor(examples)[:, None]

    def compute_batch_loss(layers, rng):
        """Return the cross-entropy loss of a random batch."""
        batch = examples[rng.integers(n_examples, size=BATCH_SIZE)]
        features, valid_mask, labels = batch[..., :-2], batch[..., -2], batch[..., -1]
        logits = predict_impulse_logits(torch, layers, features, valid_mask[..., None])
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, labels, reduction="none"
        )
        # Weight each image by the square root of its candidate count, so sparse ones matter too.
        return ((losses * valid_mask).sum((1, 2)) / valid_mask.sum((1, 2)).sqrt()).mean()

    train_network("impulses", compute_batch_loss, int(iteration_scale * N_STEPS) + 2, report)
