"""NumPy's .npy. Its axes are unnamed, so a last axis of length 4 or less is read as channels."""

from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageWriter
from ksvd_denoise.io.formats.science.arrays import ArrayReader, write_array
from ksvd_denoise.io.plane import Plane, PlaneInfo

_MAX_CHANNELS = 4


class Reader(ArrayReader):
    """Reads a row-major or column-major array of two or more dimensions.

    Attributes
    ----------
    stack_shape : list of int
        The lengths of the axes before the rows and columns.
    has_channel_axis : bool
        Whether the last axis is the channel axis.
    """

    def __init__(self, stream: BinaryIO) -> None:
        is_version_1 = npy.read_magic(stream)[0] == 1
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, self._is_column_major, dtype = read_header(stream)
        if len(shape) < 2:
            raise InputError(f"expected an array of at least 2 dimensions, got shape {shape}")
        self.has_channel_axis = len(shape) > 2 and shape[-1] <= _MAX_CHANNELS
        *self.stack_shape, height, width, n_channels = shape + (1,) * (not self.has_channel_axis)
        if not n_channels:
            raise InputError(f"the image is empty (shape {shape})")
        info = PlaneInfo(height, width, dtype, n_channels)
        axes = "Q" * len(self.stack_shape)
        super().__init__("npy", stream, stream.tell(), info, axes, self.stack_shape)

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Read plane `index`."""
        if not self._is_column_major:
            return super()._decode_plane(index, info)
        samples = self._whole_array[np.unravel_index(index, self.stack_shape)]
        return Plane.from_samples(samples.astype(info.dtype, order="C"), has_alpha=False)

    @cached_property
    def _whole_array(self) -> NDArray[Any]:
        """The complete array. In column-major order, each plane is spread over the whole file."""
        self._stream.seek(0)
        return npy.read_array(self._stream)


class Writer(ImageWriter):
    """Writes a row-major array of shape (*stack_shape, height, width[, n_channels])."""

    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Append the pixels of `plane`, after the header if it is the first."""
        if index == 0:
            self._write_header(plane.get_info())
        write_array(self._stream, plane.pixels, plane.pixels.dtype)

    def _write_header(self, info: PlaneInfo) -> None:
        """Write the header of a stack of planes described by `info`."""
        template = self._template
        stack_shape = list(template.get_stack_axes().values()) if template else []
        has_channel_axis = info.n_channels > 1
        if isinstance(template, Reader):
            stack_shape = template.stack_shape
            has_channel_axis |= template.has_channel_axis
        shape = (*stack_shape, info.height, info.width, *[info.n_channels] * has_channel_axis)
        header = {"descr": info.dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(self._stream, header)
