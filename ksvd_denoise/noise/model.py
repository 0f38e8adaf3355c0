"""The `NoiseModel` class and its JSON representation."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self, get_args

import numpy as np

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.arrays.types import BoolArray, Float64Array
from ksvd_denoise.errors import InputError
from ksvd_denoise.noise.bands import N_BANDS, PATCH_SCALE_BANDS
from ksvd_denoise.options import Channels
from ksvd_denoise.validation import check_choice, describe_value

# The tabulated levels, as fractions of the value range. They are densest near black, where photon
# noise changes fastest.
LEVEL_POSITIONS = np.linspace(0, 1, 65) ** 2
UNCLIPPED = -math.inf, math.inf


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """Noise as a function of position, intensity, channel and frequency, in the image's units.

    Get one from `estimate_noise` or `from_dict`, and pass it to `denoise` as `noise`. The standard
    deviation of a pixel is `sigmas` at its intensity, multiplied by `field` at its position.

    Attributes
    ----------
    levels : (n_channels, 65) array
        Non-decreasing intensities that span the value range of each channel.
    sigmas : (n_channels, 65) array
        The standard deviation of the noise at each of `levels`, before any clipping.
    channel_sigmas : (n_channels,) array
        The root mean square of the noise over the measured image. 0 for a noise-free channel.
    limits : (n_channels, 2) array
        The lower and upper values at which the noisy pixels were clipped; infinite if unclipped.
    field : (n_channels, n_rows, n_columns) array
        The factor on `sigmas`, sampled on a uniform grid that covers the image.
    spectrum : (n_channels, 8) array
        The noise amplitude relative to white noise: in six radial frequency bands from low to
        high, then in horizontal and in vertical stripes. If `is_colour`, the rows are the opponent
        channels: luma, red-blue and green-magenta.
    is_colour : bool
        Whether the channels are the red, green and blue of one image.
    gain : (n_channels,) array
        For photon noise, the factor in `variance = gain * (level - black_level)`; otherwise NaN.
    black_level : (n_channels,) array
        For photon noise, the level at which that variance is 0; otherwise NaN. One image cannot
        distinguish read noise from an offset, so read noise lowers `black_level`.
    has_impulses : bool
        Whether the image has so many hot, dead or stuck pixels that they are removed by default
        even if it has no other noise.
    has_static_texture : bool
        Whether the planes of a stack share fine detail that looks like noise in a single plane.
    """

    levels: Float64Array
    sigmas: Float64Array
    channel_sigmas: Float64Array
    limits: Float64Array
    field: Float64Array
    spectrum: Float64Array
    is_colour: bool
    gain: Float64Array
    black_level: Float64Array
    has_impulses: bool = False
    has_static_texture: bool = False

    @classmethod
    def from_sigma(
        cls, value_ranges: Float64Array, sigma: float, *, is_colour: bool = False
    ) -> Self:
        """Return a model of uniform, unclipped white noise.

        Parameters
        ----------
        value_ranges : (n_channels, 2) array
            The minimum and maximum of each channel.
        sigma : float
            The standard deviation of the noise in every channel.
        is_colour : bool
            Whether the channels are the red, green and blue of one image.

        Returns
        -------
        NoiseModel
        """
        ones = np.ones(len(value_ranges))
        minima, maxima = value_ranges[:, :1], value_ranges[:, 1:]
        levels = minima + LEVEL_POSITIONS * (maxima - minima)
        return cls(
            levels=levels,
            sigmas=np.full_like(levels, sigma),
            channel_sigmas=sigma * ones,
            limits=np.outer(ones, UNCLIPPED),
            field=ones[:, None, None],
            spectrum=np.ones((len(value_ranges), N_BANDS)),
            is_colour=is_colour,
            gain=np.nan * ones,
            black_level=np.nan * ones,
        )

    @classmethod
    def concatenate(cls, models: Sequence[Self]) -> Self:
        """Return one model whose channels are those of `models`, treated as unrelated.

        Parameters
        ----------
        models : sequence of NoiseModel
            Single-channel models, in channel order. Their `field` shapes must broadcast.

        Returns
        -------
        NoiseModel
            With `is_colour` false.
        """
        parts = {name: [getattr(model, name) for model in models] for name in _ARRAY_FIELDS}
        field_shape = np.broadcast_shapes(*(model.field.shape for model in models))
        parts["field"] = [np.broadcast_to(model.field, field_shape) for model in models]
        arrays: dict[str, Any] = {name: np.concatenate(parts[name]) for name in parts}
        has_static_texture = any(model.has_static_texture for model in models)
        return cls(**arrays, is_colour=False, has_static_texture=has_static_texture)

    def select_channels(self, channels: Sequence[int]) -> Self:
        """Return the model of one channel, or of all three channels of a colour image.

        Parameters
        ----------
        channels : sequence of int
            One channel index, or [0, 1, 2].

        Returns
        -------
        NoiseModel
            A single-channel model, or this model if `channels` has three elements.
        """
        if len(channels) == 3:
            return self
        separate = self.reinterpret_channels("separate")
        arrays = {name: getattr(separate, name)[list(channels)] for name in _ARRAY_FIELDS}
        return replace(separate, **arrays)

    def reinterpret_channels(self, channels: Channels) -> Self:
        """Return the same noise for three channels that are treated as RGB or as unrelated.

        Parameters
        ----------
        channels : {"rgb", "separate"}
            The interpretation of the channels in the result.

        Returns
        -------
        NoiseModel
            This model if it already has that interpretation, or does not have three channels.
            Otherwise a copy in which each row of `spectrum` is the root mean square of all rows.
        """
        check_choice("channels", channels, get_args(Channels))
        if len(self.channel_sigmas) != 3 or self.is_colour == (channels == "rgb"):
            return self
        spectrum = np.sqrt(np.mean(self.spectrum**2, axis=0, keepdims=True)).repeat(3, axis=0)
        return replace(self, spectrum=spectrum, is_colour=not self.is_colour)

    def scale_noise(self, factor: float) -> Self:
        """Return a copy whose standard deviations are multiplied by `factor`.

        Parameters
        ----------
        factor : float
            A non-negative number.

        Returns
        -------
        NoiseModel
        """
        return replace(
            self,
            sigmas=self.sigmas * factor,
            channel_sigmas=self.channel_sigmas * factor,
            gain=self.gain * factor**2,
        )

    def whiten(self) -> Self:
        """Return a copy with the `spectrum` of white noise that is independent between channels.

        Returns
        -------
        NoiseModel
        """
        powers = np.ones(len(self.channel_sigmas))
        if self.is_colour and np.ptp(self.channel_sigmas):
            powers = RGB_TO_OPPONENT**2 @ (self.channel_sigmas / self.sigma) ** 2
        return replace(self, spectrum=np.sqrt(powers)[:, None].repeat(N_BANDS, axis=1))

    @property
    def sigma(self) -> float:
        """The root mean square of the noise over all channels."""
        return float(np.hypot.reduce(self.channel_sigmas) / np.sqrt(len(self.channel_sigmas)))

    @property
    def depends_on_brightness(self) -> bool:
        """Whether `sigmas` varies with intensity in any channel."""
        return bool(np.ptp(self.sigmas, axis=1).any())

    @property
    def depends_on_place(self) -> bool:
        """Whether `field` varies with position in any channel."""
        return bool(np.ptp(self.field, axis=(1, 2)).any())

    @property
    def is_white(self) -> bool:
        """Whether every row of `spectrum` is flat, so that the noise is spatially uncorrelated."""
        return not np.ptp(self.spectrum, axis=1).any()

    @property
    def grain(self) -> float:
        """The noise amplitude at the scale of a patch, relative to white noise of `sigma`."""
        return float(np.sqrt(np.mean(self.spectrum[:, PATCH_SCALE_BANDS] ** 2)))

    def as_dict(self) -> dict[str, Any]:
        """Return the model as a JSON-serializable dictionary, which `from_dict` accepts.

        Returns
        -------
        dict
            Every attribute and property, by name. Arrays are nested lists, with None for infinite
            and NaN values.
        """
        scalars = {name: getattr(self, name) for name in (*_PROPERTY_NAMES, *_FLAG_FIELDS)}
        return scalars | {
            name: np.ma.masked_invalid(getattr(self, name)).tolist() for name in _ARRAY_FIELDS
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the model that `as_dict` serialized.

        Parameters
        ----------
        values : mapping
            Every attribute, by name; the two `has_` flags are optional. Other keys are ignored,
            except that a `sigma` must agree with `channel_sigmas`.

        Returns
        -------
        NoiseModel

        Raises
        ------
        InputError
            If an attribute is missing, or has an invalid shape or value.

        Examples
        --------
        >>> model = NoiseModel.from_sigma(np.array([[0.0, 255.0]]), 5)
        >>> NoiseModel.from_dict(model.as_dict()).sigma
        5.0
        """
        if not isinstance(values, Mapping):
            raise _create_error(f"expected a mapping of fields, got {type(values).__name__}")
        if missing := [name for name in (*_ARRAY_FIELDS, "is_colour") if name not in values]:
            raise _create_error(f"missing required fields: {', '.join(missing)}")
        arrays = {name: _parse_array(name, values[name]) for name in _ARRAY_FIELDS}
        is_colour = bool(values["is_colour"])
        _check_shapes(arrays, is_colour)
        arrays["limits"] = np.where(np.isnan(arrays["limits"]), UNCLIPPED, arrays["limits"])
        _check_values(arrays)
        flags: dict[str, Any] = {name: bool(values.get(name)) for name in _OPTIONAL_FLAGS}
        model = cls(**{**flags, **arrays}, is_colour=is_colour)
        sigma = values.get("sigma", model.sigma)
        if not (
            isinstance(sigma, int | float) and 0.999 * model.sigma <= sigma <= 1.001 * model.sigma
        ):
            raise _create_error(
                f"sigma is {describe_value(sigma)}, but channel_sigmas give {model.sigma:.6g};"
                " use strength to scale the noise"
            )
        return model


