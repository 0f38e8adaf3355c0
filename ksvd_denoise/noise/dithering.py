"""Detect an image that was dithered to a few levels, whose pattern is content and not noise."""

import numpy as np

from ksvd_denoise.arrays.types import Float64Array

MAX_LEVELS = 16  # Per channel, as in 4-bit grey. The web palette has 6.
WINDOW_SIZE = 4  # Small enough that the scene seldom crosses a level within a window
# A window is mixed if this many of its 16 pixels lie on each side of a step. With so many photons,
# a Poisson count is more likely than not to reach a third level.
MIN_MINORITY = 6
MIN_COVERAGE = 0.05  # A dithered ramp has such windows on 5/16 of its area.


def is_dithered(blocks: Float64Array) -> bool:
    """Return whether `blocks`, of shape (n_channels, height, width), are of a dithered image.

    Dithering alternates between the two levels that enclose a value, whereas noise that mixes two
    levels evenly also reaches a third.
    """
    n_mixed = n_two_level = 0
    for channel in blocks:
        levels = np.unique(channel)
        # Consecutive integers are measurements.
        if len(levels) > MAX_LEVELS or (np.diff(levels) <= 1).sum() > len(levels) // 2:
            return False
        n_rows, n_columns = np.array(channel.shape) // WINDOW_SIZE
        windows = channel[: n_rows * WINDOW_SIZE, : n_columns * WINDOW_SIZE]
        windows = windows.reshape(n_rows, WINDOW_SIZE, n_columns, WINDOW_SIZE).swapaxes(1, 2)
        values = np.sort(windows.reshape(-1, WINDOW_SIZE**2))
        mixed = values[values[:, MIN_MINORITY - 1] < values[:, -MIN_MINORITY]]
        n_mixed += len(mixed)
        n_two_level += int(np.sum(np.count_nonzero(np.diff(mixed), axis=1) == 1))
    return 2 * n_two_level > n_mixed and n_two_level * WINDOW_SIZE**2 > MIN_COVERAGE * blocks.size
