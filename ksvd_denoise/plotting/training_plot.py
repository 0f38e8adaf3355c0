"""The `train --plot` figure: error and atoms per patch against K-SVD iteration."""

import numpy as np
from PIL import Image

from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.plotting.line_chart import Curve, compute_ticks, draw_line_chart

_AXIS_LABELS = {
    "errors": "RMS error, as a fraction of the RMS of the patches",
    "atoms_per_patch": "Mean number of atoms per patch",
}
_Y_MARGIN = 0.01  # As a fraction of the values. It keeps a constant curve off the chart's border.
_MIN_X_RANGE = 6  # With fewer iterations, `compute_ticks` would return fractions.


def draw_training_plot(dictionary: Dictionary) -> Image.Image:
    """Return two charts, one above the other, of a dictionary from `train_dictionary`."""
    charts = []
    for key, label in _AXIS_LABELS.items():
        values = np.array(dictionary.training[key])
        chart = draw_line_chart(
            [Curve(np.arange(1.0, len(values) + 1), values)],
            compute_ticks(0, max(len(values), _MIN_X_RANGE)),
            compute_ticks((1 - _Y_MARGIN) * values.min(), (1 + _Y_MARGIN) * values.max()),
            x_label="Iteration",
            y_label=label,
            show_markers=True,
        )
        charts.append(np.asarray(chart))
    return Image.fromarray(np.concatenate(charts))
