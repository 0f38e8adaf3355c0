"""One step of the shrinkage network: analyze the patches, gate the coefficients, and synthesize.

R extracts a patch of 4×4 pixels centred on each 2×2 block. With `x` the estimate, `y` a source
image (the noisy input or an earlier estimate) and `s` the noise's standard deviation, each block
computes

    g = R x A / s,    r = R (y − x) B / s
    h = relu(b + conv([log₂(1 + g²), log₂(1 + r²), φ(g) φ(r), h_previous, conditioning] W))
    x += Rᵀ s (k₁ φ(g) + k₂ r) D,    [k₁, k₂] = h V + c,    φ(t) = t / √(1 + t² / 4)

where `h` is the hidden state, and `conv` is a depthwise 3×3 convolution over the blocks, with zero
padding. Each channel of the atoms `A` has zero mean, so the result is equivariant to the image's
offset and scale.

The products with `W` and `V` are most of the arithmetic. After `pack_weights` they are computed in
16-bit fixed point, in which `h` is then stored too. Training keeps them in float32.
"""

from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, Shape3D
from ksvd_denoise.kernels.fixed_point import (
    HAS_PAIRED_PRODUCTS,
    Matrix,
    get_activation_dtype,
    multiply_activations,
    quantize_matrix,
    store_activations,
)
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.linalg import TILE_ROWS, allocate_aligned, multiply_matrices
from ksvd_denoise.kernels.simd import (
    HALF_LANE_COUNT,
    LANE_COUNT,
    add_square,
    approximate_log2,
    broadcast,
    load,
    load_partial,
    load_square,
    prefetch,
    round_up_to_lanes,
    select_less,
    sqrt,
    store,
)
from ksvd_denoise.sparse.atoms import pad_to_lanes

PATCH_SHAPE = 4, 4  # One channel of a patch is one SIMD vector.
SEGMENT_LENGTH = 32  # A segment is this many consecutive blocks of a row, processed together.
RING_BUFFER_ROWS = 3  # The convolution of a row of blocks needs the rows above and below it.


class StepWeights(NamedTuple):
    """The weights of one step. `n_atoms` and `state_size` are multiples of `LANE_COUNT`."""

    estimate_atoms: FloatArray  # A, (patch_length, n_atoms)
    residual_atoms: FloatArray  # B, (patch_length, n_atoms)
    state_weights: Matrix  # W, (3 n_atoms + state_size + n_conditioning, state_size)
    conv_weights: FloatArray  # (10, state_size): the 3×3 taps in row-major order, then b
    gate_weights: Matrix  # V, (state_size + 1, 2 n_atoms), with c as its last row
    synthesis_atoms: FloatArray  # D, (n_atoms, patch_length)


class StepInputs(NamedTuple):
    """The arrays that one step reads. `n_rows` and `n_columns` count 2×2 blocks."""

    estimate: FloatArray  # x, (n_planes, n_channels, height + 2, width + 2), with a border
    source: FloatArray  # y, shaped like `estimate`
    conditioning: FloatArray  # (n_planes, n_rows, n_columns, 1 + n_conditioning), starting with s
    state: FloatArray  # h_previous, (n_planes, n_rows, n_columns, state_size)


class Scratch(NamedTuple):
    """Ring buffers of intermediate results, each of shape (n_slots, n_blocks, n_values).

    Row `i` of blocks uses slot `(i + 1) % n_slots`.
    """

    # These hold whole rows.
    g: FloatArray
    r: FloatArray
    conv_input: FloatArray  # features W, with one block of zero padding at the left and the right
    # These hold one segment, and so stay in the L1 cache.
    estimate_patches: FloatArray  # R x / s
    residual_patches: FloatArray  # R (y − x) / s
    features: FloatArray  # The vector that W multiplies
    state: FloatArray  # h
    gates: FloatArray  # h V + c
    gated_coefficients: FloatArray  # k₁ φ(g) + k₂ r
    patch_updates: FloatArray  # gated_coefficients D


def pack_weights(weights: StepWeights) -> StepWeights:
    """Return float32 `weights` in the form in which this processor computes a step fastest."""
    packed = StepWeights(*(pad_to_lanes(np.asarray(matrix)) for matrix in weights))
    return quantize_weights(packed) if HAS_PAIRED_PRODUCTS else packed


