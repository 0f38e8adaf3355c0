"""The table of image formats: their signatures, suffixes and capabilities. Imports no NumPy."""

import re
from pathlib import PurePath
from typing import Literal, NamedTuple, get_args

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.errors import create_unsupported_error

DEFAULT_MAX_PIXELS = 500_000_000
SIGNATURE_BYTES = 348  # The signature of NIfTI-1 is at the end of its 348-byte header.
GZIP_SUFFIX = ".gz"
_COMPOUND_SUFFIX = re.compile(r"\.(ome\.\w+|(fits?|fts)\.fz)$", re.IGNORECASE)

ColourModel = Literal["grey", "RGB", "CMYK", "multi-channel"]


class Format(NamedTuple):
    """A file format, and what its writer can store.

    Attributes
    ----------
    title : str
        The name in messages.
    module : str
        The module under `ksvd_denoise.io.formats` that defines its `Reader` and `Writer`.
    suffixes : tuple of str
        The lower-case file extensions. The first is the default.
    signature : bytes
        A regular expression that matches the start of a file.
    colour_models : tuple of str
        The colour models that can be written.
    dtypes : tuple of str
        The names of the dtypes that can be written.
    max_dimension : int
        The largest width or height in pixels.
    supports_alpha : bool
        Whether it stores an alpha channel.
    supports_stacks : bool
        Whether it stores more than one plane.
    supports_mixed_planes : bool
        Whether the planes of one file can differ in size or dtype.
    supports_orientation : bool
        Whether it stores the EXIF orientation. If not, a display format gets rotated pixels.
    supports_zero_is_white : bool
        Whether it can declare that 0 is white. If not, a display format gets inverted pixels.
    has_metadata_limits : bool
        Whether it rejects some metadata. If so, `module` defines `find_unsupported_metadata`.
    has_quality : bool
        Whether its writer uses the `quality` parameter.
    is_display_format : bool
        Whether viewers display the maximum of the dtype as white. False for measurement formats.
    required_module : str or None
        The module from the `formats` extra that it needs.
    default_output_format : str or None
        For a read-only format, the format in which results are written by default.
    default_output_suffix : str or None
        The extension of those results, if it is not the first of `default_output_format`.
    """

    title: str
    module: str
    suffixes: tuple[str, ...]
    signature: bytes
    colour_models: tuple[ColourModel, ...] = ("grey", "RGB")
    dtypes: tuple[str, ...] = ("uint8",)
    max_dimension: int = 2**31 - 1
    supports_alpha: bool = False
    supports_stacks: bool = False
    supports_mixed_planes: bool = False
    supports_orientation: bool = False
    supports_zero_is_white: bool = False
    has_metadata_limits: bool = False
    has_quality: bool = False
    is_display_format: bool = True
    required_module: str | None = None
    default_output_format: str | None = None
    default_output_suffix: str | None = None


def _create_microscopy_format(name: str, signature: bytes, required_module: str) -> Format:
    """Return the read-only format with the extension `name`, whose results are OME-TIFF."""
    return Format(
        name.upper(),
        f"microscopy.{name}",
        (f".{name}",),
        signature,
        is_display_format=False,
        required_module=required_module,
        default_output_format="tiff",
        default_output_suffix=".ome.tif",
    )


_UINT8_AND_UINT16 = ("uint8", "uint16")
_INTEGER_DTYPES = tuple(f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64))
_DTYPES_EXCEPT_FLOAT16 = (*_INTEGER_DTYPES, "float32", "float64")
_ALL_DTYPES = (*_DTYPES_EXCEPT_FLOAT16, "float16")
_RAW_SUFFIXES = (
    ".dng", ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".erf", ".iiq", ".kdc", ".mef", ".mos",
    ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srw", ".x3f",
)  # fmt: skip

