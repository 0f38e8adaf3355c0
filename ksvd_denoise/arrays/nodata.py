"""The rules that decide which values are missing, for arrays and for files.

A value is missing if it is

- declared: masked, fully transparent, or equal to a no-data value of the file or the caller;
- not finite, or at a limit of the float range; or
- a fill value such as -9999, which is inferred from its distance to all other values.

Fill values are inferred from whole planes, so the mask does not depend on tiles, slabs or a crop.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ksvd_denoise.arrays.types import BoolArray

# The minimum or maximum is a fill value if its gap to the other values exceeds their range by one
# of these factors. Set by hand.
AREA_GAP = 3  # For a value that covers an area
NEGATIVE_GAP = 10  # For isolated negative pixels
ISOLATED_GAP = 1e5  # For any isolated pixels
_DECILES = np.arange(1, 10) / 10
_SUBSET_SIZE = 2**14  # About this many pixels usually rule out a fill value.

# "except_dead_pixels" leaves isolated negative pixels to impulse removal.
FillPolicy = Literal["none", "all", "except_dead_pixels"]


class MissingValues(NamedTuple):
    """The values of an image that are declared missing.

    Attributes
    ----------
    mask : boolean array
        True where a value of `source` is missing.
    source : array
        The image as it was read.
    nodata_values : tuple of float
        The values that mean "no data". Empty if only a mask declares missing values.
    """

    mask: BoolArray
    source: NDArray[Any]
    nodata_values: tuple[float, ...]


def can_represent(dtype: np.dtype[Any], value: float) -> bool:
    """Return whether `value` is a finite value of `dtype`."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(dtype.type(value)))
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)


def find_missing(
    pixels: NDArray[Any], nodata_values: Iterable[float], declared: MissingValues | None
) -> MissingValues | None:
    """Return `declared` extended by the `pixels` that equal one of the `nodata_values`."""
    if not (nodata_values := tuple(nodata_values)):
        return declared
    mask = _match_values(pixels, nodata_values)
    return MissingValues(mask | declared.mask if declared else mask, pixels, nodata_values)


def restore_missing(pixels: NDArray[Any], missing: MissingValues) -> NDArray[Any]:
    """Return a copy of the result `pixels` with the input's missing values put back.

    A valid pixel that equals a no-data value moves to the next value towards its input.
    """
    result = np.atleast_3d(pixels).copy()
    mask = np.broadcast_to(np.atleast_3d(missing.mask), result.shape)
    source = np.broadcast_to(np.atleast_3d(missing.source), result.shape)
    limits: Any = (np.finfo if result.dtype.kind == "f" else np.iinfo)(result.dtype)
    collisions = _match_values(result, missing.nodata_values) & ~mask
    values = result[collisions]
    steps_up = (source[collisions] >= values) & (values < limits.max) | (values == limits.min)
    while (is_nodata := _match_values(values, missing.nodata_values)).any():
        if result.dtype.kind == "f":
            stepped = np.nextafter(values, np.where(steps_up, limits.max, limits.min))
        else:
            stepped = np.where(steps_up, values + 1, values - 1)
        values = np.where(is_nodata, stepped, values)
    result[collisions] = values
    result[mask] = source[mask]
    return result.reshape(pixels.shape)


def add_mask(image: NDArray[Any], mask: ArrayLike) -> NDArray[Any]:
    """Return a view of `image` that is also masked where `mask`, which is broadcast, is true."""
    if not np.any(mask):
        return image
    return np.ma.MaskedArray(image, np.ma.getmaskarray(image) | np.asarray(mask, bool))


def mask_plane(
    pixels: NDArray[Any], missing: MissingValues | None, alpha: NDArray[Any] | None
) -> NDArray[Any]:
    """Return a file's `pixels`, as a masked array if any are `missing` or have an `alpha` of 0."""
    if missing:
        pixels = add_mask(pixels, missing.mask)
    if alpha is not None:
        pixels = add_mask(pixels, (alpha if pixels.ndim == 2 else alpha[..., None]) == 0)
    return pixels


def find_non_finite(values: NDArray[Any]) -> BoolArray:
    """Return a mask of NaN, infinity and the float limits, which often mean no data."""
    if values.dtype.kind != "f" or values.itemsize < 4:
        return np.asarray(~np.isfinite(values))
    magnitudes, float32_max = abs(values), np.finfo(np.float32).max
    is_float32_limit = (magnitudes >= 0.99 * float32_max) & (magnitudes <= float32_max)
    return np.asarray(is_float32_limit | ~(magnitudes < 0.99 * np.finfo(values.dtype).max))


