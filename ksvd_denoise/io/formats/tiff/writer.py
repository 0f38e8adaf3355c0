"""Writing planes as TIFF pages, stored like their source pages."""

import json
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC, TiffWriter

from ksvd_denoise.io.base import ImageReader, ImageWriter
from ksvd_denoise.io.formats.tiff import copied_tags, ome
from ksvd_denoise.io.formats.tiff.crop import adapt_to_crop
from ksvd_denoise.io.formats.tiff.reader import SUBFILE_MASK, Reader
from ksvd_denoise.io.formats.tiff.samples import SampleStorage, build_encoding_options
from ksvd_denoise.io.metadata import exif
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.metadata.previews import remove_ifd_previews
from ksvd_denoise.io.metadata.tags import ASCII, Ifd, IfdStream, Tag, TagCode
from ksvd_denoise.io.plane import Plane, PlaneInfo

CLASSIC_TIFF_BYTES = 3_900_000_000  # 4 GiB, minus a margin for tags and incompressible noise.


class Writer(ImageWriter):
    """Writes each plane as a page, followed by a mask page if its source page has one."""

    def __init__(self, stream: BinaryIO, template: ImageReader | None, quality: int | None) -> None:
        super().__init__(stream, template, quality)
        self._source = template if isinstance(template, Reader) else None
        self._metadata = template.metadata if template else Metadata()
        self._is_contiguous = self._is_single_page = False
        self._child_ifds_by_page: dict[int, dict[int, Ifd]] = {}
        self._written_infos: list[PlaneInfo] = []
        self._n_pages = 0

    def finish(self) -> None:
        """Write the pending IFDs, then the EXIF and GPS IFDs, which tifffile does not write."""
        self._file.close()
        if self._child_ifds_by_page:
            IfdStream(self._stream).attach_children(self._child_ifds_by_page)
        if self._metadata.scenes:
            ome.attach_description(self._stream, self._metadata.scenes, self._written_infos)

    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Write the page of `plane`, stored like its source page if the template is a TIFF."""
        if index == 0:
            self._file = self._start_file(plane.get_info())
        source, template = self._source, self._template
        info = self._get_plane_info(index, plane)
        self._written_infos.append(info)
        if source:
            storage, ifd = _adapt_source_page(source, index, info)
            ifd = ifd if self._metadata.allows_previews else remove_ifd_previews(ifd)
        else:
            storage = SampleStorage(PHOTOMETRIC.MINISWHITE if info.zero_is_white else None)
            metadata = self._metadata.convert_cicp_to_icc(info.colour_model)
            ifd = exif.create_page_ifd(metadata.remove_mismatched_icc(info.colour_model))
            info = info._replace(white_level=None)  # `convert_plane` rescaled to the full range.
            if template and template.n_planes > 1 and index == 0 and not metadata.scenes:
                _add_shape_description(ifd, template, plane)
        if info.nodata is not None:
            text = repr(info.nodata).removesuffix(".0")
            ifd.tags[TagCode.GDAL_NODATA] = Tag.from_bytes(ASCII, text.encode() + b"\0")
        if self._is_contiguous:
            storage = replace(storage, is_compressed=False)
        if ifd.children:
            self._child_ifds_by_page[self._n_pages] = ifd.children
        must_be_contiguous = bool(source and source.is_contiguous_with_previous(index))
        self._file.write(
            **build_encoding_options(plane, info, storage),
            **copied_tags.build_tag_options(ifd, storage.photometric),
            contiguous=self._is_contiguous or must_be_contiguous,
            truncate=self._is_contiguous and self._is_single_page,
        )
        self._n_pages += 1
        if source and source.has_mask(index) and plane.missing:
            self._write_mask_page(~np.atleast_3d(plane.missing.mask).all(axis=2))

    def _start_file(self, first_info: PlaneInfo) -> TiffWriter:
        """Choose the file's structure from its first plane, and write the TIFF header."""
        source = self._source
        source_infos = self._template.plane_infos if self._template else []
        is_large = _estimate_max_bytes(first_info, source_infos) > CLASSIC_TIFF_BYTES
        if source and source.is_imagej:  # ImageJ reads neither BigTIFF nor gaps between planes.
            self._is_contiguous = source.n_planes > 1
            self._is_single_page = source.is_single_page_stack or is_large
        elif source and source.is_single_page_stack:
            # Only tifffile's description locates the planes after the first.
            self._is_contiguous = self._is_single_page = _has_same_channels(first_info, source, 0)
        # Some tag values are copied as bytes, so the byte order must be that of their source.
        byte_order: Any = source.ifd_stream.byte_order if source else self._metadata.exif_byte_order
        is_bigtiff = bool(source and source.ifd_stream.is_bigtiff) or (
            is_large and not self._is_contiguous
        )
        return TiffWriter(self._stream, bigtiff=is_bigtiff, byteorder=byte_order, ome=False)

    def _write_mask_page(self, valid_mask: NDArray[np.bool_]) -> None:
        """Write `valid_mask`, shape (height, width), as the mask of the previous page."""
        self._file.write(
            valid_mask,
            photometric=PHOTOMETRIC.MASK,
            subfiletype=SUBFILE_MASK,
            compression="zlib",
            metadata=None,
            software=False,
        )
        self._n_pages += 1


