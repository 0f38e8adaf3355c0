"""The shrinkage network as PyTorch parameters, and their conversion to the package's weights."""

import numpy as np
import torch
from scipy.fft import dct
from torch.nn.functional import avg_pool2d, interpolate, pad

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.stages.shrinkage.network import (
    Architecture,
    ResamplingOperations,
    ScaleInputs,
    condition_weights,
    traverse_scales,
)
from tools.shrinkage.gradient import ShrinkageStep
from tools.shrinkage.tensor_step import apply_tensor_step

LOG_FEATURE_SCALE = 0.35  # Gives the logarithmic features the magnitude of the others.


def _create_dct_atoms(n_channels, n_atoms):
    """Return 4×4 DCT atoms as rows: all 16 for luma, then the lowest frequencies for chroma."""
    dct_basis = dct(np.eye(4), norm="ortho", axis=0)
    squared_frequencies = np.add.outer(np.arange(4) ** 2, np.arange(4) ** 2)
    atoms = np.kron(dct_basis, dct_basis)[np.argsort(squared_frequencies, axis=None, kind="stable")]
    if n_channels == 1:
        return atoms[np.arange(n_atoms) % 16]
    atom_counts = 16, (n_atoms - 16) // 2, (n_atoms - 16) // 2
    channels = zip(RGB_TO_OPPONENT, atom_counts, strict=True)
    return np.concatenate([np.kron(colour, atoms[:count]) for colour, count in channels])


def initialize_parameters(n_steps, n_channels, n_atoms, state_size, n_conditioning, n_bands):
    """Return the parameters by name, each a stack of one matrix per step.

    The gate weights are zero, so the initial network is the identity.
    """
    atoms = torch.tensor(_create_dct_atoms(n_channels, n_atoms), dtype=torch.float32)
    atoms = atoms.repeat(n_steps, 1, 1)
    n_features = 3 * n_atoms + state_size + n_conditioning
    taps = torch.tensor([0.06, 0.12, 0.06, 0.12, 0.6, 0.12, 0.06, 0.12, 0.06, 0])[:, None]
    return {
        "estimate_atoms": atoms.mT + 0.01 * torch.randn(atoms.mT.shape),
        "residual_atoms": atoms.mT.clone(),
        "state_weights": torch.randn(n_steps, n_features, state_size) / n_features**0.5,
        "conv_weights": taps + 0.1 * torch.randn(n_steps, 10, state_size),
        "gate_weights": torch.zeros(n_steps, state_size + 1, 2 * n_atoms),
        "synthesis_atoms": atoms,
        "spectrum_weights": torch.zeros(n_steps, n_bands, 3 * n_atoms + state_size),
    }


def widen_parameters(parameters, n_atoms, state_size):
    """Return `parameters` enlarged to `n_atoms` and `state_size`, computing the same function."""
    n_steps, patch_length, old_n_atoms = parameters["residual_atoms"].shape
    _, n_features, old_state_size = parameters["state_weights"].shape
    n_conditioning = n_features - 3 * old_n_atoms - old_state_size
    n_bands = parameters["spectrum_weights"].shape[1]
    widened = initialize_parameters(
        n_steps, patch_length // 16, n_atoms, state_size, n_conditioning, n_bands
    )
    random_basis = torch.linalg.qr(torch.randn(n_steps, patch_length, patch_length))[0]
    atoms = random_basis.repeat(1, 1, 3)[..., :n_atoms]
    widened["estimate_atoms"] = atoms
    widened["residual_atoms"] = atoms.clone()
    widened["synthesis_atoms"] = atoms.mT.clone()
    widened["state_weights"][..., :old_state_size] = 0  # New features do not reach the old state.

    # The (rows, columns) that receive each old matrix. The default is the top left corner.
    atom_indices = [part * n_atoms + atom for part in range(3) for atom in range(old_n_atoms)]
    feature_indices = [*atom_indices, *range(3 * n_atoms, 3 * n_atoms + old_state_size)]
    indices = {
        "state_weights": ([*feature_indices, *range(-n_conditioning, 0)], range(old_state_size)),
        "gate_weights": ([*range(old_state_size), -1], atom_indices[: 2 * old_n_atoms]),
        "spectrum_weights": (range(n_bands), feature_indices),
    }
    for name, old_matrices in parameters.items():
        rows, columns = map(torch.tensor, indices.get(name, map(range, old_matrices.shape[1:])))
        widened[name][:, rows[:, None], columns] = old_matrices
    return widened


