"""The built-in dictionaries: the overcomplete `dct`, and the pretrained `natural`."""

import math
from functools import cache
from typing import TypeGuard, get_args

import numpy as np

from ksvd_denoise.arrays.types import Float64Array, Shape2D
from ksvd_denoise.data import load_arrays
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.options import MAX_ATOMS, MAX_PATCH_SIZE, ColourSpace, DictionaryName
from ksvd_denoise.validation import check_choice, check_integer

# Grey as in Elad and Aharon (2006). In colour, 8×8 patches and 512 atoms denoised no better.
PATCH_SIZES: dict[ColourSpace, int] = {"grey": 8, "opponent": 6}
N_ATOMS = 256


@cache
def get_builtin_dictionary(name: DictionaryName, colour_space: ColourSpace) -> Dictionary:
    """Return the grey or colour form of the built-in dictionary `name`."""
    check_choice("dictionary", name, get_args(DictionaryName))
    if name == "dct":
        return create_square_dct_dictionary(colour_space)
    arrays = load_arrays(f"dictionaries/{colour_space}.npz")
    return Dictionary(arrays["atoms"], tuple(arrays["patch_shape"]), colour_space, {"name": name})


def is_builtin_name(name: object) -> TypeGuard[DictionaryName]:
    """Return whether `name` is "natural" or "dct"."""
    return isinstance(name, str) and name in get_args(DictionaryName)


def is_builtin(dictionary: Dictionary) -> bool:
    """Return whether `dictionary` is a generic built-in one, rather than fitted to a subject."""
    return is_builtin_name(dictionary.training.get("name"))


def create_square_dct_dictionary(
    colour_space: ColourSpace, patch_size: int | None = None, n_atoms: int | None = None
) -> Dictionary:
    """Return the `dct` dictionary in any size. By default, it has the size of `natural`.

    Without `n_atoms`, it has as many atoms per pixel as `natural`, up to `MAX_ATOMS`.
    """
    default_size = PATCH_SIZES[colour_space]
    size = default_size if patch_size is None else patch_size
    check_integer("patch_size", size, minimum=2, maximum=MAX_PATCH_SIZE)
    if n_atoms is None:
        n_atoms = min(N_ATOMS * int(size) ** 2 // default_size**2, MAX_ATOMS)
    check_integer("n_atoms", n_atoms, maximum=MAX_ATOMS)
    return create_dct_dictionary((int(size), int(size)), colour_space, int(n_atoms))


def create_dct_dictionary(shape: Shape2D, colour_space: ColourSpace, n_atoms: int) -> Dictionary:
    """Return an overcomplete cosine dictionary. In colour, each atom has one opponent channel."""
    if colour_space == "grey":
        return Dictionary(
            _create_cosine_atoms(shape, n_atoms), shape, colour_space, {"name": "dct"}
        )
    n_per_chroma = min(math.prod(shape), n_atoms // 4)
    counts = n_atoms - 2 * n_per_chroma, n_per_chroma, n_per_chroma
    atoms = [
        np.kron(channel_vector, _create_cosine_atoms(shape, count))
        for channel_vector, count in zip(np.eye(3), counts, strict=True)
    ]
    return Dictionary(np.concatenate(atoms), shape, colour_space, {"name": "dct"})


def _create_cosine_atoms(shape: Shape2D, count: int) -> Float64Array:
    """Return the `count` lowest-frequency products of a vertical and a horizontal cosine."""
    frequencies = np.arange(max(*shape, math.ceil(math.sqrt(count))))
    bases = []
    for size in shape:
        basis = np.cos(np.outer(frequencies, np.arange(size)) * np.pi / len(frequencies))
        basis[1:] -= basis[1:].mean(axis=1, keepdims=True)
        bases.append(basis)
    order = np.argsort(np.add.outer(frequencies, frequencies).ravel(), kind="stable")
    return np.asarray(np.kron(bases[0], bases[1])[order[:count]])
