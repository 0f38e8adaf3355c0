"""Time and memory of each operation by image size, through the library and the command."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

from benchmarks import peers
from benchmarks.command import measure_command
from benchmarks.common import (
    add_noise,
    convert_to_uint8,
    create_bayer_mosaic,
    create_montage,
    denoise_image,
    print_table,
    time_call,
)
from ksvd_denoise import demosaic, estimate_noise, inpaint, train_dictionary

SIGMA = 15
IMAGE_SHAPES = {"256×256": (256, 256), "2 MP": (1200, 1680), "24 MP": (4000, 6000)}
STACK_SHAPES = (1000, 30, 40), (16, 256, 256), (6, 2048, 2048)
DRIFT_PERIOD = 64  # A stack's scene moves by one row per plane, and restarts after this many.


def run_benchmark(data_directory):
    """Print the tables for single images and for stacks."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print_table(
            f"Seconds for 16-bit colour with σ {SIGMA} of 255, not given; the command uses TIFF",
            "size | operation | library | command | command's peak MiB",
            (
                row
                for size_name in IMAGE_SHAPES
                for row in _measure_operations(data_directory, size_name, directory)
            ),
        )
        print_table(
            "Grey stacks, through the command",
            "planes | seconds | seconds per megapixel | peak MiB",
            _measure_stacks(directory),
        )


def _measure_operations(data_directory, size_name, directory):
    """Yield a table row for each operation on one image size, using `directory` for files."""
    clean = create_montage(*IMAGE_SHAPES[size_name])
    # Noise is added in chunks of rows, which bounds the size of the float64 temporaries.
    noisy_chunks = [
        convert_to_uint8(add_noise(row_chunk, SIGMA, seed))
        for seed, row_chunk in enumerate(np.array_split(clean, 8))
    ]
    noisy = np.concatenate(noisy_chunks) * np.uint16(257)
    missing_mask = np.random.default_rng(0).random(clean.shape[:2]) < 0.5
    mosaic = create_bayer_mosaic(clean)
    tifffile.imwrite(directory / "noisy.tif", noisy)
    tifffile.imwrite(directory / "clean.tif", clean)
    tifffile.imwrite(directory / "mask.tif", missing_mask.astype(np.uint8))
    tifffile.imwrite(directory / "mosaic.tif", mosaic)

    # Each operation is a library call and the equivalent command-line arguments.
    output = "-o out.tif --force"
    operations = {
        preset: (
            partial(denoise_image, noisy, preset=preset),
            f"noisy.tif {output} --preset {preset}",
        )
        for preset in ("fast", "standard", "best", "classic")
    }
    operations |= {
        "standard, tune": (
            partial(denoise_image, noisy, mode="tune"),
            f"noisy.tif {output} --mode tune",
        ),
        "noise": (partial(estimate_noise, noisy, channel_axis=2), "noise noisy.tif"),
        "inpaint 50%": (
            partial(inpaint, clean, missing_mask, channel_axis=2),
            f"inpaint clean.tif --mask mask.tif {output}",
        ),
        "demosaic": (
            partial(demosaic, mosaic, "RGGB"),
            f"demosaic mosaic.tif --pattern RGGB {output}",
        ),
        "train": (
            partial(train_dictionary, [clean], n_iterations=5, n_patches=40_000, sigma=0),
            "train clean.tif -o out.npz --force --iterations 5 --patches 40000 --sigma 0",
        ),
    }
    repeats = 2 if size_name == "256×256" else 1  # The first size also loads the kernels.
    for name, (library_call, arguments) in operations.items():
        library_seconds = np.nan if size_name == "24 MP" else time_call(library_call, repeats)[0]
        yield [size_name, name, library_seconds, *measure_command(arguments, directory)]

    peers.compile_ffdnet(data_directory, noisy.shape)
    seconds, _ = time_call(partial(peers.denoise_ffdnet, data_directory, noisy / 257, SIGMA), 1)
    peers.compile_ffdnet.cache_clear()  # Frees its buffers before the next command is measured.
    yield [size_name, "FFDNet", seconds, "", ""]


def _measure_stacks(directory):
    """Yield a table row for each shape of a drifting grey stack, denoised by the command."""
    scene = create_montage(2048 + DRIFT_PERIOD, 2048)[..., 1]
    for plane_count, height, width in STACK_SHAPES:
        planes = []
        for index in range(plane_count):
            top = index % DRIFT_PERIOD
            clean = scene[top : top + height, :width]
            planes.append(convert_to_uint8(add_noise(clean, SIGMA, index)))
        stack = np.array(planes)
        tifffile.imwrite(directory / "stack.tif", stack, imagej=True, metadata={"axes": "TYX"})
        seconds, peak_mib = measure_command("stack.tif -o out.tif --force", directory)
        yield [f"{plane_count} of {height}×{width}", seconds, seconds / stack.size * 1e6, peak_mib]
