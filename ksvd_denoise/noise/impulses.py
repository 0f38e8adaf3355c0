"""Detect and interpolate impulse noise: hot, dead and stuck pixels, sparse or dense.

A pixel that differs strongly from its neighbours is a candidate. A classifier then uses its
neighbourhood and the other candidates to distinguish defects from stars, single photons, thin
lines, periodic patterns and text. `tools/fit_impulses.py` trains it on simulated defects.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ksvd_denoise.arrays.filters import pad_image
from ksvd_denoise.arrays.types import BoolArray, FloatArray, IntArray
from ksvd_denoise.noise.layers import (
    Layers,
    apply_linear,
    apply_mlp,
    compute_attention_weights,
    concatenate_features,
    load_layers,
)
from ksvd_denoise.options import HotPixels
from ksvd_denoise.parallel import map_parallel

# A candidate's deviation from the local median exceeds these multiples of the median deviation in
# its block, and among its 8 adjacent pixels. This prefilter only saves the classifier's time.
MIN_BLOCK_RATIO = 7
MIN_ADJACENT_RATIO = 3
MIN_QUANTIZATION_STEPS = 3.5  # A deviation of a few steps is a photon count or dithering.
MIN_RANGE_FRACTION = 1e-12  # Keeps values relative to a deviation within the range of float32.
NOISE_BLOCK_SIZE = 8
WINDOW_RADIUS = 3
MAX_PERIOD = 10  # In pixels, of a dotted line or a lattice
N_HISTOGRAM_SAMPLES = 2**14

MIN_ODDS = 9  # Removing a real point source does more harm than keeping a defect.
MAX_TRAINING_CANDIDATES = 48  # Per image. The classifier has seen no lower fraction of defects.
# Dense impulses mask each other, so detection is repeated while a pass finds this fraction.
DENSE_FRACTION = 0.01
MAX_PASSES = 3
# The policy "remove" also removes an outlier if no adjacent pixel has this fraction of its
# amplitude.
MAX_ADJACENT_FRACTION = 0.3
MIN_CANDIDATE_DENSITY = 2 / 128**2  # The classifier is trained on images of up to 128×128 pixels.
PIXELS_PER_TASK = 2**16  # Smaller planes are concatenated up to this size and classified together.
BATCH_SIZE = 32  # Small matrix products do not wake the BLAS threads, which would busy-wait.
STATE_SIZE = 48
MESSAGE_SIZE = 16
N_HEADS = 2

# The sorted absolute (y, x) offset of each pixel in a flattened window. Pixels with equal offsets
# form an orbit: reflections and rotations of the window permute them.
_WINDOW_SIZE = 2 * WINDOW_RADIUS + 1
_OFFSETS = np.sort(abs(np.indices((_WINDOW_SIZE,) * 2) - WINDOW_RADIUS), axis=0).reshape(2, -1).T
_INNER_ORBITS = [
    np.flatnonzero(np.equal(_OFFSETS, offset).all(axis=1))
    for offset in ((0, 1), (1, 1), (0, 2), (1, 2))
]
_ADJACENT_INDICES = np.concatenate(_INNER_ORBITS[:2])
_OUTER_INDICES = np.setdiff1d(np.flatnonzero(_OFFSETS.any(axis=1)), np.concatenate(_INNER_ORBITS))
_CONTRAST_GAIN = 8  # A neighbour's feature is arcsinh(_CONTRAST_GAIN * relative amplitude).


class ImpulseCandidates(NamedTuple):
    """The pixels that may be impulses, and the classifier's input for each."""

    coordinates: tuple[IntArray, IntArray]  # Row and column indices
    features: FloatArray  # (n_candidates, n_features)


