"""The position of each plane along a file's axes, and the time × depth grids that planes form."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Axes are letters, as in tifffile: T is time, Z is depth and C is the channel. These letters
# stand for an axis of unknown meaning.
_UNNAMED_AXES = "QI"


class PlanePosition(NamedTuple):
    """The coordinates of a plane along the axes of its file.

    Attributes
    ----------
    time, depth, channel : int
        The indices along T, Z and C.
    other_indices : tuple of int
        The index of the data set, then the indices along all other axes. Planes that differ in
        these or in `channel` are not neighbours.
    is_declared : bool
        Whether the file declares a time or depth axis. If not, `depth` is a running index.
    """

    time: int = 0
    depth: int = 0
    channel: int = 0
    other_indices: tuple[int, ...] = ()
    is_declared: bool = False


class PlaneGrid(NamedTuple):
    """Planes of equal size and dtype that differ only in time and depth.

    Attributes
    ----------
    indices : (n_times, n_slices) integer array
        The indices of the planes in their file.
    is_declared : bool
        Whether the file declares a time or depth axis. If not, `indices` has one row, and the
        planes may be unrelated.
    """

    indices: NDArray[np.intp]
    is_declared: bool


def iterate_positions(
    axes: str, shape: Sequence[int], data_set_index: int = 0
) -> Iterator[PlanePosition]:
    """Yield the position of each plane of an array, in row-major order.

    `axes` and `shape` are the letters and lengths of the axes before the rows and columns.
    `data_set_index` distinguishes the arrays of one file.
    """
    is_declared = any(axis in "TZ" and size > 1 for axis, size in zip(axes, shape, strict=True))
    grid_axes = "TZC" if is_declared else "TZC" + _UNNAMED_AXES
    for plane_index, coordinates in enumerate(product(*map(range, shape))):
        axis_indices = list(zip(axes, coordinates, strict=True))
        index_by_axis = dict(axis_indices)
        other_indices = [index for axis, index in axis_indices if axis not in grid_axes]
        yield PlanePosition(
            time=index_by_axis.get("T", 0),
            depth=index_by_axis.get("Z", 0) if is_declared else plane_index,
            channel=index_by_axis.get("C", 0),
            other_indices=(data_set_index, *other_indices),
            is_declared=is_declared,
        )


def group_into_grids(
    positions: Sequence[PlanePosition], keys: Sequence[Hashable]
) -> list[PlaneGrid]:
    """Group the planes at `positions` into grids. Planes with different `keys` are kept apart."""
    groups = defaultdict(list)
    for index, (position, key) in enumerate(zip(positions, keys, strict=True)):
        groups[position._replace(time=0, depth=0), key].append(index)
    grids = []
    for (common_position, _), indices in groups.items():
        rows_by_time = defaultdict(list)
        for index in sorted(indices, key=positions.__getitem__):
            rows_by_time[positions[index].time].append(index)
        rows = list(rows_by_time.values())
        shape = len(rows), len({positions[index].depth for index in indices})
        # One file of a larger data set may contain only some slices of a time point.
        is_complete = math.prod(shape) == len(indices)
        for grid in [rows] if is_complete else [[row] for row in rows]:
            grids.append(PlaneGrid(np.array(grid, np.intp), common_position.is_declared))
    return grids
