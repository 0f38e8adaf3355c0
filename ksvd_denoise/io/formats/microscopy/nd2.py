"""Nikon ND2. Each stage position is a scene."""

from typing import Any, BinaryIO, cast

import numpy as np
from nd2 import ND2File
from numpy.typing import NDArray

from ksvd_denoise.io.formats.microscopy.scenes import (
    Coordinates,
    SceneReader,
    SourceImage,
    create_plane_info,
)


class Reader(SceneReader):
    """Reads every position of an ND2 file. Frames that were not acquired are read as zeros."""

    def __init__(self, stream: BinaryIO) -> None:
        self._file = file = ND2File(cast(Any, stream))
        self._loop_sizes = {axis: size for axis, size in file.sizes.items() if axis not in "CYXS"}
        n_samples = file.sizes.get("S", 1)
        self._frame_shape = -1, file.sizes.get("Y", 1), file.sizes.get("X", 1), n_samples
        channels = file.metadata.channels or []
        labels = {"C": [channel.channel.name for channel in channels]}
        spacings = {}
        for channel in channels[:1]:
            steps = zip(
                "XYZ", channel.volume.axesCalibration, channel.volume.axesCalibrated, strict=True
            )
            spacings = {axis: step for axis, step, is_calibrated in steps if is_calibrated}
        for loop in file.experiment:
            if loop.type == "TimeLoop":
                spacings["T"] = (loop.parameters.periodDiff.avg or loop.parameters.periodMs) / 1000
            elif loop.type == "XYPosLoop":
                labels["P"] = [point.name or "" for point in loop.parameters.points]
        sizes = self._loop_sizes | {"C": file.sizes.get("C", 1)}
        info = create_plane_info(*self._frame_shape[1:], file.dtype)
        image = SourceImage("", sizes, info, spacings, labels, self._read_pixels)
        super().__init__("nd2", stream, [image], shares_settings=True)

    def _read_pixels(self, coordinates: Coordinates) -> NDArray[Any]:
        """Return one channel of the frame at `coordinates`."""
        indices = [coordinates[axis] for axis in self._loop_sizes]
        frame_index = np.ravel_multi_index(indices, list(self._loop_sizes.values()))
        frame = self._file.read_frame(frame_index)
        # nd2 puts the components of a channel last, although it counts them as channels unless
        # there are three. Those are in the order blue, green, red.
        _, height, width, n_samples = self._frame_shape
        frame = frame.reshape(-1, height, width, self._file.components_per_channel)
        if n_samples == 3:
            return frame[coordinates["C"], ..., ::-1]
        channel, component = divmod(coordinates["C"], frame.shape[3])
        return frame[channel, ..., component]
