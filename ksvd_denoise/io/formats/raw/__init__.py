"""Camera raw through LibRaw, read-only. Its only plane is the developed image."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast, get_args

import numpy as np
import rawpy
from numpy.typing import NDArray

from ksvd_denoise.arrays.nodata import find_missing
from ksvd_denoise.arrays.types import Shape2D
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.errors import wrap_decoder_errors
from ksvd_denoise.io.formats.raw.dng import Corrections, check_dng_size
from ksvd_denoise.io.formats.raw.exif import extract_camera_metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.io.sensor import BLOCK_SITES, Sensor, find_saturation_level
from ksvd_denoise.options import BayerPattern

# sRGB without content-dependent adjustments, so that the images of a series stay consistent.
_POSTPROCESS_OPTIONS = {
    "output_bps": 16,
    "gamma": (2.4, 12.92),
    "no_auto_bright": True,
    "adjust_maximum_thr": 0,
    "user_flip": 0,
}
_MAX_COUNT = 65535
_FULL_SCALE_OPTIONS = {"user_black": 0, "user_cblack": [0] * 4, "user_sat": _MAX_COUNT}


class Reader(ImageReader):
    """Reads a raw file as a 16-bit sRGB plane, or as its Bayer mosaic."""

    def __init__(self, stream: BinaryIO) -> None:
        content, preview = stream.read(), b""
        check_dng_size(content)
        with _open_raw(content) as raw:
            sizes = raw.sizes
            # Only files that are not based on TIFF need the EXIF of their preview.
            if not content.startswith((b"II", b"MM")):
                with suppress(rawpy.LibRawError):
                    thumbnail = raw.extract_thumb()
                    preview = thumbnail.data if isinstance(thumbnail.data, bytes) else b""
        self._corrections = Corrections(content, sizes)
        # LibRaw resamples the image of a sensor with non-square or diagonal pixels.
        self._is_resampled = sizes.pixel_aspect != 1 or sizes.height > sizes.raw_height
        info = PlaneInfo(sizes.height, sizes.width, np.dtype(np.uint16), n_channels=3)
        metadata = extract_camera_metadata(content, preview, sizes.flip)
        super().__init__("raw", stream, [info], metadata)

    def finish_opening(self) -> None:
        """Set the size to that of the developed image. `max_pixels` applies to the sensor."""
        height, width = (span.stop - span.start for span in self._corrections.window)
        if self._is_resampled:
            height, width = self.read_plane(0).pixels.shape[:2]
        self.plane_infos = [self.plane_infos[0]._replace(height=height, width=width)]

    def read_sensor(self) -> Sensor | None:
        """Return the mosaic, or None unless it has a 2×2 Bayer pattern and square pixels."""
        window = self._corrections.window
        with self._unpack_raw() as raw:
            is_mosaic = raw.raw_type == rawpy.RawType.Flat and raw.raw_pattern.shape == (2, 2)
            if not is_mosaic or self._is_resampled:
                return None
            channels = raw.raw_colors_visible[window][:2, :2]
            if (pattern := _get_pattern(raw, channels)) not in get_args(BayerPattern):
                return None
            counts = raw.raw_image_visible[window]
            intensity, saturated_mask = counts.astype(np.float32), np.empty(counts.shape, bool)
            black_levels = self._corrections.compute_black_levels(*(np.r_[span] for span in window))
            for site, channel in zip(BLOCK_SITES, channels.flat, strict=True):
                black_level = raw.black_level_per_channel[channel]
                intensity[site] -= black_level if black_levels is None else black_levels[site]
                level = find_saturation_level(counts[site], black_level, raw.white_level)
                saturated_mask[site] = counts[site] >= level
            if missing := find_missing(counts, self.get_nodata_values(self.plane_infos[0]), None):
                intensity[missing.mask] = np.nan
            has_camera_gains = _has_camera_white_balance(raw)
            gains = raw.camera_whitebalance if has_camera_gains else raw.daylight_whitebalance
            return Sensor(
                intensity,
                cast(BayerPattern, pattern),
                np.divide(gains[:3], gains[1]),
                _get_white_intensity(raw),
                saturated_mask,
                self._develop_rgb,
            )

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Develop the image with LibRaw's own demosaicking."""
        with _open_raw(self._read_content()) as raw:
            counts, black_level = raw.raw_image_visible, min(raw.black_level_per_channel)
            # Highlights are neutral only if LibRaw clips all colours at the true saturation.
            green = counts[..., 1] if counts.ndim == 3 else counts[raw.raw_colors_visible == 1]
            saturation = find_saturation_level(green, black_level, raw.white_level)
            if self._corrections.has_gains:
                self._apply_gains(raw, black_level)
            user_sat = saturation - black_level if saturation < raw.white_level else None
            pixels = _postprocess_raw(raw, user_sat=user_sat)
        if not self._is_resampled:
            pixels = pixels[self._corrections.window]
        # Monochrome sensors give one channel.
        return Plane(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))

    def _apply_gains(self, raw: Any, black_level: int) -> None:
        """Multiply the sensor data of `raw`, a mosaic or one plane per colour, by its gain maps."""
        counts = np.atleast_3d(raw.raw_image_visible)
        rows, columns = map(np.arange, counts.shape[:2])
        for channel, letter in enumerate(raw.color_desc):
            gains = self._corrections.compute_gains(rows, columns, raw.color_desc.index(letter))
            values = counts[..., channel % counts.shape[2]]
            scaled = np.rint((values - np.float32(black_level)) * gains + black_level)
            is_selected = counts.shape[2] > 1 or raw.raw_colors_visible == channel
            np.copyto(values, scaled.clip(0, _MAX_COUNT), "unsafe", where=is_selected)

    def _develop_rgb(self, intensity: NDArray[np.float32], origin: Shape2D) -> NDArray[np.uint16]:
        """Convert the demosaicked `intensity`, which starts at `origin`, to sRGB with LibRaw.

        LibRaw accepts only mosaics, but at half size it converts each 2×2 block to one pixel
        without interpolation. So each pixel is written into a block, one batch at a time.
        """
        result = np.empty((intensity.size // 3, 3), np.uint16)
        with self._unpack_raw() as raw:
            channels = raw.raw_colors_visible[:2, :2].ravel()
            pattern = _get_pattern(raw, channels)
            if self._corrections.has_gains:
                intensity = self._correct_shading(intensity, origin, pattern)
            pixels, mosaic = intensity.reshape(-1, 3), raw.raw_image_visible
            black_levels, scale, options = np.take(raw.black_level_per_channel, channels), 1.0, {}
            if self._corrections.is_dng:  # LibRaw would subtract its black levels by position.
                black_levels[:], scale = 0, _MAX_COUNT / _get_white_intensity(raw)
                options = _FULL_SCALE_OPTIONS
            height, width = (size // 2 for size in mosaic.shape)
            for start in range(0, len(pixels), height * width):
                batch = slice(start, start + height * width)
                for site, colour, black_level in zip(
                    BLOCK_SITES, pattern, black_levels, strict=True
                ):
                    values = np.resize(pixels[batch, "RGB".index(colour)], (height, width))
                    counts = np.rint(values * scale + int(black_level)).clip(0, _MAX_COUNT)
                    mosaic[site][:height, :width] = counts
                developed = _postprocess_raw(raw, half_size=True, **options)
                result[batch] = developed[:height, :width].reshape(-1, 3)[: len(result[batch])]
        return result.reshape(intensity.shape)

    def _correct_shading(
        self, intensity: NDArray[np.float32], origin: Shape2D, pattern: str
    ) -> NDArray[np.float32]:
        """Return `intensity` times each colour's gain in its Bayer block of the visible area."""
        rows, columns = (
            (span.start + offset + np.arange(length)).clip(max=span.stop // 2 * 2 - 1) // 2 * 2
            for span, offset, length in zip(
                self._corrections.window, origin, intensity.shape, strict=False
            )
        )
        gains = np.zeros_like(intensity)
        for (y, x), letter in zip(np.ndindex(2, 2), pattern, strict=True):
            colour = "RGB".index(letter)
            site_gains = self._corrections.compute_gains(rows + y, columns + x, colour)
            gains[..., colour] += site_gains / pattern.count(letter)
        return np.multiply(gains, intensity, out=gains)

    @contextmanager
    def _unpack_raw(self) -> Iterator[Any]:
        """Yield a `RawPy` object with decoded sensor data, while holding the stream lock."""
        with (
            self._stream_lock,
            wrap_decoder_errors("camera raw"),
            _open_raw(self._read_content()) as raw,
        ):
            raw.unpack()
            yield raw


@contextmanager
def _open_raw(content: bytes) -> Iterator[Any]:
    """Yield a `RawPy` object for `content`, and translate LibRaw's errors."""
    try:
        with rawpy.imread(io.BytesIO(content)) as raw:
            yield raw
    except rawpy.LibRawFileUnsupportedError as error:
        raise InputError("the camera raw file is damaged or not supported by LibRaw") from error
    except (rawpy.LibRawIOError, rawpy.LibRawDataError) as error:
        raise ValueError("LibRaw cannot decode the sensor data") from error


def _get_pattern(raw: Any, channels: NDArray[Any]) -> str:
    """Return the colour letters of LibRaw's `channels`, row by row."""
    return "".join(chr(raw.color_desc[channel]) for channel in channels.flat)


def _get_white_intensity(raw: Any) -> int:
    """Return the stated white level minus the black level."""
    return int(raw.white_level - min(raw.black_level_per_channel))


def _has_camera_white_balance(raw: Any) -> bool:
    """Return whether the camera recorded white balance gains."""
    return bool(min(raw.camera_whitebalance[:3]) > 0)


def _postprocess_raw(raw: Any, **options: Any) -> NDArray[np.uint16]:
    """Return the image that LibRaw develops with these further `options`."""
    options["use_camera_wb"] = _has_camera_white_balance(raw)
    return np.asarray(raw.postprocess(**_POSTPROCESS_OPTIONS, **options))
