"""Exact scaling by powers of two, so that squared norms neither overflow nor underflow."""

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.errors import InputError


def compute_scale_exponents(name: str, matrix: FloatArray) -> NDArray[np.int32]:
    """Return for each row an exponent e such that `row / 2**e` is safe to square. Usually all 0.

    Raises `InputError` for the parameter `name` if `matrix` is not finite.
    """
    # The square root leaves headroom for sums of squared norms and for small residuals.
    safe_limit = np.sqrt(np.finfo(matrix.dtype).max)
    with np.errstate(all="ignore"):
        squared_norms = np.vecdot(matrix, matrix)
    is_safe = (1 / safe_limit < squared_norms) & (squared_norms < safe_limit)
    unsafe_rows = np.flatnonzero(~is_safe)
    max_magnitudes = abs(matrix[unsafe_rows]).max(axis=1)
    if not np.isfinite(max_magnitudes).all():
        raise InputError(f"{name} must be finite, got {matrix[~np.isfinite(matrix)][0]}")
    exponents = np.zeros(len(matrix), np.int32)
    exponents[unsafe_rows] = np.frexp(max_magnitudes)[1]
    return exponents


def scale_tolerance(
    tolerance: float, exponents: NDArray[np.int32], dtype: np.dtype[np.floating]
) -> FloatArray:
    """Return the tolerance of each signal after division by `2**exponents`, clipped to `dtype`."""
    if not exponents.any():
        return np.full(len(exponents), min(tolerance, float(np.finfo(dtype).max)), dtype)
    with np.errstate(over="ignore"):
        tolerances = np.ldexp(float(tolerance), -2 * exponents)
    return np.asarray(np.minimum(tolerances, np.finfo(dtype).max), dtype)
