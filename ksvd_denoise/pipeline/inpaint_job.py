"""The job that fills the missing pixels of one file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.nodata import add_mask, find_non_finite
from ksvd_denoise.arrays.types import BoolArray
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.metadata.exif import get_orientation, orient_array
from ksvd_denoise.io.metadata.previews import remove_previews
from ksvd_denoise.io.plane import Plane, PlaneInfo, get_full_scale
from ksvd_denoise.options import DenoiseOptions
from ksvd_denoise.pipeline.records import describe_options
from ksvd_denoise.pipeline.result import PlaneSplitter, open_result
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import FileTask, Record
from ksvd_denoise.pipeline.volumes import InputFile
from ksvd_denoise.progress import Progress
from ksvd_denoise.restoration.inpaint import InpaintOperation
from ksvd_denoise.restoration.tiling import VolumeTask, plan_slabs, process_volumes


class Mask(NamedTuple):
    """The pixels to fill, and the EXIF orientation with which they are stored."""

    values: BoolArray
    orientation: int

    def align_with_image(self, info: PlaneInfo, exif: bytes) -> BoolArray:
        """Return the mask in the stored orientation of an image with `info` and `exif`.

        The mask is matched to the displayed image. One without an orientation that fits only the
        stored pixels is matched to those.
        """
        size, orientation = (info.height, info.width), get_orientation(exif)
        aligned = orient_array(self.values, self.orientation, orientation)
        if aligned.shape == size:
            return aligned
        if self.orientation == 1 and self.values.shape == size:
            return self.values
        image_size, mask_size = (
            "{1}×{0}".format(*orient_array(array, orientation).shape)
            for array in (np.broadcast_to(False, size), aligned)
        )
        raise InputError(f"image is {image_size}, but the mask is {mask_size}")


def read_mask(path: Path, max_pixels: int) -> Mask:
    """Return a mask that is true where the image at `path` is neither black nor transparent."""
    with open_input(path, max_pixels) as reader:
        if reader.n_planes > 1:
            raise InputError(f"mask must have one plane, got {reader.n_planes}")
        plane = reader.read_plane(0)
        mask = _reduce_channels(np.ma.filled(plane.to_masked_array(), 0) != 0)
        if not mask.any() and plane.alpha is not None and np.ptp(plane.alpha):
            raise InputError(
                "mask is 0 wherever it is not transparent; set the missing pixels to non-zero"
            )
        return Mask(mask, get_orientation(reader.metadata.exif))


@dataclass(frozen=True)
class InpaintJob:
    """Fills NaN, and the pixels of `mask` or else the transparent and no-data pixels."""

    options: DenoiseOptions
    mask: Mask | None
    option_values: Mapping[str, Any]  # As they were given, for the record

    def __call__(self, task: FileTask, reader: ImageReader, progress: Progress) -> Record:
        """Write the result of `task`, and return the number of filled pixels."""
        reader.metadata = remove_previews(reader.metadata)
        source, hole_counts = InputFile(reader), []
        source.check_axis(self.options.along)
        masks = {
            (info.height, info.width): self.mask
            and self.mask.align_with_image(info, reader.metadata.exif)
            for info in dict.fromkeys(reader.plane_infos)
        }

        def mask_plane(plane: Plane) -> NDArray[Any]:
            """Return the pixels, masked where the file or the mask declares them missing."""
            pixels, mask = plane.to_masked_array(), masks[plane.pixels.shape[:2]]
            return (
                pixels
                if mask is None
                else add_mask(pixels, mask if pixels.ndim == 2 else mask[..., None])
            )

        with open_result(task, source) as result:

            def write_pixels(index: int, pixels: NDArray[Any]) -> None:
                """Write the inpainted plane at `index`."""
                plane, pixels = source.read_plane(index), source.merge_channels(index, pixels)
                holes = _find_holes(plane, masks[plane.pixels.shape[:2]])
                hole_counts.append(np.count_nonzero(holes))
                info = reader.plane_infos[index]
                result.write_plane(index, _merge_filled_pixels(plane, pixels, holes, info))

            volume_tasks = []
            for volume, indices in source.create_volumes(to_array=mask_plane):
                dtype = reader.plane_infos[indices[0, 0]].dtype
                writer = PlaneSplitter(indices, write_pixels, volume.n_channels, dtype)
                operation = InpaintOperation.fit(volume, self.options)
                slabs = plan_slabs(volume, operation.neighbours, self.options.along)
                volume_tasks.append(VolumeTask(volume, operation, writer, slabs))
            process_volumes(volume_tasks, progress)
            if self.mask is None and not any(hole_counts):
                raise InputError("no transparent, no-data or NaN pixels to fill; pass --mask")
        return {"filled_pixels": int(sum(hole_counts))} | describe_options(
            self.option_values, task.options
        )


def _find_holes(plane: Plane, mask: BoolArray | None) -> BoolArray:
    """Return the (height, width) mask of the pixels that the result replaces."""
    if mask is None:
        mask = _reduce_channels(np.ma.getmaskarray(plane.to_masked_array()))
    return mask | _reduce_channels(find_non_finite(plane.pixels))


def _merge_filled_pixels(
    plane: Plane, pixels: NDArray[Any], holes: BoolArray, info: PlaneInfo
) -> Plane:
    """Return `plane` with these `pixels`, in which the `holes` are opaque and no longer missing."""
    # Missing pixels outside the holes were estimated too, but must not change.
    unchanged_mask = np.ma.getmaskarray(plane.to_masked_array()).copy()
    unchanged_mask[holes] = False
    pixels[unchanged_mask] = plane.pixels[unchanged_mask]
    alpha, missing = plane.alpha, plane.missing
    if alpha is not None:
        alpha = np.where(
            holes & (alpha == 0), info.white_level or get_full_scale(alpha.dtype), alpha
        )
    return Plane(pixels, alpha, missing and missing._replace(mask=missing.mask & unchanged_mask))


def _reduce_channels(mask: NDArray[Any]) -> BoolArray:
    """Return a (height, width) mask that is true where `mask` is true in any channel."""
    return np.asarray(np.atleast_3d(mask).any(axis=2))
