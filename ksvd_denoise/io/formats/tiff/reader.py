"""Reading the planes of a TIFF file. A file that could be read only in part is rejected."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import BinaryIO

import numpy as np
from tifffile import TiffFile, TiffPage

from ksvd_denoise.arrays.nodata import MissingValues
from ksvd_denoise.io.axes import PlanePosition
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.errors import create_unsupported_error
from ksvd_denoise.io.formats.tiff import copied_tags, ome, samples, stacks
from ksvd_denoise.io.formats.tiff.crop import remove_imagej_selections
from ksvd_denoise.io.metadata import exif
from ksvd_denoise.io.metadata.tags import ASCII, Ifd, IfdStream, Tag, TagCode
from ksvd_denoise.io.plane import Plane, PlaneInfo, Scaling
from ksvd_denoise.io.registry import DEFAULT_MAX_PIXELS

# The keys are tifffile's page flags, without the prefix "is_".
_UNSUPPORTED_VARIANTS = {
    "lsm": "Zeiss LSM files",
    "eer": "EER files",
    "volumetric": "TIFF files with three-dimensional tiles",
    **dict.fromkeys(("svs", "ndpi", "scn", "bif", "qpi", "philips"), "whole-slide scans"),
}
_SUBFILE_REDUCED, SUBFILE_MASK = 1, 4  # Bits of a page's subfile type.
_MAX_PAGES = 2**32
_CAMERA_TAGS = 271, 272, 274, 306, 315, 33432  # Make, model, orientation, date, artist, copyright
_WIDTH_TAG = 256
_STK_PLANES_TAG = 33629  # MetaMorph's tag with one value for each plane of the page.


class Reader(ImageReader):
    """Reads the full-resolution pages of a TIFF or BigTIFF file, with their masks.

    Attributes
    ----------
    ifd_stream : IfdStream
        Access to the uninterpreted tags.
    is_imagej : bool
        Whether the file has an ImageJ description and is not OME.
    is_single_page_stack : bool
        Whether several planes share one IFD.
    storages : tuple of SampleStorage
        How each plane is stored.
    whole_plane_infos : tuple of PlaneInfo
        The properties of each plane before any crop.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.ifd_stream = IfdStream(stream)
        self._page_index_by_offset, self._mask_offset_by_page = _classify_pages(self.ifd_stream)
        page_offsets = list(self._page_index_by_offset)
        stream.seek(0)
        with np.errstate(all="ignore"):  # tifffile divides by zero in unused MetaMorph tags.
            # Without these arguments, tifffile opens other files that this one names.
            self._file = TiffFile(
                stream, _multifile=False, is_mmstack=False, is_ndtiff=False, is_stk=False
            )
        self._reject_unsupported_variants()
        self.is_imagej = self._file.is_imagej and not self._file.is_ome

        self._truncation_message: str | None = None
        self._contiguous_page_offsets = set()
        # Thousands of pages share a few descriptions.
        intern_description = cache(lambda description: description)
        description_by_offset, scaling = {}, samples.get_scaling(self._file)
        previous_data_end = 0
        for offset in page_offsets:
            page = self._read_page(offset)
            if page.is_contiguous and page.dataoffsets[0] == previous_data_end:
                self._contiguous_page_offsets.add(offset)
            previous_data_end = page.dataoffsets[0] + page.nbytes
            info, storage = samples.describe_page(page)
            description_by_offset[offset] = intern_description(
                (info._replace(scaling=scaling), storage)
            )
            self._truncation_message = _find_missing_data(page) or self._truncation_message

        declared_stacks = stacks.find_stacks(self._file)
        self._addresses = stacks.list_plane_addresses(declared_stacks, page_offsets)
        self.is_single_page_stack = len(self._addresses) > len(page_offsets)
        position_by_address = dict(stacks.iterate_plane_positions(declared_stacks))
        positions = []
        for index, address in enumerate(self._addresses):
            position = position_by_address.get(address, PlanePosition())
            positions.append(position if position.is_declared else position._replace(depth=index))
        descriptions = (description_by_offset[address.page_offset] for address in self._addresses)
        infos, storages = zip(*descriptions, strict=True)
        self.storages: tuple[samples.SampleStorage, ...] = storages
        first_ifd = copied_tags.remove_stack_descriptions(self._read_ifd(0))
        metadata = exif.extract_metadata(first_ifd, self.ifd_stream.byte_order)
        super().__init__("tiff", stream, infos, metadata, positions)
        is_scientific = self.is_imagej or self._file.is_ome or self._file.is_geotiff
        self.has_measurements = is_scientific or scaling != Scaling()
        self.whole_plane_infos = infos
        self.is_copyable = not self._starts_with_thumbnail()

    def finish_opening(self) -> None:
        """Raise `ValueError` if pixel data or planes are missing."""
        if self._truncation_message:
            raise ValueError(self._truncation_message)
        if self.is_imagej:
            stacks.check_imagej_plane_count(self._file, self.n_planes)

    def find_omitted_content(self) -> str | None:
        """Return a name for any Photoshop layers or pyramid levels. A thumbnail does not count."""
        first_page = self._file.pages.first
        if TagCode.PHOTOSHOP_LAYERS in first_page.tags:
            return "its Photoshop layers"
        n_kept_pages = len(self._page_index_by_offset) + len(self._mask_offset_by_page)
        has_overviews = first_page.is_tiled and len(self._file.pages) > n_kept_pages
        return "its pyramid levels or SubIFDs" if has_overviews or first_page.subifds else None

    def read_plane_ifd(self, index: int) -> Ifd:
        """Return the IFD of plane `index`, with OME page indices that omit the thumbnails."""
        with self._stream_lock:
            ifd = self._read_ifd(index)
            if index == 0 and self._file.is_ome:
                old_indices = self._page_index_by_offset.values()
                xml = self.ifd_stream.read_first_ifd().get_bytes(TagCode.DESCRIPTION)
                xml = ome.renumber_pages(xml, {old: new for new, old in enumerate(old_indices)})
                ifd.tags[TagCode.DESCRIPTION] = Tag.from_bytes(ASCII, xml)
            if index == 0 and self.crop and self.is_imagej:
                ifd = remove_imagej_selections(ifd, self._file)
            return ifd

    def has_mask(self, index: int) -> bool:
        """Return whether plane `index` has a mask page."""
        return self._addresses[index].page_offset in self._mask_offset_by_page

    def is_contiguous_with_previous(self, index: int) -> bool:
        """Return whether the data of plane `index` must directly follow that of the previous one.

        tifffile may read a series that it stored without gaps as one block, ignoring the IFDs.
        """
        page_offset = self._addresses[index].page_offset
        return self._file.is_shaped and page_offset in self._contiguous_page_offsets

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode plane `index`, and mark the pixels that its mask page excludes as missing."""
        address = self._addresses[index]
        page = self._read_page(address.page_offset)
        shift = address.index_in_page * page.nbytes
        page.dataoffsets = tuple(offset + shift for offset in page.dataoffsets)
        plane = samples.decode_page(page, info, self.storages[index])
        if not self.has_mask(index):
            return plane
        mask_page = self._read_page(self._mask_offset_by_page[address.page_offset])
        shape = info.height, info.width
        if mask_page.shape != shape:
            raise ValueError(f"the mask has shape {mask_page.shape}, expected {shape}")
        if message := _find_missing_data(mask_page):
            raise ValueError(message)
        mask = np.broadcast_to(np.atleast_3d(mask_page.asarray() == 0), (*shape, info.n_channels))
        missing = MissingValues(mask.reshape(plane.pixels.shape), plane.pixels, ())
        return replace(plane, missing=missing)

    def _starts_with_thumbnail(self) -> bool:
        """Return whether the first page, which most programs display, is not a plane."""
        return self._file.pages.first.offset not in self._page_index_by_offset

    def _read_ifd(self, index: int) -> Ifd:
        """Return the IFD of plane `index`. The first gets the camera's tags from a thumbnail."""
        ifd = self.ifd_stream.read_ifd(self._addresses[index].page_offset)
        if index == 0 and self._starts_with_thumbnail():
            thumbnail = self.ifd_stream.read_first_ifd()
            ifd.tags = thumbnail.select_tags(_CAMERA_TAGS) | ifd.tags
            ifd.children = thumbnail.children | ifd.children
        return ifd

    def _read_page(self, offset: int) -> TiffPage:
        """Return tifffile's interpretation of the IFD at `offset`."""
        self._file.filehandle.seek(offset)
        with np.errstate(all="ignore"):  # As in `__init__`.
            return TiffPage(self._file, index=0)

    def _reject_unsupported_variants(self) -> None:
        """Raise `InputError` for a vendor format whose pages are not simply its planes."""
        for flag, file_kind in _UNSUPPORTED_VARIANTS.items():
            if getattr(self._file.pages.first, f"is_{flag}"):
                raise create_unsupported_error(file_kind)
        stk_tag = self.ifd_stream.read_first_ifd().tags.get(_STK_PLANES_TAG)
        if stk_tag and len(stk_tag.values) > 1:
            raise create_unsupported_error("MetaMorph STK stacks")


