"""`ksvd-denoise noise`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ksvd_denoise.batch.discovery import find_images
from ksvd_denoise.cli import options
from ksvd_denoise.cli.terminal import print_error, print_json, print_line, print_unsupported
from ksvd_denoise.errors import FileError, OptionError, wrap_unexpected_errors
from ksvd_denoise.options import Channels, Crop
from ksvd_denoise.pipeline.destinations import check_auxiliary_output
from ksvd_denoise.pipeline.task import FileOptions, check_figure_path, get_input_name
lazy from ksvd_denoise.noise.model import NoiseModel
lazy from ksvd_denoise.parallel import get_thread_count, limit_threads
lazy from ksvd_denoise.pipeline.noise import FileNoise, estimate_file_noise
lazy from ksvd_denoise.pipeline.streams import write_figure
lazy from ksvd_denoise.plotting.noise_plot import draw_noise_plot


@click.command(no_args_is_help=True)
@options.inputs
@click.option("--plot", type=options.PATH, help="Plot the noise against intensity in this image.")
@options.noise_region
@options.channels
@options.nodata
@options.recursive
@options.force
@options.jobs
@options.max_pixels
@options.as_json
def noise(
    inputs: tuple[Path, ...],
    plot: Path | None,
    noise_region: tuple[Crop, ...],
    channels: Channels | None,
    recursive: bool,
    jobs: int | None,
    as_json: bool,
    **file_values: Any,
) -> int:
    """Describe the noise in images, in their own units.

    \b
    Examples:
      ksvd-denoise noise noisy.png --plot noise.png
      ksvd-denoise noise shots/ --json
    """
    file_options = FileOptions(**file_values)
    paths = list(find_images(inputs, recursive=recursive, on_unsupported=print_unsupported))
    if plot:
        if len(paths) > 1:
            raise OptionError(f"--plot needs a single input, got {len(paths)}")
        check_figure_path("--plot", plot)
        check_auxiliary_output(plot, paths, overwrite=file_options.overwrite)

    status = 0
    for path in paths:
        try:
            with (
                wrap_unexpected_errors(get_input_name(path)),
                limit_threads(jobs or get_thread_count()),
            ):
                file_noise = estimate_file_noise(path, file_options, channels, noise_region)
        except FileError as error:
            status = 1
            print_error(str(error))
            if as_json:
                print_json({"input": str(path), "status": "failed", "error": str(error)})
            continue
        _print_models(path, file_noise, as_json=as_json)
        if plot:
            with wrap_unexpected_errors(plot):
                write_figure(
                    draw_noise_plot(file_noise.models), plot, overwrite=file_options.overwrite
                )
    return status


def _print_models(path: Path, file_noise: FileNoise, *, as_json: bool) -> None:
    """Print the model of each series on stdout."""
    for series_number, (model, units) in enumerate(zip(*file_noise, strict=True), start=1):
        if as_json:
            source = {"series": series_number, **units._asdict()}
            print_json({"input": str(path), "status": "ok", **source, **model.as_dict()})
            continue
        name = f"{path}, series {series_number}" if len(file_noise.models) > 1 else path
        print_line(f"{name}: sigma {model.sigma:.4g}", stderr=False)
        for sentence in _describe_model(model):
            print_line(f"  {sentence}", stderr=False)


def _describe_model(model: NoiseModel) -> Iterator[str]:
    """Yield a sentence for each property of `model`."""
    if model.sigma == 0:
        yield "The only noise is impulses." if model.has_impulses else "No noise was detected."
        return
    if len(model.channel_sigmas) > 1:
        yield f"By channel: {', '.join(f'{sigma:.4g}' for sigma in model.channel_sigmas)}."
    if model.depends_on_brightness:
        levels, sigmas = model.levels.mean(axis=0), model.sigmas.mean(axis=0)
        low, high = (
            f"{sigmas[index]:.4g} at level {levels[index]:.5g}"
            for index in (sigmas.argmin(), sigmas.argmax())
        )
        yield f"It depends on intensity, from {low} to {high}."
    else:
        yield "It is the same at every intensity."
    if math.isfinite(gain := model.gain.mean()):
        black_level = model.black_level.mean()
        yield f"It is photon noise, with gain {gain:.3g} and black level {black_level:.5g}."
    if model.depends_on_place:
        min_factor, max_factor = model.field.min(), model.field.max()
        yield f"It depends on position, by a factor from {min_factor:.2g} to {max_factor:.2g}."
    if model.is_white:
        yield "It is white: neighbouring pixels are independent."
    else:
        yield f"It is correlated: at coarse scales, {model.grain:.2g} times as strong as white."