def quantize_weights(weights: StepWeights) -> StepWeights:
    """Return float32 `weights` with W and V rounded to 16 bits."""
    return weights._replace(
        state_weights=quantize_matrix(np.asarray(weights.state_weights), has_bias=False),
        gate_weights=quantize_matrix(np.asarray(weights.gate_weights), has_bias=True),
    )


def allocate_scratch(weights: StepWeights, n_columns: int, n_slots: int = 0) -> Scratch:
    """Return the buffers for rows of `n_columns` blocks.

    By default they have as few slots as inference needs. Training passes `n_slots` to keep the
    results of every row, which requires `n_columns <= SEGMENT_LENGTH`.
    """
    patch_length, n_atoms = weights.residual_atoms.shape
    n_features, state_size = weights.state_weights.shape
    dtype = get_activation_dtype(weights.state_weights)
    # Matrix products write whole tiles, past the last block.
    row_shape = n_slots or RING_BUFFER_ROWS, n_columns + 2 * TILE_ROWS
    segment_shape = n_slots or 1, SEGMENT_LENGTH
    return Scratch(
        g=allocate_aligned((*row_shape, n_atoms)),
        r=allocate_aligned((*row_shape, n_atoms)),
        conv_input=allocate_aligned((*row_shape, state_size)),
        estimate_patches=allocate_aligned((*segment_shape, patch_length)),
        residual_patches=allocate_aligned((*segment_shape, patch_length)),
        features=allocate_aligned((*segment_shape, round_up_to_lanes(n_features)), dtype),
        state=allocate_aligned((*segment_shape, state_size), dtype),
        gates=allocate_aligned((*segment_shape, 2 * n_atoms)),
        gated_coefficients=allocate_aligned((*segment_shape, n_atoms)),
        patch_updates=allocate_aligned((*segment_shape, patch_length)),
    )


@kernel
def shrink_chunk(
    inputs: StepInputs,
    weights: StepWeights,
    chunk: tuple[int, int, int, int],
    scratch: Scratch,
    halo_state: FloatArray,
    new_state: FloatArray,
    update: FloatArray,
) -> None:
    """Run one step on a chunk of blocks: write its `new_state`, and add to `update`.

    Parameters
    ----------
    inputs : StepInputs
        The arrays of the whole stack.
    weights : StepWeights
        The weights of this step.
    chunk : tuple of int
        (start_plane, stop_plane, start_row, stop_row), with rows counted in blocks.
    scratch : Scratch
        From `allocate_scratch`.
    halo_state : array of shape (n_chunk_planes, 2, n_columns, state_size)
        A copy of `inputs.state` in the rows above and below the chunk, which other chunks may
        overwrite.
    new_state : array shaped like `inputs.state`
        Receives h in the chunk's rows. It may be `inputs.state` itself.
    update : array of shape (n_chunk_planes, n_channels, 2 n_chunk_rows + 2, width + 2)
        Accumulates the change of x. Its first pixel is the corner of the chunk's first patch.
    """
    start_plane, stop_plane, start_row, stop_row = chunk
    _, n_rows, n_columns, state_size = new_state.shape
    for plane in range(start_plane, stop_plane):
        for row in range(start_row - 1, stop_row + 1):
            slot = (row + 1) % len(scratch.g)
            if 0 <= row < n_rows:
                old_state = inputs.state[plane, row]
                if not start_row <= row < stop_row:
                    old_state = halo_state[plane - start_plane, int(row == stop_row)]
                for column in range(0, n_columns, SEGMENT_LENGTH):
                    segment = slice(column, column + SEGMENT_LENGTH)
                    first_block = plane, row, column
                    _analyze_segment(inputs, weights, first_block, old_state[segment], scratch)

            # Zero the convolution's padding: the block after the last, or a row outside the image.
            for block in range(n_columns if 0 <= row < n_rows else 0, n_columns + 1):
                for offset in range(0, state_size, LANE_COUNT):
                    store(scratch.conv_input, (slot, block + 1, offset), broadcast(update, 0))

            # Row `row - 1`, whose unwrapped slot is `row`, now has both of its neighbours.
            for column in range(0, n_columns if row > start_row else 0, SEGMENT_LENGTH):
                segment = slice(column, column + SEGMENT_LENGTH)
                segment_state = new_state[plane, row - 1, segment]
                _convolve_segment(weights.conv_weights, scratch, row, column, segment_state)
                conditioning = inputs.conditioning[plane, row - 1, segment]
                position = plane - start_plane, 2 * (row - 1 - start_row), column
                _synthesize_segment(weights, conditioning, scratch, row, position, update)


