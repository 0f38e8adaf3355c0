"""Train the noise estimator of `ksvd_denoise.noise.network` on simulated noise."""

from typing import NamedTuple

import numpy as np
import torch

from ksvd_denoise.noise.network import predict_noise
from tools.noise_examples import TrainingExample, create_examples
from tools.small_networks import train_network
from tools.workers import SimulationPool


class DatasetConfig(NamedTuple):
    """The training examples of one image size."""

    image_size: int
    n_examples: int
    batch_size: int
    probability: float  # That a training step uses this dataset


DATASETS = [
    DatasetConfig(image_size=256, n_examples=14_000, batch_size=16, probability=0.6),
    DatasetConfig(image_size=128, n_examples=24_500, batch_size=48, probability=0.33),
    DatasetConfig(image_size=64, n_examples=4_000, batch_size=32, probability=0.07),
]
# The factor on `n_examples` in colour, where each is more informative and slower to simulate
COLOUR_EXAMPLE_FACTOR = 0.5
EXAMPLES_PER_CHUNK = 250  # Each chunk has its own seed, so the worker count has no effect.
N_STEPS = 20_000
OVERESTIMATE_PENALTY = 1.4  # The loss of too high a sigma, relative to that of too low a sigma
# Too low a sigma at worst leaves the image as it is, so this loss grows only logarithmically beyond
# this log ratio. In an ambiguous image, the estimator then prefers the lower of two explanations.
UNDERESTIMATE_KNEE = 1.0


def _compute_sigma_error(predicted, target, sigma_floor):
    """Return the smoothed absolute log ratio of two sigmas, which fades below `sigma_floor`."""
    sigma_floor = sigma_floor.reshape(-1, *[1] * (predicted.ndim - 1))
    log_ratio = torch.log((predicted + sigma_floor) / (target + sigma_floor))
    error = (log_ratio**2 + 0.03**2).sqrt() - 0.03
    compressed = UNDERESTIMATE_KNEE * torch.log1p(error / UNDERESTIMATE_KNEE)
    return torch.where(log_ratio > 0, OVERESTIMATE_PENALTY * error, compressed)


def _compute_loss(layers, batch):
    """Return the regression loss plus the classification loss of a batch of examples."""
    prediction = predict_noise(torch, layers, *batch[:5])
    valid_mask = batch.valid_mask.flatten(1)[:, None]

    def average_valid_blocks(values):
        """Return the mean of `values`, (n_images, n_channels, n_blocks), for each image."""
        return (values * valid_mask).mean((1, 2)) / valid_mask.mean((1, 2))

    def expand_sigmas(knot_sigmas, field, spectrum):
        """Return the sigma of each block and of each frequency band."""
        block_sigmas = (batch.knot_weights @ knot_sigmas[..., None])[..., 0]
        block_sigmas = block_sigmas * field.flatten(1)[:, None]
        rms = (average_valid_blocks(block_sigmas**2) + 1e-12).sqrt()
        return block_sigmas, rms[:, None, None] * spectrum

    knot_sigmas = prediction.log_sigmas.exp()
    block_sigmas, band_sigmas = expand_sigmas(
        knot_sigmas, prediction.log_field.exp(), prediction.log_spectrum.exp()
    )
    target_block_sigmas, target_band_sigmas = expand_sigmas(
        batch.knot_sigmas, batch.field, batch.spectrum
    )
    block_errors = _compute_sigma_error(block_sigmas, target_block_sigmas, batch.sigma_floor)
    band_errors = _compute_sigma_error(band_sigmas, target_band_sigmas, batch.sigma_floor)
    knot_errors = _compute_sigma_error(knot_sigmas, batch.knot_sigmas, batch.sigma_floor)
    field_errors = abs(prediction.log_field - batch.field.log()).flatten(1)[:, None]
    regression_losses = (
        average_valid_blocks(block_errors)
        + band_errors.mean((1, 2))
        + 0.4 * knot_errors.mean((1, 2))
        + 0.2 * average_valid_blocks(field_errors)
    )
    classification_loss = torch.nn.functional.binary_cross_entropy_with_logits(
        prediction.logits, batch.labels, batch.label_mask
    )
    # For a noise-free image the `has_noise` logit decides the result, so regression weighs less.
    has_noise, is_labelled = batch.labels[:, 0], batch.label_mask[:, 0]
    regression_loss = (regression_losses * is_labelled * (0.1 + 0.9 * has_noise)).mean()
    return regression_loss + 0.6 * classification_loss


def _simulate_datasets(n_channels, photographs, example_scale):
    """Return the examples of each of `DATASETS` as arrays, simulated on all cores."""
    counts = [int(example_scale * config.n_examples) + 2 for config in DATASETS]
    if max(counts) <= EXAMPLES_PER_CHUNK:
        return [
            create_examples(config._replace(n_examples=count), n_channels, 0, photographs)
            for config, count in zip(DATASETS, counts, strict=True)
        ]
    with SimulationPool(photographs) as pool:
        futures = [
            [
                pool.simulate(
                    create_examples,
                    config._replace(n_examples=EXAMPLES_PER_CHUNK),
                    n_channels,
                    seed,
                )
                for seed in range(max(1, count // EXAMPLES_PER_CHUNK))
            ]
            for config, count in zip(DATASETS, counts, strict=True)
        ]
        return [
            TrainingExample(
                *map(np.concatenate, zip(*(chunk.result() for chunk in chunks), strict=True))
            )
            for chunks in futures
        ]


def train_estimator(n_channels, photographs, iteration_scale=1.0, report=print):
    """Train the estimator for 1 or 3 channels, on a GPU if there is one, and overwrite its weights.

    `iteration_scale` multiplies the numbers of examples and steps. `report` gets progress lines.
    """
    example_scale = iteration_scale * (COLOUR_EXAMPLE_FACTOR if n_channels == 3 else 1)
    arrays = _simulate_datasets(n_channels, photographs, example_scale)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        datasets = [TrainingExample(*map(torch.as_tensor, dataset)) for dataset in arrays]

        def compute_batch_loss(layers, rng):
            """Return the loss of a random batch from a random dataset."""
            index = rng.choice(len(DATASETS), p=[config.probability for config in DATASETS])
            n_examples = len(datasets[index].features)
            rows = torch.as_tensor(
                rng.integers(n_examples, size=min(n_examples, DATASETS[index].batch_size))
            )
            return _compute_loss(
                layers, TrainingExample(*(tensor[rows] for tensor in datasets[index]))
            )

        network_name = "colour" if n_channels == 3 else "grey"
        train_network(network_name, compute_batch_loss, int(iteration_scale * N_STEPS) + 2, report)
