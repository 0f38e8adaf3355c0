"""The dictionary update of K-SVD.

Each atom in turn is refitted, with its coefficients, to the signals that use it. The fit is the
best rank-1 approximation of the atom's error matrix: the residuals of those signals, with the
atom's own contribution added back. It is found exactly, or approximated by one power iteration.
"""

from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.linalg import allocate_aligned
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    broadcast,
    fabs,
    load,
    reduce_max,
    reduce_sum,
    select_less,
    store,
)
from ksvd_denoise.options import AtomUpdate
from ksvd_denoise.sparse.atoms import pad_to_lanes
from ksvd_denoise.sparse.codes import AtomSupport
from ksvd_denoise.sparse.steps import compute_dot

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
# Keeps the Lanczos start vector from being orthogonal to the leading singular vector.
PERTURBATION_NORM = 0.03


class _LanczosWorkspace(NamedTuple):
    """Buffers to find the leading eigenvector of EᵀE, for an error matrix E, without forming EᵀE.

    In the Lanczos basis, EᵀE is a symmetric tridiagonal matrix T.
    """

    error_matrix: FloatArray  # (max_support_size, length)
    perturbation: FloatArray  # (1, length), added to the start vector
    basis: FloatArray  # (max_steps + 1, length), orthonormal rows
    diagonal: FloatArray  # (max_steps + 1,) T[i, i]
    off_diagonal: FloatArray  # (max_steps + 1,) T[i - 1, i]
    pivots: FloatArray  # (max_steps + 1,) of the LDLᵀ factorization of shift × I − T
    eigenvector: FloatArray  # (max_steps + 1,) of T


def update_atoms(
    unit_atoms: FloatArray,
    support: AtomSupport,
    residuals: FloatArray,
    valid_mask: FloatArray | None,
    update: AtomUpdate,
) -> FloatArray:
    """Return `unit_atoms`, shape (n_atoms, length), refitted with `support` held fixed.

    The padded `residuals` are updated in place. `support.coefficients` is not.
    """
    length = unit_atoms.shape[1]
    atoms = pad_to_lanes(unit_atoms)
    padded_mask = residuals[:0] if valid_mask is None else pad_to_lanes(valid_mask)
    new_atom = allocate_aligned((atoms.shape[1],), atoms.dtype)
    if update == "approximate":
        _run_approximate_sweep(atoms, support, residuals, padded_mask, new_atom)
    else:
        max_support_size = int(np.diff(support.offsets).max())
        workspace = _allocate_lanczos_workspace(max_support_size, length, atoms)
        _run_exact_sweep(atoms, support, residuals, padded_mask, new_atom, workspace)
    return atoms[:, :length]


def _allocate_lanczos_workspace(
    max_support_size: int, length: int, padded_atoms: FloatArray
) -> _LanczosWorkspace:
    """Return a workspace for atoms of `length` entries, in the layout of `padded_atoms`."""
    padded_length, dtype = padded_atoms.shape[1], padded_atoms.dtype
    max_steps = min(length, max_support_size + 1)
    perturbation = np.random.default_rng(0).standard_normal((1, length))
    perturbation = PERTURBATION_NORM / np.linalg.norm(perturbation) * perturbation
    return _LanczosWorkspace(
        allocate_aligned((max_support_size, padded_length), dtype),
        pad_to_lanes(perturbation.astype(dtype)),
        allocate_aligned((max_steps + 1, padded_length), dtype),
        *np.zeros((4, max_steps + 1)),
    )


@kernel
def _run_approximate_sweep(
    atoms: FloatArray,
    support: AtomSupport,
    residuals: FloatArray,
    valid_mask: FloatArray,
    new_atom: FloatArray,
) -> None:
    """Refit each used atom in place with one power iteration. `new_atom` is a buffer."""
    for atom in range(len(atoms)):
        if _run_power_iteration(atoms, atom, support, residuals, valid_mask, new_atom):
            _replace_atom(atoms, atom, support, residuals, valid_mask, new_atom)


@kernel
def _run_exact_sweep(
    atoms: FloatArray,
    support: AtomSupport,
    residuals: FloatArray,
    valid_mask: FloatArray,
    new_atom: FloatArray,
    workspace: _LanczosWorkspace,
) -> None:
    """Replace each used atom by the leading right singular vector of its error matrix."""
    for atom in range(len(atoms)):
        support_size = support.offsets[atom + 1] - support.offsets[atom]
        if support_size:
            error_matrix = workspace.error_matrix[:support_size]
            _fill_error_matrix(atoms[atom], support, support.offsets[atom], residuals, error_matrix)
            _find_leading_singular_vector(error_matrix, atoms[atom], workspace, new_atom)
            _replace_atom(atoms, atom, support, residuals, valid_mask, new_atom)


