"""Learning the atoms of a noisy image's own subject, within a fixed amount of work."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import BoolArray, FloatArray, IntArray, Shape2D
from ksvd_denoise.dictionaries.model import COLOUR_SPACES, Dictionary
from ksvd_denoise.dictionaries.patch_reservoir import MAX_SAMPLE_VALUES
from ksvd_denoise.dictionaries.training import describe_iterations
from ksvd_denoise.kernels.simd import LANE_COUNT
from ksvd_denoise.patches.coding import CLASSIC_TOLERANCE_MARGIN
from ksvd_denoise.patches.grid import sample_corners
from ksvd_denoise.progress import Progress, ignore_progress
from ksvd_denoise.sparse.ksvd import learn_dictionary
from ksvd_denoise.stages.base import StageInput
from ksvd_denoise.stages.sparse_coding import CodingSpace

PATCH_SIZES = 6, 7, 8, 10, 12, 16, 24, 32
# A patch should be as small as possible, so that few atoms cover all that it can show. It must
# however hold this much detail, in noise variances, for OMP to tell those atoms apart.
# `tools/fit_selection.py` fits it.
MIN_PATCH_ENERGY = 150
N_PROBE_PATCHES = 400  # For measuring that detail
MIN_DETAIL_FRACTION = 0.02  # Of the probed patches. With fewer, the image counts as featureless.
# An atom is a mean of noisy patches. It gets at least this many, and more if it has more values.
MIN_PATCHES_PER_ATOM = 30
PATCHES_PER_ATOM_VALUE = 0.5
TRAINING_SPARSITY = 2
# Blocks of patch corners are held out, so that few held-out patches overlap a training patch.
BLOCK_SIZE = 32
BLOCKS_PER_HELD_OUT = 5


class LearningPlan(NamedTuple):
    """The size of the dictionary to learn, and the work to spend on it."""

    patch_shape: Shape2D
    n_products: float  # Multiplications per iteration, from which `n_atoms` follows by default
    n_iterations: int
    n_atoms: int | None = None
    seed: int = 0


def create_spaces(samples: Sequence[StageInput], n_channels: int) -> list[CodingSpace]:
    """Return `samples` converted for atoms of `n_channels` channels and a size yet to be chosen."""
    return [CodingSpace.from_input(sample, n_channels, (1, 1)) for sample in samples]


def choose_patch_size(
    spaces: Sequence[CodingSpace], min_energy: float = MIN_PATCH_ENERGY
) -> int | None:
    """Return the smallest size at which the typical patch with detail has `min_energy`.

    It is the largest size that fits if none has, and None if there is no detail.
    """
    max_size = min(min(space.image.shape[2:]) for space in spaces) // 4
    sizes = [size for size in PATCH_SIZES if size <= max_size]

    @cache
    def measure_energy(size: int) -> float:
        """Return the median detail of the patches that have any, or -inf if too few have."""
        rng = np.random.default_rng(0)
        patches = sample_detail_patches(spaces, (size, size), N_PROBE_PATCHES, rng, n_attempts=1)
        if len(patches) < MIN_DETAIL_FRACTION * N_PROBE_PATCHES:
            return -math.inf
        noise_energy = patches.shape[1] * spaces[0].noise_power
        return float(np.median(np.vecdot(patches, patches)) - noise_energy)

    size = sizes[bisect_left(sizes, min_energy, hi=len(sizes) - 1, key=measure_energy)]
    return size if measure_energy(size) > -math.inf else None


def learn_subject_dictionary(
    spaces: Sequence[CodingSpace],
    plan: LearningPlan,
    progress: Progress = ignore_progress,
    *,
    holds_out: bool = False,
) -> Dictionary | None:
    """Return atoms learned from the patches of `spaces`, or None if too few have detail.

    If `holds_out`, the patches for which `is_held_out` is true are not used.
    """
    n_channels = spaces[0].image.shape[1]
    length = n_channels * math.prod(plan.patch_shape)
    patches_per_atom = max(MIN_PATCHES_PER_ATOM, PATCHES_PER_ATOM_VALUE * length)
    max_atoms = plan.n_atoms or max(
        LANE_COUNT, (plan.n_products / length / patches_per_atom) ** 0.5
    )
    n_patches = max(plan.n_products / length / max_atoms, MIN_PATCHES_PER_ATOM * max_atoms)
    n_patches = int(min(n_patches, MAX_SAMPLE_VALUES / length))
    rng = np.random.default_rng(plan.seed)
    patches = sample_detail_patches(spaces, plan.patch_shape, n_patches, rng, holds_out=holds_out)

    n_supported = max(
        len(patches) / patches_per_atom, min(len(patches) / MIN_PATCHES_PER_ATOM, LANE_COUNT)
    )
    n_atoms = plan.n_atoms or int(min(max_atoms, n_supported)) // LANE_COUNT * LANE_COUNT
    if not 0 < n_atoms <= len(patches):
        return None
    learned = learn_dictionary(
        patches,
        n_atoms,
        n_nonzero=TRAINING_SPARSITY,
        n_iterations=plan.n_iterations,
        seed=plan.seed,
        progress=progress,
    )
    training = {"mode": "learn", **describe_iterations(patches, learned)}
    return Dictionary(learned.atoms, plan.patch_shape, COLOUR_SPACES[n_channels], training)


def sample_detail_patches(
    spaces: Sequence[CodingSpace],
    patch_shape: Shape2D,
    max_count: int,
    rng: np.random.Generator,
    *,
    n_attempts: int = 3,
    holds_out: bool = False,
) -> FloatArray:
    """Return up to `max_count` random patches that exceed their noise, in units of its sigma.

    Up to `n_attempts` times as many are examined. Their means are removed.
    """
    batches, count_per_space = [], -(-max_count // len(spaces))
    for space in spaces:
        space = space.resize_patches(patch_shape)
        length = space.image.shape[1] * math.prod(patch_shape)
        corners = sample_corners(space.image.shape, patch_shape, n_attempts * count_per_space, rng)
        corners = rng.permutation(corners[~is_held_out(corners)] if holds_out else corners)
        n_missing = count_per_space
        for start in range(0, len(corners), count_per_space):
            signals = space.extract_signals(
                corners[start : start + count_per_space], CLASSIC_TOLERANCE_MARGIN
            )
            rows = np.flatnonzero(space.has_detail(signals))[:n_missing]
            batches.append(signals.details[rows, :length] / np.sqrt(signals.variances[rows, None]))
            if not (n_missing := n_missing - len(rows)):
                break
    return np.concatenate(batches) if batches else np.empty((0, 0), np.float32)


def is_held_out(corners: IntArray) -> BoolArray:
    """Return whether each of `corners` lies in a block that is reserved for testing."""
    block_rows, block_columns = (corners[:, 1:] // BLOCK_SIZE).T
    return np.asarray((2 * block_rows + block_columns) % BLOCKS_PER_HELD_OUT == 1)
