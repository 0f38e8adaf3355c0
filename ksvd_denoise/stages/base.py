"""The input and output types of a stage, and the loop that runs a list of stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.filters import pad_image
from ksvd_denoise.arrays.types import BoolArray, FloatArray, IntArray, Shape2D, Shape3D
from ksvd_denoise.noise.bands import PATCH_SCALE_BANDS
from ksvd_denoise.patches.block_matching import MatchingGeometry
from ksvd_denoise.progress import Progress, ignore_progress

MIN_IMAGE_SIZE = 32  # Fits any patch and the smallest search window.
SIZE_MULTIPLE = 8  # Gives each of the shrinkage network's scales a whole number of 2×2 blocks.


def pad_for_stages(image: NDArray[Any]) -> NDArray[Any]:
    """Return `image` padded at the bottom and right to a size that `StageInput` accepts.

    The padding is a reflection, which preserves a Bayer pattern.
    """
    extra_rows, extra_columns = (
        max(MIN_IMAGE_SIZE - size, -size % SIZE_MULTIPLE) for size in image.shape[-2:]
    )
    if not (extra_rows or extra_columns):
        return image
    return pad_image(image, (0, extra_rows), (0, extra_columns), "reflect")


@dataclass(frozen=True, eq=False)
class StageInput:
    """The normalized input image, its noise and its masks, which all stages of a run read.

    Attributes
    ----------
    values : float32 array of shape (n_planes, n_channels, height, width)
        The grey or RGB input, after `pad_for_stages`. Missing values are interpolated.
    variance : array of shape (n_planes, n_channels, height / 2, width / 2)
        Noise variance of each 2×2 block.
    spectrum : array of shape (n_channels, N_BANDS)
        Noise spectrum, as in `NoiseModel`.
    valid_mask : bool array shaped like `values`, optional
        True for measured values. If given, the stages keep those and estimate the others.
    fit_mask : bool array shaped like `values`, optional
        True for the values that atoms are fitted to. Given together with `valid_mask`.
    origin : tuple of int
        (row, column) of this tile in the whole image, so that all tiles use the same grids.
    constant_mask : bool array, optional
        True in constant regions, which have no noise and will keep their input values.
    value_range : float
        Maximum minus minimum of the whole image, in the units of `values`.
    """

    values: FloatArray
    variance: FloatArray
    spectrum: FloatArray
    valid_mask: BoolArray | None = None
    fit_mask: BoolArray | None = None
    origin: Shape2D = (0, 0)
    constant_mask: BoolArray | None = None
    value_range: float = 0.0

    def __post_init__(self) -> None:
        """Raise `ValueError` for a shape that would make the kernels go out of bounds."""
        n_planes, n_channels, height, width = shape = self.values.shape
        if pad_for_stages(self.values) is not self.values:
            raise ValueError(
                f"values has shape {shape}, expected a height and width of at least "
                f"{MIN_IMAGE_SIZE} that are multiples of {SIZE_MULTIPLE}"
            )
        variance_shape = n_planes, n_channels, height // 2, width // 2
        if self.variance.shape != variance_shape:
            raise ValueError(f"variance has shape {self.variance.shape}, expected {variance_shape}")
        if self.valid_mask is not None and self.valid_mask.shape != shape:
            raise ValueError(f"valid_mask has shape {self.valid_mask.shape}, expected {shape}")

    @cached_property
    def mean_variance(self) -> FloatArray:
        """`variance` averaged over the channels, shape (n_planes, height / 2, width / 2)."""
        return np.asarray(self.variance.mean(axis=1))

    @property
    def patch_scale_sigma(self) -> FloatArray:
        """For each opponent channel, the RMS of `spectrum` at the frequencies of patch detail."""
        return np.asarray(np.sqrt(np.mean(self.spectrum[:, PATCH_SCALE_BANDS] ** 2, axis=1)))

    def get_patch_variances(self, corners: IntArray, patch_shape: Shape3D) -> FloatArray:
        """Return `mean_variance` at the centre of each patch, for `corners` of shape (..., 3)."""
        rows, columns = ((corners[..., axis] + patch_shape[axis] // 2) // 2 for axis in (1, 2))
        return self.mean_variance[corners[..., 0], rows, columns]

    def get_grid_offset(self, image_offset: Shape2D = (0, 0)) -> Shape2D:
        """Return `image_offset`, a (row, column) in the whole image, relative to this tile."""
        return image_offset[0] - self.origin[0], image_offset[1] - self.origin[1]

    def restore_valid_values(self, image: FloatArray) -> FloatArray:
        """Return `image` with `values` copied in where `valid_mask` is given and true."""
        return image if self.valid_mask is None else np.where(self.valid_mask, self.values, image)

    def map_stacks(self, function: Callable[[NDArray[Any]], NDArray[Any]]) -> StageInput:
        """Return a copy with `function` applied to `values`, `variance` and each mask."""
        stacks: dict[str, Any] = {
            name: function(stack)
            for name in ("values", "variance", "valid_mask", "fit_mask", "constant_mask")
            if (stack := getattr(self, name)) is not None
        }
        return replace(self, **stacks)

    def select_planes(self, planes: slice) -> StageInput:
        """Return a view of the given `planes`."""
        return self.map_stacks(lambda stack: stack[planes])


class Matches(NamedTuple):
    """The `groups` that `match_patches` returned, and the `geometry` that it was given."""

    geometry: MatchingGeometry
    groups: list[IntArray]


class Fusion(NamedTuple):
    """The intermediate results of frame fusion that later stages use.

    Attributes
    ----------
    residual : array shaped like `StageInput.values`
        The input minus the fused planes: noise, and the transients that fusion removed.
    spectrum : array shaped like `StageInput.spectrum`
        The noise spectrum of `residual`.
    transients : array shaped like `residual`
        The denoised `residual`.
    variance_ratio : array of shape (n_planes, 1, height / 2, width / 2)
        Noise variance of the fused planes, divided by that of the input.
    image : array shaped like `residual`
        The denoised fused planes.
    """

    residual: FloatArray
    spectrum: FloatArray
    transients: FloatArray
    variance_ratio: FloatArray
    image: FloatArray


class SubjectCoding(NamedTuple):
    """The OMP estimate over a subject's dictionary, which the subject networks compare with.

    Attributes
    ----------
    image : array shaped like `StageInput.values`
        The average of the coded patches.
    conditioning : array of shape (n_planes, n_conditioning, height / 2, width / 2)
        How well the atoms fit around each 2×2 block; see `SubjectCodingStage`.
    """

    image: FloatArray
    conditioning: FloatArray


class Estimate(NamedTuple):
    """The state that one stage passes to the next.

    Attributes
    ----------
    image : float32 array shaped like `StageInput.values`
        The current estimate of the clean image.
    previous : float32 array shaped like `image`
        The estimate one stage earlier.
    matches : Matches, optional
        The last stage's patch groups, which the next reuses if its geometry is the same.
    fusion : Fusion, optional
        The results of the final pass of frame fusion, for all stages after it.
    coding : SubjectCoding, optional
        The result of a `SubjectCodingStage`, for all stages after it.
    """

    image: FloatArray
    previous: FloatArray
    matches: Matches | None = None
    fusion: Fusion | None = None
    coding: SubjectCoding | None = None

    def push_image(self, image: FloatArray, matches: Matches | None = None) -> Estimate:
        """Return the next estimate: `image`, with the current image as `previous`."""
        image = np.ascontiguousarray(image, np.float32)
        return self._replace(image=image, previous=self.image, matches=matches)

    def map_stacks(self, function: Callable[[FloatArray], FloatArray]) -> Estimate:
        """Return the inputs of a network, `image`, `previous` and `coding`, through `function`."""
        coding = self.coding and SubjectCoding(*map(function, self.coding))
        return Estimate(function(self.image), function(self.previous), coding=coding)

    def get_fusion(self) -> Fusion:
        """Return `fusion`, or raise `ValueError` if no stage has set it."""
        if self.fusion is None:
            raise ValueError("fusion is None, expected a FrameFusionStage with transient_stages")
        return self.fusion


type Stage = Callable[[StageInput, Estimate], Estimate]


def run_stages(
    stage_input: StageInput, stages: Sequence[Stage], progress: Progress = ignore_progress
) -> Estimate:
    """Apply `stages` in order, starting from `stage_input.values`, and return the last estimate.

    `progress` is called after each stage with the fraction of the stages that is complete.
    """
    _raise_mmap_threshold()
    estimate = Estimate(stage_input.values, stage_input.values)
    for n_completed, stage in enumerate(stages, start=1):
        estimate = stage(stage_input, estimate)
        progress(n_completed / len(stages))
    return estimate


@cache
def _raise_mmap_threshold() -> None:
    """Allocate and free a large buffer, so that glibc reuses smaller ones instead of remapping.

    That saves a fifth of the time on a small colour image. The buffer's pages are never touched.
    """
    np.empty(31 * 2**20, np.uint8)
