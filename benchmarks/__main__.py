"""Run benchmark sections and print their tables as Markdown."""

import os
from importlib import import_module
from pathlib import Path

import click

# Each section is a module of this package.
SECTIONS = [
    "speed",
    "gaussian",
    "stages",
    "dictionaries",
    "real",
    "harm",
    "jpeg",
    "stacks",
    "raw",
    "filling",
    "sparse",
    "kernels",
    "sizes",
    "command",
]


@click.command()
@click.argument(
    "data_directory", metavar="DATA", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option(
    "--cache",
    "cache_directory",
    type=click.Path(),
    metavar="DIRECTORY",
    help="Cache BM3D's output images in this directory. Timings are never cached.",
)
@click.option(
    "--without",
    "skipped_peers",
    multiple=True,
    type=click.Choice(["bm3d", "bm4d"]),
    help="Skip this slow method; may be repeated.",
)
def main(data_directory, sections, cache_directory, skipped_peers):
    """Run SECTIONS, or all sections, on the data sets in the directory DATA."""
    os.environ["BENCHMARK_WITHOUT"] = " ".join(skipped_peers)
    if cache_directory:
        os.environ["BENCHMARK_CACHE"] = cache_directory
    for section in sections or SECTIONS:
        import_module(f"benchmarks.{section}").run_benchmark(data_directory)


if __name__ == "__main__":
    main()
