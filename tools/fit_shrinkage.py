"""The training configurations of the shrinkage networks, which `tools.rebuild` runs."""

from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.stages.presets import build_scattered_inpainting_stages
from ksvd_denoise.stages.shrinkage.network import Architecture
from tools.shrinkage.examples import (
    MASKED_IMAGE_SIZE,
    create_denoising_examples,
    create_example,
    create_masked_examples,
)
from tools.shrinkage.subject_examples import create_subject_examples
from tools.shrinkage.training import TrainingConfig
from tools.simulate.missing_values import simulate_missing_values

_FIRST_SCALES = 0, 0, 1, 1, 2, 2, 2, 1, 1, 0, 0  # The scale of each step of the first network
_SUBJECT_SCALES = *_FIRST_SCALES, 0


def _configure_first(n_channels, n_iterations, learning_rate):
    """Return the configuration of the first network, whose steps all have the input as source."""
    architecture = Architecture(_FIRST_SCALES, [0] * len(_FIRST_SCALES))
    return TrainingConfig(
        "first", n_channels, architecture, n_iterations, learning_rate, create_denoising_examples
    )


def _configure_second(n_channels, n_iterations, parent_steps):
    """Return the configuration of the second network: the first, with some steps repeated.

    Two of its steps have the first network's result as their source.
    """
    scales = [_FIRST_SCALES[step] for step in parent_steps]
    sources = [int(step in (0, 2)) for step in parent_steps]
    return TrainingConfig(
        "second",
        n_channels,
        Architecture(scales, sources),
        n_iterations,
        learning_rate=0.003,
        create_examples=create_denoising_examples,
        parent="first",
        parent_steps=parent_steps,
    )


def _configure_third(second_config, n_iterations, width):
    """Return the configuration of the third network: the second, widened to `width`."""
    return second_config._replace(
        name="third",
        n_iterations=n_iterations,
        learning_rate=0.002,
        parent="second",
        parent_steps=tuple(range(len(second_config.architecture.scales))),
        width=width,
    )


def _configure_subject(name, n_channels, n_iterations, parent, parent_steps, sources):
    """Return the configuration of a network that refines an estimate over a subject's dictionary.

    In `sources`, 0 is the input, 1 the previous estimate and 2 the OMP estimate.
    """
    return TrainingConfig(
        name,
        n_channels,
        Architecture(_SUBJECT_SCALES, sources),
        n_iterations,
        learning_rate=0.003,
        create_examples=create_subject_examples,
        parent=parent,
        parent_steps=parent_steps,
        iterations_per_group=24,
        window_size=100,
    )


def _configure_subject_first(n_channels, n_iterations):
    """Return the configuration of the first subject network: the first, with a last step more."""
    parent_steps, sources = (*range(11), 10), (0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2)
    return _configure_subject(
        "subject_first", n_channels, n_iterations, "first", parent_steps, sources
    )


def _configure_subject_second(n_channels, n_iterations):
    """Return the configuration of the subject network that follows the non-local filter."""
    parent_steps, sources = tuple(range(12)), (1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2)
    return _configure_subject(
        "subject_second", n_channels, n_iterations, "subject_first", parent_steps, sources
    )


def _create_scattered_examples(rng, name, n_channels, photographs):
    """Return a list of one example for the last of `build_scattered_inpainting_stages`."""
    stage_input, target, error_floor = simulate_missing_values(
        rng, name, MASKED_IMAGE_SIZE, n_channels, photographs
    )
    stages = build_scattered_inpainting_stages(resolve_dictionary("natural", n_channels))
    return [create_example(stage_input, target[0], stages[:-1], error_floor)]


def _configure_scattered(n_iterations, parent_steps, scales):
    """Return the configuration of the inpainting network for scattered pixels."""
    return _configure_masked("scattered", 1, n_iterations, scales)._replace(
        architecture=Architecture(scales, [step % 2 for step in parent_steps]),
        create_examples=_create_scattered_examples,
        parent="inpaint",
        learning_rate=0.004,
        iterations_per_group=5,
        parent_steps=parent_steps,
    )


def _configure_masked(name, n_channels, n_iterations, scales):
    """Return the configuration of a network that fills in missing values.

    Its sources alternate between the interpolated input and the previous estimate.
    """
    return TrainingConfig(
        name,
        n_channels,
        Architecture(scales, [step % 2 for step in range(len(scales))]),
        n_iterations,
        learning_rate=0.005,
        create_examples=create_masked_examples,
        batch_size=4,
    )


_SECOND_GREY = _configure_second(1, 70_000, (0, 1, 1, 2, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 9, 10))
_SECOND_COLOUR = _configure_second(3, 26_000, (0, 1, 2, 3, 4, 5, 5, 6, 7, 7, 8, 9, 10))
TRAINING_CONFIGS = {
    "first grey": _configure_first(1, 25_000, learning_rate=0.005),
    "first colour": _configure_first(3, 17_000, learning_rate=0.004),
    "second grey": _SECOND_GREY,
    "second colour": _SECOND_COLOUR,
    "third grey": _configure_third(_SECOND_GREY, 11_000, width=(32, 96)),
    "third colour": _configure_third(_SECOND_COLOUR, 12_000, width=(48, 96)),
    "subject first grey": _configure_subject_first(1, 12_000),
    "subject first colour": _configure_subject_first(3, 11_000),
    "subject second grey": _configure_subject_second(1, 6_000),
    "subject second colour": _configure_subject_second(3, 3_500),
    "demosaic colour": _configure_masked("demosaic", 3, 36_000, (0, 0, 0, 1, 1, 0, 0, 0, 0, 0)),
    "inpaint grey": _configure_masked("inpaint", 1, 7_600, (0, 0, 1, 1, 0, 0, 0)),
    "scattered grey": _configure_scattered(
        7_000, (0, 1, 2, 3, 4, 5, 4, 5, 6), (0, 0, 1, 1, 0, 0, 0, 0, 0)
    ),
}