def _classify_pages(ifd_stream: IfdStream) -> tuple[dict[int, int], dict[int, int]]:
    """Return the index of each image page and the offset of its mask, both by page offset.

    Thumbnails count as image pages only if there is no other.
    """
    images: dict[int, int] = {}
    thumbnails: dict[int, int] = {}
    mask_offsets: dict[int, int] = {}
    for index, offset, ifd in _iterate_ifds(ifd_stream):
        subfile_type = ifd.get_integer(TagCode.SUBFILE_TYPE, 0)
        is_reduced = subfile_type & _SUBFILE_REDUCED
        if not subfile_type & SUBFILE_MASK:
            (thumbnails if is_reduced else images)[offset] = index
        elif images and not is_reduced:
            mask_offsets[next(reversed(images))] = offset
    if not images and not thumbnails:
        raise ValueError("no image pages")
    return dict(sorted((images or thumbnails).items(), key=itemgetter(1))), mask_offsets


def _iterate_ifds(ifd_stream: IfdStream) -> Iterator[tuple[int, int, Ifd]]:
    """Yield the index, offset and content of each page, followed by its full-resolution SubIFDs.

    Indices sort the SubIFDs after all pages, so the descriptions of the pages stay valid.
    """
    visited_offsets = set()
    for index, (offset, page) in enumerate(ifd_stream.iterate_pages()):
        yield index, offset, page
        is_thumbnail = page.get_integer(TagCode.SUBFILE_TYPE, 0) & _SUBFILE_REDUCED
        pointers = page.tags.get(TagCode.SUB_IFDS)
        child_index = index
        for child_offset in pointers.values.tolist() if pointers else ():
            while child_offset and child_offset not in visited_offsets:
                visited_offsets.add(child_offset)
                child = ifd_stream.read_ifd(child_offset)
                # Not every writer marks the levels of a pyramid as reduced.
                if is_thumbnail or child.get_integer(_WIDTH_TAG, 0) >= page.get_integer(
                    _WIDTH_TAG, 0
                ):
                    child_index += _MAX_PAGES
                    yield child_index, child_offset, child
                child_offset = child.next_offset


def _find_missing_data(page: TiffPage) -> str | None:
    """Return an error message if `page` lacks strips or tiles, which tifffile would zero-fill."""
    if page.tilelength * page.tilewidth > DEFAULT_MAX_PIXELS:  # tifffile would allocate them.
        raise ValueError(f"tiles of {page.tilewidth}×{page.tilelength} pixels are too large")
    segment_ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    data_end, file_size = max(segment_ends), page.parent.filehandle.size
    if len(segment_ends) < (n_expected := math.prod(page.chunked)):
        return f"expected {n_expected} strips or tiles, found {len(segment_ends)}"
    # An interrupted writer leaves byte counts of 0. In a tiled file, GDAL marks empty tiles so.
    if not page.is_tiled and not all(page.databytecounts):
        return f"the page at offset {page.offset} has a strip of 0 bytes"
    if data_end > file_size:
        return f"truncated pixel data: it extends to offset {data_end}, file size is {file_size}"
    return None
