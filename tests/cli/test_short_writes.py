"""A short write is an error, and leaves the previous file intact."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

resource = pytest.importorskip("resource")

EXTENSIONS = "png tif jpg webp avif jxl bmp gif pgm fits npy mrc nii nii.gz npy.gz"
COMMAND_LINES = [
    *(f"grey_noisy.png --sigma 0 -o out.{extension}" for extension in EXTENSIONS.split()),
    "noisy.png --sigma 10 --preset fast -o out.bmp",
    "show dct -o out.jpg",
    "train grey_clean.png --sigma 0 --atoms 16 --iterations 1 -o out.npz",
]


@contextmanager
def limit_file_size(byte_count):
    """Make `write(2)` return a short count at `byte_count` and then fail, as on a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("fraction", [0.5, 0.999])
@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_short_write_keeps_the_previous_file(run_cli, command_line, fraction):
    output = Path(command_line.split()[-1])
    assert run_cli(command_line).status == 0
    complete_size = output.stat().st_size
    output.write_bytes(b"previous")
    with limit_file_size(int(fraction * complete_size)):
        command_result = run_cli(f"{command_line} --force")
    assert command_result.status == 1
    assert f"{output}: File too large" in command_result.stderr
    assert output.read_bytes() == b"previous"
    assert not list(Path().glob(".ksvd-*"))


@pytest.mark.parametrize("command_line", ["noisy.png --sigma 0 -o -", "noise noisy.png --json"])
def test_short_write_to_unbuffered_stdout_is_an_error(command_line):
    with Path("redirected").open("wb") as stdout:
        process = subprocess.run(
            [sys.executable, "-m", "ksvd_denoise", *command_line.split()],
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1] == "Error: stdout: File too large"
