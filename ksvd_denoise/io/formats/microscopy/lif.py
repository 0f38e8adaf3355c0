"""Leica LIF, a collection of independent images."""

from typing import Any, BinaryIO

import numpy as np
from liffile import LifFile, LifImage, LifImageABC
from numpy.typing import NDArray

from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error
from ksvd_denoise.io.formats.microscopy.scenes import (
    MICROMETRES_PER_METRE,
    Coordinates,
    SceneReader,
    SourceImage,
    create_plane_info,
)

_NANOMETRES_PER_METRE = 1e9


class Reader(SceneReader):
    """Reads every image of a LIF file."""

    def __init__(self, stream: BinaryIO) -> None:
        file = LifFile(stream)
        images = [_describe_image(image, file.filesize) for image in file.images]
        super().__init__("lif", stream, images, shares_settings=False)


def _describe_image(image: LifImageABC, file_size: int) -> SourceImage:
    """Return the description of `image`. The rows of an XZ or XT scan become its Y axis."""
    if not isinstance(image, LifImage):
        raise create_unsupported_error("LIF files with raw FLIM data")
    check_not_truncated("image", image.memory_block.offset, image.nbytes, file_size)
    frame_sizes = dict(image.frames.frame_sizes)
    n_samples = frame_sizes.pop("S", 1)
    if len(frame_sizes) != 2:
        raise create_unsupported_error("LIF files with spectra or other non-planar data")
    (row_axis, height), (column_axis, width) = frame_sizes.items()
    # OME's Z is the axis across the planes, which in an XZ scan is Y.
    file_axes = {
        "Z" if axis == "Y" and row_axis == "Z" else axis: axis
        for axis in image.sizes
        if axis not in image.frames.frame_sizes
    }
    coords = image.coords
    steps = {axis: coords[axis][1] - coords[axis][0] for axis in "XYZT" if axis in coords}
    spacings = {"T": steps.pop("T", 0) if "T" in file_axes else 0}
    for axis, file_axis in ("X", column_axis), ("Y", row_axis), ("Z", file_axes.get("Z")):
        if file_axis in ("X", "Y", "Z"):
            spacings[axis] = steps.get(file_axis, 0) * MICROMETRES_PER_METRE
    labels = {"C": coords.get("C", np.empty(0)).tolist()}
    for axis, kind in ("λ", "emission"), ("Λ", "excitation"):
        wavelengths = coords.get(axis, np.empty(0)) * _NANOMETRES_PER_METRE
        labels[axis] = [f"{kind} {wavelength:g} nm" for wavelength in wavelengths]

    def read_pixels(coordinates: Coordinates) -> NDArray[Any]:
        """Return the frame at `coordinates`."""
        indices: dict[str, Any] = {file_axes[axis]: index for axis, index in coordinates.items()}
        return image.frame(**indices)

    sizes = {axis: image.sizes[file_axis] for axis, file_axis in file_axes.items()}
    info = create_plane_info(height, width, n_samples, image.dtype)
    return SourceImage(image.path, sizes, info, spacings, labels, read_pixels)
