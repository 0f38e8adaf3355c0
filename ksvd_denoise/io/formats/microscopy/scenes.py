"""Arranging the images of a microscope's file as scenes with time, depth and channel axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.formats.science.arrays import list_positions
from ksvd_denoise.io.metadata.model import Metadata, Scene
from ksvd_denoise.io.plane import Plane, PlaneInfo

type Coordinates = dict[str, int]  # The index along each axis, by its letter.

MICROMETRES_PER_METRE = 1e6
_CHANNEL_AXES = ("C", "λ", "Λ")  # The last two are emission and excitation wavelengths.


class SourceImage(NamedTuple):
    """An array of planes, as a vendor's library describes it.

    Attributes
    ----------
    name : str
        Its name, which may be empty.
    sizes : dict
        The length of each axis that the planes are stacked along.
    info : PlaneInfo
        The properties of every plane.
    spacings : dict
        As in `Scene`. Values that are not positive and finite mean unknown.
    labels : dict
        For some axes, the name of each index.
    read_pixels : callable
        Returns the samples of the plane at the coordinates for all of `sizes`.
    """

    name: str
    sizes: Mapping[str, int]
    info: PlaneInfo
    spacings: Mapping[str, float]
    labels: Mapping[str, Sequence[str]]
    read_pixels: Callable[[Coordinates], NDArray[Any]]

    @property
    def scene_axes(self) -> list[str]:
        """The axes that OME lacks, such as stage position or tile."""
        return [axis for axis in self.sizes if axis not in ("T", "Z", *_CHANNEL_AXES)]

    @property
    def scene_shape(self) -> tuple[int, int, int]:
        """The `Scene.shape` of its scenes."""
        n_channels = math.prod(self.sizes.get(axis, 1) for axis in _CHANNEL_AXES)
        return self.sizes.get("T", 1), self.sizes.get("Z", 1), n_channels

    def list_coordinates(self, axes: Sequence[str]) -> list[Coordinates]:
        """Return all combinations of indices along those of `axes` that the image has."""
        axes = [axis for axis in axes if axis in self.sizes]
        ranges = (range(self.sizes[axis]) for axis in axes)
        return [dict(zip(axes, indices, strict=True)) for indices in product(*ranges)]

    def create_name(self, prefix: str, coordinates: Coordinates) -> str:
        """Return `prefix` and the label of each coordinate, in characters that XML allows."""
        words = [prefix]
        for axis, index in coordinates.items():
            labels = self.labels.get(axis, ())
            label = labels[index] if index < len(labels) else ""
            words.append(label or (f"{axis}{index}" if self.sizes[axis] > 1 else ""))
        return "".join(filter(str.isprintable, " ".join(filter(None, words))))


class SceneReader(ImageReader):
    """Reads `images` plane by plane. Each index along an axis that OME lacks is a scene.

    With `shares_settings`, all images are of one acquisition, so a channel has one noise model.
    """

    def __init__(
        self, format: str, stream: BinaryIO, images: Sequence[SourceImage], *, shares_settings: bool
    ) -> None:
        if not images:
            raise InputError("the file contains no image")
        self._addresses: list[tuple[SourceImage, Coordinates]] = []
        scenes, positions, first_channel = [], [], 0
        for index, image in enumerate(images):
            n_scenes = math.prod(image.sizes[axis] for axis in image.scene_axes)
            for position in list_positions("PTZC", (n_scenes, *image.scene_shape), index):
                positions.append(position._replace(channel=first_channel + position.channel))
            first_channel += 0 if shares_settings else image.scene_shape[2]
            scenes += _create_scenes(image)
            plane_axes = [*image.scene_axes, "T", "Z", *_CHANNEL_AXES]
            self._addresses += product([image], image.list_coordinates(plane_axes))
        infos = [image.info for image, _ in self._addresses]
        super().__init__(format, stream, infos, Metadata(scenes=tuple(scenes)), positions)

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Read one plane, as a copy that does not refer to the library's buffers."""
        image, coordinates = self._addresses[index]
        samples = np.array(image.read_pixels(coordinates), info.dtype)
        shape = info.height, info.width, info.n_channels + info.has_alpha
        return Plane.from_samples(samples.reshape(shape), info.has_alpha)


def create_plane_info(height: int, width: int, n_samples: int, dtype: np.dtype[Any]) -> PlaneInfo:
    """Describe a grey, RGB or RGBA plane. float16, which OME lacks, becomes float32."""
    if dtype.kind not in "uif":
        raise InputError(f"pixels of type {dtype.name} are not supported")
    dtype = np.dtype(np.float32 if dtype == np.float16 else dtype.name)
    has_alpha = n_samples == 4
    return PlaneInfo(height, width, dtype, n_samples - has_alpha, has_alpha)


def _create_scenes(image: SourceImage) -> list[Scene]:
    """Return a scene for each combination of indices along `image.scene_axes`."""
    channels = image.list_coordinates(_CHANNEL_AXES)
    channel_names = tuple(image.create_name("", coordinates) for coordinates in channels)
    spacings = {
        axis: float(spacing)
        for axis in "XYZT"
        if 0 < (spacing := abs(image.spacings.get(axis, 0))) < math.inf
    }
    return [
        Scene(
            image.create_name(image.name, coordinates), image.scene_shape, channel_names, spacings
        )
        for coordinates in image.list_coordinates(image.scene_axes)
    ]
