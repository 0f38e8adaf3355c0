"""Quality on white Gaussian noise of known standard deviation."""

import numpy as np

from benchmarks import peers
from benchmarks.common import add_noise, compute_psnr, denoise_image, print_table, read_images

SIGMAS_BY_DATA_SET = {"set12": (2, 15, 25, 50, 100), "kodak24": (15, 25, 50)}
PRESETS = "fast", "standard", "best"


def run_benchmark(data_directory):
    """Print the PSNR of BM3D, FFDNet and each preset, by data set and sigma."""
    print_table(
        "PSNR in dB",
        "images | σ | BM3D | FFDNet | " + " | ".join(PRESETS),
        (
            _score_data_set(data_directory, data_set, sigma)
            for data_set, sigmas in SIGMAS_BY_DATA_SET.items()
            for sigma in sigmas
        ),
    )


def _score_data_set(data_directory, data_set, sigma):
    """Return the table row with each method's mean PSNR on the subdirectory `data_set`."""
    scores = []
    for seed, (name, clean) in enumerate(read_images(data_directory / data_set).items()):
        noisy = add_noise(clean, sigma, seed)
        cache_key = f"{data_set}-{name}-{sigma}"
        results = [
            peers.denoise_bm3d(noisy, sigma, cache_key) if peers.is_enabled("bm3d") else np.nan,
            peers.denoise_ffdnet(data_directory, noisy, sigma),
            *(denoise_image(noisy, sigma, preset=preset) for preset in PRESETS),
        ]
        scores.append([compute_psnr(result, clean) for result in results])
    return [data_set, sigma, *np.mean(scores, axis=0)]
