"""MRC, whose header mrcfile interprets. Planes are its sections, in their stored order."""

from typing import Any, BinaryIO

import numpy as np
from mrcfile import utils
from mrcfile.dtypes import HEADER_DTYPE

from ksvd_denoise.io.base import ImageReader, ImageWriter
from ksvd_denoise.io.formats.science.arrays import ArrayReader, StatisticsAccumulator, write_array
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.options import Crop

_IMAGE_STACK, _VOLUME = 0, 1  # Values of the space group field, `ispg`.
_FORMAT_VERSION = 20141
# IMOD identifies its files with a stamp, and a flag after it says whether bytes are signed.
_IMOD_WORDS, _IMOD_STAMP, _SIGNED_BYTES_FLAG = slice(38, 40), 1146047817, 1


class Reader(ArrayReader):
    """Reads an MRC file. `header_bytes` is its main header."""

    def __init__(self, stream: BinaryIO) -> None:
        self.header_bytes = stream.read(HEADER_DTYPE.itemsize)
        header = _parse_header(self.header_bytes)
        dtype = utils.data_dtype_from_header(header)
        stamp, flags = _view_as_words(header)[_IMOD_WORDS]
        if dtype == np.int8 and stamp == _IMOD_STAMP and not flags & _SIGNED_BYTES_FLAG:
            dtype = np.dtype(np.uint8)
        *stack_shape, height, width = map(int, utils.data_shape_from_header(header))
        axes = "T" if header.ispg == _IMAGE_STACK else "QZ"
        axes = axes[len(axes) - len(stack_shape) :]
        if header.nsymbt < 0:
            raise ValueError(f"the extended header has a negative size, nsymbt={header.nsymbt}")
        data_offset = HEADER_DTYPE.itemsize + int(header.nsymbt)
        info = PlaneInfo(height, width, dtype, n_channels=1)
        super().__init__("mrc", stream, data_offset, info, axes, stack_shape)


class Writer(ImageWriter):
    """Writes an MRC file, with the template's headers if it is an MRC."""

    def __init__(self, stream: BinaryIO, template: ImageReader | None, quality: int | None) -> None:
        super().__init__(stream, template, quality)
        self._accumulator = StatisticsAccumulator()

    def finish(self) -> None:
        """Overwrite the header with the final one, which has the statistics of all sections."""
        header = self._header
        header.map = b"MAP "  # Old writers omit both.
        header.machst = utils.machine_stamp_from_byte_order(header.mode.dtype.byteorder)
        header.dmin, header.dmax, header.dmean, header.rms = self._accumulator.compute_statistics()
        self._stream.seek(0)
        self._stream.write(header.tobytes())

    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Append the pixels of `plane`, after a provisional header if it is the first."""
        if index == 0:
            self._header, self._stored_dtype = self._start_file(plane.get_info())
        write_array(self._stream, plane.pixels, self._stored_dtype)
        self._accumulator.add_array(plane.pixels)

    def _start_file(self, info: PlaneInfo) -> tuple[Any, np.dtype[Any]]:
        """Write a provisional header. Return the header for `info`, and the dtype to store."""
        template, dtype = self._template, info.dtype
        if isinstance(template, Reader):
            header = _parse_header(template.header_bytes)
            template.copy_to(self._stream, 0, template.data_offset)  # With the extended header.
            if template.crop:
                _shift_origin(header, template.crop)
        else:
            header = _create_header(info, template)
            self._stream.write(header.tobytes())
        imod_words = _view_as_words(header)[_IMOD_WORDS]
        stamp, flags = imod_words
        if stamp == _IMOD_STAMP and dtype.itemsize == 1:
            imod_words[1] = flags & ~_SIGNED_BYTES_FLAG | (dtype.kind == "i")
            header.mode = 0
        else:
            header.mode = utils.mode_from_dtype(dtype)  # uint8 becomes uint16.
            dtype = utils.data_dtype_from_header(header)
        header.ny, header.nx = info.height, info.width
        return header, dtype


def _parse_header(content: bytes) -> Any:
    """Return the header in `content` as a writable record.

    Many writers omit the machine stamp, so the byte order is that which gives the smaller values.
    """
    candidates = [np.frombuffer(content, HEADER_DTYPE.newbyteorder(order))[:1] for order in "<>"]
    magnitudes = [
        sum(abs(int(candidate[name][0])) for name in ("nx", "ny", "mode", "mapc"))
        for candidate in candidates
    ]
    return candidates[np.argmin(magnitudes)].copy().reshape(()).view(np.recarray)


def _shift_origin(header: Any, crop: Crop) -> None:
    """Update `header`, so that the voxels of `crop` keep their coordinates.

    Programs use the origin in ångströms if it is not zero, and else the indices of the first voxel.
    """
    if not any(header.origin.item()):
        header.nxstart += crop.left
        header.nystart += crop.top
        return
    for axis_number, offset in (header.mapc, crop.left), (header.mapr, crop.top):
        axis = "xyz"[axis_number - 1]
        header.origin[axis] += offset * header.cella[axis] / max(header[f"m{axis}"], 1)


def _view_as_words(header: Any) -> Any:
    """Return a writable view of `header` as 32-bit integers."""
    return np.asarray(header).reshape(1).view(header.mode.dtype)


def _create_header(info: PlaneInfo, template: ImageReader | None) -> Any:
    """Return a header for planes of `info`: a volume if `template` has only a Z axis."""
    header: Any = np.zeros((), HEADER_DTYPE).view(np.recarray)
    header.nversion = _FORMAT_VERSION
    header.mapc, header.mapr, header.maps = 1, 2, 3
    header.cellb = (90, 90, 90)
    header.nz = template.n_planes if template else 1
    is_volume = template is not None and list(template.get_stack_axes()) == ["Z"]
    header.ispg = _VOLUME if is_volume else _IMAGE_STACK
    header.mx, header.my, header.mz = info.width, info.height, header.nz if is_volume else 1
    return header
