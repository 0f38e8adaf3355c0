"""The named choices, and the validated options of denoising.

This module imports no NumPy, so that `--help` and usage errors are immediate.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

from ksvd_denoise.errors import InputError, OptionError
from ksvd_denoise.validation import check_choice, check_integer, check_non_negative, describe_value

if TYPE_CHECKING:  # These modules are in higher layers.
    from numpy.typing import DTypeLike

    from ksvd_denoise.dictionaries.model import Dictionary
    from ksvd_denoise.noise.model import NoiseModel

# Plain assignments, because `get_args` does not see through a `type` statement.
PresetName = Literal["fast", "standard", "best", "classic"]
Mode = Literal["fixed", "tune", "learn"]
DictionaryName = Literal["natural", "dct"]
Pursuit = Literal["omp", "mp", "bp"]
AtomUpdate = Literal["approximate", "exact"]
BayerPattern = Literal["RGGB", "BGGR", "GRBG", "GBRG"]
ColourSpace = Literal["grey", "opponent"]
Channels = Literal["rgb", "separate"]
StackAxis = Literal["z", "t"]
HotPixels = Literal["auto", "keep", "remove"]
SampleType = Literal["same", "uint8", "uint16", "float32"]

type DictionaryLike = Dictionary | str | os.PathLike[str]
type RegionsLike = Sequence[int] | Sequence[Sequence[int]]  # One rectangle, or several

VOLUME_AXES: tuple[StackAxis, ...] = "t", "z"  # The first two axes of a volume

# Planes on each side of a plane that are denoised jointly with it
DEFAULT_NEIGHBOURS = 4
MAX_NEIGHBOURS = 16

MIN_NOISE_REGION_SIZE = 16  # In pixels: one block of the noise spectrum

# Limits of a dictionary
MAX_PATCH_SIZE = 32
MAX_ATOMS = 4096
MAX_ITERATIONS = 10_000
MAX_SEED = 2**64 - 1
MAX_ERROR_GAIN = 100

# The minimum and maximum of each integer parameter of K-SVD
KSVD_RANGES = {
    "patch_size": (2, MAX_PATCH_SIZE),
    "atoms": (1, MAX_ATOMS),
    "iterations": (1, MAX_ITERATIONS),
    "seed": (0, MAX_SEED),
    "sparsity": (1, MAX_ATOMS),
    "stride": (1, MAX_PATCH_SIZE),
}


class Crop(NamedTuple):
    """A rectangle of pixels."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def from_sequence(cls, values: Any, name: str = "crop") -> Self:
        """Return the rectangle of four integers, or raise `OptionError` for the option `name`."""
        numbers = _convert_to_list(values)
        if len(numbers) != 4 or not all(isinstance(number, Integral) for number in numbers):
            raise OptionError(
                f"{name} must be four integers (left, top, width, height),"
                f" got {describe_value(values)}"
            )
        return cls(*map(int, numbers))

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and the columns."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def check_bounds(self, height: int, width: int, name: str = "crop") -> None:
        """Raise `InputError` if the rectangle is empty or extends outside an image of this size."""
        rows, columns = self.window
        if not (
            0 <= rows.start < rows.stop <= height and 0 <= columns.start < columns.stop <= width
        ):
            raise InputError(f"{name}={self} is not within the {width}×{height} image")


def parse_noise_regions(value: RegionsLike | None) -> tuple[Crop, ...]:
    """Return the rectangles of the option `noise_region`, or raise `OptionError`."""
    items = _convert_to_list(value)
    if value is None or (not items and isinstance(value, list | tuple)):
        return ()
    if not items or not _convert_to_list(items[0]) or isinstance(value, str):
        items = [value]
    regions = tuple(Crop.from_sequence(item, "noise_region") for item in items)
    for region in regions:
        if min(region.width, region.height) < MIN_NOISE_REGION_SIZE:
            raise OptionError(
                f"noise_region={region} is too small; its width and height must be at least"
                f" {MIN_NOISE_REGION_SIZE}"
            )
    return regions


def _convert_to_list(values: Any) -> list[Any]:
    """Return the items of a sequence or an array, or an empty list for a scalar."""
    is_sequence = hasattr(values, "__len__") and getattr(values, "ndim", None) != 0
    return list(values) if is_sequence else []


