"""A DNG's default crop, black level pattern and gain maps, which rawpy does not provide."""

import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import IntArray
from ksvd_denoise.io.errors import check_not_truncated
from ksvd_denoise.io.metadata.tags import Ifd, IfdStream, TagCode, find_sensor_ifds

_DATA_TAGS = (273, 279), (324, 325)  # The offsets and byte counts of strips, and of tiles.
_BLACK_REPEAT, _BLACK_LEVEL, _BLACK_BY_COLUMN, _BLACK_BY_ROW = range(50713, 50717)
_CROP_ORIGIN, _CROP_SIZE, _ACTIVE_AREA = 50719, 50720, 50829
_OPCODES_BEFORE_DEMOSAICKING, _OPCODES_AFTER_DEMOSAICKING = 51009, 51022
_OPCODE_HEADER = struct.Struct(">I8xI")  # The ID, and the size of the parameters.
_GAIN_MAP_OPCODE = 9
# Area, planes, pitch, grid shape; grid spacing and origin; number of grids.
_GAIN_MAP_HEADER = struct.Struct(">10I4dI")


class _GainMap(NamedTuple):
    """A grid of gains that corrects lens shading. Each pair is for y and x."""

    gains: NDArray[np.float32]
    colours: range  # The colours (0 for red) to which it applies.
    coverage: tuple[range, range]  # The rows and columns to which it applies.
    origin: tuple[float, float]  # In fractions of the active area, like `spacing`.
    spacing: tuple[float, float]


class Corrections:
    """The corrections of the raw file `content`, which has LibRaw's `sizes`. Only a DNG has any.

    Coordinates are those of LibRaw's visible area.

    Attributes
    ----------
    window : (slice, slice)
        The rows and columns of the default crop.
    is_dng, has_gains : bool
        Whether the file is a DNG, and whether it has gain maps.
    """

    def __init__(self, content: bytes, sizes: Any) -> None:
        self._ifd = _find_raw_ifd(content)
        top, left, bottom, right = self._get_values(
            _ACTIVE_AREA, 0, 0, sizes.raw_height, sizes.raw_width
        )
        self._active_size = bottom - top, right - left
        # LibRaw rounds the margins up to whole Bayer blocks.
        self._offset = int(sizes.top_margin - top), int(sizes.left_margin - left)
        self.window = np.s_[0 : sizes.height, 0 : sizes.width]
        if _CROP_SIZE in self._ifd.tags:
            start = self._get_values(_CROP_ORIGIN, 0, 0)[::-1] - self._offset
            bounds = np.array([start, start + self._get_values(_CROP_SIZE)[::-1]])
            (top, left), (bottom, right) = (
                bounds.round().astype(int).clip(0, (sizes.height, sizes.width)).tolist()
            )
            if top < bottom and left < right:
                self.window = np.s_[top:bottom, left:right]
        self._gain_maps = list(_parse_gain_maps(self._ifd))
        self.is_dng, self.has_gains = bool(self._ifd.tags), bool(self._gain_maps)

    def compute_black_levels(self, rows: IntArray, columns: IntArray) -> NDArray[np.float32] | None:
        """Return the black levels of a mosaic, or None if they repeat in each 2×2 block."""
        height, width = self._get_values(_BLACK_REPEAT, 1, 1).astype(int)
        deltas = self._get_values(_BLACK_BY_ROW, 0), self._get_values(_BLACK_BY_COLUMN, 0)
        if max(height, width) <= 2 and not any(map(np.any, deltas)):
            return None
        rows, columns = rows + self._offset[0], columns + self._offset[1]
        pattern = np.resize(self._get_values(_BLACK_LEVEL, 0), (height, width)).astype(np.float32)
        levels = pattern[np.ix_(rows % height, columns % width)]
        levels += deltas[0].take(rows, mode="clip")[:, None]
        levels += deltas[1].take(columns, mode="clip")
        return np.asarray(levels)

    def compute_gains(self, rows: IntArray, columns: IntArray, colour: int) -> NDArray[np.float32]:
        """Return the gain in `rows` and `columns` for samples of `colour`, which is 0 for red."""
        result = np.ones((len(rows), len(columns)), np.float32)
        for gain_map in self._gain_maps:
            if colour in gain_map.colours:
                row_weights = self._compute_weights(gain_map, 0, rows)
                column_weights = self._compute_weights(gain_map, 1, columns)
                if row_weights.any() and column_weights.any():
                    result *= 1 + row_weights @ (gain_map.gains - 1) @ column_weights.T
        return result

    def _compute_weights(
        self, gain_map: _GainMap, axis: int, indices: IntArray
    ) -> NDArray[np.float32]:
        """Return the weight of each grid line of `gain_map` at `indices`, or 0 if it skips them."""
        indices, n_lines = indices + self._offset[axis], gain_map.gains.shape[axis]
        fractions = (indices + 0.5) / self._active_size[axis]
        positions = (fractions - gain_map.origin[axis]) / (gain_map.spacing[axis] or 1)
        distances = abs(positions.clip(0, n_lines - 1)[:, None] - np.arange(n_lines))
        is_covered = np.array([index in gain_map.coverage[axis] for index in indices.tolist()])
        return np.asarray((1 - distances).clip(0) * is_covered[:, None], np.float32)

    def _get_values(self, code: int, *default: float) -> NDArray[np.float64]:
        """Return the numbers in the tag `code`, or `default` if it is absent."""
        values = np.array(self._ifd.tags[code].values if code in self._ifd.tags else default, float)
        return values if values.ndim == 1 else values[:, 0] / values[:, 1].clip(1)


