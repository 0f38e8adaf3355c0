"""`ksvd-denoise train`."""

import time
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from ksvd_denoise.batch.discovery import find_images
from ksvd_denoise.cli import options
from ksvd_denoise.cli.terminal import (
    announce_compilation,
    describe_dictionary,
    print_error,
    print_line,
    print_unsupported,
    show_progress_bar,
)
from ksvd_denoise.errors import FileError, wrap_unexpected_errors
from ksvd_denoise.io.dictionary_paths import check_dictionary_path
from ksvd_denoise.options import MAX_ATOMS, MAX_PATCH_SIZE, AtomUpdate, Pursuit
from ksvd_denoise.pipeline.destinations import check_auxiliary_output
from ksvd_denoise.pipeline.task import FileOptions, check_figure_path
from ksvd_denoise.progress import scale_progress
lazy from ksvd_denoise.dictionaries.training import train_dictionary
lazy from ksvd_denoise.io.dictionaries import load_dictionary, save_dictionary
lazy from ksvd_denoise.parallel import get_thread_count, limit_threads
lazy from ksvd_denoise.pipeline.streams import write_figure
lazy from ksvd_denoise.pipeline.training import read_training_images
lazy from ksvd_denoise.plotting.training_plot import draw_training_plot
lazy from ksvd_denoise.restoration.dictionary_lookup import load_named_dictionary

_READ_FRACTION = 0.2  # Of the progress bar


def _create_integer_option(
    flag: str, name: str, description: str, minimum: int = 1, maximum: int | None = None
) -> options.Decorator:
    """Return an integer option for the parameter `name` of `train_dictionary`."""
    parameter_type = click.IntRange(minimum, maximum)
    return click.option(flag, name, type=parameter_type, metavar="N", help=description)


@click.command(no_args_is_help=True)
@options.inputs
@options.create_output_option("The .npz, .mat or .npy file to write.")
@click.option(
    "--plot",
    type=options.PATH,
    help="Plot the error and the atoms per patch against iteration in this image.",
)
@click.option(
    "--dictionary",
    metavar="FILE|natural|dct",
    help="Continue from this dictionary. Default: start from random patches.",
)
@click.option(
    "--colour/--grey",
    "--color/--gray",
    default=None,
    help="Learn colour or grey atoms. Default: as in the --dictionary file, or the first image.",
)
@_create_integer_option(
    "--atoms",
    "n_atoms",
    "Number of atoms. Default: chosen from 16 to 1024.",
    maximum=MAX_ATOMS,
)
@_create_integer_option(
    "--patch-size",
    "patch_size",
    "Height and width of a patch in pixels. Default: chosen from 4 to 32.",
    minimum=2,
    maximum=MAX_PATCH_SIZE,
)
@_create_integer_option("--iterations", "n_iterations", "K-SVD iterations. Default: 20.")
@_create_integer_option(
    "--patches", "n_patches", "Patches to sample from all images together. Default: 120000."
)
@_create_integer_option("--sparsity", "n_nonzero", "Atoms per patch. Default: chosen from 1 to 6.")
@click.option(
    "--error-gain",
    type=click.FloatRange(0, min_open=True),
    metavar="C",
    help="Code each patch until its RMS error is C times sigma, with at most --sparsity atoms."
    " Elad and Aharon use 1.15. Default: a fixed number of atoms.",
)
@options.create_sigma_option("estimated in each image; pass 0 for clean images")
@click.option(
    "--pursuit",
    type=options.create_choice(Pursuit),
    help="Orthogonal matching, matching or basis pursuit. Default: omp.",
)
@click.option(
    "--update",
    type=options.create_choice(AtomUpdate),
    help="Update an atom by one power iteration or by SVD. Default: approximate.",
)
@_create_integer_option("--seed", "seed", "Random seed. Default: 0.", minimum=0)
@options.nodata
@options.recursive
@options.force
@options.jobs
@options.max_pixels
@options.quiet
def train(
    inputs: tuple[Path, ...],
    output: Path,
    plot: Path | None,
    dictionary: str | None,
    nodata: float | None,
    recursive: bool,
    overwrite: bool,
    jobs: int | None,
    max_pixels: int,
    quiet: bool,
    **values: Any,
) -> int:
    """Learn a dictionary from clean or noisy image files, or directories of them.

    The patch size, the number of atoms and the sparsity are chosen, unless given, so that they
    denoise held-out parts of the images best.

    \b
    Examples:
      ksvd-denoise train photos/ -o mine.npz
      ksvd-denoise train scans/ --grey --sigma 0 --atoms 512 -o scans.npz
      ksvd-denoise train more/ --dictionary mine.npz -o better.npz
      ksvd-denoise train noisy.png --error-gain 1.15 --plot training.png -o adaptive.mat
    """
    check_dictionary_path("--output", output)
    if plot:
        check_figure_path("--plot", plot)
    report = partial(print_unsupported, quiet=quiet)
    paths = list(find_images(inputs, recursive=recursive, on_unsupported=report))
    check_auxiliary_output(output, paths, overwrite=overwrite)
    if plot:
        check_auxiliary_output(plot, [*paths, output], overwrite=overwrite)

    start_time, n_failed = time.perf_counter(), 0
    arguments = {name: value for name, value in values.items() if value is not None}
    file_options = FileOptions(nodata=nodata, max_pixels=max_pixels)

    def report_error(error: FileError) -> None:
        """Print and count a file that cannot be read."""
        nonlocal n_failed
        n_failed += 1
        print_error(str(error))

    with (
        limit_threads(jobs or get_thread_count()),
        announce_compilation(quiet=quiet),
        show_progress_bar("Training", quiet=quiet) as progress,
        wrap_unexpected_errors(output),
    ):
        read_progress = scale_progress(progress, 0, _READ_FRACTION)
        images = read_training_images(paths, file_options, report_error, read_progress)
        if (first_image := next(images, None)) is None:
            return 1
        is_colour = arguments.get("colour", first_image.ndim == 3)
        if dictionary == "dct":
            sizes = {name: values[name] for name in ("patch_size", "n_atoms")}
            arguments["initial"] = load_dictionary(dictionary, colour=is_colour, **sizes)
        elif dictionary:
            arguments["initial"] = load_named_dictionary(dictionary, 3 if is_colour else 1)
        learned = train_dictionary(
            chain([first_image], images),
            progress=scale_progress(progress, _READ_FRACTION, 1),
            **arguments,
        )
        save_dictionary(learned, output, overwrite=overwrite)
        if plot:
            write_figure(draw_training_plot(learned), plot, overwrite=overwrite)
    if not quiet:
        source = f"{len(paths) - n_failed} of {len(paths)} files"
        seconds = time.perf_counter() - start_time
        description = f"{describe_dictionary(learned)} from {source}"
        sparsity = learned.training["atoms_per_patch"][-1]
        print_line(f"{output}: {description}, {sparsity:.2g} per patch, {seconds:.1f} s")
    return 1 if n_failed else 0
