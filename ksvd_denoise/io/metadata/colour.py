"""Translating ITU-T H.273 colour codes (CICP) for JPEG XL and for formats that store only ICC."""

from typing import Any

import numpy as np
lazy import imagecodecs

from ksvd_denoise.errors import InputError

type Cicp = tuple[int, int]  # The codes of the colour primaries and of the transfer function.

SRGB_CICP = (1, 13)
CICP_UNSPECIFIED = 2
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}

# libjxl's primaries and white point for the codes of sRGB, BT.2100, DCI-P3 and Display P3.
_JXL_GAMUTS = {1: (1, 1), 9: (9, 1), 11: (11, 11), 12: (11, 1)}
# The gamuts of standard-definition video, whose chromaticities are within 0.02 of sRGB's.
_SRGB_LIKE_PRIMARIES = {5, 6, 7, 22}
_JXL_TRANSFERS = {1: 1, 6: 1, 14: 1, 15: 1, 8: 8, 13: 13, 16: 16, 17: 17, 18: 18}
_GAMMAS = {4: 2.2, 5: 2.8}


def get_jxl_colour_options(cicp: Cicp) -> dict[str, Any]:
    """Return the arguments of `jpegxl_encode` for `cicp`. Raise `InputError` if there are none."""
    primaries, transfer = cicp
    gamut = _JXL_GAMUTS.get(1 if primaries in _SRGB_LIKE_PRIMARIES else primaries)
    if not gamut or transfer not in _JXL_TRANSFERS | _GAMMAS:
        raise InputError(f"the colour codes (CICP) {cicp} can be written only as PNG or AVIF")
    options: dict[str, Any] = {"primaries": gamut[0], "whitepoint": gamut[1]}
    if transfer in _GAMMAS:
        return options | {"gamma": 1 / _GAMMAS[transfer]}
    return options | {"transfer": _JXL_TRANSFERS[transfer]}


def find_cicp(jxl_properties: dict[str, Any]) -> Cicp | None:
    """Return the codes of an image's `jpegxl_info`, or None if only its profile describes it."""
    gamut = jxl_properties["primaries"] or 1, jxl_properties["whitepoint"]  # Grey has no primaries.
    transfer = jxl_properties["transfer"]
    for primaries, known_gamut in _JXL_GAMUTS.items():
        if gamut == known_gamut and transfer in _JXL_TRANSFERS:
            return primaries, int(transfer)
    return None


def create_icc_profile(cicp: Cicp, *, is_grey: bool) -> bytes:
    """Return an ICC profile for `cicp`.

    Of the libraries in use, only libjxl describes PQ and HLG, so the profile is that of a 1×1
    JPEG XL image. It contains `cicp` for HDR viewers, and a tone mapping for all others.
    """
    pixel = np.zeros((1, 1) if is_grey else (1, 1, 3), np.uint8)
    content = imagecodecs.jpegxl_encode(pixel, effort=1, **get_jxl_colour_options(cicp))
    return bytes(imagecodecs.jpegxl_info(content)["iccprofile"])
