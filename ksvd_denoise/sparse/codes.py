"""Storage of sparse codes, by signal and by atom."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.kernels.jit import kernel


class Codes(NamedTuple):
    """For each signal, the indices and coefficients of the atoms that it uses.

    As a pursuit writes them, the first `counts[i]` columns of row i are in use. After
    `compact_codes`, `indices` and `values` are flat, as in a CSR matrix.
    """

    counts: IntArray  # (n_signals,)
    indices: IntArray  # (n_signals, max_atoms)
    values: FloatArray  # (n_signals, max_atoms)


class AtomSupport(NamedTuple):
    """For each atom, the signals that use it (its support) and their coefficients, in CSC form."""

    offsets: IntArray  # (n_atoms + 1,)
    signal_indices: IntArray  # (n_entries,)
    coefficients: FloatArray  # (n_entries,)

    def get_slice(self, atom_index: int) -> slice:
        """Return the slice of `signal_indices` and `coefficients` that belongs to an atom."""
        return slice(self.offsets[atom_index], self.offsets[atom_index + 1])


def allocate_codes(n_signals: int, max_atoms: int, dtype: DTypeLike) -> Codes:
    """Return codes with zero counts and uninitialized storage for `max_atoms` atoms per signal."""
    shape = n_signals, max_atoms
    return Codes(np.zeros(n_signals, np.int32), np.empty(shape, np.int32), np.empty(shape, dtype))


def compact_codes(codes: Codes) -> Codes:
    """Return `codes` with flat `indices` and `values`, each signal's sorted by atom index."""
    n_entries = codes.counts.sum()
    flat_codes = Codes(
        codes.counts, np.empty(n_entries, np.int32), np.empty(n_entries, codes.values.dtype)
    )
    _copy_sorted_entries(codes, flat_codes)
    return flat_codes


@kernel
def _copy_sorted_entries(codes: Codes, flat_codes: Codes) -> None:
    """Copy each signal's entries from `codes` to `flat_codes`, sorted by atom index."""
    offset = 0
    for signal in range(len(codes.counts)):
        count, indices = codes.counts[signal], codes.indices[signal]
        for entry in range(count):
            # For so few entries, branch-free counting of the smaller ones is faster than a sort.
            destination = offset
            for other_entry in range(count):
                destination += indices[other_entry] < indices[entry]
            flat_codes.indices[np.uint64(destination)] = indices[entry]
            flat_codes.values[np.uint64(destination)] = codes.values[signal, entry]
        offset += count


def group_by_atom(flat_codes: Codes, n_atoms: int) -> AtomSupport:
    """Return the support of each atom in the output of `compact_codes`."""
    # NumPy uses a radix sort for narrow integers.
    order = np.argsort(flat_codes.indices.astype(np.min_scalar_type(n_atoms)), kind="stable")
    support_sizes = np.bincount(flat_codes.indices, minlength=n_atoms)
    signal_indices = np.repeat(np.arange(len(flat_codes.counts)), flat_codes.counts)
    return AtomSupport(
        offsets=np.concatenate([[0], np.cumsum(support_sizes)]),
        signal_indices=signal_indices[order],
        coefficients=flat_codes.values[order],
    )
