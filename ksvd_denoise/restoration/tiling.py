"""The loop that applies an operation to volumes in overlapping slabs, and to a slab in tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.axes import view_as_volume
from ksvd_denoise.arrays.intervals import PaddedSlice, pad_interval, split_interval
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import Shape2D
from ksvd_denoise.arrays.volume import SlabIndex, Volume
from ksvd_denoise.options import Crop, StackAxis
from ksvd_denoise.parallel import get_thread_count, limit_threads, map_parallel
from ksvd_denoise.progress import Progress, ignore_progress, scale_progress, split_progress
from ksvd_denoise.restoration.plane_relations import PlaneRelation, find_plane_relation

TILE_SIZE = 768  # Two such colour tiles, with 24 megapixels of input and output, fit in 1 GiB.
TILE_MARGIN = 48  # Computed and discarded, so that no pixel is estimated at the edge of its tile.
TILE_ALIGNMENT = 8  # Aligns the 2×2 blocks of every scale, and a Bayer pattern, between tiles.
# These four bound memory. Further threads share the work within the tiles.
MAX_THREADS = 8  # Each has its own heap, which keeps about 10 MiB of what it frees.
MAX_CONCURRENT_TILES = 4
MAX_TILE_VALUES = 5_000_000  # In all concurrent tiles together: two in colour
MAX_SLAB_VALUES = 48_000_000
SLAB_PLANE_RANGE = 4, 18  # With the maximum, the overlap between slabs costs little.


class Slab(NamedTuple):
    """Adjacent planes of a volume that are processed together."""

    planes: PaddedSlice  # Along `relation.axis`
    other_index: int  # Along the other of time and depth
    relation: PlaneRelation

    @classmethod
    def from_single_plane(cls) -> Self:
        """Return the only slab of a volume that has one plane."""
        return cls(PaddedSlice(slice(0, 1), slice(0, 1)), 0, PlaneRelation(1, 0, "shared"))

    @property
    def input_index(self) -> SlabIndex:
        """Selects the planes to read, the overlap included."""
        return self._get_index(self.planes.padded)

    @property
    def output_index(self) -> SlabIndex:
        """Selects the planes to write."""
        return self._get_index(self.planes.output)

    def _get_index(self, planes: slice) -> SlabIndex:
        """Return the (time, depth) index of `planes`."""
        return (self.other_index, planes) if self.relation.axis else (planes, self.other_index)


class Tile(NamedTuple):
    """A rectangle of a slab, with its margin."""

    rows: PaddedSlice
    columns: PaddedSlice

    @classmethod
    def from_crop(cls, crop: Crop | None, size: Shape2D) -> Self:
        """Return the tile that covers `crop`, or else all, of planes of this `size`."""
        rows, columns = (crop or Crop(0, 0, size[1], size[0])).window
        return cls(
            pad_interval(rows, size[0], TILE_MARGIN, TILE_ALIGNMENT),
            pad_interval(columns, size[1], TILE_MARGIN, TILE_ALIGNMENT),
        )

    @property
    def padded(self) -> tuple[slice, slice]:
        """The rows and columns to read, in the coordinates of the image."""
        return self.rows.padded, self.columns.padded

    @property
    def inner(self) -> tuple[slice, slice]:
        """The rows and columns to keep, relative to `padded`."""
        return self.rows.inner, self.columns.inner

    @property
    def origin(self) -> Shape2D:
        """The first row and column of `padded`."""
        return self.rows.padded.start, self.columns.padded.start


class Operation[Statistics](Protocol):
    """Denoising, inpainting or demosaicking, as a function of one slab."""

    @property
    def neighbours(self) -> int:
        """The maximum number of planes on each side that an output plane depends on."""

    def process_slab(
        self, stack: Stack, slab: Slab, output: NDArray[Any], progress: Progress
    ) -> Statistics:
        """Fill `output` with the result for the planes `slab.planes.inner` of `stack`."""


class SlabWriter(Protocol):
    """The destination of a volume's result."""

    def get_sort_key(self, slab: Slab) -> int:
        """Return a key that sorts slabs into the best order for writing."""

    def allocate_slab(self, slab: Slab, input_size: Shape2D) -> NDArray[Any]:
        """Return the (n_planes, n_channels, height, width) array that the operation fills."""

    def write_slab(self, slab: Slab, output: NDArray[Any]) -> None:
        """Store the filled array."""


@dataclass(frozen=True)
class ArrayWriter:
    """A `SlabWriter` whose slabs are views of a five-dimensional array."""

    array: NDArray[Any]

    @classmethod
    def from_image(cls, image: NDArray[Any], channel_axis: int | None) -> Self:
        """Return a writer into `image`, whose axes are in the caller's order."""
        return cls(view_as_volume(np.ma.getdata(image), channel_axis))

    def get_sort_key(self, slab: Slab) -> int:
        """Return a constant, because the order of writing does not matter."""
        return 0

    def allocate_slab(self, slab: Slab, input_size: Shape2D) -> NDArray[Any]:
        """Return the view of the slab's output planes."""
        return self.array[slab.output_index]

    def write_slab(self, slab: Slab, output: NDArray[Any]) -> None:
        """Do nothing, since `output` is a view of the array."""


