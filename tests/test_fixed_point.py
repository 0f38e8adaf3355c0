"""The 16-bit matrix product and its activations, compared with float64 NumPy."""

import numpy as np
import pytest

from ksvd_denoise.kernels.fixed_point import (
    ACTIVATION_STEP,
    multiply_activations,
    quantize_matrix,
    store_activations,
)
from ksvd_denoise.kernels.jit import kernel
from ksvd_denoise.kernels.simd import load


@kernel
def multiply(left, right, out, has_bias):
    multiply_activations(left, right, out, len(left), has_bias)


@kernel
def quantize_vector(values, activations):
    store_activations(activations, 0, load(values, 0))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("depth", [1, 48, 147])
def test_product_is_within_the_rounding_of_its_weights_and_does_not_overflow(depth, has_bias):
    rng = np.random.default_rng(0)
    column_scales = np.r_[0, np.logspace(-6, 6, 31)]
    matrix = (rng.standard_normal((depth + has_bias, 32)) * column_scales).astype(np.float32)
    weights, bias = matrix[:depth].astype(float), matrix[depth:].sum(axis=0)
    left = rng.integers(-(2**15), 2**15, (72, depth + 1), np.int16)
    # These rows give each column its largest positive and its largest negative sum.
    left[:32, :depth] = np.where(weights.T > 0, 2**15 - 1, -(2**15))
    left[32:64] = ~left[:32]

    result = np.empty((72, 32), np.float32)
    multiply(left, quantize_matrix(matrix, has_bias=has_bias), result, has_bias)

    activations = left[:, :depth] * ACTIVATION_STEP
    # A weight's step is at most 1 / 32767 of the sum of the magnitudes in its column.
    bound = abs(activations).sum(axis=1)[:, None] * abs(weights).sum(axis=0) / 32767 / 2
    assert (abs(result - (activations @ weights + bias)) <= bound + 1e-6 * abs(bias)).all()


def test_activations_round_to_nearest_and_saturate():
    values = np.float32([0, 0.001, 0.003, 1, 1.7, 127.99, 128, 1e6])
    values = np.r_[values, -values]
    activations = np.empty(16, np.int16)
    quantize_vector(values, activations)
    np.testing.assert_array_equal(activations, np.rint(values * 256).clip(-32768, 32767))
