"""The choice of patch size, atom count and sparsity, by the denoising error on held-out tiles.

Each candidate is trained briefly. All have about the same number of values in their atoms, so they
cost the same to train and to denoise with: larger patches get fewer atoms.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.dictionaries.model import COLOUR_SPACES, Dictionary
from ksvd_denoise.dictionaries.patch_reservoir import sample_patches
from ksvd_denoise.dictionaries.planes import TrainingPlane
from ksvd_denoise.dictionaries.validation_set import estimate_risk, hold_out_tiles
from ksvd_denoise.kernels.simd import LANE_COUNT
from ksvd_denoise.progress import Progress, ignore_progress
from ksvd_denoise.sparse.ksvd import learn_dictionary

DEFAULT_BUDGET = 50_000_000_000  # Multiplications. They take about 2 s on one AVX2 core.
PATCH_SIZES = 4, 6, 8, 10, 12, 16, 24, 32
# In strong noise the error first rises with the patch size and then falls, so the descent starts
# from the best of these.
INITIAL_PATCH_SIZES = 6, 10, 16, 32
SPARSITIES = 1, 2, 3, 4, 6
INITIAL_SPARSITY = 2
MIN_ATOMS, MAX_SELECTED_ATOMS = LANE_COUNT, 1024

TYPICAL_CANDIDATE_COUNT = 11
# These only have to rank the candidates, so they are a fraction of those of a full training.
N_ITERATIONS = 3
MIN_PATCHES_PER_ATOM, MAX_PATCHES_PER_ATOM = 12, 100


class Candidate(NamedTuple):
    """The parameters of a dictionary."""

    patch_size: int
    n_atoms: int
    n_nonzero: int


class Selection(NamedTuple):
    """The best candidate, and its briefly trained atoms."""

    parameters: Candidate
    dictionary: Dictionary


def select_parameters(
    planes: Sequence[TrainingPlane],
    *,
    patch_size: int | None = None,
    n_atoms: int | None = None,
    n_nonzero: int | None = None,
    budget: int = DEFAULT_BUDGET,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Selection | None:
    """Return the parameters that denoise held-out tiles best, or None for too little detail.

    Parameters
    ----------
    planes : sequence of TrainingPlane
        Clean or noisy planes from `standardize_plane`, all grey or all in opponent colours.
    patch_size, n_atoms, n_nonzero : int, optional
        Values that are not to be chosen. Candidates have fewer than `n_atoms` if `budget` or the
        number of patches requires it.
    budget : int
        The approximate number of multiplications in correlating patches with atoms. The size of
        the dictionaries and the number of patches both grow with its square root.
    seed : int
        The seed for the held-out tiles, their noise and the training patches.
    progress : callable
        Called with the approximate fraction done.
    """
    search = _Search(planes, budget, seed, progress)
    if not search.tiles:
        return None

    def create_candidate(size: int) -> Candidate:
        """Return the candidate with patches of `size` and as many atoms as are affordable."""
        count = min(search.count_affordable_atoms(size), n_atoms or MAX_SELECTED_ATOMS)
        return Candidate(size, count, n_nonzero or INITIAL_SPARSITY)

    sizes = [patch_size] if patch_size else INITIAL_PATCH_SIZES
    best = search.find_best(map(create_candidate, sizes))
    if not search.get_dictionary(best):
        return None
    if not patch_size:
        best = search.descend(PATCH_SIZES, best.patch_size, create_candidate)
    if not n_nonzero:
        best = search.descend(SPARSITIES, best.n_nonzero, lambda n: best._replace(n_nonzero=n))
    if not n_atoms:
        counts = {best.n_atoms, search.count_affordable_atoms(best.patch_size, factor=2)}
        counts |= {_round_atom_count(best.n_atoms // 4**power) for power in range(1, 4)}
        best = search.descend(sorted(counts), best.n_atoms, lambda n: best._replace(n_atoms=n))
    dictionary = search.get_dictionary(best)
    assert dictionary  # A descent only moves to candidates of finite risk.
    return Selection(best._replace(n_atoms=n_atoms or best.n_atoms), dictionary)


def _round_atom_count(count: int) -> int:
    """Return `count` rounded down to whole SIMD vectors, within the range that is searched."""
    return min(max(count // LANE_COUNT * LANE_COUNT, MIN_ATOMS), MAX_SELECTED_ATOMS)


class _Search:
    """Trains and scores candidates, each only once."""

    def __init__(
        self, planes: Sequence[TrainingPlane], budget: int, seed: int, progress: Progress
    ) -> None:
        # A candidate codes this many patches over atoms that have as many values in total. Half of
        # the patches are for validation.
        self._size = math.isqrt(budget // TYPICAL_CANDIDATE_COUNT)
        rng = np.random.default_rng(seed)
        self._planes, self.tiles = hold_out_tiles(planes, self._size // 2, rng)
        self._seed, self._progress = seed, progress
        self._results: dict[Candidate, tuple[float, Dictionary | None]] = {}
        self._patches: dict[int, FloatArray] = {}

    def count_affordable_atoms(self, patch_size: int, factor: int = 1) -> int:
        """Return the atom count that `factor` times a candidate's budget and the patches allow."""
        n_supported = factor * len(self._get_patches(patch_size)) // MIN_PATCHES_PER_ATOM
        return _round_atom_count(
            min(factor * self._size // self._get_length(patch_size), n_supported)
        )

    def get_dictionary(self, candidate: Candidate) -> Dictionary | None:
        """Return the atoms of a scored `candidate`, or None if it could not be trained."""
        return self._results[candidate][1]

    def find_best(self, candidates: Iterable[Candidate]) -> Candidate:
        """Return the first of `candidates` that has the lowest risk."""
        return min(candidates, key=self._get_risk)

    def descend(
        self, values: Sequence[int], start: int, create_candidate: Callable[[int], Candidate]
    ) -> Candidate:
        """Return the candidate of the local minimum in the sorted `values` next to `start`."""
        index, best = values.index(start), create_candidate(start)
        for direction in 1, -1:
            while 0 <= index + direction < len(values):
                neighbour = create_candidate(values[index + direction])
                if not self._get_risk(neighbour) < self._get_risk(best):
                    break
                index, best = index + direction, neighbour
        return best

    def _get_length(self, patch_size: int) -> int:
        """Return the number of values in a patch."""
        return len(self._planes[0].values) * patch_size**2

    def _get_patches(self, patch_size: int) -> FloatArray:
        """Return the training patches of `patch_size`, in random order."""
        if patch_size not in self._patches:
            n_atoms = _round_atom_count(self._size // self._get_length(patch_size))
            count = min(self._size // 2 // N_ITERATIONS, MAX_PATCHES_PER_ATOM * n_atoms)
            rng = np.random.default_rng(self._seed)
            self._patches[patch_size] = sample_patches(self._planes, (patch_size,) * 2, count, rng)
        return self._patches[patch_size]

    def _get_risk(self, candidate: Candidate) -> float:
        """Return the estimated denoising error of `candidate`, or infinity if it has no atoms."""
        if candidate not in self._results:
            dictionary = self._train_candidate(candidate)
            risk = estimate_risk(dictionary, self.tiles) if dictionary else math.inf
            self._results[candidate] = risk, dictionary
            self._progress(min(1, len(self._results) / TYPICAL_CANDIDATE_COUNT))
        return self._results[candidate][0]

    def _train_candidate(self, candidate: Candidate) -> Dictionary | None:
        """Return the briefly trained atoms, or None if the patches are too few or too large."""
        size, n_atoms, n_nonzero = candidate
        patches = self._get_patches(size)
        if len(patches) < n_atoms or any(size > min(tile.noisy.shape[1:]) for tile in self.tiles):
            return None
        learned = learn_dictionary(
            patches, n_atoms, n_nonzero=n_nonzero, n_iterations=N_ITERATIONS, seed=self._seed
        )
        colour_space = COLOUR_SPACES[len(self._planes[0].values)]
        return Dictionary(learned.atoms, (size, size), colour_space, {"n_nonzero": n_nonzero})
