"""The stage that filters groups of similar patches jointly, within one plane or across several."""

import json
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import numpy as np

from ksvd_denoise.arrays.colour import convert_to_opponent, convert_to_rgb
from ksvd_denoise.arrays.filters import blur_binomial
from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.data import DATA_DIRECTORY
from ksvd_denoise.patches.block_matching import MatchingGeometry, match_patches
from ksvd_denoise.stages.base import Estimate, Matches, StageInput
from ksvd_denoise.stages.group_filter import filter_groups
from ksvd_denoise.stages.noise_correlation import (
    compute_variance_similarity,
    estimate_noise_independence,
)

PARAMETERS_PATH = DATA_DIRECTORY / "nonlocal_filter.json"


@dataclass(frozen=True)
class NonlocalFilterStage:
    """Apply `filter_groups` to the luma, and then to the chroma with that luma as a guide.

    A ridge is λ divided by the group size. `tools/fit_groups.py` fits the float attributes.

    Attributes
    ----------
    geometry : MatchingGeometry
        The parameters of block matching.
    index : int
        Index in its sequence of non-local stages. Each index shifts the grid of reference patches.
    feedback : float
        Fraction of the residual (input minus estimate) that is added to the image to be filtered.
    guide_feedback : float
        The same for the guide, which is the image that the filter is computed from.
    momentum : float
        Fraction of the previous stage's update that is applied again before filtering.
    ridge_slope : float
        Relative increase of `luma_ridge` and `chroma_ridge` per unit of variance within a group.
    luma_ridge, chroma_ridge : float
        Constant term of the ridge, in squared units of `StageInput.values`.
    luma_noise_ridge, chroma_noise_ridge : float
        Term of the ridge in units of the noise variance.
    luma_gain, chroma_gain : float
        Multiplier of the filter's update; above 1 it over-relaxes. A `chroma_gain` of 0 skips the
        chroma filter.
    chroma_blur, guide_blur : float
        Weight of a binomial blur of the chroma, in the image to be filtered and in the guide.
    luma_weight : float
        Weight of the filtered luma in the guide for the chroma.
    crosstalk : float
        With a `valid_mask`, the fraction of a valid value's residual that is added to the other
        channels of its pixel.
    """

    geometry: MatchingGeometry
    index: int
    feedback: float = 0.0
    guide_feedback: float = 0.0
    momentum: float = 0.0
    ridge_slope: float = 0.0
    luma_ridge: float = 0.0
    luma_noise_ridge: float = 1.0
    luma_gain: float = 1.0
    chroma_ridge: float = 0.0
    chroma_noise_ridge: float = 1.0
    chroma_gain: float = 0.0
    chroma_blur: float = 0.0
    guide_blur: float = 0.0
    luma_weight: float = 0.0
    crosstalk: float = 0.0

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return `estimate` filtered in the groups that block matching finds in it."""
        return self.apply_filter(stage_input, estimate, self.find_groups(stage_input, estimate))

    def find_groups(self, stage_input: StageInput, estimate: Estimate) -> list[IntArray]:
        """Return `match_patches` of `estimate`, or the last stage's if its geometry is equal."""
        geometry = self._get_geometry(stage_input)
        if estimate.matches and estimate.matches.geometry == geometry:
            return estimate.matches.groups
        image = estimate.image
        if stage_input.valid_mask is None:
            image = image.mean(axis=1, keepdims=True)
        offset = 2 * self.index + self.index // 2, 2 * self.index + 3 * (self.index // 2)
        return match_patches(image, geometry, stage_input.get_grid_offset(offset))

    def apply_filter(
        self, stage_input: StageInput, estimate: Estimate, groups: list[IntArray]
    ) -> Estimate:
        """Return `estimate` filtered in `groups`, which come from `find_groups`."""
        geometry = self._get_geometry(stage_input)
        result = self._filter_opponent_channels(stage_input, estimate, groups)
        if geometry.plane_radius and stage_input.valid_mask is None:
            # Noise that is correlated between planes would be kept as signal, and one ridge cannot
            # suit planes of unequal variance. Both reduce the update.
            weights = estimate_noise_independence(stage_input, estimate)
            weights = weights * compute_variance_similarity(stage_input)
            result = estimate.image + weights[:, None, None, None] ** 3 * (result - estimate.image)
        if self.crosstalk and stage_input.valid_mask is not None:
            residual = (stage_input.values - result) * stage_input.valid_mask
            result += self.crosstalk * residual.sum(axis=1, keepdims=True)
        result = stage_input.restore_valid_values(result)
        return estimate.push_image(result, Matches(geometry, groups))

    def _filter_opponent_channels(
        self, stage_input: StageInput, estimate: Estimate, groups: list[IntArray]
    ) -> FloatArray:
        """Return the grey or RGB image after filtering its luma and then its chroma."""
        patch_shape = self._get_geometry(stage_input).patch_shape
        noise_powers = stage_input.patch_scale_sigma**2

        def filter_channels(
            image: FloatArray, guide: FloatArray, ridge: float, noise_ridge: float
        ) -> FloatArray:
            """Return `filter_groups` of `image`, at `ridge + noise_ridge * noise variance`."""

            def compute_ridges(chunk: IntArray) -> FloatArray:
                """Return each group's ridge, from the noise variance of every eighth patch."""
                variances = stage_input.get_patch_variances(chunk[:, ::8], patch_shape)
                return np.asarray(ridge + noise_ridge * variances.mean(axis=1))

            slope = ridge * self.ridge_slope
            return filter_groups(
                image, guide, compute_ridges, groups, patch_shape, ridge_slope=slope
            )

        extrapolated = _interpolate_images(estimate.image, estimate.previous, -self.momentum)
        initial, noisy, guide = (
            convert_to_opponent(_interpolate_images(extrapolated, stage_input.values, fraction))
            for fraction in (0, self.feedback, self.guide_feedback)
        )
        noise_ridge = cast(float, self.luma_noise_ridge * noise_powers[0])
        luma = filter_channels(noisy[:, :1], guide[:, :1], self.luma_ridge, noise_ridge)

        chroma = initial[:, 1:]
        if chroma.size and self.chroma_gain:
            blur_delta = (
                blur_binomial(chroma) - chroma if self.chroma_blur or self.guide_blur else 0
            )
            noisy_channels = noisy[:, 1:] + self.chroma_blur * blur_delta, luma
            guide_channels = guide[:, 1:] + self.guide_blur * blur_delta, self.luma_weight * luma
            filtered = filter_channels(
                np.concatenate(noisy_channels, axis=1),
                np.concatenate(guide_channels, axis=1),
                self.chroma_ridge,
                cast(float, self.chroma_noise_ridge * noise_powers[1:].mean()),
            )
            chroma = _interpolate_images(chroma, filtered[:, :2], self.chroma_gain)
        luma = _interpolate_images(initial[:, :1], luma, self.luma_gain)
        return convert_to_rgb(np.concatenate([luma, chroma], axis=1))

    def _get_geometry(self, stage_input: StageInput) -> MatchingGeometry:
        """Return `geometry` with `patch_depth` limited to the number of planes."""
        patch_depth = min(self.geometry.patch_depth, len(stage_input.values))
        return replace(self.geometry, patch_depth=patch_depth)


def _interpolate_images(image: FloatArray, target: FloatArray, fraction: float) -> FloatArray:
    """Return `image + fraction * (target - image)`, without a copy if `fraction` is 0 or 1."""
    if fraction in (0, 1):
        return target if fraction else image
    result = target - image
    result *= np.float32(fraction)
    result += image
    return result


@cache
def load_nonlocal_stages(name: str, plane_radius: int = 0) -> tuple[NonlocalFilterStage, ...]:
    """Return the stages listed under `name` in `PARAMETERS_PATH`, searching `plane_radius` planes.

    Each entry holds attributes of a `NonlocalFilterStage`. Its "geometry" is the list of positional
    arguments of `MatchingGeometry`.
    """
    stages = []
    for index, parameters in enumerate(json.loads(PARAMETERS_PATH.read_bytes())[name]):
        geometry = replace(MatchingGeometry(*parameters.pop("geometry")), plane_radius=plane_radius)
        stages.append(NonlocalFilterStage(geometry, index, **parameters))
    return tuple(stages)
