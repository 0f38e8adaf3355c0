"""The layers of the noise estimator and the impulse classifier.

The same code runs on NumPy arrays and, in training, on PyTorch tensors. The parameter `xp` is the
array library, `numpy` or `torch`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from ksvd_denoise.data import load_arrays

# Maps (layer name, n_inputs, n_outputs) to a matrix of shape (n_inputs + 1, n_outputs), whose last
# row is the bias. Training uses the sizes to create each matrix on first use.
Layers = Callable[[str, int, int], Any]


@cache
def load_layers(network_name: str) -> Layers:
    """Return the bundled weights of the network "grey", "colour" or "impulses"."""
    matrices = load_arrays(f"noise/{network_name}.npz")
    return lambda name, *_: matrices[name]


def apply_linear(layers: Layers, name: str, inputs: Any, n_outputs: int) -> Any:
    """Apply the fully connected layer `name` to the last axis of `inputs`."""
    matrix = layers(name, inputs.shape[-1], n_outputs)
    return inputs @ matrix[:-1] + matrix[-1]


def apply_mlp(layers: Layers, name: str, inputs: Any, n_hidden: int, n_outputs: int) -> Any:
    """Apply the layer `name`, a ReLU, and the layer `{name}_output`."""
    activations = apply_linear(layers, name, inputs, n_hidden).clip(0)
    return apply_linear(layers, f"{name}_output", activations, n_outputs)


def compute_attention_weights(xp: Any, scores: Any) -> Any:
    """Return unnormalized `exp(scores)`, with `scores` soft-clipped to ±6 against overflow."""
    return xp.exp(6 * xp.tanh(scores / 6))


def concatenate_features(xp: Any, *arrays: Any) -> Any:
    """Concatenate along the last axis, broadcasting the other axes to those of `arrays[0]`."""
    shape = tuple(arrays[0].shape[:-1])
    broadcast_arrays = [xp.broadcast_to(array, (*shape, array.shape[-1])) for array in arrays]
    return xp.concatenate(broadcast_arrays, -1)
