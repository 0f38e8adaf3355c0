"""FITS through astropy. The HDUs with science images are read, and all others are copied.

An HDU is a header and its data. Values are the stored ones, before BSCALE and BZERO, except where
BZERO only converts between signed and unsigned integers.
"""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple, SupportsInt

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from ksvd_denoise.arrays.nodata import can_represent
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.axes import PlanePosition
from ksvd_denoise.io.base import ImageReader, ImageWriter
from ksvd_denoise.io.errors import check_not_truncated
from ksvd_denoise.io.formats.science.arrays import (
    StatisticsAccumulator,
    list_positions,
    write_array,
)
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo, Scaling
from ksvd_denoise.options import Crop

_BLOCK_BYTES = 2880
_AXIS_BY_CTYPE = {"TIME": "T", "UTC": "T", "STOKES": "C", "RGB": "C"}
_MAX_AXES = 999
_SIZE_CARD = re.compile(rb"(NAXIS\d*|[PG]COUNT) *= *([+-]?\d+)")
# The names that pipelines give to uncertainties, flags, weights and calibration data. A name may
# have several parts, as in "VAR_POISSON" or "CHIP1.DQ".
_ANCILLARY_NAME = re.compile(
    r"(?<![A-Z])(ERR(OR)?S?|UNC(ERT(AINTY)?)?|I?VAR(IANCE)?|INVVAR|SIGMA|STAT|STD(DEV)?|RMS|NOISE"
    r"|(GROUP|PIXEL)?DQ|QUAL(ITY)?|FLAGS?|[A-Z]*MASK|BPM|SEG(MAP|MENTATION)?|WHT|WEIGHTS?|CON|CTX"
    r"|CONTEXT|COV(ERAGE)?|EXP(OSURE|MAP)?|AREA|WAVE(LENGTH)?|PSF|WCSDVARR|D2IMARR)(?![A-Z])"
)
_PREVIEW_NAME = re.compile("THUMB|PREVIEW|QUICKLOOK")


class _HduRecord(NamedTuple):
    """An astropy HDU, its byte range in the file, and the indices of the planes in it."""

    hdu: Any
    start: int
    end: int
    planes: range


class Reader(ImageReader):
    """Reads the planes of the science images. `hdu_records` lists every HDU in file order."""

    def __init__(self, stream: BinaryIO) -> None:
        self._file = fits.open(_StreamProxy(stream), memmap=False, do_not_scale_image_data=True)
        self.hdu_records: list[_HduRecord] = []
        self._record_by_plane: list[_HduRecord] = []
        infos: list[PlaneInfo] = []
        positions: list[PlanePosition] = []
        science_indices = _select_science_hdus(self._file)
        for hdu_index, hdu in enumerate(self._file):
            location, hdu_positions = hdu.fileinfo(), []
            if hdu_index in science_indices:
                hdu_positions = list_positions(_get_axes(hdu.header), hdu.shape[:-2], hdu_index)
                infos += [_parse_plane_info(hdu.header)] * len(hdu_positions)
            planes = range(len(positions), len(infos))
            end = location["datLoc"] + location["datSpan"]
            record = _HduRecord(hdu, location["hdrLoc"], end, planes)
            self.hdu_records.append(record)
            self._record_by_plane += [record] * len(planes)
            # HDUs come from different detectors. Distinct channels give each its own noise model.
            for position in hdu_positions:
                positions.append(position._replace(channel=planes.start + position.channel))
        if not infos:
            raise InputError("the FITS file contains no image HDU of at least 2 dimensions")
        super().__init__("fits", stream, infos, Metadata(), positions)

    def finish_opening(self) -> None:
        """Raise `ValueError` if the last HDU is truncated."""
        hdu, start, end, _ = self.hdu_records[-1]
        # Some writers omit the last padding. `size` of a compressed HDU is the decompressed size.
        is_compressed = isinstance(hdu, fits.CompImageHDU)
        max_padding = _BLOCK_BYTES - 1 if is_compressed else -hdu.size % _BLOCK_BYTES
        check_not_truncated("HDU", start, end - max_padding - start, self._stream.seek(0, 2))
        self._stream.seek(end)
        if self._stream.read(8) == b"XTENSION":  # astropy skips a truncated header.
            raise ValueError(f"truncated or invalid extension header at offset {end}")

    def is_aligned(self, record: _HduRecord) -> bool:
        """Return whether the image of `record` has the size of a science image, as flags do."""
        return any(
            other.planes and other.hdu.shape[-2:] == record.hdu.shape[-2:]
            for other in self.hdu_records
        )

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Read plane `index` without loading the rest of its HDU."""
        hdu, *_, planes = self._record_by_plane[index]
        return _read_plane(hdu, np.unravel_index(index - planes.start, hdu.shape[:-2]))


class _StreamProxy:
    """A view of `stream` that astropy can read but can neither close nor reopen by name."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int = -1) -> bytes:
        """Return the next bytes. Raise `OverflowError` for sizes on which astropy would hang."""
        content = self._stream.read(size)
        if content.startswith((b"SIMPLE  =", b"XTENSION=")):
            cards = re.findall(rb"(?s).{80}", content[:_BLOCK_BYTES])
            for match in filter(None, map(_SIZE_CARD.match, cards)):
                keyword, value = match[1].decode(), int(match[2])
                if value < 0 or (keyword == "NAXIS" and value > _MAX_AXES):
                    raise OverflowError(f"{keyword} is {value}")  # astropy hides a `ValueError`.
        return content


