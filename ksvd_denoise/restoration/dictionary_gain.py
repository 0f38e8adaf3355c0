"""Tests of whether other atoms fit an image better than the bundled ones, on held-out patches."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ksvd_denoise.arrays.filters import downsample
from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.dictionaries.builtin import get_builtin_dictionary
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.dictionaries.subject_rule import compute_min_reduction
from ksvd_denoise.patches.coding import CLASSIC_TOLERANCE_MARGIN, code_patches
from ksvd_denoise.patches.grid import sample_corners
from ksvd_denoise.restoration.subject_learning import (
    BLOCKS_PER_HELD_OUT,
    LearningPlan,
    choose_patch_size,
    create_spaces,
    is_held_out,
    learn_subject_dictionary,
    sample_detail_patches,
)
from ksvd_denoise.sparse.atoms import pack_atoms
from ksvd_denoise.sparse.ksvd import learn_dictionary
from ksvd_denoise.stages.base import StageInput, pad_for_stages
from ksvd_denoise.stages.sparse_coding import CodingSpace, pack_dictionary

MAX_BAND_RATIO = 2  # Set by hand. Demosaicking alone gives camera noise a higher ratio.

# The sizes of the screen, which has to fit in a few percent of the time of a small photograph. For
# each number of halvings of the sample, there is a number of training patches. Halving twice shows
# a large pattern that is too faint for a small patch.
SCREEN_PATCH_COUNTS = {0: 4000, 2: 600}
SCREEN_PATCHES_PER_ATOM = 20
N_SCREENED_PATCHES = 300
MIN_ERROR = 1e-6  # Keeps the ratio finite for a patch that an atom fits exactly.

# The sizes of the trial, which takes a tenth of the time of learning
TRIAL_PRODUCTS = 4e8
TRIAL_ITERATIONS = 3
MAX_TRIAL_PATCH_SIZE = 16  # For larger patches the sample is halved instead.

N_MEASURED_PATCHES = 2000
PIXELS_PER_MEASURED_ATOM = 16  # Each dictionary may use one atom for this many pixels of a patch.
MAX_MEASURED_ATOMS = 16


def has_flat_spectrum(sample: StageInput) -> bool:
    """Return whether the noise of `sample` is nearly white, as the measures of gain assume.

    Stripes and coarse grain repeat themselves too, so atoms that fit them would show a gain.
    """
    return bool((sample.spectrum.max(axis=1) <= MAX_BAND_RATIO * sample.spectrum.min(axis=1)).all())


def screen_samples(samples: Sequence[StageInput]) -> float:
    """Return a rough measure of how much `samples` repeat themselves, which is positive if they do.

    It is the mean log ratio of the luma errors that one atom leaves: a bundled one, and one from a
    single iteration of K-SVD.
    """
    bundled = get_builtin_dictionary("natural", "grey")
    lumas = list(map(_extract_luma, samples))
    rng, gains = np.random.default_rng(0), [-math.inf]
    for n_halvings, count in SCREEN_PATCH_COUNTS.items():
        spaces = create_spaces([_halve_sample(luma, n_halvings) for luma in lumas], 1)
        spaces = [space.resize_patches(bundled.patch_shape) for space in spaces]
        patches = sample_detail_patches(
            spaces, bundled.patch_shape, count, rng, n_attempts=2, holds_out=True
        )
        if not (n_atoms := len(patches) // SCREEN_PATCHES_PER_ATOM):
            continue
        learned = pack_atoms(learn_dictionary(patches, n_atoms, n_nonzero=1, n_iterations=1).atoms)
        log_ratios = []
        for space in spaces:
            corners = _sample_held_out(space, N_SCREENED_PATCHES / len(spaces), rng)
            corners = _select_detail(space, corners)
            bundled_errors, errors = (
                code_patches(space.extract_signals(corners, 0), atoms, 1).errors + MIN_ERROR
                for atoms in (pack_dictionary(bundled, False), learned)
            )
            log_ratios += np.log(bundled_errors / errors).tolist()
        gains += [float(np.mean(log_ratios))] if log_ratios else []
    return max(gains)


def run_trial(samples: Sequence[StageInput]) -> float:
    """Return the gain of a small learned dictionary, or -inf without enough detail."""
    n_channels = samples[0].values.shape[1]
    if not (size := choose_patch_size(create_spaces(samples, n_channels))):
        return -math.inf
    if size > MAX_TRIAL_PATCH_SIZE:
        size, samples = size // 2, [_halve_sample(sample, 1) for sample in samples]
    plan = LearningPlan((size, size), TRIAL_PRODUCTS, TRIAL_ITERATIONS)
    dictionary = learn_subject_dictionary(create_spaces(samples, n_channels), plan, holds_out=True)
    return _measure_gain(dictionary, samples) if dictionary else -math.inf


def measure_given_gain(dictionary: Dictionary, samples: Sequence[StageInput]) -> float:
    """Return the gain of `dictionary`. Large atoms are also tried at half size, as in a trial."""
    gain = _measure_gain(dictionary, samples)
    if min(dictionary.patch_shape) <= MAX_TRIAL_PATCH_SIZE:
        return gain
    patches = downsample(dictionary.patches)
    if not patches.any():
        return gain
    halved = replace(
        dictionary,
        atoms=patches.reshape(len(patches), -1),
        patch_shape=(patches.shape[2], patches.shape[3]),
    )
    return max(gain, _measure_gain(halved, [_halve_sample(sample, 1) for sample in samples]))


def _measure_gain(dictionary: Dictionary, samples: Sequence[StageInput]) -> float:
    """Return the mean log ratio of the bundled atoms' cost to that of `dictionary`.

    The cost is what OMP minimizes, per value: the squared error plus a penalty for each atom. Its
    logarithm is proportional to a description length, so it is comparable between patch sizes.
    A patch without detail counts as no gain.
    """
    dictionaries = get_builtin_dictionary("natural", dictionary.colour_space), dictionary
    height, width = np.max([candidate.patch_shape for candidate in dictionaries], axis=0).tolist()
    rng, log_ratios, n_positions = np.random.default_rng(0), [], 0
    for space in create_spaces(samples, dictionary.n_channels):
        space = space.resize_patches((height, width))
        corners = _sample_held_out(space, N_MEASURED_PATCHES / len(samples), rng)
        n_positions += len(corners)
        corners = _select_detail(space, corners)
        bundled_costs, costs = (_compute_costs(item, space, corners) for item in dictionaries)
        log_ratios += np.log(bundled_costs / costs).tolist()
    return math.fsum(log_ratios) / max(1, n_positions)


def _sample_held_out(space: CodingSpace, count: float, rng: np.random.Generator) -> IntArray:
    """Return the corners of about `count` random held-out patches."""
    n_candidates = math.ceil(BLOCKS_PER_HELD_OUT * count)
    corners = sample_corners(space.image.shape, space.patch_shape[1:], n_candidates, rng)
    return corners[is_held_out(corners)]


def _select_detail(space: CodingSpace, corners: IntArray) -> IntArray:
    """Return those of `corners` whose patches exceed their noise."""
    return corners[space.has_detail(space.extract_signals(corners, CLASSIC_TOLERANCE_MARGIN))]


def _compute_costs(dictionary: Dictionary, space: CodingSpace, corners: IntArray) -> FloatArray:
    """Return the cost per value of coding the centre of each patch of `space` at `corners`."""
    offsets = np.subtract(space.patch_shape, (1, *dictionary.patch_shape), dtype=np.int32) // 2
    signals = space.resize_patches(dictionary.patch_shape).extract_signals(corners + offsets, 0)
    n_pixels, penalty = math.prod(dictionary.patch_shape), compute_min_reduction(dictionary)
    max_atoms = min(max(1, round(n_pixels / PIXELS_PER_MEASURED_ATOM)), MAX_MEASURED_ATOMS)
    atoms = pack_dictionary(dictionary, False)
    coded = code_patches(signals, atoms, max_atoms, penalty * signals.variances)
    n_values = dictionary.n_channels * (n_pixels - 1)  # Each channel has lost its mean.
    costs = (coded.errors / signals.variances + penalty * coded.counts) / n_values
    # Noise bounds the cost from below, unless it is overestimated.
    return np.asarray(np.maximum(costs, space.noise_power / 4))


def _extract_luma(sample: StageInput) -> StageInput:
    """Return the first opponent channel of `sample`."""
    luma = sample.values.sum(axis=1, keepdims=True) / math.sqrt(sample.values.shape[1])
    return StageInput(luma, sample.mean_variance[:, None], sample.spectrum[:1])


def _halve_sample(sample: StageInput, n_halvings: int) -> StageInput:
    """Return `sample` scaled down `n_halvings` times, so that white noise keeps its variance."""
    for _ in range(n_halvings):
        variance = downsample(pad_for_stages(sample.variance))
        sample = StageInput(
            pad_for_stages(2 * downsample(sample.values)), variance, sample.spectrum
        )
    return sample