@subroutine
def apply_soft_clip(vector: Any) -> Any:
    """Return φ of each lane, which saturates at ±2."""
    return vector / sqrt(1 + 0.25 * vector * vector)


@subroutine
def _analyze_segment(
    inputs: StepInputs,
    weights: StepWeights,
    first_block: Shape3D,
    old_state: FloatArray,
    scratch: Scratch,
) -> None:
    """Compute `g`, `r` and `conv_input` in `scratch` for the segment that starts at `first_block`.

    `old_state` has shape (n_blocks, state_size).
    """
    plane, row, column = first_block
    row_slot, segment_slot = (row + 1) % len(scratch.g), (row + 1) % len(scratch.features)
    estimate_patches = scratch.estimate_patches[segment_slot]
    residual_patches = scratch.residual_patches[segment_slot]
    features = scratch.features[segment_slot]
    g, r = scratch.g[row_slot, column:], scratch.r[row_slot, column:]
    conditioning = inputs.conditioning[plane, row, column:]
    n_blocks, state_size = old_state.shape
    patch_length, n_atoms = weights.residual_atoms.shape

    for channel in range(patch_length // LANE_COUNT):
        estimate = inputs.estimate[plane, channel, 2 * row :]
        source = inputs.source[plane, channel, 2 * row :]
        for left in range(2 * column, 2 * (column + n_blocks), LANE_COUNT):
            for next_row in range(4, 6):  # The pixels that the next row of blocks adds
                prefetch(estimate, (next_row, left))
                prefetch(source, (next_row, left))
        for block in range(n_blocks):
            left, index = 2 * (column + block), (block, channel * LANE_COUNT)
            pixels = load_square(estimate, (0, left))
            scale = np.float32(1) / conditioning[block, 0]
            store(residual_patches, index, (load_square(source, (0, left)) - pixels) * scale)
            # The atoms cancel a channel's offset, but a large one would cost float32 precision.
            store(estimate_patches, index, (pixels - estimate[1, np.uint64(left + 1)]) * scale)
    multiply_matrices(estimate_patches, weights.estimate_atoms, g, n_blocks, patch_length)
    multiply_matrices(residual_patches, weights.residual_atoms, r, n_blocks, patch_length)

    for block in range(n_blocks):
        for offset in range(0, n_atoms, LANE_COUNT):
            g_vector, r_vector = load(g, (block, offset)), load(r, (block, offset))
            store_activations(features, (block, offset), approximate_log2(1 + g_vector * g_vector))
            log_r = approximate_log2(1 + r_vector * r_vector)
            store_activations(features, (block, n_atoms + offset), log_r)
            # φ(g) φ(r), with a single square root
            denominator = sqrt((1 + 0.25 * g_vector * g_vector) * (1 + 0.25 * r_vector * r_vector))
            product = g_vector * r_vector / denominator
            store_activations(features, (block, 2 * n_atoms + offset), product)
        for offset in range(0, state_size, LANE_COUNT):
            store(features, (block, 3 * n_atoms + offset), load(old_state, (block, offset)))
            prefetch(old_state, (block + SEGMENT_LENGTH, offset))
        for channel in range(1, conditioning.shape[1], HALF_LANE_COUNT):
            values = load_partial(conditioning, (block, channel), conditioning.shape[1] - channel)
            store_activations(features, (block, 3 * n_atoms + state_size + channel - 1), values)
    conv_input = scratch.conv_input[row_slot, column + 1 :]
    multiply_activations(features, weights.state_weights, conv_input, n_blocks, False)


@subroutine
def _convolve_segment(
    conv_weights: FloatArray, scratch: Scratch, slot: int, first_column: int, new_state: FloatArray
) -> None:
    """Write h of one segment to `scratch.state` and to `new_state`, shape (n_blocks, state_size).

    `slot` is the row's index plus 1, and is wrapped here.
    """
    n_slots = len(scratch.g)
    upper_row = scratch.conv_input[(slot - 1) % n_slots, first_column:]
    centre_row = scratch.conv_input[slot % n_slots, first_column:]
    lower_row = scratch.conv_input[(slot + 1) % n_slots, first_column:]
    scratch_state = scratch.state[slot % len(scratch.state)]
    zeros = broadcast(conv_weights, 0)
    for offset in range(0, new_state.shape[1], LANE_COUNT):
        left_taps = _load_column_taps(conv_weights, 0, offset)
        centre_taps = _load_column_taps(conv_weights, 1, offset)
        right_taps = _load_column_taps(conv_weights, 2, offset)
        bias = two_column_sum = one_column_sum = load(conv_weights, (9, offset))
        # Each column of the input is loaded once, and added to the partial sums of three blocks.
        for column in range(len(new_state) + 2):
            index = column, offset
            values = load(upper_row, index), load(centre_row, index), load(lower_row, index)
            total = _add_dot_product(two_column_sum, right_taps, values)
            two_column_sum = _add_dot_product(one_column_sum, centre_taps, values)
            one_column_sum = _add_dot_product(bias, left_taps, values)
            if column >= 2:
                activation = select_less(zeros, total, total, zeros)  # ReLU
                store_activations(scratch_state, (column - 2, offset), activation)
                store_activations(new_state, (column - 2, offset), activation)


@subroutine
def _load_column_taps(conv_weights: FloatArray, column: int, offset: int) -> Any:
    """Return the three taps in one `column` of the 3×3 kernel, as vectors from `offset`."""
    return (
        load(conv_weights, (column, offset)),
        load(conv_weights, (3 + column, offset)),
        load(conv_weights, (6 + column, offset)),
    )


@subroutine
def _add_dot_product(total: Any, taps: Any, values: Any) -> Any:
    """Return `total` plus the products of three `taps` and three `values`, lane by lane."""
    return total + taps[0] * values[0] + taps[1] * values[1] + taps[2] * values[2]


@subroutine
def _synthesize_segment(
    weights: StepWeights,
    conditioning: FloatArray,
    scratch: Scratch,
    slot: int,
    position: Shape3D,
    update: FloatArray,
) -> None:
    """Gate the coefficients of one segment, and add the patches that they give to `update`.

    `slot` is the row's index plus 1. `position` is the segment's plane, top pixel row and first
    block column in `update`.
    """
    plane, top, first_column = position
    row_slot, segment_slot = slot % len(scratch.g), slot % len(scratch.gates)
    g, r = scratch.g[row_slot, first_column:], scratch.r[row_slot, first_column:]
    gates, gated = scratch.gates[segment_slot], scratch.gated_coefficients[segment_slot]
    n_blocks, n_atoms = len(conditioning), g.shape[1]

    multiply_activations(scratch.state[segment_slot], weights.gate_weights, gates, n_blocks, True)
    for block in range(n_blocks):
        for offset in range(0, n_atoms, LANE_COUNT):
            index = block, offset
            k1, k2 = load(gates, index), load(gates, (block, n_atoms + offset))
            store(gated, index, k1 * apply_soft_clip(load(g, index)) + k2 * load(r, index))
    patch_updates = scratch.patch_updates[segment_slot]
    multiply_matrices(gated, weights.synthesis_atoms, patch_updates, n_blocks, n_atoms)

    # Even blocks first, then odd ones: adjacent patches overlap, so adding them in order would
    # cause store-forwarding stalls.
    for parity in range(2):
        for channel in range(update.shape[1]):
            rows = update[plane, channel, top:]
            for block in range(parity, n_blocks, 2):
                patch = load(patch_updates, (block, channel * LANE_COUNT)) * conditioning[block, 0]
                add_square(rows, (0, 2 * (first_column + block)), patch)