@subroutine
def _load_mask(valid_mask: FloatArray, signal: int, column: int) -> Any:
    """Return the SIMD vector at `valid_mask[signal, column]`, or ones if there is no mask."""
    return load(valid_mask, (signal, column)) if len(valid_mask) else broadcast(valid_mask, 1)


@subroutine
def _replace_atom(
    atoms: FloatArray,
    atom: int,
    support: AtomSupport,
    residuals: FloatArray,
    valid_mask: FloatArray,
    new_atom: FloatArray,
) -> None:
    """Set `atoms[atom]` to `new_atom`, and update `residuals` with least-squares coefficients."""
    for entry in range(support.offsets[atom], support.offsets[atom + 1]):
        signal = support.signal_indices[entry]
        products, squares = broadcast(new_atom, 0), broadcast(new_atom, 0)
        for column in range(0, len(new_atom), LANE_COUNT):
            is_valid = _load_mask(valid_mask, signal, column)
            contribution = support.coefficients[entry] * load(atoms, (atom, column))
            errors = load(residuals, (signal, column)) + is_valid * contribution
            store(residuals, (signal, column), errors)
            products += errors * load(new_atom, column)
            squares += is_valid * load(new_atom, column) * load(new_atom, column)
        coefficient = reduce_sum(products) / max(reduce_sum(squares), np.float32(1e-30))
        for column in range(0, len(new_atom), LANE_COUNT):
            is_valid = _load_mask(valid_mask, signal, column)
            contribution = coefficient * load(new_atom, column)
            errors = load(residuals, (signal, column))
            store(residuals, (signal, column), errors - is_valid * contribution)
    for column in range(0, len(new_atom), LANE_COUNT):
        store(atoms, (atom, column), load(new_atom, column))


@subroutine
def _run_power_iteration(
    atoms: FloatArray,
    atom: int,
    support: AtomSupport,
    residuals: FloatArray,
    valid_mask: FloatArray,
    new_atom: FloatArray,
) -> bool:
    """Write to `new_atom` the normalized least-squares fit of `atom` for its current coefficients.

    An unused atom keeps its value. Returns False if the fit is zero and cannot be normalized.
    """
    squares = broadcast(new_atom, 0)
    for column in range(0, len(new_atom), LANE_COUNT):
        numerators, denominators = broadcast(new_atom, 0), broadcast(new_atom, 0)
        for entry in range(support.offsets[atom], support.offsets[atom + 1]):
            signal, coefficient = support.signal_indices[entry], support.coefficients[entry]
            numerators += coefficient * load(residuals, (signal, column))
            denominators += coefficient * coefficient * _load_mask(valid_mask, signal, column)
        # An entry that no signal constrains has a denominator of 0, and stays unchanged.
        corrections = select_less(0 - denominators, 0, numerators / denominators, 0)
        entries = load(atoms, (atom, column)) + corrections
        store(new_atom, column, entries)
        squares += entries * entries
    norm = np.sqrt(reduce_sum(squares))
    for column in range(0, len(new_atom), LANE_COUNT):
        store(new_atom, column, load(new_atom, column) / norm)
    return bool(norm > 0)


@subroutine
def _fill_error_matrix(
    atom: FloatArray, support: AtomSupport, offset: int, residuals: FloatArray, out: FloatArray
) -> None:
    """Write to `out` the error matrix of `atom`, whose entries in `support` start at `offset`.

    The matrix is scaled to a maximum magnitude of 1, so that its powers stay in floating-point
    range. With a mask, missing entries take the atom's current estimate, which is one EM step.
    """
    max_magnitudes = broadcast(atom, np.finfo(atom.dtype).tiny)
    for row in range(len(out)):
        signal = support.signal_indices[offset + row]
        coefficient = support.coefficients[offset + row]
        for column in range(0, len(atom), LANE_COUNT):
            entries = load(residuals, (signal, column)) + coefficient * load(atom, column)
            store(out, (row, column), entries)
            magnitudes = fabs(entries)
            max_magnitudes = select_less(max_magnitudes, magnitudes, magnitudes, max_magnitudes)
    scale = 1 / reduce_max(max_magnitudes)
    for row in range(len(out)):
        _scale_vector(out[row], scale)


