"""Blind denoising: the default settings, with the noise estimated from each image."""

import io
from functools import partial

import numpy as np
from PIL import Image
from scipy.ndimage import uniform_filter

from benchmarks import peers
from benchmarks.common import (
    add_noise,
    compute_psnr,
    convert_to_uint8,
    denoise_image,
    load_skimage_photographs,
    print_table,
    read_image,
    read_images,
)
from benchmarks.subjects import draw_printed_page

# Each case is a data set, and the JPEG quality at which its noisy images are re-encoded, if any.
REAL_NOISE_CASES = ("cc15", None), ("cc15", 75), ("sidd", None), ("fmd", None), ("confocal", None)
SPOT_SIGMA = 1.3  # Standard deviation of a spot's Gaussian profile, in pixels.
BACKGROUND_PHOTONS = 20  # Per pixel.
APERTURE_SIZE = 7  # Height and width of the window in which a spot's flux is summed.
MAX_PSNR = 60.0  # An unchanged image has infinite PSNR, which cannot be averaged.


def run_benchmark(data_directory):
    """Print the tables for real, clipped and Poisson noise, spot flux and noise-free inputs."""
    data_sets = {name: read_images(data_directory / name) for name in ("set12", "kodak24")}
    print_table(
        "Real noise",
        "images | input | output | minimum gain",
        (_score_real_noise(data_directory, *case) for case in REAL_NOISE_CASES),
    )
    print_table(
        "Gaussian noise, rounded and clipped to 8 bits",
        "images | σ | input | σ given | σ estimated",
        (
            _score_clipped_noise(name, images, sigma)
            for name, images in data_sets.items()
            for sigma in (5, 25, 50)
        ),
    )
    print_table(
        "Poisson noise on set12",
        "peak | Anscombe + BM3D, peak given | standard, noise estimated",
        (_score_poisson_noise(data_sets["set12"], peak) for peak in (10, 100)),
    )
    print_table(
        "Spots",
        "photons | signal-to-noise ratio | flux retained",
        (_measure_retained_flux(flux) for flux in (60, 100, 200, 400, 1000)),
    )
    grey, colour = load_skimage_photographs()
    pages = {size: draw_printed_page(seed=size, font_size=size) for size in (9, 14, 40)}
    clean_sets = data_sets | {"scikit-image": grey | colour, "text": pages}
    print_table(
        f"No added noise: PSNR against the input, capped at {MAX_PSNR:g} dB",
        "images | mean | minimum",
        (_score_clean_images(name, images) for name, images in clean_sets.items()),
    )


def _score_real_noise(data_directory, data_set, jpeg_quality):
    """Return the table row for the `*_noisy` and `*_clean` pairs in the subdirectory `data_set`."""
    images = read_images(data_directory / data_set, "*_*.*")
    scores = []
    for name, noisy in images.items():
        if not name.endswith("_noisy"):
            continue
        clean = images[name.replace("_noisy", "_clean")]
        if jpeg_quality:
            stream = io.BytesIO()
            Image.fromarray(noisy).save(stream, "JPEG", quality=jpeg_quality)
            noisy = read_image(stream)
        scores.append((compute_psnr(noisy, clean), compute_psnr(denoise_image(noisy), clean)))
    label = f"{data_set} as JPEG of quality {jpeg_quality}" if jpeg_quality else data_set
    return [label, *np.mean(scores, axis=0), np.diff(scores).min()]


def _score_clipped_noise(name, images, sigma):
    """Return the table row for 8-bit noisy images, denoised with and without a given `sigma`."""
    scores = []
    for seed, clean in enumerate(images.values()):
        noisy = convert_to_uint8(add_noise(clean, sigma, seed))
        results = noisy, denoise_image(noisy, sigma), denoise_image(noisy)
        scores.append([compute_psnr(result, clean) for result in results])
    return [name, sigma, *np.mean(scores, axis=0)]


def _score_poisson_noise(images, peak):
    """Return the table row for Poisson noise with a mean of `peak` photons at white."""
    scores = []
    for seed, (name, clean) in enumerate(images.items()):
        counts = np.random.default_rng(seed).poisson(clean / 255 * peak).astype(float)
        peer_result = np.nan
        if peers.is_enabled("bm3d"):
            peer_method = partial(peers.denoise_bm3d, cache_key=f"poisson-{name}-{peak}")
            peer_result = peers.denoise_with_anscombe(counts, peer_method)
        results = peer_result, denoise_image(counts)
        scores.append([compute_psnr(result * 255 / peak, clean) for result in results])
    return [peak, *np.mean(scores, axis=0)]


def _measure_retained_flux(flux):
    """Return the table row for a grid of Gaussian spots of `flux` photons each."""
    centres = np.arange(14, 512, 28)
    spot_profiles = np.exp(-((np.arange(512) - centres[:, None]) ** 2) / (2 * SPOT_SIGMA**2))
    profile = (spot_profiles / spot_profiles.sum(axis=1, keepdims=True)).sum(axis=0)
    intensity = BACKGROUND_PHOTONS + flux * np.outer(profile, profile)
    noisy = np.random.default_rng(0).poisson(intensity).astype(float)

    def measure_spots(image):
        """Return the mean value above the background in the apertures around the spots."""
        aperture_means = uniform_filter(image, APERTURE_SIZE)[np.ix_(centres, centres)]
        return aperture_means.mean() - BACKGROUND_PHOTONS

    retained_fraction = measure_spots(denoise_image(noisy)) / measure_spots(noisy)
    # For a matched filter, a Gaussian spot has a noise-equivalent area of 4 π σ² pixels.
    signal_to_noise = flux / np.sqrt(BACKGROUND_PHOTONS * 4 * np.pi * SPOT_SIGMA**2)
    return [flux, f"{signal_to_noise:.1f}", f"{retained_fraction:.0%}"]


def _score_clean_images(name, images):
    """Return the table row with the mean and minimum PSNR of the outputs against their inputs."""
    scores = [min(MAX_PSNR, compute_psnr(denoise_image(image), image)) for image in images.values()]
    return [name, np.mean(scores), min(scores)]
