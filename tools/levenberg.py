"""Levenberg-Marquardt fitting of a sequence of non-local filter stages, to maximize mean PSNR.

Derivatives are finite differences with the groups fixed, because block matching is discontinuous.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ksvd_denoise.parallel import map_parallel
from ksvd_denoise.stages.base import Estimate, StageInput

FINITE_DIFFERENCE_STEP = 0.03
MAX_ITERATIONS = 4
MAX_DAMPING_ATTEMPTS = 4  # Per iteration
MIN_PSNR_GAIN = 0.005  # In dB. Fitting stops after an iteration that gains less.
COLOUR_ONLY_PREFIXES = "chroma", "luma_weight"  # Attributes that have no effect on grey images
LOG_SCALE_SUFFIXES = "ridge", "ridge_slope"  # Positive attributes, which are fitted as logarithms


class Example(NamedTuple):
    """One image that the stages are fitted to."""

    target: np.ndarray  # The clean image, in the units of `stage_input`
    stage_input: StageInput
    estimate: Estimate  # Before the first fitted stage
    error_floor: float  # Squared error per value that the stages cannot change


class Variable(NamedTuple):
    """One unknown of the fit: an attribute that changes equally in one or more stages."""

    attribute: str
    stage_indices: Sequence[int]


def apply_updates(stages, variables, updates):
    """Return a copy of `stages` with each of `variables` changed by its value in `updates`."""
    stages = list(stages)
    for (attribute, stage_indices), update in zip(variables, updates, strict=True):
        is_logarithmic = attribute.endswith(LOG_SCALE_SUFFIXES)
        for index in stage_indices:
            value = getattr(stages[index], attribute)
            value = value * np.exp(update) if is_logarithmic else value + update
            stages[index] = replace(stages[index], **{attribute: float(value)})
    return stages


def run_remaining_stages(example, stages, estimates, groups):
    """Run the stages that have no result in `estimates` yet, and return the final image.

    `estimates[i]` is the input of stage `i`, and `groups[i]` its groups. Both lists are extended in
    place, and existing groups are reused.
    """
    for index in range(len(estimates) - 1, len(stages)):
        stage = stages[index]
        if index == len(groups):
            groups.append(stage.find_groups(example.stage_input, estimates[-1]))
        estimates.append(stage.apply_filter(example.stage_input, estimates[-1], groups[index]))
    return estimates[-1].image


def compute_mean_psnr(examples, stages):
    """Return the mean PSNR of `stages` over `examples`, in dB for a peak value of 1."""

    def compute_log_error(example):
        """Return log10 of the mean squared error on `example`."""
        result = run_remaining_stages(example, stages, [example.estimate], [])
        return np.log10(np.mean((result - example.target) ** 2) + example.error_floor)

    return -10 * np.mean(list(map_parallel(compute_log_error, examples)))


def build_normal_equations(example, stages, variables):
    """Return [JᵀJ | Jᵀe] / squared error for `example`, shape (n_variables, n_variables + 1)."""
    estimates, groups = [example.estimate], []
    result = run_remaining_stages(example, stages, estimates, groups)
    derivatives = []
    for variable in variables:
        if variable.attribute.startswith(COLOUR_ONLY_PREFIXES) and result.shape[1] == 1:
            derivatives.append(np.zeros(result.size))
            continue
        perturbed_stages = apply_updates(stages, [variable], [FINITE_DIFFERENCE_STEP])
        unaffected_estimates = estimates[: 1 + min(variable.stage_indices)]
        perturbed = run_remaining_stages(example, perturbed_stages, unaffected_estimates, groups)
        derivatives.append((perturbed - result).ravel() / FINITE_DIFFERENCE_STEP)
    derivatives, errors = np.array(derivatives, float), (result - example.target).ravel()
    squared_error = errors @ errors + errors.size * example.error_floor
    return np.column_stack([derivatives @ derivatives.T, derivatives @ errors]) / squared_error


def fit_stages(examples, stages, variables):
    """Return `stages` with `variables` fitted to `examples`, printing each iteration's PSNR."""
    best_psnr, damping = compute_mean_psnr(examples, stages), 1e-3
    for _ in range(MAX_ITERATIONS):
        build_system = partial(build_normal_equations, stages=stages, variables=variables)
        system = np.mean(list(map_parallel(build_system, examples)), axis=0)
        hessian, gradient = system[:, :-1], system[:, -1]
        initial_psnr = best_psnr
        for _attempt in range(MAX_DAMPING_ATTEMPTS):
            updates = np.linalg.solve(hessian + damping * np.eye(len(variables)), -gradient)
            candidate = apply_updates(stages, variables, updates)
            if (psnr := compute_mean_psnr(examples, candidate)) > best_psnr:
                stages, best_psnr, damping = candidate, psnr, damping / 2
                break
            damping *= 5
        print(f"{initial_psnr:.3f} -> {best_psnr:.3f} dB", flush=True)
        if best_psnr - initial_psnr < MIN_PSNR_GAIN:
            break
    return stages
