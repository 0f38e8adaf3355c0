"""`Volume`: the input of every operation, whether it is an array or a part of a file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from ksvd_denoise.arrays.axes import validate_image, view_as_volume
from ksvd_denoise.arrays.nodata import Extremes, FillPolicy, build_mask, measure_extremes
from ksvd_denoise.arrays.stack import Stack, select_sample_indices
from ksvd_denoise.arrays.types import Shape2D
from ksvd_denoise.errors import InputError

MAX_CHANNELS = 64  # More than this nearly always means a wrong `channel_axis`.

# Selects a range of planes along depth at one time, or along time at one depth.
type SlabIndex = tuple[int, slice] | tuple[slice, int]


@dataclass(frozen=True, eq=False)
class Volume:
    """Planes along time and depth, which are read one slab at a time.

    Attributes
    ----------
    shape : (n_times, n_slices, n_channels, height, width)
    read_source : callable
        Returns the planes at a `SlabIndex` with shape (n_planes, n_channels, height, width), as a
        masked array if values are declared missing.
    fill_policy : {"none", "all", "except_dead_pixels"}
        Which undeclared fill values, such as -9999, are missing too.
    """

    shape: tuple[int, ...]
    read_source: Callable[[SlabIndex], NDArray[Any]]
    fill_policy: FillPolicy = "none"

    def __post_init__(self) -> None:
        if self.n_channels > MAX_CHANNELS:
            raise InputError(f"image has {self.n_channels} channels, the limit is {MAX_CHANNELS}")

    @classmethod
    def from_array(
        cls, image: ArrayLike, channel_axis: int | None, fill_policy: FillPolicy = "none"
    ) -> Self:
        """Validate `image` and return a volume whose slabs are views of it."""
        view = view_as_volume(validate_image(image, channel_axis), channel_axis)
        return cls(view.shape, view.__getitem__, fill_policy)

    @property
    def n_channels(self) -> int:
        """The number of channels."""
        return self.shape[2]

    @property
    def size(self) -> Shape2D:
        """The height and width of a plane."""
        return self.shape[3], self.shape[4]

    def read_slab(self, index: SlabIndex) -> Stack:
        """Return the planes at `index`, with the mask of their missing values."""
        source = self.read_source(index)
        mask = build_mask(source, self.fill_policy, lambda channel: self._sample_extremes[channel])
        return Stack(source, mask)

    def read_plane(self, time: int, depth: int) -> Stack:
        """Return one plane, with the mask of its missing values."""
        return self.read_slab((time, slice(depth, depth + 1)))

    def read_sample_planes(self) -> list[Stack]:
        """Return a few evenly spaced planes, to estimate noise and learn atoms from."""
        return [self.read_slab(index) for index in self._get_sample_indices()]

    def _get_sample_indices(self) -> list[SlabIndex]:
        """Return the index of each sample plane."""
        n_times, n_slices = self.shape[:2]
        indices = select_sample_indices(n_times * n_slices, self.size)
        coordinates = (divmod(index, n_slices) for index in indices)
        return [(time, slice(depth, depth + 1)) for time, depth in coordinates]

    @cached_property
    def _sample_extremes(self) -> list[Extremes]:
        """The extremes of each channel over the sample planes."""
        return measure_extremes([self.read_source(index) for index in self._get_sample_indices()])
