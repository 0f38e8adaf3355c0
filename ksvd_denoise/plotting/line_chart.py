"""Line charts with a grid, drawn with Pillow."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ksvd_denoise.arrays.types import Float64Array

_FIGURE_SIZE = (720, 460)
_LEFT, _TOP, _RIGHT, _BOTTOM = 80, 40, 590, 400  # Bounds of the axes in the figure, in pixels.
_GRID_COLOUR = "#dddddd"
_CURVE_COLOURS = ["#d62728", "#2ca02c", "#1f77b4", "#333333", "#9467bd", "#ff7f0e", "#17becf"]
_MARKER_RADIUS = 3


class Curve(NamedTuple):
    """The points of one line, and its text in the legend."""

    x: Float64Array
    y: Float64Array
    label: str = ""


def draw_line_chart(
    curves: Sequence[Curve],
    x_ticks: Float64Array,
    y_ticks: Float64Array,
    *,
    x_label: str,
    y_label: str,
    show_markers: bool = False,
) -> Image.Image:
    """Return an RGB chart of `curves`, on axes that span the ticks from `compute_ticks`."""
    figure = Image.new("RGB", _FIGURE_SIZE, "white")
    canvas = ImageDraw.Draw(figure)
    font = ImageFont.load_default(14)

    def convert_to_pixels(x: float, y: float) -> tuple[float, float]:
        """Return the figure coordinates of a data point."""
        return (
            float(np.interp(x, x_ticks[[0, -1]], [_LEFT, _RIGHT])),
            float(np.interp(y, y_ticks[[0, -1]], [_BOTTOM, _TOP])),
        )

    def draw_label(x: float, y: float, text: str, anchor: str, colour: str = "black") -> None:
        """Draw `text` at (x, y), aligned by Pillow's two-letter `anchor` code."""
        canvas.text((x, y), text, fill=colour, font=font, anchor=anchor)

    for tick in x_ticks:
        x, _ = convert_to_pixels(tick, 0)
        canvas.line([(x, _TOP), (x, _BOTTOM)], fill=_GRID_COLOUR)
        draw_label(x, _BOTTOM + 8, f"{tick:g}", "mt")
    for tick in y_ticks:
        _, y = convert_to_pixels(0, tick)
        canvas.line([(_LEFT, y), (_RIGHT, y)], fill=_GRID_COLOUR)
        draw_label(_LEFT - 8, y, f"{tick:g}", "rm")
    draw_label((_LEFT + _RIGHT) / 2, _BOTTOM + 34, x_label, "mt")
    draw_label(_LEFT, _TOP - 14, y_label, "ls")
    for index, (curve, colour) in enumerate(zip(curves, cycle(_CURVE_COLOURS))):
        # Later curves are thinner, so that coinciding curves all stay visible.
        line_width = 2 * min(len(curves) - index, 3)
        points = [convert_to_pixels(x, y) for x, y in zip(curve.x, curve.y, strict=True)]
        canvas.line(points, colour, line_width)
        for point in points if show_markers else ():
            canvas.circle(point, _MARKER_RADIUS, colour)
        draw_label(_RIGHT + 16, _TOP + 20 * index, curve.label, "lt", colour)
    return figure


def compute_ticks(low: float, high: float) -> NDArray[np.float64]:
    """Return about six ticks that span [low, high], spaced by 1, 2 or 5 times a power of ten."""
    high = high if high > low else low + 1
    min_step = float(high - low) / 6
    decade = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= min_step)
    return step * np.arange(math.floor(low / step), math.ceil(high / step) + 1, dtype=np.float64)
