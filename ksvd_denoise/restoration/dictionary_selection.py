"""Choosing between a given dictionary, the bundled one, and one learned from the image."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ksvd_denoise.arrays.stack import SAMPLE_PIXELS
from ksvd_denoise.dictionaries.builtin import (
    create_square_dct_dictionary,
    get_builtin_dictionary,
    is_builtin,
)
from ksvd_denoise.dictionaries.model import COLOUR_SPACES, Dictionary
from ksvd_denoise.options import DenoiseOptions, Mode, PresetName
from ksvd_denoise.progress import Progress
from ksvd_denoise.restoration.adaptation import adapt_dictionary
from ksvd_denoise.restoration.dictionary_gain import (
    has_flat_spectrum,
    measure_given_gain,
    run_trial,
    screen_samples,
)
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.subject_learning import (
    LearningPlan,
    choose_patch_size,
    create_spaces,
    learn_subject_dictionary,
)
from ksvd_denoise.stages.base import StageInput

type SampleBuilder = Callable[[int], Sequence[StageInput]]  # From a maximum number of pixels

SCREEN_PIXELS = 2**16
# From a run of `tools/fit_selection.py` that also learned on noise that is not white. Its optimum
# is broad: without those cases, it gives 0.02, 0, 0.06 and 0.017.
MIN_SCREEN_GAIN = 0.01
MIN_TRIAL_GAIN = 0.022
MIN_UNSCREENED_GAIN = 0.27
MIN_GIVEN_GAIN = 0.017
# About a second on two cores
LEARNING_PRODUCTS = 4e9
LEARNING_ITERATIONS = 4


class DictionaryChoice(NamedTuple):
    """The dictionary to denoise with, and how it came about."""

    dictionary: Dictionary
    mode: Mode = "fixed"
    rejection: str | None = None  # Why the given dictionary is not used


def choose_dictionary(
    options: DenoiseOptions, n_channels: int, build_samples: SampleBuilder, progress: Progress
) -> DictionaryChoice:
    """Return the dictionary for an image of 1 or 3 channels, as `options` request or leave open."""
    dictionary = resolve_requested_dictionary(options, n_channels)
    mode = options.effective_mode
    is_named_builtin = options.dictionary is not None and is_builtin(dictionary)
    if mode == "fixed" or not options.strength or (mode is None and is_named_builtin):
        return DictionaryChoice(dictionary)
    if mode is not None:
        return _apply_mode(dictionary, mode, options, build_samples, progress)

    rejection = None
    if not is_builtin(dictionary):
        samples = build_samples(SAMPLE_PIXELS)
        is_white = bool(samples) and has_flat_spectrum(samples[0])
        min_gain = MIN_GIVEN_GAIN if is_white else MIN_UNSCREENED_GAIN
        if not samples or measure_given_gain(dictionary, samples) >= min_gain:
            return DictionaryChoice(dictionary)
        rejection = "it does not fit this image clearly better than the bundled atoms"
    bundled = get_builtin_dictionary("natural", COLOUR_SPACES[n_channels])
    if options.preset != "fast" and _is_learning_worthwhile(options.preset, build_samples):
        choice = _apply_mode(bundled, "learn", options, build_samples, progress)
        return choice._replace(rejection=rejection)
    return DictionaryChoice(bundled, rejection=rejection)


def resolve_requested_dictionary(options: DenoiseOptions, n_channels: int) -> Dictionary:
    """Return the dictionary that `options` name, by default the bundled one."""
    if options.is_dct and (options.patch_size or options.atoms):
        return create_square_dct_dictionary(
            COLOUR_SPACES[n_channels], options.patch_size, options.atoms
        )
    return resolve_dictionary(options.dictionary, n_channels)


def _is_learning_worthwhile(preset: PresetName, build_samples: SampleBuilder) -> bool:
    """Return whether a trial of learning shows enough gain.

    If the quick screen finds no repetition, only "best" runs the trial, and needs a larger gain.
    """
    samples = build_samples(SCREEN_PIXELS)
    if not (samples and has_flat_spectrum(samples[0])):
        return False
    is_repetitive = screen_samples(samples) >= MIN_SCREEN_GAIN
    if not ((is_repetitive or preset == "best") and (samples := build_samples(SAMPLE_PIXELS))):
        return False
    return run_trial(samples) >= (MIN_TRIAL_GAIN if is_repetitive else MIN_UNSCREENED_GAIN)


def _apply_mode(
    dictionary: Dictionary,
    mode: Mode,
    options: DenoiseOptions,
    build_samples: SampleBuilder,
    progress: Progress,
) -> DictionaryChoice:
    """Return `dictionary` tuned or relearned, or as it is if the image has too little detail."""
    samples, result = build_samples(SAMPLE_PIXELS), None
    if mode == "tune" or options.preset == "classic":
        result = adapt_dictionary(dictionary, samples, mode, options, progress)
    elif samples:
        spaces = create_spaces(samples, dictionary.n_channels)
        # A dictionary that the user names sets the size of the new one.
        is_sized = options.dictionary is not None and options.mode is not None
        size = options.patch_size or (None if is_sized else choose_patch_size(spaces))
        plan = LearningPlan(
            (size, size) if size else dictionary.patch_shape,
            LEARNING_PRODUCTS,
            options.iterations or LEARNING_ITERATIONS,
            options.atoms or (len(dictionary.atoms) if is_sized else None),
            options.seed or 0,
        )
        result = learn_subject_dictionary(spaces, plan, progress)
    return DictionaryChoice(result, mode) if result else DictionaryChoice(dictionary)