def check_dng_size(content: bytes) -> None:
    """Raise `ValueError` if `content` is a truncated DNG, about which LibRaw writes to stderr."""
    tags = _find_raw_ifd(content).tags
    for codes in _DATA_TAGS:
        values: list[Any] = [tags[code].values.tolist() if code in tags else [] for code in codes]
        for offset, n_bytes in zip(*values, strict=False):
            check_not_truncated("sensor data", offset, n_bytes, len(content))


def _find_raw_ifd(content: bytes) -> Ifd:
    """Return the IFD of a DNG's full-resolution sensor data, or an empty one for other files."""
    if content.startswith((b"II*\0", b"MM\0*")):
        stream = io.BytesIO(content)
        if TagCode.DNG_VERSION in IfdStream(stream).read_first_ifd(strict=False).tags:
            for ifd in find_sensor_ifds(stream):
                if not ifd.get_integer(TagCode.SUBFILE_TYPE, 0):
                    return ifd
    return Ifd()


def _parse_gain_maps(ifd: Ifd) -> Iterator[_GainMap]:
    """Yield the gain maps in the opcode lists of `ifd`, one for each plane that they cover."""
    for code in _OPCODES_BEFORE_DEMOSAICKING, _OPCODES_AFTER_DEMOSAICKING:
        # A mosaic is one plane, which contains all colours.
        is_mosaic = code == _OPCODES_BEFORE_DEMOSAICKING and TagCode.CFA_PATTERN in ifd.tags
        opcodes = io.BytesIO(ifd.get_bytes(code)[4:])  # After their number.
        while len(header := opcodes.read(_OPCODE_HEADER.size)) == _OPCODE_HEADER.size:
            opcode, n_bytes = _OPCODE_HEADER.unpack(header)
            body = opcodes.read(n_bytes)
            if opcode != _GAIN_MAP_OPCODE:
                continue
            top, left, bottom, right, plane, n_planes, y_step, x_step, *grid = (
                _GAIN_MAP_HEADER.unpack_from(body)
            )
            grids = np.frombuffer(body[_GAIN_MAP_HEADER.size :], ">f4").reshape(*grid[:2], grid[6])
            coverage = range(top, bottom, y_step), range(left, right, x_step)
            for index in range(1 if is_mosaic else min(n_planes, 3)):
                colours = range(4) if is_mosaic else range(plane + index, plane + index + 1)
                gains = grids[..., min(index, grid[6] - 1)].astype(np.float32)
                yield _GainMap(gains, colours, coverage, tuple(grid[4:6]), tuple(grid[2:4]))
