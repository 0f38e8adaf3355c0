"""Options that give rectangles of the image as it is displayed."""

from collections.abc import Sequence
from dataclasses import replace

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.metadata.exif import convert_to_stored
from ksvd_denoise.options import Crop, DenoiseOptions


def orient_options(options: DenoiseOptions, reader: ImageReader) -> DenoiseOptions:
    """Return `options` with their rectangles in the stored orientation of `reader`."""
    crop = options.crop and _orient_rectangle(options.crop, reader, "crop")
    return replace(options, crop=crop, noise_region=orient_regions(options.noise_region, reader))


def orient_regions(regions: Sequence[Crop], reader: ImageReader) -> tuple[Crop, ...]:
    """Return the noise `regions` in the stored orientation of `reader`."""
    return tuple(_orient_rectangle(region, reader, "noise_region") for region in regions)


def _orient_rectangle(rectangle: Crop, reader: ImageReader, name: str) -> Crop:
    """Return the stored coordinates of the option `name`, which must fit every plane."""
    stored = {
        convert_to_stored(rectangle, info.height, info.width, reader.metadata.exif, name)
        for info in dict.fromkeys(reader.plane_infos)
    }
    if len(stored) > 1:
        raise InputError(f"{name}={rectangle} does not apply to rotated planes of different sizes")
    return stored.pop()
