"""A disk cache of compiled kernels that never returns stale code and never raises.

It replaces numba's cache, which misses a change to a callee in another file, fails on a corrupt
entry, and imports 200 compiler modules that loading does not need.

All entries are keyed by one digest of the sources in `KERNEL_PACKAGES`. numba compiles global
values into the machine code, so a kernel must use no constant, subroutine or named tuple from
another package. tests/test_kernel_cache.py checks this.
"""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

KERNEL_PACKAGES = ("kernels", "sparse", "patches", "stages")

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _SourceSnapshot:
    """The source files in `KERNEL_PACKAGES`, as they were at construction.

    Attributes
    ----------
    file_versions : dict
        The `_get_file_version` of each path. Empty if a source file cannot be read.
    digest : str
        Digest of the files' names and contents, and of the compiler's version.
    """

    def __init__(self) -> None:
        self.file_versions: dict[Path, tuple[int, ...]] = {}
        content_hash = hashlib.sha256()
        try:
            for package in KERNEL_PACKAGES:
                for path in sorted((_PACKAGE_DIRECTORY / package).rglob("*.py"), key=str):
                    self.file_versions[path] = _get_file_version(path)
                    content_hash.update(os.fsencode(path.name) + b"\0" + path.read_bytes() + b"\0")
        except OSError:
            self.file_versions = {}
        library_versions = numba.__version__, llvmlite.__version__, np.__version__
        self.digest = _compute_digest(content_hash.digest(), library_versions)

    def is_current(self) -> bool:
        """Return whether no file has been modified, replaced or deleted since construction."""
        try:
            return all(
                _get_file_version(path) == version for path, version in self.file_versions.items()
            )
        except OSError:
            return False


def _get_file_version(path: Path) -> tuple[int, ...]:
    """Return values that change when `path` is written, even if an installer restores its mtime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _compute_digest(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `repr(parts)`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


# Every module that defines a kernel imports this one first, so the snapshot precedes them all.
_SOURCES = _SourceSnapshot()


def is_cacheable(function: Callable[..., Any]) -> bool:
    """Return whether the digest covers the source file of `function`.

    It does not for a function outside `KERNEL_PACKAGES`, or in an installation without sources.
    """
    return Path(function.__code__.co_filename) in _SOURCES.file_versions


class KernelCache:
    """The cache entries of one kernel, with the interface that numba's dispatcher calls.

    An entry is a checksum followed by a pickle, so a corrupt or truncated entry is a cache miss.
    So is any other failure, including a change to numba's private `_reduce` and `_rebuild`.

    If the sources change while the process runs, its modules may be of mixed versions that no
    digest describes. From then on it neither loads nor saves entries.

    Parameters
    ----------
    function : callable
        The Python function that the kernel is compiled from.
    """

    cache_path = None  # Read by the dispatcher's `stats`.

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached `CompileResult` for `signature`, or None on a cache miss."""
        if not _SOURCES.is_current():
            return None
        for directory in _iter_search_directories():
            with suppress(Exception):
                path = directory / self._get_entry_name(signature, context.codegen())
                entry = path.read_bytes()
                checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
                if checksum == hashlib.sha256(payload).digest():
                    state = pickle.loads(payload)
                    return numba.core.compiler.CompileResult._rebuild(context, *state)
        return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Write `compile_result` to the first writable cache directory, ignoring any failure."""
        with suppress(Exception):
            # Dynamic globals are addresses that are valid in this process only.
            if compile_result.library.has_dynamic_globals or not _SOURCES.is_current():
                return
            *_, directory = _iter_search_directories()
            path = directory / self._get_entry_name(signature, compile_result.codegen)
            payload = numba.core.serialize.dumps(compile_result._reduce())
            path.unlink(missing_ok=True)  # It may be read-only, or owned by another user.
            path.write_bytes(hashlib.sha256(payload).digest() + payload)
            _remove_stale_entries(directory)

    def _get_entry_name(self, signature: Any, codegen: Any) -> str:
        """Return the file name for these sources, closure values, argument types and processor."""
        closure_values = [cell.cell_contents for cell in self._function.__closure__ or ()]
        overload_digest = _compute_digest(
            (self._function.__qualname__, self._function.__code__.co_firstlineno),
            numba.core.serialize.dumps(closure_values) if closure_values else None,
            [str(argument_type) for argument_type in signature],
            (sys.implementation.cache_tag, codegen.magic_tuple(), numba.config.BOUNDSCHECK),
        )
        return f"{_SOURCES.digest}-{self._function.__module__}-{overload_digest}.kernel"


def _remove_stale_entries(directory: Path) -> None:
    """Delete the entries in `directory` that were compiled from other sources."""
    for path in directory.glob("*.kernel"):
        if not path.name.startswith(_SOURCES.digest):
            path.unlink(missing_ok=True)


def _iter_search_directories() -> Iterator[Path]:
    """Yield the candidate directories, up to and including the first writable one.

    A read-only directory may still hold entries, for example from an administrator's first run.
    """
    for directory in _iter_candidate_directories():
        yield directory
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK | os.X_OK):
                return


def _iter_candidate_directories() -> Iterator[Path]:
    """Yield the possible cache directories of this installation, in order of preference."""
    installation_name = f"ksvd-denoise-{_compute_digest(str(_PACKAGE_DIRECTORY))}"
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, installation_name)
    # Not inside the package: files left there after an uninstall import as a namespace package.
    yield _PACKAGE_DIRECTORY.parent / "__pycache__" / "ksvd-denoise"
    with suppress(RuntimeError):  # There is no home directory.
        yield _get_user_cache_directory() / installation_name
    if temporary_directory := _create_private_temporary_directory():
        yield temporary_directory / installation_name


def _get_user_cache_directory() -> Path:
    """Return the platform's per-user cache directory."""
    if configured := os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME"):
        return Path(configured)
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def _create_private_temporary_directory() -> Path | None:
    """Return a temporary directory that only this user can write to, or None if there is none.

    Ownership and mode are checked because cache entries are executable code.
    """
    try:
        directory = Path(tempfile.gettempdir()) / f"ksvd-denoise-{os.getuid()}"
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
    except OSError, AttributeError:  # Windows has no `os.getuid`.
        return None
    is_private = status.st_uid == os.getuid() and status.st_mode == 0o40700
    return directory if is_private else None
