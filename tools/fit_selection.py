"""Fit and print the constants that decide whether to learn a dictionary, and its patch size."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ksvd_denoise.dictionaries.builtin import get_builtin_dictionary
from ksvd_denoise.dictionaries.model import COLOUR_SPACES
from ksvd_denoise.restoration.dictionary_gain import (
    has_flat_spectrum,
    measure_given_gain,
    run_trial,
    screen_samples,
)
from ksvd_denoise.restoration.dictionary_selection import LEARNING_ITERATIONS, LEARNING_PRODUCTS
from ksvd_denoise.restoration.normalization import NormalizedStack
from ksvd_denoise.restoration.subject_learning import (
    MIN_PATCH_ENERGY,
    LearningPlan,
    choose_patch_size,
    create_spaces,
    learn_subject_dictionary,
)
from ksvd_denoise.stages.base import run_stages
from ksvd_denoise.stages.presets import PRESETS, CodingSettings
from tools.shrinkage.subject_examples import (
    LARGE_IMAGE_SIZE,
    SingleSubjectSampler,
    sample_simulator,
)
from tools.simulate import noises
from tools.simulate.repeating_subjects import create_subject
from tools.simulate.subjects import SCIENTIFIC_SUBJECTS, draw_photograph, draw_subject
from tools.simulate.truth import get_true_model

IMAGE_SIZE = 256
N_CASES = 420  # Half of them are ordinary images.
N_GIVEN_CASES = 120  # These also test a dictionary from another image.
N_SIZE_CASES = 60
ENERGIES = 100, 150, 220, 330
THRESHOLDS = np.arange(-0.04, 0.4, 0.005)
# The gain in dB that is worth the time of a trial, and that of learning
TRIAL_PRICE = 0.1
LEARNING_PRICE = 0.2
LOSS_WEIGHT = 3  # Making an image worse counts this many times as much as improving one.


class Case(NamedTuple):
    """Two noisy images of one subject, and the clean first one."""

    stage_input: object
    target: np.ndarray
    other_input: object


def simulate_case(rng, n_channels, photographs, is_ordinary):
    """Return a case of a repeating subject, or of two unrelated photographs or micrographs."""
    draw_rgb = create_subject(rng, photographs, 2 * LARGE_IMAGE_SIZE)
    if is_ordinary:
        weights = SCIENTIFIC_SUBJECTS | {draw_photograph: 150}
        draw_rgb = lambda size: draw_subject(rng, size, 3, photographs, weights)  # noqa: E731
    simulator, pairs = sample_simulator(rng, n_channels), []
    for _ in range(2):
        sample = noises.run_simulator(
            rng, simulator, SingleSubjectSampler(draw_rgb, IMAGE_SIZE, n_channels)
        )
        model, noise_free = get_true_model(sample)
        normalized = NormalizedStack.from_values(sample.noisy[None].astype(float), model)
        target = (noise_free - normalized.offsets[:, None, None]) / normalized.scale
        pairs.append((normalized.build_stage_input(), target))
    return Case(*pairs[0], pairs[1][0])


def learn_atoms(stage_input, min_energy=MIN_PATCH_ENERGY):
    """Return the dictionary that the default learns from `stage_input`, or None."""
    spaces = create_spaces([stage_input], stage_input.values.shape[1])
    if not (size := choose_patch_size(spaces, min_energy)):
        return None
    return learn_subject_dictionary(
        spaces, LearningPlan((size, size), LEARNING_PRODUCTS, LEARNING_ITERATIONS)
    )


def compute_psnr(case, dictionary=None):
    """Return the PSNR of `standard` on `case`, up to a constant. The default atoms are bundled."""
    dictionary = dictionary or get_builtin_dictionary("natural", COLOUR_SPACES[len(case.target)])
    stages = PRESETS["standard"].build_stages(dictionary, 0, CodingSettings())
    return -10 * np.log10(np.mean((run_stages(case.stage_input, stages).image - case.target) ** 2))


def measure_case(case, tests_given):
    """Return the screen's and the trial's gains, that of a user's atoms, and both gains in dB.

    A gain in dB is measured only if some threshold could accept the dictionary, and is else 0.
    """
    samples, compute_baseline = [case.stage_input], cache(partial(compute_psnr, case))
    screen_gain = screen_samples(samples) if has_flat_spectrum(case.stage_input) else -np.inf
    trial_gain = run_trial(samples) if screen_gain >= THRESHOLDS[0] else -np.inf
    learned = learn_atoms(case.stage_input) if trial_gain >= THRESHOLDS[0] else None
    given = learn_atoms(case.other_input) if tests_given else None
    given_gain = measure_given_gain(given, samples) if given else -np.inf
    psnr_gains = [
        compute_psnr(case, dictionary) - compute_baseline() if dictionary else 0
        for dictionary in (learned, given if given_gain >= THRESHOLDS[0] else None)
    ]
    return screen_gain, trial_gain, given_gain, *psnr_gains


def fit_threshold(statistics, utilities):
    """Return the median of the `THRESHOLDS` that nearly maximize the sum of `utilities`."""
    totals = np.array([utilities[statistics >= threshold].sum() for threshold in THRESHOLDS])
    return np.median(THRESHOLDS[totals >= totals.max() - 0.01 * abs(totals.max())])


def fit_thresholds(measurements):
    """Return the four minimum gains by name, from a `measure_case` of each case."""
    screens, trials, givens, *psnr_gains = np.transpose(measurements)
    learned_values, given_values = (np.where(g < 0, LOSS_WEIGHT * g, g) for g in psnr_gains)
    learned_values -= LEARNING_PRICE
    min_screen_gain = 0
    for _ in range(3):  # Each of the two thresholds depends on the other.
        min_trial_gain = fit_threshold(trials, (screens >= min_screen_gain) * learned_values)
        min_trial_gain = max(0, min_trial_gain)  # Atoms that fit worse are never learned.
        trial_values = (trials >= min_trial_gain) * learned_values - TRIAL_PRICE
        min_screen_gain = fit_threshold(screens, trial_values)
    return {
        "MIN_SCREEN_GAIN": min_screen_gain,
        "MIN_TRIAL_GAIN": min_trial_gain,
        "MIN_UNSCREENED_GAIN": fit_threshold(trials, (screens < min_screen_gain) * learned_values),
        "MIN_GIVEN_GAIN": fit_threshold(givens, given_values),
    }


def fit_patch_energy(cases, psnr_gains):
    """Return the one of `ENERGIES` with the least mean squared loss against each case's best.

    The square stresses the few subjects that have too many patterns for a larger patch.
    """
    scores = []
    for index in np.argsort(-psnr_gains)[:N_SIZE_CASES]:
        case = cases[index]
        spaces = create_spaces([case.stage_input], len(case.target))
        sizes = [choose_patch_size(spaces, energy) for energy in ENERGIES]
        psnrs = {
            size: compute_psnr(case, learn_atoms(case.stage_input, energy))
            for size, energy in dict(zip(sizes, ENERGIES, strict=True)).items()
        }
        scores.append([psnrs[size] for size in sizes])
    losses = np.max(scores, axis=1, keepdims=True) - scores
    return ENERGIES[np.mean(losses**2, axis=0).argmin()]


def fit_constants(photographs, iteration_scale=1.0, report=print):
    """Pass the five constants to `report`. `iteration_scale` multiplies the number of images."""
    cases = [
        simulate_case(
            np.random.default_rng([5, index]), 1 if index % 3 else 3, photographs, index % 2
        )
        for index in range(int(iteration_scale * N_CASES) + 2)
    ]
    measurements = np.array(
        [measure_case(case, index < N_GIVEN_CASES) for index, case in enumerate(cases)]
    )
    for name, value in fit_thresholds(measurements).items():
        report(f"{name} = {value:.3f}")

    report(f"MIN_PATCH_ENERGY = {fit_patch_energy(cases, measurements[:, 3])}")