class Writer(ImageWriter):
    """Writes the HDUs of a FITS template in their order, or else one primary HDU."""

    def __init__(self, stream: BinaryIO, template: ImageReader | None, quality: int | None) -> None:
        super().__init__(stream, template, quality)
        self._pending_hdus = deque(template.hdu_records if isinstance(template, Reader) else ())
        self._image_hdu: _ImageHduWriter | None = None

    def finish(self) -> None:
        """Complete the last image HDU, and copy the HDUs that follow it."""
        self._advance_to_next_image()

    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Append `plane` to the current image HDU, or start the HDU that begins with it."""
        if index == 0 or self._is_first_plane_of_hdu(index):
            self._advance_to_next_image()
            if self._pending_hdus:
                header = self._copy_header(self._pending_hdus.popleft())
                assert self._template
                scaling = self._template.plane_infos[index].scaling
                if scaling != _parse_plane_info(header).scaling:
                    header.update(BSCALE=scaling.slope, BZERO=scaling.intercept)
            else:
                header = _create_primary_header(self._template)
            info = self._get_plane_info(index, plane)
            if info.nodata is not None and not can_represent(info.dtype, info.nodata):
                info = info._replace(nodata=None)  # No pixel has this value.
            self._image_hdu = _ImageHduWriter(self._stream, header, info)
        assert self._image_hdu
        self._image_hdu.write_plane(plane)

    def _is_first_plane_of_hdu(self, index: int) -> bool:
        """Return whether the template's next image HDU starts with plane `index`."""
        starts = (record.planes.start for record in self._pending_hdus if record.planes)
        return next(starts, None) == index

    def _advance_to_next_image(self) -> None:
        """Complete the current image HDU, and copy the template's HDUs up to its next image."""
        if self._image_hdu:
            self._image_hdu.finish()
        while self._pending_hdus and not self._pending_hdus[0].planes:
            record = self._pending_hdus.popleft()
            assert isinstance(self._template, Reader)
            is_preview = record.start and _PREVIEW_NAME.search(record.hdu.name)
            if is_preview and not self._template.metadata.allows_previews:
                continue
            crop = self._template.crop
            if crop and _has_planes(record.hdu) and self._template.is_aligned(record):
                self._write_cropped_hdu(record, crop)
            else:
                self._template.copy_to(self._stream, record.start, record.end)

    def _write_cropped_hdu(self, record: _HduRecord, crop: Crop) -> None:
        """Write the region `crop` of an image that is not denoised."""
        info = _parse_plane_info(record.hdu.header)._replace(height=crop.height, width=crop.width)
        writer = _ImageHduWriter(self._stream, self._copy_header(record), info)
        for coordinates in np.ndindex(record.hdu.shape[:-2]):
            writer.write_plane(_read_plane(record.hdu, coordinates).select_region(crop))
        writer.finish()

    def _copy_header(self, record: _HduRecord) -> Any:
        """Return the header of `record` for an uncompressed HDU with the template's crop."""
        header = fits.Header([_repair_card(card) for card in record.hdu.header.cards])
        if "SIMPLE" in header and record.start:  # fpack has moved it into an extension.
            for keyword in "SIMPLE", "EXTEND":
                header.remove(keyword, ignore_missing=True)
            header.insert(0, ("XTENSION", "IMAGE"))
            header.set("PCOUNT", 0, after=f"NAXIS{header['NAXIS']}")
            header.set("GCOUNT", 1, after="PCOUNT")
        if self._template and (crop := self._template.crop):
            for keyword in list(header):
                # The reference pixel of each coordinate system, and IRAF's offset
                if (match := re.fullmatch(r"(?:CRPIX|LTV)([12])[A-Z]?", keyword)) and isinstance(
                    header[keyword], int | float
                ):
                    header[keyword] -= crop[int(match[1]) - 1]
                elif match := re.fullmatch(r"CNPIX([12])", keyword):  # A plate scan's corner
                    header[keyword] += crop[int(match[1]) - 1]
        return header


