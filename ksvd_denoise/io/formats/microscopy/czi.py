"""Zeiss CZI. czifile assembles the tiles of each scene, at full resolution."""

from typing import Any, BinaryIO

import numpy as np
from czifile import CziFile, CziImage, CziSegment, CziSubBlockDirectorySegmentData
from numpy.typing import NDArray

from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error
from ksvd_denoise.io.formats.microscopy.scenes import (
    MICROMETRES_PER_METRE,
    Coordinates,
    SceneReader,
    SourceImage,
    create_plane_info,
)
from ksvd_denoise.parallel import get_thread_count


class Reader(SceneReader):
    """Reads every scene of a CZI file."""

    def __init__(self, stream: BinaryIO) -> None:
        file = CziFile(stream, squeeze=False)
        # czifile only logs that a file is incomplete, and reads the rest.
        check_not_truncated("metadata", file.header.metadata_position, 1, file.filesize)
        directory = CziSegment(file, file.header.directory_position).data()
        if not isinstance(directory, CziSubBlockDirectorySegmentData):
            raise ValueError("no subblock directory")
        if any(entry.file_part for entry in directory.entries):
            raise create_unsupported_error("CZI images that span several files")
        root = file.xml_element
        elements = [] if root is None else root.findall(".//Dimensions/S/Scenes/Scene")
        names = {element.get("Index"): element.get("Name") for element in elements}
        images = [
            _describe_scene(scene, names.get(str(index)) or scene.name)
            for index, scene in file.scenes.items()
        ]
        super().__init__("czi", stream, images, shares_settings=True)


def _describe_scene(scene: CziImage, name: str) -> SourceImage:
    """Return the description of `scene`. Planes that were not acquired are read as zeros."""
    sizes, starts = dict(scene.sizes), dict(zip(scene.dims, scene.start, strict=True))
    height, width, n_samples = (sizes.pop(axis, 1) for axis in "YXS")
    stored_planes = set()
    for entry in scene.directory_entries:
        spans = dict(zip(entry.dims, zip(entry.start, entry.shape, strict=True), strict=True))
        if any(length > 1 for axis, (_, length) in spans.items() if axis in sizes):
            raise create_unsupported_error("CZI line scans and other multi-plane subblocks")
        stored_planes.add(tuple(spans.get(axis, (0, 1))[0] for axis in sizes))

    def read_pixels(coordinates: Coordinates) -> NDArray[Any]:
        """Return the plane at `coordinates`, within the bounds of the whole scene."""
        selection: dict[str, Any] = {axis: starts[axis] + coordinates[axis] for axis in sizes}
        if tuple(selection.values()) not in stored_planes:
            return np.zeros((height, width, n_samples), scene.dtype)
        plane = scene(roi=scene.bbox, pixeltype=scene.pixeltype, **selection)
        return plane.asarray(maxworkers=get_thread_count())

    spacings = {
        axis: scale * (1 if axis == "T" else MICROMETRES_PER_METRE)
        for axis, scale in scene.coord_scales.items()
    }
    labels = {"C": list(scene.channels)[starts.get("C", 0) :]}
    info = create_plane_info(height, width, n_samples, scene.dtype)
    return SourceImage(name, {"C": 1} | sizes, info, spacings, labels, read_pixels)
