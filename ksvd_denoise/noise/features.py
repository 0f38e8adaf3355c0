"""Select the blocks in which noise is estimated, and compute the estimator's input features.

The bundled weights depend on the order of the features, and on their offsets and factors.
"""

from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.arrays.types import BoolArray, Float64Array, FloatArray, IntArray
from ksvd_denoise.noise.bands import BLOCK_SIZE, N_RINGS, average_bands, compute_dct

N_KNOTS = 8  # Of the piecewise linear curve of sigma against intensity
MAX_GRID_SIZE = 32  # Blocks per axis
MIN_GRID_SIZE = 8  # In a small image, blocks overlap to approach this count per axis.
MIN_VALID_FRACTION = 0.2  # Of the pixels of a block
_EPSILON = np.float32(1e-20)
_LOG_SIGMA_RANGE = -8, 5  # Relative to `BlockFeatures.scale`

# Two triangles of DCT coefficients at the highest frequencies, which a band-limited scene lacks
_INDEX_SUMS = np.indices((BLOCK_SIZE, BLOCK_SIZE)).sum(axis=0).reshape(-1, 1)
_CORNER_MASKS = _INDEX_SUMS >= [22, 27]
_CORNER_AVERAGING = (_CORNER_MASKS / _CORNER_MASKS.sum(axis=0)).astype(np.float32)
# The median magnitude of the filter [1, -2, 1] ⊗ [1, -2, 1] on white noise of sigma 1
_MEDIAN_RESPONSE = 6 * 0.6745


class BlockFeatures(NamedTuple):
    """The features of a grid of blocks, invariant to the scale and offset of the image.

    Attributes
    ----------
    features : (n_rows, n_columns, n_features) array
        Zero for invalid blocks.
    band_log_sigmas : (n_rows, n_columns, n_channels * N_BANDS) array
        The log RMS of each frequency band. For three channels, in the opponent colour space.
    fine_log_sigmas : (n_channels, n_rows, n_columns, 4) array
        Four estimates of the log sigma of each input channel: from the middle and high frequencies,
        from two sets of the very highest, and from the median of a high-pass filter.
    knot_weights : (n_channels, n_rows * n_columns, N_KNOTS) array
        The weights that interpolate from the knots to the mean intensity of each block.
    valid_mask : (n_rows, n_columns, 1) array
        1 for blocks that are not constant and have enough valid pixels, otherwise 0.
    knots : (n_channels, N_KNOTS) array
        Intensity levels, in the image's units.
    scale : float
        The RMS that has a log sigma of 0, in the image's units.
    """

    features: FloatArray
    band_log_sigmas: FloatArray
    fine_log_sigmas: FloatArray
    knot_weights: FloatArray
    valid_mask: FloatArray
    knots: Float64Array
    scale: float

    @property
    def network_inputs(self) -> tuple[FloatArray, ...]:
        """The array arguments of `predict_noise`, without a batch axis."""
        return self[:5]


