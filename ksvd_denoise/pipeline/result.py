"""Writing the result of a task: from slabs in any order to planes in the file's order."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import IntArray, Shape2D
from ksvd_denoise.errors import wrap_file_errors
from ksvd_denoise.io.base import ImageReader, ImageWriter
from ksvd_denoise.io.bilevel import has_only_colours
from ksvd_denoise.io.image import check_format_supports, open_writer
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.io.registry import FORMATS, get_format_for_path
from ksvd_denoise.options import Crop
from ksvd_denoise.pipeline.destinations import is_in_place
from ksvd_denoise.pipeline.streams import open_output
from ksvd_denoise.pipeline.task import STDIO, FileTask, get_input_name, get_output_name
from ksvd_denoise.pipeline.units import ValueConversion, plan_conversion
from ksvd_denoise.pipeline.volumes import InputFile
from ksvd_denoise.restoration.tiling import Slab


@dataclass(frozen=True)
class PlaneSplitter:
    """A `SlabWriter` that passes each plane, with its index in the file, to a callback."""

    plane_indices: IntArray  # (n_times, n_slices)
    write_pixels: Callable[[int, NDArray[Any]], None]  # Takes pixels shaped like `Plane.pixels`.
    n_channels: int
    dtype: np.dtype[Any]
    crop: Crop | None = None

    def get_sort_key(self, slab: Slab) -> int:
        """Return the index in the file of the slab's first output plane."""
        return int(self.plane_indices[slab.output_index][0])

    def allocate_slab(self, slab: Slab, input_size: Shape2D) -> NDArray[Any]:
        """Return an array for the slab's output, with the channels interleaved as in files."""
        size = (self.crop.height, self.crop.width) if self.crop else input_size
        n_planes = len(self.plane_indices[slab.output_index])
        return np.empty((n_planes, *size, self.n_channels), self.dtype).transpose(0, 3, 1, 2)

    def write_slab(self, slab: Slab, output: NDArray[Any]) -> None:
        """Pass on each plane of `output`."""
        planes = output[:, 0] if self.n_channels == 1 else output.transpose(0, 2, 3, 1)
        for index, pixels in zip(
            self.plane_indices[slab.output_index].tolist(), planes, strict=True
        ):
            self.write_pixels(index, pixels)


