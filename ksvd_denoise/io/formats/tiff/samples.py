"""Converting between the stored samples of a TIFF page and a `Plane`."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from ksvd_denoise.io.bilevel import (
    BLACK_AND_WHITE,
    convert_to_bits,
    create_bilevel_palette,
)
from ksvd_denoise.io.errors import create_unsupported_error
from ksvd_denoise.io.metadata.tags import TagCode
from ksvd_denoise.io.plane import Plane, PlaneInfo, Scaling, get_full_scale, get_white_level
from ksvd_denoise.parallel import get_thread_count

_BUFFER_BYTES = 16 << 20
_IMAGEJ_STRAIGHT_LINE = 0  # A value of `cf`, the calibration function
_MAX_LOOKUP_TABLE_STEP = 16  # The median difference between adjacent entries, out of 255.
_N_COLOUR_SAMPLES: dict[int, int] = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_DEFAULT_PHOTOMETRICS = {"RGB": PHOTOMETRIC.RGB, "CMYK": PHOTOMETRIC.SEPARATED}


@dataclass(frozen=True, slots=True)
class SampleStorage:
    """How a page stores its samples. The defaults apply to a plane from another format.

    Parameters
    ----------
    photometric : int or None
        The photometric interpretation, or None for the default of the plane's colour model.
    is_indexed : bool
        Whether the samples are palette indices.
    is_planar : bool
        Whether each channel is stored separately.
    is_compressed : bool
        Whether the samples are compressed.
    alpha_index : int or None
        The index of alpha among the samples of a pixel.
    is_premultiplied : bool
        Whether the colours are multiplied by alpha.
    """

    photometric: int | None = None
    is_indexed: bool = False
    is_planar: bool = False
    is_compressed: bool = True
    alpha_index: int | None = None
    is_premultiplied: bool = False


class _NoPadding:
    """A fill value that raises when tifffile pads a short strip or tile, which it only logs."""

    def __bool__(self) -> NoReturn:
        raise ValueError("a strip or tile decodes to fewer samples than it must have")


def describe_page(page: TiffPage) -> tuple[PlaneInfo, SampleStorage]:
    """Return the properties of the decoded `page`, and how its samples are stored."""
    photometric = _get_photometric(page)
    if page.dtype is None or page.dtype.kind not in "buif":
        raise create_unsupported_error("TIFF files with complex or mixed sample types")
    dtype = np.dtype(np.uint8) if page.dtype.kind == "b" else page.dtype
    alpha_index, alpha_kind = _find_alpha_sample(page)
    n_channels = page.samplesperpixel - (alpha_index is not None)
    if n_channels < _N_COLOUR_SAMPLES[photometric]:
        n_expected = _N_COLOUR_SAMPLES[photometric]
        raise ValueError(f"expected at least {n_expected} samples per pixel, got {n_channels}")
    is_indexed = _has_indexed_colours(page)
    nodata, bit_depth = _get_nodata_value(page), page.bitspersample
    is_packed = dtype.kind == "u" and isinstance(bit_depth, int) and bit_depth > 8
    has_transparent_index = is_indexed and nodata is not None
    if is_indexed:
        n_channels, nodata = _get_palette(page).shape[1], None
    elif nodata and isinstance(bit_depth, int) and bit_depth < 8:
        nodata = round(nodata * 255 / (2**bit_depth - 1))
    info = PlaneInfo(
        page.imagelength,
        page.imagewidth,
        dtype,
        n_channels,
        has_alpha=alpha_index is not None or has_transparent_index,
        is_cmyk=photometric == PHOTOMETRIC.SEPARATED and n_channels == 4,
        zero_is_white=photometric == PHOTOMETRIC.MINISWHITE,
        white_level=get_white_level(bit_depth) if is_packed else None,
        nodata=nodata,
    )
    if bit_depth == 1 and page.samplesperpixel == 1:
        colours = _get_palette(page)[:2].tolist() if is_indexed else BLACK_AND_WHITE
        info = info._replace(bilevel_palette=create_bilevel_palette(colours))
    return info, SampleStorage(
        photometric=None if is_indexed else photometric,
        is_indexed=is_indexed,
        is_planar=page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1,
        is_compressed=page.compression != COMPRESSION.NONE,
        alpha_index=alpha_index,
        is_premultiplied=alpha_kind == EXTRASAMPLE.ASSOCALPHA,
    )


def get_scaling(file: TiffFile) -> Scaling:
    """Return ImageJ's linear calibration, or GDAL's scale and offset if all bands share them."""
    imagej = file.imagej_metadata or {}
    if imagej.get("cf") == _IMAGEJ_STRAIGHT_LINE:
        return Scaling(float(imagej.get("c1", 1)) or 1, float(imagej.get("c0", 0)))
    xml = str(file.pages.first.tags.valueof("GDAL_METADATA", ""))
    slopes, intercepts = (
        set(re.findall(rf'role="{role}">([^<]+)<', xml)) for role in ("scale", "offset")
    )
    if len(slopes) > 1 or len(intercepts) > 1:
        return Scaling()
    return Scaling(float(min(slopes, default=1)) or 1, float(min(intercepts, default=0)))


def decode_page(page: TiffPage, info: PlaneInfo, storage: SampleStorage) -> Plane:
    """Decode `page`, whose `info` and `storage` are the results of `describe_page`.

    Palettes are applied, depths below 8 bits are scaled to 8, and premultiplication is undone.
    """
    decode_segment = page.decode
    page.decode = lambda *args, **options: decode_segment(
        *args, **options | {"_fillvalue": _NoPadding()}
    )
    stored = page.asarray(squeeze=False, maxworkers=get_thread_count(), buffersize=_BUFFER_BYTES)
    samples = np.moveaxis(stored[:, 0, :, :, 0], 0, 2) if storage.is_planar else stored[0, 0]
    samples = samples.view(np.uint8) if samples.dtype == bool else samples
    alpha = None
    if storage.alpha_index == samples.shape[2] - 1:
        samples, alpha = samples[..., :-1], samples[..., -1]
    elif storage.alpha_index is not None:
        alpha = samples[..., storage.alpha_index].copy()
        samples = np.delete(samples, storage.alpha_index, axis=2)
    indices = samples[..., 0]
    if storage.is_indexed:
        samples = _get_palette(page)[indices]
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        levels = np.linspace(0, 255, 2**page.bitspersample).round().astype(np.uint8)
        samples = samples if storage.is_indexed else levels[samples]
        alpha = None if alpha is None else levels[alpha]
    if alpha is None and info.has_alpha:
        alpha = (indices != _get_nodata_value(page)) * np.uint8(255)
    if alpha is not None and storage.is_premultiplied:
        _scale_by_opacity(samples, alpha, info, exponent=-1)
    return replace(Plane.from_samples(samples, has_alpha=False), alpha=alpha)


def build_encoding_options(plane: Plane, info: PlaneInfo, storage: SampleStorage) -> dict[str, Any]:
    """Return the arguments with which `TiffWriter.write` stores `plane` of `info` as `storage`."""
    photometric = storage.photometric
    if photometric is None:
        photometric = _DEFAULT_PHOTOMETRICS.get(info.colour_model, PHOTOMETRIC.MINISBLACK)
    samples = np.atleast_3d(plane.pixels)
    extra_samples = [EXTRASAMPLE.UNSPECIFIED] * (info.n_channels - _N_COLOUR_SAMPLES[photometric])
    if plane.alpha is not None:
        alpha_index = max(storage.alpha_index or info.n_channels, _N_COLOUR_SAMPLES[photometric])
        samples = np.insert(samples, alpha_index, plane.alpha, axis=2)
        kind = EXTRASAMPLE.ASSOCALPHA if storage.is_premultiplied else EXTRASAMPLE.UNASSALPHA
        extra_samples.insert(alpha_index - _N_COLOUR_SAMPLES[photometric], kind)
        if storage.is_premultiplied:
            _scale_by_opacity(samples, plane.alpha, info, exponent=1)
            samples[..., alpha_index] = plane.alpha
    options: dict[str, Any] = {"photometric": photometric, "extrasamples": extra_samples or None}
    # tifffile cannot write a colour map of two entries, so other colours get 8 bits.
    is_bilevel = plane.bilevel_palette == BLACK_AND_WHITE
    if is_bilevel:
        options |= {"data": convert_to_bits(plane.pixels, BLACK_AND_WHITE)}
    elif samples.shape[2] == 1:
        options |= {"data": samples[..., 0]}
    elif storage.is_planar:
        options |= {"data": np.moveaxis(samples, 2, 0), "planarconfig": PLANARCONFIG.SEPARATE}
    else:
        options |= {"data": samples, "planarconfig": PLANARCONFIG.CONTIG}
    if info.white_level:  # tifffile packs samples only without compression.
        options["bitspersample"] = info.white_level.bit_length()
    elif storage.is_compressed:
        options |= {
            "compression": COMPRESSION.ADOBE_DEFLATE,
            "compressionargs": {"level": 3},
            "predictor": info.dtype.kind != "f" and info.dtype.itemsize <= 2 and not is_bilevel,
            "maxworkers": get_thread_count(),
            "buffersize": _BUFFER_BYTES,
        }
    return options


def _get_photometric(page: TiffPage) -> int:
    """Return the photometric interpretation of the decoded `page`, if it is supported."""
    if TagCode.PHOTOMETRIC not in page.tags:  # Some instruments omit it; tifffile reports 0.
        return PHOTOMETRIC.MINISBLACK
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG
    if page.photometric == PHOTOMETRIC.YCBCR and is_jpeg and is_interleaved:
        return PHOTOMETRIC.RGB  # The JPEG decoder converts.
    if page.photometric not in _N_COLOUR_SAMPLES:
        raise create_unsupported_error(
            f"TIFF files with {PHOTOMETRIC(page.photometric).name} pixels"
        )
    return page.photometric


def _get_nodata_value(page: TiffPage) -> float | None:
    """Return GDAL's no-data value, or None. NaN and infinity are always missing, so are None."""
    with suppress(ValueError):
        text = str(page.tags.valueof(TagCode.GDAL_NODATA, "")).replace(",", ".")
        if math.isfinite(float(text)):
            return int(text) if text.isdecimal() else float(text)  # Keep 64-bit integers exact.
    return None