@subroutine
def _find_leading_singular_vector(
    matrix: FloatArray, start_vector: FloatArray, workspace: _LanczosWorkspace, out: FloatArray
) -> None:
    """Write to `out` the leading right singular vector of `matrix`, signed as `start_vector`.

    The Lanczos iteration runs until its residual is at the level of rounding errors.
    """
    basis = workspace.basis
    for column in range(0, len(out), LANE_COUNT):
        perturbation = load(workspace.perturbation, (0, column))
        store(basis, (0, column), load(start_vector, column) + perturbation)
    norm = np.sqrt(compute_dot(basis[0], basis[0]))
    eigenvalue = FLOAT64_EPSILON**2  # Positive, in case `matrix` is zero.
    for size in range(1, len(basis)):
        _scale_vector(basis[size - 1], 1 / norm)
        workspace.diagonal[size - 1] = _extend_basis(matrix, basis, size)
        workspace.off_diagonal[size] = norm = np.sqrt(compute_dot(basis[size], basis[size]))
        upper_bound = max(eigenvalue, workspace.diagonal[size - 1])
        upper_bound += workspace.off_diagonal[size - 1]
        eigenvalue = _find_leading_eigenvalue(workspace, size, upper_bound)
        _find_leading_eigenvector(workspace, size)
        if norm * workspace.eigenvector[size - 1] <= np.finfo(out.dtype).eps * eigenvalue:
            break
    _clear_vector(out)
    for row in range(size):
        _add_scaled_vector(out, workspace.eigenvector[row], basis[row])
    inverse_norm = 1 / np.sqrt(compute_dot(out, out))
    _scale_vector(out, np.copysign(inverse_norm, compute_dot(out, start_vector)))


@subroutine
def _extend_basis(matrix: FloatArray, basis: FloatArray, size: int) -> float:
    """Set `basis[size]` to `matrix.T @ matrix @ basis[size - 1]`, orthogonalized to `basis[:size]`.

    Returns the component along `basis[size - 1]`, which is the next diagonal entry of T.
    """
    last_vector, new_vector = basis[size - 1], basis[size]
    _clear_vector(new_vector)
    for row in range(len(matrix)):
        _add_scaled_vector(new_vector, compute_dot(matrix[row], last_vector), matrix[row])
    diagonal_entry = compute_dot(new_vector, last_vector)
    for _ in range(2):  # The second pass removes the rounding errors of the first.
        for row in range(size):
            _add_scaled_vector(new_vector, -compute_dot(new_vector, basis[row]), basis[row])
    return diagonal_entry


@subroutine
def _find_leading_eigenvalue(workspace: _LanczosWorkspace, size: int, shift: float) -> float:
    """Return the largest eigenvalue of `T[:size, :size]`, given the upper bound `shift`.

    Newton's method on det(shift × I − T) converges monotonically from above. The pivots of the last
    shifted matrix are left in `workspace.pivots`.
    """
    while True:
        shift *= 1 + 8 * FLOAT64_EPSILON  # Above the root, so that every pivot stays positive.
        pivot, pivot_derivative, log_det_derivative = 1.0, 0.0, 0.0
        for row in range(size):
            ratio = workspace.off_diagonal[row] / pivot
            pivot_derivative = 1 + ratio * ratio * pivot_derivative
            pivot = shift - workspace.diagonal[row] - ratio * workspace.off_diagonal[row]
            workspace.pivots[row] = pivot
            log_det_derivative += pivot_derivative / pivot
        newton_step = 1 / log_det_derivative
        if not newton_step > 32 * FLOAT64_EPSILON * shift:
            return shift
        shift -= newton_step


@subroutine
def _find_leading_eigenvector(workspace: _LanczosWorkspace, size: int) -> None:
    """Compute `workspace.eigenvector` by inverse iteration with `workspace.pivots`.

    No entry is negative, so there is no cancellation.
    """
    eigenvector = workspace.eigenvector
    off_diagonal, pivots = workspace.off_diagonal, workspace.pivots
    for row in range(size):
        eigenvector[row] = 1
    eigenvector[size] = 0
    for _ in range(2):
        for row in range(1, size):
            eigenvector[row] += off_diagonal[row] / pivots[row - 1] * eigenvector[row - 1]
        squared_norm = 0.0
        for row in range(size - 1, -1, -1):
            eigenvector[row] += off_diagonal[row + 1] * eigenvector[row + 1]
            eigenvector[row] /= pivots[row]
            squared_norm += eigenvector[row] * eigenvector[row]
        for row in range(size):
            eigenvector[row] /= np.sqrt(squared_norm)


@subroutine
def _add_scaled_vector(target: FloatArray, factor: float, source: FloatArray) -> None:
    """Compute `target += factor * source` for padded vectors."""
    for column in range(0, len(target), LANE_COUNT):
        store(target, column, load(target, column) + factor * load(source, column))


@subroutine
def _scale_vector(vector: FloatArray, factor: float) -> None:
    """Compute `vector *= factor` for a padded vector."""
    for column in range(0, len(vector), LANE_COUNT):
        store(vector, column, factor * load(vector, column))


@subroutine
def _clear_vector(vector: FloatArray) -> None:
    """Set a padded vector to zero."""
    for column in range(0, len(vector), LANE_COUNT):
        store(vector, column, broadcast(vector, 0))
