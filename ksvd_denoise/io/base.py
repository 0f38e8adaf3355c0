"""The reader and writer interfaces that every image format implements."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import BinaryIO, Self

import numpy as np

from ksvd_denoise.arrays.nodata import can_represent, find_missing
from ksvd_denoise.io.axes import PlaneGrid, PlanePosition, group_into_grids
from ksvd_denoise.io.errors import wrap_decoder_errors
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.metadata.previews import remove_previews
from ksvd_denoise.io.metadata.xmp import remove_attachment_properties
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.io.quantization import QuantizationTable
from ksvd_denoise.io.registry import FORMATS
from ksvd_denoise.io.sensor import Sensor
from ksvd_denoise.options import Crop

_COPY_CHUNK_BYTES = 1 << 20


class ImageReader(ABC):
    """An open image whose headers are parsed. Each format subclasses it to decode the pixels.

    Parameters
    ----------
    format : str
        A key of `FORMATS`.
    stream : binary stream
        The file, which must be seekable.
    plane_infos : sequence of PlaneInfo
        The properties of each plane, in file order.
    metadata : Metadata
        The metadata that can be copied to other formats.
    positions : sequence of PlanePosition, optional
        The coordinates of each plane. By default the planes lie along one undeclared axis.

    Attributes
    ----------
    format, plane_infos, metadata
        As above. The XMP no longer refers to attachments, because no output contains them.
    n_planes : int
        The number of planes.
    nodata : float or None
        A no-data value given by the user, in addition to that of the file.
    has_measurements : bool
        Whether the values are measurements, as opposed to fractions of the dtype's white.
    is_copyable : bool
        Whether other programs would read the planes from a copy of the file.
    crop : Crop or None
        The region that a result of `create_cropped_template` describes.
    """

    def __init__(
        self,
        format: str,
        stream: BinaryIO,
        plane_infos: Sequence[PlaneInfo],
        metadata: Metadata,
        positions: Sequence[PlanePosition] = (),
    ) -> None:
        self.format = format
        self.plane_infos = plane_infos
        self.metadata = replace(metadata, xmp=remove_attachment_properties(metadata.xmp))
        self.n_planes = len(plane_infos)
        self.nodata: float | None = None
        self.has_measurements = not FORMATS[format].is_display_format
        self.is_copyable = True
        self.crop: Crop | None = None
        self._positions = positions or [PlanePosition(depth=z) for z in range(self.n_planes)]
        self._stream = stream
        self._stream_lock = threading.Lock()

    def read_plane(self, index: int) -> Plane:
        """Decode plane `index`, with read-only pixels. Calls may come in any order and thread."""
        info = self.plane_infos[index]
        with self._stream_lock, wrap_decoder_errors(FORMATS[self.format].title):
            plane = self._decode_plane(index, info)
        plane.pixels.flags.writeable = False
        missing = find_missing(plane.pixels, self.get_nodata_values(info), plane.missing)
        return replace(plane, missing=missing)

    def create_cropped_template(self, crop: Crop) -> Self:
        """Return a template for writing the region `crop`. Its planes must not be read."""
        template = copy(self)
        template.crop, template.metadata = crop, remove_previews(self.metadata)
        template.plane_infos = [
            info._replace(height=crop.height, width=crop.width) for info in self.plane_infos
        ]
        return template

    def find_omitted_content(self) -> str | None:
        """Return a name for content that no result has and that the planes do not determine."""
        return "the original data" if FORMATS[self.format].default_output_format else None

    def get_data_set_index(self, index: int) -> int:
        """Return the index of the array, among several in the file, that has plane `index`."""
        return next(iter(self._positions[index].other_indices), 0)

    def get_nodata_values(self, info: PlaneInfo) -> list[float]:
        """Return the file's and the user's no-data values that can occur in a plane of `info`."""
        values = (info.nodata, self.nodata)
        return [value for value in values if value is not None and can_represent(info.dtype, value)]

    def get_series(self) -> list[list[int]]:
        """Return the groups of plane indices that share a noise model: equal channel and info."""
        groups = defaultdict(list)
        for index, info in enumerate(self.plane_infos):
            groups[info, self._positions[index].channel].append(index)
        return list(groups.values())

    def get_plane_grids(self) -> list[PlaneGrid]:
        """Return the grids of neighbours in time and depth. Each plane is in exactly one."""
        return group_into_grids(self._positions, self.plane_infos)

    def get_stack_axes(self) -> dict[str, int]:
        """Return the letter and length of each stack axis for writing another format.

        These are T and Z if the planes form one declared grid in file order, and otherwise Q.
        Axes of length 1 are omitted.
        """
        indices, is_declared = self.get_plane_grids()[0]
        is_regular = is_declared and np.array_equal(indices.ravel(), np.arange(self.n_planes))
        axes = zip("TZ", indices.shape, strict=True) if is_regular else [("Q", self.n_planes)]
        return {axis: length for axis, length in axes if length > 1}

    def read_sensor(self) -> Sensor | None:
        """Return the Bayer mosaic from which the plane is developed, or None if there is none."""
        return None

    def get_quantization_tables(self) -> list[QuantizationTable]:
        """Return the table of Y, or those of Y, Cb and Cr. Empty unless the file is such a JPEG."""
        return []

    def copy_to(self, stream: BinaryIO, start: int = 0, end: int | None = None) -> None:
        """Append the file's bytes from offset `start` to `end` (default: its end) to `stream`."""
        with self._stream_lock:
            end = self._stream.seek(0, 2) if end is None else end
            for offset in range(self._stream.seek(start), end, _COPY_CHUNK_BYTES):
                stream.write(self._stream.read(min(_COPY_CHUNK_BYTES, end - offset)))

    def close(self) -> None:
        """Close the file before `open_image` does. Windows cannot replace an open file."""
        self._stream.close()

    def finish_opening(self) -> None:  # noqa: B027
        """Do the work that must follow the `max_pixels` check, such as detecting truncation."""

    def _read_content(self) -> bytes:
        """Return the bytes of the whole file."""
        self._stream.seek(0)
        return self._stream.read()

    @abstractmethod
    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode plane `index`, which `info` describes. The caller holds the stream lock."""


class ImageWriter(ABC):
    """An encoder that the caller drives: `write_plane` for each plane, then `finish`.

    A writer holds no resource and no plane, so after an error it can simply be discarded.

    Parameters
    ----------
    stream : binary stream
        The destination. It must be empty, seekable and readable.
    template : ImageReader or None
        The open image that supplies the metadata, the axes and the number of planes.
    quality : int or None
        The quality of lossy encoding, 1 to 100, or None for the format's default.
    """

    def __init__(self, stream: BinaryIO, template: ImageReader | None, quality: int | None) -> None:
        self._stream = stream
        self._template = template
        self._quality = quality
        self._n_planes_written = 0

    def write_plane(self, plane: Plane) -> None:
        """Encode `plane` as the next plane in file order."""
        self._encode_plane(self._n_planes_written, plane)
        self._n_planes_written += 1

    def finish(self) -> None:  # noqa: B027
        """Write whatever depends on all the planes or follows them, such as header statistics."""

    def _get_plane_info(self, index: int, plane: Plane) -> PlaneInfo:
        """Describe `plane`, with the colour model, white level and no-data value of its source."""
        return plane.get_info(self._template.plane_infos[index] if self._template else None)

    @abstractmethod
    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Write `plane`, which is plane `index` of the file."""


class SinglePlaneWriter(ImageWriter):
    """Base class for formats that store one plane. The file is complete after `write_plane`."""

    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Write the file, with the template's metadata that is valid for `plane`."""
        metadata = self._template.metadata if self._template else Metadata()
        self._encode_image(
            plane, metadata.remove_mismatched_icc(self._get_plane_info(index, plane).colour_model)
        )

    @abstractmethod
    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write a complete file that contains `plane` and `metadata`."""
