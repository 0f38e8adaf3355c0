"""Finding the image files that the command's arguments name."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ksvd_denoise.errors import FileError, wrap_file_errors
from ksvd_denoise.io.registry import get_format_for_path
from ksvd_denoise.pipeline.task import STDIO


def find_images(
    inputs: Iterable[Path],
    *,
    recursive: bool,
    on_unsupported: Callable[[list[Path]], None],
    exclude: Iterable[Path] = (),
) -> dict[Path, Path]:
    """Map each input file, and each image in an input directory, to its relative output path.

    Hidden entries, links to directories and the directories in `exclude` are ignored. Other entries
    that are not images, such as pipes and files of other formats, go to `on_unsupported`.
    """
    excluded = set(map(os.path.realpath, exclude))
    unsupported: list[Path] = []

    def scan_directory(directory: Path) -> Iterator[Path]:
        """Yield the images in `directory`, sorted by name."""
        with wrap_file_errors(directory), os.scandir(directory) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            path = directory / entry.name
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                is_special = not entry.is_file() and path.exists()  # Reading a pipe could block.
                if get_format_for_path(path) and not is_special:
                    yield path
                else:
                    unsupported.append(path)
            elif recursive and not entry.is_symlink() and os.path.realpath(path) not in excluded:
                yield from scan_directory(path)

    relative_paths: dict[Path, Path] = {}
    for path in inputs:
        if path == STDIO or not path.is_dir():
            relative_paths.setdefault(path, Path(path.name))
        elif images := list(scan_directory(path)):
            relative_paths |= {image: image.relative_to(path) for image in images}
        else:
            hint = "" if recursive else "; pass --recursive to search subdirectories"
            on_unsupported(unsupported)
            raise FileError(path, f"no images in this directory{hint}")
    on_unsupported(unsupported)
    return relative_paths
