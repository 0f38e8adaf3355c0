"""The K-SVD estimate: code each patch with OMP, reconstruct it, and average the patches.

If values are missing, atoms are fitted to the valid ones only (Mairal et al., 2008).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ksvd_denoise.arrays.colour import convert_to_opponent, convert_to_rgb
from ksvd_denoise.arrays.types import BoolArray, FloatArray, IntArray, Shape2D, Shape3D
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.noise.bands import BAND_FRACTIONS
from ksvd_denoise.patches.coding import (
    PatchSignals,
    average_approximations,
    code_patches,
    extract_signals,
)
from ksvd_denoise.patches.extraction import (
    extract_padded_patches,
)
from ksvd_denoise.sparse.atoms import PackedAtoms, pack_atoms
from ksvd_denoise.stages.base import Estimate, StageInput

# Masked coding tolerates at least this RMS error per valid value, in units of the image's contrast.
MIN_MASKED_ERROR = 0.2


@dataclass(frozen=True)
class CodingSpace:
    """A `StageInput` converted to the channels in which its patches are coded.

    Denoising uses opponent channels, scaled to equal noise at the frequencies of patch detail.
    Masked coding stays in RGB, because the mask applies to those channels. For a grey dictionary,
    each channel becomes a separate plane.

    Attributes
    ----------
    stage_input : StageInput
        The unconverted input.
    image : array of shape (n_planes, n_channels, height, width)
        The converted values, with the dictionary's number of channels.
    fit_mask : array shaped like `image`, or None
        `stage_input.fit_mask` as float32.
    patch_shape : tuple of int
        (1, height, width).
    """

    stage_input: StageInput
    image: FloatArray
    fit_mask: FloatArray | None
    patch_shape: Shape3D

    @classmethod
    def from_input(
        cls, stage_input: StageInput, n_channels: int, patch_shape: Shape2D
    ) -> CodingSpace:
        """Convert `stage_input` for a dictionary with the given `n_channels` and `patch_shape`."""
        values, fit_mask = stage_input.values, None
        shape = -1, n_channels, *values.shape[2:]
        if stage_input.fit_mask is None:
            values = convert_to_opponent(values) / stage_input.patch_scale_sigma[:, None, None]
        else:
            fit_mask = stage_input.fit_mask.astype(np.float32).reshape(shape)
        image = np.ascontiguousarray(values).reshape(shape)
        return cls(stage_input, image, fit_mask, (1, *patch_shape))

    def resize_patches(self, patch_shape: Shape2D) -> CodingSpace:
        """Return this space for patches of another (height, width)."""
        return replace(self, patch_shape=(1, *patch_shape))

    @property
    def noise_power(self) -> float:
        """The noise's actual variance over `PatchSignals.variances`, which is 1 if it is white."""
        spectrum, sigmas = self.stage_input.spectrum, self.stage_input.patch_scale_sigma
        return float(np.mean(spectrum**2 @ BAND_FRACTIONS / sigmas**2))

    def has_detail(self, signals: PatchSignals) -> BoolArray:
        """Return whether each of `signals` exceeds its tolerance, and so needs an atom."""
        return np.asarray(np.vecdot(signals.details, signals.details) > signals.tolerances)

    def convert_to_input_space(self, image: FloatArray) -> FloatArray:
        """Return `image`, which is in this space, in the shape and channels of the input."""
        image = image.reshape(self.stage_input.values.shape)
        if self.fit_mask is not None:
            return image
        return convert_to_rgb(image * self.stage_input.patch_scale_sigma[:, None, None])

    def extract_signals(self, corners: IntArray, tolerance_margin: float) -> PatchSignals:
        """Return the patches at `corners`, shape (n_patches, 3), with their tolerances.

        `tolerance_margin` applies only without a mask; see `patches.coding.extract_signals`.
        """
        planes_per_input_plane = self.stage_input.values.shape[1] // self.image.shape[1]
        input_corners = corners // (planes_per_input_plane, 1, 1)
        variances = self.stage_input.get_patch_variances(input_corners, self.patch_shape)
        signals = extract_signals(
            self.image, corners, self.patch_shape, variances, tolerance_margin
        )
        if self.fit_mask is None:
            return signals
        valid_masks = extract_padded_patches(self.fit_mask, corners, self.patch_shape)
        np.multiply(signals.details, valid_masks, out=signals.details)
        tolerances = (MIN_MASKED_ERROR**2 + variances) * np.einsum("ij->i", valid_masks)
        return signals._replace(valid_masks=valid_masks, tolerances=tolerances)

    def average_approximations(
        self, approximate_patches: Callable[[IntArray], tuple[FloatArray, FloatArray]], stride: int
    ) -> FloatArray:
        """Return `patches.coding.average_approximations` of this image, in the input's space."""
        offset = self.stage_input.get_grid_offset()
        image = average_approximations(
            approximate_patches, self.image.shape, self.patch_shape, stride, offset
        )
        return self.convert_to_input_space(image)


