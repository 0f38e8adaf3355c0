"""JPEG files, whose quantization tables give `denoise_file` a lower bound of their error."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import compute_psnr, denoise_image, print_table, read_image, read_images
from ksvd_denoise import denoise_file

NOISE_FREE_QUALITIES = 20, 60, 90, 95
NOISY_QUALITIES = 50, 75, 95
COLUMNS = "images | quality | input | gain without tables | gain | minimum gain"


def run_benchmark(data_directory):
    """Print the PSNR that the default gains on noise-free and on noisy JPEG files."""
    data_sets = {name: read_images(data_directory / name) for name in ("set12", "kodak24")}
    print_table(
        "Noise-free JPEG files",
        COLUMNS,
        (
            _score_files(name, [(image, image) for image in images.values()], quality)
            for name, images in data_sets.items()
            for quality in NOISE_FREE_QUALITIES
        ),
    )
    noisy, clean = (
        read_images(data_directory / "cc15", f"*_{suffix}.png").values()
        for suffix in ("noisy", "clean")
    )
    pairs = list(zip(noisy, clean, strict=True))
    print_table(
        "JPEG files with real noise",
        COLUMNS,
        (_score_files("cc15", pairs, quality) for quality in NOISY_QUALITIES),
    )


def _score_files(name, pairs, quality):
    """Return the table row for (image, clean) `pairs`, with each image saved at `quality`."""
    scores = []
    with tempfile.TemporaryDirectory() as directory:
        source, destination = Path(directory, "input.jpg"), Path(directory, "output.png")
        for image, clean in pairs:
            Image.fromarray(image).save(source, quality=quality)
            denoise_file(source, destination, overwrite=True)
            decoded = read_image(source)
            results = decoded, denoise_image(decoded), read_image(destination)
            scores.append([compute_psnr(result, clean) for result in results])
    input_scores = np.array(scores)[:, :1]
    gains = np.array(scores)[:, 1:] - input_scores
    return [name, quality, input_scores.mean(), *gains.mean(axis=0), gains[:, 1].min()]
