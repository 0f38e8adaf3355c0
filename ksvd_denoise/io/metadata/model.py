"""The format-independent representation of an image's metadata."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ksvd_denoise.io.metadata.colour import (
    CICP_UNSPECIFIED,
    HDR_TRANSFERS,
    SRGB_CICP,
    Cicp,
    create_icc_profile,
)
from ksvd_denoise.io.registry import ColourModel

METRES_PER_INCH = 0.0254
_ICC_COLOUR_MODELS = {b"GRAY": "grey", b"RGB ": "RGB", b"CMYK": "CMYK"}


class Scene(NamedTuple):
    """One image of a microscope's file, whose planes are in the order time, depth, channel.

    Attributes
    ----------
    name : str
        The name that the file gives it.
    shape : (int, int, int)
        The numbers of time points, slices and channels.
    channel_names : tuple of str
        One name for each channel, which is empty if unknown.
    spacings : dict
        The known steps along "X", "Y" and "Z" in micrometres, and along "T" in seconds.
    """

    name: str
    shape: tuple[int, int, int]
    channel_names: tuple[str, ...]
    spacings: dict[str, float]


@dataclass(frozen=True)
class Metadata:
    """The metadata that can be copied between formats. Empty bytes and None mean absent.

    Parameters
    ----------
    icc : bytes
        The ICC profile.
    exif : bytes
        The EXIF block, starting at its TIFF header, without JPEG's "Exif" prefix.
    xmp : bytes
        The XMP packet.
    dpi : (float, float) or None
        The pixels per inch in x and y. Values that no format can store become None.
    cicp : (int, int) or None
        The ITU-T H.273 codes of the colour primaries and the transfer function. sRGB and
        "unspecified" become None.
    scenes : tuple of Scene
        The images into which a microscope's file divides its planes, in file order.
    allows_previews : bool
        Whether writers may copy format-specific data that can contain a copy of the input image.
    """

    icc: bytes = b""
    exif: bytes = b""
    xmp: bytes = b""
    dpi: tuple[float, float] | None = None
    cicp: Cicp | None = None
    scenes: tuple[Scene, ...] = ()
    allows_previews: bool = True

    def __post_init__(self) -> None:
        """Replace values of `cicp` and `dpi` that carry no information with None."""
        if self.cicp and (self.cicp == SRGB_CICP or CICP_UNSPECIFIED in self.cicp):
            object.__setattr__(self, "cicp", None)
        # Zero means "unknown", and no format stores more than about 2³¹ pixels per metre.
        if self.dpi and not all(0 < dpi < 2**31 * METRES_PER_INCH for dpi in self.dpi):
            object.__setattr__(self, "dpi", None)

    @property
    def exif_byte_order(self) -> str:
        """The byte order of `exif`: "<" or ">"."""
        return ">" if self.exif.startswith(b"MM") else "<"

    def convert_cicp_to_icc(self, colour_model: ColourModel) -> Self:
        """Return this metadata for a format without CICP: with a profile for `cicp` if needed."""
        if self.icc or not self.cicp:
            return self
        return replace(self, icc=create_icc_profile(self.cicp, is_grey=colour_model == "grey"))

    def describe_hdr_transfer(self) -> str | None:
        """Return a description of the transfer function if it is PQ or HLG, and otherwise None."""
        name = self.cicp and HDR_TRANSFERS.get(self.cicp[1])
        return f"the HDR transfer function {name}" if name else None

    def remove_mismatched_icc(self, colour_model: ColourModel) -> Self:
        """Return this metadata, without the ICC profile if that is not for `colour_model`."""
        profile_model = _ICC_COLOUR_MODELS.get(self.icc[16:20], colour_model)
        return self if profile_model == colour_model else replace(self, icc=b"")
