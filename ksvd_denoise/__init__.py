"""Image denoising, inpainting and demosaicking with K-SVD dictionaries."""

# Importing this fails once the main thread has returned, and a remaining thread may need it then.
import concurrent.futures.thread  # noqa: F401

# Lazy, so that `--help` does not wait for NumPy and numba.
lazy from ksvd_denoise.dictionaries.model import Dictionary
lazy from ksvd_denoise.dictionaries.training import train_dictionary
lazy from ksvd_denoise.errors import InputError
lazy from ksvd_denoise.io.dictionaries import load_dictionary, save_dictionary
lazy from ksvd_denoise.noise.estimation import estimate_noise
lazy from ksvd_denoise.noise.model import NoiseModel
lazy from ksvd_denoise.parallel import limit_threads
lazy from ksvd_denoise.patches.images import average_patches, extract_patches
lazy from ksvd_denoise.pipeline.denoise import denoise_file
lazy from ksvd_denoise.restoration.demosaic import demosaic
lazy from ksvd_denoise.restoration.denoise import Denoiser, denoise
lazy from ksvd_denoise.restoration.inpaint import inpaint
lazy from ksvd_denoise.sparse.coding import sparse_code
lazy from ksvd_denoise.sparse.ksvd import LearnedDictionary, learn_dictionary

__all__ = [
    "Denoiser",
    "Dictionary",
    "InputError",
    "LearnedDictionary",
    "NoiseModel",
    "average_patches",
    "demosaic",
    "denoise",
    "denoise_file",
    "estimate_noise",
    "extract_patches",
    "inpaint",
    "learn_dictionary",
    "limit_threads",
    "load_dictionary",
    "save_dictionary",
    "sparse_code",
    "train_dictionary",
]