class _ImageHduWriter:
    """Appends one image HDU to `stream`, with `header` updated for planes described by `info`."""

    def __init__(self, stream: BinaryIO, header: Any, info: PlaneInfo) -> None:
        self._stream, self._header, self._info = stream, header, info
        self._stored_dtype = _get_stored_dtype(info.dtype)
        self._accumulator = StatisticsAccumulator()
        _update_header(header, info)
        self._header_offset = stream.tell()
        stream.write(header.tostring().encode("ascii"))

    def write_plane(self, plane: Plane) -> None:
        """Append the stored values of `plane`."""
        values = _encode_values(plane, self._info)
        write_array(self._stream, values, self._stored_dtype)
        self._accumulator.add_array(values)

    def finish(self) -> None:
        """Pad the data to a whole block, and update DATAMIN and DATAMAX if the header has them."""
        stream, header = self._stream, self._header
        stream.write(bytes(-stream.tell() % _BLOCK_BYTES))
        bscale, bzero = header.get("BSCALE", 1), header.get("BZERO", 0)
        stored_range = self._accumulator.compute_statistics()[:2]
        physical_range = sorted(bzero + bscale * value for value in stored_range)
        for keyword, value in zip(("DATAMIN", "DATAMAX"), physical_range, strict=True):
            if keyword in header:
                header[keyword] = value
        stream.seek(self._header_offset)
        stream.write(header.tostring().encode("ascii"))
        stream.seek(0, 2)


def _has_planes(hdu: Any) -> bool:
    """Return whether `hdu` is a non-empty image of at least two axes."""
    return bool(hdu.is_image and len(hdu.shape) >= 2 and min(hdu.shape) > 0)


def _select_science_hdus(hdus: Any) -> set[int]:
    """Return the indices of the images that are neither ancillary nor previews.

    In a file that has an image named SCI, every other name is ancillary. If all are, the first
    image is the subject, together with those whose names differ from its name only in digits.
    """
    names = {index: hdu.name for index, hdu in enumerate(hdus) if _has_planes(hdu)}
    has_sci = "SCI" in names.values()
    indices = {
        index
        for index, name in names.items()
        if not has_sci or name in ("SCI", "", "PRIMARY", "COMPRESSED_IMAGE")
        if not _ANCILLARY_NAME.search(f"{name} {hdus[index].header.get('HDUCLAS2')}".upper())
        if not _PREVIEW_NAME.search(name)
    }
    stems = {index: re.sub(r"\d", "", name) for index, name in names.items()}
    return indices or {index for index, stem in stems.items() if stem == stems[min(stems)]}


def _read_plane(hdu: Any, coordinates: Sequence[SupportsInt]) -> Plane:
    """Return the plane of an image `hdu` at these `coordinates`."""
    dtype = _parse_plane_info(hdu.header).dtype
    values = hdu.section[(*map(int, coordinates), slice(None), slice(None))]
    return Plane(
        _convert_signedness(values.astype(_get_stored_dtype(dtype).newbyteorder("=")), dtype)
    )


def _repair_card(card: Any) -> Any:
    """Return a copy of `card` with spaces for control characters, which astropy cannot write."""
    # The public `image` raises an error for such a card.
    return fits.Card.fromstring(re.sub(r"[^ -~]", " ", card._image or card.image))


def _create_primary_header(template: ImageReader | None) -> Any:
    """Return a minimal primary header with the stack axes of `template`."""
    stack_shape = list(template.get_stack_axes().values()) if template else []
    header = fits.PrimaryHDU(np.zeros([1] * (len(stack_shape) + 2), np.uint8)).header
    for axis, length in enumerate(reversed(stack_shape), start=3):
        header[f"NAXIS{axis}"] = length
    return header


