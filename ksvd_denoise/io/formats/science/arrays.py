"""Code shared by the formats that store a header followed by contiguous uncompressed planes."""

import math
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.axes import PlanePosition, iterate_positions
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.io.registry import FORMATS

_MAX_PLANES_PER_ARRAY = 1_000_000


class ArrayReader(ImageReader):
    """Reads a file that contains one row-major array. A subclass parses the header.

    Parameters
    ----------
    format : str
        A key of `FORMATS`.
    stream : binary stream
        The file.
    data_offset : int
        The offset of the first plane.
    stored_info : PlaneInfo
        The properties of every plane, with the dtype in the byte order of the file.
    axes : str
        The letters of the axes before the rows and columns.
    stack_shape : sequence of int
        The lengths of those axes.
    """

    def __init__(
        self,
        format: str,
        stream: BinaryIO,
        data_offset: int,
        stored_info: PlaneInfo,
        axes: str,
        stack_shape: Sequence[int],
    ) -> None:
        dtype = stored_info.dtype
        if dtype.name not in FORMATS[format].dtypes:
            raise create_unsupported_error(f"{FORMATS[format].title} files of {dtype.name} values")
        self.data_offset, self._stored_dtype = data_offset, dtype
        info = stored_info._replace(dtype=dtype.newbyteorder("="))
        positions = list_positions(axes, stack_shape)
        super().__init__(format, stream, [info] * len(positions), Metadata(), positions)

    def finish_opening(self) -> None:
        """Raise `ValueError` if the file is too short for its array."""
        n_bytes = self.n_planes * self.plane_infos[0].n_bytes
        check_not_truncated("array", self.data_offset, n_bytes, self._stream.seek(0, 2))

    def find_omitted_content(self) -> str | None:
        """Return a name for any bytes after the array, such as a second array."""
        end_offset = self.data_offset + self.n_planes * self.plane_infos[0].n_bytes
        return "the data after its array" if self._stream.seek(0, 2) > end_offset else None

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Read plane `index` and convert it to the native byte order."""
        self._stream.seek(self.data_offset + index * info.n_bytes)
        values = np.frombuffer(self._stream.read(info.n_bytes), self._stored_dtype)
        samples = values.astype(info.dtype, copy=False).reshape(info.height, info.width, -1)
        return Plane.from_samples(samples, has_alpha=False)


def list_positions(axes: str, shape: Sequence[int], data_set_index: int = 0) -> list[PlanePosition]:
    """Return the results of `iterate_positions`, or raise `InputError` for none or too many."""
    if min(shape, default=1) < 1:
        raise InputError(f"the image is empty (stack shape {tuple(shape)})")
    if (n_planes := math.prod(shape)) > _MAX_PLANES_PER_ARRAY:
        raise InputError(f"{n_planes:,} planes are over the limit of {_MAX_PLANES_PER_ARRAY:,}")
    return list(iterate_positions(axes, shape, data_set_index))


def write_array(stream: BinaryIO, array: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """Append the values of `array` to `stream` as `dtype`, in row-major order."""
    stream.write(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)


class Statistics(NamedTuple):
    """The minimum, maximum, mean and standard deviation of a set of values."""

    minimum: float
    maximum: float
    mean: float
    standard_deviation: float


class StatisticsAccumulator:
    """Collects the statistics of the finite, unmasked values of several arrays."""

    def __init__(self) -> None:
        self._summaries: list[tuple[float, ...]] = []  # Count, min, max, mean and variance.

    def add_array(self, array: NDArray[Any]) -> None:
        """Include the values of `array`, which may be a masked array."""
        values = np.ma.getdata(array)[np.ma.filled(np.isfinite(array), False)]
        if values.size:
            with np.errstate(over="ignore"):
                mean, variance = values.mean(dtype=float), values.var(dtype=float)
            self._summaries.append((values.size, values.min(), values.max(), mean, variance))

    def compute_statistics(self) -> Statistics:
        """Return the statistics of all the values added, or zeros if there are none."""
        summaries = np.array(self._summaries or [(1, 0, 0, 0, 0)], float)
        counts, minima, maxima, means, variances = summaries.T
        with np.errstate(all="ignore"):
            mean = np.average(means, weights=counts)
            variance = np.average(variances + (means - mean) ** 2, weights=counts)
        return Statistics(minima.min(), maxima.max(), mean, variance**0.5)
