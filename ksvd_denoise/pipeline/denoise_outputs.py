"""The outputs of denoising one file: the result, the residual, the figure and the scores."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
lazy from PIL.Image import Image

from ksvd_denoise.io.metadata.exif import get_orientation, orient_array
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.options import Crop
from ksvd_denoise.pipeline.reencoding import is_change_negligible
from ksvd_denoise.pipeline.reference import ReferenceScorer
from ksvd_denoise.pipeline.result import open_result
from ksvd_denoise.pipeline.streams import write_figure
from ksvd_denoise.pipeline.task import AuxiliaryFiles, FileTask, Record
from ksvd_denoise.pipeline.units import ValueConversion
from ksvd_denoise.pipeline.volumes import InputFile
lazy from ksvd_denoise.pipeline.residual import ResidualFile
lazy from ksvd_denoise.plotting.comparison import draw_comparison

_COPY_NOTE = "copied, because encoding again would lose about as much as denoising gains"


class DenoiseOutputs:
    """Passes each denoised plane of a file to all of its outputs."""

    def __init__(
        self,
        task: FileTask,
        source: InputFile,
        files: AuxiliaryFiles,
        crop: Crop | None,
        conversions: Sequence[ValueConversion],
        resources: ExitStack,
    ) -> None:
        """Open the outputs of `task` within `resources`. They appear when those close."""
        self._task, self._source, self._files = task, source, files
        self._crop, self._conversions = crop, conversions
        self._is_copied = False
        self._figure: Image | None = None
        self._scorer = task.reference and ReferenceScorer(
            task.reference, source.reader, crop, task.options.max_pixels, resources
        )
        self._result = resources.enter_context(
            open_result(task, source, crop=crop, conversions=conversions)
        )
        # It closes before the result, so that its failure leaves the destination intact.
        self._residual = files.residual and ResidualFile(
            files.residual, task, source, crop, resources
        )

    def write_pixels(self, index: int, pixels: NDArray[Any]) -> None:
        """Score, draw and write the denoised plane at `index`."""
        reader = self._source.reader
        pixels = self._source.merge_channels(index, pixels, self._crop)
        if self._result.can_copy and is_change_negligible(
            reader.format, self._read_noisy(index), pixels
        ):
            pixels, self._is_copied = self._read_noisy(index).pixels, True
        if self._scorer:
            self._scorer.add_plane(index, self._read_noisy(index).mask_missing_values(), pixels)
        if self._files.comparison and index == reader.n_planes // 2:
            images = self._read_noisy(index).mask_missing_values(), pixels
            orientation = get_orientation(reader.metadata.exif)
            self._figure = draw_comparison(*(orient_array(image, orientation) for image in images))
        if self._residual:
            self._residual.write_plane(
                index, self._read_noisy(index), pixels, self._conversions[index]
            )
        # A sensor's mosaic has no alpha or missing pixels to carry over, and is slow to develop.
        plane = (
            Plane(pixels)
            if self._source.sensor
            else replace(self._read_noisy(index), pixels=pixels)
        )
        self._result.write_plane(index, plane)

    def finish(self) -> Record:
        """Write the figure, and return the scores and any note."""
        if self._files.comparison and self._figure:
            write_figure(
                self._figure, self._files.comparison, overwrite=self._task.options.overwrite
            )
        return {
            **(self._scorer.get_means() if self._scorer else {}),
            **({"note": _COPY_NOTE} if self._is_copied else {}),
        }

    def _read_noisy(self, index: int) -> Plane:
        """Return the cropped input plane at `index`."""
        plane = self._source.read_plane(index)
        return plane.select_region(self._crop) if self._crop else plane
