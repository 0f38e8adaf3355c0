"""The output path and the reference of each input of a batch."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os.path import realpath
from pathlib import Path

from ksvd_denoise.errors import FileError
from ksvd_denoise.io.registry import FORMATS, get_format_for_path, get_suffix, split_name
from ksvd_denoise.pipeline.task import STDIO, FileOptions, FileTask
lazy from ksvd_denoise.batch.local import read_plane_infos


def plan_directory_tasks(
    relative_paths: Mapping[Path, Path], output_directory: Path | None, options: FileOptions
) -> list[FileTask]:
    """Return a task for each source, whose result has its relative path in `output_directory`.

    Without that directory, the result is beside the source. The extension changes if `options`
    request a format, or the source's format cannot store the result.
    """
    requested_format, tasks = options.select_format(), []
    for source, relative_path in relative_paths.items():
        path = output_directory / relative_path if output_directory else source
        task = FileTask(source, path, None, options)
        extension = options.format if requested_format else _get_fallback_extension(task)
        if extension:
            stem = path.name.removesuffix(get_suffix(path))
            path = path.with_name(f"{stem}.{extension.removeprefix('.')}")
            task = replace(
                task, destination=path, format=requested_format or get_format_for_path(path)
            )
        tasks.append(task)
    return tasks


def _get_fallback_extension(task: FileTask) -> str | None:
    """Return the extension for the result of a source whose own format cannot store it."""
    name = get_format_for_path(task.source)
    if name and (fallback := FORMATS[name].default_output_format):
        return FORMATS[name].default_output_suffix or FORMATS[fallback].suffixes[0]
    # Only opaque grey is written as GIF.
    infos = read_plane_infos(task) if name == "gif" else []
    return ".png" if any(info.n_channels > 1 or info.has_alpha for info in infos) else None


def append_suffix(task: FileTask, suffix: str) -> FileTask:
    """Return `task` with `suffix` appended to the stem of its destination."""
    if task.destination == STDIO:
        return task
    stem, extension = split_name(task.destination)
    return replace(task, destination=task.destination.with_name(f"{stem}{suffix}{extension}"))


def remove_suffixed_results(tasks: Sequence[FileTask], suffix: str) -> list[FileTask]:
    """Return `tasks` without those whose source is the result of an earlier run with `suffix`.

    That is a source with the directory and stem of another task's result. Its extension may
    differ, because the earlier run may have had another format.
    """
    result_keys = {_get_stem_key(append_suffix(task, suffix).destination) for task in tasks}
    return [task for task in tasks if _get_stem_key(task.source) not in result_keys]


def _get_stem_key(path: Path) -> tuple[str, str]:
    """Return the real directory of `path`, and its name without the extension."""
    return realpath(path.parent), split_name(path)[0]


def match_references(
    tasks: Sequence[FileTask],
    relative_paths: Mapping[Path, Path],
    directory: Path,
    references: Collection[Path],
) -> list[FileTask]:
    """Return `tasks`, each with the file of `references` at its relative path in `directory`.

    The extension may differ. A task without a match gets a missing file, and so fails when it runs.
    """
    paths_by_stem = defaultdict(list)
    for path in references:
        paths_by_stem[path.parent, split_name(path)[0]].append(path)
    matched = []
    for task in tasks:
        path = directory / relative_paths[task.source]
        candidates = paths_by_stem[path.parent, split_name(path)[0]]
        if candidates and path not in candidates:
            path, *others = candidates
            if others:
                raise FileError(task.source, f"reference is ambiguous: {path} or {others[0]}")
        matched.append(replace(task, reference=path))
    return matched


def partition_by_existence(tasks: Sequence[FileTask]) -> tuple[list[FileTask], list[FileTask]]:
    """Return the tasks whose result does not exist yet, and those whose result does."""
    remaining: list[FileTask] = []
    finished: list[FileTask] = []
    for task in tasks:
        exists = task.destination != STDIO and task.destination.is_file()
        (finished if exists else remaining).append(task)
    return remaining, finished
