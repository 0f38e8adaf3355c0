"""`ksvd-denoise show`."""

from pathlib import Path

import click

from ksvd_denoise.cli import options
from ksvd_denoise.cli.terminal import describe_dictionary, print_line
from ksvd_denoise.pipeline.destinations import check_auxiliary_output
from ksvd_denoise.pipeline.task import check_figure_path
lazy from ksvd_denoise.pipeline.streams import write_figure
lazy from ksvd_denoise.plotting.atoms import draw_atoms, load_network_atoms
lazy from ksvd_denoise.restoration.dictionary_lookup import load_named_dictionary


@click.command(no_args_is_help=True)
@click.argument("name", metavar="DICTIONARY")
@options.create_output_option("The image to write.")
@click.option("--colour", "--color", is_flag=True, help="Draw a built-in dictionary's colour form.")
@options.force
@options.quiet
def show(name: str, output: Path, colour: bool, overwrite: bool, quiet: bool) -> None:
    """Draw the atoms of DICTIONARY: a .npz, .npy or .mat file, natural, dct or trained.

    The name "trained" selects the atoms of the shrinkage networks.

    \b
    Examples:
      ksvd-denoise show mine.npz -o atoms.png
      ksvd-denoise show natural --colour -o atoms.png
    """
    check_figure_path("--output", output)
    check_auxiliary_output(output, [Path(name)], overwrite=overwrite)
    n_channels = 3 if colour else 1
    if name == "trained":
        dictionary = load_network_atoms(n_channels)
    else:
        dictionary = load_named_dictionary(name, n_channels)
    write_figure(draw_atoms(dictionary), output, overwrite=overwrite)
    if not quiet:
        print_line(f"{name} -> {output}: {describe_dictionary(dictionary)}")
