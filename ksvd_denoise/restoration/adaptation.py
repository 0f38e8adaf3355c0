"""Adapting a dictionary to an image, by K-SVD on the image's own patches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ksvd_denoise.arrays.colour import convert_to_opponent
from ksvd_denoise.dictionaries.builtin import create_dct_dictionary
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.dictionaries.patch_reservoir import MAX_SAMPLE_VALUES
from ksvd_denoise.dictionaries.training import describe_iterations
from ksvd_denoise.options import DenoiseOptions, Mode
from ksvd_denoise.patches.coding import CLASSIC_TOLERANCE_MARGIN
from ksvd_denoise.patches.grid import sample_corners
from ksvd_denoise.progress import Progress, ignore_progress
from ksvd_denoise.sparse.ksvd import learn_dictionary
from ksvd_denoise.stages.base import StageInput
from ksvd_denoise.stages.presets import MASKED_SPARSITY
from ksvd_denoise.stages.sparse_coding import CodingSpace, convert_gain_to_margin, get_rgb_atoms

# Numbers of patches and iterations. "learn" has enough for `classic` to reach the published
# figures, and "tune" a third of each.
TRAINING_SIZES: dict[Mode, tuple[int, int]] = {"tune": (40_000, 5), "learn": (120_000, 15)}
MIN_PATCHES_PER_ATOM = 2


def adapt_dictionary(
    dictionary: Dictionary,
    stage_inputs: Sequence[StageInput],
    mode: Mode,
    options: DenoiseOptions,
    progress: Progress = ignore_progress,
) -> Dictionary | None:
    """Return `dictionary` tuned or relearned on `stage_inputs`, or None if they have no detail.

    Patches are coded down to their noise, and on their valid values if some are missing. `options`
    supplies any K-SVD parameters that the user has set.
    """
    if not stage_inputs:
        return None
    if mode == "learn":
        size = options.patch_size
        dictionary = create_dct_dictionary(
            (size, size) if size else dictionary.patch_shape,
            dictionary.colour_space,
            options.atoms or len(dictionary.atoms),
        )
    patch_shape, (n_atoms, atom_length) = dictionary.patch_shape, dictionary.atoms.shape
    n_patches, n_iterations = TRAINING_SIZES[mode]
    n_patches = min(n_patches, MAX_SAMPLE_VALUES // atom_length)
    margin = CLASSIC_TOLERANCE_MARGIN
    if options.error_gain is not None:
        margin = convert_gain_to_margin(options.error_gain, atom_length)

    rng, n_per_input = np.random.default_rng(options.seed or 0), -(-n_patches // len(stage_inputs))
    batches, missing_masks = [], []
    for stage_input in stage_inputs:
        space = CodingSpace.from_input(stage_input, dictionary.n_channels, patch_shape)
        corners = sample_corners(space.image.shape, patch_shape, n_per_input, rng)
        signals = space.extract_signals(corners, margin)
        # Patches within their tolerance need no atom. The others are scaled to a tolerance of 1.
        needs_atoms = space.has_detail(signals)
        scales = np.sqrt(signals.tolerances[needs_atoms, None]).clip(1e-6)
        batches.append(signals.details[needs_atoms, :atom_length] / scales)
        if signals.valid_masks is not None:
            missing_masks.append(signals.valid_masks[needs_atoms, :atom_length] == 0)
    patches = np.concatenate(batches)
    if len(patches) < MIN_PATCHES_PER_ATOM * n_atoms:
        return None

    is_masked = bool(missing_masks)  # A mask applies to RGB values, not to opponent channels.
    learned = learn_dictionary(
        patches,
        n_atoms,
        n_nonzero=options.sparsity
        or (MASKED_SPARSITY // 2 if is_masked else max(1, atom_length // 4)),
        tolerance=1,
        n_iterations=options.iterations or n_iterations,
        initial_atoms=get_rgb_atoms(dictionary) if is_masked else dictionary.atoms,
        mask=np.concatenate(missing_masks) if is_masked else None,
        progress=progress,
    )
    atoms = learned.atoms
    if is_masked:
        atoms = convert_to_opponent(atoms.reshape(dictionary.patches.shape))
    training = {"mode": mode, **describe_iterations(patches, learned)}
    return replace(dictionary, atoms=atoms.reshape(n_atoms, atom_length), training=training)