# Signatures are tested in this order.
FORMATS = {
    "png": Format(
        "PNG",
        "png",
        (".png",),
        rb"\x89PNG",
        dtypes=_UINT8_AND_UINT16,
        supports_alpha=True,
        supports_orientation=True,
        max_dimension=10**6,  # libpng's limit for reading.
    ),
    "raw": Format(
        "camera raw",
        "raw",
        _RAW_SUFFIXES,
        rb"II\*\0....(CR\x02|IIII)|IIR[OS]|MMOR|IIU\0|FUJIFILM|FOVb|\0MRM|.{6}HEAP|....ftypcrx",
        required_module="rawpy",
        default_output_format="tiff",
    ),
    "tiff": Format(
        "TIFF",
        "tiff",
        (".tif", ".tiff", ".btf"),
        rb"II[*+]\0|MM\0[*+]",
        colour_models=get_args(ColourModel),
        dtypes=_ALL_DTYPES,
        supports_alpha=True,
        supports_stacks=True,
        supports_mixed_planes=True,
        supports_orientation=True,
        supports_zero_is_white=True,
    ),
    "jpeg": Format(
        "JPEG",
        "jpeg",
        (".jpg", ".jpeg", ".jpe", ".jfif"),
        rb"\xff\xd8\xff",
        colour_models=("grey", "RGB", "CMYK"),
        supports_orientation=True,
        has_metadata_limits=True,
        has_quality=True,
        max_dimension=65500,
    ),
    "webp": Format(
        "WebP",
        "webp",
        (".webp",),
        rb"RIFF....WEBP",
        supports_alpha=True,
        supports_orientation=True,
        has_quality=True,
        max_dimension=16383,
    ),
    "avif": Format(
        "AVIF",
        "avif",
        (".avif",),
        rb"....ftyp(.{4}){0,12}avi[fs]",
        dtypes=_UINT8_AND_UINT16,
        supports_alpha=True,
        supports_orientation=True,
        has_quality=True,
        max_dimension=16384,  # The largest square that libavif reads.
    ),
    "heic": Format(
        "HEIC",
        "heic",
        (".heic", ".heif", ".hif"),
        rb"....ftyp(he[iv][cxms]|m[is]f1)",
        required_module="pillow_heif",
        default_output_format="png",
    ),
    "czi": _create_microscopy_format("czi", rb"ZISRAWFILE", "czifile"),
    "nd2": _create_microscopy_format("nd2", rb"\xda\xce\xbe\x0a", "nd2"),
    "lif": _create_microscopy_format("lif", rb"\x70\0\0\0....\x2a....<\0", "liffile"),
    "mrc": Format(
        "MRC",
        "science.mrc",
        (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali", ".mrc.gz", ".map.gz"),
        # A small mode, and the order of the axes or the identifier, which old writers omit. The
        # first bytes are the width, so they can equal a short signature such as that of JPEG XL.
        rb"(?=.{12}(.\0\0\0|\0\0\0.))"
        rb"(.{208}MAP[ \0]|.{64}([\1-\3]\0\0\0){3}|.{64}(\0\0\0[\1-\3]){3})",
        colour_models=("grey",),
        dtypes=("int8", "uint8", "int16", "uint16", "float16", "float32"),
        supports_stacks=True,
        is_display_format=False,
        required_module="mrcfile",
    ),
    "jxl": Format(
        "JPEG XL",
        "jxl",
        (".jxl",),
        rb"\xff\x0a|\0\0\0\x0cJXL ",
        dtypes=(*_UINT8_AND_UINT16, "float16", "float32"),
        supports_alpha=True,
        has_metadata_limits=True,
        has_quality=True,
    ),
    "bmp": Format("BMP", "bmp", (".bmp",), rb"BM.{13}\0\0\0", supports_alpha=True),
    "gif": Format(
        "GIF",
        "gif",
        (".gif",),
        rb"GIF8[79]a",
        colour_models=("grey",),
        max_dimension=65535,
        has_metadata_limits=True,
    ),
    "pgm": Format(
        "PGM",
        "netpbm",
        (".pgm",),
        rb"P[25]\s",
        colour_models=("grey",),
        dtypes=_UINT8_AND_UINT16,
        has_metadata_limits=True,
    ),
    "ppm": Format(
        "PPM",
        "netpbm",
        (".ppm", ".pnm"),
        rb"P[36]\s",
        dtypes=_UINT8_AND_UINT16,
        has_metadata_limits=True,
    ),
    "fits": Format(
        "FITS",
        "science.fits",
        (".fits", ".fit", ".fts", ".fz", ".fits.gz", ".fit.gz", ".fts.gz"),
        rb"SIMPLE  =",
        colour_models=("grey",),
        dtypes=_DTYPES_EXCEPT_FLOAT16,
        supports_stacks=True,
        is_display_format=False,
        required_module="astropy",
    ),
    "npy": Format(
        "NumPy",
        "science.npy",
        (".npy", ".npy.gz"),
        rb"\x93NUMPY",
        colour_models=get_args(ColourModel),
        dtypes=_ALL_DTYPES,
        supports_stacks=True,
        is_display_format=False,
    ),
    "nifti": Format(
        "NIfTI",
        "science.nifti",
        (".nii", ".nii.gz"),
        rb".{344}n\+1\0|....n\+2\0",
        colour_models=("grey",),
        dtypes=_DTYPES_EXCEPT_FLOAT16,
        max_dimension=32767,
        supports_stacks=True,
        is_display_format=False,
        required_module="nibabel",
    ),
}

_FORMAT_BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}

