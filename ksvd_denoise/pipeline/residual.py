"""The `--residual` file: the input minus the result, as float32."""

import io
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.errors import wrap_file_errors
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo, Scaling
from ksvd_denoise.io.registry import get_format_for_path
from ksvd_denoise.options import Crop
from ksvd_denoise.pipeline.result import open_result
from ksvd_denoise.pipeline.task import FileTask
from ksvd_denoise.pipeline.units import ValueConversion
from ksvd_denoise.pipeline.volumes import InputFile


class ResidualFile:
    """Writes the removed noise of each plane, in the physical units of the input."""

    def __init__(
        self, path: Path, task: FileTask, source: InputFile, crop: Crop | None, resources: ExitStack
    ) -> None:
        """Open the residual of `task` within `resources`. It appears at `path` when they close."""
        reader = source.reader
        options = replace(task.options, format=None, quality=None)
        self._infos = reader.plane_infos
        with wrap_file_errors(path):
            self._file = resources.enter_context(
                open_result(
                    FileTask(task.source, path, get_format_for_path(path), options),
                    source,
                    crop=crop,
                    conversions=[ValueConversion(np.dtype(np.float32))] * reader.n_planes,
                    template=_select_template(reader),
                )
            )

    def write_plane(
        self, index: int, noisy: Plane, pixels: NDArray[Any], conversion: ValueConversion
    ) -> None:
        """Write the difference of `noisy` and its result `pixels`, as `conversion` rounds them."""
        stored = conversion.convert_plane(replace(noisy, pixels=pixels)).pixels
        slope, intercept = conversion.scaling
        residual = np.empty(pixels.shape, np.float32)
        missing_mask = np.broadcast_to(np.ma.getmask(noisy.to_masked_array()), pixels.shape)
        # One row at a time, to avoid float64 copies of the plane.
        with np.errstate(invalid="ignore"):
            for y, row in enumerate(noisy.pixels):
                result_row = np.where(
                    missing_mask[y], row, (np.float64(stored[y]) - intercept) / slope
                )
                residual[y] = (row - result_row) * self._infos[index].scaling.slope
        self._file.write_plane(index, Plane(residual))


class _PlainTemplate(ImageReader):
    """The sizes, axes and EXIF of an image, without the headers that interpret its values."""

    def __init__(self, source: ImageReader, infos: list[PlaneInfo]) -> None:
        super().__init__("npy", io.BytesIO(), infos, Metadata(exif=source.metadata.exif))
        self._stack_axes = source.get_stack_axes()

    def get_stack_axes(self) -> dict[str, int]:
        """Return the stack axes of the source."""
        return self._stack_axes

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Raise `NotImplementedError`, because a template has no pixels."""
        raise NotImplementedError


def _select_template(reader: ImageReader) -> ImageReader:
    """Return a template with the coordinates of `reader`, but no scale, no-data value or alpha."""
    infos = list(map(_remove_interpretation, reader.plane_infos))
    for info, plain_info in dict.fromkeys(zip(reader.plane_infos, infos, strict=True)):
        # A TIFF declares its scale inside descriptions, which are copied as they are.
        scaling = info.scaling if reader.format == "tiff" else Scaling()
        if info._replace(white_level=None, nodata=None, scaling=scaling) != plain_info:
            return _PlainTemplate(reader, infos)
    template = copy(reader)
    template.plane_infos, template.nodata = infos, None
    return template


def _remove_interpretation(info: PlaneInfo) -> PlaneInfo:
    """Return `info` with only its size, dtype and channels."""
    return PlaneInfo(info.height, info.width, info.dtype, info.n_channels, is_mosaic=info.is_mosaic)
