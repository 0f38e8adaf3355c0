"""The `Dictionary` value: atoms with their patch shape and colour space."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ksvd_denoise.errors import InputError
from ksvd_denoise.options import MAX_ATOMS, MAX_PATCH_SIZE, ColourSpace
from ksvd_denoise.validation import check_choice, describe_value

CHANNEL_COUNTS: dict[ColourSpace, int] = {"grey": 1, "opponent": 3}
COLOUR_SPACES = {n_channels: space for space, n_channels in CHANNEL_COUNTS.items()}
# Smaller entries of a unit-norm atom are below its float32 precision, and are set to 0. All others
# survive a float64 round trip through RGB exactly.
_MIN_ENTRY = 2.0**-26


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Unit-norm image patches, called atoms, whose sparse combinations approximate other patches.

    Parameters
    ----------
    atoms : (n_atoms, n_channels * height * width) array
        One atom per row, flattened channel by channel and then row by row. Rows are scaled to unit
        norm and stored as read-only float32.
    patch_shape : (int, int)
        Height and width of an atom in pixels, each from 2 to 32.
    colour_space : {"grey", "opponent"}
        One channel, or the three channels (R+G+B)/√3, (R−B)/√2 and (R−2G+B)/√6.
    training : mapping
        How the atoms were made, as JSON values. `train_dictionary` lists the keys that it sets.
    """

    atoms: NDArray[np.floating[Any]]
    patch_shape: tuple[int, int]
    colour_space: ColourSpace = "grey"
    training: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("colour_space", self.colour_space, CHANNEL_COUNTS)
        shape = tuple(self.patch_shape)
        if len(shape) != 2 or not all(size in range(2, MAX_PATCH_SIZE + 1) for size in shape):
            raise InputError(
                f"patch_shape must be two sizes from 2 to {MAX_PATCH_SIZE},"
                f" got {describe_value(shape)}"
            )
        atoms = np.asarray(self.atoms)
        length = self.n_channels * math.prod(shape)
        if atoms.ndim != 2 or atoms.shape[1] != length:
            raise InputError(f"atoms must have shape (n_atoms, {length}), got {atoms.shape}")
        if not 1 <= len(atoms) <= MAX_ATOMS:
            raise InputError(f"atoms must have 1 to {MAX_ATOMS} rows, got {len(atoms)}")
        if atoms.dtype.kind not in "fiu":
            raise InputError(f"atoms must be real numbers, got dtype {atoms.dtype}")
        if n_non_finite := np.count_nonzero(~np.isfinite(atoms)):
            raise InputError(f"atoms must be finite, got {n_non_finite} NaN or infinite values")
        norms = np.hypot.reduce(atoms.astype(np.float64), axis=1, keepdims=True)
        if not norms.any():
            raise InputError(f"all {len(atoms)} atoms are zero")
        # Rows that have unit norm are not rescaled, so that saving and loading changes no bit.
        norms[(norms == 0) | (abs(norms - 1) < 1e-6)] = 1
        unit_atoms = np.ascontiguousarray(atoms / norms, np.float32)
        unit_atoms[abs(unit_atoms) < _MIN_ENTRY] = 0
        unit_atoms.flags.writeable = False
        object.__setattr__(self, "atoms", unit_atoms)
        object.__setattr__(self, "patch_shape", (int(shape[0]), int(shape[1])))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Return `atoms`, so that a dictionary is accepted wherever a matrix of atoms is."""
        return np.array(self.atoms, dtype, copy=copy)

    @property
    def n_channels(self) -> int:
        """1 for grey, 3 for colour."""
        return CHANNEL_COUNTS[self.colour_space]

    @property
    def patches(self) -> NDArray[np.floating[Any]]:
        """The atoms as an (n_atoms, n_channels, height, width) array."""
        return self.atoms.reshape(-1, self.n_channels, *self.patch_shape)
