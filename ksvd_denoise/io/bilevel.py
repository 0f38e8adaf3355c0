"""Planes of two colours, which PNG, TIFF and BMP store with one bit for each pixel."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import BoolArray

# The 8-bit colours of the bits 0 and 1. Each has one value if grey, and three if RGB.
type BilevelPalette = tuple[tuple[int, ...], ...]

BLACK_AND_WHITE: BilevelPalette = ((0,), (255,))


def create_bilevel_palette(colours: Iterable[Sequence[int]]) -> BilevelPalette | None:
    """Return the palette of `colours`, darkest first, or None unless there are two."""
    palette = tuple(sorted({tuple(map(int, colour)) for colour in colours}))
    return palette if len(palette) == 2 else None


def has_only_colours(pixels: NDArray[Any], palette: BilevelPalette) -> bool:
    """Return whether each of `pixels`, shaped like `Plane.pixels`, has a colour of `palette`."""
    return bool((_match_colour(pixels, palette[0]) | _match_colour(pixels, palette[1])).all())


def convert_to_bits(pixels: NDArray[Any], palette: BilevelPalette) -> BoolArray:
    """Return the index in `palette` of each of `pixels`, with shape (height, width)."""
    return _match_colour(pixels, palette[1])


def convert_palette_to_rgb(palette: BilevelPalette) -> NDArray[np.uint8]:
    """Return the red, green and blue of both colours, with shape (2, 3)."""
    return np.broadcast_to(palette, (2, 3)).astype(np.uint8)


def _match_colour(pixels: NDArray[Any], colour: Sequence[int]) -> BoolArray:
    """Return the (height, width) mask of the `pixels` that equal `colour`."""
    return np.asarray((np.atleast_3d(pixels) == np.array(colour, np.uint8)).all(axis=2))
