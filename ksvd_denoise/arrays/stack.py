"""`Stack`: planes that are in memory, with the mask of their missing values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import BoolArray, Float64Array, IntArray, Shape2D

SAMPLE_PIXELS = 2**20  # Enough to train a dictionary on
SAMPLE_RUN_LENGTH = 128  # Samples keep runs of adjacent rows and columns, and so the JPEG grid.
_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Stack:
    """Planes in their original dtype. Only the parts that are read are converted.

    Attributes
    ----------
    source : (n_planes, n_channels, height, width) array
        A masked array if the caller or the file declared missing values.
    mask : boolean array of the same shape, or None
        True for every missing value, declared or not. None if there are none.
    """

    source: NDArray[Any]
    mask: BoolArray | None = None

    @property
    def values(self) -> NDArray[Any]:
        """The stored values, the missing ones included."""
        return np.ma.getdata(self.source)

    @property
    def n_planes(self) -> int:
        """The number of planes."""
        return len(self.source)

    @property
    def n_channels(self) -> int:
        """The number of channels."""
        return int(self.source.shape[1])

    @property
    def size(self) -> Shape2D:
        """The height and width of a plane."""
        return self.source.shape[2], self.source.shape[3]

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Self:
        return type(self)(self.source[index], None if self.mask is None else self.mask[index])

    def select_plane(self, index: int) -> Self:
        """Return a view of one plane."""
        return self[index : index + 1]

    def read_region(self, rows: Any = _ALL, columns: Any = _ALL) -> Float64Array:
        """Return a float64 copy of these `rows` and `columns`, with NaN for missing values.

        Each of the two is a slice or an array of indices.
        """
        selected = self.values[:, :, rows]
        # Indexing the last axis with an array would transpose the memory layout, which is slow.
        selected = (
            selected[..., columns] if isinstance(columns, slice) else selected.take(columns, 3)
        )
        region = np.array(selected, np.float64, order="C")
        if self.mask is not None:
            region[self.mask[:, :, rows][..., columns]] = np.nan
        return region

    def read_sample(self, n_pixels: int = SAMPLE_PIXELS) -> Float64Array:
        """Return the first plane or, if it has over `n_pixels`, a montage of parts of it."""
        plane, (height, width) = self.select_plane(0), self.size
        fraction = (n_pixels / (height * width)) ** 0.5
        if fraction >= 1:
            return plane.read_region()
        rows = _select_runs(height, fraction * height)
        return plane.read_region(rows, _select_runs(width, n_pixels / len(rows)))

    def get_comparable_channels(self) -> NDArray[Any]:
        """Return (n_channels, n_planes, height, width) values that do not depend on missing ones.

        Each missing value is replaced by the first valid value of its channel, or else by 0.
        """
        channels = self.values.swapaxes(0, 1)
        if self.mask is None:
            return channels
        channels = channels.copy()
        for channel, mask in zip(channels, self.mask.swapaxes(0, 1), strict=True):
            channel[mask] = 0 if mask.all() else channel.flat[mask.argmin()]
        return channels


def select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return up to `count` evenly spaced items, including the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(count, len(items)), dtype=int)
    return [items[index] for index in indices]


def select_sample_indices(n_planes: int, size: Shape2D) -> list[int]:
    """Return the indices of 8 planes that represent a series, or of up to 48 if they are small."""
    return select_evenly(range(n_planes), min(max(8, 2**16 // (size[0] * size[1])), 48))


def _select_runs(length: int, count: float) -> IntArray:
    """Return about `count` indices below `length`, in evenly spaced runs of `SAMPLE_RUN_LENGTH`."""
    n_available = length // SAMPLE_RUN_LENGTH
    n_runs = max(1, round(count / SAMPLE_RUN_LENGTH))
    if n_runs >= n_available:
        return np.arange(length)
    run_indices = ((np.arange(n_runs) + 0.5) * n_available / n_runs).astype(np.intp)
    return (run_indices[:, None] * SAMPLE_RUN_LENGTH + np.arange(SAMPLE_RUN_LENGTH)).ravel()
