"""Fixtures that run the command in a temporary directory of small sample images."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ksvd_denoise.cli.commands import run_command

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_images"


@dataclass
class CommandResult:
    """The exit status and the captured output of one command."""

    status: int
    stdout: str
    stderr: str

    @property
    def records(self):
        """The JSON objects that `--json` printed, one per line of stdout."""
        return [json.loads(line) for line in self.stdout.splitlines()]

    def has_error(self, message, status=1):
        """Return whether the command exited with `status` and one error containing `message`."""
        errors = [line for line in self.stderr.splitlines() if line.startswith("Error: ")]
        return self.status == status and len(errors) == 1 and message in errors[0]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The current directory of each test, which contains a 64×64 crop of each sample image."""
    monkeypatch.chdir(tmp_path)
    for sample_path in SAMPLE_DIRECTORY.glob("*.png"):
        with Image.open(sample_path) as image:
            image.crop((80, 32, 144, 96)).save(sample_path.name)
    return tmp_path


@pytest.fixture
def run_cli(capsys):
    def run_cli(command_line, *extra_arguments):
        """Run the command in-process. Only `command_line` is split at whitespace."""
        status = run_command([*command_line.split(), *extra_arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_cli


@pytest.fixture
def read_pixels():
    def read_pixels(path):
        """Decode the image at `path` with Pillow, independently of the package's readers."""
        with Image.open(path) as image:
            return np.array(image)

    return read_pixels


@pytest.fixture
def compute_psnr(read_pixels):
    def compute_psnr(path, reference_path):
        """Return the PSNR between two 8-bit image files, in dB."""
        errors = read_pixels(path).astype(float) - read_pixels(reference_path)
        return 10 * np.log10(255**2 / np.mean(errors**2))

    return compute_psnr


@pytest.fixture
def snapshot_files(working_directory):
    def snapshot_files():
        """Return the bytes of every file under the working directory, by path."""
        paths = working_directory.rglob("*")
        return {path: path.read_bytes() for path in paths if path.is_file()}

    return snapshot_files
