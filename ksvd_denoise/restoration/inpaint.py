"""`inpaint`, and inpainting as an `Operation`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ksvd_denoise.arrays.axes import validate_image, view_as_volume
from ksvd_denoise.arrays.channels import can_be_colour
from ksvd_denoise.arrays.dtypes import promote_to_float
from ksvd_denoise.arrays.nodata import add_mask
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import BoolArray
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.errors import InputError
from ksvd_denoise.options import DEFAULT_NEIGHBOURS, DenoiseOptions, DictionaryLike, Mode
from ksvd_denoise.progress import Progress, ignore_progress, scale_progress, split_progress
from ksvd_denoise.restoration.denoise_operation import denoise_slab
from ksvd_denoise.restoration.dictionary_lookup import resolve_dictionary
from ksvd_denoise.restoration.hole_filling import HoleFiller, select_widest_range
from ksvd_denoise.restoration.tiling import ArrayWriter, Slab, VolumeTask, process_volumes

_FILL_FRACTION = 0.8  # Of the progress bar, if denoising follows


def inpaint(
    image: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    channel_axis: int | None = None,
    sigma: float | None = None,
    dictionary: DictionaryLike = "natural",
    mode: Mode | None = None,
    neighbours: int = DEFAULT_NEIGHBOURS,
    progress: Progress = ignore_progress,
) -> NDArray[Any]:
    """Fill in the missing pixels of an image.

    Parameters
    ----------
    image : array
        An image or a stack, as for `denoise`. Masked, NaN and infinite values are missing.
    mask : array, optional
        Non-zero where further pixels are missing. Its shape is (height, width), or that of `image`
        with or without the channel axis.
    channel_axis : int, optional
        The axis of the channels. By default the image has one channel and no such axis.
    sigma : float, optional
        Also remove white noise of this standard deviation, in the image's own units. By default
        the valid pixels are unchanged.
    dictionary : Dictionary, path or {"natural", "dct"}
        The atoms that patches are coded with.
    mode : {"fixed", "tune", "learn"}, optional
        Use the dictionary as it is (the default), or run masked K-SVD on the valid pixels.
    neighbours : int
        The number of planes on each side, from 0 to 16, that a plane's holes are also filled from.
    progress : callable, optional
        Called with the fraction of the work that is done.

    Returns
    -------
    array
        Of the same shape, dtype and units.

    Examples
    --------
    >>> image = np.full((16, 16), 7.0)
    >>> image[4, 4] = np.nan
    >>> float(inpaint(image)[4, 4].round(3))
    7.0
    """
    options = DenoiseOptions(sigma=sigma, dictionary=dictionary, mode=mode, neighbours=neighbours)
    array = validate_image(image, channel_axis)
    view = view_as_volume(array, channel_axis)
    if mask is not None:
        view = add_mask(view, _align_mask(np.asarray(mask, bool), array.shape, channel_axis))
    volume = Volume.from_array(view, 2)
    result = np.empty_like(np.ma.getdata(array))
    writer = ArrayWriter.from_image(result, channel_axis)
    process_volumes([VolumeTask(volume, InpaintOperation.fit(volume, options), writer)], progress)
    return result


def _align_mask(mask: BoolArray, shape: tuple[int, ...], channel_axis: int | None) -> BoolArray:
    """Return a view of `mask` that broadcasts to the volume of an image of this `shape`."""
    if mask.shape == shape:
        return view_as_volume(mask, channel_axis)
    pixel_shape = shape if channel_axis is None else tuple(np.delete(shape, channel_axis).tolist())
    if mask.shape not in (pixel_shape, pixel_shape[-2:]):
        raise InputError(f"mask has shape {mask.shape}, expected {pixel_shape[-2:]} or the image's")
    return view_as_volume(mask, None)


@dataclass(frozen=True, eq=False)
class InpaintOperation:
    """Fills the missing values of a volume, and then denoises it if `options.sigma` is set."""

    options: DenoiseOptions
    dictionary: Dictionary
    is_colour: bool
    grid_shape: tuple[int, ...]  # The volume's numbers of times and slices

    @classmethod
    def fit(cls, volume: Volume, options: DenoiseOptions) -> Self:
        """Decide whether the channels of `volume` are one colour image, and choose the atoms."""
        is_colour = volume.n_channels == 3 and can_be_colour(
            select_widest_range(volume.read_sample_planes()).read_sample()[0]
        )
        dictionary = resolve_dictionary(options.dictionary, 3 if is_colour else 1)
        return cls(options, dictionary, is_colour, volume.shape[:2])

    @property
    def neighbours(self) -> int:
        """The maximum number of planes on each side that a plane is filled from."""
        return self.options.neighbours

    def process_slab(
        self, stack: Stack, slab: Slab, output: NDArray[Any], progress: Progress
    ) -> None:
        """Fill `output` with the inpainted output planes of `stack`."""
        self._check_has_valid_values(stack, slab)
        if not self.options.sigma:
            self._fill_planes(stack, slab, slab.planes.inner, output, progress)
            return
        filled = np.empty(stack.source.shape, promote_to_float(output.dtype))
        self._fill_planes(
            stack, slab, slice(None), filled, scale_progress(progress, 0, _FILL_FRACTION)
        )
        options = replace(self.options, dictionary=self.dictionary, mode=None)
        denoise_slab(filled, slab, options, output, scale_progress(progress, _FILL_FRACTION, 1))

    def _fill_planes(
        self, stack: Stack, slab: Slab, planes: slice, output: NDArray[Any], progress: Progress
    ) -> None:
        """Copy these `planes` of `stack` to `output` with their holes filled, group by group."""
        group_size = 3 if self.is_colour else 1
        groups = [
            slice(start, start + group_size) for start in range(0, stack.n_channels, group_size)
        ]
        mode, sigma = self.options.mode or "fixed", self.options.sigma or 0.0
        for group, group_progress in split_progress(groups, progress):
            filler = HoleFiller.fit(
                stack[:, group], self.dictionary, mode, sigma, slab.relation.radius
            )
            filler.fill_stack(stack[:, group], planes, output[:, group], group_progress)

    def _check_has_valid_values(self, stack: Stack, slab: Slab) -> None:
        """Raise `InputError` if every value of a channel of some plane is missing."""
        if stack.mask is not None and (is_empty := stack.mask.all(axis=(2, 3)).any(axis=1)).any():
            plane_numbers = np.arange(1, np.prod(self.grid_shape) + 1).reshape(self.grid_shape)
            location = (
                f" in plane {plane_numbers[slab.input_index][is_empty][0]}"
                if plane_numbers.size > 1
                else ""
            )
            raise InputError(f"every pixel is missing{location}, expected at least one valid pixel")
