"""`train_dictionary`: K-SVD on patches sampled from any number of images."""

from collections.abc import Iterable
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from ksvd_denoise.arrays.colour import convert_to_opponent
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.dictionaries.patch_reservoir import PatchReservoir
from ksvd_denoise.dictionaries.planes import PlaneReservoir, TrainingPlane, standardize_plane
from ksvd_denoise.dictionaries.selection import (
    INITIAL_SPARSITY,
    MIN_ATOMS,
    MIN_PATCHES_PER_ATOM,
    Candidate,
    select_parameters,
)
from ksvd_denoise.errors import InputError, OptionError
from ksvd_denoise.noise.bands import PATCH_SCALE_BANDS
from ksvd_denoise.noise.estimation import estimate_noise_model
from ksvd_denoise.options import MAX_ATOMS, MAX_PATCH_SIZE, AtomUpdate, Pursuit
from ksvd_denoise.progress import Progress, ignore_progress, scale_progress
from ksvd_denoise.sparse.ksvd import LearnedDictionary, learn_dictionary
from ksvd_denoise.validation import check_choice, check_integer, check_non_negative

# For images that have too little detail to hold any of it out
SMALL_IMAGE_PARAMETERS = Candidate(patch_size=6, n_atoms=MIN_ATOMS, n_nonzero=INITIAL_SPARSITY)
_SELECTION_FRACTION = 0.4  # Of the reported progress