class ResultFile:
    """Encodes result planes in the file's order, or copies the input if no plane has changed."""

    def __init__(
        self,
        task: FileTask,
        source: InputFile,
        template: ImageReader,
        conversions: Sequence[ValueConversion],
        stream: BinaryIO,
        resources: ExitStack,
    ) -> None:
        self._task, self._source, self._template = task, source, template
        self._conversions, self._stream, self._resources = conversions, stream, resources
        self._format = get_result_format(task, template)
        is_reencoded = task.options.quality and FORMATS[self._format].has_quality
        is_same_file = template is source.reader and self._format == template.format
        self._is_copy = is_same_file and template.is_copyable and not is_reencoded
        # Whether there are 1-bit planes, and all results so far have only the colours of theirs
        self._is_bilevel = any(info.bilevel_palette for info in template.plane_infos)
        self._next_index = 0
        # Planes that are not yet encoded: their offset in the spool, or None if they are unchanged
        self._pending: dict[int, int | None] = {}

    @property
    def can_copy(self) -> bool:
        """Whether the input is copied if the remaining planes are unchanged."""
        return self._is_copy

    def write_plane(self, index: int, plane: Plane) -> None:
        """Accept the result for the plane at `index` in the file, in the input's units."""
        plane = self._conversions[index].convert_plane(plane)
        self._is_bilevel = self._is_bilevel and self._keeps_bit_depth(index, plane)
        if self._is_copy and plane.equals(self._source.read_plane(index)):
            self._pending[index] = None
            return
        self._is_copy = False
        # The planes of a stack need one bit depth, which is known only when the last has arrived.
        if not self._is_bilevel or len(self._pending) == self._template.n_planes - 1:
            self._encode_pending()
            if index == self._next_index:
                self._encode_plane(plane)
                self._encode_pending()
                return
        with wrap_file_errors(get_output_name(self._task.destination)):
            self._pending[index] = self._spool.seek(0, os.SEEK_END)
            pickle.dump(plane, self._spool)
            self._spool.flush()

    def finish(self) -> None:
        """Copy the input's bytes if all planes were unchanged."""
        if self._is_copy:
            self._template.copy_to(self._stream)

    def _keeps_bit_depth(self, index: int, plane: Plane) -> bool:
        """Return false if the input plane at `index` has 1 bit, but its result needs more."""
        info = self._template.plane_infos[index]
        if not info.bilevel_palette:
            return True
        result_info = plane.get_info()
        is_same_type = (result_info.dtype, result_info.n_channels) == (info.dtype, info.n_channels)
        has_mask = info.has_alpha or plane.missing or self._template.get_nodata_values(info)
        return (
            is_same_type and not has_mask and has_only_colours(plane.pixels, info.bilevel_palette)
        )

    def _encode_pending(self) -> None:
        """Encode the pending planes that are next in the file."""
        while self._next_index in self._pending:
            if (offset := self._pending.pop(self._next_index)) is None:
                self._encode_plane(self._source.read_plane(self._next_index))
            else:
                self._spool.seek(offset)
                self._encode_plane(pickle.load(self._spool))

    def _encode_plane(self, plane: Plane) -> None:
        """Encode the next plane of the file."""
        if self._is_bilevel:
            palette = self._template.plane_infos[self._next_index].bilevel_palette
            plane = replace(plane, bilevel_palette=palette)
        with wrap_file_errors(get_output_name(self._task.destination)):
            self._writer.write_plane(plane)
        self._next_index += 1

    @cached_property
    def _writer(self) -> ImageWriter:
        """The format's writer, which is opened at the first changed plane."""
        quality = self._task.options.quality
        return self._resources.enter_context(
            open_writer(self._stream, self._format, template=self._template, quality=quality)
        )

    @cached_property
    def _spool(self) -> BinaryIO:
        """An unnamed file beside the destination, for planes that arrive early."""
        directory = self._task.destination.parent
        return self._resources.enter_context(tempfile.TemporaryFile(dir=directory))


@contextmanager
def open_result(
    task: FileTask,
    source: InputFile,
    *,
    crop: Crop | None = None,
    n_channels: int | None = None,
    conversions: Sequence[ValueConversion] = (),
    template: ImageReader | None = None,
) -> Iterator[ResultFile]:
    """Yield the result of `task`, which replaces its destination only if the block succeeds.

    `conversions` has an item for each plane. By default the dtypes, like `n_channels`, are the
    source's, and the source is the `template` that supplies the headers. A format that cannot hold
    the result is rejected before the block.
    """
    reader = source.reader
    template = template or reader
    template = template.create_cropped_template(crop) if crop else template
    with wrap_file_errors(get_input_name(task.source)):
        format = get_result_format(task, reader)
        conversions = conversions or [
            plan_conversion(reader, info, format) for info in reader.plane_infos
        ]
        dtypes = [conversion.dtype for conversion in conversions]
        check_format_supports(template, format, n_channels=n_channels, dtypes=dtypes)
        copies_time = task.options.preserve_times and task.source != STDIO
        mtime_ns = task.source.stat().st_mtime_ns if copies_time else None
    with open_output(
        task.destination, overwrite=task.options.overwrite, mtime_ns=mtime_ns
    ) as stream:
        with ExitStack() as resources:
            result = ResultFile(task, source, template, conversions, stream, resources)
            with wrap_file_errors(get_input_name(task.source)):
                yield result
            result.finish()
        if is_in_place(task):
            reader.close()  # Windows cannot replace an open file.


def get_result_format(task: FileTask, reader: ImageReader) -> str:
    """Return the format that `task` requests, or else the source's if that can be written."""
    fallback = FORMATS[reader.format].default_output_format
    if task.format or not fallback:
        return task.format or reader.format
    # The source is in a read-only format, perhaps under another name, as a HEIC named .jpg is.
    suffix_format = get_format_for_path(task.destination)
    if suffix_format and not FORMATS[suffix_format].default_output_format:
        return suffix_format
    return fallback
