"""Camera raw: denoising the sensor values, against developing first and denoising afterwards."""

import io
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile

from benchmarks.common import (
    INTERIOR,
    compute_psnr,
    create_bayer_mosaic,
    denoise_image,
    print_table,
    read_images,
)
from ksvd_denoise.cli.commands import run_command
from ksvd_denoise.io.image import open_image

BLACK_LEVEL, WHITE_LEVEL = 512, 16383  # Black and white levels of the simulated 14-bit sensor.
READ_NOISE = 3  # Standard deviation, in electrons.
NEUTRAL_RESPONSE = np.array([0.5, 1.0, 0.65])  # The sensor's RGB response to white.
SRGB_TO_SENSOR = np.array([[0.66, 0.30, 0.04], [0.11, 0.72, 0.17], [0.02, 0.26, 0.72]])
XYZ_TO_SRGB = np.array(
    [[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]]
)
RATIONAL_DENOMINATOR = 10**4


def run_benchmark(data_directory):
    """Print the PSNR of four ways to develop simulated raw files of Kodak24."""
    images = list(read_images(data_directory / "kodak24").values())
    print_table(
        "Kodak24 as noisy DNG files: PSNR in dB, excluding a border of 10 pixels",
        "electrons at white | LibRaw alone | LibRaw, then denoised | demosaicked, then denoised"
        " | sensor values denoised | gain over LibRaw, then denoised",
        (_score_exposure(images, electrons) for electrons in (300, 1000, 4000)),
    )


def encode_noisy_dng(image, electrons, seed, extra_tags=()):
    """Return the bytes of a 14-bit RGGB DNG file that simulates a noisy exposure of `image`.

    Parameters
    ----------
    image : array of shape (height, width, 3)
        The scene, in sRGB on a scale of 0 to 255.
    electrons : float
        The mean electron count at the white level, which sets the Poisson noise.
    seed : int
        The seed of the noise.
    extra_tags : iterable of tuple
        TIFF tags to add or replace, in the form of tifffile's `extratags`.
    """
    srgb = image / 255
    linear_rgb = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    rgb_to_sensor = NEUTRAL_RESPONSE[:, None] * SRGB_TO_SENSOR
    rng = np.random.default_rng(seed)
    counts = rng.poisson(electrons * create_bayer_mosaic(linear_rgb @ rgb_to_sensor.T))
    counts = counts + rng.normal(0, READ_NOISE, counts.shape)
    mosaic = np.rint(BLACK_LEVEL + counts / electrons * (WHITE_LEVEL - BLACK_LEVEL)).clip(
        0, WHITE_LEVEL
    )
    tags = [
        (33421, "H", 2, (2, 2)),  # CFARepeatPatternDim
        (33422, "B", 4, (0, 1, 1, 2)),  # CFAPattern
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50708, "s", 0, "Simulated sensor"),  # UniqueCameraModel
        (50714, "H", 1, BLACK_LEVEL),  # BlackLevel
        (50717, "H", 1, WHITE_LEVEL),  # WhiteLevel
        (50721, "2i", 9, _encode_rationals(rgb_to_sensor @ XYZ_TO_SRGB)),  # ColorMatrix1
        (50728, "2I", 3, _encode_rationals(NEUTRAL_RESPONSE)),  # AsShotNeutral
        (50778, "H", 1, 21),  # CalibrationIlluminant1: D65
        *extra_tags,
    ]
    tags = list({tag[0]: tag for tag in tags}.values())
    stream = io.BytesIO()
    tifffile.imwrite(stream, mosaic.astype("u2"), photometric="cfa", extratags=tags, metadata=None)
    return stream.getvalue()


def _encode_rationals(values):
    """Return `values` as TIFF rationals: a flat list of alternating numerators and denominators."""
    terms = []
    for value in np.ravel(values):
        terms += [round(value * RATIONAL_DENOMINATOR), RATIONAL_DENOMINATOR]
    return terms


def _score_exposure(images, electrons):
    """Return the table row with the mean scores of `images` at `electrons` at white."""
    scores = [_score_image(image, electrons, seed) for seed, image in enumerate(images)]
    libraw, libraw_denoised, demosaicked_denoised, sensor_denoised = np.mean(scores, axis=0)
    gain = sensor_denoised - libraw_denoised
    return [electrons, libraw, libraw_denoised, demosaicked_denoised, sensor_denoised, gain]


def _score_image(clean, electrons, seed):
    """Return the PSNR of the four developments of one simulated raw file, in table order."""
    dng_bytes = encode_noisy_dng(clean, electrons, seed)
    with open_image(dng_bytes) as image:
        developed = image.read_plane(0).pixels
    demosaicked = _develop_with_command(dng_bytes, "--sigma", "0")
    results = [
        developed,
        denoise_image(developed),
        denoise_image(demosaicked),
        _develop_with_command(dng_bytes),
    ]
    # Dividing by 257 maps 16-bit values to the scale of 0 to 255.
    return [compute_psnr(result[INTERIOR] / 257, clean[INTERIOR]) for result in results]


def _develop_with_command(dng_bytes, *options):
    """Return the 16-bit RGB image that the command, given `options`, makes of a DNG file."""
    with TemporaryDirectory() as directory:
        source, destination = Path(directory, "in.dng"), Path(directory, "out.tif")
        source.write_bytes(dng_bytes)
        run_command([str(source), "-o", str(destination), "--quiet", *options])
        return tifffile.imread(destination)
