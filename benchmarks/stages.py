"""The PSNR after each stage of the preset `best`."""

import numpy as np

from benchmarks.common import add_noise, compute_psnr, print_table, read_images
from ksvd_denoise import NoiseModel
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.normalization import NormalizedStack
from ksvd_denoise.stages.base import Estimate
from ksvd_denoise.stages.presets import PRESETS, CodingSettings

SIGMA = 25


def run_benchmark(data_directory):
    """Print the mean PSNR after each stage, for two data sets in `data_directory`."""
    columns = [
        _score_stages(read_images(data_directory / name).values()) for name in ("set12", "kodak24")
    ]
    names = [getattr(stage, "__name__", type(stage).__name__) for stage in _build_stages(1)]
    rows = zip(names, *columns, strict=True)
    print_table(f"PSNR after each stage, σ {SIGMA}", "stage | set12 | kodak24", rows)


def _build_stages(n_channels):
    """Return the stages of `best` for a single plane, with the built-in dictionary."""
    return PRESETS["best"].build_stages(
        resolve_dictionary("natural", n_channels), 0, CodingSettings()
    )


def _score_stages(images):
    """Return the PSNR after each stage, averaged over `images` with noise of `SIGMA`."""
    scores = []
    for seed, image in enumerate(images):
        clean = np.moveaxis(np.atleast_3d(image), 2, 0)
        noisy = np.moveaxis(np.atleast_3d(add_noise(image, SIGMA, seed)), 2, 0)
        n_channels = len(clean)
        value_ranges = np.array([[0, 255.0]] * n_channels)
        model = NoiseModel.from_sigma(value_ranges, SIGMA, is_colour=n_channels == 3)
        normalized = NormalizedStack.from_values(noisy[None], model)
        stage_input = normalized.build_stage_input()
        estimate, image_scores = Estimate(stage_input.values, stage_input.values), []
        for stage in _build_stages(n_channels):
            estimate = stage(stage_input, estimate)
            image_scores.append(
                compute_psnr(normalized.denormalize_estimate(estimate.image), clean)
            )
        scores.append(image_scores)
    return np.mean(scores, axis=0)
