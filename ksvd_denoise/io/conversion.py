"""Checking that a format can store a plane, and converting the plane without a visible change."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.nodata import restore_missing
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.metadata.exif import apply_orientation
from ksvd_denoise.io.plane import Plane, PlaneInfo, get_full_scale
from ksvd_denoise.io.registry import FORMATS, Format


def create_storage_error(target: Format, description: str) -> InputError:
    """Return the error for content, named by `description`, that `target` cannot store."""
    return InputError(f"{target.title} cannot store {description}; write TIFF instead")


def check_plane_info(info: PlaneInfo, target: Format) -> None:
    """Raise `InputError` unless `target` supports the dtype, channels and size in `info`."""
    if info.dtype.name not in target.dtypes:
        kind = {"u": "", "i": " signed", "f": " floating-point"}[info.dtype.kind]
        raise create_storage_error(target, f"{8 * info.dtype.itemsize}-bit{kind} pixels")
    if info.colour_model not in target.colour_models:
        raise create_storage_error(target, f"{info.colour_model} pixels")
    if info.has_alpha and not target.supports_alpha:
        raise create_storage_error(target, "transparency (alpha)")
    if max(info.height, info.width) > target.max_dimension:
        limit, size = target.max_dimension, f"{info.width}×{info.height}"
        raise create_storage_error(target, f"more than {limit} rows or columns (got {size})")


def choose_stored_dtype(
    dtype: np.dtype[Any], target: Format, template: ImageReader | None
) -> np.dtype[Any]:
    """Return the dtype in which `target` stores pixels of `dtype` that derive from `template`.

    This is `dtype`, except that a uint16 photograph in a read-only format becomes uint8 if `target`
    has no uint16: there is no output format whose bit depth would have to be preserved.
    """
    is_photograph = template is not None and not template.has_measurements
    is_read_only = template is not None and FORMATS[template.format].default_output_format
    if is_photograph and is_read_only and dtype == np.uint16 and dtype.name not in target.dtypes:
        return np.dtype(np.uint8)
    return dtype


def convert_plane(plane: Plane, index: int, target: Format, template: ImageReader | None) -> Plane:
    """Return `plane`, the result for plane `index` of `template`, as `target` must store it.

    Missing values are restored. Value range, polarity and orientation are converted where
    `target` cannot record those of `template`.
    """
    source_info = template.plane_infos[index] if template else None
    info = plane.get_info(source_info)
    dtype = choose_stored_dtype(info.dtype, target, template)
    check_plane_info(info._replace(dtype=dtype), target)
    pixels, alpha = plane.pixels, plane.alpha
    if info.white_level:
        pixels = pixels.clip(max=info.white_level)
    if plane.missing:
        pixels = restore_missing(pixels, plane.missing)

    # Only a writer of the template's own format copies its white level into the header.
    is_same_module = template is not None and FORMATS[template.format].module == target.module
    white = info.white_level or get_full_scale(info.dtype)
    new_white = get_full_scale(dtype) if target.is_display_format and not is_same_module else white
    pixels = rescale_values(pixels, white, new_white, dtype)
    if alpha is not None:
        opaque = (
            source_info.white_level if source_info and source_info.dtype == alpha.dtype else None
        )
        alpha = rescale_values(alpha, opaque or get_full_scale(alpha.dtype), new_white, dtype)
    if info.zero_is_white and target.is_display_format and not target.supports_zero_is_white:
        pixels = dtype.type(new_white) - pixels
    plane = replace(plane, pixels=pixels, alpha=alpha)
    loses_orientation = target.is_display_format and not target.supports_orientation
    if template and template.metadata.exif and loses_orientation:
        return apply_orientation(plane, template.metadata.exif)
    return plane


def rescale_values(
    values: NDArray[Any], white: int, new_white: int, dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Return `values` mapped linearly from [0, `white`] to [0, `new_white`], as `dtype`."""
    if white == new_white:
        return values.astype(dtype, copy=False)
    result = np.empty(values.shape, dtype)
    # One row at a time, to avoid a float64 copy of the plane.
    for row, result_row in zip(values, result, strict=True):
        scaled_row = row.clip(0, white).astype(float) * (new_white / white)
        result_row[:] = scaled_row if dtype.kind == "f" else scaled_row.round()
    return result