class VolumeTask[Statistics](NamedTuple):
    """A volume, the operation to apply to it, and the destination of the result."""

    volume: Volume
    operation: Operation[Statistics]
    writer: SlabWriter
    slabs: Sequence[Slab] | None = None  # By default, all those along the estimated axis


def process_volumes[Statistics](
    tasks: Sequence[VolumeTask[Statistics]], progress: Progress
) -> list[Statistics]:
    """Read, process and write each slab of each volume, and return the statistics of each slab."""
    schedule = [
        (task, slab)
        for task in tasks
        for slab in (
            plan_slabs(task.volume, task.operation.neighbours) if task.slabs is None else task.slabs
        )
    ]
    schedule.sort(key=lambda entry: entry[0].writer.get_sort_key(entry[1]))
    statistics = []
    for ((volume, operation, writer, _), slab), slab_progress in split_progress(schedule, progress):
        stack = volume.read_slab(slab.input_index)
        output = writer.allocate_slab(slab, stack.size)
        statistics.append(operation.process_slab(stack, slab, output, slab_progress))
        writer.write_slab(slab, output)
        del stack, output  # Only one slab is in memory at a time.
    return statistics


def plan_slabs(volume: Volume, neighbours: int, along: StackAxis | None = None) -> list[Slab]:
    """Split `volume` into slabs that overlap by up to `neighbours` planes on each side."""
    relation = find_plane_relation(volume, neighbours, along)
    n_planes, values_per_plane = volume.shape[relation.axis], math.prod(volume.shape[2:])
    if relation.radius:
        min_planes, max_planes = SLAB_PLANE_RANGE
        length = min(max(MAX_SLAB_VALUES // values_per_plane, min_planes), max_planes)
        length = max(length, MAX_TILE_VALUES // 2 // values_per_plane)
    elif relation.noise == "independent":
        length = 1
    else:
        length = max(1, TILE_SIZE**2 // values_per_plane)
    intervals = split_interval(slice(0, n_planes), n_planes, length, relation.radius)
    return [
        Slab(planes, other_index, relation)
        for other_index in range(volume.shape[1 - relation.axis])
        for planes in intervals
    ]


def process_tiles(
    output: NDArray[Any],
    process_tile: Callable[[Tile, Progress], NDArray[Any]],
    progress: Progress,
    *,
    image_size: Shape2D | None = None,
    origin: Shape2D = (0, 0),
    values_per_pixel: int = 1,
) -> None:
    """Fill the last two axes of `output` tile by tile.

    `process_tile` returns the result for the padded tile. `output` is the region at `origin` of an
    image of `image_size`, by default all of it. With more `values_per_pixel`, fewer tiles are
    processed at once, and then smaller ones.
    """
    tile_size = min(
        TILE_SIZE, max(4 * TILE_MARGIN, int((MAX_TILE_VALUES / values_per_pixel) ** 0.5))
    )
    axes = zip(origin, output.shape[-2:], image_size or output.shape[-2:], strict=True)
    intervals = [
        split_interval(slice(start, start + length), total, tile_size, TILE_MARGIN, TILE_ALIGNMENT)
        for start, length, total in axes
    ]
    tiles = [Tile(rows, columns) for rows, columns in product(*intervals)]
    # One tile per core is most efficient. The remaining tiles each get all cores in turn.
    n_fitting = MAX_TILE_VALUES // (values_per_pixel * tile_size**2)
    n_threads = min(get_thread_count(), MAX_THREADS)
    n_workers = min(n_threads, MAX_CONCURRENT_TILES, n_fitting)
    n_concurrent = len(tiles) - len(tiles) % n_workers if n_workers > 1 else 0

    def write_tile(tile: Tile, tile_progress: Progress = ignore_progress) -> None:
        """Process `tile` and copy the result, without its margin, to `output`."""
        rows, columns = (
            slice(interval.output.start - start, interval.output.stop - start)
            for interval, start in zip(tile, origin, strict=True)
        )
        output[..., rows, columns] = process_tile(tile, tile_progress)[..., *tile.inner]

    with limit_threads(n_threads):
        finished = map_parallel(write_tile, tiles[:n_concurrent], n_workers=n_workers)
        for n_finished, _ in enumerate(finished, start=1):
            progress(n_finished / len(tiles))
        for index in range(n_concurrent, len(tiles)):
            write_tile(
                tiles[index], scale_progress(progress, index / len(tiles), (index + 1) / len(tiles))
            )
    progress(1)