def _adapt_source_page(source: Reader, index: int, info: PlaneInfo) -> tuple[SampleStorage, Ifd]:
    """Return the storage and tags of plane `index` of `source`, adapted to a result of `info`."""
    storage, ifd = source.storages[index], source.read_plane_ifd(index)
    if source.whole_plane_infos[index].nodata != info.nodata:
        ifd.tags.pop(TagCode.GDAL_NODATA, None)
    if source.crop:
        ifd = adapt_to_crop(ifd, source.crop, source.whole_plane_infos[index])
    if info.dtype.name != source.plane_infos[index].dtype.name:
        ifd = copied_tags.adapt_to_dtype(ifd, info.dtype)
        # A colour map has one entry for each value of the old dtype.
        if storage.photometric == PHOTOMETRIC.PALETTE:
            storage = replace(storage, photometric=None)
    if _has_same_channels(info, source, index):
        return storage, ifd
    if storage.is_indexed:
        ifd.tags.pop(TagCode.GDAL_NODATA, None)  # That palette index has become alpha.
    ifd = copied_tags.adapt_to_colour_model(ifd, info.colour_model)
    return SampleStorage(is_compressed=storage.is_compressed), ifd


def _add_shape_description(ifd: Ifd, template: ImageReader, plane: Plane) -> None:
    """Add tifffile's description of the stack axes to `ifd`, if all planes are like `plane`."""
    if len(set(template.plane_infos)) == 1:
        stack_axes, plane_shape = template.get_stack_axes(), plane.pixels.shape
        axes = "".join(stack_axes) + "YXS"[: len(plane_shape)]
        text = json.dumps({"shape": [*stack_axes.values(), *plane_shape], "axes": axes})
        ifd.tags[TagCode.DESCRIPTION] = Tag.from_bytes(ASCII, text.encode() + b"\0")


def _has_same_channels(info: PlaneInfo, source: Reader, index: int) -> bool:
    """Return whether a result of `info` has the stored channels of plane `index` of `source`."""
    source_info = source.plane_infos[index]
    is_same = (info.n_channels, info.has_alpha) == (source_info.n_channels, source_info.has_alpha)
    return is_same and not source.storages[index].is_indexed


def _estimate_max_bytes(first_info: PlaneInfo, source_infos: Sequence[PlaneInfo]) -> int:
    """Return an upper bound on the pixel data, if every plane may grow as the first one did."""
    n_bytes = 0
    for info in source_infos:
        n_channels = max(info.n_channels, first_info.n_channels)
        dtype = max(info.dtype, first_info.dtype, key=attrgetter("itemsize"))
        n_bytes += info._replace(n_channels=n_channels, dtype=dtype).n_bytes
    return n_bytes or first_info.n_bytes
