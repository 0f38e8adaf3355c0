"""What to read and write for one file, and the record of the result. Imports no NumPy."""

from dataclasses import dataclass
from os import PathLike
from os.path import realpath
from pathlib import Path
from typing import Any

from ksvd_denoise.errors import OptionError
from ksvd_denoise.io.dictionary_paths import check_dictionary_path
from ksvd_denoise.io.registry import (
    DEFAULT_MAX_PIXELS,
    FORMATS,
    get_format_for_path,
    get_output_format,
    get_suffix,
)
from ksvd_denoise.options import DenoiseOptions
from ksvd_denoise.validation import (
    check_integer,
    check_optional_number,
    describe_value,
    wrap_option_errors,
)

# The path that means stdin as an input, and stdout as an output
STDIO = Path("-")

type Record = dict[str, Any]  # The fields of a `--json` line


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The options for reading and writing files, which `denoise_file` documents."""

    overwrite: bool = False
    format: str | None = None  # An extension, such as "tif"
    quality: int | None = None
    nodata: float | None = None
    max_pixels: int = DEFAULT_MAX_PIXELS
    preserve_times: bool = False

    def __post_init__(self) -> None:
        check_optional_number("nodata", self.nodata)
        check_integer("max_pixels", self.max_pixels)
        if self.quality is not None:
            check_integer("quality", self.quality, maximum=100)
            object.__setattr__(self, "quality", int(self.quality))  # Pillow rejects NumPy integers.
        if not isinstance(self.format, str | None):
            raise OptionError(f"format must be an extension, got {describe_value(self.format)}")

    def select_format(self, destination: Path | None = None) -> str | None:
        """Return the key in `FORMATS` that `format` or the extension of `destination` requests."""
        selected = None
        if self.format:
            with wrap_option_errors(f"format={self.format!r}"):
                selected = get_output_format(self.format)
        if (
            destination
            and destination != STDIO
            and (not selected or get_format_for_path(destination))
        ):
            with wrap_option_errors(f"output '{destination}'"):
                suffix_format = get_output_format(get_suffix(destination))
            if selected not in (None, suffix_format):
                raise OptionError(f"format={self.format!r} contradicts the output '{destination}'")
            selected = suffix_format
        if self.quality and selected and not FORMATS[selected].has_quality:
            raise OptionError(
                f"quality={self.quality} needs a lossy format, got {FORMATS[selected].title}"
            )
        return selected


@dataclass(frozen=True)
class FileTask:
    """One file to read and one to write."""

    source: Path
    destination: Path
    format: str | None  # A key in `FORMATS`. By default the result keeps the source's format.
    options: FileOptions
    reference: Path | None = None  # The clean image to score the result against

    @property
    def inputs(self) -> list[Path]:
        """The files that are read."""
        return [self.source, self.reference] if self.reference else [self.source]

    def create_record(self, status: str, **fields: Any) -> Record:
        """Return this task's record with a `status` of "ok", "skipped", "failed" or "planned"."""
        paths = {"input": str(self.source), "output": str(self.destination)}
        return {**paths, "status": status, **fields}


@dataclass(frozen=True, kw_only=True)
class AuxiliaryFiles:
    """The further inputs and outputs of denoising, which `denoise_file` documents."""

    noise_from: Path | None = None
    comparison: Path | None = None
    residual: Path | None = None
    save_dictionary: Path | None = None

    def __post_init__(self) -> None:
        if self.comparison:
            check_figure_path("comparison", self.comparison)
        if self.residual:
            _check_residual_path(self.residual)
        if self.save_dictionary:
            check_dictionary_path("save_dictionary", self.save_dictionary)

    def check_noise_source(self, options: DenoiseOptions) -> None:
        """Raise `OptionError` if both `noise_from` and `options` give the noise."""
        if self.noise_from and not options.estimates_noise:
            given = options.describe_noise_source()
            raise OptionError(f"pass {given} or noise_from='{self.noise_from}', not both")

    def list_inputs(self, options: DenoiseOptions) -> list[Path]:
        """Return the files that no output may replace. Only `save_dictionary` may update one."""
        saved_path = self.save_dictionary and realpath(self.save_dictionary)
        paths = list_dictionary_files(options.dictionary)
        paths = [path for path in paths if realpath(path) != saved_path]
        return [*paths, self.noise_from] if self.noise_from else paths

    @property
    def outputs(self) -> list[Path]:
        """The files that are written."""
        return [path for path in (self.comparison, self.residual, self.save_dictionary) if path]


def list_dictionary_files(dictionary: object) -> list[Path]:
    """Return the file that the `dictionary` option names, if there is one."""
    paths = [Path(dictionary)] if isinstance(dictionary, str | PathLike) else []
    return list(filter(Path.is_file, paths))


def check_figure_path(name: str, path: Path) -> None:
    """Raise `OptionError` unless the extension of the option `name` is a writable RGB format."""
    with wrap_option_errors(f"{name} '{path}'"):
        image_format = FORMATS[get_output_format(path.suffix)]
        if "RGB" not in image_format.colour_models:
            raise OptionError(f"{image_format.title} cannot store an RGB figure")


def _check_residual_path(path: Path) -> None:
    """Raise `OptionError` unless the extension of `path` is a writable format with float32."""
    with wrap_option_errors(f"residual '{path}'"):
        image_format = FORMATS[get_output_format(get_suffix(path))]
        if "float32" not in image_format.dtypes:
            raise OptionError(f"{image_format.title} cannot store float32; use .tif or .npy")


def get_input_name(path: Path) -> Path | str:
    """Return how messages name the input `path`."""
    return "stdin" if path == STDIO else path


def get_output_name(path: Path) -> Path | str:
    """Return how messages name the output `path`."""
    return "stdout" if path == STDIO else path
