"""The gain from a learned or trained dictionary, and `classic` against published PSNR values."""

from functools import partial

import numpy as np
import tifffile

from benchmarks import peers
from benchmarks.common import (
    SET12_SMALL_COUNT,
    add_noise,
    compute_psnr,
    compute_rms,
    create_noisy_pairs,
    denoise_image,
    print_table,
    read_images,
    time_call,
)
from benchmarks.subjects import SUBJECTS
from ksvd_denoise import train_dictionary

SIGMA = 25
TRAINING_SEEDS, TEST_SEEDS = range(10, 16), range(2)
LATTICE_TRAINING_COLUMNS, LATTICE_TEST_COLUMNS = slice(880), slice(900, 1200)
LATTICE_OWN_SIGMA = 340
# K-SVD's PSNR in Romano and Elad, "Boosting of image denoising algorithms" (2015).
PUBLISHED_SIGMAS = 10, 25, 50
PUBLISHED_PSNR = {
    "Barbara": (34.55, 29.61, 25.38),
    "Boat": (33.63, 29.31, 25.92),
    "House": (36.06, 32.30, 27.93),
}
SET12_STEMS = {"Barbara": "09", "Boat": "10", "House": "02"}
NOISE_REALIZATION_COUNT = 2


def run_benchmark(data_directory):
    """Print the tables for custom dictionaries and for `classic`."""
    set12 = read_images(data_directory / "set12")
    small_images = list(set12.values())[:SET12_SMALL_COUNT]
    print_table(
        f"PSNR at σ {SIGMA}. Own dictionaries are trained on six other images, clean or noisy",
        "subject | FFDNet | classic | bundled | default | best | own, from clean | own, from noisy"
        " | change on set12 | seconds added",
        (
            [name, *_score_subject(data_directory, draw, small_images)]
            for name, draw in SUBJECTS.items()
        ),
    )
    lattice = tifffile.imread(data_directory / "sharp-subjects/atom_columns.tif").astype(float)
    print_table(
        "RMS error on a real atomic lattice",
        "added σ | bundled | default | own",
        ([sigma, *_score_lattice(lattice, sigma)] for sigma in (1500, 4000)),
    )
    set12_psnr = _compute_mean_psnr(set12.values(), SIGMA, preset="classic")
    print_table(
        f"`classic` (published); on all of set12 at σ {SIGMA} it gives {set12_psnr:.2f} dB",
        "image | " + " | ".join(f"σ {sigma}" for sigma in PUBLISHED_SIGMAS),
        (_compare_with_published(name, set12[stem]) for name, stem in SET12_STEMS.items()),
    )


def _score_subject(data_directory, draw_subject, unrelated_images):
    """Return the PSNR of each method on images from `draw_subject(seed)`, in table order.

    The last values are the PSNR change that the subject's dictionary causes on `unrelated_images`,
    and the seconds that learning adds to the default.
    """
    training_images = [draw_subject(seed) for seed in TRAINING_SEEDS]
    test_images = [draw_subject(seed) for seed in TEST_SEEDS]
    from_clean = train_dictionary(training_images, sigma=0)
    from_noisy = train_dictionary(
        add_noise(image, SIGMA, seed)
        for image, seed in zip(training_images, TRAINING_SEEDS, strict=True)
    )
    pairs = create_noisy_pairs(test_images, SIGMA)
    ffdnet_scores = [
        compute_psnr(peers.denoise_ffdnet(data_directory, noisy, SIGMA), clean)
        for noisy, clean in pairs
    ]
    variants = [{"preset": "classic"}, {"dictionary": "natural"}, {}, {"preset": "best"}]
    variants += [{"dictionary": from_clean}, {"dictionary": from_noisy}]
    default_seconds, bundled_seconds = (
        time_call(partial(denoise_image, pairs[0][0], SIGMA, dictionary=name), 2)[0]
        for name in (None, "natural")
    )
    return [
        np.mean(ffdnet_scores),
        *(_compute_mean_psnr(test_images, SIGMA, **options) for options in variants),
        _compute_mean_psnr(unrelated_images, SIGMA, dictionary=from_clean)
        - _compute_mean_psnr(unrelated_images, SIGMA),
        default_seconds - bundled_seconds,
    ]


def _score_lattice(lattice, sigma):
    """Return the RMS errors on `lattice` with added noise, less the file's own noise."""
    noisy = add_noise(lattice, sigma, 0)
    trained = train_dictionary([noisy[:, LATTICE_TRAINING_COLUMNS]], sigma=sigma)
    errors = (
        (denoise_image(noisy, sigma, dictionary=dictionary) - lattice)[:, LATTICE_TEST_COLUMNS]
        for dictionary in ("natural", None, trained)
    )
    return [round((compute_rms(error) ** 2 - LATTICE_OWN_SIGMA**2) ** 0.5) for error in errors]


def _compare_with_published(name, image):
    """Return the table row of one image: the PSNR of `classic`, then the published one."""
    row = [name]
    for sigma, published in zip(PUBLISHED_SIGMAS, PUBLISHED_PSNR[name], strict=True):
        measured = _compute_mean_psnr([image] * NOISE_REALIZATION_COUNT, sigma, preset="classic")
        row.append(f"{measured:.2f} ({published:.2f})")
    return row


def _compute_mean_psnr(images, sigma, **options):
    """Return the mean PSNR of `images` after adding noise and denoising with `options`."""
    pairs = create_noisy_pairs(images, sigma)
    return np.mean(
        [compute_psnr(denoise_image(noisy, sigma, **options), clean) for noisy, clean in pairs]
    )
