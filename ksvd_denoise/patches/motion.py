"""Optical flow between planes, by the pyramidal method of Lucas and Kanade.

A flow has shape (n_planes, 2, height / 2, width / 2). For each 2×2 block, it holds the (y, x)
displacement of the block's content in another plane, in pixels.
"""

import numpy as np

from ksvd_denoise.arrays.filters import blur_binomial, downsample, pad_image, upsample
from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.kernels.jit import kernel, subroutine

MIN_LEVEL_SIZE = 8  # Height or width of the coarsest pyramid level
N_ITERATIONS = 2  # At each level but the finest, which has one
# Added to the structure tensor's diagonal, in units of the noise variance. Weaker gradients, such
# as denoising leaves in flat regions, produce no flow.
REGULARIZATION = 0.03
MIN_DISPLACEMENT = 0.25  # In pixels. Noise alone gives a static scene less apparent motion.


def estimate_flow(source: FloatArray, target: FloatArray) -> FloatArray:
    """Return the flow from each plane of the grey stack `source` to the same plane of `target`.

    Displacements below about `MIN_DISPLACEMENT` are attenuated.
    """
    flow = _estimate_level_flow(source, target, 0)
    fourth_power = blur_binomial(blur_binomial((flow**2).sum(axis=1, keepdims=True))) ** 2
    return np.asarray(flow * fourth_power / (fourth_power + np.float32(MIN_DISPLACEMENT**4)))


def _estimate_level_flow(source: FloatArray, target: FloatArray, level: int) -> FloatArray:
    """Return the flow at pyramid `level`, refined from that of the next coarser level."""
    n_planes, _, height, width = source.shape
    flow = np.zeros((n_planes, 2, -(-height // 2), -(-width // 2)), np.float32)
    if min(height, width) >= 2 * MIN_LEVEL_SIZE:
        coarse_flow = _estimate_level_flow(downsample(source), downsample(target), level + 1)
        flow = 2 * upsample(coarse_flow, flow.shape)
    planes = np.arange(n_planes)
    for _ in range(N_ITERATIONS if level else 1):
        warped = warp_planes(target, planes, flow)
        mean_image = (source + warped) / 2
        dy, dx = (np.asarray(np.gradient(mean_image, axis=axis)) for axis in (2, 3))
        dt = source - warped
        dt -= upsample(_average_locally(downsample(dt)), dt.shape)  # Flicker is not motion.

        # Solve the 2×2 normal equations of each block by Cramer's rule.
        pairs = (dy, dy), (dy, dx), (dx, dx), (dy, dt), (dx, dt)
        products = np.concatenate([downsample(a * b) for a, b in pairs], axis=1)
        yy, yx, xx, yt, xt = _average_locally(products).swapaxes(0, 1)
        yy, xx = yy + REGULARIZATION, xx + REGULARIZATION
        determinant = yy * xx - yx * yx + 1e-4 * yy * xx
        update = np.stack([xx * yt - yx * xt, yy * xt - yx * yt], axis=1) / determinant[:, None]
        flow = blur_binomial(flow + update.clip(-1, 1))
    return flow


def _average_locally(image: FloatArray) -> FloatArray:
    """Return `image` smoothed by a binomial blur at half resolution."""
    return upsample(blur_binomial(downsample(image)), image.shape)


def compose_flows(flow: FloatArray, next_flows: FloatArray, plane_indices: IntArray) -> FloatArray:
    """Return `flow`, which leads to `plane_indices`, followed by `next_flows[plane_indices]`."""
    return flow + warp_planes(next_flows, plane_indices, downsample(flow) / 2)


def warp_planes(stack: FloatArray, plane_indices: IntArray, flow: FloatArray) -> FloatArray:
    """Return `stack[plane_indices]` warped backwards along `flow`, by bicubic interpolation.

    Indices and coordinates that are out of range are clamped.
    """
    _, n_channels, height, width = stack.shape
    expected_shape = len(plane_indices), 2, -(-height // 2), -(-width // 2)
    if flow.shape != expected_shape:
        raise ValueError(f"flow has shape {flow.shape}, expected {expected_shape}")
    planes = stack.take(plane_indices, axis=0, mode="clip").astype(np.float32)
    padded = np.ascontiguousarray(pad_image(planes, (1, 2), (1, 2)))
    output = np.empty((len(plane_indices), n_channels, height, width), np.float32)
    _resample_bicubic(padded, np.nan_to_num(flow.astype(np.float32, order="C")), output)
    return output


@kernel
def _resample_bicubic(padded: FloatArray, flow: FloatArray, output: FloatArray) -> None:
    """Fill `output` with samples of `padded`, whose border is 1 pixel before and 2 after."""
    n_planes, n_channels, height, width = output.shape
    for plane in range(n_planes):
        source = padded[plane]
        for row in range(height):
            for column in range(width):
                block = np.uint64(row // 2), np.uint64(column // 2)
                top, y_weights = _compute_cubic_taps(row, flow[plane, 0][block], height)
                left, x_weights = _compute_cubic_taps(column, flow[plane, 1][block], width)
                for channel in range(n_channels):
                    value = np.float32(0)
                    for y in range(4):
                        row_value = np.float32(0)
                        for x in range(4):
                            pixel = source[channel, np.uint64(top + y), np.uint64(left + x)]
                            row_value += x_weights[x] * pixel
                        value += y_weights[y] * row_value
                    output[plane, channel, row, column] = value


@subroutine
def _compute_cubic_taps(
    index: int, shift: np.float32, length: int
) -> tuple[int, tuple[np.float32, ...]]:
    """Return the padded index of the first of four taps around `index + shift`, and their weights.

    This is cubic convolution with a = -0.75, which keeps detail sharp.
    """
    coordinate = min(max(np.float32(index) + shift, np.float32(0)), np.float32(length - 1))
    first_tap = int(coordinate)
    t = coordinate - np.float32(first_tap)
    s = np.float32(1) - t
    first_weight, last_weight = np.float32(-0.75) * t * s * s, np.float32(-0.75) * t * t * s
    smoothstep = t * t * (np.float32(3) - np.float32(2) * t)
    return first_tap, (
        first_weight,
        np.float32(1) - smoothstep - last_weight,
        smoothstep - first_weight,
        last_weight,
    )