def get_block_starts(start: int, stop: int, max_count: int = MAX_GRID_SIZE) -> IntArray:
    """Return the first indices of evenly spaced blocks; `stop - start` must be >= BLOCK_SIZE."""
    length = stop - start
    overlapping_count = min(MIN_GRID_SIZE, (length - BLOCK_SIZE) // 4 + 1)
    count = min(max_count, max(length // BLOCK_SIZE, overlapping_count))
    if count * BLOCK_SIZE <= length:
        return np.asarray(start + (np.arange(count) + 0.5) * length / count - BLOCK_SIZE / 2, int)
    return np.linspace(start, stop - BLOCK_SIZE, count).astype(int)


def get_block_indices(starts: IntArray) -> IntArray:
    """Return the concatenated row or column indices of the blocks that begin at `starts`."""
    return np.asarray(starts[:, None] + np.arange(BLOCK_SIZE)).ravel()


def extract_features(blocks: FloatArray) -> BlockFeatures | None:
    """Return the features of `blocks`, or None if every block is constant or mostly missing.

    `blocks` has shape (n_channels, n_rows, n_columns, BLOCK_SIZE, BLOCK_SIZE), with NaN for
    missing pixels.
    """
    minima = np.fmin.reduce(blocks, axis=(1, 2, 3, 4))
    maxima = np.fmax.reduce(blocks, axis=(1, 2, 3, 4))
    span = float((maxima - minima).max())
    if not span > 0:  # Includes NaN
        return None
    pixels = ((blocks - minima.reshape(-1, 1, 1, 1, 1)) / span).astype(np.float32, order="C")
    white_levels = ((maxima - minima) / span).astype(np.float32).reshape(-1, 1, 1, 1, 1)
    clipped_fractions = [
        _average_blocks(pixels == bound).mean(axis=0) for bound in (0, white_levels)
    ]
    valid_fractions = _fill_missing_pixels(pixels)
    levels = _average_blocks(pixels)
    pixels -= levels[..., None, None]

    statistics, has_variation, quantization_step = _compute_block_statistics(pixels.sum(axis=0))
    valid_mask = has_variation & (valid_fractions > MIN_VALID_FRACTION)
    if not valid_mask.any():
        return None

    def compute_band_powers(coefficients: FloatArray) -> FloatArray:
        """Return the mean square of each band, corrected for the filled pixels."""
        return average_bands(coefficients**2) / valid_fractions[..., None] + _EPSILON

    coefficients = compute_dct(pixels)
    channel_powers = band_powers = compute_band_powers(coefficients)
    floor_powers = _compute_floor_powers(pixels, coefficients) / valid_fractions[..., None]
    correlations = _correlate_channels(coefficients, channel_powers * valid_fractions[..., None])
    if len(blocks) == 3:
        coefficients = np.einsum("oc,c...->o...", RGB_TO_OPPONENT, coefficients)
        band_powers = compute_band_powers(coefficients)
    # Average pairs of rings into low, middle and high frequencies.
    channel_powers = (channel_powers[..., 0:N_RINGS:2] + channel_powers[..., 1:N_RINGS:2]) / 2
    # For Gaussian coefficients, the ratio of mean square to squared mean magnitude is π / 2, whose
    # logarithm is 0.45. It is higher where a few coefficients dominate, as in periodic texture.
    mean_magnitudes = average_bands(abs(coefficients[0]))
    sparsity = np.log(band_powers[0] / (mean_magnitudes**2 + _EPSILON))[..., 1:N_RINGS] - 0.45

    scale = np.sqrt(np.median(channel_powers[..., 1:].mean(axis=(0, 3))[valid_mask]))

    def convert_to_log_sigmas(powers: FloatArray) -> FloatArray:
        """Return the log RMS relative to `scale`."""
        return np.asarray(np.log(powers / scale**2 + _EPSILON) / 2).clip(_LOG_SIGMA_RANGE[0])

    band_log_sigmas = np.concatenate(list(convert_to_log_sigmas(band_powers)), axis=-1)
    channel_log_sigmas = convert_to_log_sigmas(channel_powers)
    mean_log_sigmas = channel_log_sigmas[..., 1:].mean(axis=-1, keepdims=True)
    floor_log_sigmas = convert_to_log_sigmas(floor_powers)
    knots, knot_weights = zip(
        *(_select_knots(channel_levels, valid_mask) for channel_levels in levels), strict=True
    )
    block_count = min(int(valid_mask.sum()), 256)
    # The range, the quantization step against the noise and against 8 bits, and the sample size
    relative_steps = quantization_step / scale + 0.01, 255 * quantization_step + 0.01
    global_features = np.log([1 / scale, *relative_steps, block_count]) / 2 - [2, -1, -1, 2]
    features = np.dstack(
        [
            band_log_sigmas.clip(*_LOG_SIGMA_RANGE),
            *channel_log_sigmas.clip(*_LOG_SIGMA_RANGE),
            *(floor_log_sigmas - mean_log_sigmas).clip(*_LOG_SIGMA_RANGE),
            *correlations * 2,
            (1 - valid_fractions) * 3,
            sparsity.clip(-1, 3) * 2,
            statistics,
            *np.sqrt(clipped_fractions) * 3,
            *(levels * 3 - 1),
            *np.log(levels.clip(0) / scale + 0.1) / 2,
            np.broadcast_to(global_features, (*valid_mask.shape, len(global_features))),
        ]
    )
    return BlockFeatures(
        features=features.astype(np.float32) * valid_mask[..., None],
        band_log_sigmas=band_log_sigmas,
        fine_log_sigmas=np.concatenate([mean_log_sigmas, floor_log_sigmas], axis=-1),
        knot_weights=np.array(knot_weights, np.float32),
        valid_mask=valid_mask[..., None].astype(np.float32),
        knots=minima[:, None] + span * np.array(knots),
        scale=float(scale) * span,
    )


def _compute_floor_powers(pixels: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Return three upper bounds on the variance of white noise in each block, in the last axis.

    Two hold for a dense scene that is band-limited, and one for a scene with sparse sharp edges.
    """
    corner_powers = np.square(coefficients).reshape(*pixels.shape[:3], -1) @ _CORNER_AVERAGING
    responses = abs(np.diff(np.diff(pixels, 2, axis=-1), 2, axis=-2)).reshape(*pixels.shape[:3], -1)
    medians = np.sort(responses)[..., responses.shape[-1] // 2, None]
    return np.concatenate([corner_powers, (medians / _MEDIAN_RESPONSE) ** 2], axis=-1)


def _correlate_channels(coefficients: FloatArray, band_powers: FloatArray) -> FloatArray:
    """Return the correlation of each pair of channels in a low, a middle and the highest ring.

    The shape is (n_pairs, n_rows, n_columns, 3), with no pairs for a single channel.
    """
    first, second = np.triu_indices(len(coefficients), 1)
    covariances = average_bands(coefficients[first] * coefficients[second]) if len(first) else 0
    sigmas = np.sqrt(band_powers)
    return np.asarray(covariances / (sigmas[first] * sigmas[second]))[..., 1:N_RINGS:2]


def _average_blocks(blocks: FloatArray | BoolArray) -> FloatArray:
    """Return the float32 mean over the last two axes."""
    count = blocks.shape[-1] * blocks.shape[-2]
    return np.asarray(np.einsum("...ij->...", blocks.astype(np.float32, copy=False)) / count)


def _fill_missing_pixels(blocks: FloatArray) -> FloatArray:
    """Replace each NaN in `blocks`, in place, by the mean of its 4×4 sub-block.

    Return the fraction of valid pixels in each block, shape (n_rows, n_columns). It is at least
    0.01, which is also its value for a block with an entirely missing sub-block.
    """
    missing_mask = np.isnan(blocks)
    if not missing_mask.any():
        return np.ones(blocks.shape[1:3], np.float32)
    blocks[missing_mask] = 0
    split_shape = (*blocks.shape[:3], BLOCK_SIZE // 4, 4, BLOCK_SIZE // 4, 4)
    sums = blocks.reshape(split_shape).sum(axis=(4, 6), keepdims=True)
    counts = (~missing_mask).reshape(split_shape).sum(axis=(4, 6), keepdims=True)
    means = sums / counts.clip(1)
    np.copyto(blocks.reshape(split_shape), means, where=missing_mask.reshape(split_shape))
    is_filled = counts.all(axis=(0, 3, 4, 5, 6))
    return np.asarray(is_filled * _average_blocks(~missing_mask).min(axis=0)).clip(0.01)


def _compute_block_statistics(blocks: FloatArray) -> tuple[FloatArray, BoolArray, float]:
    """Describe the distribution of values and gradients in zero-mean, single-channel `blocks`.

    Return the statistics, shape (n_rows, n_columns, 6), a mask of the non-constant blocks, and the
    smallest non-zero difference between adjacent pixels.
    """
    x_gradients = abs(blocks[..., 1:, 1:] - blocks[..., 1:, :-1])
    y_gradients = abs(blocks[..., 1:, 1:] - blocks[..., :-1, 1:])
    gradients, squares = x_gradients + y_gradients, blocks * blocks
    mean_gradient = _average_blocks(gradients) + _EPSILON
    variance = _average_blocks(squares) + np.float32(1e-18)
    halves = slice(7), slice(8, None)
    quadrant_gradients = [
        _average_blocks(gradients[..., rows, columns]) for rows in halves for columns in halves
    ]

    gradient_dispersion = _average_blocks(gradients * gradients) / mean_gradient / mean_gradient
    uniformity = np.min(quadrant_gradients, axis=0) / mean_gradient
    anisotropy = abs(_average_blocks(x_gradients) - _average_blocks(y_gradients)) / mean_gradient
    skewness = _average_blocks(squares * blocks) / variance**1.5
    kurtosis = _average_blocks(squares * squares) / variance**2
    tie_rate = _average_blocks(x_gradients == 0) + _average_blocks(y_gradients == 0)
    statistics = [
        np.log(gradient_dispersion + 0.1) * 2 - 0.7,
        uniformity * 4 - 3,
        anisotropy * 4,
        np.arcsinh(skewness),
        np.log(kurtosis + 1) - 1.4,
        np.sqrt(tie_rate) * 2,
    ]
    sample = x_gradients[::2, ::2]
    quantization_step = float(sample.min(where=sample > 2e-7, initial=1))
    return np.dstack(statistics), mean_gradient > 2 * _EPSILON, quantization_step


def _select_knots(levels: FloatArray, valid_mask: BoolArray) -> tuple[Float64Array, Float64Array]:
    """Return the knots for the block means `levels`, and weights of shape (n_blocks, N_KNOTS).

    The spacing is midway between equal counts and equal widths, so rare levels get knots too.
    """
    sorted_levels = np.sort(levels[valid_mask]).astype(float)
    ranks = np.linspace(0, 1, len(sorted_levels))
    positions = ranks + (sorted_levels - sorted_levels[0]) / (np.ptp(sorted_levels) or 1)
    positions *= (N_KNOTS - 1) / 2
    block_positions = np.interp(levels.ravel(), sorted_levels, positions)
    weights = (1 - abs(block_positions[:, None] - np.arange(N_KNOTS))).clip(0)
    return np.interp(np.arange(N_KNOTS), positions, sorted_levels), weights
