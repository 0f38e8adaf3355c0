"""Training planes with unit variance, and a bounded sample of any number of them."""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, Shape2D

MAX_SAMPLE_PIXELS = 2**22  # 48 MiB in colour
TILE_SIZE = 128  # Four times the largest patch, so that most patches lie within one tile.


class TrainingPlane(NamedTuple):
    """An image, or a part of one, in units of the image's standard deviation."""

    values: FloatArray  # (n_channels, height, width), float32, with NaN for missing values
    sigma: float  # Of its white noise


def standardize_plane(channels: FloatArray, sigma: float) -> TrainingPlane:
    """Return grey or opponent `channels`, shape (n_channels, height, width), with unit variance."""
    luma = channels[0][np.isfinite(channels[0])]
    if not luma.size or not (value_range := np.ptp(luma)):
        return TrainingPlane(np.zeros(channels.shape, np.float32), 0)
    # Dividing by the range first keeps the squares from overflowing.
    deviation = np.std((luma - luma[0]) / value_range)
    standardized = (channels - luma[0]) / value_range / deviation
    return TrainingPlane(
        np.asarray(standardized, np.float32), float(sigma / value_range / deviation)
    )


def measure_contrast(luma: FloatArray) -> float:
    """Return the variance of `luma`, times the fraction of its values that are not missing."""
    valid_values = luma[np.isfinite(luma)]
    if not valid_values.size:
        return 0.0
    # The offset makes the variance of a constant exactly 0.
    return float((valid_values - valid_values[0]).var()) * valid_values.size / luma.size


def split_into_tiles(size: Shape2D, tile_size: float) -> list[tuple[slice, slice]]:
    """Return the rows and columns of equal tiles of about `tile_size` that partition `size`."""
    bounds = [np.linspace(0, n, max(1, round(n / tile_size)) + 1, dtype=int) for n in size]
    rows, columns = ([slice(*pair) for pair in pairwise(indices.tolist())] for indices in bounds)
    return list(product(rows, columns))


class PlaneReservoir:
    """Keeps whole planes up to `MAX_SAMPLE_PIXELS`, and beyond that equally many tiles of each.

    Attributes
    ----------
    planes : list of TrainingPlane
        The sample.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.planes: list[TrainingPlane] = []
        self._rng = rng
        self._ranks: list[float] = []  # Of each tile within its image; the lowest are kept.
        self._n_pixels = 0

    def add_plane(self, plane: TrainingPlane) -> None:
        """Add `plane` to the sample, and discard tiles if the sample is then too large."""
        self.planes.append(plane)
        self._ranks.append(self._rng.random())
        self._n_pixels += plane.values[0].size
        if self._n_pixels > MAX_SAMPLE_PIXELS:
            self._discard_excess()

    def _discard_excess(self) -> None:
        """Split the planes into tiles, drop constant ones, and keep those of lowest rank."""
        tiles, ranks = [], []
        for (values, sigma), rank in zip(self.planes, self._ranks, strict=True):
            windows = split_into_tiles((values.shape[1], values.shape[2]), TILE_SIZE)
            if len(windows) == 1:
                parts = [values]
            else:  # A view would keep the whole plane in memory.
                parts = [values[:, *windows[i]].copy() for i in self._rng.permutation(len(windows))]
                parts = [part for part in parts if measure_contrast(part[0])] or parts[:1]
            tiles += [TrainingPlane(part, sigma) for part in parts]
            ranks += [rank + offset for offset in range(len(parts))]
        order = np.argsort(ranks, kind="stable")
        cumulative_pixels = np.cumsum([tiles[index].values[0].size for index in order])
        kept = order[cumulative_pixels <= MAX_SAMPLE_PIXELS]
        self.planes, self._ranks = [tiles[i] for i in kept], [ranks[i] for i in kept]
        self._n_pixels = int(cumulative_pixels[len(kept) - 1])
