"""The shrinkage network: a small neural network whose steps run over the scales of a pyramid.

`step.py` has the equations of one step. The steps go from fine to coarse scales and back, with
skip connections for the estimate and the hidden state, as in a U-Net.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.arrays.filters import downsample
from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.fixed_point import get_activation_dtype
from ksvd_denoise.kernels.linalg import allocate_aligned
from ksvd_denoise.parallel import map_parallel
from ksvd_denoise.stages.shrinkage.resampling import (
    add_border,
    downsample_image,
    fill_border,
    merge_states,
    pool_state,
    upsample_image,
)
from ksvd_denoise.stages.shrinkage.step import (
    Scratch,
    StepInputs,
    StepWeights,
    allocate_scratch,
    shrink_chunk,
)

N_SCALES = 3
# The size of one parallel task, in 2×2 blocks: some rows of one plane, or several small planes.
CHUNK_ROWS = 32
CHUNK_BLOCKS = 8192


class ScaleInputs(NamedTuple):
    """The constant inputs of all steps at one scale."""

    sources: FloatArray  # (n_sources, n_planes, n_channels, height + 2, width + 2)
    conditioning: FloatArray  # As in `StepInputs`


class Architecture(NamedTuple):
    """The scale of each step, and the index of its source image.

    Scale 0 is full resolution. `scales` starts and ends at 0, and changes by at most 1 per step.
    """

    scales: Sequence[int]
    sources: Sequence[int]


def build_input_pyramid(
    sources: FloatArray | Sequence[FloatArray], conditioning: FloatArray
) -> list[ScaleInputs]:
    """Return the inputs at each of `N_SCALES`, finest first.

    Parameters
    ----------
    sources : sequence of arrays of shape (n_planes, n_channels, height, width)
        The images that the steps compare the estimate with.
    conditioning : array of shape (n_planes, 1 + n_conditioning, height / 2, width / 2)
        Values for each 2×2 block. The first channel is the noise's standard deviation.
    """
    *leading_shape, height, width = sources[0].shape
    images = np.empty((len(sources), *leading_shape, height + 2, width + 2), np.float32)
    for source, image in zip(sources, images, strict=True):
        add_border(source, image)
    pyramid = []
    for scale in range(N_SCALES):
        channels_last = np.moveaxis(conditioning, 1, -1).copy()
        channels_last[..., 0] /= 2**scale  # Each downsampling halves the σ of white noise.
        pyramid.append(ScaleInputs(images, channels_last))
        if scale + 1 < N_SCALES:
            images, conditioning = downsample_image(images), downsample(conditioning)
    return pyramid


def condition_weights(xp: Any, arrays: Mapping[str, Any], log_spectra: Any) -> StepWeights:
    """Return the weights of all steps, with atoms scaled and biases shifted for each spectrum.

    Parameters
    ----------
    xp : module
        The array namespace: `numpy`, or `torch` in training.
    arrays : mapping
        Each field of `StepWeights` with a leading axis of length `n_steps`, and "spectrum_weights"
        of shape (n_steps, n_bands, 3 n_atoms + state_size).
    log_spectra : array of shape (n_spectra, n_bands)
        Logarithm of each noise spectrum, flattened over its channels.

    Returns
    -------
    StepWeights
        Each field has the two leading axes (n_steps, n_spectra).
    """
    weights = StepWeights(*(arrays[name][:, None] for name in StepWeights._fields))
    n_atoms = weights.estimate_atoms.shape[-1]
    modulation = log_spectra[:, None] @ arrays["spectrum_weights"][:, None]
    atom_scales = xp.exp(modulation[..., :n_atoms])

    def shift_bias(matrix: Any, shift: Any) -> Any:
        """Return `matrix` with `shift` added to its last row."""
        return matrix + xp.eye(matrix.shape[2], dtype=matrix.dtype)[:, -1:] * shift

    return StepWeights(
        estimate_atoms=weights.estimate_atoms * atom_scales,
        residual_atoms=weights.residual_atoms * atom_scales,
        state_weights=weights.state_weights * xp.ones_like(atom_scales[..., :1]),  # Broadcast
        conv_weights=shift_bias(weights.conv_weights, modulation[..., 3 * n_atoms :]),
        gate_weights=shift_bias(weights.gate_weights, modulation[..., n_atoms : 3 * n_atoms]),
        synthesis_atoms=weights.synthesis_atoms / atom_scales.swapaxes(2, 3),
    )


class ResamplingOperations(NamedTuple):
    """The functions that move between scales, for NumPy arrays or for PyTorch tensors."""

    downsample_image: Callable[[Any], Any]  # Means of 2×2 pixels
    upsample_image: Callable[[Any, Any], Any]  # Bilinear, to the given shape
    pool_state: Callable[[Any], Any]  # Means of 2×2 state vectors
    merge_states: Callable[[Any, Any], Any]  # A fine state plus the repeated coarse one


def traverse_scales(
    scales: Sequence[int],
    run_step: Callable[[int, Any, Any], tuple[Any, Any]],
    estimate: Any,
    state: Any,
    operations: ResamplingOperations,
) -> Any:
    """Run a step at each of `scales`, resampling in between, and return the last estimate.

    `run_step(step_index, estimate, state)` returns the next estimate and state. On returning to a
    finer scale, only the change of the coarse estimate is upsampled, so fine detail is kept.
    """
    skip_connections: list[tuple[Any, Any, Any]] = []  # Its length is the current scale.
    for step_index, scale in enumerate(scales):
        if scale > len(skip_connections):
            coarse_estimate = operations.downsample_image(estimate)
            skip_connections.append((estimate, coarse_estimate, state))
            estimate, state = coarse_estimate, operations.pool_state(state)
        elif scale < len(skip_connections):
            fine_estimate, coarse_estimate, fine_state = skip_connections.pop()
            estimate = fine_estimate + operations.upsample_image(
                estimate - coarse_estimate, fine_estimate.shape
            )
            state = operations.merge_states(fine_state, state)
        estimate, state = run_step(step_index, estimate, state)
    return estimate


def run_network(
    estimate: FloatArray,
    pyramid: Sequence[ScaleInputs],
    architecture: Architecture,
    step_weights: Sequence[StepWeights],
) -> FloatArray:
    """Return `estimate` refined by all steps, starting from a hidden state of zero.

    Parameters
    ----------
    estimate : array of shape (n_planes, n_channels, height, width)
        Its height and width must be multiples of `2**N_SCALES`.
    pyramid : sequence of ScaleInputs
        From `build_input_pyramid`.
    architecture : Architecture
        The scale and the source of each step.
    step_weights : sequence of StepWeights
        The weights of each step.
    """
    # Allocating costs as much as a third of a step, so each scale reuses its buffers.
    scratch_pools: list[list[Scratch]] = [[] for _ in pyramid]

    def run_step(index: int, image: FloatArray, state: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the estimate and the state after step `index`."""
        scale = architecture.scales[index]
        sources, conditioning = pyramid[scale]
        source = sources[architecture.sources[index]]
        inputs = StepInputs(image, source, conditioning, state)
        return apply_step(inputs, step_weights[index], scratch_pools[scale]), state

    state_weights = step_weights[0].state_weights
    state_shape = *pyramid[0].conditioning.shape[:3], state_weights.shape[1]
    state = allocate_aligned(state_shape, get_activation_dtype(state_weights))
    operations = ResamplingOperations(
        downsample_image, lambda image, _: upsample_image(image), pool_state, merge_states
    )
    result = traverse_scales(architecture.scales, run_step, add_border(estimate), state, operations)
    return np.asarray(result[..., 1:-1, 1:-1])


