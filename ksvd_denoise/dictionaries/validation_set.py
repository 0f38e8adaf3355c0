"""Held-out tiles, and an estimate of the error with which a dictionary denoises them.

A tile y with noise of σ gets further known noise a n, and is denoised to f. By Stein's lemma,
(f − y)² + 2 σ² n (f − y) / a − σ² is an unbiased estimate of the squared error of f against the
clean tile. For a clean tile it is that error exactly.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import BoolArray, FloatArray, IntArray
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.dictionaries.patch_reservoir import MIN_CONTRAST
from ksvd_denoise.dictionaries.planes import (
    TILE_SIZE,
    TrainingPlane,
    measure_contrast,
    split_into_tiles,
)
from ksvd_denoise.dictionaries.subject_rule import (
    COST_EXPONENT,
    MAX_SUBJECT_ATOMS,
    compute_costs,
    compute_min_reduction,
)
from ksvd_denoise.patches.coding import (
    CLASSIC_TOLERANCE_MARGIN,
    average_approximations,
    code_patches,
    extract_signals,
)
from ksvd_denoise.sparse.atoms import pack_atoms

# The noise that clean images are tested at, relative to their standard deviation. It is about 25
# on a photograph of 0 to 255.
MODERATE_SIGMA = 0.45
# The added noise, relative to a noisy image's own. It raises the total by 12%. Less would make the
# estimate vary more.
ADDED_NOISE_RATIO = 0.5
MARGIN_FRACTION = 0.1  # The border of a tile is covered by fewer patches, and is not scored.
MIN_TILE_COUNT = 4
FULL_OVERLAP_SIZE = 16  # Larger patches are coded at a stride of 2.


class ValidationTile(NamedTuple):
    """A held-out tile. Arrays have shape (n_channels, height, width), in units of the total noise.

    The error of an estimate f is the mean of (f − `target`)² over `scored_mask`, plus a term that
    does not depend on f.
    """

    noisy: FloatArray
    target: FloatArray
    scored_mask: BoolArray


def hold_out_tiles(
    planes: Sequence[TrainingPlane], max_pixels: int, rng: np.random.Generator
) -> tuple[list[TrainingPlane], list[ValidationTile]]:
    """Return `planes` with NaN in the scored pixels, and tiles of about `max_pixels` in total.

    The tiles are drawn from the half that has the most contrast.
    """
    n_pixels = sum(plane.values[0].size for plane in planes)
    tile_size = min(TILE_SIZE, math.sqrt(n_pixels / MIN_TILE_COUNT), math.sqrt(max_pixels / 2))
    locations = [
        (index, window)
        for index, (values, _) in enumerate(planes)
        for window in split_into_tiles((values.shape[1], values.shape[2]), tile_size)
    ]
    lumas = [planes[index].values[0][window] for index, window in locations]
    # A narrow tile would limit the patch size for all.
    min_size = max((min(luma.shape) for luma in lumas), default=0) / 2
    contrasts = np.array([measure_contrast(luma) * (min(luma.shape) > min_size) for luma in lumas])
    eligible = np.argsort(-contrasts, kind="stable")[: np.count_nonzero(contrasts) // 2]

    training_planes, n_held_out = list(planes), 0
    tiles: list[ValidationTile] = []
    for location in rng.permutation(eligible):
        if n_held_out + lumas[location].size / 2 > max_pixels and tiles:
            break
        n_held_out += lumas[location].size
        index, window = locations[location]
        values, sigma = training_planes[index]
        tiles.append(_create_tile(values[:, *window], sigma, rng))
        values = values.copy()
        values[:, *window][tiles[-1].scored_mask] = np.nan
        training_planes[index] = TrainingPlane(values, sigma)
    return training_planes, tiles


def _create_tile(values: FloatArray, sigma: float, rng: np.random.Generator) -> ValidationTile:
    """Return the tile of `values`, which have noise of `sigma`, with known noise added."""
    valid_mask = np.isfinite(values).all(axis=0)
    means = values[:, valid_mask].mean(axis=1)[:, None, None] if valid_mask.any() else 0
    centred = np.where(valid_mask, values - means, 0)
    is_clean = sigma < MIN_CONTRAST
    added_sigma = MODERATE_SIGMA if is_clean else ADDED_NOISE_RATIO * sigma
    noise = rng.standard_normal(values.shape)
    total_sigma = math.hypot(sigma, added_sigma)
    scored_mask = np.zeros(values.shape, bool)
    margin = int(MARGIN_FRACTION * min(values.shape[1:]))
    inner = tuple(slice(margin, size - margin) for size in valid_mask.shape)
    scored_mask[:, *inner] = valid_mask[inner]
    # Completing the square in the module's formula gives this target.
    return ValidationTile(
        np.asarray((centred + added_sigma * noise) / total_sigma, np.float32),
        (centred - sigma**2 / added_sigma * noise) / total_sigma,
        scored_mask,
    )


def estimate_risk(dictionary: Dictionary, tiles: Sequence[ValidationTile]) -> float:
    """Return the total squared error of denoising `tiles`, plus a constant of the tiles."""
    errors = (_denoise_tile(dictionary, tile.noisy) - tile.target for tile in tiles)
    return sum(
        float(np.square(error[tile.scored_mask]).sum())
        for error, tile in zip(errors, tiles, strict=True)
    )


def _denoise_tile(dictionary: Dictionary, noisy: FloatArray) -> FloatArray:
    """Return the weighted average of the coded patches of `noisy`, whose noise variance is 1."""
    stack, patch_shape = noisy[None], (1, *dictionary.patch_shape)
    length, atoms = dictionary.atoms.shape[1], pack_atoms(dictionary.atoms)

    def approximate_patches(corners: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the estimate and the weight of each patch at `corners`."""
        variances = np.ones(len(corners), np.float32)
        signals = extract_signals(stack, corners, patch_shape, variances, CLASSIC_TOLERANCE_MARGIN)
        min_reductions = variances * compute_min_reduction(dictionary)
        patches, counts, errors = code_patches(signals, atoms, MAX_SUBJECT_ATOMS, min_reductions)
        return patches, compute_costs(counts, errors, length) ** -COST_EXPONENT

    stride = -(-max(patch_shape) // FULL_OVERLAP_SIZE)
    return np.asarray(
        average_approximations(approximate_patches, stack.shape, patch_shape, stride)[0]
    )
