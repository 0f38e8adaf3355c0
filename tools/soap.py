"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariances."""

import torch

FIRST_MOMENT_DECAY = 0.93  # Adam's β₁
SECOND_MOMENT_DECAY = 0.98  # Adam's β₂
COVARIANCE_DECAY = 0.98
BASIS_UPDATE_INTERVAL = 25  # In steps
WARM_UP_STEPS = 50
PLATEAU_FRACTION = 0.2  # The learning rate starts to decay after this fraction of the steps.


def get_learning_rate(peak_rate, step, n_steps):
    """Return the learning rate at `step`: a linear warm-up, a plateau and a linear decay to 0."""
    warm_up = (step + 1) / WARM_UP_STEPS
    decay = (1 - step / n_steps) / (1 - PLATEAU_FRACTION)
    return peak_rate * min(1, warm_up, decay)


class Soap:
    """The optimizer, for `parameters` that are matrices or stacks of matrices."""

    def __init__(self, parameters):
        """Start with empty statistics. `state` has one dict per parameter, for checkpoints."""
        self.parameters = list(parameters)
        self.state = [
            {"n_steps": 0, "first_moment": 0, "second_moment": 0, "covariances": [0, 0]}
            for _ in self.parameters
        ]

    @torch.no_grad()
    def step(self, learning_rate):
        """Clip the gradients, update each parameter whose gradient is finite, and clear them."""
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for parameter, state in zip(self.parameters, self.state, strict=True):
            if (gradient := parameter.grad) is not None and gradient.isfinite().all():
                parameter -= learning_rate * _compute_update(gradient, state)
            parameter.grad = None


def _compute_update(gradient, state):
    """Add `gradient` to the statistics in `state`, and return the preconditioned gradient."""
    n_steps = state["n_steps"] = state["n_steps"] + 1
    products = gradient @ gradient.mT, gradient.mT @ gradient
    state["covariances"] = [
        COVARIANCE_DECAY * covariance + product
        for covariance, product in zip(state["covariances"], products, strict=True)
    ]
    if n_steps == 1:
        state["bases"] = [torch.eye(product.shape[-1]) for product in products]
    if n_steps < BASIS_UPDATE_INTERVAL or n_steps % BASIS_UPDATE_INTERVAL == 0:
        # One step of orthogonal iteration tracks the eigenvectors.
        state["bases"] = [
            torch.linalg.qr(covariance @ basis + 1e-10 * basis)[0]
            for covariance, basis in zip(state["covariances"], state["bases"], strict=True)
        ]
    left_basis, right_basis = state["bases"]
    beta1, beta2 = FIRST_MOMENT_DECAY, SECOND_MOMENT_DECAY
    rotated_gradient = left_basis.mT @ gradient @ right_basis
    state["first_moment"] = beta1 * state["first_moment"] + (1 - beta1) * gradient
    state["second_moment"] = beta2 * state["second_moment"] + (1 - beta2) * rotated_gradient**2
    numerator = left_basis.mT @ state["first_moment"] @ right_basis / (1 - beta1**n_steps)
    denominator = (state["second_moment"] / (1 - beta2**n_steps)).sqrt() + 1e-9
    return left_basis @ (numerator / denominator).clamp(-3, 3) @ right_basis.mT
