"""Value ranges of channels, and the detection of constant and duplicate channels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SUBSET_ROW_STEP = 16  # A subset of the rows usually decides a comparison.


def get_value_range(values: NDArray[Any]) -> tuple[float, float]:
    """Return the minimum and maximum of `values`, ignoring NaN. Both are 0 if all are NaN."""
    low = float(np.fmin.reduce(values, axis=None, initial=np.nan))
    high = float(np.fmax.reduce(values, axis=None, initial=np.nan))
    return (0.0, 0.0) if np.isnan(low) else (low, high)


def has_variation(channel: NDArray[Any]) -> bool:
    """Return whether `channel` holds two different values other than NaN."""
    return any(
        np.fmin.reduce(rows, axis=None) < np.fmax.reduce(rows, axis=None)
        for rows in (channel[..., ::_SUBSET_ROW_STEP, :], channel)
    )


def find_duplicate_channels(channels: NDArray[Any]) -> list[int]:
    """Return for each channel the index of the first equal one: [0, 0, 0] for grey as RGB."""
    return [
        next((earlier for earlier in range(index) if _is_equal(channels[earlier], channel)), index)
        for index, channel in enumerate(channels)
    ]


def can_be_colour(channels: NDArray[Any]) -> bool:
    """Return whether there are three channels, none of which is constant or a duplicate."""
    return find_duplicate_channels(channels) == [0, 1, 2] and all(map(has_variation, channels))


def _is_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether two channels have the same values, NaN included."""
    return all(
        np.array_equal(first[..., ::step, :], second[..., ::step, :], equal_nan=True)
        for step in (_SUBSET_ROW_STEP, 1)
    )
