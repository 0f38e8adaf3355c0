"""Atomic writes: the destination contains the old file or the complete new one."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.atomic import check_writable, write_atomically


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.png"


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("overwrite", [False, True])
def test_file_appears_only_when_complete(path, overwrite):
    with write_atomically(path, overwrite=overwrite) as stream:
        stream.write(b"new")
        assert not path.exists()
    assert read_directory(path.parent) == {"out.png": b"new"}


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
def test_failure_leaves_only_the_old_file(path, failure):
    path.write_bytes(b"old")
    with pytest.raises(type(failure)), write_atomically(path, overwrite=True) as stream:
        stream.write(b"half")
        raise failure
    assert read_directory(path.parent) == {"out.png": b"old"}


def test_abrupt_exit_leaves_the_old_file(path):
    script = """
import os, pathlib, sys
from ksvd_denoise.io.atomic import write_atomically
with write_atomically(pathlib.Path(sys.argv[1]), overwrite=True) as stream:
    stream.write(bytes(100_000))
    os._exit(9)
"""
    path.write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert path.read_bytes() == b"old"


def test_aborted_file_is_closed_before_it_is_deleted(path):
    script = """
import os, pathlib, sys
from ksvd_denoise.io.atomic import abort_writes, write_atomically
with write_atomically(pathlib.Path(sys.argv[1]), overwrite=True) as stream:
    # Like Windows, delete only closed files.
    pathlib.Path.unlink = lambda path, missing_ok: stream.closed and os.unlink(path)
    abort_writes()
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert read_directory(path.parent) == {}


def test_file_created_during_the_write_is_not_replaced(path):
    with pytest.raises(InputError, match="already exists"), write_atomically(path, overwrite=False):
        path.write_bytes(b"other")
    assert read_directory(path.parent) == {"out.png": b"other"}


def test_file_system_without_hard_links(path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(errno.EPERM, "not permitted")

    monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    with write_atomically(path, overwrite=False) as stream:
        stream.write(b"new")
    assert read_directory(path.parent) == {"out.png": b"new"}


def test_replaced_file_keeps_its_permissions(path):
    path.touch(mode=0o600)
    with write_atomically(path, overwrite=True) as stream:
        stream.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_check_writable_leaves_no_file(path):
    check_writable(path)
    assert read_directory(path.parent) == {}
    for unwritable in (path / "no directory.png", path.parent):
        with pytest.raises(InputError, match="cannot be written"):
            check_writable(unwritable)
