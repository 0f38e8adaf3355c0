"""The shrinkage network's kernel, compared with its equations in float64 NumPy."""

import numpy as np
import pytest

from ksvd_denoise.kernels.fixed_point import ACTIVATION_STEP
from ksvd_denoise.stages.shrinkage.network import (
    Architecture,
    apply_step,
    build_input_pyramid,
    run_network,
)
from ksvd_denoise.stages.shrinkage.stage import load_network_weights
from ksvd_denoise.stages.shrinkage.step import StepInputs, StepWeights, quantize_weights

BORDER = (0, 0), (1, 1), (1, 1)


def compute_expected_step(estimate, source, conditioning, state, weights):
    """Return one plane's next estimate and state, from the equations in `shrinkage/step.py`.

    The images have shape (n_channels, height, width). `conditioning` and `state` have a vector for
    each 2×2 block. This calls no code of the package.
    """
    a, b, w, conv_weights, gate_weights, d = (matrix.astype(float) for matrix in weights)
    x, y = (np.pad(image.astype(float), BORDER, "edge") for image in (estimate, source))
    n_rows, n_columns, state_size = state.shape
    patches = {
        (row, column): np.s_[:, 2 * row : 2 * row + 4, 2 * column : 2 * column + 4]
        for row, column in np.ndindex(n_rows, n_columns)
    }

    coefficients, conv_input = {}, np.zeros((n_rows + 2, n_columns + 2, state_size))
    for (row, column), patch in patches.items():
        s, *other_conditioning = conditioning[row, column].astype(float)
        g, r = x[patch].ravel() @ a / s, (y - x)[patch].ravel() @ b / s
        phi_g, phi_r = g / np.sqrt(1 + g**2 / 4), r / np.sqrt(1 + r**2 / 4)
        features = np.log2(1 + g**2), np.log2(1 + r**2), phi_g * phi_r, state[row, column]
        conv_input[row + 1, column + 1] = np.concatenate([*features, other_conditioning]) @ w
        coefficients[row, column] = s, phi_g, r

    new_state = np.empty(state.shape)
    for (row, column), patch in patches.items():
        neighbourhood = conv_input[row : row + 3, column : column + 3].reshape(9, state_size)
        h = np.maximum(0, conv_weights[9] + (conv_weights[:9] * neighbourhood).sum(axis=0))
        k1, k2 = np.split(h @ gate_weights[:-1] + gate_weights[-1], 2)
        s, phi_g, r = coefficients[row, column]
        x[patch] += (s * (k1 * phi_g + k2 * r) @ d).reshape(-1, 4, 4)
        new_state[row, column] = h
    return x[:, 1:-1, 1:-1], new_state


def create_random_weights(rng, n_channels, n_atoms, state_size, n_conditioning):
    """Return dense random weights, scaled so that every term of the equations is of order 1."""

    def sample_matrix(n_rows, n_columns):
        return rng.standard_normal((n_rows, n_columns), np.float32) / n_rows**0.5

    patch_length = 16 * n_channels
    estimate_atoms = sample_matrix(patch_length, n_atoms).reshape(n_channels, 16, n_atoms)
    estimate_atoms -= estimate_atoms.mean(axis=1, keepdims=True)  # The kernel requires it.
    return StepWeights(
        estimate_atoms=estimate_atoms.reshape(patch_length, n_atoms),
        residual_atoms=sample_matrix(patch_length, n_atoms),
        state_weights=sample_matrix(3 * n_atoms + state_size + n_conditioning, state_size),
        conv_weights=sample_matrix(10, state_size),
        gate_weights=sample_matrix(state_size + 1, 2 * n_atoms),
        synthesis_atoms=sample_matrix(n_atoms, patch_length),
    )


