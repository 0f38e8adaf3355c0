"""Validation of the shapes in a `StageInput`, which the kernels rely on."""

import numpy as np
import pytest

from ksvd_denoise.stages.base import StageInput


@pytest.mark.parametrize(
    ("values_shape", "variance_shape", "mask_shape", "message"),
    [
        ((20, 36), (10, 18), (20, 36), r"values has shape \(1, 1, 20, 36\)"),
        ((32, 40), (32, 40), (32, 40), r"variance has shape .*, expected \(1, 1, 16, 20\)"),
        ((32, 40), (16, 20), (40, 32), r"valid_mask has shape .*, expected \(1, 1, 32, 40\)"),
    ],
)
def test_invalid_shape_is_rejected(values_shape, variance_shape, mask_shape, message):
    values = np.zeros((1, 1, *values_shape), np.float32)
    variance = np.ones((1, 1, *variance_shape), np.float32)
    valid_mask = np.ones((1, 1, *mask_shape), bool)
    with pytest.raises(ValueError, match=message):
        StageInput(values, variance, np.ones((1, 8)), valid_mask)
