"""The choice of a result's dtype, and conversion to it."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ksvd_denoise.arrays.nodata import find_non_finite
from ksvd_denoise.errors import InputError, OptionError
from ksvd_denoise.validation import describe_value

NOISE_TOLERANCE = 6  # Standard deviations by which noisy values may exceed the range of a dtype


def resolve_dtype(requested: DTypeLike | None, input_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the `requested` dtype, or `input_dtype` for None and "same"."""
    if requested is None or (isinstance(requested, str) and requested == "same"):
        return input_dtype
    with suppress(TypeError, ValueError):
        if (dtype := np.dtype(requested)).kind in "uif":
            return dtype
    raise OptionError(f"dtype must be an integer or float type, got {describe_value(requested)}")


def check_dtype_range(values: NDArray[Any], dtype: np.dtype[Any], sigma: float = 0) -> None:
    """Raise `InputError` if `dtype` would clip `values` by more than noise of this `sigma`.

    An integer `dtype` is also rejected if `values` has NaN that is not under a mask.
    """
    if np.can_cast(values.dtype, dtype):
        return
    data = np.ma.getdata(values)
    exempt = find_non_finite(data) & (dtype.kind == "f" or np.ma.getmaskarray(values))
    checked = data[~exempt] if exempt.any() else data
    if not checked.size:
        return
    low, high = float(checked.min()), float(checked.max())
    tolerance = 0.5 + NOISE_TOLERANCE * sigma
    limits: Any = (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
    if not float(limits.min) - tolerance < low <= high < float(limits.max) + tolerance:
        raise InputError(f"dtype={dtype.name} cannot represent the input range [{low:g}, {high:g}]")


def promote_to_float(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the smallest float type, from float32 up, that represents the values of `dtype`."""
    return np.result_type(dtype, np.float32)


def convert_dtype(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a copy of `values` as `dtype`, rounded and clipped to its range."""
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    if dtype.kind == "f":
        clipped = np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max)
        return np.where(np.isinf(values), values, clipped).astype(dtype)
    values = np.nan_to_num(values.astype(np.float64, copy=False))
    limits = np.iinfo(dtype)
    # The maximum of a 64-bit integer rounds up in float64, and would overflow.
    maximum = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    return np.asarray(np.clip(np.rint(values), limits.min, maximum), dtype)
