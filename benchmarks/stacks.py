"""Joint denoising of volumes and video clips, against BM4D and against plane-by-plane denoising.

Only BM4D is given the noise level.
"""

from functools import partial

import numpy as np
import tifffile

from benchmarks import peers
from benchmarks.common import (
    SET12_SMALL_COUNT,
    add_noise,
    compute_psnr,
    print_table,
    read_images,
    time_call,
)
from ksvd_denoise import denoise

STACK_NAMES = "brain", "walk", "city"
CROP_SHAPE = 16, 128, 128  # Planes, height, width.
PEAK_PHOTONS = 30  # The mean count at white, for Poisson noise.
LUMA_WEIGHTS = 0.299, 0.587, 0.114


def run_benchmark(data_directory):
    """Print the tables for the three test stacks and for a static scene."""
    stacks = {name: _read_central_crop(data_directory, name) for name in STACK_NAMES}
    print_table(
        "The central {} planes of {}×{} pixels".format(*CROP_SHAPE),
        "stack | noise | plane by plane | BM4D | jointly | speed ÷ BM4D | time ÷ plane by plane",
        (
            _measure_stack(name, clean, noise)
            for name, clean in stacks.items()
            for noise in (10, 25, 50, "Poisson")
        ),
    )
    small_images = list(read_images(data_directory / "set12").values())[:SET12_SMALL_COUNT]
    print_table(
        "The small images of set12, each repeated 8 times at σ 25",
        "denoised jointly | averaged, then denoised",
        [_score_static_scenes(small_images)],
    )


def _read_central_crop(data_directory, name):
    """Return the central `CROP_SHAPE` region of the clean stack `name`, converted to grey."""
    stack = tifffile.imread(data_directory / "stacks" / f"{name}_clean.tif").astype(float)
    if stack.ndim == 4:
        stack = stack @ LUMA_WEIGHTS
    region = [
        slice((size - crop_size) // 2, (size + crop_size) // 2)
        for size, crop_size in zip(stack.shape, CROP_SHAPE, strict=True)
    ]
    return stack[*region]


def _measure_stack(name, clean, noise):
    """Return the table row for one stack. `noise` is a Gaussian sigma, or "Poisson"."""
    if noise == "Poisson":
        noisy = np.random.default_rng(0).poisson(clean / 255 * PEAK_PHOTONS) * 255 / PEAK_PHOTONS
        peer_method = partial(_denoise_poisson_bm4d, noisy)
    else:
        noisy = add_noise(clean, noise, 0)
        peer_method = partial(peers.denoise_bm4d, noisy, noise)
    separate_seconds, separate_result = time_call(partial(denoise, noisy, neighbours=0), 2)
    joint_seconds, joint_result = time_call(partial(denoise, noisy), 2)
    peer_seconds = peer_result = np.nan
    if peers.is_enabled("bm4d"):
        peer_seconds, peer_result = time_call(peer_method, 1)
    scores = [
        compute_psnr(result, clean) for result in (separate_result, peer_result, joint_result)
    ]
    return [name, noise, *scores, peer_seconds / joint_seconds, joint_seconds / separate_seconds]


def _denoise_poisson_bm4d(noisy):
    """Return `noisy`, Poisson counts scaled to [0, 255], denoised by Anscombe + BM4D."""
    counts = noisy * PEAK_PHOTONS / 255
    return peers.denoise_with_anscombe(counts, peers.denoise_bm4d) * 255 / PEAK_PHOTONS


def _score_static_scenes(images):
    """Return the mean PSNR of 8 noisy copies of each image: denoised jointly, and as their mean."""
    scores = []
    for seed, clean in enumerate(images):
        noisy = add_noise(np.array([clean] * 8), 25, seed)
        scores.append(
            [compute_psnr(denoise(noisy), clean), compute_psnr(denoise(noisy.mean(axis=0)), clean)]
        )
    return np.mean(scores, axis=0)
