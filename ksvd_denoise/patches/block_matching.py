"""Block matching: find the nearest neighbours of each reference patch in a search window.

For patches `a` and `b` of `n` values, with means `μ` and deviations `ã = a − μ_a`,

    ‖a − b‖² = ‖ã‖² + ‖b̃‖² − 2 ã·b̃ + n (μ_a − μ_b)².

Only `ã·b̃` is computed for each pair, which takes half the operations of summing differences. The
means are separate so that a large offset does not cancel the significant digits of a distance.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, IntArray, Shape2D, Shape3D
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.linalg import allocate_aligned
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    broadcast,
    compare_less_equal,
    count_bits,
    find_lowest_bit,
    load,
    reduce_max,
    select_less,
    store,
)
from ksvd_denoise.parallel import map_parallel
from ksvd_denoise.patches.grid import split_patch_grid

MAX_BISECTIONS = 24  # Enough to separate any distances that are not ties.
MAX_WINDOW_SIZE = 64  # A row of candidates is a 64-bit mask.
BINS_PER_MEMBER = 4  # With this many, few of a group's members share a bin; see `_find_bound`.
MOMENT_TASK_ROWS = 128  # The rows of patches in one parallel task of `_compute_moments`


@dataclass(frozen=True)
class MatchingGeometry:
    """The parameters of block matching. They are validated here: the kernels check no bounds.

    Attributes
    ----------
    patch_size : int
        Height and width of a patch, from 2 to `LANE_COUNT`.
    group_size : int
        Patches in a group, including the reference. A multiple of `LANE_COUNT`.
    stride : int
        Distance between reference patches, in pixels.
    window_size : int
        Candidate corners along each axis of the search window. A multiple of `LANE_COUNT`.
    patch_depth : int
        Planes in a patch.
    plane_radius : int
        Planes searched before and after that of the reference.
    """

    patch_size: int
    group_size: int
    stride: int
    window_size: int
    patch_depth: int = 1
    plane_radius: int = 0

    def __post_init__(self) -> None:
        """Raise `ValueError` for a value that would make the kernels go out of bounds."""
        if not 2 <= self.patch_size <= LANE_COUNT:
            raise ValueError(f"patch_size must be from 2 to {LANE_COUNT}, got {self.patch_size}")
        for name, maximum in ("group_size", LANE_COUNT**2), ("window_size", MAX_WINDOW_SIZE):
            if (value := getattr(self, name)) not in range(LANE_COUNT, maximum + 1, LANE_COUNT):
                raise ValueError(
                    f"{name} must be a positive multiple of {LANE_COUNT} up to {maximum}, "
                    f"got {value}"
                )
        for name, minimum in ("stride", 1), ("patch_depth", 1), ("plane_radius", 0):
            if (value := getattr(self, name)) < minimum:
                raise ValueError(f"{name} must be at least {minimum}, got {value}")

    @property
    def patch_shape(self) -> Shape3D:
        """(depth, height, width) of a patch."""
        return self.patch_depth, self.patch_size, self.patch_size


class _SearchImage(NamedTuple):
    """A stack, and the moments of the patch at each corner, shape (n_planes, n_rows, n_columns)."""

    values: FloatArray
    means: FloatArray  # μ
    energies: FloatArray  # ‖ã‖²


class _Scratch(NamedTuple):
    """Buffers for finding one group, since kernels cannot allocate."""

    deviations: FloatArray  # ã of the reference, (depth * n_channels, width, height)
    windows: IntArray  # The corner of each search window
    distances: FloatArray  # In all windows, flattened in the order window, row, column
    bin_minima: FloatArray  # For `_find_bound`
    negated_member_distances: FloatArray  # Negated, so that `_find_argmin` finds the worst member


def match_patches(
    image: FloatArray, geometry: MatchingGeometry, offset: Shape2D = (0, 0)
) -> list[IntArray]:
    """Return the group of most similar patches for each reference patch of a regular grid.

    Each plane is searched in a square window, which is shifted inwards at the borders. Beyond the
    adjacent planes, the window is centred on the best match in the plane before, to track motion.

    Parameters
    ----------
    image : array of shape (n_planes, n_channels, height, width)
        The stack in which Euclidean distances are measured.
    geometry : MatchingGeometry
        Sizes of the patches, the groups and the search window.
    offset : tuple of int
        (row, column) that the grid of references passes through.

    Returns
    -------
    list of arrays of shape (n_references, group_size, 3)
        The corners of the patches, in chunks. Each group starts with its reference, and the others
        are not sorted by distance.
    """
    patch_shape = geometry.patch_shape
    max_window_size = min(image.shape[2:]) - geometry.patch_size + 1
    window_size = min(geometry.window_size, max_window_size - max_window_size % LANE_COUNT)
    if window_size < LANE_COUNT or geometry.patch_depth > len(image):
        raise ValueError(
            f"image of shape {image.shape} is too small for patch_shape={patch_shape} "
            f"and a search window of {LANE_COUNT}"
        )
    search_image = _prepare_image(np.ascontiguousarray(image, np.float32), patch_shape)
    n_windows = 2 * geometry.plane_radius + 1

    def match_chunk(references: IntArray) -> IntArray:
        """Return the groups of the patches whose corners are `references`."""
        groups = np.empty((len(references), geometry.group_size, 3), np.int32)
        scratch = _Scratch(
            deviations=np.empty((patch_shape[0] * image.shape[1], *patch_shape[1:]), np.float32),
            windows=np.empty((n_windows, 3), np.intp),
            distances=allocate_aligned((n_windows * window_size * window_size,)),
            bin_minima=np.empty(BINS_PER_MEMBER * geometry.group_size, np.float32),
            negated_member_distances=np.empty(geometry.group_size, np.float32),
        )
        _find_groups(search_image, references, patch_shape, window_size, scratch, groups)
        return groups

    chunks = split_patch_grid(image.shape, patch_shape, geometry.stride, offset)
    return list(map_parallel(match_chunk, chunks))


def _prepare_image(image: FloatArray, patch_shape: Shape3D) -> _SearchImage:
    """Return `image` with the moments of all its patches."""
    n_planes, n_rows, n_columns = np.subtract([len(image), *image.shape[2:]], patch_shape) + 1
    result = _SearchImage(image, *np.empty((2, n_planes, n_rows, n_columns), np.float32))
    row_ranges = [
        (start, min(start + MOMENT_TASK_ROWS, n_planes * n_rows))
        for start in range(0, n_planes * n_rows, MOMENT_TASK_ROWS)
    ]
    list(map_parallel(lambda rows: _compute_moments(result, patch_shape, rows), row_ranges))
    return result


@kernel
def _compute_moments(image: _SearchImage, patch_shape: Shape3D, row_range: Shape2D) -> None:
    """Set `image.means` and `image.energies` in a range of rows, counted through all planes."""
    values, means, energies = image
    depth, height, width = patch_shape
    length = depth * values.shape[1] * height * width
    for flat_row in range(row_range[0], row_range[1]):
        plane, top = divmod(flat_row, means.shape[1])
        for start in range(0, means.shape[2], LANE_COUNT):
            left = min(start, means.shape[2] - LANE_COUNT)
            origin = load(values, (plane, 0, top + height // 2, left + width // 2))
            total = square_total = broadcast(values, 0)
            for z in range(plane, plane + depth):
                for channel in range(values.shape[1]):
                    for y in range(top, top + height):
                        row_total = row_square_total = broadcast(values, 0)
                        for x in range(left, left + width):
                            difference = load(values, (z, channel, y, x)) - origin
                            row_total += difference
                            row_square_total += difference * difference
                        total += row_total
                        square_total += row_square_total
            store(means, (plane, top, left), origin + total / length)
            store(energies, (plane, top, left), square_total - total * (total / length))


@kernel
def _find_groups(
    image: _SearchImage,
    references: IntArray,
    patch_shape: Shape3D,
    window_size: int,
    scratch: _Scratch,
    groups: IntArray,
) -> None:
    """Write the corners of the patches nearest to each of `references` to `groups`."""
    windows, distances = scratch.windows, scratch.distances
    plane_radius = len(windows) // 2
    window_area = window_size * window_size
    max_top, max_left = image.means.shape[1] - window_size, image.means.shape[2] - window_size
    for group in range(len(references)):
        plane, row, column = references[group, 0], references[group, 1], references[group, 2]

        # Search the reference's plane, then the later planes, then the earlier ones.
        n_later = min(plane_radius, len(image.means) - 1 - plane)
        n_windows = 1 + n_later + min(plane_radius, plane)
        for window in range(n_windows):
            window_plane = plane + (window if window <= n_later else n_later - window)
            centre_row, centre_column = int(np.intp(row)), int(np.intp(column))
            if abs(window_plane - plane) > 1:
                best = _find_argmin(distances[(window - 1) * window_area : window * window_area])
                centre_row = windows[window - 1, 1] + best // window_size
                centre_column = windows[window - 1, 2] + best % window_size
            top = max(0, min(centre_row - window_size // 2, max_top))
            left = max(0, min(centre_column - window_size // 2, max_left))
            windows[window, 0], windows[window, 1], windows[window, 2] = window_plane, top, left
            _compute_distances(
                image,
                (plane, row, column),
                (window_plane, top, left),
                patch_shape,
                window_size,
                scratch.deviations,
                distances[window * window_area :],
            )

        # The reference is member 0, so it is excluded from the candidates. It also initializes the
        # other members, which NaN distances would leave unset.
        distances[(row - windows[0, 1]) * window_size + column - windows[0, 2]] = np.inf
        members = groups[group]
        for member in range(len(members)):
            members[member, 0], members[member, 1], members[member, 2] = plane, row, column
        _select_members(scratch, n_windows, window_size, members)


@subroutine
def _select_members(scratch: _Scratch, n_windows: int, window_size: int, members: IntArray) -> None:
    """Write the corners that have the smallest `scratch.distances` to `members[1:]`."""
    _, windows, distances, bin_minima, negated_distances = scratch
    bound = _find_bound(distances[: n_windows * window_size**2], bin_minima, len(members) - 1)
    negated_distances[0] = np.inf
    n_members = member = 1  # `member` is the next to be written: a free one, or else the worst.
    for window in range(n_windows):
        for row in range(window_size):
            row_distances = distances[(window * window_size + row) * window_size :]
            match_bits = 0
            for x in range(0, window_size, LANE_COUNT):
                match_bits |= compare_less_equal(load(row_distances, x), bound) << x
            while match_bits:
                column = find_lowest_bit(match_bits)
                match_bits &= match_bits - 1
                if n_members == len(members) and row_distances[column] >= bound:
                    continue
                members[member, 0] = windows[window, 0]
                members[member, 1] = windows[window, 1] + row
                members[member, 2] = windows[window, 2] + column
                negated_distances[member] = -row_distances[column]
                n_members = member = min(n_members + 1, len(members))
                if n_members == len(members):
                    member = _find_argmin(negated_distances)
                    bound = -negated_distances[member]


@subroutine
def _find_argmin(distances: FloatArray) -> int:
    """Return the index of the first minimum of `distances`."""
    minima = load(distances, 0)
    for offset in range(LANE_COUNT, len(distances), LANE_COUNT):
        vector = load(distances, offset)
        minima = select_less(vector, minima, vector, minima)
    minimum = 0 - reduce_max(0 - minima)
    for offset in range(0, len(distances), LANE_COUNT):
        match_bits = compare_less_equal(load(distances, offset), minimum)
        if match_bits:
            index: int = offset + find_lowest_bit(match_bits)
            return index
    return 0


@subroutine
def _compute_distances(
    image: _SearchImage,
    reference: Shape3D,
    window_corner: Shape3D,
    patch_shape: Shape3D,
    window_size: int,
    deviations: FloatArray,
    distances: FloatArray,
) -> None:
    """Write the squared distances from the patch at `reference` to all in a window.

    Each pass accumulates 4 rows by `LANE_COUNT` columns of candidates in registers.
    """
    values, n_channels = image.values, image.values.shape[1]
    mean, energy = image.means[reference], image.energies[reference]
    deviation_sum = np.float32(0)  # Not quite 0, because `mean` is rounded.
    for layer in range(len(deviations)):
        z, channel = divmod(layer, n_channels)
        plane = values[reference[0] + z, channel]
        for x in range(patch_shape[2]):
            for y in range(patch_shape[1]):
                deviation = plane[np.uint64(reference[1] + y), np.uint64(reference[2] + x)] - mean
                deviations[layer, x, y] = deviation
                deviation_sum += deviation

    for row in range(0, window_size, 4):
        for column in range(0, window_size, LANE_COUNT):
            sum0 = sum1 = sum2 = sum3 = broadcast(distances, 0)
            for z in range(patch_shape[0]):
                for channel in range(n_channels):
                    window_plane = values[window_corner[0] + z, channel]
                    for x in range(patch_shape[2]):
                        factors = deviations[z * n_channels + channel, x]
                        top, left = window_corner[1] + row, window_corner[2] + column + x
                        # Consecutive values of y have three of their four loads in common.
                        pixels0 = load(window_plane, (top, left))
                        pixels1 = load(window_plane, (top + 1, left))
                        pixels2 = load(window_plane, (top + 2, left))
                        for y in range(patch_shape[1]):
                            sum0 += pixels0 * factors[y]
                            sum1 += pixels1 * factors[y]
                            sum2 += pixels2 * factors[y]
                            pixels0, pixels1 = pixels1, pixels2
                            pixels2 = load(window_plane, (top + y + 3, left))
                            sum3 += pixels2 * factors[y]
            store(distances, row * window_size + column, sum0)
            store(distances, (row + 1) * window_size + column, sum1)
            store(distances, (row + 2) * window_size + column, sum2)
            store(distances, (row + 3) * window_size + column, sum3)

    for row in range(window_size):
        for column in range(0, window_size, LANE_COUNT):
            corner = window_corner[0], window_corner[1] + row, window_corner[2] + column
            means, index = load(image.means, corner), row * window_size + column
            products = load(distances, index) - deviation_sum * means
            total = load(image.energies, corner) + energy - 2 * products
            total += deviations.size * (means - mean) * (means - mean)
            store(distances, index, select_less(total, 0, 0, total))


@subroutine
def _find_bound(distances: FloatArray, bin_minima: FloatArray, count: int) -> Any:
    """Return a value that at least `count` of the `distances` are within, and usually few more.

    The distances are partitioned into bins, and only the minimum of each bin is counted.
    """
    if len(distances) > 2 * len(bin_minima):
        for offset in range(0, len(bin_minima), LANE_COUNT):
            minima = load(distances, offset)
            # The odd step spreads a column of the window over the bins.
            for start in range(offset, len(distances) - LANE_COUNT + 1, len(bin_minima) + 1):
                vector = load(distances, start)
                minima = select_less(vector, minima, vector, minima)
            store(bin_minima, offset, minima)
        distances = bin_minima

    maxima = broadcast(distances, 0)
    for offset in range(0, len(distances), LANE_COUNT):
        vector = load(distances, offset)
        vector = select_less(vector, np.inf, vector, 0)
        maxima = select_less(maxima, vector, vector, maxima)
    low, high = np.float32(0), reduce_max(maxima)
    for _ in range(MAX_BISECTIONS):
        # Distances span orders of magnitude, so the bisection is geometric.
        threshold = np.sqrt(low) * np.sqrt(high) if low else high / np.float32(8)
        n_matches = 0
        for offset in range(0, len(distances), LANE_COUNT):
            n_matches += count_bits(compare_less_equal(load(distances, offset), threshold))
        if n_matches < count:
            low = threshold
        else:
            high = threshold
        if n_matches == count:
            break
    return high
