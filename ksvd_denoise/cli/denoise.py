"""`ksvd-denoise denoise`, the default command."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import click

from ksvd_denoise.cli import options
from ksvd_denoise.cli.batch import Batch, add_batch_options
from ksvd_denoise.cli.help import GroupedHelpCommand
from ksvd_denoise.errors import OptionError
from ksvd_denoise.options import DenoiseOptions, HotPixels, PresetName, SampleType
from ksvd_denoise.pipeline.task import STDIO, AuxiliaryFiles
lazy from ksvd_denoise.batch.series import run_series
lazy from ksvd_denoise.cli.reporting import run_batch
lazy from ksvd_denoise.pipeline.denoise_job import DenoiseJob

_OTHER_COMMANDS = """\b
Other commands, each with its own --help:
  noise     Describe the noise in images.
  train     Learn a dictionary from images.
  show      Draw the atoms of a dictionary.
  convert   Write a dictionary in another format.
  inpaint   Fill missing pixels.
  demosaic  Convert Bayer mosaics to colour.
"""


@click.command(cls=GroupedHelpCommand, no_args_is_help=True, epilog=_OTHER_COMMANDS)
@add_batch_options
@options.create_sigma_option("estimated from the image")
@click.option(
    "--noise-from",
    type=options.PATH,
    help="Take the noise from this image, or from the saved output of `noise --json`.",
)
@options.noise_region
@click.option(
    "--strength",
    type=options.NON_NEGATIVE,
    default=DenoiseOptions.strength,
    help="Factor on the noise level: above 1 smooths more, below 1 less. Default: 1.",
)
@click.option(
    "--colour-strength",
    "--color-strength",
    type=options.NON_NEGATIVE,
    help="The factor for chroma noise alone. Default: that of --strength.",
)
@click.option(
    "--keep-grain",
    type=options.FRACTION,
    default=DenoiseOptions.keep_grain,
    help="Fraction of the removed luma noise that is added back. Default: 0.",
)
@click.option(
    "--crop",
    metavar="X,Y,W,H",
    callback=options.parse_crop,
    help="Write only this region of the displayed image, denoised as it would be in the whole.",
)
@options.create_flag(
    "--series",
    description="Denoise the inputs as the frames of one series, in natural order (t2 before t10).",
)
@options.along
@options.neighbours
@options.channels
@click.option(
    "--hot-pixels",
    type=options.create_choice(HotPixels),
    default=DenoiseOptions.hot_pixels,
    help="auto removes impulses that are unlikely to be signal, except with --sigma or"
    " --preset classic; remove removes every isolated point. Default: auto.",
)
@click.option(
    "--dtype",
    type=options.create_choice(SampleType),
    help="Sample type of the output. Default: the input's, but float32 for very few photons.",
)
@click.option(
    "--preset",
    type=options.create_choice(PresetName),
    default=DenoiseOptions.preset,
    help="fast, standard and best refine the K-SVD estimate with small neural networks;"
    " classic is the 2006 algorithm. Default: standard.",
)
@options.create_dictionary_option("natural, or atoms learned from the image where that pays")
@options.create_mode_option("decided by a test on the image")
@options.create_ksvd_option("patch_size", "Patch size of a learned dictionary, or of dct.")
@options.create_ksvd_option("atoms", "Number of atoms of a learned dictionary, or of dct.")
@options.create_ksvd_option("iterations", "K-SVD iterations of --mode learn or tune.")
@options.create_ksvd_option("seed", "Seed of --mode learn or tune. Default: 0.")
@options.create_ksvd_option("sparsity", "Maximum number of atoms per patch.")
@click.option(
    "--error-gain",
    type=options.NON_NEGATIVE,
    metavar="C",
    help="OMP stops at a squared error of n (C sigma)^2 for a patch of n values.",
)
@options.create_ksvd_option("stride", "Distance between patches, in pixels.")
@click.option(
    "--save-dictionary", type=options.PATH, help="Save the dictionary used, as .npz, .mat or .npy."
)
@click.option(
    "--reference",
    type=options.PATH,
    help="Report PSNR and SSIM against this image, or those of the same names in this directory.",
)
@click.option(
    "--residual", type=options.PATH, help="Write input minus output to this file, as float32."
)
@click.option(
    "--comparison", type=options.PATH, help="Draw the input, result and removed noise to this file."
)
@click.version_option(package_name="ksvd-denoise", prog_name="ksvd-denoise")
def denoise(batch: Batch, reference: Path | None, series: bool, **values: Any) -> int:
    """Remove noise from images with a K-SVD dictionary.

    INPUTS are image files, directories of them, or - for stdin. The noise is estimated from each
    image.

    \b
    Examples:
      ksvd-denoise noisy.png -o clean.png
      ksvd-denoise shots/ a.jpg b.tif -o out/
      ksvd-denoise shots/ --suffix _clean --skip-existing
      ksvd-denoise frames/ -o out/ --series
      ksvd-denoise noisy.png -o clean.png --strength 0.8 --comparison comparison.png
      ksvd-denoise stack.tif -o clean.tif --dictionary mine.npz --preset best
    """
    files = AuxiliaryFiles(
        **{field.name: values.pop(field.name) for field in fields(AuxiliaryFiles)}
    )
    denoise_options = DenoiseOptions(**values)
    files.check_noise_source(denoise_options)
    if files.outputs and (not batch.has_single_input or batch.scheduler):
        raise OptionError(
            "--comparison, --residual and --save-dictionary need a single input and no --scheduler"
        )
    if reference and not (batch.has_single_input or reference.is_dir()):
        raise OptionError(f"--reference needs a directory, or a single input; got '{reference}'")
    if series and (batch.scheduler or STDIO in batch.inputs):
        raise OptionError("--series cannot be used with --scheduler or stdin")
    auxiliary_inputs = files.list_inputs(denoise_options)
    plan = batch.plan_tasks(auxiliary_inputs, files.outputs, denoise_options.crop, reference)
    job = DenoiseJob.from_options(denoise_options, files, batch.file_options)
    runner = partial(run_series, job, plan.tasks, plan.skipped) if series else None
    return run_batch(job, plan, batch, "Denoising", runner)
