"""Locating planes and their axes from ImageJ, OME and tifffile descriptions.

tifffile calls a series "truncated" if all its planes follow one page, without pages of their own.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tifffile import COMPRESSION, TiffFile, TiffPageSeries

from ksvd_denoise.io.axes import PlanePosition, iterate_positions
from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error


class PlaneAddress(NamedTuple):
    """The location of a plane in its file.

    Attributes
    ----------
    page_offset : int
        The offset of the IFD that describes the plane.
    index_in_page : int
        The index among the planes of that IFD. Above 4 GiB, ImageJ writes only one IFD.
    """

    page_offset: int
    index_in_page: int = 0


def find_stacks(file: TiffFile) -> list[TiffPageSeries]:
    """Return the series whose axes `file` declares. Grouping plain pages would be slow."""
    if file.is_imagej or file.is_ome or file.is_fluoview or file.is_scanimage:
        return list(file.series)
    try:
        # `series` is lazy: it parses the descriptions when it is first iterated.
        return list(file.series) if file.is_shaped else []
    except ValueError, TypeError, KeyError:  # A caption such as "shape=round" is only text.
        return []


def list_plane_addresses(
    stacks: list[TiffPageSeries], page_offsets: list[int]
) -> list[PlaneAddress]:
    """Return the address of each plane in a file with `stacks` and pages at `page_offsets`."""
    single_page_stacks = [stack for stack in stacks if stack.is_truncated]
    if not single_page_stacks:
        return [PlaneAddress(offset) for offset in page_offsets]
    if len(page_offsets) > 1:
        raise create_unsupported_error("TIFF files with several series and planes without an IFD")
    stack = single_page_stacks[0]
    file_size = stack.keyframe.parent.filehandle.size
    check_not_truncated("stack", stack.keyframe.dataoffsets[0], stack.nbytes, file_size)
    return [PlaneAddress(page_offsets[0], index) for index in range(_count_planes(stack))]


def iterate_plane_positions(
    stacks: list[TiffPageSeries],
) -> Iterator[tuple[PlaneAddress, PlanePosition]]:
    """Yield the address of each plane in `stacks` and its position along the axes of its stack."""
    for stack_index, stack in enumerate(stacks):
        n_planes, n_axes = _count_planes(stack), 0
        while math.prod(stack.shape[:n_axes]) < n_planes:
            n_axes += 1
        positions = iterate_positions(stack.axes[:n_axes], stack.shape[:n_axes], stack_index)
        if stack.kind == "imagej" and not stack.is_truncated:
            # A slice that another program extracted keeps the description of the whole stack.
            n_planes = len(stack.keyframe.parent.pages)
        elif stack.kind == "shaped" and n_planes == 1:
            continue  # A plain page, written by a separate call of tifffile.
        for index, position in enumerate(islice(positions, n_planes)):
            page, index_in_page = (stack[0], index) if stack.is_truncated else (stack[index], 0)
            if page is not None:  # The rest of an OME data set may be in other files.
                yield PlaneAddress(page.offset, index_in_page), position


def check_imagej_plane_count(file: TiffFile, n_planes: int) -> None:
    """Raise `ValueError` if `file` declares more than `n_planes`. tifffile only logs that."""
    first_page = file.pages.first
    # ImageJ itself writes uncompressed data after the IFD.
    is_from_other_program = (
        first_page.compression != COMPRESSION.NONE or first_page.offset > first_page.dataoffsets[0]
    )
    if n_planes == 1 and is_from_other_program:
        return  # That program extracted one slice and copied the description of the stack.
    # Bio-Formats counts the samples of an RGB page as images.
    n_declared = int((file.imagej_metadata or {}).get("images", 1)) // first_page.samplesperpixel
    if n_planes < n_declared:
        raise ValueError(f"the ImageJ description declares {n_declared} planes, found {n_planes}")


def _count_planes(stack: TiffPageSeries) -> int:
    """Return the number of planes that `stack` declares."""
    return stack.size // stack.keyframe.size