def _update_header(header: Any, info: PlaneInfo) -> None:
    """Set the size, type and BLANK in `header` from `info`, keeping the physical values."""
    stored_dtype = _get_stored_dtype(info.dtype)
    is_float = stored_dtype.kind == "f"
    bscale, bzero = header.get("BSCALE", 1), header.get("BZERO", 0)
    old_dtype = _parse_plane_info(header).dtype
    new_bzero = bzero + bscale * (_get_sign_offset(info.dtype) - _get_sign_offset(old_dtype))
    bitpix = 8 * stored_dtype.itemsize * (-1 if is_float else 1)
    header.update(BITPIX=bitpix, NAXIS1=info.width, NAXIS2=info.height)
    if new_bzero != bzero:
        header.update(BSCALE=bscale, BZERO=new_bzero)
    for keyword in "CHECKSUM", "DATASUM":
        header.remove(keyword, ignore_missing=True)
    if is_float:
        header.remove("BLANK", ignore_missing=True)
    elif info.nodata is not None:
        header["BLANK"] = int(info.nodata) - _get_sign_offset(info.dtype)


def _encode_values(plane: Plane, info: PlaneInfo) -> NDArray[Any]:
    """Return the values to store. No-data values are masked in integers and NaN in floats."""
    values = _convert_signedness(plane.pixels, _get_stored_dtype(info.dtype).newbyteorder("="))
    if info.nodata is None:
        return values
    is_blank = plane.pixels == info.dtype.type(info.nodata)
    if info.dtype.kind == "f":
        return np.where(is_blank, np.nan, values)
    return np.ma.MaskedArray(values, is_blank)


def _get_axes(header: Any) -> str:
    """Return the letters of the axes before the rows and columns, slowest-varying first.

    Axes without a recognized CTYPE are depth, then time, then unnamed.
    """
    ctypes = [str(header.get(f"CTYPE{axis}", "")) for axis in range(3, header["NAXIS"] + 1)]
    named_axes = [_AXIS_BY_CTYPE.get(ctype.strip().upper()) for ctype in ctypes]
    default_axes = (axis for axis in "ZT" if axis not in named_axes)
    axes = [
        axis if axis and axis not in named_axes[:index] else next(default_axes, "Q")
        for index, axis in enumerate(named_axes)
    ]
    return "".join(reversed(axes))


def _parse_plane_info(header: Any) -> PlaneInfo:
    """Return the properties of the planes of an image HDU with `header`."""
    bitpix = header["BITPIX"]
    kind = "f" if bitpix < 0 else "u" if bitpix == 8 else "i"
    dtype = np.dtype(f"{kind}{abs(bitpix) // 8}")
    opposite_dtype = np.dtype(f"{'i' if bitpix == 8 else 'u'}{dtype.itemsize}")
    scaling = Scaling(header.get("BSCALE", 1), header.get("BZERO", 0))
    if not (scaling.slope and all(isinstance(value, int | float) for value in scaling)):
        raise ValueError(f"expected a non-zero BSCALE and a BZERO, got {tuple(scaling)}")
    if bitpix > 0 and scaling == (1, _get_sign_offset(opposite_dtype)):
        dtype, scaling = opposite_dtype, Scaling()
    blank = header.get("BLANK")
    nodata = blank + _get_sign_offset(dtype) if bitpix > 0 and isinstance(blank, int) else None
    # Some programs keep BAYERPAT when they convert a mosaic to three colour planes.
    pattern = str(header.get("BAYERPAT", header.get("COLORTYP"))).strip().upper()
    is_mosaic = sorted(pattern) == list("BGGR") and header.get("NAXIS3") != 3
    size = header["NAXIS2"], header["NAXIS1"]
    return PlaneInfo(
        *size, dtype, n_channels=1, nodata=nodata, scaling=scaling, is_mosaic=is_mosaic
    )


def _get_stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the big-endian FITS type for `dtype`. Bytes are unsigned, other integers signed."""
    kind = "f" if dtype.kind == "f" else "u" if dtype.itemsize == 1 else "i"
    return np.dtype(f">{kind}{dtype.itemsize}")


def _get_sign_offset(dtype: np.dtype[Any]) -> int:
    """Return the BZERO that maps the stored type to `dtype`: 0 if their signedness is equal."""
    return 0 if dtype.kind == "f" else np.iinfo(dtype).min - np.iinfo(_get_stored_dtype(dtype)).min


def _convert_signedness(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return `values` as `dtype` of the same size, offset so that minimum maps to minimum."""
    if values.dtype.kind == dtype.kind:
        return values
    sign_bit = 1 << (8 * dtype.itemsize - 1)
    return np.asarray(values.astype(f"u{dtype.itemsize}") ^ sign_bit).view(dtype)