def train_dictionary(
    images: Iterable[ArrayLike],
    *,
    colour: bool | None = None,
    n_atoms: int | None = None,
    patch_size: int | None = None,
    n_iterations: int = 20,
    n_patches: int = 120_000,
    n_nonzero: int | None = None,
    error_gain: float | None = None,
    sigma: float | None = None,
    pursuit: Pursuit = "omp",
    update: AtomUpdate = "approximate",
    initial: Dictionary | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Dictionary:
    """Learn a dictionary from clean or noisy images. Memory does not grow with their number.

    Each of `patch_size`, `n_atoms` and `n_nonzero` that is not given is chosen so that it denoises
    held-out parts of the images best. Clean images are tested with moderate noise added.

    Parameters
    ----------
    images : iterable of (height, width) or (height, width, 3) arrays
        They are read once, one at a time. Their value ranges may differ.
    colour : bool, optional
        Learn colour or grey atoms. The default is that of `initial`, or else of the first image.
    n_atoms : int, optional
        The number of atoms, up to 4,096. The default is that of `initial`, or else it is chosen
        from 16 to 1,024.
    patch_size : int, optional
        The height and width of a patch, from 2 to 32. The default is that of `initial`, or else it
        is chosen from 4 to 32.
    n_iterations : int
        The maximum number of K-SVD iterations.
    n_patches : int
        The number of patches to sample from all images together. It is reduced if they would hold
        more than 2**25 values.
    n_nonzero : int, optional
        The number of atoms per patch, by default chosen from 1 to 6. With `error_gain` it is their
        maximum number, by default a quarter of the values in a patch.
    error_gain : float, optional
        Code each patch only until its RMS error is `error_gain * sigma`, as Elad and Aharon (2006)
        do with 1.15.
    sigma : float, optional
        The noise of the images in their own units, or 0 for clean ones. Patches that hold only
        noise are skipped. By default it is estimated in each image.
    pursuit : {"omp", "mp", "bp"}
        Orthogonal matching pursuit, matching pursuit or basis pursuit.
    update : {"approximate", "exact"}
        Update each atom by one power iteration, or by the singular value decomposition.
    initial : Dictionary, optional
        Continue from these atoms.
    seed : int
        The seed for sampling the patches and the initial atoms.
    progress : callable, optional
        Called with the fraction done.

    Returns
    -------
    Dictionary
        `training["errors"]` has the RMS residual after each iteration, as a fraction of the RMS of
        the patches, and `training["atoms_per_patch"]` has the mean number of atoms in a code.
        `training["n_nonzero"]` is the given or chosen `n_nonzero`.
    """
    check_integer("n_patches", n_patches)
    check_integer("n_iterations", n_iterations, minimum=0)
    check_integer("seed", seed, minimum=0)
    check_choice("pursuit", pursuit, get_args(Pursuit))
    check_choice("update", update, get_args(AtomUpdate))
    if sigma is not None:
        check_non_negative("sigma", sigma)
    if error_gain is not None:
        check_non_negative("error_gain", error_gain)
        if not error_gain or sigma == 0:
            raise OptionError(
                f"error_gain and sigma must be positive, got {error_gain=} and {sigma=}"
            )
    if n_nonzero is not None:
        check_integer("n_nonzero", n_nonzero)
    if n_atoms is not None:
        check_integer("n_atoms", n_atoms, maximum=MAX_ATOMS)
    if patch_size is not None:
        check_integer("patch_size", patch_size, minimum=2, maximum=MAX_PATCH_SIZE)
    if isinstance(images, np.ndarray) and (images.ndim < 3 or images.shape[2:] == (3,)):
        raise InputError(
            f"images must be a sequence, got one image of shape {images.shape}; pass a list"
        )
    if initial is not None:
        _check_matches_initial(initial, colour, n_atoms, patch_size)
        colour, n_atoms = initial.n_channels == 3, len(initial.atoms)

    patch_shape = initial.patch_shape if initial else patch_size and (patch_size, patch_size)
    needs_selection = not (patch_shape and n_atoms and (n_nonzero or error_gain))
    patch_reservoir = PatchReservoir(
        n_patches, np.random.default_rng(seed), noise_units=bool(error_gain)
    )
    plane_reservoir, n_images = PlaneReservoir(np.random.default_rng(seed)), 0
    for image in images:
        n_images += 1
        stack = _read_training_plane(image)
        colour = stack.n_channels == 3 if colour is None else colour
        plane = _convert_plane(stack, sigma, 3 if colour else 1)
        if needs_selection:
            plane_reservoir.add_plane(plane)
        if patch_shape:  # Patches of whole images are more varied than those of sampled tiles.
            patch_reservoir.add_plane(plane, patch_shape)
    if not n_images:
        raise InputError("images is empty, expected at least one image")

    planes, selection = plane_reservoir.planes, None
    if needs_selection:
        selection = select_parameters(
            planes,
            patch_size=max(patch_shape) if patch_shape else None,
            n_atoms=n_atoms,
            n_nonzero=INITIAL_SPARSITY if error_gain else n_nonzero,
            seed=seed,
            progress=scale_progress(progress, 0, _SELECTION_FRACTION),
        )
        progress = scale_progress(progress, _SELECTION_FRACTION, 1)
    selected = selection.parameters if selection else SMALL_IMAGE_PARAMETERS
    if not patch_shape:
        patch_shape = selected.patch_size, selected.patch_size
        for plane in planes:
            patch_reservoir.add_plane(plane, patch_shape, len(planes))
    patches = patch_reservoir.get_patches()
    n_atoms = n_atoms or min(selected.n_atoms, max(len(patches) // MIN_PATCHES_PER_ATOM, MIN_ATOMS))
    if len(patches) < n_atoms:
        raise InputError(f"only {len(patches)} patches have detail, too few for n_atoms={n_atoms}")

    length = patches.shape[1]
    n_nonzero = n_nonzero or (length // 4 if error_gain else selected.n_nonzero)
    learned = learn_dictionary(
        patches,
        n_atoms,
        n_nonzero=n_nonzero,
        tolerance=error_gain and length * error_gain**2,
        n_iterations=n_iterations,
        seed=seed,
        initial_atoms=initial.atoms if initial else None,
        pursuit=pursuit,
        update=update,
        progress=progress,
    )
    training = {
        "n_images": n_images,
        "n_nonzero": int(n_nonzero),
        "error_gain": error_gain and float(error_gain),
        "pursuit": pursuit,
        "update": update,
        "seed": int(seed),
        "continued": initial is not None,
        **describe_iterations(patches, learned),
    }
    return Dictionary(learned.atoms, patch_shape, "opponent" if colour else "grey", training)


def describe_iterations(patches: FloatArray, learned: LearnedDictionary) -> dict[str, Any]:
    """Return the statistics for `Dictionary.training`. Errors are relative to the patches' RMS."""
    patch_rms = np.sqrt(np.vecdot(patches, patches).mean(dtype=np.float64) / patches.shape[1])
    return {
        "n_patches": len(patches),
        "n_iterations": len(learned.errors),
        "errors": (learned.errors / patch_rms).tolist(),
        "atoms_per_patch": learned.atoms_per_signal.tolist(),
    }


def _check_matches_initial(
    initial: Dictionary, colour: bool | None, n_atoms: int | None, patch_size: int | None
) -> None:
    """Raise `InputError` for an option that contradicts the dictionary to continue from."""
    height, width = initial.patch_shape
    conflicts = {
        f"colour={colour}": colour not in (None, initial.n_channels == 3),
        f"n_atoms={n_atoms}": n_atoms not in (None, len(initial.atoms)),
        f"patch_size={patch_size}": patch_size is not None and not patch_size == height == width,
    }
    for option, is_conflict in conflicts.items():
        if is_conflict:
            kind = "colour" if initial.n_channels == 3 else "grey"
            raise InputError(
                f"{option} contradicts the initial dictionary, which has {len(initial.atoms)}"
                f" {kind} atoms of {width}×{height} pixels"
            )


def _read_training_plane(image: ArrayLike) -> Stack:
    """Return a grey or RGB `image` as a stack of one plane."""
    shape = np.shape(image)
    if len(shape) > 3:
        raise InputError(f"a training image must be one plane, got shape {shape}")
    if len(shape) == 3 and shape[2] not in (1, 3):
        raise InputError(f"a training image must have 1 or 3 channels, got {shape[2]}")
    return Volume.from_array(image, -1 if len(shape) == 3 else None, "all").read_plane(0, 0)


def _convert_plane(plane: Stack, sigma: float | None, n_channels: int) -> TrainingPlane:
    """Return a standardized sample of `plane`, as luma or as three opponent channels."""
    sample = plane.read_sample()
    if sigma is None:
        model = estimate_noise_model([plane], "rgb")
        sigma = model.sigma * float(model.spectrum[:n_channels, PATCH_SCALE_BANDS].mean())
    if sample.shape[1] < n_channels:
        sample = sample.repeat(3, axis=1)
    return standardize_plane(convert_to_opponent(sample)[0, :n_channels], sigma)
