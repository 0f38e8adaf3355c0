"""The options that several commands share, and their parameter types."""

import glob
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from ksvd_denoise.io.registry import DEFAULT_MAX_PIXELS
from ksvd_denoise.options import (
    DEFAULT_NEIGHBOURS,
    KSVD_RANGES,
    MAX_NEIGHBOURS,
    Channels,
    Crop,
    Mode,
    StackAxis,
    parse_noise_regions,
)

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

SHELL_EXPANDS_PATTERNS = os.name != "nt"


class _FiniteRange(click.FloatRange):
    """A range of floats that rejects NaN and infinity."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return `value` as a finite float within the range."""
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _NonEmptyPath(click.Path):
    """A path that rejects an unset shell variable, which `Path` takes for the current directory."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return `value` as a `Path`."""
        if value == "":
            self.fail("the path is empty.", param, ctx)
        return super().convert(value, param, ctx)


NON_NEGATIVE = _FiniteRange(min=0)
FRACTION = _FiniteRange(0, 1)
POSITIVE_INT = click.IntRange(min=1)
# A path is checked when it is used, so that one bad path does not stop the others.
PATH = _NonEmptyPath(path_type=Path, readable=False)


def parse_crop(_context: object, _parameter: object, text: str | None) -> Crop | None:
    """Return the crop that `text` gives as X,Y,W,H."""
    return None if text is None else _parse_rectangle(text)


def _parse_regions(
    _context: object, _parameter: object, texts: tuple[str, ...]
) -> tuple[Crop, ...]:
    """Return the noise regions that `texts` give as X,Y,W,H."""
    return parse_noise_regions([_parse_rectangle(text) for text in texts])


def _parse_rectangle(text: str) -> Crop:
    """Return the rectangle that `text` gives as X,Y,W,H, or raise `click.BadParameter`."""
    if not (match := re.fullmatch(",".join([r"\s*(\d{1,9})\s*"] * 4), text)):
        raise click.BadParameter(f"expected four integers such as 200,100,512,512, got {text!r}")
    return Crop(*map(int, match.groups()))


def create_choice(literal: Any) -> click.Choice[str]:
    """Return the parameter type for the values of a `Literal`."""
    return click.Choice(get_args(literal))


def create_flag(*names: str, description: str) -> Decorator:
    """Return a flag whose --no- form overrides a variable or the config file."""
    declarations = [f"{name}/--no-{name[2:]}" if name.startswith("--") else name for name in names]
    return click.option(*declarations, default=False, help=description)


def create_output_option(description: str) -> Decorator:
    """Return a required `--output` option for one file."""
    return click.option("-o", "--output", type=PATH, required=True, help=description)


def create_sigma_option(default_description: str) -> Decorator:
    """Return the `--sigma` option, whose default differs between commands."""
    return click.option(
        "--sigma",
        type=NON_NEGATIVE,
        help="Standard deviation of the noise in the image's own units (0-255 for 8 bits,"
        f" 0-65535 for 16). Default: {default_description}.",
    )


def create_mode_option(default_description: str) -> Decorator:
    """Return the `--mode` option, whose default differs between commands."""
    return click.option(
        "--mode",
        type=create_choice(Mode),
        help="Use the dictionary as it is, refine it on each image, or learn a new one."
        f" Default: {default_description}.",
    )


def create_dictionary_option(default_description: str, default: str | None = None) -> Decorator:
    """Return the `--dictionary` option, whose default differs between commands."""
    return click.option(
        "--dictionary",
        default=default,
        metavar="FILE|natural|dct",
        help=f"A .npz, .npy or .mat file, or a built-in name. Default: {default_description}.",
    )


def create_ksvd_option(name: str, description: str) -> Decorator:
    """Return the option for the integer parameter `name` of `KSVD_RANGES`."""
    return click.option(
        f"--{name.replace('_', '-')}",
        type=click.IntRange(*KSVD_RANGES[name]) if name != "seed" else click.IntRange(min=0),
        metavar="N",
        help=description,
    )


def _expand_patterns(
    _context: object, _parameter: object, paths: tuple[Path, ...]
) -> tuple[Path, ...]:
    """Replace each wildcard pattern by its matches, where the shell has not done so."""
    if SHELL_EXPANDS_PATTERNS:
        return paths
    # Brackets are literal in a Windows pattern. `Path.glob` takes no absolute pattern.
    matches = (glob.glob(str(path).replace("[", "[[]")) or [str(path)] for path in paths)  # noqa: PTH207
    return tuple(Path(name) for names in matches for name in sorted(names))


inputs = click.argument("inputs", nargs=-1, required=True, type=PATH, callback=_expand_patterns)
nodata = click.option(
    "--nodata",
    type=float,
    metavar="V",
    help="Treat pixels of this value as missing, like those that the file declares missing.",
)
dictionary = create_dictionary_option("natural, which is trained on photographs", "natural")
channels = click.option(
    "--channels",
    type=create_choice(Channels),
    help="Whether three channels are one colour image or independent. Default: estimated.",
)
noise_region = click.option(
    "--noise-region",
    metavar="X,Y,W,H",
    multiple=True,
    callback=_parse_regions,
    help="Measure the noise in this featureless region; may be repeated.",
)
neighbours = click.option(
    "--neighbours",
    "--neighbors",
    type=click.IntRange(0, MAX_NEIGHBOURS),
    default=DEFAULT_NEIGHBOURS,
    metavar="N",
    help="Planes of a stack, on each side, that are processed jointly; 0 processes each alone."
    f" Default: {DEFAULT_NEIGHBOURS}.",
)
along = click.option(
    "--along",
    type=create_choice(StackAxis),
    help="The axis, depth or time, along which planes are processed jointly. Default: estimated.",
)
force = create_flag("-f", "--force", "overwrite", description="Replace existing files.")
recursive = create_flag("-r", "--recursive", description="Search subdirectories too.")
jobs = click.option(
    "-j", "--jobs", type=POSITIVE_INT, metavar="N", help="Number of cores to use. Default: all."
)
max_pixels = click.option(
    "--max-pixels",
    type=POSITIVE_INT,
    default=DEFAULT_MAX_PIXELS,
    metavar="N",
    help=f"Reject images whose planes have more pixels. Default: {DEFAULT_MAX_PIXELS}.",
)
as_json = create_flag("--json", "as_json", description="Print one line of JSON per file.")
quiet = create_flag("-q", "--quiet", description="Print only errors.")
