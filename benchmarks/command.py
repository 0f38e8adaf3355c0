"""Overhead of the command: start-up, compilation, file formats and batches."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import skimage.data
from PIL import Image

from benchmarks import peers
from benchmarks.common import (
    add_noise,
    convert_to_uint8,
    create_montage,
    denoise_image,
    print_table,
)

BM3D_SCRIPT = """
import bm3d, numpy as np
from PIL import Image
noisy = np.array(Image.open("grey.png")) / 255
clean = bm3d.bm3d(noisy, 25 / 255)
Image.fromarray(np.rint(255 * clean).clip(0, 255).astype(np.uint8)).save("peer.png")
"""
# A child process inherits its parent's peak RSS, so a small launcher starts and measures it.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""
BATCH_FILE_COUNT = 200
EXTENSIONS = "tif", "png", "jpg", "webp", "avif", "jxl", "ppm", "npy"


def run_benchmark(data_directory):
    """Print the tables of start-up, batch and file format times. `data_directory` is unused."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print_table(
            "Start-up and batches",
            "case | seconds | baseline | baseline seconds",
            [*_measure_startup(directory), _measure_batch(directory)],
        )
        print_table(
            "Seconds for 24 megapixels of 8-bit colour",
            "format | from BMP | to BMP | peak MiB | denoising a 512×512 crop",
            _measure_formats(directory),
        )


def measure_python(arguments, directory, **environment):
    """Run Python with the list `arguments` in `directory`; return seconds and peak RSS in MiB."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, *arguments]
    output = subprocess.check_output(command, cwd=directory, env=os.environ | environment)
    seconds, peak_mib = output.split()
    return float(seconds), int(peak_mib)


def measure_command(arguments, directory, **environment):
    """Run `ksvd-denoise` with the string `arguments`; return seconds and peak RSS in MiB."""
    return measure_python(["-m", "ksvd_denoise", *arguments.split()], directory, **environment)


def _measure_startup(directory):
    """Yield the table rows for `--help`, a run with an empty kernel cache, and one image."""

    def time_command(arguments):
        """Return the minimum time of three runs, in seconds."""
        return min(measure_command(arguments, directory)[0] for _ in range(3))

    grey = convert_to_uint8(add_noise(skimage.data.camera(), 25, 0))
    Image.fromarray(grey).save(directory / "grey.png")
    Image.fromarray(grey[:64, :64]).save(directory / "tiny.png")

    numpy_seconds = min(measure_python(["-c", "import numpy"], directory)[0] for _ in range(5))
    yield ["`--help`", f"{time_command('--help'):.3f}", "`import numpy`", f"{numpy_seconds:.3f}"]

    empty_cache = str(directory / "empty_cache")
    cold_seconds, _ = measure_command("tiny.png -o out.png", directory, NUMBA_CACHE_DIR=empty_cache)
    warm_seconds = time_command("tiny.png -o out.png --force")
    yield ["64×64, first run", cold_seconds, "later runs", warm_seconds]

    bm3d_seconds = float("nan")
    if peers.is_enabled("bm3d"):
        bm3d_seconds, _ = measure_python(["-c", BM3D_SCRIPT], directory)
    seconds = time_command("grey.png -o out.png --force")
    yield ["512×512 grey", seconds, "a script that calls BM3D", bm3d_seconds]


def _measure_batch(directory):
    """Return the table row that compares a batch of files with a loop over arrays."""
    camera = skimage.data.camera()
    images = [
        convert_to_uint8(add_noise(camera[index : index + 256, 128:384], 25, index))
        for index in range(BATCH_FILE_COUNT)
    ]
    (directory / "inputs").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / "inputs" / f"{index}.png")

    denoise_image(images[0])  # Loads the kernels before the timing starts.
    start = time.perf_counter()
    for image in images:
        denoise_image(image)
    loop_seconds = time.perf_counter() - start
    seconds, _ = measure_command("inputs -o outputs/", directory)
    return [f"{BATCH_FILE_COUNT} files of 256×256", seconds, "a loop over `denoise`", loop_seconds]


def _measure_formats(directory):
    """Yield a table row for each format: the times to write it, read it and denoise a crop."""
    noisy = convert_to_uint8(add_noise(create_montage(4000, 6000), 8, 0))
    Image.fromarray(noisy).save(directory / "source.bmp")
    for extension in EXTENSIONS:
        name = f"large.{extension}"
        write_seconds, write_mib = measure_command(f"source.bmp -o {name} --sigma 0", directory)
        read_seconds, read_mib = measure_command(f"{name} -o copy.bmp --sigma 0 --force", directory)
        crop_seconds, _ = measure_command(
            f"{name} -o crop.png --crop 3000,2000,512,512 --force", directory
        )
        yield [extension, write_seconds, read_seconds, max(write_mib, read_mib), crop_seconds]