_OPTIONAL_FLAGS = "has_impulses", "has_static_texture"
_FLAG_FIELDS = "is_colour", *_OPTIONAL_FLAGS
_ARRAY_FIELDS = [field.name for field in fields(NoiseModel) if field.name not in _FLAG_FIELDS]
_PROPERTY_NAMES = "sigma", "depends_on_brightness", "depends_on_place", "is_white", "grain"


def _create_error(reason: str) -> InputError:
    """Return the error that `NoiseModel.from_dict` raises for `reason`."""
    return InputError(f"invalid noise model: {reason}")


def _parse_array(name: str, value: Any) -> Float64Array:
    """Return the `value` of the field `name` as a float array, with NaN for None."""
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        summary = " ".join(reprlib.Repr(maxlevel=3, maxlist=3).repr(value).split())
        raise _create_error(
            f"{name} is {summary}, expected a rectangular array of numbers"
        ) from error


def _check_shapes(arrays: Mapping[str, Float64Array], is_colour: bool) -> None:
    """Raise `InputError` unless all shapes agree with the length of `channel_sigmas`."""
    shape = arrays["channel_sigmas"].shape
    if len(shape) != 1 or 0 in shape:
        raise _create_error(
            f"channel_sigmas has shape {shape}, expected (n_channels,) with n_channels >= 1"
        )
    n_channels = shape[0]
    expected_shapes = {
        "levels": (n_channels, len(LEVEL_POSITIONS)),
        "sigmas": (n_channels, len(LEVEL_POSITIONS)),
        "limits": (n_channels, 2),
        "spectrum": (n_channels, N_BANDS),
        "gain": (n_channels,),
        "black_level": (n_channels,),
    }
    for name, expected_shape in expected_shapes.items():
        if (shape := arrays[name].shape) != expected_shape:
            raise _create_error(f"{name} has shape {shape}, expected {expected_shape}")
    shape = arrays["field"].shape
    if len(shape) != 3 or shape[0] != n_channels or 0 in shape:
        raise _create_error(
            f"field has shape {shape}, expected a non-empty ({n_channels}, n_rows, n_columns)"
        )
    if is_colour and n_channels != 3:
        raise _create_error(f"is_colour is true with n_channels={n_channels}, expected 3 channels")


def _check_values(arrays: Mapping[str, Float64Array]) -> None:
    """Raise `InputError` for the first element of `arrays` that is out of range or order."""

    def check_elements(name: str, is_valid: BoolArray, expected: str) -> None:
        """Report the first index of the field `name` at which `is_valid` is false."""
        if not is_valid.all():
            index = np.argwhere(~is_valid)[0].tolist()
            value = arrays[name][*index].tolist()
            raise _create_error(f"{name}{index} is {value}, expected {expected}")

    for name in "sigmas", "channel_sigmas", "field", "spectrum":
        is_valid = np.isfinite(arrays[name]) & (arrays[name] >= 0)
        check_elements(name, is_valid, "a finite number >= 0")
    levels, limits = arrays["levels"], arrays["limits"]
    check_elements("levels", np.isfinite(levels), "a finite number")
    is_sorted = levels >= np.maximum.accumulate(levels, axis=1)
    check_elements("levels", is_sorted, "a value >= the previous level")
    check_elements("limits", limits[:, 0] < limits[:, 1], "[lower, upper] with lower < upper")