def apply_step(inputs: StepInputs, weights: StepWeights, scratch_pool: list[Scratch]) -> FloatArray:
    """Update `inputs.state` in place, and return the next estimate, with its border.

    Chunks run in parallel. Each borrows its buffers from `scratch_pool`, which grows as needed.
    """
    n_planes, n_rows, n_columns, _ = inputs.state.shape
    _, n_channels, _, padded_width = inputs.estimate.shape
    planes_per_chunk = max(1, CHUNK_BLOCKS // (n_rows * n_columns))
    chunks = [
        (plane, min(plane + planes_per_chunk, n_planes), row, min(row + CHUNK_ROWS, n_rows))
        for plane in range(0, n_planes, planes_per_chunk)
        for row in range(0, n_rows, CHUNK_ROWS)
    ]
    halo_states = {}
    for chunk in chunks:
        start_plane, stop_plane, start_row, stop_row = chunk
        chunk_planes = inputs.state[start_plane:stop_plane]
        halo_states[chunk] = chunk_planes.take([start_row - 1, stop_row], axis=1, mode="clip")

    result = np.empty_like(inputs.estimate)
    result[:, :, -2:] = inputs.estimate[:, :, -2:]

    def process_chunk(chunk: tuple[int, int, int, int]) -> FloatArray:
        """Write the state and `result` of `chunk`, and return its update of the next two rows."""
        try:  # Not `if scratch_pool`: another thread could take the last item after the check.
            scratch = scratch_pool.pop()
        except IndexError:
            scratch = allocate_scratch(weights, n_columns)
        start_plane, stop_plane, start_row, stop_row = chunk
        shape = stop_plane - start_plane, n_channels, 2 * (stop_row - start_row) + 2, padded_width
        update = np.zeros(shape, np.float32)
        shrink_chunk(inputs, weights, chunk, scratch, halo_states[chunk], inputs.state, update)
        scratch_pool.append(scratch)
        region = np.s_[start_plane:stop_plane, :, 2 * start_row : 2 * stop_row]
        np.add(inputs.estimate[region], update[:, :, :-2], out=result[region])
        return update[:, :, -2:].copy()

    overlaps = list(map_parallel(process_chunk, chunks))
    for (start_plane, stop_plane, _, stop_row), overlap in zip(chunks, overlaps, strict=True):
        result[start_plane:stop_plane, :, 2 * stop_row : 2 * stop_row + 2] += overlap
    return fill_border(result)
