"""Fit and print the constants of the stages for stacks, which are then copied into the source code.

Each is found by a grid search on simulated stacks, with the `standard` preset.
"""

from itertools import product

import numpy as np

from ksvd_denoise.options import DEFAULT_NEIGHBOURS
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.stages.base import run_stages
from ksvd_denoise.stages.filter_weight import FilterWeightStage
from ksvd_denoise.stages.mean_correction import correct_local_mean
from ksvd_denoise.stages.presets import PRESETS, CodingSettings
from ksvd_denoise.stages.transients import TransientStage
from tools.fit_groups import SIGMA_RANGE, create_denoising_example
from tools.simulate.sequences import simulate_video, simulate_volume
from tools.simulate.subjects import NATURAL_SUBJECTS, SCIENTIFIC_SUBJECTS, draw_subject

STACK_SHAPE = 9, 64  # The number of planes, and their size
MAX_WEIGHTS = 0.6, 0.7, 0.8, 0.9, 1.0
SATURATION_REDUCTIONS = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8
THRESHOLDS = np.arange(30, 51) / 10
MAX_PSNR_LOSS = 0.02  # In dB: what false detections may cost on stacks without transients


def simulate_pages(rng, n_planes, size, n_channels, photographs):
    """Return a stack of unrelated images."""
    subject_weights = SCIENTIFIC_SUBJECTS if rng.random() < 0.5 else NATURAL_SUBJECTS
    return np.array(
        [draw_subject(rng, size, n_channels, photographs, subject_weights) for _ in range(n_planes)]
    )


def simulate_static_scene(rng, n_planes, size, n_channels, photographs):
    """Return a stack of identical images."""
    return simulate_pages(rng, 1, size, n_channels, photographs).repeat(n_planes, axis=0)


def create_examples(rng, photographs, n_examples):
    """Return grey stacks, half of them videos, processed up to the `FilterWeightStage`."""
    simulators = [*[simulate_video] * 3, simulate_static_scene, simulate_volume, simulate_pages]
    dictionary = resolve_dictionary("natural", 1)
    stages = PRESETS["standard"].build_stages(dictionary, DEFAULT_NEIGHBOURS, CodingSettings())
    stages = stages[: stages.index(FilterWeightStage())]
    examples = []
    for index, sigma in enumerate(rng.permutation(np.geomspace(*SIGMA_RANGE, n_examples))):
        clean = simulators[index % len(simulators)](rng, *STACK_SHAPE, 1, photographs)
        example = create_denoising_example(rng, clean, sigma, "first fusion", DEFAULT_NEIGHBOURS)
        examples.append(example._replace(estimate=run_stages(example.stage_input, stages)))
    return examples


def apply_stages(examples, stages):
    """Return `examples` with `stages` applied to the estimate of each."""
    for stage in stages:
        examples = [
            example._replace(estimate=stage(example.stage_input, example.estimate))
            for example in examples
        ]
    return examples


def score_stages(examples, stages):
    """Return the mean PSNR of `examples` after `stages` and the mean correction, in dB."""
    errors = [
        np.mean((example.estimate.image - example.target) ** 2) + example.error_floor
        for example in apply_stages(examples, [*stages, correct_local_mean])
    ]
    return -10 * np.mean(np.log10(errors))


def fit_constants(photographs, iteration_scale=1.0, report=print):
    """Pass the constants to `report`. `iteration_scale` multiplies the number of stacks."""
    examples = create_examples(np.random.default_rng(0), photographs, int(iteration_scale * 47) + 1)
    max_weight, reduction = max(
        product(MAX_WEIGHTS, SATURATION_REDUCTIONS),
        key=lambda values: score_stages(examples, [FilterWeightStage(*values)]),
    )
    report(f"MAX_WEIGHT = {max_weight}")
    report(f"SATURATION_REDUCTION = {reduction}")

    examples = apply_stages(examples, [FilterWeightStage(max_weight, reduction)])
    min_psnr = score_stages(examples, []) - MAX_PSNR_LOSS
    thresholds = [
        value for value in THRESHOLDS if score_stages(examples, [TransientStage(value)]) > min_psnr
    ]
    report(f"THRESHOLD = {min(thresholds, default=THRESHOLDS[-1])}")
