"""Detect noise-free regions of equal pixels: letterbox bars, borders, masks and saturation."""

import math

import numpy as np

from ksvd_denoise.arrays.filters import compute_local_mean, pad_image
from ksvd_denoise.arrays.types import BoolArray, FloatArray

MIN_AREA = 48  # In pixels
# A region is constant if noise alone would make its pixels equal about once in a billion times.
LOG_FALSE_POSITIVE_RATE = -21
# If neighbours are equal by chance more often than this, a region of MIN_AREA is not significant.
MAX_TIE_PROBABILITY = math.exp(LOG_FALSE_POSITIVE_RATE / MIN_AREA)
DARK_AREA_FACTOR = 32  # The darkest parts of an image may receive this many times fewer photons.
BLACK_QUANTILE = 0.02  # Up to this fraction of the pixels may be dead, below the black level.
N_LEVELS = 4  # Sparse photon counts are detected in windows of about 2 ** N_LEVELS pixels.

_Y_AXIS, _X_AXIS = 2, 3


def find_constant_regions(stack: FloatArray) -> BoolArray:
    """Return a mask of the pixels that belong to a constant square, row or column segment.

    `stack` has shape (n_planes, n_channels, height, width). The mask has one channel.
    """
    empty_mask = np.zeros(stack[:, :1].shape, bool)
    # A tie is a pair of adjacent pixels that are equal in all channels.
    x_ties = (stack[..., 1:] == stack[..., :-1]).all(axis=1, keepdims=True)
    y_ties = (stack[..., 1:, :] == stack[..., :-1, :]).all(axis=1, keepdims=True)
    # Every shape of MIN_AREA pixels contains a run of 6 ties.
    if not (_find_runs(x_ties, 6, _X_AXIS).any() or _find_runs(y_ties, 6, _Y_AXIS).any()):
        return empty_mask

    def find_regions(min_area: int) -> BoolArray:
        """Return a mask of the constant squares and segments of at least `min_area` pixels."""
        size = math.isqrt(min_area - 1) + 1
        square_starts = _find_runs(_find_runs(x_ties, size - 1, _X_AXIS), size, _Y_AXIS)
        square_starts &= _find_runs(y_ties, size - 1, _Y_AXIS)[..., : square_starts.shape[3]]
        mask = empty_mask.copy()
        for starts, height, width in [
            (square_starts, size, size),
            (_find_runs(x_ties, min_area - 1, _X_AXIS), 1, min_area),
            (_find_runs(y_ties, min_area - 1, _Y_AXIS), min_area, 1),
        ]:
            if starts.any():
                mask |= _expand_runs(_expand_runs(starts, height, _Y_AXIS), width, _X_AXIS)
        return mask

    constant_mask = find_regions(MIN_AREA)
    exterior_pairs = ~constant_mask[..., 1:] | ~constant_mask[..., :-1]
    if not (constant_mask.any() and exterior_pairs.any()):
        return constant_mask

    # At low photon counts, black pixels tie by chance, so the minimum area is larger there.
    black_mask = _find_black_pixels(stack)
    ambiguous_mask = constant_mask & black_mask
    if ambiguous_mask.any():
        ambiguous_mask &= _find_sparse_counts(black_mask)
    if not ambiguous_mask.any():
        return constant_mask
    tie_rate = np.count_nonzero(x_ties & exterior_pairs) / np.count_nonzero(exterior_pairs)
    tie_probability = min(max(tie_rate, MAX_TIE_PROBABILITY), 0.999)
    area = math.ceil(LOG_FALSE_POSITIVE_RATE / math.log(tie_probability))
    return np.where(ambiguous_mask, find_regions(DARK_AREA_FACTOR * area), constant_mask)


def _find_black_pixels(stack: FloatArray) -> BoolArray:
    """Return a mask of the pixels that are at or below the black level in all channels."""
    sample = stack[..., ::3, ::3]
    sample = np.where(np.isnan(sample), np.inf, sample)
    black_levels = np.quantile(sample, BLACK_QUANTILE, axis=(2, 3), keepdims=True, method="lower")
    return np.asarray((stack <= black_levels).all(axis=1, keepdims=True))


def _find_sparse_counts(black_mask: BoolArray) -> BoolArray:
    """Return a mask of the areas in which most non-black pixels are isolated."""
    padded = pad_image(black_mask, (1, 1), (1, 1), "reflect").astype(np.float32)
    black_fraction = (
        (  # Of each pixel's four neighbours
            padded[..., 2:, 1:-1]
            + padded[..., :-2, 1:-1]
            + padded[..., 1:-1, 2:]
            + padded[..., 1:-1, :-2]
        )
        / 4
    )
    # A pixel with at most one black neighbour is inside a bright area or at its edge: ignore it.
    is_counted = ~black_mask & (black_fraction > 0.25)
    scores = is_counted * (black_fraction - np.float32(MAX_TIE_PROBABILITY))
    return compute_local_mean(scores, N_LEVELS) > 0


def _slice_axis(mask: BoolArray, start: int, stop: int | None, axis: int) -> BoolArray:
    """Return the view `start:stop` of `mask` along `axis`."""
    return mask[(slice(None),) * axis + (slice(start, stop),)]


def _find_runs(mask: BoolArray, length: int, axis: int) -> BoolArray:
    """Return where `length` consecutive true values start; `axis` shrinks by `length - 1`."""
    run_length = 1
    while run_length < length:
        step = min(run_length, length - run_length)
        mask = _slice_axis(mask, step, None, axis) & _slice_axis(mask, 0, -step, axis)
        run_length += step
    return mask.copy()


def _expand_runs(starts: BoolArray, length: int, axis: int) -> BoolArray:
    """Return the mask that runs of `length` from `starts` cover; `axis` grows by `length - 1`."""
    padding = [(0, 0)] * starts.ndim
    padding[axis] = length - 1, length - 1
    return ~_find_runs(~np.pad(starts, padding), length, axis)
