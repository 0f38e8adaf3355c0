"""Quality and speed of inpainting and demosaicking."""

from functools import partial

import numpy as np
import skimage.data

from benchmarks import peers
from benchmarks.common import (
    INTERIOR,
    compute_psnr,
    create_bayer_mosaic,
    denoise_image,
    get_channel_axis,
    load_skimage_photographs,
    print_table,
    read_images,
    time_call,
)
from benchmarks.dictionaries import SET12_STEMS
from benchmarks.subjects import draw_printed_page
from ksvd_denoise import demosaic, inpaint


def run_benchmark(data_directory):
    """Print the inpainting and demosaicking tables."""
    set12 = read_images(data_directory / "set12")
    kodak24 = list(read_images(data_directory / "kodak24").values())
    skimage_colour = list(load_skimage_photographs()[1].values())
    cases = [
        (name, [set12[SET12_STEMS[name]]], missing_fraction)
        for missing_fraction in (0.5, 0.8)
        for name in ("Barbara", "House")
    ]
    cases += [
        ("set12", list(set12.values()), 0.5),
        ("set12", list(set12.values()), "text"),
        ("scikit-image, colour", skimage_colour[:2], 0.5),
        ("every third of kodak24", kodak24[::3], 0.5),
        ("grass and gravel", [skimage.data.grass(), skimage.data.gravel()], 0.5),
        ("brick", [skimage.data.brick()], 0.5),
    ]
    print_table(
        "Inpainting, against scikit-image's biharmonic inpainting",
        f"images | missing | {_format_header('biharmonic')}",
        (_measure_inpainting(*case) for case in cases),
    )
    data_sets = {"kodak24": kodak24, "scikit-image, colour": skimage_colour}
    print_table(
        "Demosaicking, against Menon 2007, excluding a border of 10 pixels",
        f"images | {_format_header('Menon')}",
        (_measure_demosaicking(name, images) for name, images in data_sets.items()),
    )


def _format_header(peer_name):
    """Return the names of the columns that `_summarize_measurements` fills."""
    return f"ksvd-denoise | {peer_name} | time ÷ `standard` denoising | time ÷ {peer_name}"


def _measure_inpainting(name, images, damage):
    """Return the table row for `images`. `damage` is a fraction of missing pixels, or "text"."""
    measurements = []
    for seed, clean in enumerate(images):
        if damage == "text":
            missing_mask = draw_printed_page(seed, len(clean), font_size=24) < 200
        else:
            missing_mask = np.random.default_rng(seed).random(clean.shape[:2]) < damage
        damaged = clean.copy()
        damaged[missing_mask] = 0
        method = partial(inpaint, damaged, missing_mask, channel_axis=get_channel_axis(clean))
        peer_method = partial(peers.inpaint_biharmonic, damaged, missing_mask)
        measurements.append(_compare_methods(method, peer_method, clean, np.s_[:]))
    label = damage if damage == "text" else f"{damage:.0%}"
    return [name, label, *_summarize_measurements(measurements)]


def _measure_demosaicking(name, images):
    """Return the table row for the RGGB mosaics of `images`."""
    measurements = []
    for clean in images:
        mosaic = create_bayer_mosaic(clean)
        method = partial(demosaic, mosaic, "RGGB")
        peer_method = partial(peers.demosaic_menon, mosaic)
        measurements.append(_compare_methods(method, peer_method, clean, INTERIOR))
    return [name, *_summarize_measurements(measurements)]


def _compare_methods(method, peer_method, clean, region):
    """Return both methods' PSNR in `region`, both times, and the time to denoise `clean`."""
    seconds, result = time_call(method, 1)
    peer_seconds, peer_result = time_call(peer_method, 1)
    denoising_seconds, _ = time_call(partial(denoise_image, clean, 25), 1)
    score = compute_psnr(result[region], clean[region])
    peer_score = compute_psnr(peer_result[region], clean[region])
    return score, peer_score, seconds, peer_seconds, denoising_seconds


def _summarize_measurements(measurements):
    """Return both mean PSNR values and the two time ratios, from `_compare_methods` results."""
    score, peer_score, seconds, peer_seconds, denoising_seconds = np.mean(measurements, axis=0)
    return score, peer_score, seconds / denoising_seconds, seconds / peer_seconds
