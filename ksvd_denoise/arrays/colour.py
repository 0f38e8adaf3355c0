"""The opponent colour space, for arrays of shape (..., n_channels, height, width)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Orthonormal, so white noise in RGB stays white. Rows: luma, red-blue, green-magenta.
RGB_TO_OPPONENT = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(
    np.float32
)


def convert_to_opponent(rgb: NDArray[Any]) -> NDArray[Any]:
    """Return `rgb` in opponent channels. A single channel is returned unchanged."""
    return _transform_channels(RGB_TO_OPPONENT, rgb)


def convert_to_rgb(opponent: NDArray[Any]) -> NDArray[Any]:
    """Return `opponent` in RGB channels. A single channel is returned unchanged."""
    return _transform_channels(RGB_TO_OPPONENT.T, opponent)


def _transform_channels(matrix: NDArray[Any], image: NDArray[Any]) -> NDArray[Any]:
    """Return `image` with the channels of each pixel multiplied by the 3×3 `matrix`."""
    if image.shape[-3] == 1:
        return image
    # One product per row is small enough that BLAS does not start its threads.
    result = np.empty(image.shape, np.result_type(matrix, image))
    np.matmul(matrix, image.swapaxes(-3, -2), out=result.swapaxes(-3, -2))
    return result
