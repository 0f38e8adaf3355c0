"""Checks, before any work, that outputs can be written without data loss. Imports no NumPy."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from os.path import lexists, realpath
from pathlib import Path

from ksvd_denoise.errors import FileError, OptionError, wrap_file_errors
from ksvd_denoise.io.atomic import check_writable, is_case_insensitive
from ksvd_denoise.options import Crop
from ksvd_denoise.pipeline.task import STDIO, FileTask

_OVERWRITE_HINT = "pass --force (overwrite=True) to replace it"


def is_in_place(task: FileTask) -> bool:
    """Return whether the result of `task` replaces its source."""
    return STDIO not in (task.source, task.destination) and _is_same_file(
        task.destination, task.source
    )


def remove_earlier_results(tasks: Sequence[FileTask]) -> list[FileTask]:
    """Return `tasks` without those whose source is the result of another, as in a resumed batch."""
    results = {realpath(task.destination) for task in tasks if not is_in_place(task)}
    return [task for task in tasks if not (is_in_place(task) and realpath(task.source) in results)]


def check_collisions(tasks: Sequence[FileTask], auxiliary_inputs: Iterable[Path]) -> None:
    """Reject two results with one path, and a result that would replace another task's input."""
    inputs: defaultdict[str, list[Path]] = defaultdict(list)
    for path in [*auxiliary_inputs, *(path for task in tasks for path in task.inputs)]:
        inputs[_normalize_path(path)].append(path)
    earlier_tasks: defaultdict[str, list[FileTask]] = defaultdict(list)
    for task in tasks:
        if (destination := task.destination) == STDIO:
            continue
        key = _normalize_path(destination)
        for earlier in earlier_tasks[key]:
            if _is_same_file(destination, earlier.destination):
                raise FileError(destination, f"output of both {earlier.source} and {task.source}")
        earlier_tasks[key].append(task)
        if any(_is_same_file(destination, path) for path in inputs[key]):
            if not is_in_place(task):
                raise FileError(destination, "is also an input; choose another output")
            if not task.options.overwrite:
                raise FileError(destination, f"is the input; {_OVERWRITE_HINT}")


def check_crop_destinations(tasks: Sequence[FileTask], crop: Crop | None) -> None:
    """Reject a `crop` that would replace the image that it is taken from."""
    for task in filter(is_in_place, tasks if crop else ()):
        raise OptionError(f"the result of crop cannot replace its input '{task.source}'")


def check_outputs(
    tasks: Sequence[FileTask],
    auxiliary_inputs: Iterable[Path],
    auxiliary_outputs: Iterable[Path],
    *,
    create_directories: bool = False,
    dry_run: bool = False,
) -> None:
    """Check that each task's result, and the auxiliary outputs of the first, can be written.

    A `dry_run` only examines permissions, where a real one creates directories and a trial file.
    """
    if not tasks:
        return
    overwrite = tasks[0].options.overwrite
    used_paths = [*auxiliary_inputs, *tasks[0].inputs, tasks[0].destination]
    for path in auxiliary_outputs:
        check_auxiliary_output(path, used_paths, overwrite=overwrite, dry_run=dry_run)
        used_paths.append(path)
    destinations = [task.destination for task in tasks]
    _check_writable_paths(
        destinations, overwrite=overwrite, create_directories=create_directories, dry_run=dry_run
    )


def check_auxiliary_output(
    path: Path, used_paths: Iterable[Path], *, overwrite: bool, dry_run: bool = False
) -> None:
    """Reject a figure or dictionary `path` that cannot be written, or is in `used_paths`."""
    if any(_is_same_file(path, other) for other in used_paths):
        raise FileError(path, "is also an input or another output; choose another path")
    _check_writable_paths([path], overwrite=overwrite, dry_run=dry_run)


def _check_writable_paths(
    paths: Iterable[Path], *, overwrite: bool, dry_run: bool, create_directories: bool = False
) -> None:
    """Raise `FileError` if a path exists and may not be replaced, or its directory is read-only."""
    paths = [path for path in paths if path != STDIO]
    for path in paths:
        with wrap_file_errors(path):
            if path.is_dir():
                raise FileError(path, "is a directory")
            if lexists(path) and not overwrite:
                raise FileError(path, f"already exists; {_OVERWRITE_HINT}")
            if lexists(path) and not dry_run:
                check_writable(path)
    for directory, path in {path.parent: path for path in paths}.items():
        with wrap_file_errors(path):
            if dry_run:
                _check_permission(path, create_directories=create_directories)
                continue
            if create_directories:
                directory.mkdir(parents=True, exist_ok=True)
            check_writable(path)


def _check_permission(path: Path, *, create_directories: bool) -> None:
    """Raise `FileError` unless `path`, or its first missing directory, could be created."""
    directory = (
        next(filter(lexists, path.absolute().parents)) if create_directories else path.parent
    )
    if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise FileError(path, f"cannot be written: {directory} is not a writable directory")


def _is_same_file(destination: Path, other: Path) -> bool:
    """Return whether writing `destination` would replace `other`."""
    if realpath(destination) == realpath(other):
        return True
    with wrap_file_errors(destination):
        is_equivalent = _normalize_path(destination) == _normalize_path(other)
        return is_equivalent and is_case_insensitive(destination)


def _normalize_path(path: Path) -> str:
    """Return a key that is equal for all paths that a case-insensitive file system may equate."""
    return unicodedata.normalize("NFD", realpath(path)).casefold()
