"""Fit the parameters of the non-local filter stages in `data/nonlocal_filter.json`.

The geometry of each stage is fixed, and its current parameters are the starting point.
"""

import json
from dataclasses import astuple, fields

import numpy as np

from ksvd_denoise import NoiseModel
from ksvd_denoise.options import DEFAULT_NEIGHBOURS
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.normalization import NormalizedStack
from ksvd_denoise.stages.base import run_stages
from ksvd_denoise.stages.nonlocal_filter import (
    PARAMETERS_PATH,
    NonlocalFilterStage,
    load_nonlocal_stages,
)
from ksvd_denoise.stages.presets import (
    MAX_MATCHING_RADIUS,
    PRESETS,
    CodingSettings,
    build_channel_inpainting_stages,
    build_demosaicking_stages,
    build_inpainting_stages,
    build_scattered_inpainting_stages,
)
from tools.levenberg import Example, Variable, fit_stages
from tools.simulate.missing_values import simulate_missing_values
from tools.simulate.sequences import simulate_video, simulate_volume
from tools.simulate.subjects import NATURAL_SUBJECTS, draw_subject

SIGMA_RANGE = 8 / 255, 60 / 255
ERROR_FLOOR = 0.03  # Keeps nearly constant crops from dominating the mean PSNR.
MASKED_PIPELINES = {
    "inpaint": build_inpainting_stages,
    "scattered": build_scattered_inpainting_stages,
    "channels": build_channel_inpainting_stages,
    "demosaic": build_demosaicking_stages,
}
# The preset that contains each sequence of filters across planes
STACK_PRESETS = {"single fusion": "fast", "first fusion": "standard", "second fusion": "standard"}
# Inpainting has many similar stages, so consecutive ones are tied, in this many partitions.
N_INPAINTING_PARTITIONS = {"inpaint": 3, "scattered": 5}


def create_denoising_example(rng, clean, sigma, name, neighbours):
    """Return `clean` with noise of `sigma`, processed up to the non-local stages called `name`.

    The preceding stages are those of the preset in `STACK_PRESETS`, or else of `best`.
    """
    n_channels = clean.shape[1]
    value_ranges = np.array([[0.0, 1]] * n_channels)
    model = NoiseModel.from_sigma(value_ranges, sigma, is_colour=n_channels == 3)
    normalized = NormalizedStack.from_values(rng.normal(clean, sigma), model)
    stage_input = normalized.build_stage_input()
    target = (clean - normalized.offsets[:, None, None]) / normalized.scale
    preset = PRESETS[STACK_PRESETS.get(name, "best")]
    stages = preset.build_stages(
        resolve_dictionary("natural", n_channels), neighbours, CodingSettings()
    )
    first_fitted = load_nonlocal_stages(name, min(neighbours, MAX_MATCHING_RADIUS))[0]
    estimate = run_stages(stage_input, stages[: stages.index(first_fitted)])
    return Example(target, stage_input, estimate._replace(matches=None), ERROR_FLOOR)


def _fit_denoising_stages(rng, name, photographs, iteration_scale):
    """Return the non-local stages called `name`, fitted to images with Gaussian noise."""
    neighbours = DEFAULT_NEIGHBOURS if name in STACK_PRESETS else 0
    n_examples = int(iteration_scale * (33 if neighbours else 16)) + 2
    examples = []
    for index, sigma in enumerate(rng.permutation(np.geomspace(*SIGMA_RANGE, n_examples))):
        n_channels = 1 if index % 3 else 3
        if neighbours:
            simulate_stack = simulate_volume if index % 4 == 1 else simulate_video
            clean = simulate_stack(rng, 7, 48, n_channels, photographs)
        else:
            clean = draw_subject(rng, 112, n_channels, photographs, NATURAL_SUBJECTS)[None]
        examples.append(create_denoising_example(rng, clean, sigma, name, neighbours))
    stages = load_nonlocal_stages(name, min(neighbours, MAX_MATCHING_RADIUS))
    variables = []
    for stage in stages:
        attributes = ["feedback", "guide_feedback", "luma_noise_ridge", "luma_gain"]
        if stage.chroma_gain:
            attributes += ["chroma_noise_ridge", "chroma_gain", "luma_weight"]
        variables += [Variable(attribute, [stage.index]) for attribute in attributes]
    return fit_stages(examples, stages, variables)


def create_masked_example(rng, name, n_channels, photographs):
    """Return an image with missing values, processed up to the non-local stages called `name`."""
    stage_input, target, error_floor = simulate_missing_values(
        rng, name, 80, n_channels, photographs
    )
    stages = MASKED_PIPELINES[name](resolve_dictionary("natural", n_channels))
    estimate = run_stages(stage_input, stages[: stages.index(load_nonlocal_stages(name)[0])])
    return Example(target, stage_input, estimate, error_floor)


def _fit_masked_stages(rng, name, photographs, iteration_scale):
    """Return the non-local stages called `name`, fitted to images with missing values."""
    is_inpainting = name in N_INPAINTING_PARTITIONS
    examples = [
        create_masked_example(rng, name, 1 if is_inpainting and index % 3 else 3, photographs)
        for index in range(int(iteration_scale * 40) + 2)
    ]
    stages = load_nonlocal_stages(name)
    luma_attributes = ["momentum", "ridge_slope", "luma_ridge", "luma_gain"]
    chroma_attributes = ["chroma_ridge", "chroma_gain", "luma_weight"]
    if not is_inpainting:
        chroma_attributes += ["chroma_blur", "guide_blur", "crosstalk"]
    n_partitions = N_INPAINTING_PARTITIONS.get(name, len(stages))
    variables = []
    for indices in np.array_split(range(len(stages)), n_partitions):
        variables += [Variable(attribute, indices) for attribute in luma_attributes]
        if chroma_indices := [index for index in indices if stages[index].chroma_gain]:
            variables += [Variable(attribute, chroma_indices) for attribute in chroma_attributes]
    return fit_stages(examples, stages, variables)


def _serialize_stage(stage):
    """Return the JSON entry of `stage`: the values that are not defaults, to three digits."""
    entry = {"geometry": astuple(stage.geometry)[:5]}  # The caller chooses `plane_radius`.
    for field in fields(NonlocalFilterStage)[2:]:
        value = float(f"{getattr(stage, field.name):.3g}")
        if value != field.default:
            entry[field.name] = value
    return entry


def save_stages(name, stages):
    """Replace the entries called `name` in `PARAMETERS_PATH`, which has one line per stage."""
    table = json.loads(PARAMETERS_PATH.read_bytes())
    table[name] = [_serialize_stage(stage) for stage in stages]
    sections = []
    for key, entries in table.items():
        lines = ",\n".join("    " + json.dumps(entry, separators=(", ", ":")) for entry in entries)
        sections.append(f'  "{key}": [\n{lines}\n  ]')
    PARAMETERS_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n")
    load_nonlocal_stages.cache_clear()


def fit_nonlocal_stages(name, photographs, iteration_scale=1.0):
    """Fit and save the stages called `name`. `iteration_scale` scales the number of examples."""
    fit_function = _fit_masked_stages if name in MASKED_PIPELINES else _fit_denoising_stages
    save_stages(name, fit_function(np.random.default_rng(0), name, photographs, iteration_scale))
