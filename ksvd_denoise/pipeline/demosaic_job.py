"""The job that converts one file of Bayer mosaics to colour."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.pipeline.records import describe_options
from ksvd_denoise.pipeline.result import PlaneSplitter, open_result
from ksvd_denoise.pipeline.task import FileTask, Record
from ksvd_denoise.pipeline.volumes import InputFile
from ksvd_denoise.progress import Progress
from ksvd_denoise.restoration.demosaic import DemosaicOperation, check_mosaic_shape
from ksvd_denoise.restoration.tiling import VolumeTask, process_volumes


@dataclass(frozen=True)
class DemosaicJob:
    """Demosaics every plane of a file."""

    operation: DemosaicOperation
    option_values: Mapping[str, Any]  # As they were given, for the record

    def __call__(self, task: FileTask, reader: ImageReader, progress: Progress) -> Record:
        """Write the result of `task`."""
        for info in set(reader.plane_infos):
            channels = (info.n_channels,) if info.n_channels > 1 else ()
            check_mosaic_shape((info.height, info.width, *channels))
        source = InputFile(reader, splits_mosaics=False)
        with open_result(task, source, n_channels=3) as result:

            def write_pixels(index: int, pixels: NDArray[Any]) -> None:
                """Write the colour plane at `index`, with the alpha and no-data of its mosaic."""
                result.write_plane(index, replace(source.read_plane(index), pixels=pixels))

            volume_tasks = []
            for volume, indices in source.create_volumes():
                writer = PlaneSplitter(
                    indices, write_pixels, 3, reader.plane_infos[indices[0, 0]].dtype
                )
                volume_tasks.append(VolumeTask(volume, self.operation, writer))
            process_volumes(volume_tasks, progress)
        return describe_options(self.option_values, task.options)
