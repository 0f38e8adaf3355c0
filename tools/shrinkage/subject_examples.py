"""Training examples for the subject networks, from dictionaries of every quality."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.subject_learning import (
    PATCH_SIZES,
    LearningPlan,
    choose_patch_size,
    create_spaces,
    learn_subject_dictionary,
)
from ksvd_denoise.stages.nonlocal_filter import load_nonlocal_stages
from ksvd_denoise.stages.shrinkage.stage import ShrinkageStage
from ksvd_denoise.stages.subject_coding import SubjectCodingStage
from tools.shrinkage.examples import (
    DENOISING_IMAGE_SIZE,
    NOISE_WEIGHTS,
    create_example,
    prepare_denoising_input,
)
from tools.simulate import instruments, noises
from tools.simulate.repeating_subjects import create_subject
from tools.simulate.subjects import compute_luma, sample_key, sample_log_uniform

LARGE_IMAGE_SIZE = 384  # Fits the larger image that the camera simulator draws to scale down.
IMAGES_PER_SUBJECT = 3
FAINT_FRACTION = 0.25  # Of the subjects. They need large patches, and a large image to learn from.
FAINT_SNR_RANGE = 0.25, 1.3
PRODUCTS_RANGE = 3e8, 1.5e9  # As in `LearningPlan`
PATCH_ENERGY_RANGE = 60, 350  # As in `choose_patch_size`
# These simulators draw their own subjects.
_SELF_CONTAINED = (
    noises.simulate_star_field,
    noises.simulate_bright_spots,
    noises.simulate_night_sky,
)


@dataclass(frozen=True)
class SingleSubjectSampler:
    """A `SubjectSampler` that always draws the same subject."""

    draw_rgb: object
    size: int
    n_channels: int

    def draw_image(self, _subject_weights, size=None, n_channels=None):
        """Return a new clean image of the subject."""
        rgb = self.draw_rgb(size or self.size)
        return np.float32(rgb if (n_channels or self.n_channels) == 3 else compute_luma(rgb)[None])


def sample_simulator(rng, n_channels):
    """Return a noise simulator that can be applied to any subject."""
    weights = {instruments.simulate_wide_range: 14} | NOISE_WEIGHTS[n_channels]
    return sample_key(rng, {key: weights[key] for key in weights if key not in _SELF_CONTAINED})


def simulate_faint_subject(snr, rng, subjects, _size):
    """Simulate white noise that is `1 / snr` times the standard deviation of the subject."""
    clean = subjects.draw_image(None)
    sigma = max(float(clean.std(axis=(1, 2)).mean()), 0.01) / snr
    return noises.NoisySample(
        clean, rng.normal(clean, sigma), lambda levels: sigma**2 + 0 * levels, is_white=True
    )


def create_subject_examples(rng, name, n_channels, photographs):
    """Return examples for the network `name` that share one dictionary.

    It is learned from one noisy or clean image, which is usually the first example. The others are
    further images of that subject, as for a user's dictionary, or occasionally of an unrelated one.
    """
    draw_rgb = create_subject(rng, photographs, LARGE_IMAGE_SIZE)
    faint_simulator = None
    if rng.random() < FAINT_FRACTION:
        faint_simulator = partial(simulate_faint_subject, sample_log_uniform(rng, *FAINT_SNR_RANGE))

    def simulate_input(size):
        """Return `prepare_denoising_input` of a new image of the subject."""
        simulator = faint_simulator or sample_simulator(rng, n_channels)
        sample = noises.run_simulator(
            rng, simulator, SingleSubjectSampler(draw_rgb, size, n_channels)
        )
        return prepare_denoising_input(rng, sample)

    inputs = [simulate_input(DENOISING_IMAGE_SIZE) for _ in range(IMAGES_PER_SUBJECT)]
    stage_input, target, _ = inputs[0]
    if faint_simulator and rng.random() < 0.7:
        stage_input, target, _ = simulate_input(LARGE_IMAGE_SIZE)
    dictionary = _learn_random_dictionary(rng, stage_input, target)
    if rng.random() < 0.1:
        draw_rgb = create_subject(rng, photographs, LARGE_IMAGE_SIZE)
        inputs[-1] = simulate_input(DENOISING_IMAGE_SIZE)

    examples = []
    for stage_input, target, error_floor in inputs:
        stride = sample_key(rng, {1: 7, 2: 2.5, 3: 0.5}) + dictionary.patch_shape[0] // 24
        stages = [SubjectCodingStage(dictionary, stride)]
        if name == "subject_second":
            stages += [ShrinkageStage("subject_first"), *load_nonlocal_stages("standard")]
        floor = error_floor / 4 if faint_simulator else error_floor  # Their errors are far smaller.
        examples.append(create_example(stage_input, target, stages, floor))
    return examples


def _learn_random_dictionary(rng, stage_input, target):
    """Return a dictionary of random size, learned from `stage_input` or from its clean `target`."""
    n_channels = stage_input.values.shape[1] if rng.random() < 0.9 else 1
    spaces = create_spaces([stage_input], n_channels)
    size = choose_patch_size(spaces, sample_log_uniform(rng, *PATCH_ENERGY_RANGE))
    if not size or rng.random() < 0.15:
        size = int(rng.choice(PATCH_SIZES[:-2]))
    if rng.random() < 0.2:
        # With less variance, all patches of the clean image count as having detail.
        values, variance = np.float32(target)[None], stage_input.variance / 100
        spaces = create_spaces([replace(stage_input, values=values, variance=variance)], n_channels)
    plan = LearningPlan((size, size), sample_log_uniform(rng, *PRODUCTS_RANGE), n_iterations=4)
    return learn_subject_dictionary(spaces, plan) or resolve_dictionary("natural", n_channels)
