"""Quality against time for each preset and its peers, on the same inputs in the same run.

Every timing is the minimum of several calls, or follows a warm-up call, to exclude compilation.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.common import (
    add_noise,
    compute_psnr,
    create_montage,
    create_noisy_pairs,
    denoise_image,
    get_channel_axis,
    load_skimage_photographs,
    print_table,
    time_call,
)
from ksvd_denoise import estimate_noise

SIGMA = 25
PLOT_PATH = Path("quality_against_time.png")
PRESETS = "fast", "standard", "best", "classic"
SLOW_METHODS = "BM3D", "classic", "best"  # These are timed once per image, the others twice.
IMAGE_SHAPES = {"512×512": (512, 512), "2 MP": (1200, 1680)}


class Measurement(NamedTuple):
    """One method's results on a set of images."""

    total_seconds: float
    mean_psnr: float


def run_benchmark(data_directory):
    """Print the speed tables, and write the plot of PSNR against time to `PLOT_PATH`."""
    methods = {preset: partial(denoise_image, preset=preset) for preset in PRESETS}
    methods["non-local means"] = peers.denoise_nonlocal_means
    methods["FFDNet"] = partial(peers.denoise_ffdnet, data_directory)
    if peers.has_bfloat16():
        methods["FFDNet, bfloat16"] = partial(methods["FFDNet"], precision="bf16")
    if peers.is_enabled("bm3d"):
        methods["BM3D"] = peers.denoise_bm3d
    print_table(
        f"Seconds, and speed relative to FFDNet, at σ {SIGMA}",
        "image | peer | its seconds | fast | standard | best | noise estimation ÷ standard",
        (
            _time_image_size(methods, peer, size_name, is_colour)
            for peer in methods
            if peer.startswith("FFDNet")
            for size_name in IMAGE_SHAPES
            for is_colour in (False, True)
        ),
    )
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for kind, images, axes in zip(
        ("grey", "colour"), load_skimage_photographs(), figure.subplots(1, 2), strict=True
    ):
        pairs = create_noisy_pairs(images.values(), SIGMA)
        measurements = {
            name: _measure_method(method, pairs, repeats=1 if name in SLOW_METHODS else 2)
            for name, method in methods.items()
        }
        _print_measurements(f"{len(pairs)} {kind} images from scikit-image", measurements)
        pixel_count = sum(image.shape[0] * image.shape[1] for image in images.values())
        _plot_measurements(axes, kind, measurements, pixel_count)
    figure.savefig(PLOT_PATH, dpi=100)
    print(f"\nWrote {PLOT_PATH}")


def _time_image_size(methods, peer, size_name, is_colour):
    """Return the table row with the times of `peer`, three presets and noise estimation."""
    clean = create_montage(*IMAGE_SHAPES[size_name])
    noisy = add_noise(clean if is_colour else clean[..., 1], SIGMA, 0).astype(np.float32)
    calls = [partial(methods[name], noisy, SIGMA) for name in (peer, "fast", "standard", "best")]
    calls.append(partial(estimate_noise, noisy, channel_axis=get_channel_axis(noisy)))
    # The methods are interleaved, so that varying machine load affects them equally.
    round_count = 5 if size_name == "512×512" else 2
    rounds = [[time_call(call, 1)[0] for call in calls] for _ in range(round_count)]
    ffdnet, fast, standard, best, estimation = np.min(rounds, axis=0)
    return [
        f"{size_name} {'colour' if is_colour else 'grey'}",
        peer,
        f"{ffdnet:.3f}",
        *(f"{seconds:.3f} ({ffdnet / seconds:.2f}×)" for seconds in (fast, standard, best)),
        f"{estimation / standard:.0%}",
    ]


def _measure_method(method, pairs, repeats):
    """Return the `Measurement` of `method(noisy, sigma)` on (noisy, clean) `pairs`.

    The warm-up call does not cover FFDNet, which is compiled for each image shape, so that method
    needs `repeats` of 2 or more.
    """
    first_noisy, _ = pairs[0]
    method(first_noisy[:128, :128], SIGMA)
    total_seconds, scores = 0.0, []
    for noisy, clean in pairs:
        seconds, result = time_call(partial(method, noisy, SIGMA), repeats)
        total_seconds += seconds
        scores.append(compute_psnr(result, clean))
    return Measurement(total_seconds, np.mean(scores))


def _print_measurements(title, measurements):
    """Print each method's PSNR, time, and speed relative to FFDNet and BM3D."""
    baselines = [name for name in measurements if name.startswith(("FFDNet", "BM3D"))]
    rows = []
    for name, (seconds, mean_psnr) in measurements.items():
        speeds = [f"{measurements[peer].total_seconds / seconds:.3g}" for peer in baselines]
        rows.append([name, mean_psnr, seconds, *speeds])
    header = " | ".join(["method", "PSNR", "seconds", *(f"speed ÷ {peer}" for peer in baselines)])
    print_table(f"{title}, σ {SIGMA}", header, rows)


def _plot_measurements(axes, kind, measurements, pixel_count):
    """Plot each method's PSNR against its seconds per megapixel on `axes`."""
    for name, (seconds, mean_psnr) in measurements.items():
        point = seconds / pixel_count * 1e6, mean_psnr
        is_preset = name in PRESETS
        axes.plot(*point, "o", color="tab:blue" if is_preset else "grey")
        label_offset = (0, 6) if is_preset else (0, -14)
        axes.annotate(name, point, xytext=label_offset, textcoords="offset points", ha="center")
    axes.set(
        xscale="log", xlabel="seconds per megapixel", ylabel="PSNR (dB)", title=f"{kind}, σ {SIGMA}"
    )
    axes.margins(0.15)
    axes.grid(alpha=0.3)