# The first 128 bytes of DICOM are arbitrary and often a TIFF header, so it is checked first.
_DICOM_SIGNATURE = rb".{128}DICM"
_UNSUPPORTED_SIGNATURES = {
    "video": rb"....ftyp|RIFF....AVI |\x1aE\xdf\xa3",
    "JPEG 2000 and legacy ND2": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Photoshop": rb"8BPS",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "HDF5": rb"\x89HDF",
    "two-part NIfTI (.hdr and .img)": rb".{344}ni1\0|....ni2\0",
    "PBM, PAM and PFM": rb"P[147fF]\s",
    "PDF": rb"%PDF",
    "SVG and XML": rb"<svg|<\?xml",
    "ZIP": rb"PK\x03\x04",
}


def get_suffix(path: PurePath) -> str:
    """Return the extension of `path`. That of a gzipped file has two parts, as in ".nii.gz"."""
    return "".join(path.suffixes[-2:]) if path.suffix.lower() == GZIP_SUFFIX else path.suffix


def split_name(path: PurePath) -> tuple[str, str]:
    """Return the stem of `path` and its whole extension, such as ".ome.tif" or ".fits.fz"."""
    match = _COMPOUND_SUFFIX.search(path.name)
    extension = match[0] if match else get_suffix(path)
    return path.name.removesuffix(extension), extension


def get_format_for_path(path: PurePath) -> str | None:
    """Return the key in `FORMATS` for the extension of `path`, or None if it is unknown."""
    return _FORMAT_BY_SUFFIX.get(get_suffix(path).lower())


def get_output_format(suffix: str) -> str:
    """Return the writable format for a `suffix` such as ".JPG" or "jpg", or raise `InputError`."""
    name = _FORMAT_BY_SUFFIX.get("." + suffix.lower().removeprefix("."))
    if name is None or FORMATS[name].default_output_format:
        choices = ", ".join(
            format.suffixes[0] for format in FORMATS.values() if not format.default_output_format
        )
        problem = f"cannot write the file extension {suffix!r}" if suffix else "no file extension"
        raise InputError(f"{problem}; use one of {choices}")
    return name


def detect_format(header: bytes) -> str:
    """Return the key in `FORMATS` for a file whose first `SIGNATURE_BYTES` bytes are `header`."""
    if not header:
        raise InputError("the file is empty")
    if re.match(_DICOM_SIGNATURE, header, re.DOTALL):
        raise create_unsupported_error("DICOM files")
    for name, format in FORMATS.items():
        if re.match(format.signature, header, re.DOTALL):
            return name
    for title, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            raise create_unsupported_error(f"{title} files")
    titles = ", ".join(format.title for format in FORMATS.values())
    raise InputError(f"not an image in a supported format ({titles})")
