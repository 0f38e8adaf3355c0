"""Conversion between a `Dictionary` and the plain arrays of grey or RGB atoms of other software."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.dictionaries.model import COLOUR_SPACES, Dictionary
from ksvd_denoise.errors import InputError
from ksvd_denoise.options import MAX_PATCH_SIZE

_PATCH_SHAPE_BY_LENGTH = {
    math.prod(shape): shape
    for size in range(2, MAX_PATCH_SIZE + 1)
    for shape in [(size, size), (size, size, 3)]
}
_PRINTED_NORM_TOLERANCE = 1e-3  # Allows for atoms that passed through text with a few digits.
_COMPUTED_NORM_TOLERANCE = 1e-5  # Allows for float32 rounding.


def export_patches(dictionary: Dictionary) -> FloatArray:
    """Return the atoms with shape (n_atoms, height, width), or in RGB with a last axis of 3.

    RGB values are float64, so that `import_patches` restores every bit of the float32 atoms.
    """
    if dictionary.n_channels == 1:
        return dictionary.patches[:, 0]
    opponent_to_rgb = np.linalg.inv(RGB_TO_OPPONENT.astype(np.float64))
    return np.asarray(np.einsum("co,nohw->nhwc", opponent_to_rgb, dictionary.patches, order="C"))


def import_patches(patches: NDArray[Any], training: Mapping[str, Any]) -> Dictionary:
    """Return the dictionary in a stack with the layout of `export_patches`."""
    _check_real(patches)
    if patches.ndim == 3:
        return _create_dictionary(patches[:, None], training)
    if patches.shape[3:] == (3,):
        return _create_dictionary(np.einsum("oc,nhwc->nohw", RGB_TO_OPPONENT, patches), training)
    raise InputError(f"an array of shape {patches.shape} is neither a matrix nor a patch stack")


def import_array(array: NDArray[Any], *, column_major: bool) -> Dictionary:
    """Return the dictionary in a matrix of flattened grey or RGB patches, or a stack of patches.

    `column_major` selects MATLAB's conventions: Fortran order, and atoms along a stack's last axis.
    """
    _check_real(array)
    training = {"imported_from": "mat" if column_major else "npy"}
    if array.ndim == 2:
        rows = _orient_atoms_as_rows(array)
        shape = (len(rows), *_PATCH_SHAPE_BY_LENGTH[rows.shape[1]])
        return import_patches(rows.reshape(shape, order="F" if column_major else "C"), training)
    if column_major:
        return import_patches(np.moveaxis(array, -1, 0), training)
    is_rgb_stack = array.shape[3:] == (3,) and array.shape[1] > 1
    if array.ndim == 4 and array.shape[1] in COLOUR_SPACES and not is_rgb_stack:
        return _create_dictionary(array, training)
    return import_patches(array, training)


def _create_dictionary(patches: NDArray[Any], training: Mapping[str, Any]) -> Dictionary:
    """Return the dictionary whose `Dictionary.patches` are `patches`."""
    n_atoms, n_channels, height, width = patches.shape
    atoms = patches.reshape(n_atoms, n_channels * height * width)
    return Dictionary(atoms, (height, width), COLOUR_SPACES[n_channels], training)


def _check_real(array: NDArray[Any]) -> None:
    """Raise `InputError` unless `array` holds integers or floats."""
    if array.dtype.kind not in "fiu":
        raise InputError(f"atoms must be real numbers, got dtype {array.dtype}")


def _orient_atoms_as_rows(matrix: NDArray[Any]) -> NDArray[Any]:
    """Return `matrix` or its transpose, whichever has one square atom per row.

    Norms are tested before lengths, because an atom count can be a valid length by chance.
    """
    size = "×".join(map(str, matrix.shape))
    orientations = matrix, matrix.T
    is_patch = [rows.shape[1] in _PATCH_SHAPE_BY_LENGTH for rows in orientations]
    expected_length = f"the length of a square patch (n² or 3n² values, n up to {MAX_PATCH_SIZE})"
    if not any(is_patch) or not matrix.size:
        raise InputError(f"neither dimension of the {size} matrix is {expected_length}")
    norms = [np.hypot.reduce(rows, axis=1, dtype=np.float64) for rows in orientations]
    criteria = [
        [np.allclose(values, 1, atol=_PRINTED_NORM_TOLERANCE) for values in norms],
        # scikit-learn and SPAMS constrain norms to at most 1, and not every atom reaches the bound.
        [abs(values.max() - 1) < _COMPUTED_NORM_TOLERANCE for values in norms],
        is_patch,
        # An undercomplete dictionary within that bound is as likely as an overcomplete one.
        [
            len(rows) > rows.shape[1] and not other_norms.max() <= 1
            for rows, other_norms in zip(orientations, norms[::-1], strict=True)
        ],
    ]
    for matches in criteria:
        if sum(matches) == 1:
            rows = orientations[matches.index(True)]
            if rows.shape[1] not in _PATCH_SHAPE_BY_LENGTH:
                raise InputError(
                    f"the normalized atoms of the {size} matrix have {rows.shape[1]} values, which"
                    f" is not {expected_length}; save them as a stack of patches"
                )
            return rows
    raise InputError(
        f"ambiguous: the atoms of the {size} matrix could be its rows or its columns;"
        " save them as a stack of patches"
    )
