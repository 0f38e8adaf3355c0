"""The `--comparison` figure: input, result and removed noise in three panels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ksvd_denoise.arrays.nodata import find_non_finite

# Downscaling would average the noise away, so a larger image is cropped instead.
MAX_PANEL_SIZE = 1024

_MIN_PANEL_WIDTH = 150  # Leaves room for the caption.
_CAPTION_HEIGHT = 26
_PANEL_GAP = 6
# The removed noise is amplified towards this standard deviation, in 8-bit display levels.
_RESIDUAL_DISPLAY_SIGMA = 40
_MAX_RESIDUAL_GAIN = 20


def draw_comparison(noisy: NDArray[Any], denoised: NDArray[Any]) -> Image.Image:
    """Draw two images and their amplified difference, without scaling them.

    Parameters
    ----------
    noisy : array of shape (height, width) or (height, width, n_channels)
        The input image. Three channels are drawn as RGB, and any other number as their mean.
        Masked values do not affect the contrast, and are drawn black.
    denoised : array of the same shape
        The result, in the same units.

    Returns
    -------
    PIL.Image.Image
        Three captioned panels, each cropped to the central `MAX_PANEL_SIZE` pixels per axis.
    """
    noisy_rgb, denoised_rgb = _crop_centre_as_rgb(noisy), _crop_centre_as_rgb(denoised)
    denoised_rgb[np.isnan(noisy_rgb)] = np.nan
    finite_values = denoised_rgb[np.isfinite(denoised_rgb)]
    # Images of other types than uint8 seldom use their full range, so their contrast is stretched.
    is_stretched = noisy.dtype != np.uint8 and finite_values.size > 0
    black, white = np.percentile(finite_values, [0.1, 99.9]) if is_stretched else (0, 255)
    scale = 255 / ((white - black) or 1)
    residual = np.nan_to_num(noisy_rgb - denoised_rgb) * scale
    residual_sigma = residual.std() or _RESIDUAL_DISPLAY_SIGMA
    gain = int(np.clip(_RESIDUAL_DISPLAY_SIGMA / residual_sigma, 1, _MAX_RESIDUAL_GAIN))
    panels = {
        "Input": (noisy_rgb - black) * scale,
        "Result": (denoised_rgb - black) * scale,
        f"Removed noise, x{gain}": 128 + gain * residual,
    }

    height, width = noisy_rgb.shape[:2]
    panel_stride = max(width, _MIN_PANEL_WIDTH) + _PANEL_GAP
    figure_size = len(panels) * panel_stride + _PANEL_GAP, _CAPTION_HEIGHT + height + _PANEL_GAP
    figure = Image.new("RGB", figure_size, "white")
    for index, (caption, values) in enumerate(panels.items()):
        left = _PANEL_GAP + index * panel_stride
        ImageDraw.Draw(figure).text((left, 4), caption, fill="black", font_size=14)
        pixels = np.nan_to_num(values).clip(0, 255).round().astype(np.uint8)
        figure.paste(Image.fromarray(pixels), (left, _CAPTION_HEIGHT))
    return figure


def _crop_centre_as_rgb(image: NDArray[Any]) -> NDArray[np.float64]:
    """Return the centre of `image` as (height, width, 3) float64, NaN if masked or infinite."""
    top, left = (max(0, size - MAX_PANEL_SIZE) // 2 for size in image.shape[:2])
    region = image[top : top + MAX_PANEL_SIZE, left : left + MAX_PANEL_SIZE]
    crop = np.atleast_3d(np.ma.filled(region.astype(np.float64), np.nan))
    crop[find_non_finite(crop)] = np.nan
    return crop if crop.shape[2] == 3 else crop.mean(axis=2, keepdims=True).repeat(3, axis=2)
