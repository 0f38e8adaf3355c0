"""`ksvd-denoise demosaic`."""

from typing import get_args

import click

from ksvd_denoise.cli import options
from ksvd_denoise.cli.batch import Batch, add_batch_options
from ksvd_denoise.options import BayerPattern, DenoiseOptions
from ksvd_denoise.pipeline.task import list_dictionary_files
lazy from ksvd_denoise.cli.reporting import run_batch
lazy from ksvd_denoise.pipeline.demosaic_job import DemosaicJob
lazy from ksvd_denoise.restoration.demosaic import DemosaicOperation
lazy from ksvd_denoise.restoration.dictionary_lookup import load_if_path


@click.command(no_args_is_help=True)
@click.option(
    "--pattern",
    type=click.Choice(get_args(BayerPattern), case_sensitive=False),
    metavar="|".join(get_args(BayerPattern)),
    required=True,
    help="The colours of the top left 2x2 pixels, row by row.",
)
@add_batch_options
@options.create_sigma_option("no denoising")
@options.dictionary
def demosaic(batch: Batch, pattern: BayerPattern, sigma: float | None, dictionary: str) -> int:
    """Convert Bayer mosaics, stored as grey images, to colour.

    \b
    Examples:
      ksvd-denoise demosaic bayer.tif --pattern RGGB -o colour.tif
      ksvd-denoise demosaic frames/ --pattern GRBG --sigma 200 -o out/
    """
    plan = batch.plan_tasks(list_dictionary_files(dictionary))
    denoise_options = DenoiseOptions(sigma=sigma, dictionary=load_if_path(dictionary))
    given = {"pattern": pattern, "sigma": sigma, "dictionary": dictionary}
    job = DemosaicJob(DemosaicOperation(pattern, denoise_options), given)
    return run_batch(job, plan, batch, "Demosaicking")
