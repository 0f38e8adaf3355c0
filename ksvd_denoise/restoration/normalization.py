"""Conversion between an image's own units and those of the stages, where typical noise is 1."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ksvd_denoise.arrays.channels import get_value_range
from ksvd_denoise.arrays.filters import interpolate_missing
from ksvd_denoise.arrays.types import BoolArray, Float64Array, FloatArray, Shape2D
from ksvd_denoise.noise.clipping import correct_clipping_bias
from ksvd_denoise.noise.constant_regions import find_constant_regions
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.noise.variance import compute_variance_map
from ksvd_denoise.restoration.saturation import limit_variance_near_saturation
from ksvd_denoise.stages.base import StageInput, pad_for_stages

# In standard deviations of the noise. Float32 cannot resolve the noise on larger values, so they
# are passed through unchanged.
MAX_SIGNAL = 1e7


@dataclass(frozen=True, eq=False)
class NormalizedStack:
    """A stack as `(original - offsets) / scale`, and what is needed to convert a result back."""

    values: FloatArray  # float32, with missing values interpolated
    offsets: Float64Array  # The median of each channel
    scale: float
    model: NoiseModel
    strength: float
    constant_mask: BoolArray  # Regions without noise
    fixed_mask: BoolArray  # Values that must not change: missing, too large, or without noise
    value_ranges: list[tuple[float, float]]  # Of each channel, in the original units

    @classmethod
    def from_values(cls, values: Float64Array, model: NoiseModel, strength: float = 1.0) -> Self:
        """Normalize a stack that has NaN for missing values.

        The scale is the model's sigma times `strength` or, without noise, half the value range.
        """
        channels = values.swapaxes(0, 1)
        value_ranges = [get_value_range(channel) for channel in channels]
        strength = min(strength, MAX_SIGNAL)
        scale = model.sigma * strength
        if not model.sigma:
            scale = max(high / 2 - low / 2 for low, high in value_ranges) or 1
        # Float32 resolves the noise best around zero.
        offsets = np.array([_estimate_median(channel) for channel in channels])
        with np.errstate(over="ignore"):
            scaled = ((values - offsets[:, None, None]) / scale).astype(np.float32)
        unusable_mask = ~(abs(scaled) < MAX_SIGNAL)
        constant_mask = find_constant_regions(scaled)
        # A blank row or column hides the scene, so the stages must not take it for an edge.
        blank_rows = constant_mask.all(axis=3, keepdims=True)
        blank_mask = blank_rows | constant_mask.all(axis=2, keepdims=True)
        blank_mask &= ~constant_mask.all(axis=(2, 3), keepdims=True)
        return cls(
            interpolate_missing(scaled, unusable_mask | blank_mask),
            offsets,
            scale,
            model,
            strength,
            constant_mask,
            unusable_mask | constant_mask,
            value_ranges,
        )

    def build_stage_input(
        self,
        gains: Float64Array | None = None,
        origin: Shape2D = (0, 0),
        image_size: Shape2D | None = None,
        saturated_mask: BoolArray | None = None,
    ) -> StageInput:
        """Return the padded values with their noise variance and spectrum.

        The stack is the region at `origin` of an image of `image_size`, by default all of it.
        `gains`, of shape (n_planes, n_channels), scale the noise. Around the pixels in
        `saturated_mask`, the variance is bounded by that of the surroundings.
        """
        values = pad_for_stages(self.values)
        axes = zip(origin, values.shape[2:], image_size or self.values.shape[2:], strict=True)
        # The centres of the 2×2 blocks, from 0 to 1 over the image
        rows, columns = ((start + np.arange(1, length, 2)) / total for start, length, total in axes)

        def compute_variance(model: NoiseModel) -> FloatArray:
            """Return the variance map of `model`, scaled by the strength."""
            model = model.scale_noise(self.strength)
            return compute_variance_map(values, model, self.offsets, self.scale, (rows, columns))

        variance = compute_variance(self.model)
        if saturated_mask is not None:
            limit_variance_near_saturation(variance, saturated_mask, self.model, compute_variance)
        if gains is not None:
            variance *= gains[..., None, None] ** 2
        return StageInput(
            values,
            variance,
            self.model.spectrum.astype(np.float32).clip(1e-2),
            origin=origin,
            constant_mask=pad_for_stages(self.constant_mask) if self.constant_mask.any() else None,
            value_range=float(np.ptp(self.model.levels[0])) / self.scale,
        )

    def denormalize(self, normalized: FloatArray) -> Float64Array:
        """Return a normalized, possibly padded, stack in the original units and size."""
        height, width = self.values.shape[2:]
        values = np.multiply(normalized[..., :height, :width], self.scale, dtype=np.float64)
        values += self.offsets[:, None, None]
        return values

    def denormalize_estimate(self, estimate: FloatArray) -> Float64Array:
        """Return `denormalize(estimate)` without the bias that clipped noise gives a mean."""
        values = self.denormalize(estimate)
        for channel in np.flatnonzero(np.isfinite(self.model.limits).any(axis=1)):
            values[:, channel] = correct_clipping_bias(values[:, channel], self.model, int(channel))
        return values

    def clip_to_input_range(self, values: Float64Array) -> None:
        """Clip each channel of a denormalized stack, in place, to the range of the input."""
        for channel, value_range in zip(values.swapaxes(0, 1), self.value_ranges, strict=True):
            np.clip(channel, *value_range, out=channel)


def _estimate_median(channel: Float64Array) -> float:
    """Return the median of a subset of the finite values of `channel`, or 0 if there are none."""
    for values in channel[:, ::8, ::8], channel:
        if (finite := values[np.isfinite(values)]).size:
            return float(np.median(finite))
    return 0.0