def convert_to_weights(parameters):
    """Return the arrays that the package loads, as differentiable functions of `parameters`."""
    atoms, state_weights = parameters["estimate_atoms"], parameters["state_weights"]
    n_steps, _, n_atoms = atoms.shape
    channel_atoms = atoms.reshape(n_steps, -1, 16, n_atoms)
    zero_mean_atoms = channel_atoms - channel_atoms.mean(2, keepdim=True)
    feature_scales = torch.ones(state_weights.shape[1], 1)
    feature_scales[: 2 * n_atoms] = LOG_FEATURE_SCALE
    return parameters | {
        "estimate_atoms": zero_mean_atoms.reshape(atoms.shape),
        "state_weights": state_weights * feature_scales,
        "synthesis_atoms": parameters["synthesis_atoms"] / 4,  # Four patches cover each pixel.
    }


def convert_to_parameters(weights):
    """Return parameters for which `convert_to_weights` gives the arrays `weights`."""
    parameters = {
        name: torch.tensor(array)
        for name, array in weights.items()
        if name not in Architecture._fields
    }
    parameters["state_weights"][:, : 2 * weights["estimate_atoms"].shape[2]] /= LOG_FEATURE_SCALE
    parameters["synthesis_atoms"] *= 4
    return parameters


def add_conditioning(parameters, n_conditioning):
    """Return `parameters` with zero weights for further conditioning, up to `n_conditioning`."""
    state_weights, n_atoms = parameters["state_weights"], parameters["estimate_atoms"].shape[2]
    _, n_features, state_size = state_weights.shape
    n_added = 3 * n_atoms + state_size + n_conditioning - n_features
    return parameters | {"state_weights": pad(state_weights, (0, 0, 0, n_added))}


def run_model(parameters, architecture, estimate, pyramid, log_spectra, *, uses_kernel=True):
    """Return a differentiable `run_network` of a batch of crops, each with its own spectrum.

    `estimate` has shape (n_crops, n_channels, height, width), and `log_spectra` (n_crops, n_bands).
    The steps run in the package's CPU kernel if `uses_kernel`, and else as tensor operations.
    """
    apply_step = ShrinkageStep.apply if uses_kernel else apply_tensor_step
    if not uses_kernel:
        pyramid = [ScaleInputs(*map(torch.as_tensor, inputs)) for inputs in pyramid]
    weights = condition_weights(torch, convert_to_weights(parameters), log_spectra)
    step_weights = list(zip(*(matrices.unbind(0) for matrices in weights), strict=True))

    def run_step(index, image, state):
        """Return the estimate and the state after step `index`."""
        sources, conditioning = pyramid[architecture.scales[index]]
        source = sources[architecture.sources[index]]
        return apply_step(image, state, source, conditioning, *step_weights[index])

    operations = ResamplingOperations(
        downsample_image=lambda image: avg_pool2d(image, 2),
        upsample_image=lambda image, _: interpolate(image, scale_factor=2, mode="bilinear"),
        pool_state=lambda state: avg_pool2d(state.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
        merge_states=_merge_states,
    )
    state = torch.zeros(*pyramid[0].conditioning.shape[:3], weights.conv_weights.shape[-1])
    return traverse_scales(architecture.scales, run_step, estimate, state, operations)


def _merge_states(fine, coarse):
    """Return `fine` with each vector of `coarse` added to its 2×2 vectors."""
    n_crops, n_rows, n_columns, state_size = fine.shape
    blocks = fine.reshape(n_crops, n_rows // 2, 2, n_columns // 2, 2, state_size)
    return (blocks + coarse[:, :, None, :, None]).reshape(fine.shape)