def remove_impulses(stack: FloatArray, policy: HotPixels) -> BoolArray:
    """Interpolate the impulses of `stack` in place, and return a mask of them.

    `stack` has shape (n_planes, n_channels, height, width) and no NaN. Multiple channels are taken
    to be those of one colour image. `policy` is "auto", or "remove" for all isolated pixels.
    """
    n_planes, n_channels, height, width = stack.shape
    original = stack.copy() if n_channels > 1 and policy == "auto" else None
    impulse_mask = np.zeros(stack.shape, bool)
    planes_per_task = max(1, PIXELS_PER_TASK // (height * width))

    def process_planes(task: tuple[int, int]) -> None:
        """Remove the impulses from one channel of consecutive planes."""
        first_plane, channel = task
        index = slice(first_plane, first_plane + planes_per_task), channel
        plane = stack[index].reshape(-1, width)
        impulse_mask[index] = _remove_plane_impulses(plane, policy).reshape(-1, height, width)
        stack[index] = plane.reshape(-1, height, width)

    tasks = product(range(0, n_planes, planes_per_task), range(n_channels))
    list(map_parallel(process_planes, tasks))
    if original is not None and impulse_mask.any():
        _reconcile_channels(stack, original, impulse_mask)
    return impulse_mask


def remove_mosaic_impulses(mosaic: FloatArray, policy: HotPixels) -> BoolArray:
    """Replace the impulses of a Bayer `mosaic` in place, and return a mask of them.

    Among the pixels of a single colour a star is isolated too. The classifier therefore runs on
    the whole mosaic, after the local median of each colour is subtracted.
    """
    background = np.empty_like(mosaic)
    for row, column in np.ndindex(2, 2):
        padded = np.pad(mosaic[row::2, column::2], 1, "reflect")
        background[row::2, column::2] = _apply_median_filter(padded)
    impulse_mask = _remove_plane_impulses(mosaic - background, policy)
    np.copyto(mosaic, background, where=impulse_mask)
    return impulse_mask


def find_candidates(plane: FloatArray) -> ImpulseCandidates:
    """Return the possible impulses of `plane`, which has shape (height, width) and no NaN.

    The bundled weights depend on the order of the features, and on their offsets and factors.
    """
    low, high = plane.min(), plane.max()
    quantization_step = _estimate_quantization_step(plane)
    min_deviation = max(
        MIN_QUANTIZATION_STEPS * quantization_step, MIN_RANGE_FRACTION * float(high - low)
    )
    (rows, columns), windows, block_noise = _find_outliers(plane, min_deviation)
    values = plane[rows, columns]
    adjacent_values = windows[:, _ADJACENT_INDICES]
    backgrounds = _compute_row_medians(adjacent_values)
    adjacent_deviations = _compute_row_medians(abs(adjacent_values - backgrounds[:, None]))
    is_candidate = abs(values - backgrounds) > MIN_ADJACENT_RATIO * adjacent_deviations
    rows, columns, windows = rows[is_candidate], columns[is_candidate], windows[is_candidate]
    values, backgrounds = values[is_candidate], backgrounds[is_candidate]

    amplitudes = values - backgrounds
    magnitudes = abs(amplitudes)
    outer_medians = _compute_row_medians(windows[:, _OUTER_INDICES])[:, None]
    relative_windows = (windows - outer_medians) / amplitudes[:, None]
    inner_orbits = [relative_windows[:, orbit] for orbit in _INNER_ORBITS]
    outer_quantiles = np.sort(relative_windows[:, _OUTER_INDICES])[:, [0, 2, 7, -8, -3, -1]]
    relative_noise = block_noise[rows // NOISE_BLOCK_SIZE, columns // NOISE_BLOCK_SIZE] / magnitudes
    # The faint wings of a sharp star are detectable only relative to the noise.
    wing_snrs = [orbit.mean(axis=1) / (relative_noise + 1e-3) for orbit in inner_orbits[:2]]
    density = max((len(values) + 1) / plane.size, MIN_CANDIDATE_DENSITY)
    features = np.column_stack(
        [
            *(np.arcsinh(_CONTRAST_GAIN * np.sort(orbit)) for orbit in inner_orbits),
            np.arcsinh(_CONTRAST_GAIN * outer_quantiles),
            *_compute_line_features(relative_windows),
            *_compute_period_features(plane, (rows, columns), amplitudes),
            *_compute_histogram_features(plane, values, amplitudes),
            *np.arcsinh(wing_snrs),
            np.log(relative_noise + 1e-3) / 2 + 1.5,
            np.log(block_noise.mean() / magnitudes + 1e-3) / 2 + 1.5,
            np.log(magnitudes / (high - low) + 1e-4) / 2,
            np.log(quantization_step / magnitudes + 4e-3) / 2 + 2,
            np.sign(amplitudes),
            (values == low) | (values == high),
            (backgrounds - low) / (high - low),
            np.mean(windows == outer_medians, axis=1) * 3,
            np.mean(windows == values[:, None], axis=1) * 5,
            np.full(len(values), np.log(density) / 2 + 3),
        ]
    )
    return ImpulseCandidates((rows, columns), features.astype(np.float32))


def predict_impulse_logits(xp: Any, layers: Layers, features: Any, valid_mask: Any) -> Any:
    """Return the log odds that each candidate is a defect, (n_images, n_batches, batch_size).

    `features` has one more axis, of length n_features. So has `valid_mask`, of length 1; it is 0
    for padding. Each attention head pools messages over all candidates of an image.
    """
    state = apply_linear(layers, "embedding", features, STATE_SIZE).clip(0)
    # One attention score per head, then the message
    outputs = apply_mlp(layers, "message", state, STATE_SIZE, N_HEADS + MESSAGE_SIZE)
    aggregates = []
    for head in range(N_HEADS):
        weights = compute_attention_weights(xp, outputs[..., head : head + 1]) * valid_mask
        total_weight = weights.sum((1, 2))[:, None, None] + 1e-3
        mean_weight = total_weight / valid_mask.sum((1, 2))[:, None, None]
        message_sum = (weights * outputs[..., N_HEADS:]).sum((1, 2))[:, None, None]
        aggregates += [message_sum / total_weight, xp.log(mean_weight) / 3]
    inputs = concatenate_features(xp, state, *aggregates)
    return 3 * apply_mlp(layers, "classifier", inputs, STATE_SIZE, 1)[..., 0]


def _remove_plane_impulses(plane: FloatArray, policy: HotPixels) -> BoolArray:
    """Interpolate the impulses of the 2-D `plane` in place, and return a mask of them."""
    impulse_mask = np.zeros(plane.shape, bool)
    if min(plane.shape) <= WINDOW_RADIUS:
        return impulse_mask
    for _ in range(MAX_PASSES):
        (rows, columns), features = find_candidates(plane)
        if not len(features):
            break
        is_impulse = _classify_candidates(features)
        impulse_mask[rows[is_impulse], columns[is_impulse]] = True
        is_dense = is_impulse.sum() >= DENSE_FRACTION * plane.size
        if is_dense:
            # If most pixels at the minimum or the maximum are impulses, all of them are.
            for extreme in plane.min(), plane.max():
                extreme_mask = plane == extreme
                if 2 * (impulse_mask & extreme_mask).sum() > extreme_mask.sum():
                    impulse_mask |= extreme_mask
        _interpolate_impulses(plane, impulse_mask)
        if not is_dense:
            break
    if policy == "remove":
        impulse_mask |= _find_isolated_pixels(plane)
        _interpolate_impulses(plane, impulse_mask)
    return impulse_mask


def _classify_candidates(features: FloatArray) -> BoolArray:
    """Return whether each row of `features` describes a defect."""
    count = len(features)
    rows = np.c_[features, np.ones(count, np.float32)]  # The last column is the valid mask.
    rows = np.pad(rows, [(0, -count % BATCH_SIZE), (0, 0)])
    batches = rows.reshape(1, -1, BATCH_SIZE, rows.shape[1])
    layers = load_layers("impulses")
    logits = predict_impulse_logits(np, layers, batches[..., :-1], batches[..., -1:])
    logits = logits.ravel()[:count]
    # Where the defects are a smaller fraction of the candidates than in training, the prior is
    # lower by as much. This takes the largest set that is consistent with its own fraction.
    fractions = np.arange(1, count + 1) / count
    thresholds = np.log(MIN_ODDS * np.maximum(1, 1 / (MAX_TRAINING_CANDIDATES * fractions)))
    is_consistent = np.sort(logits)[::-1] > thresholds
    return np.asarray(logits > thresholds[is_consistent].min(initial=np.inf))


def _find_isolated_pixels(plane: FloatArray) -> BoolArray:
    """Return a mask of the outliers of `plane` that no adjacent pixel resembles."""
    # In a bilevel scan, a single quantization step is the whole range.
    min_deviation = min(
        MIN_QUANTIZATION_STEPS * _estimate_quantization_step(plane), float(np.ptp(plane)) / 2
    )
    coordinates, windows, _ = _find_outliers(plane, min_deviation)
    adjacent_values = windows[:, _ADJACENT_INDICES]
    backgrounds = _compute_row_medians(adjacent_values)
    amplitudes = plane[coordinates] - backgrounds
    adjacent_amplitudes = np.sign(amplitudes) * (adjacent_values.T - backgrounds)
    mask = np.zeros(plane.shape, bool)
    mask[coordinates] = (adjacent_amplitudes < MAX_ADJACENT_FRACTION * abs(amplitudes)).all(axis=0)
    return mask


def _find_outliers(
    plane: FloatArray, min_deviation: float
) -> tuple[tuple[IntArray, IntArray], FloatArray, FloatArray]:
    """Find the pixels that deviate from the local median by more than noise and `min_deviation`.

    Return their coordinates, their flattened windows, and the noise level of each block.
    """
    height, width = plane.shape
    padded = np.pad(plane, WINDOW_RADIUS, "reflect")
    margin = WINDOW_RADIUS - 1
    deviations = abs(plane - _apply_median_filter(padded[margin:-margin, margin:-margin]))
    block_noise = _compute_block_medians(deviations)
    thresholds = np.maximum(MIN_BLOCK_RATIO * block_noise, min_deviation)
    thresholds = thresholds.repeat(NOISE_BLOCK_SIZE, 0).repeat(NOISE_BLOCK_SIZE, 1)
    rows, columns = np.divmod(np.flatnonzero(deviations > thresholds[:height, :width]), width)
    windows = sliding_window_view(padded, (_WINDOW_SIZE, _WINDOW_SIZE))[rows, columns]
    return (rows, columns), windows.reshape(-1, _WINDOW_SIZE**2), block_noise


def _estimate_quantization_step(plane: FloatArray) -> float:
    """Return the smallest positive difference between adjacent pixels in a sample of rows."""
    differences = abs(np.diff(plane[::4]))
    return float(differences.min(where=differences > 0, initial=differences.max()))


def _compute_line_features(relative_windows: FloatArray) -> list[FloatArray]:
    """Return the amplitudes of the strongest lines through each candidate, and that end in it."""
    features = []
    for steps in (1, _WINDOW_SIZE), (_WINDOW_SIZE - 1, _WINDOW_SIZE + 1):  # Axes, diagonals
        offsets = np.multiply.outer(np.arange(1, WINDOW_RADIUS + 1), np.outer((1, -1), steps))
        # (distance, sign, direction, n_candidates)
        rays = relative_windows.T[_WINDOW_SIZE**2 // 2 + offsets]
        features += [rays[0].min(axis=0).max(axis=0), rays.min(axis=0).max(axis=(0, 1))]
    return [np.arcsinh(_CONTRAST_GAIN * feature) for feature in features]


def _compute_period_features(
    plane: FloatArray, coordinates: tuple[IntArray, IntArray], amplitudes: FloatArray
) -> list[FloatArray]:
    """Return how closely each candidate's value recurs in its row and column.

    The features are the mismatch of the best two equally spaced pixels, that of the best single
    pixel, and the fraction of the pixels that are closer to the candidate than to its background.
    """
    radius = 2 * MAX_PERIOD
    padded = np.pad(plane, radius, "reflect")
    width = padded.shape[1]
    centres = (coordinates[0] + radius) * width + coordinates[1] + radius
    offsets = np.multiply.outer(np.arange(1, radius + 1), np.outer((1, -1), (1, width)))
    values = plane[coordinates]
    mismatches = np.empty((*offsets.shape, len(values)), np.float32)
    for index, offset in np.ndenumerate(offsets):  # (distance, sign, direction)
        mismatches[index] = abs((padded.take(centres + offset) - values) / amplitudes)
    at_period, at_two_periods = mismatches[1:MAX_PERIOD], mismatches[3::2]
    periodic = np.minimum(
        at_period.max(axis=1).min(axis=(0, 1)),
        np.maximum(at_period, at_two_periods).min(axis=(0, 1, 2)),
    )
    return [
        np.log(periodic + 0.02) / 2 + 0.5,
        np.log(mismatches.min(axis=(0, 1, 2)) + 0.02) / 2 + 0.5,
        2 * np.sqrt((mismatches < 0.5).mean(axis=(0, 1, 2), dtype=np.float32)),
    ]


def _compute_histogram_features(
    plane: FloatArray, values: FloatArray, amplitudes: FloatArray
) -> list[FloatArray]:
    """Return the log fractions of `plane` that are near each of `values`, and that lie beyond it.

    A full stop has the value of the other text, whereas the value of a defect is usually rare.
    """
    # An odd step samples both phases of a pattern of period 2.
    step = round((plane.size / N_HISTOGRAM_SAMPLES) ** 0.5) | 1
    sample = np.sort(plane[::step, ::step], axis=None)
    below, above = (
        sample.searchsorted(values + margin * abs(amplitudes)) / len(sample)
        for margin in (-0.15, 0.15)
    )
    fractions = above - below, np.where(amplitudes > 0, 1 - above, below)
    return [np.log(fraction + 1e-3) / 2 + 2 for fraction in fractions]


def _reconcile_channels(stack: FloatArray, original: FloatArray, impulse_mask: BoolArray) -> None:
    """Remove each point from all channels that show it, or from none, by majority vote.

    Otherwise a white point could turn red. `stack` and `impulse_mask` are updated in place.
    """
    planes, rows, columns = np.nonzero(impulse_mask.any(axis=1) & ~impulse_mask.all(axis=1))
    index: Any = planes, slice(None), rows, columns  # Selects (n_points, n_channels)
    padded = pad_image(stack, (1, 1), (1, 1), "reflect")
    windows = sliding_window_view(padded, (3, 3), (2, 3))[index]
    backgrounds = np.median(windows.reshape(-1, stack.shape[1], 9), axis=2)
    amplitudes = original[index] - backgrounds
    is_removed = impulse_mask[index]
    removed_amplitude = np.mean(amplitudes, axis=1, keepdims=True, where=is_removed)
    # A channel retains the point if it has over half the removed amplitude, with the same sign.
    is_retained = ~is_removed & (amplitudes * removed_amplitude > removed_amplitude**2 / 2)
    is_impulse = (is_removed.sum(axis=1) > is_retained.sum(axis=1))[:, None]
    replacements = np.where(is_retained, backgrounds, stack[index])
    stack[index] = np.where(is_impulse, replacements, original[index])
    impulse_mask[index] = is_impulse & (is_removed | is_retained)


def _interpolate_impulses(plane: FloatArray, impulse_mask: BoolArray) -> None:
    """Replace each impulse in place by an inverse-distance mean of its valid 5×5 neighbours."""
    if not impulse_mask.any():
        return
    coordinates = np.nonzero(impulse_mask)
    windows, window_masks = (
        sliding_window_view(np.pad(image, 2, "reflect"), (5, 5))[coordinates]
        for image in (plane, impulse_mask)
    )
    squared_offsets = np.arange(-2.0, 3) ** 2
    kernel = (np.add.outer(squared_offsets, squared_offsets).clip(1) ** -3).astype(np.float32)
    weights = kernel * np.logical_not(window_masks) + 1e-9
    means = (weights * windows).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))
    # Among equal adjacent pixels the result is their value, so a bilevel image stays bilevel.
    adjacent_values = np.delete(windows[:, 1:-1, 1:-1].reshape(-1, 9), 4, axis=1)
    plane[coordinates] = means.clip(adjacent_values.min(axis=1), adjacent_values.max(axis=1))


def _apply_median_filter(plane: FloatArray) -> FloatArray:
    """Return a separable approximation of the 3×3 median, without the 1-pixel border."""
    medians = _compute_median_of_three(plane[:-2], plane[1:-1], plane[2:])
    return _compute_median_of_three(medians[:, :-2], medians[:, 1:-1], medians[:, 2:])


def _compute_median_of_three(a: FloatArray, b: FloatArray, c: FloatArray) -> FloatArray:
    """Return the element-wise median of three arrays."""
    return np.asarray(np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c)))


def _compute_row_medians(rows: FloatArray) -> FloatArray:
    """Return the median of each row. The row length must be even."""
    half = rows.shape[1] // 2
    return np.asarray(np.sort(rows)[:, half - 1 : half + 1].mean(axis=1))


def _compute_block_medians(deviations: FloatArray) -> FloatArray:
    """Return the upper median of each block: a noise level that tolerates a third of outliers."""
    size = NOISE_BLOCK_SIZE
    padded = np.pad(deviations, [(0, -length % size) for length in deviations.shape], "symmetric")
    blocks = padded.reshape(-1, size, padded.shape[1] // size, size).swapaxes(1, 2)
    return np.asarray(np.sort(blocks.reshape(*blocks.shape[:2], -1))[..., size**2 // 2])
