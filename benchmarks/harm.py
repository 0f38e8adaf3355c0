"""Whether the default makes unusual scenes worse, and its loss against the true noise model."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from benchmarks.common import compute_rms, print_table
from benchmarks.scenes import draw_scene
from ksvd_denoise import NoiseModel, denoise

N_SCENES = 300
SCENE_SIZE = 192
SNR_RANGE = 1, 300  # The scene's standard deviation over that of the noise
MAX_ERROR_RATIO = 1.02  # Above this ratio of output to input error, a scene counts as worse.
MAX_LOSS = 1.0  # In dB, against the result with the true noise model


def run_benchmark(_data_directory):
    """Print, for each kind of scene, how often the blind result is worse or far from optimal."""
    scores = defaultdict(list)
    for index in range(N_SCENES):
        name, clean, noisy, model = simulate_case(index)
        results = denoise(noisy, dtype="float32"), denoise(noisy, noise=model, dtype="float32")
        ratios = [compute_rms(result - clean) / compute_rms(noisy - clean) for result in results]
        scores[name].append(ratios)
    scores["all"] = [ratios for rows in scores.values() for ratios in rows]
    print_table(
        "Dense scenes with white or photon noise",
        "scenes | count | made worse | highest error ratio | within 1 dB of the true model",
        (_summarize_ratios(name, *np.transpose(rows)) for name, rows in scores.items()),
    )


def simulate_case(index):
    """Return the name, clean image, noisy image and true noise model of scene `index`."""
    name, scene = draw_scene(index, SCENE_SIZE)
    rng = np.random.default_rng([8, index])
    snr = np.exp(rng.uniform(*np.log(SNR_RANGE)))
    is_photon_noise = rng.random() < 0.5
    if is_photon_noise:
        scene = scene + rng.uniform(0.01, 0.3)
        clean = scene * snr**2 * scene.mean() / scene.var()
        noisy = rng.poisson(clean).astype(np.uint32)
    else:
        clean = scene * snr / scene.std()
        noisy = rng.normal(clean).astype(np.float32)
    model = NoiseModel.from_sigma(np.array([[noisy.min(), noisy.max()]], float), 1)
    if is_photon_noise:
        model = replace(model, sigmas=model.levels**0.5, channel_sigmas=clean.mean()[None] ** 0.5)
    return name, clean, noisy, model


def _summarize_ratios(name, blind_ratios, informed_ratios):
    """Return the table row for the error ratios with an estimated and with the true model."""
    is_close = 20 * np.log10(blind_ratios / informed_ratios) <= MAX_LOSS
    n_worse = np.count_nonzero(blind_ratios > MAX_ERROR_RATIO)
    return [name, len(is_close), n_worse, blind_ratios.max(), f"{is_close.mean():.0%}"]
