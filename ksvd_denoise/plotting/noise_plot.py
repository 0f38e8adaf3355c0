"""The `noise --plot` figure: noise standard deviation against intensity, one curve per channel."""

from collections.abc import Sequence

from PIL import Image

from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.plotting.line_chart import Curve, compute_ticks, draw_line_chart


def draw_noise_plot(models: Sequence[NoiseModel]) -> Image.Image:
    """Plot the noise standard deviation against intensity, both in the image's units.

    Parameters
    ----------
    models : sequence of NoiseModel
        Each channel of each model gives one curve. The legend numbers them consecutively from 1.

    Returns
    -------
    PIL.Image.Image
        The plot, in RGB.
    """
    curves = [curve for model in models for curve in zip(model.levels, model.sigmas, strict=True)]
    min_level = min(model.levels.min() for model in models)
    max_level = max(model.levels.max() for model in models)
    return draw_line_chart(
        [Curve(x, y, f"channel {index}") for index, (x, y) in enumerate(curves, start=1)],
        compute_ticks(min_level, max_level),
        compute_ticks(0, 1.05 * max(model.sigmas.max() for model in models)),
        x_label="Intensity",
        y_label="Standard deviation of the noise",
    )
