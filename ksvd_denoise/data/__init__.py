"""The bundled dictionaries, network weights and filter parameters."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

DATA_DIRECTORY = Path(__file__).parent


def load_arrays(relative_path: str) -> dict[str, NDArray[Any]]:
    """Return the arrays of the `.npz` file at `relative_path` in `DATA_DIRECTORY`, by name."""
    with np.load(DATA_DIRECTORY / relative_path) as archive:
        return dict(archive)
