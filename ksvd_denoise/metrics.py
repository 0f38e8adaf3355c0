"""PSNR and SSIM against a clean reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from skimage.metrics import structural_similarity

from ksvd_denoise.arrays.nodata import find_non_finite
from ksvd_denoise.errors import InputError

_SSIM_WINDOW_SIZE = 7


def compute_scores(
    clean: NDArray[Any],
    noisy: NDArray[Any],
    denoised: NDArray[Any],
    *,
    white_level: int | None = None,
) -> dict[str, float]:
    """Return "input_psnr" and "psnr" in dB and, if it is defined, "ssim" for one plane.

    The peak is `white_level`, or the range of an integer `clean`'s dtype, or that of its values.
    Values that are masked or not finite in `clean` or `noisy` are omitted.
    """
    valid_mask = ~(np.ma.getmaskarray(clean) | np.ma.getmaskarray(noisy))
    clean, noisy = np.ma.getdata(clean), np.ma.getdata(noisy)
    valid_mask &= ~(find_non_finite(clean) | find_non_finite(noisy))
    if not valid_mask.any():
        raise InputError("no pixel is valid and finite in both the input and the reference")
    if clean.dtype.kind in "iu":
        peak = white_level or 256.0**clean.itemsize - 1
    else:
        peak = float(np.ptp(clean[valid_mask].astype(float))) or 1
    precision = np.result_type(clean, noisy, np.float32)
    scores = {}
    with np.errstate(all="ignore"):
        # With a peak of 1, the squares of very small or large values stay in range.
        clean, noisy, denoised = (
            np.divide(image, peak, dtype=precision) for image in (clean, noisy, denoised)
        )
        for name, image in ("input_psnr", noisy), ("psnr", denoised):
            squared_error = np.mean((image - clean) ** 2, dtype=float, where=valid_mask)
            scores[name] = float(-10 * np.log10(squared_error))
    if valid_mask.all() and min(clean.shape[:2]) >= _SSIM_WINDOW_SIZE:
        pair = np.atleast_3d(clean, denoised)
        scores["ssim"] = float(structural_similarity(*pair, data_range=1, channel_axis=-1))
    return scores
