"""One step of the shrinkage network in tensor operations, for training on a GPU.

The symbols are those of `ksvd_denoise.stages.shrinkage.step`.
"""

import torch
from torch.nn.functional import fold, pad


def apply_tensor_step(estimate, state, source, conditioning, *weights):
    """Return the next estimate and state, as `ShrinkageStep.apply` does, from tensors only."""
    a, b, w, conv_weights, gate_weights, d = weights
    _, n_rows, n_columns, _ = state.shape
    conditioning = conditioning.flatten(1, 2)
    s = conditioning[..., :1]
    padded_estimate = pad(estimate, (1, 1, 1, 1), "replicate")
    patches = _extract_patches(padded_estimate)
    g = (patches - patches[..., 5:6]).flatten(2) / s @ a
    r = _extract_patches(source - padded_estimate).flatten(2) / s @ b
    phi_g, phi_r = (t * torch.rsqrt(1 + t * t / 4) for t in (g, r))
    features = torch.log2(1 + g * g), torch.log2(1 + r * r), phi_g * phi_r, state.flatten(1, 2)
    conv_input = torch.cat([*features, conditioning[..., 1:]], 2) @ w

    conv_input = pad(conv_input.view(state.shape), (0, 0, 1, 1, 1, 1))
    total = conv_weights[:, 9, None, None]
    for tap in range(9):
        top, left = divmod(tap, 3)
        window = conv_input[:, top : top + n_rows, left : left + n_columns]
        total = torch.addcmul(total, conv_weights[:, tap, None, None], window)
    state = total.relu()

    k1, k2 = (state.flatten(1, 2) @ gate_weights[:, :-1] + gate_weights[:, -1:]).chunk(2, 2)
    update = fold((s * (k1 * phi_g + k2 * r) @ d).mT, padded_estimate.shape[2:], 4, stride=2)
    return estimate + update[..., 1:-1, 1:-1], state


def _extract_patches(padded_image):
    """Return R of a batch, shape (n_crops, n_blocks, n_channels, 16)."""
    patches = padded_image.unfold(2, 4, 2).unfold(3, 4, 2).permute(0, 2, 3, 1, 4, 5)
    return patches.flatten(4).flatten(1, 2)