def _find_alpha_sample(page: TiffPage) -> tuple[int | None, int | None]:
    """Return the sample index and the `EXTRASAMPLE` type of alpha, or None for both."""
    if page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4 and not page.extrasamples:
        return 3, EXTRASAMPLE.UNASSALPHA  # OpenCV writes RGBA without declaring alpha.
    extra_samples = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
    return next(((index, kind) for index, kind in extra_samples if kind), (None, None))


def _has_indexed_colours(page: TiffPage) -> bool:
    """Return whether the colour map is a palette, and not a lookup table for measurements.

    ImageJ stores both. Its lookup tables are smooth, and its palettes are not.
    """
    if page.photometric != PHOTOMETRIC.PALETTE or page.bitspersample > 8:
        return False
    if page.bitspersample < 8 or not (page.parent.is_imagej or page.parent.is_ome):
        return True
    steps = np.abs(np.diff(_get_palette(page).astype(int), axis=0)).max(axis=1)
    is_discontinuous = steps.any() and np.median(steps[steps > 0]) > _MAX_LOOKUP_TABLE_STEP
    return bool(is_discontinuous and not page.parent.is_ome)


def _get_palette(page: TiffPage) -> NDArray[np.uint8]:
    """Return the 8-bit colour map, with shape (n_entries, 1) if grey and (n_entries, 3) if not."""
    colours = np.asarray(page.colormap).T
    # Entries should have 16 bits, but some writers store 8.
    colours = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    is_colour = np.ptp(colours, axis=1).any() or TagCode.ICC in page.tags
    return colours if is_colour else colours[:, :1]


def _scale_by_opacity(
    samples: NDArray[Any], alpha: NDArray[Any], info: PlaneInfo, exponent: int
) -> None:
    """Multiply `samples` in place by the opacity to the power `exponent`: 1, or -1 to undo."""
    is_float = samples.dtype.kind == "f"
    max_alpha = info.white_level or get_full_scale(samples.dtype)
    for row, opacity in zip(samples, alpha, strict=True):
        scaled = row * np.where(opacity == 0, 1, opacity / max_alpha)[:, None] ** exponent
        row[:] = scaled if is_float else scaled.round().clip(max=max_alpha)
