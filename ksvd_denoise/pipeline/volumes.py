"""The planes of an open file as `Volume` objects."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.nodata import FillPolicy
from ksvd_denoise.arrays.types import IntArray
from ksvd_denoise.arrays.volume import SlabIndex, Volume
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.io.sensor import Sensor
from ksvd_denoise.options import VOLUME_AXES, Channels, Crop, StackAxis
from ksvd_denoise.pipeline.mosaics import merge_mosaic, split_mosaic

_CAMERA_FORMATS = {"raw", "heic"}


class FileVolume(NamedTuple):
    """A volume, and the (n_times, n_slices) indices of its planes in the file."""

    volume: Volume
    plane_indices: IntArray


class Series(NamedTuple):
    """The planes of one channel, shape and dtype, which share a noise model and a dictionary."""

    info: PlaneInfo
    sample_volume: Volume  # All of the planes in file order, to take a sample from
    volumes: list[FileVolume]  # One for each stage position, for example


class InputFile:
    """An open image that keeps the planes of its latest slab, so that they are decoded once.

    If `splits_mosaics`, the volume of a Bayer mosaic has four channels of half its size.
    """

    def __init__(self, reader: ImageReader, *, splits_mosaics: bool = True) -> None:
        self.reader, self._splits_mosaics = reader, splits_mosaics
        self._slab_planes: dict[int, Plane] = {}

    @cached_property
    def sensor(self) -> Sensor | None:
        """The Bayer mosaic of a camera raw file."""
        return self.reader.read_sensor()

    def check_axis(self, along: StackAxis | None) -> None:
        """Raise `InputError` if a stack of the file declares only the other axis than `along`."""
        if along is None:
            return
        axis = VOLUME_AXES.index(along)
        for indices, is_declared in self.reader.get_plane_grids():
            if is_declared and indices.shape[axis] == 1 < indices.size:
                raise InputError(
                    f"along={along}, but the image's only stack axis is {VOLUME_AXES[1 - axis]}"
                )

    def read_plane(self, index: int) -> Plane:
        """Return the plane at `index` in the file."""
        return self._slab_planes.get(index) or self.reader.read_plane(index)

    def create_volumes(
        self,
        fill_policy: FillPolicy = "none",
        *,
        to_array: Callable[[Plane], NDArray[Any]] = Plane.to_masked_array,
    ) -> list[FileVolume]:
        """Return the volumes of the file. `to_array` declares the missing values of a plane."""
        return [
            FileVolume(self._create_volume(indices, fill_policy, to_array), indices)
            for indices, _ in self.reader.get_plane_grids()
        ]

    def create_series(self, fill_policy: FillPolicy) -> list[Series]:
        """Return the volumes of the file, grouped into series."""
        by_first_index = {
            int(part.plane_indices[0, 0]): part for part in self.create_volumes(fill_policy)
        }
        all_series = []
        for indices in self.reader.get_series():
            volumes = [by_first_index[index] for index in indices if index in by_first_index]
            row = np.array([indices])
            sample_volume = self._create_volume(row, fill_policy, Plane.to_masked_array)
            all_series.append(Series(self.reader.plane_infos[indices[0]], sample_volume, volumes))
        return all_series

    def merge_channels(
        self, index: int, pixels: NDArray[Any], crop: Crop | None = None
    ) -> NDArray[Any]:
        """Return the result `pixels` of a volume as the plane at `index`, or as its `crop`."""
        info = self.reader.plane_infos[index]
        size = crop or info
        return merge_mosaic(pixels, size.height, size.width) if info.is_mosaic else pixels

    def get_channels(self, requested: Channels | None) -> Channels | None:
        """Return the `channels` option. A camera's format implies that three channels are RGB."""
        return requested or ("rgb" if self.reader.format in _CAMERA_FORMATS else None)

    def _create_volume(
        self,
        plane_indices: IntArray,
        fill_policy: FillPolicy,
        to_array: Callable[[Plane], NDArray[Any]],
    ) -> Volume:
        """Return the volume of the planes at these (n_times, n_slices) indices."""
        info = self.reader.plane_infos[plane_indices[0, 0]]
        splits_mosaic = self._splits_mosaics and info.is_mosaic

        def read_source(index: SlabIndex) -> NDArray[Any]:
            """Return the planes at `index` as one array, with any declared mask."""
            arrays = map(to_array, self._read_slab_planes(plane_indices[index].tolist()))
            return _stack_planes(list(map(split_mosaic, arrays) if splits_mosaic else arrays))

        shape = info.n_channels, info.height, info.width
        if splits_mosaic:
            shape = 4, (info.height + 1) // 2, (info.width + 1) // 2
        return Volume((*plane_indices.shape, *shape), read_source, fill_policy)

    def _read_slab_planes(self, indices: Sequence[int]) -> list[Plane]:
        """Return the planes at `indices`, and keep them in place of the previous slab's."""
        for index in self._slab_planes.keys() - indices:
            del self._slab_planes[index]
        self._slab_planes = {index: self.read_plane(index) for index in indices}
        return list(self._slab_planes.values())


def _stack_planes(planes: list[NDArray[Any]]) -> NDArray[Any]:
    """Return (n_planes, n_channels, height, width) for planes whose channels, if any, come last."""
    planes = [plane if plane.ndim == 3 else plane[..., None] for plane in planes]
    if len(planes) == 1:
        stack = planes[0][None]
    else:
        stack = (np.ma.stack if any(map(np.ma.is_masked, planes)) else np.stack)(planes)
    return stack.transpose(0, 3, 1, 2)
