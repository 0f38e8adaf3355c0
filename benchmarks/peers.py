"""The peers: third-party methods that the benchmarks compare against.

Images and `sigma` are on a scale of 0 to 255. The optional packages are imported lazily, so
that a section runs without the peers that it does not use.
"""

import os
from functools import lru_cache
from pathlib import Path

import numpy as np
from skimage import restoration
lazy import bm3d
lazy import bm4d
lazy import openvino
lazy from colour_demosaicing import demosaicing_CFA_Bayer_Menon2007

from benchmarks.common import get_channel_axis
from ksvd_denoise.parallel import get_thread_count


def is_enabled(peer_name):
    """Return whether `peer_name` is to be run, that is, not excluded by `--without`."""
    return peer_name not in os.environ.get("BENCHMARK_WITHOUT", "").split()


def denoise_bm3d(noisy, sigma, cache_key=None):
    """Return `noisy` denoised by BM3D.

    If `cache_key` and the `--cache` directory are both given, the result is computed only once.
    """
    cache_directory = os.environ.get("BENCHMARK_CACHE")
    cache_path = None
    if cache_directory and cache_key:
        cache_path = Path(cache_directory) / f"bm3d-{cache_key}.npy"
        if cache_path.exists():
            return np.load(cache_path)
    method = bm3d.bm3d_rgb if noisy.ndim == 3 else bm3d.bm3d
    result = 255 * method(noisy / 255, sigma / 255)
    if cache_path:
        cache_path.parent.mkdir(exist_ok=True)
        np.save(cache_path, result.astype(np.float32))
    return result


def denoise_bm4d(noisy, sigma):
    """Return the (n_planes, height, width) stack `noisy` denoised by BM4D."""
    planes_last = np.moveaxis(noisy, 0, 2)
    return 255 * np.moveaxis(bm4d.bm4d(planes_last / 255, sigma / 255), 2, 0)


@lru_cache(maxsize=2)  # A compiled model keeps its buffers, which grow with the image.
def compile_ffdnet(data_directory, image_shape, precision="f32"):
    """Return FFDNet compiled by OpenVINO for images of shape `image_shape`.

    `precision` is "f32" or "bf16". Two models are cached. Call this function before timing a
    single call of `denoise_ffdnet`, to exclude compilation.
    """
    is_colour = len(image_shape) == 3
    path = data_directory / "peers" / f"ffdnet_{'colour' if is_colour else 'grey'}.onnx"
    even_size = [size + size % 2 for size in image_shape[:2]]
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({"image": [1, 3 if is_colour else 1, *even_size], "sigma": [1, 1, 1, 1]})
    config = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": get_thread_count(),
    }
    return core.compile_model(model, "CPU", config)


def has_bfloat16():
    """Return whether the processor computes in bfloat16, which OpenVINO then chooses by default."""
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def denoise_ffdnet(data_directory, noisy, sigma, precision="f32"):
    """Return `noisy` denoised by FFDNet, with the weights in `data_directory / "peers"`."""
    model = compile_ffdnet(data_directory, noisy.shape, precision)
    height, width = noisy.shape[:2]
    channels_first = np.moveaxis(np.atleast_3d(noisy), 2, 0)
    # The network downsamples by 2, so it needs an even height and width.
    padded = np.pad(channels_first, [(0, 0), (0, height % 2), (0, width % 2)], "edge")
    inputs = {
        "image": np.ascontiguousarray(padded[None] / 255, np.float32),
        "sigma": np.full((1, 1, 1, 1), sigma / 255, np.float32),
    }
    output = model(inputs)[0]
    return 255 * np.moveaxis(output[0, :, :height, :width], 0, 2).reshape(noisy.shape)


def denoise_nonlocal_means(noisy, sigma):
    """Return `noisy` denoised by scikit-image's non-local means."""
    return restoration.denoise_nl_means(
        noisy,
        patch_size=5,
        patch_distance=6,
        h=0.6 * sigma,
        sigma=sigma,
        channel_axis=get_channel_axis(noisy),
    )


def denoise_with_anscombe(counts, method):
    """Return Poisson `counts` denoised by a Gaussian denoiser, `method(noisy, sigma)`.

    The Anscombe transform makes the noise approximately Gaussian with unit variance. Its inverse
    is the closed-form unbiased one of Mäkitalo and Foi (2011).
    """
    stabilized = 2 * np.sqrt(counts + 3 / 8)
    scale = 255 / stabilized.max()
    mean = np.maximum(method(stabilized * scale, scale) / scale, 2 * np.sqrt(3 / 8))
    root = np.sqrt(1.5)
    return mean**2 / 4 + root / 4 / mean - 11 / 8 / mean**2 + 5 * root / 8 / mean**3 - 1 / 8


def inpaint_biharmonic(damaged, missing_mask):
    """Return `damaged` with `missing_mask` filled by scikit-image's biharmonic inpainting."""
    return restoration.inpaint_biharmonic(
        damaged.astype(float), missing_mask, channel_axis=get_channel_axis(damaged)
    )


def demosaic_menon(mosaic):
    """Return the RGB image of an RGGB `mosaic`, by the method of Menon et al. (2007)."""
    return demosaicing_CFA_Bayer_Menon2007(mosaic, "RGGB")