def convert_gain_to_margin(error_gain: float, length: int) -> float:
    """Return the `tolerance_margin` for which the tolerance is `length * (error_gain * σ)²`."""
    return (error_gain**2 - 1) * math.sqrt(length / 2)


def get_rgb_atoms(dictionary: Dictionary) -> FloatArray:
    """Return the atoms of `dictionary` as rows of grey or RGB values."""
    return convert_to_rgb(dictionary.patches).reshape(dictionary.atoms.shape)


@lru_cache(4)
def pack_dictionary(dictionary: Dictionary, is_masked: bool) -> PackedAtoms:
    """Return the atoms in the channels of `CodingSpace`, packed for `run_pursuit`."""
    if not is_masked:
        return pack_atoms(dictionary.atoms)
    # The patch means include interpolated values. A constant atom per channel can correct them.
    n_pixels = math.prod(dictionary.patch_shape)
    identity = np.eye(dictionary.n_channels, dtype=np.float32)
    constant_atoms = identity.repeat(n_pixels, axis=1) / n_pixels**0.5
    return pack_atoms(np.concatenate([get_rgb_atoms(dictionary), constant_atoms]))


@dataclass(frozen=True)
class SparseCodingStage:
    """Approximate each patch of the input by atoms, until its residual is at the noise level.

    Attributes
    ----------
    dictionary : Dictionary
        The atoms.
    stride : int
        Distance between patches, in pixels.
    tolerance_margin : float
        See `CodingSpace.extract_signals`.
    max_atoms : int, optional
        Maximum number of atoms per patch.
    sparsity_weight : float
        A patch of `n` atoms has the weight `1 / (1 + sparsity_weight * n)` in the average, because
        fewer atoms pass less noise.
    input_weight : float
        The input has the weight `input_weight * StageInput.value_range` in the average.
    """

    dictionary: Dictionary
    stride: int
    tolerance_margin: float = 0.0
    max_atoms: int | None = None
    sparsity_weight: float = 1.0
    input_weight: float = 0.0

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return the average of the coded patches, which does not depend on `estimate`."""
        dictionary = self.dictionary
        space = CodingSpace.from_input(stage_input, dictionary.n_channels, dictionary.patch_shape)
        atoms = pack_dictionary(dictionary, space.fit_mask is not None)

        def approximate_patches(corners: IntArray) -> tuple[FloatArray, FloatArray]:
            """Return the estimate and the weight of each patch at `corners`."""
            signals = space.extract_signals(corners, self.tolerance_margin)
            coded = code_patches(signals, atoms, self.max_atoms)
            return coded.patches, 1 / (1 + self.sparsity_weight * coded.counts)

        image = space.average_approximations(approximate_patches, self.stride)
        if weight := self.input_weight * stage_input.value_range:
            n_pixels = math.prod(space.patch_shape)
            image += weight / (weight + n_pixels) * (stage_input.values - image)
        return estimate.push_image(stage_input.restore_valid_values(image))