# The first shape has two chunks of rows and three segments per row, the last of each incomplete.
@pytest.mark.parametrize(("n_rows", "n_columns"), [(36, 68), (4, 12)])
@pytest.mark.parametrize(
    ("n_channels", "n_atoms", "state_size", "n_conditioning"),
    [(1, 16, 48, 0), (3, 32, 48, 4), (3, 48, 96, 3)],
)
def test_step_with_random_weights_matches_the_equations(
    n_rows, n_columns, n_channels, n_atoms, state_size, n_conditioning
):
    rng, n_planes = np.random.default_rng(0), 2
    weights = create_random_weights(rng, n_channels, n_atoms, state_size, n_conditioning)
    image_shape = n_planes, n_channels, 2 * n_rows, 2 * n_columns
    estimates = 5 + 2 * rng.standard_normal(image_shape, np.float32)
    sources = estimates + rng.standard_normal(image_shape, np.float32)
    conditioning = 0.5 + rng.random((n_planes, n_rows, n_columns, 1 + n_conditioning), np.float32)
    integer_states = rng.integers(0, 256, (n_planes, n_rows, n_columns, state_size), np.int16)
    states = integer_states * np.float32(ACTIVATION_STEP)

    padded_images = (np.pad(stack, ((0, 0), *BORDER), "edge") for stack in (estimates, sources))
    inputs = StepInputs(*padded_images, conditioning, states.copy())
    results = apply_step(inputs, weights, [])
    rounded_results = apply_step(
        inputs._replace(state=integer_states), quantize_weights(weights), []
    )

    for plane in range(n_planes):
        expected_image, expected_state = compute_expected_step(
            estimates[plane], sources[plane], conditioning[plane], states[plane], weights
        )
        assert abs(expected_image - estimates[plane]).mean() > 1
        assert 0.2 < np.mean(expected_state > 0) < 0.8
        # The kernel's log₂ is an approximation, to within 2e-4.
        np.testing.assert_allclose(inputs.state[plane], expected_state, atol=1e-3)
        expected_image = np.pad(expected_image, BORDER, "edge")
        np.testing.assert_allclose(results[plane], expected_image, atol=1e-3)
        # A rounding has an RMS error of 0.29 steps, and these matrices preserve the RMS. Rounding
        # the features, W and h gives h less than one step. A pixel adds four patches, with factors
        # s φ(g) and s r of about 1, which gives it √8 times the error of the gates.
        state_errors = integer_states[plane] - expected_state / ACTIVATION_STEP
        image_errors = (rounded_results[plane] - expected_image) / ACTIVATION_STEP
        assert np.sqrt(np.mean(state_errors**2)) < 1
        assert np.sqrt(np.mean(image_errors**2)) < 8**0.5


@pytest.mark.parametrize("n_channels", [1, 3])
@pytest.mark.parametrize(("height", "width"), [(72, 40), (8, 24)])
def test_two_steps_with_bundled_weights_match_the_equations(n_channels, height, width):
    rng, arrays = np.random.default_rng(0), load_network_weights("first", n_channels)
    step_weights = [
        StepWeights(*(arrays[name][step] for name in StepWeights._fields)) for step in (0, 1)
    ]
    estimates = 3 * rng.standard_normal((2, n_channels, height, width), np.float32)
    sources = estimates + rng.standard_normal(estimates.shape, np.float32)
    conditioning_shape = 2, 4 if n_channels == 3 else 1, height // 2, width // 2
    conditioning = rng.uniform(0.5, 1.5, conditioning_shape).astype(np.float32)

    pyramid = build_input_pyramid(sources[None], conditioning)
    results = run_network(estimates, pyramid, Architecture([0, 0], [0, 0]), step_weights)

    for plane, result in enumerate(results):
        expected = estimates[plane]
        state = np.zeros((height // 2, width // 2, step_weights[0].state_weights.shape[1]))
        for weights in step_weights:
            expected, state = compute_expected_step(
                expected, sources[plane], np.dstack(conditioning[plane]), state, weights
            )
        np.testing.assert_allclose(result, expected, atol=0.01)