@dataclass(frozen=True, eq=False, kw_only=True)
class DenoiseOptions:
    """The options of `denoise`, which documents them. Construction validates them.

    `noise`, `dictionary` and `dtype` need NumPy, so they are checked where they are resolved.
    """

    sigma: float | None = None
    noise: NoiseModel | None = None
    noise_region: tuple[Crop, ...] = ()
    preset: PresetName = "standard"
    dictionary: DictionaryLike | None = None
    mode: Mode | None = None
    patch_size: int | None = None
    atoms: int | None = None
    iterations: int | None = None
    seed: int | None = None
    sparsity: int | None = None
    error_gain: float | None = None
    stride: int | None = None
    strength: float = 1.0
    colour_strength: float | None = None
    keep_grain: float = 0.0
    neighbours: int = DEFAULT_NEIGHBOURS
    along: StackAxis | None = None
    channels: Channels | None = None
    hot_pixels: HotPixels = "auto"
    dtype: DTypeLike | None = None
    crop: Crop | None = None

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, get_args(PresetName))
        check_choice("hot_pixels", self.hot_pixels, get_args(HotPixels))
        if self.mode is not None:
            check_choice("mode", self.mode, get_args(Mode))
        if self.channels is not None:
            check_choice("channels", self.channels, get_args(Channels))
        if self.along is not None:
            check_choice("along", self.along, get_args(StackAxis))
        check_integer("neighbours", self.neighbours, 0, MAX_NEIGHBOURS)
        check_non_negative("strength", self.strength)
        check_non_negative("keep_grain", self.keep_grain, maximum=1)
        if self.colour_strength is not None:
            check_non_negative("colour_strength", self.colour_strength)
        if self.sigma is not None:
            check_non_negative("sigma", self.sigma)
            if self.noise is not None:
                raise OptionError(
                    f"pass sigma or noise, not both; got sigma={self.sigma} and noise"
                )
        object.__setattr__(self, "noise_region", parse_noise_regions(self.noise_region))
        if self.noise_region and self.has_given_noise:
            raise OptionError(
                f"pass {self.describe_noise_source()} or noise_region={self.noise_region[0]},"
                " not both"
            )
        self._check_ksvd_parameters()

        # NumPy scalars would otherwise change the precision of the arithmetic.
        for name in "sigma", "strength", "colour_strength", "keep_grain", "error_gain":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))
        object.__setattr__(self, "neighbours", int(self.neighbours))
        if self.crop is not None:
            object.__setattr__(self, "crop", Crop.from_sequence(self.crop))

    def _check_ksvd_parameters(self) -> None:
        """Raise `OptionError` for a parameter that is out of range or would have no effect."""
        for name, bounds in KSVD_RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, *bounds)
                object.__setattr__(self, name, int(value))
        if self.error_gain is not None:
            check_non_negative("error_gain", self.error_gain, maximum=MAX_ERROR_GAIN)
        mode = self.effective_mode
        requirements = {
            ("patch_size", "atoms"): (
                mode == "learn" or self.is_dct,
                "mode=learn or dictionary=dct",
            ),
            ("iterations", "seed"): (mode in ("learn", "tune"), "mode=learn or mode=tune"),
        }
        for names, (is_met, requirement) in requirements.items():
            for name in names:
                if (value := getattr(self, name)) is not None and not is_met:
                    raise OptionError(f"{name}={value} applies only with {requirement}")

    @property
    def is_dct(self) -> bool:
        """Whether `dictionary` is the name of the cosine dictionary."""
        return isinstance(self.dictionary, str) and self.dictionary == "dct"

    @property
    def effective_mode(self) -> Mode | None:
        """`mode` or the default of "classic". It is None if a test on the image is to decide."""
        if self.mode is None and self.preset == "classic":
            return "learn" if self.dictionary is None else "fixed"
        return self.mode

    @property
    def chroma_strength(self) -> float:
        """`colour_strength`, which defaults to `strength`."""
        return self.strength if self.colour_strength is None else self.colour_strength

    @property
    def has_given_noise(self) -> bool:
        """Whether `sigma` or `noise` is given."""
        return self.sigma is not None or self.noise is not None

    @property
    def estimates_noise(self) -> bool:
        """Whether the noise is estimated blindly: it is neither given nor measured in a region."""
        return not (self.has_given_noise or self.noise_region)

    def describe_noise_source(self) -> str:
        """Return the option that replaces the blind estimate, for an error message."""
        if self.sigma is not None:
            return f"sigma={self.sigma:g}"
        return "noise" if self.noise is not None else f"noise_region={self.noise_region[0]}"
