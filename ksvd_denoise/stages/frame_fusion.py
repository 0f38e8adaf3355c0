"""The stage that denoises the planes of a stack jointly, by motion-compensated averaging.

The neighbours of each plane are aligned to it and averaged with it. The local weights `w` minimize

    ‖Σ wₙ (xₙ − x)‖² / ridge + Σ wₙ² σₙ²,    Σ wₙ = 1

where `x` is the estimate of the plane, and `xₙ` are the aligned estimates of the plane and its
neighbours. So a neighbour with different content gets no weight, while two whose differences cancel
both get some. The weighted mean is a new input with less noise, which further stages denoise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ksvd_denoise.arrays.filters import blur_binomial, compute_local_mean, downsample, upsample
from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.parallel import map_parallel
from ksvd_denoise.patches.motion import compose_flows, estimate_flow, warp_planes
from ksvd_denoise.stages.base import Estimate, Fusion, Stage, StageInput, run_stages
from ksvd_denoise.stages.noise_correlation import estimate_noise_correlations
from ksvd_denoise.stages.transients import estimate_residual_spectrum

WEIGHT_BLOCK_SIZE = 8  # Weights are fitted per block of this size, and then interpolated.
CHUNK_PIXELS = 2**16  # Small planes are processed several at a time.
# The largest mismatch that is attributed to the estimates' own errors, in units of the ridge.
MAX_ESTIMATE_ERROR = 1 / 3
OUT_OF_RANGE_VARIANCE = 1e6  # Assigned to a neighbour beyond the first or last plane.
# Pyramid levels of the local mean that counts as flicker. A smaller window would also hide the
# largest transients from their detection.
FLICKER_LEVELS = 5
DIRECTIONS = 1, -1  # The index increment to the next plane, and to the previous one


@dataclass(frozen=True)
class FrameFusionStage:
    """Average each plane with its aligned neighbours, and denoise the result.

    Attributes
    ----------
    plane_radius : int
        Neighbours used before and after each plane.
    ridge : float
        The larger it is, the less a mismatch between estimates reduces a neighbour's weight.
    inner_stages : sequence of Stage
        The stages that denoise the fused planes.
    transient_stages : sequence of Stage
        If given, the stages that denoise the input minus the fused planes. Their result is added
        to the fused planes, and `Estimate.fusion` is set.
    """

    plane_radius: int
    ridge: float
    inner_stages: Sequence[Stage]
    transient_stages: Sequence[Stage] = ()

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return the estimate of `inner_stages`, for planes that are aligned by `estimate`."""
        values, variance_ratio = self._fuse_stack(stage_input, estimate)
        variance = stage_input.variance * variance_ratio

        def denoise_fused(fused: FloatArray) -> FloatArray:
            """Return the estimate of `inner_stages` for the `fused` planes."""
            fused_input = replace(stage_input, values=fused, variance=variance)
            return run_stages(fused_input, self.inner_stages).image

        if not self.transient_stages:
            return estimate.push_image(denoise_fused(values))
        residual = stage_input.values - values
        spectrum = estimate_residual_spectrum(stage_input, residual)
        residual_input = replace(stage_input, values=residual, spectrum=spectrum)
        transients = run_stages(residual_input, self.transient_stages).image
        values += transients
        fusion = Fusion(residual, spectrum, transients, variance_ratio, denoise_fused(values))
        return estimate.push_image(fusion.image)._replace(fusion=fusion)

    def _fuse_stack(
        self, stage_input: StageInput, estimate: Estimate
    ) -> tuple[FloatArray, FloatArray]:
        """Return `_fuse_planes` of all planes, aligned by the motion in `estimate`."""
        n_planes, _, height, width = stage_input.values.shape
        n_chunks = min(n_planes, -(-n_planes * height * width // CHUNK_PIXELS))
        chunks = np.array_split(np.arange(n_planes), n_chunks)
        grey = estimate.image.mean(axis=1, keepdims=True)

        def estimate_adjacent_flows(planes: IntArray) -> FloatArray:
            """Return the flows from `planes` to the adjacent plane in each of `DIRECTIONS`."""
            targets = ((planes + direction).clip(0, n_planes - 1) for direction in DIRECTIONS)
            return np.array([estimate_flow(grey[planes], grey[target]) for target in targets])

        flows = np.concatenate(list(map_parallel(estimate_adjacent_flows, chunks)), axis=1)
        # Concatenated along the channels, so that one warp aligns both.
        images = np.concatenate([estimate.image, stage_input.values], axis=1)
        fused_chunks = map_parallel(
            lambda planes: self._fuse_planes(stage_input, images, flows, planes), chunks
        )
        values, variance_ratio = map(np.concatenate, zip(*fused_chunks, strict=True))
        return values, variance_ratio

    def _fuse_planes(
        self, stage_input: StageInput, images: FloatArray, flows: FloatArray, planes: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the fused values of `planes`, and their noise variance divided by the input's.

        `images` holds the channels of the estimate, then those of the input. `flows` holds the
        flows of all planes in each of `DIRECTIONS`.
        """
        aligned, variances = self._align_neighbours(stage_input, images, flows, planes)
        estimates, values = np.split(aligned, 2, axis=2)
        residuals = (values - estimates).mean(axis=2, keepdims=True)
        correlations = estimate_noise_correlations(residuals, estimates[0], variances[0])
        in_range = np.array([variance[:, 0, 0] < OUT_OF_RANGE_VARIANCE for variance in variances]).T
        correlations = _project_to_psd(correlations * in_range[:, None] * in_range[:, :, None])

        # Differences in the local mean, such as flicker or bleaching, are signal and are kept.
        differences = estimates[1:] - estimates[0]
        flicker = compute_local_mean(differences, FLICKER_LEVELS)
        block_variances = downsample(downsample(np.array(variances, np.float32)))
        sigmas = np.sqrt(np.moveaxis(block_variances, 0, -1))
        weights, variance_ratio = _fit_weights(
            differences - flicker, sigmas, correlations, self.ridge
        )

        half_shape = variances[0].shape
        weights = upsample(_upsample_twice(np.moveaxis(weights, -1, 0), half_shape), values.shape)
        fused = values[0] + np.einsum("npyx,npcyx->pcyx", weights, values[1:] - flicker - values[0])
        return fused, _upsample_twice(variance_ratio, half_shape)[:, None]

    def _align_neighbours(
        self, stage_input: StageInput, images: FloatArray, flows: FloatArray, planes: IntArray
    ) -> tuple[FloatArray, list[FloatArray]]:
        """Return `images` and the mean variance, for `planes` and for each aligned neighbour.

        Both results have a new first axis of length 1 + n_neighbours, starting with `planes`.
        """
        aligned, variances = [images[planes]], [stage_input.mean_variance[planes]]
        variance_stack = stage_input.mean_variance[:, None]
        for direction, adjacent_flows in zip(DIRECTIONS, flows, strict=True):
            flow = adjacent_flows[planes]
            for distance in range(1, self.plane_radius + 1):
                neighbours = planes + direction * distance
                in_range = (neighbours >= 0) & (neighbours < len(images))
                if not in_range.any():
                    break
                if distance > 1:
                    flow = compose_flows(flow, adjacent_flows, neighbours - direction)
                aligned.append(warp_planes(images, neighbours, flow))
                # Cubic interpolation can undershoot zero.
                variance = abs(warp_planes(variance_stack, neighbours, downsample(flow) / 2)[:, 0])
                variances.append(np.where(in_range[:, None, None], variance, OUT_OF_RANGE_VARIANCE))
        return np.array(aligned, np.float32), variances


def _project_to_psd(correlations: FloatArray) -> FloatArray:
    """Return `correlations`, shape (n_planes, n, n), with negative eigenvalues set to 0.

    The diagonal is raised to 1 first.
    """
    correlations = np.maximum(correlations, np.eye(correlations.shape[1]))
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    return np.asarray(eigenvectors * eigenvalues.clip(0)[:, None] @ eigenvectors.swapaxes(1, 2))


def _upsample_twice(image: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    """Return `image` enlarged fourfold, to `shape[-2:]`."""
    return upsample(upsample(image, (shape[-2] // 2, shape[-1] // 2)), shape)


def _fit_weights(
    differences: FloatArray, sigmas: FloatArray, correlations: FloatArray, ridge: float
) -> tuple[FloatArray, FloatArray]:
    """Solve the module's least-squares problem for each block of `WEIGHT_BLOCK_SIZE` pixels.

    Parameters
    ----------
    differences : array of shape (n_neighbours, n_planes, n_channels, height, width)
        Each neighbour's aligned estimate minus the plane's estimate.
    sigmas : array of shape (n_planes, n_rows, n_columns, 1 + n_neighbours)
        Noise standard deviation in each block, of the plane and then of its neighbours.
    correlations : array of shape (n_planes, 1 + n_neighbours, 1 + n_neighbours)
        Noise correlation matrices, in the same order.
    ridge : float
        As in `FrameFusionStage`.

    Returns
    -------
    weights : array of shape (n_planes, n_rows, n_columns, n_neighbours)
        Weights of the neighbours. That of the plane is 1 minus their sum.
    variance_ratio : array of shape (n_planes, n_rows, n_columns)
        Noise variance of the weighted mean, divided by that of the plane.
    """
    n_neighbours, n_planes, n_channels, height, width = differences.shape
    size = WEIGHT_BLOCK_SIZE
    blocks = differences.reshape(
        n_neighbours, n_planes, n_channels, height // size, size, width // size, size
    )
    vectors = blocks.transpose(1, 3, 5, 0, 2, 4, 6).reshape(*sigmas.shape[:3], n_neighbours, -1)
    mismatch = vectors @ vectors.swapaxes(-1, -2) / (vectors.shape[-1] * ridge)
    mismatch = np.moveaxis(blur_binomial(np.moveaxis(mismatch, (3, 4), (0, 1))), (0, 1), (3, 4))

    # From here on, the unit is the plane's noise variance. With d the noise of each neighbour minus
    # that of the plane, `covariance` is cov(d, d) and `cross_term` is -cov(d, the plane's noise).
    mismatch = mismatch / sigmas[..., :1, None] ** 2
    ratios = (sigmas / sigmas[..., :1]).astype(np.float64)
    covariance = ratios[..., None] * ratios[..., None, :] * correlations[:, None, None]
    cross_term = 1 - covariance[..., 0, 1:]
    covariance = covariance[..., 1:, 1:] - 1 + cross_term[..., None] + cross_term[..., None, :]

    # Even the best neighbour's estimate differs by its own error, which must not lower its weight.
    out_of_range = sigmas[..., 1:] ** 2 > OUT_OF_RANGE_VARIANCE / 2
    diagonal = np.where(out_of_range, np.inf, np.einsum("...ii->...i", mismatch))
    min_mismatch = diagonal.min(axis=-1, keepdims=True)
    right_hand_side = cross_term * (1 + np.minimum(min_mismatch / 2, MAX_ESTIMATE_ERROR))

    matrix = mismatch + covariance + 0.01 * np.eye(n_neighbours)
    weights = np.linalg.solve(matrix, right_hand_side[..., None])[..., 0]
    weighted_covariance = np.einsum("...ij,...j", covariance, weights)
    variance_ratio = 1 + np.einsum("...i,...i", weights, weighted_covariance - 2 * cross_term)
    variance_ratio = variance_ratio.clip(1 / (n_neighbours + 1), 1)
    return weights.astype(np.float32), variance_ratio.astype(np.float32)
