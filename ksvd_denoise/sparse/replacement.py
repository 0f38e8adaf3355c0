"""Replacement of unused, duplicate and rarely useful atoms between K-SVD iterations.

The atom update alone cannot leave the usual local minimum, in which one atom represents two
directions of the data while another is almost unused.
"""

import numpy as np

from ksvd_denoise.arrays.types import BoolArray, FloatArray
from ksvd_denoise.sparse.atoms import compute_gram_matrix, normalize_rows
from ksvd_denoise.sparse.codes import AtomSupport

DUPLICATE_CORRELATION = 0.99  # As in the reference code of the K-SVD authors.
SPLIT_ITERATIONS = 3  # An approximate split is enough, because the next sweep refits both atoms.
MAX_FAILED_SPLITS = 3  # Trying every atom would cost more than the sweep itself.
# The fraction of an atom's removal cost that a split must gain. Recoding the signals recovers most
# of that cost. Of 1, 0.5, 0.35, 0.25 and 0.1, the middle three recovered synthetic dictionaries
# best, and of those this one did best on image patches.
REMOVAL_COST_WEIGHT = 0.25


def replace_weak_atoms(
    atoms: FloatArray,
    support: AtomSupport,
    signals: FloatArray,
    residuals: FloatArray,
    signal_errors: FloatArray,
) -> None:
    """Split high-error atoms, and replace unused and duplicate ones by the worst-coded signals.

    The unit-norm `atoms` are modified in place. `signal_errors` holds each signal's squared
    residual norm, or zero if the signal needs no atom.
    """
    n_atoms = len(atoms)
    correlations = abs(compute_gram_matrix(atoms)[:n_atoms, :n_atoms])
    np.fill_diagonal(correlations, 0)
    is_used = np.diff(support.offsets) > 0
    is_duplicate = (np.tril(correlations > DUPLICATE_CORRELATION) & is_used).any(axis=1)
    is_redundant = is_duplicate | ~is_used
    correlations[:, is_redundant] = 0
    _split_atoms(atoms, support, residuals, signal_errors, correlations, is_redundant)
    replaced_atoms = np.flatnonzero(is_redundant)[: np.count_nonzero(signal_errors)]
    if n_replaced := len(replaced_atoms):
        worst_signals = np.argpartition(-signal_errors, n_replaced - 1)[:n_replaced]
        atoms[replaced_atoms] = normalize_rows(signals[worst_signals])[0]


def _split_atoms(
    atoms: FloatArray,
    support: AtomSupport,
    residuals: FloatArray,
    signal_errors: FloatArray,
    correlations: FloatArray,
    is_redundant: BoolArray,
) -> None:
    """Split the atoms with the highest error in two, overwriting those that are cheapest to remove.

    `correlations` holds the absolute correlations between atoms, with a zero diagonal. Atoms marked
    in `is_redundant` are left unchanged.
    """
    n_atoms = len(atoms)
    atom_indices = np.repeat(np.arange(n_atoms), np.diff(support.offsets))
    atom_errors = np.bincount(atom_indices, signal_errors[support.signal_indices], n_atoms)
    # The increase of the error if an atom's signals used the most correlated other atom instead.
    atom_energies = np.bincount(atom_indices, support.coefficients**2, n_atoms)
    removal_costs = atom_energies * (1 - correlations.max(axis=1) ** 2)
    is_excluded = is_redundant.copy()
    failure_count = 0
    for split_atom in np.argsort(-atom_errors, kind="stable").tolist():
        if is_excluded[split_atom]:
            continue
        is_excluded[split_atom] = True
        if is_excluded.all() or failure_count == MAX_FAILED_SPLITS:
            return
        removed_atom = int(np.where(is_excluded, np.inf, removal_costs).argmin())
        entries = support.get_slice(split_atom)
        atom_residuals = residuals[support.signal_indices[entries], : atoms.shape[1]]
        shifts, gain = _find_best_split(atom_residuals, support.coefficients[entries])
        if gain > REMOVAL_COST_WEIGHT * removal_costs[removed_atom]:
            atoms[[split_atom, removed_atom]] = normalize_rows(atoms[split_atom] + shifts)[0]
            # The removal cost assumes that the most correlated atom stays.
            is_excluded[[removed_atom, correlations[removed_atom].argmax()]] = True
        else:
            failure_count += 1


def _find_best_split(residuals: FloatArray, coefficients: FloatArray) -> tuple[FloatArray, float]:
    """Return two shifts of an atom, shape (2, length), and the squared error that they remove.

    Each shift fits one cluster of the atom's signals. The clusters are those of 2-means on
    `residuals / coefficients`, weighted by `coefficients**2`. `einsum` is used because the rounding
    of BLAS depends on its number of threads.
    """
    weighted_residuals = residuals * coefficients[:, None]
    direction = residuals[np.vecdot(weighted_residuals, weighted_residuals).argmax()]
    for _ in range(SPLIT_ITERATIONS):
        in_first_cluster = np.einsum("ij,j->i", weighted_residuals, direction) > 0
        memberships = np.array([in_first_cluster, ~in_first_cluster], residuals.dtype)
        cluster_weights = np.einsum("pi,i->p", memberships, coefficients**2)
        if not cluster_weights.all():
            return np.zeros((2, residuals.shape[1]), residuals.dtype), 0.0
        shifts = np.einsum("pi,ij->pj", memberships, weighted_residuals) / cluster_weights[:, None]
        direction = shifts[0] - shifts[1]
    return shifts, float(cluster_weights @ np.vecdot(shifts, shifts))
