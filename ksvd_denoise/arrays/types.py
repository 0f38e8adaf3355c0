"""Type aliases for arrays and shapes.

Below the public functions, an image is a stack of shape (n_planes, n_channels, height, width).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
Float64Array = NDArray[np.float64]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]

Shape2D = tuple[int, int]  # Rows and columns
Shape3D = tuple[int, int, int]  # Planes, rows and columns
