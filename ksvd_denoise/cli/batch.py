"""The options of the commands that turn images into images, and the tasks that they request."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import click

from ksvd_denoise.batch.discovery import find_images
from ksvd_denoise.batch.planning import (
    append_suffix,
    match_references,
    partition_by_existence,
    plan_directory_tasks,
    remove_suffixed_results,
)
from ksvd_denoise.cli import options
from ksvd_denoise.cli.settings import has_precedence, resolve_exclusive_options
from ksvd_denoise.cli.terminal import print_line, print_unsupported
from ksvd_denoise.errors import OptionError
from ksvd_denoise.io.registry import get_format_for_path
from ksvd_denoise.options import Crop
from ksvd_denoise.pipeline.destinations import (
    check_collisions,
    check_crop_destinations,
    check_outputs,
    is_in_place,
    remove_earlier_results,
)
from ksvd_denoise.pipeline.task import STDIO, FileOptions, FileTask

_OPTIONS = [
    options.inputs,
    click.option(
        "-o",
        "--output",
        metavar="PATH",
        help="A file, a directory (end a new one with /), or - for stdout.",
    ),
    click.option(
        "--suffix",
        default="",
        metavar="TEXT",
        help="Append this to each output's stem. Without --output, write beside the inputs.",
    ),
    click.option("--format", metavar="EXT", help="Output format: png, tif, jpg, webp, ..."),
    click.option(
        "--quality",
        type=click.IntRange(1, 100),
        metavar="Q",
        help="Quality of a lossy output. Default: JPEG 95, AVIF 90, WebP and JPEG XL lossless.",
    ),
    options.nodata,
    options.recursive,
    options.force,
    options.create_flag("--skip-existing", description="Skip inputs whose output exists."),
    options.create_flag(
        "--preserve-times", description="Give each output its input's modification time."
    ),
    options.create_flag(
        "--dry-run", description="Print each input and its output, and write nothing."
    ),
    options.jobs,
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    options.max_pixels,
    options.as_json,
    options.quiet,
]


class Plan(NamedTuple):
    """The tasks to run, those that `--skip-existing` skips, and the further files to write."""

    tasks: list[FileTask]
    skipped: list[FileTask]
    auxiliary_outputs: Sequence[Path]


@dataclass(frozen=True)
class Batch:
    """Which files to read, where to write them, and how to run and report."""

    inputs: tuple[Path, ...]
    output: str | None
    suffix: str
    file_options: FileOptions
    recursive: bool
    skip_existing: bool
    dry_run: bool
    jobs: int | None
    scheduler: str | None
    as_json: bool
    quiet: bool

    def __post_init__(self) -> None:
        if self.output is None and not self.suffix:
            raise OptionError(
                "missing option --output; or pass --suffix to write beside the inputs"
            )
        if self.output == "":
            raise OptionError("--output is empty")
        if any(separator in self.suffix for separator in ("/", os.sep)):
            raise OptionError(f"--suffix must not contain a path separator, got '{self.suffix}'")
        if self.file_options.overwrite and self.skip_existing:
            raise OptionError("--force and --skip-existing contradict each other")
        if self.output is not None:
            self._check_output(Path(self.output))
        elif STDIO in self.inputs:
            raise OptionError("stdin has no name to append --suffix to; pass --output")
        if self.scheduler and not find_spec("distributed"):
            raise OptionError(
                "--scheduler needs Dask; install ksvd-denoise with its [cluster] extra"
            )

    def _check_output(self, output: Path) -> None:
        """Raise `OptionError` if `output` contradicts the inputs or another option."""
        to_stdout, from_stdin = output == STDIO, STDIO in self.inputs
        if to_stdout and self.as_json:
            raise OptionError("--json and --output - both write to stdout")
        if to_stdout and sys.stdout is None:
            raise OptionError("--output - needs stdout, which is closed")
        if to_stdout and sys.stdout.isatty() and not self.dry_run:
            raise OptionError("--output - would write an image to the terminal")
        if from_stdin and self.is_directory_output:
            raise OptionError(
                "stdin must be the only input, and --output a file or -;"
                f" got {len(self.inputs)} input(s) and --output '{self.output}'"
            )
        if self.is_directory_output and self._is_file_name(output):
            raise OptionError(f"--output must be a directory for multiple inputs, got '{output}'")
        if not (self.is_directory_output or to_stdout or output.suffix or self.file_options.format):
            raise OptionError(f"--output '{output}' has no file extension; end a directory with /")
        if self.scheduler and (from_stdin or to_stdout):
            raise OptionError("--scheduler cannot be used with stdin or stdout")

    @property
    def has_single_input(self) -> bool:
        """Whether the inputs are one file."""
        return len(self.inputs) == 1 and not self.inputs[0].is_dir()

    @property
    def is_directory_output(self) -> bool:
        """Whether the results go into the directory `output`, or else those of their inputs."""
        return not self.has_single_input or self._is_directory_name()

    def plan_tasks(
        self,
        auxiliary_inputs: Sequence[Path],
        auxiliary_outputs: Sequence[Path] = (),
        crop: Crop | None = None,
        reference: Path | None = None,
    ) -> Plan:
        """Return the tasks, after checking that every output is safe to write."""
        tasks, references = self._create_tasks(reference)
        skipped: list[FileTask] = []
        if self.skip_existing:
            tasks = remove_earlier_results(tasks)
        auxiliary_inputs = [*auxiliary_inputs, *references]
        check_collisions(tasks, auxiliary_inputs)
        check_crop_destinations(tasks, crop)
        for task in filter(is_in_place, tasks if self.scheduler else ()):
            raise OptionError(
                f"--scheduler may run a file twice, so it cannot replace '{task.source}'"
            )
        if self.skip_existing:
            tasks, skipped = partition_by_existence(tasks)
        check_outputs(
            tasks,
            auxiliary_inputs,
            auxiliary_outputs,
            create_directories=self.output is not None and self.is_directory_output,
            dry_run=self.dry_run,
        )
        return Plan(tasks, skipped, auxiliary_outputs)

    def _is_directory_name(self) -> bool:
        """Return whether `output` is absent, is an existing directory, or ends with a separator."""
        return not self.output or self.output.endswith(("/", os.sep)) or Path(self.output).is_dir()

    def _is_file_name(self, output: Path) -> bool:
        """Return whether `output` is stdout, an existing file, or named like an image."""
        is_image_name = get_format_for_path(output) is not None and not self._is_directory_name()
        return is_image_name or output == STDIO or output.is_file()

    def _create_tasks(self, reference: Path | None) -> tuple[list[FileTask], list[Path]]:
        """Return a task for each input image, and the images in a `reference` directory."""
        output, file_options = Path(self.output) if self.output else None, self.file_options
        report = partial(print_unsupported, quiet=self.quiet)
        exclude = filter(None, [output, reference])
        images = find_images(
            self.inputs, recursive=self.recursive, on_unsupported=report, exclude=exclude
        )
        if output and not self.is_directory_output:
            tasks = [
                FileTask(self.inputs[0], output, file_options.select_format(output), file_options)
            ]
        else:
            tasks = plan_directory_tasks(images, output, file_options)
        if self.suffix:
            tasks = remove_suffixed_results(tasks, self.suffix)
            tasks = [append_suffix(task, self.suffix) for task in tasks]
            if (n_ignored := len(images) - len(tasks)) and not self.quiet:
                print_line(f"ignored {n_ignored} of the inputs as earlier results of --suffix")
        if not (reference and reference.is_dir()):
            return [replace(task, reference=reference) for task in tasks], []
        references = find_images(
            [reference], recursive=self.recursive, on_unsupported=lambda _: None
        )
        return match_references(tasks, images, reference, references), list(references)


def add_batch_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options of `Batch` to a command, which receives a `Batch` as its first argument."""

    @wraps(command)
    def call_with_batch(**values: Any) -> int:
        """Collect the batch's options, and pass the others on."""
        resolve_exclusive_options(values)
        file_values = {field.name: values.pop(field.name) for field in fields(FileOptions)}
        values["file_options"] = FileOptions(**file_values)
        batch = Batch(**{field.name: values.pop(field.name) for field in fields(Batch)})
        if not batch.is_directory_output and has_precedence("output", "suffix"):
            batch = replace(batch, suffix="")  # A default must not rename a named output file.
        return command(batch, **values)

    decorated: Callable[..., int] = call_with_batch
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
