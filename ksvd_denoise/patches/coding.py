"""Coding the patches of an image with OMP, and averaging their approximations."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, IntArray, Shape2D, Shape3D
from ksvd_denoise.patches.extraction import (
    PatchAccumulator,
    average_patch_estimates,
    extract_padded_patches,
    remove_means,
    scatter_patches,
)
from ksvd_denoise.patches.grid import split_patch_grid
from ksvd_denoise.sparse.atoms import PackedAtoms
from ksvd_denoise.sparse.omp import run_pursuit

BATCH_VALUES = 2**17  # Patch values coded at a time, so that they stay in the L2 cache.
CLASSIC_TOLERANCE_MARGIN = 1.82  # On 8×8 patches this is the (1.15 σ)² of Elad and Aharon (2006).


class PatchSignals(NamedTuple):
    """Patches as the input of a pursuit, in rows padded to a multiple of `LANE_COUNT`.

    Attributes
    ----------
    means : array of shape (n_patches, padded_length)
        The mean of each channel, repeated over its pixels.
    details : array of shape (n_patches, padded_length)
        The patches minus `means`, and 0 where a value is masked.
    valid_masks : array of shape (n_patches, padded_length), or None
        1 for the values that atoms are fitted to, and 0 for the others.
    tolerances : array of shape (n_patches,)
        The squared norm of the residual at which the pursuit stops.
    variances : array of shape (n_patches,)
        The noise variance of each value of a patch.
    """

    means: FloatArray
    details: FloatArray
    valid_masks: FloatArray | None
    tolerances: FloatArray
    variances: FloatArray


def extract_signals(
    image: FloatArray,
    corners: IntArray,
    patch_shape: Shape3D,
    variances: FloatArray,
    tolerance_margin: float,
) -> PatchSignals:
    """Return the patches of the stack `image` at `corners`, whose noise has these `variances`.

    A tolerance is the mean of the noise's squared norm plus `tolerance_margin` standard deviations
    of it.
    """
    means, details = (extract_padded_patches(image, corners, patch_shape) for _ in range(2))
    remove_means(details, image.shape[1], patch_shape)
    means -= details
    # A χ² variable has mean `length` and variance `2 * length`.
    length = image.shape[1] * math.prod(patch_shape)
    tolerances = variances * (length + tolerance_margin * (2 * length) ** 0.5)
    return PatchSignals(means, details, None, tolerances, variances)


class CodedPatches(NamedTuple):
    """The result of `code_patches`."""

    patches: FloatArray  # (n_patches, padded_length), the approximations with their means
    counts: FloatArray  # (n_patches,), the number of atoms in each
    errors: FloatArray  # (n_patches,), the squared norm of what the atoms leave


def code_patches(
    signals: PatchSignals,
    atoms: PackedAtoms,
    max_atoms: int | None,
    min_reductions: FloatArray | None = None,
) -> CodedPatches:
    """Approximate `signals`, which are overwritten, by OMP with up to `max_atoms` atoms.

    Coding stops at the tolerances of `signals` or, if `min_reductions` are given, before an atom
    that reduces a patch's squared error by less.
    """
    patches, residuals, valid_masks, tolerances, _ = signals
    patches += residuals
    codes = run_pursuit(
        residuals,
        atoms,
        max_steps=min(residuals.shape[1], max_atoms or residuals.shape[1]),
        tolerance=tolerances if min_reductions is None else 0.0,
        min_reduction=0.0 if min_reductions is None else min_reductions,
        valid_mask=valid_masks,
    )
    errors = np.einsum("ij,ij->i", residuals, residuals)
    if valid_masks is None:
        # A residual above its tolerance contains signal, so only a part of it is removed.
        unconverged = np.flatnonzero(errors > tolerances)
        scales = np.sqrt(tolerances[unconverged] / errors[unconverged])
        residuals[unconverged] *= scales[:, None]
    patches -= residuals
    return CodedPatches(patches, codes.counts.astype(np.float32), errors)


def average_approximations(
    approximate_patches: Callable[[IntArray], tuple[FloatArray, FloatArray]],
    stack_shape: tuple[int, ...],
    patch_shape: Shape3D,
    stride: int,
    offset: Shape2D = (0, 0),
) -> FloatArray:
    """Return the weighted average of the patches on the grid of `split_patch_grid`.

    `approximate_patches(corners)` returns the estimate and the weight of each patch.
    """
    batch_size = max(1, BATCH_VALUES // (stack_shape[1] * math.prod(patch_shape)))

    def scatter_chunk(chunk: IntArray, accumulator: PatchAccumulator) -> None:
        """Approximate the patches at the corners in `chunk`, and add them to `accumulator`."""
        for corners in np.array_split(chunk, -(-len(chunk) // batch_size)):
            scatter_patches(*approximate_patches(corners), corners, patch_shape, accumulator)

    chunks = split_patch_grid(stack_shape, patch_shape, stride, offset)
    return average_patch_estimates(scatter_chunk, chunks, stack_shape, patch_shape)
