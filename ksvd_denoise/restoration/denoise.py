"""The public interface for denoising arrays: `denoise` and `Denoiser`."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ksvd_denoise.arrays.axes import allocate_result, crop_image, validate_image
from ksvd_denoise.arrays.channels import get_value_range
from ksvd_denoise.arrays.dtypes import resolve_dtype
from ksvd_denoise.arrays.nodata import (
    MissingValues,
    add_mask,
    can_represent,
    find_missing,
    restore_missing,
)
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.errors import InputError
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.options import (
    DEFAULT_NEIGHBOURS,
    Channels,
    Crop,
    DenoiseOptions,
    DictionaryLike,
    HotPixels,
    Mode,
    PresetName,
    RegionsLike,
    StackAxis,
    parse_noise_regions,
)
from ksvd_denoise.progress import Progress, ignore_progress
from ksvd_denoise.restoration.denoise_operation import (
    DenoiseOperation,
    get_fill_policy,
    split_fit_progress,
)
from ksvd_denoise.restoration.dictionary_selection import DictionaryChoice
from ksvd_denoise.restoration.tiling import ArrayWriter, VolumeTask, plan_slabs, process_volumes
from ksvd_denoise.validation import check_optional_number

# Converting between 0 to 1, 8 bits and 16 bits changes the value range by a factor of 255 or more.
MAX_RANGE_RATIO = 100


def denoise(
    image: ArrayLike,
    sigma: float | None = None,
    *,
    channel_axis: int | None = None,
    preset: PresetName = "standard",
    dictionary: DictionaryLike | None = None,
    mode: Mode | None = None,
    patch_size: int | None = None,
    atoms: int | None = None,
    iterations: int | None = None,
    seed: int | None = None,
    sparsity: int | None = None,
    error_gain: float | None = None,
    stride: int | None = None,
    strength: float = 1.0,
    noise: NoiseModel | None = None,
    noise_region: RegionsLike | None = None,
    colour_strength: float | None = None,
    keep_grain: float = 0.0,
    neighbours: int = DEFAULT_NEIGHBOURS,
    along: StackAxis | None = None,
    channels: Channels | None = None,
    hot_pixels: HotPixels = "auto",
    nodata: float | None = None,
    dtype: DTypeLike | None = None,
    crop: Sequence[int] | None = None,
    progress: Progress = ignore_progress,
) -> NDArray[Any]:
    """Remove the noise from an image.

    Parameters
    ----------
    image : (height, width), (planes, height, width) or (time, planes, height, width) array
        With one more axis if `channel_axis` is given. Of any integer or float dtype and any range.
        Masked, NaN and infinite values are ignored and returned unchanged.
    sigma : float, optional
        Standard deviation of white Gaussian noise, in the image's own units. By default the noise
        is estimated, with its dependence on position, intensity, channel and frequency.
    channel_axis : int, optional
        The axis of the channels. By default the image has one channel and no such axis. Required if
        the image has more than two axes and the last has length 4 or less.
    preset : {"fast", "standard", "best", "classic"}
        The trade-off between speed and quality. The first three refine the K-SVD estimate with
        small neural networks. "classic" is the algorithm of Elad and Aharon [1]_.
    dictionary : Dictionary, path or {"natural", "dct"}, optional
        The atoms that patches are coded with. By default they are the bundled "natural" atoms, or
        are learned from the image if a test shows that it repeats itself; "fast" never learns, and
        "classic" always does. Without `mode`, your own dictionary is used if it passes that test.
    mode : {"fixed", "tune", "learn"}, optional
        Skip the test, and use the dictionary as it is, refine it on this image, or learn a new one.
    patch_size, atoms : int, optional
        The height and width of a patch, from 2 to 32, and the number of atoms, up to 4,096, of a
        dictionary that is learned or of "dct". They default to those of a given `dictionary`.
    iterations, seed : int, optional
        The number of K-SVD iterations, and the seed for sampling patches, when learning or tuning.
    sparsity : int, optional
        The maximum number of atoms per patch.
    error_gain : float, optional
        OMP stops once a patch of `n` values has a squared error of `n * (error_gain * sigma)**2`.
    stride : int, optional
        The distance between patches in pixels. It is limited to the patch size.
    strength : float
        Above 1, denoise as if sigma were multiplied by this factor. Below 1, remove the fraction
        `strength ** 2` of the estimated noise.
    noise : NoiseModel, optional
        A model from `estimate_noise`, to use instead of an estimate from this image.
    noise_region : (left, top, width, height) or a sequence of them, optional
        Featureless regions of at least 16×16 pixels, in which the noise is measured instead.
        Everything in them beyond a smooth trend counts as noise.
    colour_strength : float, optional
        The factor for the chroma channels alone. It defaults to `strength`.
    keep_grain : float
        The fraction, from 0 to 1, of the removed luma noise that is added back.
    neighbours : int
        The number of planes on each side, from 0 to 16, that are denoised jointly with a plane.
    along : {"z", "t"}, optional
        Denoise jointly along the planes or along time. Either selects the only axis of a
        three-dimensional stack. By default the similarity of the planes decides the axis, and
        whether they are denoised jointly at all.
    channels : {"rgb", "separate"}, optional
        Whether three channels are one colour image or independent. By default this is estimated.
        Any other number of channels are independent.
    hot_pixels : {"auto", "keep", "remove"}
        "auto" removes impulses that are unlikely to be signal, except with `sigma` or the "classic"
        preset. "remove" removes every isolated point.
    nodata : float, optional
        A value that marks missing pixels. No valid pixel of the result has this value.
    dtype : dtype, optional
        The dtype of the result, by default that of `image`. Values are not rescaled.
    crop : (left, top, width, height), optional
        Return only this region, denoised as it would be in the whole image.
    progress : callable, optional
        Called with the fraction of the work that is done.

    Returns
    -------
    array
        By default of the same shape, dtype and units. It does not depend on the number of threads.

    Raises
    ------
    InputError
        If the image or an option is invalid.

    References
    ----------
    .. [1] M. Elad and M. Aharon, "Image denoising via sparse and redundant representations over
       learned dictionaries", IEEE Transactions on Image Processing 15(12), 2006.

    Examples
    --------
    >>> import numpy as np
    >>> noisy = np.random.default_rng(0).normal(100, 5, (64, 64))
    >>> bool(denoise(noisy).std() < 1)
    True
    """
    options = DenoiseOptions(
        sigma=sigma,
        noise=noise,
        noise_region=parse_noise_regions(noise_region),
        preset=preset,
        dictionary=dictionary,
        mode=mode,
        patch_size=patch_size,
        atoms=atoms,
        iterations=iterations,
        seed=seed,
        sparsity=sparsity,
        error_gain=error_gain,
        stride=stride,
        strength=strength,
        colour_strength=colour_strength,
        keep_grain=keep_grain,
        neighbours=neighbours,
        along=along,
        channels=channels,
        hot_pixels=hot_pixels,
        dtype=dtype,
        crop=None if crop is None else Crop.from_sequence(crop),
    )
    array = validate_image(image, channel_axis)
    missing = _find_nodata(array, nodata, resolve_dtype(dtype, array.dtype))
    masked = add_mask(array, missing.mask) if missing else array
    result = _allocate_output(masked, channel_axis, options)

    fit_progress, run_progress = split_fit_progress(options, progress)
    volume = Volume.from_array(masked, channel_axis, get_fill_policy(options))
    operation = DenoiseOperation.fit(volume.read_sample_planes(), options, fit_progress)
    writer = ArrayWriter.from_image(result, channel_axis)
    slabs = plan_slabs(volume, operation.neighbours, along)
    process_volumes([VolumeTask(volume, operation, writer, slabs)], run_progress)

    values = np.ma.getdata(result)
    if missing:
        mask, source = (crop_image(part, channel_axis, options.crop) for part in missing[:2])
        values[...] = restore_missing(values, missing._replace(mask=mask, source=source))
    return result if isinstance(array, np.ma.MaskedArray) else values


@dataclass(frozen=True, eq=False)
class Denoiser:
    """A noise model and a dictionary to apply to any number of images. Create one with `fit`.

    Attributes
    ----------
    noise : NoiseModel
        The estimated or given noise.
    dictionary : Dictionary
        The atoms, after any adaptation to the images.
    options : DenoiseOptions
        The options that `fit` received.
    channel_axis : int or None
        The axis of the channels in every image.
    dtypes : frozenset of dtype
        Those of the images that `fit` received.
    """

    noise: NoiseModel
    dictionary: Dictionary
    options: DenoiseOptions
    channel_axis: int | None
    dtypes: frozenset[np.dtype[Any]] = frozenset()

    @classmethod
    def fit(
        cls,
        images: Iterable[ArrayLike],
        sigma: float | None = None,
        *,
        channel_axis: int | None = None,
        progress: Progress = ignore_progress,
        **options: Any,
    ) -> Self:
        """Estimate the noise and prepare the dictionary once, for a series of images.

        Parameters
        ----------
        images : iterable of arrays
            Images or stacks that have the same noise and the same number of channels.
        sigma : float, optional
            Standard deviation of white Gaussian noise. By default the noise is estimated.
        channel_axis : int, optional
            The axis of the channels, in these images and in those passed to `apply`.
        progress : callable, optional
            Called with the fraction of the work that is done.
        **options
            The other options of `denoise`, except `nodata`. Use masked arrays for missing values.

        Returns
        -------
        Denoiser
        """
        validated = DenoiseOptions(sigma=sigma, **options)
        if isinstance(images, np.ndarray) and images.ndim == 2 + (channel_axis is not None):
            raise InputError(
                f"images must be a sequence, got one image of shape {images.shape}; pass a list"
            )
        planes: list[Stack] = []
        for image in images:
            volume = Volume.from_array(image, channel_axis, get_fill_policy(validated))
            # Copied, because an iterator may yield every frame in one buffer.
            planes += map(copy.deepcopy, volume.read_sample_planes())
        if not planes:
            raise InputError("images is empty, expected at least one image")
        if len(counts := sorted({plane.n_channels for plane in planes})) > 1:
            raise InputError(f"images must have the same number of channels, got {counts}")
        operation = DenoiseOperation.fit(planes, validated, progress)
        dtypes = frozenset(plane.values.dtype for plane in planes)
        return cls(operation.noise, operation.dictionary, validated, channel_axis, dtypes)

    def apply(
        self,
        image: ArrayLike,
        *,
        dtype: DTypeLike | None = None,
        crop: Sequence[int] | None = None,
        progress: Progress = ignore_progress,
    ) -> NDArray[Any]:
        """Return a denoised copy of `image`.

        Parameters
        ----------
        image : array
            An image or a stack in the units of those passed to `fit`.
        dtype : dtype, optional
            The dtype of the result, by default that of `image`. Values are not rescaled.
        crop : (left, top, width, height), optional
            Return only this region, denoised as it would be in the whole image.
        progress : callable, optional
            Called with the fraction of the work that is done.

        Returns
        -------
        array
            By default of the same shape, dtype and units.
        """
        overrides: dict[str, Any] = {"dtype": dtype, "crop": crop}
        options = replace(self.options, **{k: v for k, v in overrides.items() if v is not None})
        array = validate_image(image, self.channel_axis)
        result = _allocate_output(array, self.channel_axis, options)
        volume = Volume.from_array(array, self.channel_axis, get_fill_policy(options))
        if array.dtype not in self.dtypes:
            _check_same_units(volume, self.noise)
        operation = DenoiseOperation(self.noise, DictionaryChoice(self.dictionary), options)
        writer = ArrayWriter.from_image(result, self.channel_axis)
        slabs = plan_slabs(volume, operation.neighbours, options.along)
        process_volumes([VolumeTask(volume, operation, writer, slabs)], progress)
        return result


def _check_same_units(volume: Volume, noise: NoiseModel) -> None:
    """Raise `InputError` if the values of `volume` are on another scale than those of `noise`."""
    samples = [plane.read_sample() for plane in volume.read_sample_planes()]
    low, high = get_value_range(np.concatenate(samples))
    fitted_low, fitted_high = noise.levels.min(), noise.levels.max()
    is_narrower_than_noise = 0 < high - low < noise.sigmas.min()
    if is_narrower_than_noise or high - low > MAX_RANGE_RATIO * (fitted_high - fitted_low) > 0:
        raise InputError(
            f"image has another dtype and values from {low:.4g} to {high:.4g}, but the denoiser was"
            f" fitted to {fitted_low:.4g} to {fitted_high:.4g}; convert it to those units"
        )


def _allocate_output(
    array: NDArray[Any], channel_axis: int | None, options: DenoiseOptions
) -> NDArray[Any]:
    """Return the uninitialized result for `array`, with the crop and dtype of `options`."""
    template = crop_image(array, channel_axis, options.crop)
    return allocate_result(template, resolve_dtype(options.dtype, array.dtype))


def _find_nodata(
    array: NDArray[Any], nodata: float | None, output_dtype: np.dtype[Any]
) -> MissingValues | None:
    """Return the values of `array` that equal `nodata`, which `output_dtype` must represent."""
    check_optional_number("nodata", nodata)
    if nodata is None or not can_represent(array.dtype, nodata):
        return None
    missing = find_missing(np.ma.getdata(array), [nodata], None)
    if can_represent(output_dtype, nodata):
        return missing
    if missing and missing.mask.any():
        raise InputError(f"dtype={output_dtype.name} cannot represent nodata={nodata:g}")
    return None
