"""Image files of one layout, read as the consecutive time points of one stack."""

import io
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ksvd_denoise.io.axes import PlaneGrid
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.io.quantization import QuantizationTable
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import FileOptions

# Frames of several planes stay open between slabs, well within the usual limit of 256 descriptors.
_MAX_OPEN_FRAMES = 64


class FrameSequence(ImageReader):
    """The planes of all frames, one frame after the other.

    Parameters
    ----------
    paths : sequence of Path
        The frames in order of time. They must have the same planes and axes.
    template : ImageReader
        One of the frames, which must stay open. It supplies the layout and the JPEG tables.
    options : FileOptions
        The options for reading the frames.
    """

    def __init__(self, paths: Sequence[Path], template: ImageReader, options: FileOptions) -> None:
        infos = list(template.plane_infos) * len(paths)
        super().__init__(template.format, io.BytesIO(), infos, template.metadata)
        self.nodata, self.has_measurements = template.nodata, template.has_measurements
        self._paths, self._template, self._options = paths, template, options
        self._first_indices = range(0, self.n_planes, template.n_planes)
        self._open_frames: OrderedDict[int, tuple[ImageReader, ExitStack]] = OrderedDict()

    def get_data_set_index(self, index: int) -> int:
        """Return the index, within its frame, of the array that has plane `index`."""
        return self._template.get_data_set_index(index % self._template.n_planes)

    def get_series(self) -> list[list[int]]:
        """Return each series of a frame, continued through all frames."""
        return [
            [first + index for first in self._first_indices for index in indices]
            for indices in self._template.get_series()
        ]

    def get_plane_grids(self) -> list[PlaneGrid]:
        """Return each grid of a frame, continued along time through all frames."""
        return [
            PlaneGrid(
                np.concatenate([first + indices for first in self._first_indices]), is_declared
            )
            for indices, is_declared in self._template.get_plane_grids()
        ]

    def get_quantization_tables(self) -> list[QuantizationTable]:
        """Return the tables of the template."""
        return self._template.get_quantization_tables()

    def close(self) -> None:
        """Close the frames that are open, except the template."""
        self._close_frames(max_remaining=0)

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Read plane `index` from its frame."""
        frame_index, plane_index = divmod(index, self._template.n_planes)
        if frame_index not in self._open_frames:
            resources, options = ExitStack(), self._options
            frame = open_input(self._paths[frame_index], options.max_pixels, options.nodata)
            self._open_frames[frame_index] = resources.enter_context(frame), resources
        self._open_frames.move_to_end(frame_index)
        plane = self._open_frames[frame_index][0].read_plane(plane_index)
        self._close_frames(max_remaining=_MAX_OPEN_FRAMES if self._template.n_planes > 1 else 0)
        return plane

    def _close_frames(self, max_remaining: int) -> None:
        """Close the frames that were read least recently."""
        while len(self._open_frames) > max_remaining:
            _, (_, resources) = self._open_frames.popitem(last=False)
            resources.close()
