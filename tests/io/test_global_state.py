"""The library changes no process-wide state, and the command silences other libraries itself."""

import io
import subprocess
import sys
from pathlib import Path

import pillow_heif
import pytest
from astropy.io import fits
from image_files import (
    assert_identical,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    read_first_plane,
    rewrite_file,
)
from microscopy_files import ND2_SIGNATURE, encode_czi, encode_lif
from PIL import Image

from benchmarks.raw import encode_noisy_dng

COMPARE_STATE_SCRIPT = """
import io, logging, os, pathlib, sys, warnings
import astropy.io.fits, imagecodecs, imageio.v3, mrcfile, nibabel, numpy, pillow_heif, rawpy
import czifile, liffile, nd2, scipy.io, tifffile
from microscopy_files import create_nd2_class
from PIL import Image, ImageCms, ImageFile

def get_state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        "warnings": list(warnings.filters),
        "logging": logging.root.manager.disable,
        "loggers": {
            logger.name: (logger.level, list(logger.handlers))
            for logger in loggers
            if getattr(logger, "handlers", None) or getattr(logger, "level", None)
        },
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, set(Image.OPEN)),
        "pillow_heif": {k: repr(v) for k, v in vars(pillow_heif.options).items() if k.isupper()},
        "NumPy": numpy.geterr(),
        "environment": dict(os.environ),
    }

nd2.ND2File = create_nd2_class("YX", numpy.zeros((8, 8), "u1"))
Image.init()
before = get_state()

from ksvd_denoise.io.image import open_image, write_image
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.io.registry import FORMATS
from ksvd_denoise.parallel import limit_threads

contents = [pathlib.Path(name).read_bytes() for name in sys.argv[1:]]
for name, format in FORMATS.items():
    if not format.default_output_format:
        pixels = numpy.zeros((8, 8, 3) if name == "ppm" else (8, 8), "u1")
        write_image(stream := io.BytesIO(), name, [Plane(pixels)])
        contents.append(stream.getvalue())
formats_read = set()
for content in contents:
    with limit_threads(1), open_image(content) as image:
        image.read_plane(0)
        formats_read.add(image.format)
assert formats_read == set(FORMATS), formats_read
after = get_state()
for key in before:
    assert after[key] == before[key], (before[key], after[key])
"""


def test_reading_and_writing_every_format_changes_no_global_state(tmp_path):
    pillow_heif.from_bytes("RGB", (16, 16), bytes(768)).save(tmp_path / "a.heic")
    (tmp_path / "a.dng").write_bytes(
        encode_noisy_dng(generate_noise(64, 64, 3), electrons=500, seed=0)
    )
    (tmp_path / "a.czi").write_bytes(encode_czi([({}, generate_noise(8, 8))]))
    (tmp_path / "a.lif").write_bytes(encode_lif([("a", "YX", generate_noise(8, 8), {})]))
    (tmp_path / "a.nd2").write_bytes(ND2_SIGNATURE)
    command = [sys.executable, "-c", COMPARE_STATE_SCRIPT, *tmp_path.iterdir()]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["jpeg", "webp", "avif", "bmp", "gif"])
def test_pillow_size_limit_does_not_apply(monkeypatch, format):
    source = encode_with_pillow(generate_noise(700, 400), "PNG")  # More than one chunk of rows.
    expected_content = rewrite_file(source, format)
    expected_pixels = read_first_plane(expected_content).pixels
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert rewrite_file(source, format) == expected_content
    assert_identical(read_first_plane(expected_content).pixels, expected_pixels)


@pytest.mark.filterwarnings("error")
def test_irregular_metadata_causes_no_warning():
    read_first_plane(
        encode_with_pillow(generate_noise(8, 8), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0")
    )
    read_first_plane(
        encode_with_tifffile(
            generate_noise(6, 5), extratags=[(33628, "I", 2, (0, 0)), (33629, "2I", 1, (0, 0))]
        )
    )


def test_command_prints_no_warning_or_log_record_of_a_library(tmp_path):
    fits.PrimaryHDU(generate_noise(16, 16)).writeto(stream := io.BytesIO())
    (tmp_path / "a.fits").write_bytes(stream.getvalue()[:-100])  # Without the full padding.
    invalid_orientation = (274, "H", 1, 99)
    (tmp_path / "b.tif").write_bytes(
        encode_with_tifffile(generate_noise(16, 16), extratags=[invalid_orientation])
    )
    command = [sys.executable, "-m", "ksvd_denoise", "a.fits", "b.tif", "-o", "out/", "-q"]
    options = ["--sigma", "0", "--hot-pixels", "keep"]
    result = subprocess.run(command + options, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
