"""Atomic file writes: the destination gets the complete content or stays unchanged."""

import io
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ksvd_denoise.errors import InputError

# The temporary files and directories that exist now, for `abort_writes`.
_scratch_files: dict[Path, BinaryIO] = {}
_scratch_directories: set[Path] = set()
_scratch_lock = threading.RLock()


class CheckedStream(io.BufferedRandom):
    """A file stream that hides its descriptor, so that every write is complete or raises.

    Given a descriptor, Pillow's encoders call `write(2)` themselves and ignore a short count.
    """

    def fileno(self) -> int:
        """Raise `io.UnsupportedOperation`, as an in-memory stream does."""
        raise io.UnsupportedOperation("fileno")


def check_writable(path: Path) -> None:
    """Raise `InputError` unless a file can be created at `path`, whose directory must exist.

    An existing file must be replaceable without a change of its owner or group.
    """
    try:
        with _open_scratch_file(path) as (scratch_path, _):
            _copy_permissions(path, scratch_path)
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}") from error


def is_case_insensitive(path: Path) -> bool:
    """Return whether the file system on which `path` would be created ignores case in names."""
    directory = next(parent for parent in path.absolute().parents if parent.is_dir())
    with _open_scratch_file(_generate_scratch_path(directory)) as (scratch_path, _):
        return scratch_path.with_name(scratch_path.name.upper()).exists()


@contextmanager
def write_atomically(
    path: Path, *, overwrite: bool, mtime_ns: int | None = None
) -> Iterator[BinaryIO]:
    """Yield a seekable, readable stream that becomes `path` if the block ends without an error.

    Unless `overwrite` is true, `InputError` is raised if `path` exists when the block ends.
    `mtime_ns` is the modification time of the file, by default the present.
    """
    with _open_scratch_file(path) as (scratch_path, stream):
        with stream:
            _copy_permissions(path, scratch_path)
            yield stream
            stream.flush()
            os.fsync(stream.raw.fileno())
        if mtime_ns is not None:
            os.utime(scratch_path, ns=(scratch_path.stat().st_atime_ns, mtime_ns))
        commit_file(scratch_path, path, overwrite=overwrite)


def commit_file(scratch_path: Path, path: Path, *, overwrite: bool) -> None:
    """Make the complete file `scratch_path` appear at `path`, on the same file system.

    Unless `overwrite` is true, `InputError` is raised if `path` exists. `scratch_path` may remain
    as a hard link, which the caller deletes.
    """
    _copy_permissions(path, scratch_path)
    if overwrite:
        scratch_path.replace(path)
        return
    try:
        path.hardlink_to(scratch_path)  # Unlike a rename, this fails if `path` exists.
    except OSError as error:
        if os.path.lexists(path):
            raise InputError("the output file already exists, and overwrite=False") from error
        scratch_path.rename(path)  # Memory cards and some network shares have no hard links.


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and delete it with its content afterwards."""
    directory = _generate_scratch_path(parent)
    with _scratch_lock:
        directory.mkdir()
        _scratch_directories.add(directory)
    try:
        with suppress(OSError):  # Every user who can write to `parent` can write to it.
            shutil.copymode(parent, directory)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        with _scratch_lock:
            _scratch_directories.remove(directory)


def abort_writes() -> None:
    """Delete all scratch files and directories. Call it only immediately before exiting.

    The lock is never released, so other threads block when they start or end a write.
    """
    _scratch_lock.acquire()
    for scratch_path, stream in _scratch_files.items():
        with suppress(OSError):
            stream.close()  # Windows cannot delete an open file.
        scratch_path.unlink(missing_ok=True)
    for directory in _scratch_directories:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _open_scratch_file(path: Path) -> Iterator[tuple[Path, CheckedStream]]:
    """Yield the path and stream of a new file in the directory of `path`, and then delete it."""
    if path.exists() and not path.is_file():
        raise InputError("cannot be written: it is a directory or a device")
    scratch_path = _generate_scratch_path(path.parent)
    with _scratch_lock:
        stream = _scratch_files[scratch_path] = CheckedStream(io.FileIO(scratch_path, "x+"))
    try:
        with stream:
            yield scratch_path, stream
    finally:
        with _scratch_lock:
            scratch_path.unlink(missing_ok=True)
            del _scratch_files[scratch_path]


def _generate_scratch_path(directory: Path) -> Path:
    """Return a random hidden path in `directory`."""
    return directory / f".ksvd-{os.urandom(8).hex()}.part"


def _copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the owner, group, mode and extended attributes of `source`, if it exists.

    Raise `InputError` if this user cannot assign that owner and group.
    """
    if not source.exists():
        return
    old, new = source.lstat(), destination.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(destination, old.st_uid, old.st_gid)
    except OSError as error:
        raise InputError(
            f"cannot be replaced without changing its owner (uid {old.st_uid}, gid {old.st_gid});"
            " choose another output"
        ) from error
    with suppress(OSError):
        shutil.copystat(source, destination)  # Access control lists are extended attributes.
        destination.chmod(source.stat().st_mode & 0o777)
        os.utime(destination, ns=(new.st_atime_ns, new.st_mtime_ns))
