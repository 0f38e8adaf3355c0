"""One step of the shrinkage network for PyTorch: the package's kernel, and its backward pass.

With autograd alone, a step spends three quarters of its time copying small arrays. The symbols are
those of `ksvd_denoise.stages.shrinkage.step`, and `grad_x` is the gradient of the loss for `x`.
"""

import numba
import numpy as np
import torch

from ksvd_denoise.kernels.jit import subroutine
from ksvd_denoise.kernels.linalg import TILE_ROWS, multiply_matrices, subtract_tile
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    add_square,
    broadcast,
    load,
    load_square,
    select_less,
    sqrt,
    store,
)
from ksvd_denoise.stages.shrinkage.resampling import add_border
from ksvd_denoise.stages.shrinkage.step import (
    Scratch,
    StepInputs,
    StepWeights,
    allocate_scratch,
    apply_soft_clip,
    shrink_chunk,
)

# The package's kernel cache does not detect edits to this file.
_uncached_kernel = numba.njit(_nrt=False, error_model="numpy")
_scratch_cache = {}


class ShrinkageStep(torch.autograd.Function):
    """One step on a batch of crops, each with its own weights and 8, 16, 24 or 32 blocks a row."""

    @staticmethod
    def forward(context, estimate, state, source, conditioning, *weights):
        """Return the next estimate and state. `source` and `conditioning` are NumPy arrays."""
        weights = tuple(matrix.detach().contiguous().numpy() for matrix in weights)
        padded_estimate = add_border(estimate.detach().numpy())
        old_state = state.detach().contiguous().numpy()
        inputs = padded_estimate, source, conditioning, old_state
        context.inputs, context.weights = inputs, weights
        new_state, update = np.empty_like(old_state), np.zeros_like(padded_estimate)
        scratch, _ = _get_scratch_pair(weights, old_state.shape, 0)
        _run_forward(inputs, weights, scratch, new_state, update)
        return estimate + torch.from_numpy(update[..., 1:-1, 1:-1]), torch.from_numpy(new_state)

    @staticmethod
    def backward(context, grad_result, grad_new_state):
        """Return the gradient for each argument of `forward`."""
        weights, grad_new_state = context.weights, grad_new_state.contiguous().numpy()
        grad_update = np.zeros_like(context.inputs[0])
        grad_update[..., 1:-1, 1:-1] = grad_result.numpy()
        grad_old_state, grad_padded = np.empty_like(grad_new_state), np.zeros_like(grad_update)
        n_crops, n_rows = grad_new_state.shape[:2]
        # Negated, because the available tile operation subtracts; padded to whole tiles.
        negated_grads = tuple(
            np.zeros((n_crops, -(-w.shape[1] // TILE_ROWS) * TILE_ROWS, w.shape[2]), np.float32)
            for w in weights
        )
        # The rows for the conditioning and the biases are dropped: they propagate no gradient.
        transposed = tuple(
            w[:, : w.shape[1] // LANE_COUNT * LANE_COUNT].swapaxes(1, 2).copy() for w in weights
        )
        activations, gradients = _get_scratch_pair(weights, grad_new_state.shape, n_rows + 2)
        _run_backward(
            context.inputs,
            weights,
            transposed,
            activations,
            gradients,
            grad_update,
            grad_new_state,
            grad_old_state,
            grad_padded,
            negated_grads,
        )
        for view in grad_padded, grad_padded.swapaxes(2, 3):  # The adjoint of `add_border`
            view[:, :, 1] += view[:, :, 0]
            view[:, :, -2] += view[:, :, -1]
        grad_estimate = grad_result + torch.from_numpy(grad_padded[..., 1:-1, 1:-1])
        grad_weights = [
            torch.from_numpy(-negated[:, : matrix.shape[1]])
            for negated, matrix in zip(negated_grads, weights, strict=True)
        ]
        return grad_estimate, torch.from_numpy(grad_old_state), None, None, *grad_weights


def _get_scratch_pair(weights, state_shape, n_slots):
    """Return two sets of scratch buffers, which are reused so that they stay in the CPU cache."""
    key = state_shape[1:], n_slots, *(matrix.shape[1:] for matrix in weights)
    if key not in _scratch_cache:
        crop_weights = StepWeights(*(matrix[0] for matrix in weights))
        _scratch_cache[key] = [
            tuple(allocate_scratch(crop_weights, state_shape[2], n_slots)) for _ in range(2)
        ]
    return _scratch_cache[key]


@subroutine
def _select_crop(w, crop):
    """Return the `StepWeights` at index `crop` of the six batched matrices `w`."""
    return StepWeights(w[0][crop], w[1][crop], w[2][crop], w[3][crop], w[4][crop], w[5][crop])


@_uncached_kernel
def _run_forward(inputs, weights, scratch, new_state, update):
    """Run `shrink_chunk` on each crop. A chunk is a whole crop, so its halo is never read."""
    for crop in range(len(new_state)):
        shrink_chunk(
            StepInputs(*inputs),
            _select_crop(weights, crop),
            (crop, crop + 1, 0, new_state.shape[1]),
            Scratch(*scratch),
            new_state,
            new_state,
            update[crop:],
        )


@_uncached_kernel
def _run_backward(
    inputs,
    weights,
    transposed,
    activations,
    gradients,
    grad_update,
    grad_new_state,
    grad_old_state,
    grad_padded,
    negated_grads,
):
    """Compute the last three arguments from `grad_update` and `grad_new_state`, crop by crop."""
    for crop in range(len(grad_new_state)):
        crop_weights = _select_crop(weights, crop)
        # Recomputing the activations is faster than storing those of every crop. Only they are
        # needed: the last three arguments are placeholders, and are overwritten below.
        shrink_chunk(
            StepInputs(*inputs),
            crop_weights,
            (crop, crop + 1, 0, grad_new_state.shape[1]),
            Scratch(*activations),
            grad_new_state,
            grad_old_state,
            grad_padded[crop:],
        )
        grad_padded[crop] = 0
        matrices = crop_weights, _select_crop(transposed, crop), _select_crop(negated_grads, crop)
        arguments = *matrices, Scratch(*activations), Scratch(*gradients), inputs[2][crop]
        _backpropagate_synthesis(*arguments, grad_update[crop:], grad_new_state[crop])
        _backpropagate_analysis(*arguments, grad_old_state[crop], grad_padded[crop:])


@subroutine
def _subtract_weight_gradient(inputs, grad_outputs, negated_grad, n_rows, n_blocks):
    """Subtract `inputs[:n_blocks].T @ grad_outputs[:n_blocks]` from `negated_grad[:n_rows]`."""
    for row in range(0, n_rows, TILE_ROWS):
        for column in range(0, negated_grad.shape[1], LANE_COUNT):
            subtract_tile(inputs.T, grad_outputs, negated_grad, (row, column), (0, n_blocks))


@subroutine
def _differentiate_soft_clip(vector):
    """Return the derivative of φ at each lane."""
    square = 1 + 0.25 * vector * vector
    return 1 / (square * sqrt(square))


@_uncached_kernel
def _backpropagate_synthesis(
    weights,
    transposed,
    negated_grads,
    activations,
    gradients,
    conditioning,
    grad_update,
    grad_state,
):
    """Propagate one crop's gradient back through the synthesis, the gates and the ReLU.

    This sets `gradients.g` and `gradients.r`. `gradients.conv_input` receives the gradient of the
    convolution's output, inside a border of zeros.
    """
    n_rows, n_blocks, state_size = grad_state.shape
    patch_length, n_atoms = weights.residual_atoms.shape
    grad_patches, grad_gated = gradients.patch_updates[0], gradients.gated_coefficients[0]
    grad_gates, grad_h = gradients.gates[0], gradients.state[0]
    for row in range(n_rows):
        slot = row + 1

        # Synthesis
        for block in range(n_blocks):
            for offset in range(0, patch_length, LANE_COUNT):
                grad = load_square(grad_update, (0, offset // LANE_COUNT, 2 * row, 2 * block))
                store(grad_patches, (block, offset), grad * conditioning[row, block, 0])
        gated = activations.gated_coefficients[slot]
        _subtract_weight_gradient(
            gated, grad_patches, negated_grads.synthesis_atoms, n_atoms, n_blocks
        )
        multiply_matrices(
            grad_patches, transposed.synthesis_atoms, grad_gated, n_blocks, patch_length
        )

        # Gates
        for block in range(n_blocks):
            for offset in range(0, n_atoms, LANE_COUNT):
                index, k2_offset = (slot, block, offset), n_atoms + offset
                g, r = load(activations.g, index), load(activations.r, index)
                grad = load(grad_gated, (block, offset))
                k1 = load(activations.gates, index)
                k2 = load(activations.gates, (slot, block, k2_offset))
                store(gradients.g, index, grad * k1 * _differentiate_soft_clip(g))
                store(gradients.r, index, grad * k2)
                store(grad_gates, (block, offset), grad * apply_soft_clip(g))
                store(grad_gates, (block, k2_offset), grad * r)
            for offset in range(0, 2 * n_atoms, LANE_COUNT):
                bias_index = state_size, offset
                total = load(negated_grads.gate_weights, bias_index)
                total -= load(grad_gates, (block, offset))
                store(negated_grads.gate_weights, bias_index, total)
        _subtract_weight_gradient(
            activations.state[slot], grad_gates, negated_grads.gate_weights, state_size, n_blocks
        )
        multiply_matrices(grad_gates, transposed.gate_weights, grad_h, n_blocks, 2 * n_atoms)

        # ReLU
        for block in range(n_blocks):
            for offset in range(0, state_size, LANE_COUNT):
                grad = load(grad_h, (block, offset)) + load(grad_state, (row, block, offset))
                negated_h = 0 - load(activations.state, (slot, block, offset))
                grad = select_less(negated_h, 0, grad, 0)
                store(gradients.conv_input, (slot, block + 1, offset), grad)


@_uncached_kernel
def _backpropagate_analysis(
    weights, transposed, negated_grads, activations, gradients, conditioning, grad_state, grad_image
):
    """Continue `_backpropagate_synthesis` through the convolution, the features and the analysis.

    This sets `grad_state` for the previous state, and adds to `grad_image` for the padded estimate.
    """
    n_rows, n_blocks, state_size = grad_state.shape
    patch_length, n_atoms = weights.residual_atoms.shape
    grad_conv_output = gradients.conv_input
    grad_conv_input, grad_features = gradients.state[0], gradients.features[0]
    grad_estimate, grad_residual = gradients.estimate_patches[0], gradients.residual_patches[0]
    for row in range(n_rows):
        slot = row + 1

        # Convolution. Tap 9 is the bias.
        for offset in range(0, state_size, LANE_COUNT):
            for block in range(n_blocks):
                total = broadcast(grad_conv_input, 0)
                for tap in range(9):
                    output_index = slot + 1 - tap // 3, block + 2 - tap % 3, offset
                    grad = load(grad_conv_output, output_index)
                    total += load(weights.conv_weights, (tap, offset)) * grad
                store(grad_conv_input, (block, offset), total)
            for tap in range(10):
                total = load(negated_grads.conv_weights, (tap, offset))
                for block in range(n_blocks):
                    grad = load(grad_conv_output, (slot, block + 1, offset))
                    if tap < 9:
                        input_index = slot - 1 + tap // 3, block + tap % 3, offset
                        grad *= load(activations.conv_input, input_index)
                    total -= grad
                store(negated_grads.conv_weights, (tap, offset), total)

        # Features
        features, n_features = activations.features[slot], len(negated_grads.state_weights)
        _subtract_weight_gradient(
            features, grad_conv_input, negated_grads.state_weights, n_features, n_blocks
        )
        multiply_matrices(
            grad_conv_input, transposed.state_weights, grad_features, n_blocks, state_size
        )
        grad_g, grad_r = gradients.g[slot], gradients.r[slot]
        for block in range(n_blocks):
            for offset in range(0, state_size, LANE_COUNT):
                grad = load(grad_features, (block, 3 * n_atoms + offset))
                store(grad_state, (row, block, offset), grad)
            for offset in range(0, n_atoms, LANE_COUNT):
                index = block, offset
                g, r = load(activations.g[slot], index), load(activations.r[slot], index)
                grad_product = load(grad_features, (block, 2 * n_atoms + offset))
                log_term = load(grad_features, index) * (2 / np.log(2)) * g / (1 + g * g)
                product_term = grad_product * _differentiate_soft_clip(g) * apply_soft_clip(r)
                store(grad_g, index, load(grad_g, index) + log_term + product_term)
                grad = load(grad_features, (block, n_atoms + offset))
                log_term = grad * (2 / np.log(2)) * r / (1 + r * r)
                product_term = grad_product * _differentiate_soft_clip(r) * apply_soft_clip(g)
                store(grad_r, index, load(grad_r, index) + log_term + product_term)

        # Analysis
        patches = activations.estimate_patches[slot]
        _subtract_weight_gradient(
            patches, grad_g, negated_grads.estimate_atoms, patch_length, n_blocks
        )
        patches = activations.residual_patches[slot]
        _subtract_weight_gradient(
            patches, grad_r, negated_grads.residual_atoms, patch_length, n_blocks
        )
        multiply_matrices(grad_g, transposed.estimate_atoms, grad_estimate, n_blocks, n_atoms)
        multiply_matrices(grad_r, transposed.residual_atoms, grad_residual, n_blocks, n_atoms)
        for parity in range(2):  # As in the forward pass, to avoid store-forwarding stalls
            for block in range(parity, n_blocks, 2):
                for offset in range(0, patch_length, LANE_COUNT):
                    index = block, offset
                    grad = load(grad_estimate, index) - load(grad_residual, index)
                    corner = 0, offset // LANE_COUNT, 2 * row, 2 * block
                    add_square(grad_image, corner, grad / conditioning[row, block, 0])
