"""`ksvd-denoise inpaint`."""

from pathlib import Path
from typing import Any

import click

from ksvd_denoise.cli import options
from ksvd_denoise.cli.batch import Batch, add_batch_options
from ksvd_denoise.options import DenoiseOptions
from ksvd_denoise.pipeline.task import list_dictionary_files
lazy from ksvd_denoise.cli.reporting import run_batch
lazy from ksvd_denoise.pipeline.inpaint_job import InpaintJob, read_mask
lazy from ksvd_denoise.restoration.dictionary_lookup import load_if_path


@click.command(no_args_is_help=True)
@click.option(
    "--mask",
    "mask_path",
    type=options.PATH,
    help="An image of the same size that is non-zero where pixels are missing."
    " Default: the input's fully transparent and no-data pixels.",
)
@add_batch_options
@options.create_sigma_option("valid pixels are unchanged")
@options.dictionary
@options.create_mode_option("fixed")
@options.neighbours
@options.along
def inpaint(batch: Batch, mask_path: Path | None, dictionary: str, **values: Any) -> int:
    """Fill missing pixels, such as dead pixels, scratches, overlaid text, holes and NaN.

    \b
    Examples:
      ksvd-denoise inpaint damaged.png --mask mask.png -o whole.png
      ksvd-denoise inpaint erased.png -o whole.png
      ksvd-denoise inpaint frames/ --mask dead_pixels.png --sigma 12 -o out/
    """
    plan = batch.plan_tasks(list_dictionary_files(dictionary) + ([mask_path] if mask_path else []))
    mask = read_mask(mask_path, batch.file_options.max_pixels) if mask_path else None
    denoise_options = DenoiseOptions(dictionary=load_if_path(dictionary), **values)
    given = {"mask": mask_path, "dictionary": dictionary, "mode": values["mode"] or "fixed"}
    job = InpaintJob(denoise_options, mask, values | given)
    return run_batch(job, plan, batch, "Inpainting")
