"""The throughput of the compiled kernels, relative to that of a float32 matrix product."""

import numpy as np
from skimage.data import camera

from benchmarks.common import add_noise, print_table, time_call
from ksvd_denoise import sparse_code
from ksvd_denoise.patches.block_matching import match_patches
from ksvd_denoise.stages.group_filter import filter_groups
from ksvd_denoise.stages.nonlocal_filter import load_nonlocal_stages

MATRIX_SIZE = 2000
N_SIGNALS, N_ATOMS, N_NONZERO = 200_000, 256, 4
GEOMETRY = load_nonlocal_stages("standard")[0].geometry
BASELINE_NAME = "NumPy `@`"


def run_benchmark(data_directory):
    """Print the throughput of each kernel. `data_directory` is unused."""
    throughputs = {
        name: n_operations / time_call(function, 5)[0] / 1e9
        for name, n_operations, function in _generate_cases()
    }
    print_table(
        "Kernels in float32, on all cores",
        "kernel | billion multiply-adds per second | fraction of NumPy's rate",
        (
            [name, f"{throughput:.0f}", f"{throughput / throughputs[BASELINE_NAME]:.0%}"]
            for name, throughput in throughputs.items()
        ),
    )


def _generate_cases():
    """Yield each kernel's name, the multiply-adds of its algorithm, and a function that runs it."""
    rng = np.random.default_rng(0)
    patch_length, group_size = GEOMETRY.patch_size**2, GEOMETRY.group_size
    signals = rng.standard_normal((N_SIGNALS, patch_length), np.float32)
    atoms = rng.standard_normal((N_ATOMS, patch_length), np.float32)
    update_cost = sum((step + 2) * (N_ATOMS + patch_length) for step in range(N_NONZERO))
    yield (
        f"OMP, {N_NONZERO} atoms",
        N_SIGNALS * (N_ATOMS * patch_length + update_cost),
        lambda: sparse_code(signals, atoms, n_nonzero=N_NONZERO),
    )

    image = (add_noise(camera(), 25, 0) / 25).astype(np.float32)[None, None]
    groups = match_patches(image, GEOMETRY)
    n_groups = sum(map(len, groups))
    yield (
        "block matching",
        n_groups * GEOMETRY.window_size**2 * patch_length,
        lambda: match_patches(image, GEOMETRY),
    )

    # Half a Gram matrix, an inversion by Cholesky factorization, and the product with the patches
    product_cost = group_size**2 * patch_length
    yield (
        "group filter",
        n_groups * (product_cost / 2 + group_size**3 / 2 + product_cost),
        lambda: filter_groups(
            image, image, lambda chunk: np.ones(len(chunk)), groups, GEOMETRY.patch_shape
        ),
    )

    # This runs last, because BLAS threads keep spinning afterwards.
    matrix = rng.standard_normal((MATRIX_SIZE, MATRIX_SIZE), np.float32)
    yield BASELINE_NAME, MATRIX_SIZE**3, lambda: matrix @ matrix
