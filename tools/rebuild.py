"""Rebuild all files in `ksvd_denoise.data` from directories of clean photographs."""

from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

from ksvd_denoise import save_dictionary, train_dictionary
from ksvd_denoise.data import DATA_DIRECTORY
from ksvd_denoise.dictionaries.builtin import N_ATOMS, PATCH_SIZES, get_builtin_dictionary
from ksvd_denoise.noise.layers import load_layers
from ksvd_denoise.stages.nonlocal_filter import load_nonlocal_stages
from ksvd_denoise.stages.shrinkage.stage import load_network_weights
from tools import fit_constants, fit_fusion, fit_impulses, fit_noise, fit_selection
from tools.fit_groups import fit_nonlocal_stages
from tools.fit_shrinkage import TRAINING_CONFIGS
from tools.shrinkage.training import train_network
from tools.simulate.subjects import load_photographs

CACHED_LOADERS = load_network_weights, load_layers, load_nonlocal_stages, get_builtin_dictionary


def _train_dictionaries(directories, iteration_scale):
    """Train and save the built-in dictionaries, on the images in the first of `directories`."""
    images = [np.array(image) for image in load_photographs(directories[:1])]
    for colour_space, patch_size in PATCH_SIZES.items():
        dictionary = train_dictionary(
            images,
            sigma=0,
            colour=colour_space != "grey",
            n_atoms=N_ATOMS,
            patch_size=patch_size,
            n_iterations=int(40 * iteration_scale) + 1,
            n_patches=200_000,
            n_nonzero=3,
        )
        path = DATA_DIRECTORY / f"dictionaries/{colour_space}.npz"
        save_dictionary(dictionary, path, overwrite=True)


def build_jobs(directories, checkpoint_directory, iteration_scale):
    """Return a function for each job, by name. Each job depends only on those before it."""
    photographs = load_photographs(directories)
    jobs = {
        "dictionaries": partial(_train_dictionaries, directories, iteration_scale),
        "impulses": partial(fit_impulses.train_classifier, photographs, iteration_scale),
        "noise grey": partial(fit_noise.train_estimator, 1, photographs, iteration_scale),
        "noise colour": partial(fit_noise.train_estimator, 3, photographs, iteration_scale),
    }

    def add_network_jobs(*names):
        """Add a job that trains each of the shrinkage networks `names`."""
        for name in names:
            config = TRAINING_CONFIGS[name]
            config = config._replace(n_iterations=int(config.n_iterations * iteration_scale) + 1)
            jobs[name] = partial(train_network, config, photographs, checkpoint_directory)

    def add_filter_jobs(*names):
        """Add a job that fits each of the sequences of non-local filter stages `names`."""
        for name in names:
            jobs[f"{name} groups"] = partial(
                fit_nonlocal_stages, name, photographs, iteration_scale
            )

    add_network_jobs("first grey", "first colour", "second grey", "second colour")
    add_network_jobs("third grey", "third colour")
    add_network_jobs("subject first grey", "subject first colour")
    add_network_jobs("subject second grey", "subject second colour")
    add_filter_jobs("best", "single fusion", "first fusion", "second fusion")
    add_filter_jobs("channels", "inpaint", "scattered")
    add_network_jobs("inpaint grey", "scattered grey", "demosaic colour")
    add_filter_jobs("demosaic")
    jobs["fusion constants"] = partial(fit_fusion.fit_constants, photographs, iteration_scale)
    jobs["selection constants"] = partial(fit_selection.fit_constants, photographs, iteration_scale)
    jobs["constants"] = partial(fit_constants.fit_constants, photographs, iteration_scale)
    return jobs


@click.command()
@click.argument(
    "directories", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False)
)
@click.option("--only", multiple=True, metavar="JOB", help="Run only this job; may be repeated.")
@click.option(
    "--checkpoints",
    "checkpoint_directory",
    type=Path,
    default="build/checkpoints",
    show_default=True,
    help="Directory for training checkpoints and the markers of completed jobs.",
)
@click.option(
    "--iteration-scale", default=1.0, help="Scale the iterations or examples of every job."
)
def main(directories, only, checkpoint_directory, iteration_scale):
    """Fit to the PNG files in DIRECTORIES. An interrupted run resumes from its checkpoints."""
    torch.set_num_threads(1)  # The batches are too small to parallelize. Run two jobs at once.
    torch.set_flush_denormal(True)
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    jobs = build_jobs(directories, checkpoint_directory, iteration_scale)
    for name in only:
        if name not in jobs:
            message = f"unknown job {name!r}, expected one of: {', '.join(jobs)}"
            raise click.BadParameter(message, param_hint="--only")
    for name in only or jobs:
        completion_marker = checkpoint_directory / f"{name}.done"
        if only or not completion_marker.exists():
            print(name, flush=True)
            jobs[name]()
            for loader in CACHED_LOADERS:
                loader.cache_clear()  # The next job must load what this one wrote.
            completion_marker.touch()


if __name__ == "__main__":
    main()
