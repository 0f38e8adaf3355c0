"""The dtype of a result, and the mapping from the input's stored values to the result's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.arrays.dtypes import (
    NOISE_TOLERANCE,
    check_dtype_range,
    convert_dtype,
    promote_to_float,
)
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.plane import Plane, PlaneInfo, Scaling, get_full_scale
from ksvd_denoise.io.registry import FORMATS

# Rounding must leave at least 4 bits of a continuous signal, unless its noise hides the steps.
MIN_LEVEL_COUNT = 16
_ROUNDING_SIGMA = 12**-0.5


class ValueConversion(NamedTuple):
    """How the result for a plane is stored.

    Attributes
    ----------
    dtype : numpy.dtype
        The type of the stored result.
    scaling : Scaling
        The mapping from the input's stored values to the result's.
    sigma : float
        The input's noise, by which its values may exceed their range.
    """

    dtype: np.dtype[Any]
    scaling: Scaling = Scaling()
    sigma: float = 0

    def get_working_dtype(self, input_dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype for an operation to compute, so that its result is rounded only once."""
        return self.dtype if self.scaling == Scaling() else promote_to_float(input_dtype)

    def convert_plane(self, plane: Plane) -> Plane:
        """Return `plane` as it is stored. The writer restores its missing values."""
        if self.scaling == Scaling():
            return plane
        values = self.scaling.map_values(plane.pixels)
        if plane.missing:
            values = np.where(np.atleast_3d(plane.missing.mask), 0, np.atleast_3d(values)).reshape(
                values.shape
            )
        check_dtype_range(values, self.dtype, abs(self.scaling.slope) * self.sigma)
        return replace(plane, pixels=convert_dtype(values, self.dtype))


def plan_conversion(
    reader: ImageReader,
    info: PlaneInfo,
    format: str,
    dtype: np.dtype[Any] | None = None,
    sample_planes: Sequence[Stack] = (),
    sigma: float = 0,
) -> ValueConversion:
    """Return how to store the results for the planes of `reader` that have `info`, as `format`.

    `dtype` is the requested type, if any. `sample_planes`, whose noise is `sigma`, show whether
    continuous values survive rounding to it; if they do not, `InputError` is raised.
    """
    # Only the input's own format copies the header that declares the scaling.
    scaling = Scaling() if format == reader.format else info.scaling
    is_scaled = scaling != Scaling()
    if dtype is None:
        return ValueConversion(
            scaling.get_float_dtype(info.dtype) if is_scaled else info.dtype, scaling
        )
    is_displayed = FORMATS[format].is_display_format and not reader.get_nodata_values(info)
    if dtype.kind != "f" and (is_scaled or info.dtype.kind == "f"):
        scaling = _fit_to_integers(sample_planes, sigma, scaling, dtype, is_displayed)
    elif is_displayed and not reader.has_measurements and _must_keep_white(info, dtype, format):
        scaling = Scaling(get_full_scale(dtype) / (info.white_level or get_full_scale(info.dtype)))
        sigma = math.inf  # The input is within black and white, so any overshoot is clipped.
    return ValueConversion(dtype, scaling, sigma)


def _must_keep_white(info: PlaneInfo, dtype: np.dtype[Any], format: str) -> bool:
    """Return whether the white of a photograph with `info` is to become that of `dtype`."""
    if info.dtype.kind != "u" or dtype == info.dtype:
        return False
    if dtype.kind == "f":
        return format == "jxl"  # Its white is 1, whereas floats in a TIFF have no fixed range.
    # Grey values may be counts that fill only the low bits, unless the header declares their white.
    is_white_known = info.white_level is not None or info.colour_model == "RGB"
    return dtype.kind == "u" and (dtype.itemsize > info.dtype.itemsize or is_white_known)


def _fit_to_integers(
    planes: Sequence[Stack],
    sigma: float,
    scaling: Scaling,
    dtype: np.dtype[Any],
    is_displayed: bool,
) -> Scaling:
    """Return `scaling`, with 1 mapped to white if `is_displayed` and the values span 0 to 1."""
    values = np.concatenate([plane.read_sample().ravel() for plane in planes])
    values, sigma = scaling.map_values(values[np.isfinite(values)]), sigma * abs(scaling.slope)
    if (values == np.rint(values)).all():
        return scaling
    low, high, tolerance = values.min(), values.max(), NOISE_TOLERANCE * sigma
    is_unit_range = low >= -tolerance and high <= 1 + tolerance and sigma < _ROUNDING_SIGMA
    factor = get_full_scale(dtype) if is_displayed and is_unit_range else 1
    if 0 < factor * (high - low) < MIN_LEVEL_COUNT and factor * sigma < _ROUNDING_SIGMA:
        raise InputError(
            f"dtype={dtype.name} is too coarse for the input range [{low:g}, {high:g}]"
        )
    return Scaling(factor * scaling.slope, factor * scaling.intercept)
