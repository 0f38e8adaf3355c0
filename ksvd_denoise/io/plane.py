"""What readers return and writers take: a plane and its properties."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.nodata import MissingValues, mask_plane
from ksvd_denoise.io.bilevel import BilevelPalette
from ksvd_denoise.io.registry import ColourModel
from ksvd_denoise.options import Crop

_COLOUR_MODEL_BY_CHANNEL_COUNT: dict[int, ColourModel] = {1: "grey", 3: "RGB"}


def get_full_scale(dtype: np.dtype[Any]) -> int:
    """Return the default value of white and of full opacity in `dtype`: its maximum, or 1."""
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def get_white_level(bit_depth: int) -> int | None:
    """Return `PlaneInfo.white_level` for unsigned samples of `bit_depth` bits."""
    return None if bit_depth in (8, 16, 32, 64) else int(2**bit_depth - 1)


class Scaling(NamedTuple):
    """The linear mapping `slope * value + intercept`."""

    slope: float = 1
    intercept: float = 0

    def get_float_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the smallest float type in which mapped values of `dtype` stay distinct."""
        has_large_offset = abs(self.intercept) > 2**23 * abs(self.slope)  # float32 has 24 bits.
        return np.result_type(dtype, np.float64 if has_large_offset else np.float32)

    def map_values(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the mapped `values` as floats. The identity returns `values` itself."""
        if self == Scaling():
            return values
        mapped = values.astype(self.get_float_dtype(values.dtype))
        mapped *= self.slope
        mapped += self.intercept
        return mapped


class PlaneInfo(NamedTuple):
    """The properties of a plane that are known without decoding it.

    Attributes
    ----------
    height, width : int
        The size in pixels.
    dtype : numpy.dtype
        The type of the decoded samples.
    n_channels : int
        The number of channels, excluding alpha.
    has_alpha : bool
        Whether the plane has an alpha channel.
    is_cmyk : bool
        Whether its four channels are CMYK.
    zero_is_white : bool
        Whether 0 is displayed as white.
    white_level : int or None
        The largest valid value, if it is below the maximum of `dtype`: 4095 for 12 bits.
    nodata : float or None
        The value with which the file marks missing pixels.
    bilevel_palette : BilevelPalette or None
        The two decoded colours, if the file stores one bit for each pixel.
    scaling : Scaling
        The mapping from stored to physical values that the header declares.
    is_mosaic : bool
        Whether the header declares that the single channel is a Bayer mosaic.
    """

    height: int
    width: int
    dtype: np.dtype[Any]
    n_channels: int
    has_alpha: bool = False
    is_cmyk: bool = False
    zero_is_white: bool = False
    white_level: int | None = None
    nodata: float | None = None
    bilevel_palette: BilevelPalette | None = None
    scaling: Scaling = Scaling()
    is_mosaic: bool = False

    @property
    def colour_model(self) -> ColourModel:
        """The interpretation of the channels."""
        if self.is_cmyk:
            return "CMYK"
        return _COLOUR_MODEL_BY_CHANNEL_COUNT.get(self.n_channels, "multi-channel")

    @property
    def n_bytes(self) -> int:
        """The size of the decoded samples, including alpha."""
        return self.height * self.width * (self.n_channels + self.has_alpha) * self.dtype.itemsize

    def replace_channel_count(self, n_channels: int) -> Self:
        """Return these properties for `n_channels`. A different count resets the colour flags."""
        if n_channels == self.n_channels:
            return self
        return self._replace(n_channels=n_channels, is_cmyk=False, zero_is_white=False)


@dataclass(frozen=True)
class Plane:
    """One 2-D image or one slice of a stack, in its file's units and stored orientation.

    Parameters
    ----------
    pixels : (height, width) or (height, width, n_channels) array
        The values. Three channels are RGB; any other number are independent of each other.
    alpha : (height, width) array or None
        The opacity, of the same dtype. `pixels` is not premultiplied by it.
    missing : MissingValues or None
        The values that contain no data. A result made with `dataclasses.replace` keeps this field.
        The writer then restores those values, and moves valid values off the no-data values.
    bilevel_palette : BilevelPalette or None
        The only two colours of `pixels`, if a format that can is to store one bit for each pixel.
    """

    pixels: NDArray[Any]
    alpha: NDArray[Any] | None = None
    missing: MissingValues | None = None
    bilevel_palette: BilevelPalette | None = None

    @classmethod
    def from_samples(cls, samples: NDArray[Any], has_alpha: bool) -> Self:
        """Split `samples`, shape (height, width[, n_samples]). With `has_alpha`, alpha is last."""
        samples = np.atleast_3d(samples)
        pixels, alpha = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
        return cls(pixels[..., 0] if pixels.shape[2] == 1 else pixels, alpha)

    def interleave_samples(self, rows: slice = slice(None)) -> NDArray[Any]:
        """Return the pixels and alpha of `rows`, with shape (n_rows, width, n_samples)."""
        if self.alpha is None:
            return np.atleast_3d(self.pixels[rows])
        return np.dstack([self.pixels[rows], self.alpha[rows]])

    def select_region(self, crop: Crop) -> Self:
        """Return a view of the region `crop`."""
        window, missing = crop.window, self.missing
        if missing:
            missing = missing._replace(mask=missing.mask[window], source=missing.source[window])
        alpha = None if self.alpha is None else self.alpha[window]
        return replace(self, pixels=self.pixels[window], alpha=alpha, missing=missing)

    def to_contiguous_array(self) -> NDArray[Any]:
        """Return the samples for an encoder: C-contiguous, in native byte order, 2-D if grey."""
        samples = self.interleave_samples() if self.alpha is not None else self.pixels
        return np.ascontiguousarray(samples, samples.dtype.newbyteorder("="))

    def to_masked_array(self) -> NDArray[Any]:
        """Return the pixels, as a masked array if any are missing or fully transparent."""
        return mask_plane(self.pixels, self.missing, self.alpha)

    def mask_missing_values(self) -> NDArray[Any]:
        """Return the pixels, as a masked array if any are missing. Alpha is ignored."""
        return mask_plane(self.pixels, self.missing, None)

    def equals(self, other: Plane) -> bool:
        """Return whether `other` has the same shape, dtype and samples. NaN equals NaN."""
        if self.get_info() != other.get_info():
            return False
        # One row at a time, to avoid temporary arrays of the size of the plane.
        rows = (slice(y, y + 1) for y in range(len(self.pixels)))
        return all(
            np.array_equal(
                self.interleave_samples(row), other.interleave_samples(row), equal_nan=True
            )
            for row in rows
        )

    def get_info(self, source_info: PlaneInfo | None = None) -> PlaneInfo:
        """Return the properties of this plane.

        `source_info` describes the plane from which this one was computed. It supplies the no-data
        value, the white level if the dtypes match, and the colour flags if the channel counts do.
        """
        height, width, n_channels = np.atleast_3d(self.pixels).shape
        info = PlaneInfo(height, width, self.pixels.dtype, n_channels, self.alpha is not None)
        if source_info is None:
            return info
        white = source_info.white_level if source_info.dtype.name == info.dtype.name else None
        info = info._replace(white_level=white, nodata=source_info.nodata)
        if source_info.n_channels != n_channels:
            return info
        return info._replace(is_cmyk=source_info.is_cmyk, zero_is_white=source_info.zero_is_white)
