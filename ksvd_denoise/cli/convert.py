"""`ksvd-denoise convert`."""

from pathlib import Path
from typing import Any

import click

from ksvd_denoise.cli import options
from ksvd_denoise.cli.terminal import describe_dictionary, print_line
from ksvd_denoise.errors import OptionError, wrap_file_errors
from ksvd_denoise.io.dictionary_paths import check_dictionary_path
from ksvd_denoise.options import MAX_ATOMS, MAX_PATCH_SIZE
from ksvd_denoise.pipeline.destinations import check_auxiliary_output
lazy from ksvd_denoise.dictionaries.builtin import is_builtin_name
lazy from ksvd_denoise.io.dictionaries import load_dictionary, save_dictionary


@click.command(no_args_is_help=True)
@click.argument("source")
@options.create_output_option("The .npz, .mat or .npy file to write.")
@click.option("--colour", "--color", is_flag=True, help="Write the colour form of natural or dct.")
@click.option(
    "--patch-size",
    type=click.IntRange(2, MAX_PATCH_SIZE),
    metavar="N",
    help="Height and width of the atoms of dct. Default: 8 for grey, 6 for colour.",
)
@click.option(
    "--atoms",
    "n_atoms",
    type=click.IntRange(1, MAX_ATOMS),
    metavar="N",
    help="Number of atoms of dct. Default: 256, scaled with the area of a patch.",
)
@options.force
@options.quiet
def convert(source: str, output: Path, overwrite: bool, quiet: bool, **values: Any) -> None:
    """Write the dictionary SOURCE in the format that the output's extension names.

    SOURCE is a .npz, .mat or .npy file, natural or dct.

    \b
    Examples:
      ksvd-denoise convert mine.npz -o mine.mat
      ksvd-denoise convert natural --colour -o natural.npy
      ksvd-denoise convert dct --patch-size 12 --atoms 400 -o dct.npz
    """
    check_dictionary_path("--output", output)
    for flag, name in ("--patch-size", "patch_size"), ("--atoms", "n_atoms"):
        if values[name] and source != "dct":
            raise OptionError(f"{flag} applies only to dct, got '{source}'")
    if values["colour"] and not is_builtin_name(source):
        raise OptionError(f"--colour applies only to natural and dct, got '{source}'")
    check_auxiliary_output(output, [Path(source)], overwrite=overwrite)
    with wrap_file_errors(Path(source), role="dictionary"):
        dictionary = load_dictionary(source, **values)
    with wrap_file_errors(output):
        save_dictionary(dictionary, output, overwrite=overwrite)
    if not quiet:
        print_line(f"{source} -> {output}: {describe_dictionary(dictionary)}")