class Extremes(NamedTuple):
    """The minimum and maximum of a channel, and those of the values strictly between them.

    A field is NaN if there is no such value.
    """

    low: float = math.nan
    high: float = math.nan
    inner_low: float = math.nan
    inner_high: float = math.nan

    @classmethod
    def from_values(cls, values: NDArray[Any], mask: BoolArray | None = None) -> Self:
        """Measure the `values` that are not under `mask`."""
        if mask is not None:
            values = values[~mask]
        return cls.from_bounds(values, values.min(), values.max()) if values.size else cls()

    @classmethod
    def from_bounds(cls, values: NDArray[Any], low: Any, high: Any) -> Self:
        """Measure `values` whose minimum and maximum are known.

        The inner range is that of a subset, unless `low` or `high` could be a fill value.
        """
        for subset in _select_subset(values), values:
            inner = subset[(subset > low) & (subset < high)]
            fields = (low, high, inner.min(), inner.max()) if inner.size else (low, high)
            extremes = cls(*map(float, fields))
            if extremes.is_near(extremes.low) and extremes.is_near(extremes.high):
                break
        return extremes

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Return the extremes of the union of several sets of values."""
        values = np.array(parts)
        return cls.from_values(values, np.isnan(values))

    @property
    def has_inner_range(self) -> bool:
        """Whether there are at least two different values between the minimum and the maximum."""
        return self.inner_high > self.inner_low

    def is_near(self, value: float, max_gap: float = AREA_GAP) -> bool:
        """Return whether `value` is within `max_gap` times the inner range of that range."""
        low, high = self.inner_low / 2, self.inner_high / 2  # Halves cannot overflow.
        return max(low - value / 2, value / 2 - high) <= max_gap * (high - low)


def measure_extremes(planes: Sequence[NDArray[Any]]) -> list[Extremes]:
    """Return the extremes of each channel over `planes`, each (1, n_channels, height, width)."""
    by_plane = []
    for plane in planes:
        channels, mask = np.ma.getdata(plane)[0], build_mask(plane)
        channel_masks = [None] * len(channels) if mask is None else mask[0]
        by_plane.append(list(map(Extremes.from_values, channels, channel_masks, strict=True)))
    return [Extremes.merge(channel) for channel in zip(*by_plane, strict=True)]


def build_mask(
    stack: NDArray[Any],
    fill_policy: FillPolicy = "none",
    get_reference: Callable[[int], Extremes] = lambda channel: Extremes(),
) -> BoolArray | None:
    """Return the mask of all missing values of a stack of whole planes, or None if there are none.

    `stack` is a masked array if values are declared missing. A plane that has too few values to
    infer fill values from, as a wholly missing one has, is compared with `get_reference(channel)`.
    """
    values = np.ma.getdata(stack)
    mask = np.ma.getmaskarray(stack).copy() if np.ma.is_masked(stack) else None
    if values.dtype.kind != "f" and fill_policy == "none":
        return mask
    bounds = _find_bounds(values)
    if values.dtype.kind == "f" and not float(abs(bounds).max()) < 1e38:
        mask = find_non_finite(values) if mask is None else mask | find_non_finite(values)
    fill_masks = []
    for index in np.ndindex(values.shape[:2]) if fill_policy != "none" else ():
        channel, channel_mask = values[index], None if mask is None else mask[index]
        if channel_mask is None:
            extremes = Extremes.from_bounds(channel, *bounds[:, *index])
        else:
            extremes = Extremes.from_values(channel, channel_mask)
        if not extremes.has_inner_range:
            extremes = Extremes.merge([extremes, get_reference(index[1])])
        fill_masks += [
            (index, found)
            for found in _find_fill_values(channel, channel_mask, extremes, fill_policy)
        ]
    for index, fill_mask in fill_masks:
        mask = np.zeros(values.shape, bool) if mask is None else mask
        mask[index] |= fill_mask
    return mask if mask is not None and mask.any() else None


def _find_bounds(stack: NDArray[Any]) -> NDArray[Any]:
    """Return the minimum and maximum of each plane and channel, as (2, n_planes, n_channels)."""
    # Reducing over the rows first is fast for interleaved channels too.
    return np.array([stack.min(axis=2).min(axis=2), stack.max(axis=2).max(axis=2)])


def _find_fill_values(
    channel: NDArray[Any], mask: BoolArray | None, extremes: Extremes, policy: FillPolicy
) -> Iterator[BoolArray]:
    """Yield the mask in the 2-D `channel` of each of the two `extremes` that is a fill value."""
    for value in (extremes.low, extremes.high) if extremes.has_inner_range else ():
        is_far_below = value == extremes.low and value < 0 and _is_below_tail(channel, mask, value)
        if extremes.is_near(value) and not is_far_below:
            continue
        matches = channel == value
        is_area = 2 * np.count_nonzero(matches[:, 1:] & matches[:, :-1]) > np.count_nonzero(matches)
        is_isolated_fill = (
            policy == "all"
            and value < 0
            and (is_far_below or not extremes.is_near(value, NEGATIVE_GAP))
        )
        if is_area or is_isolated_fill or not extremes.is_near(value, ISOLATED_GAP):
            yield matches


def _is_below_tail(channel: NDArray[Any], mask: BoolArray | None, low: float) -> bool:
    """Return whether the minimum `low` is far below the other values, bright regions aside.

    Their range is the smallest that a decile extrapolates to. A subset usually rules the gap out.
    """
    masked = np.ma.MaskedArray(channel, False if mask is None else mask)
    for candidates in _select_subset(masked), masked:
        values = np.ma.compressed(candidates)
        values = values[values > low]
        # The next lowest value is excluded, because clipping may make it the whole tail.
        if not values.size or not (others := values[values > values.min()]).size:
            return False
        next_low = float(values.min())
        deciles = np.quantile(others, _DECILES, method="lower").astype(float)
        if (next_low - low) / NEGATIVE_GAP <= min((deciles - next_low) / _DECILES):
            return False
    return True


def _select_subset(values: NDArray[Any]) -> NDArray[Any]:
    """Return a regular grid of about `_SUBSET_SIZE` of the `values`."""
    step = math.ceil((values.size / _SUBSET_SIZE) ** (1 / values.ndim))
    return values[(slice(None, None, step),) * values.ndim]


def _match_values(values: NDArray[Any], targets: Iterable[float]) -> BoolArray:
    """Return a mask of the `values` that equal one of `targets`, compared in their own dtype."""
    mask = np.zeros(values.shape, bool)
    for target in targets:
        mask |= values == values.dtype.type(target)
    return mask
