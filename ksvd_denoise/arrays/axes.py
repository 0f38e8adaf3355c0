"""The axes of the arrays that callers pass: validation, and views in the internal order."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ksvd_denoise.arrays.dtypes import convert_dtype
from ksvd_denoise.errors import InputError
from ksvd_denoise.options import Crop


def validate_image(image: ArrayLike, channel_axis: int | None) -> NDArray[Any]:
    """Return `image` as an array, with its mask, or raise `InputError` for its dtype or axes."""
    array = image if isinstance(image, np.ma.MaskedArray) else np.asarray(image)
    if array.dtype.kind not in "uif":
        raise InputError(f"image must hold integers or floats, got dtype {array.dtype}")
    if array.ndim > 2 and array.shape[-1] <= 4 and channel_axis is None:
        raise InputError(f"channel_axis is required for an image of shape {array.shape}")
    if not 2 <= array.ndim - (channel_axis is not None) <= 4:
        expected = "2 to 4 axes" if channel_axis is None else "3 to 5 axes with channel_axis"
        raise InputError(f"image must have {expected}, got shape {array.shape}")
    if channel_axis is not None and not (
        isinstance(channel_axis, Integral) and -array.ndim <= channel_axis < array.ndim
    ):
        raise InputError(
            f"channel_axis must be an integer from {-array.ndim} to {array.ndim - 1},"
            f" got {channel_axis!r}"
        )
    if not array.size:
        raise InputError(f"image is empty, with shape {array.shape}")
    return array


def view_as_volume(array: NDArray[Any], channel_axis: int | None) -> NDArray[Any]:
    """Return a view of `array` with shape (n_times, n_slices, n_channels, height, width)."""
    array = array[..., None, :, :] if channel_axis is None else np.moveaxis(array, channel_axis, -3)
    return array[(None,) * (5 - array.ndim)]


def crop_image(array: NDArray[Any], channel_axis: int | None, crop: Crop | None) -> NDArray[Any]:
    """Return the view of `array` that `crop` selects, with the axes in their original order."""
    if crop is None:
        return array
    crop.check_bounds(*view_as_volume(array, channel_axis).shape[3:])
    if channel_axis is None:
        return array[..., *crop.window]
    return np.moveaxis(np.moveaxis(array, channel_axis, 0)[..., *crop.window], 0, channel_axis)


def allocate_result(template: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an uninitialized array with the shape, and any mask and fill value, of `template`."""
    result = np.empty_like(np.ma.getdata(template), dtype)
    if not isinstance(template, np.ma.MaskedArray):
        return result
    fill_value = np.array([template.fill_value])
    is_representable = np.array_equal(convert_dtype(fill_value, dtype), fill_value, equal_nan=True)
    mask = np.ma.getmaskarray(template).copy()
    return np.ma.MaskedArray(result, mask, fill_value=fill_value[0] if is_representable else None)
