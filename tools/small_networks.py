"""The training loop of the networks that are built from `ksvd_denoise.noise.layers`."""

import numpy as np
import torch

from ksvd_denoise.data import DATA_DIRECTORY
from tools.soap import Soap, get_learning_rate

PEAK_LEARNING_RATE = 0.003
WEIGHT_DECAY = 0.02
REPORT_INTERVAL = 500  # In steps


def train_network(network_name, compute_loss, n_steps, report=print):
    """Minimize `compute_loss(layers, rng)`, and overwrite the bundled weights of `network_name`."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    matrices = {}

    def get_matrix(name, n_inputs, n_outputs):
        """Implement `Layers`, initializing each matrix on first use."""
        if name not in matrices:
            matrix = torch.randn(n_inputs + 1, n_outputs) * 0.7 / n_inputs**0.5
            matrices[name] = matrix.requires_grad_()
        return matrices[name]

    compute_loss(get_matrix, rng)  # One forward pass creates the matrices.
    optimizer = Soap(matrices.values())
    losses = []
    for step in range(n_steps):
        loss = compute_loss(get_matrix, rng)
        loss.backward()
        learning_rate = get_learning_rate(PEAK_LEARNING_RATE, step, n_steps)
        optimizer.step(learning_rate)
        for matrix in matrices.values():
            matrix.data *= 1 - learning_rate * WEIGHT_DECAY
        losses.append(loss.item())
        if (step + 1) % REPORT_INTERVAL == 0:
            mean_loss = np.mean(losses[-REPORT_INTERVAL:])
            report(f"{network_name}: step {step + 1}, loss {mean_loss:.4f}")
    arrays = {name: matrix.numpy(force=True) for name, matrix in matrices.items()}
    np.savez(DATA_DIRECTORY / f"noise/{network_name}.npz", **arrays)
