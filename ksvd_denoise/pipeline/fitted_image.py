"""An open image with the operations fitted to it, which denoises and describes its planes."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from statistics import mean
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import IntArray
from ksvd_denoise.options import VOLUME_AXES, Crop, DenoiseOptions, StackAxis
from ksvd_denoise.pipeline import records
from ksvd_denoise.pipeline.result import PlaneSplitter
from ksvd_denoise.pipeline.task import AuxiliaryFiles, FileOptions, Record
from ksvd_denoise.pipeline.units import ValueConversion
from ksvd_denoise.pipeline.volumes import FileVolume, InputFile
from ksvd_denoise.progress import Progress
from ksvd_denoise.restoration.denoise_operation import (
    DenoiseOperation,
)
from ksvd_denoise.restoration.dictionary_selection import DictionaryChoice
from ksvd_denoise.restoration.raw import RawOperation
from ksvd_denoise.restoration.tiling import Slab, VolumeTask, plan_slabs, process_volumes


class FittedSeries(NamedTuple):
    """The operation for one series, and the volumes to apply it to."""

    operation: DenoiseOperation | RawOperation
    volumes: list[FileVolume]
    conversion: ValueConversion
    needs_float: bool = False


class _PlaneStatistics(NamedTuple):
    """What was removed from one plane, and how."""

    sigma: float
    n_hot_pixels: int
    choice: DictionaryChoice
    axis: StackAxis | None  # None if the plane was denoised alone


@dataclass(frozen=True)
class _RecordingOperation:
    """An `Operation` that stores the statistics of each plane before the plane is written."""

    operation: DenoiseOperation | RawOperation
    plane_indices: IntArray
    statistics: dict[int, _PlaneStatistics]

    @property
    def neighbours(self) -> int:
        """The maximum number of planes on each side that are denoised jointly."""
        return self.operation.neighbours

    def process_slab(
        self, stack: Stack, slab: Slab, output: NDArray[Any], progress: Progress
    ) -> None:
        """Fill `output` as the operation does, and store its statistics."""
        sigma, counts, choice = self.operation.process_slab(stack, slab, output, progress)
        axis = self.operation.options.along or VOLUME_AXES[slab.relation.axis]
        for index, count in zip(
            self.plane_indices[slab.output_index].tolist(), counts, strict=True
        ):
            self.statistics[index] = _PlaneStatistics(
                sigma, count, choice, axis if slab.relation.radius else None
            )


@dataclass(frozen=True)
class FittedImage:
    """An open file or series of frames, with the noise models and dictionaries for its planes."""

    options: DenoiseOptions  # As they were given
    files: AuxiliaryFiles
    source: InputFile
    crop: Crop | None  # In the stored orientation
    all_series: list[FittedSeries]
    conversions: list[ValueConversion]  # One for each plane
    note: str | None
    statistics: dict[int, _PlaneStatistics] = field(default_factory=dict)

    def denoise_planes(
        self,
        write_pixels: Callable[[int, NDArray[Any]], None],
        progress: Progress,
        skipped_indices: Container[int] = (),
    ) -> None:
        """Pass each result to `write_pixels`, omitting slabs that have only `skipped_indices`."""
        volume_tasks = []
        for series in self.all_series:
            for volume, indices in series.volumes:
                info = self.source.reader.plane_infos[indices[0, 0]]
                writer = PlaneSplitter(
                    indices,
                    write_pixels,
                    info.n_channels if self.source.sensor else volume.n_channels,
                    self.conversions[indices[0, 0]].get_working_dtype(info.dtype),
                    series.operation.options.crop,
                )
                operation = _RecordingOperation(series.operation, indices, self.statistics)
                slabs = [
                    slab
                    for slab in plan_slabs(volume, operation.neighbours, self.options.along)
                    if any(index not in skipped_indices for index in indices[slab.output_index])
                ]
                volume_tasks.append(VolumeTask(volume, operation, writer, slabs))
        process_volumes(volume_tasks, progress)

    def describe_planes(self, indices: range, file_options: FileOptions) -> Record:
        """Return the fields of the record of the file that has the denoised planes at `indices`."""
        options, planes = self.options, [self.statistics[index] for index in indices]
        choices = list(dict.fromkeys(plane.choice for plane in planes))
        axes = {plane.axis for plane in planes}
        values = records.get_option_values(options) | {"noise_from": self.files.noise_from}
        # Demosaicking uses even a rejected dictionary, so only the given options repeat that run.
        if not (self.source.sensor and choices[0].rejection):
            values |= records.resolve_dictionary_options(options, choices)
        if len(axes) == 1:
            values["along"] = planes[0].axis or options.along
        record = {
            "sigma": mean(plane.sigma for plane in planes),
            "hot_pixels": sum(plane.n_hot_pixels for plane in planes),
            **records.describe_choices(options, choices),
            **({"note": self.note} if self.note else {}),
        }
        if self.source.reader.n_planes > 1:
            record["axis_used"] = " and ".join(sorted(filter(None, axes))) or None
        return record | records.describe_options(values, file_options)
