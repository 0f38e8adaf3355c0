"""Sparse coding and dictionary learning, against the SPAMS library.

Signals and atoms are rows here and columns in SPAMS, hence the transposes.
"""

import math
import time
from functools import partial
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
lazy import spams

from benchmarks.common import compute_rms, print_table, read_images, time_call
from ksvd_denoise import learn_dictionary, limit_threads, load_dictionary, sparse_code
from ksvd_denoise.parallel import get_thread_count
from ksvd_denoise.sparse.atoms import normalize_rows

PATCH_SIZE = 8
N_ATOMS = 256
N_PATCHES = 40_000
N_NONZERO = 4
SIGMA = 10  # Of the noise added to the patches, on a scale of 0 to 255.
TOLERANCE = PATCH_SIZE**2 * (1.15 * SIGMA) ** 2  # Elad and Aharon's stopping rule.
DTYPES = np.float32, np.float64
ATOM_UPDATES = "approximate", "exact"
N_TIMED_ITERATIONS = 4
SPAMS_BATCH_SIZE = 512  # The default of `spams.trainDL`.
N_RECOVERY_TRIALS = 10
N_SPEED_PATCHES, SPEED_SIGMA, SPEED_NONZERO = 150_000, 25, 6
# Number of signals, their length, the number of atoms, and the atoms per signal
LARGE_PROBLEMS = (4000, 256, 1024, 32), (2000, 512, 4096, 32)
N_INTERLEAVED_RUNS = 7


def run_benchmark(data_directory):
    """Print the tables for coding, learning and atom recovery, with patches from Set12."""
    images = list(read_images(data_directory / "set12").values())
    rng = np.random.default_rng(0)
    print_table(
        f"`sparse_code` against `spams.omp` in float32: the best of {N_INTERLEAVED_RUNS} runs each",
        "signals | length × atoms | atoms per signal | threads | ms | SPAMS ms | speed-up"
        " | residual norm ratio",
        _measure_speed(images),
    )
    setting = f"{N_PATCHES:,} patches, {N_ATOMS} atoms, {get_thread_count()} threads"
    for sigma in 0, SIGMA:
        training_patches = _sample_patches(images, sigma, rng)
        patches = _sample_patches(images, sigma, rng)
        learned_atoms = learn_dictionary(training_patches, N_ATOMS, n_nonzero=N_NONZERO).atoms
        print_table(
            f"`sparse_code` against `spams.omp`: {setting}, noise σ {sigma}",
            "atoms | stopping rule | dtype | ms | SPAMS ms | speed-up | residual norm ratio"
            " | squared | atoms used | SPAMS atoms used",
            _measure_coding(patches, {"learned": learned_atoms, "DCT": _create_dct_atoms()}),
        )
    print_table(
        f"A K-SVD iteration against a pass of `spams.trainDL`: {setting}, noise σ {SIGMA}",
        f"update | dtype | ms | SPAMS ms | speed-up | RMS error after {N_TIMED_ITERATIONS}"
        " | SPAMS RMS error",
        _measure_learning(patches),
    )
    print_table(
        f"Atoms recovered out of 50, at 20 dB, after 80 passes, in {N_RECOVERY_TRIALS} trials",
        "method | mean | minimum",
        _measure_recovery(),
    )


def _measure_speed(images):
    """Yield a table row for noisy patches and each large problem, on one thread and on all."""
    rng = np.random.default_rng(0)
    patches = _sample_patches(images, SPEED_SIGMA, rng, N_SPEED_PATCHES)
    problems = [(patches, load_dictionary("natural").atoms, SPEED_NONZERO)]
    for n_signals, length, n_atoms, n_nonzero in LARGE_PROBLEMS:
        atoms = normalize_rows(rng.standard_normal((n_atoms, length)))[0]
        problems.append((rng.standard_normal((n_signals, length)), atoms, n_nonzero))
    for (signals, atoms, n_nonzero), n_threads in product(
        problems, sorted({1, get_thread_count()})
    ):
        signals, atoms = np.array(signals, np.float32), np.array(atoms, np.float32)
        with limit_threads(n_threads):
            (seconds, codes), (peer_seconds, peer_codes) = _time_interleaved(
                partial(sparse_code, signals, atoms, n_nonzero=n_nonzero),
                partial(spams.omp, signals.T, atoms.T, L=n_nonzero, eps=0.0, numThreads=n_threads),
                clock=time.process_time if n_threads == 1 else time.perf_counter,
            )
        ratio = compute_rms(signals - codes @ atoms) / compute_rms(signals - peer_codes.T @ atoms)
        yield [
            f"{len(signals):,}",
            f"{atoms.shape[1]} × {len(atoms):,}",
            n_nonzero,
            n_threads,
            *_format_timings(seconds, peer_seconds),
            f"{ratio:.3f}",
        ]


def _time_interleaved(*functions, clock):
    """Return each function's minimum time and its result. They alternate, to share any load."""
    best = [(math.inf, None)] * len(functions)
    for _, (index, function) in product(range(N_INTERLEAVED_RUNS), enumerate(functions)):
        start = clock()
        result = function()
        best[index] = min(best[index][0], clock() - start), result
    return best


def _measure_coding(patches, dictionaries):
    """Yield a table row for each combination of dictionary, stopping rule and dtype."""
    # Each rule has options for `sparse_code` and for SPAMS. Without `eps`, SPAMS sometimes returns
    # all-zero codes in float32.
    stopping_rules = {
        f"{N_NONZERO} atoms": ({"n_nonzero": N_NONZERO}, {"L": N_NONZERO, "eps": 0.0}),
        "10 atoms": ({"n_nonzero": 10}, {"L": 10, "eps": 0.0}),
        "error": ({"tolerance": TOLERANCE}, {"eps": TOLERANCE}),
    }
    for dictionary_name, rule_name, dtype in product(dictionaries, stopping_rules, DTYPES):
        signals, atoms = patches.astype(dtype), dictionaries[dictionary_name].astype(dtype)
        options, peer_options = stopping_rules[rule_name]
        seconds, codes = time_call(partial(sparse_code, signals, atoms, **options))
        peer_seconds, peer_codes = time_call(
            partial(spams.omp, signals.T, atoms.T, numThreads=get_thread_count(), **peer_options)
        )
        residual_rms = compute_rms(signals - codes @ atoms)
        ratio = residual_rms / compute_rms(signals - peer_codes.T @ atoms)
        yield [
            dictionary_name,
            rule_name,
            dtype.__name__,
            *_format_timings(seconds, peer_seconds),
            f"{ratio:.3f}",
            f"{ratio**2:.3f}",
            codes.nnz / len(signals),
            peer_codes.nnz / len(signals),
        ]


def _measure_learning(patches):
    """Yield a table row for each dtype and atom update: the time per iteration, and the error."""
    for dtype in DTYPES:
        signals = patches.astype(dtype)
        initial_atoms = normalize_rows(signals[:N_ATOMS])[0]
        arguments = signals, initial_atoms, N_NONZERO, N_TIMED_ITERATIONS
        peer_seconds, peer_atoms = time_call(partial(_train_spams, *arguments), 2)
        for update in ATOM_UPDATES:
            seconds, atoms = time_call(partial(_train_ksvd, *arguments, update), 2)
            yield [
                update,
                dtype.__name__,
                *_format_timings(seconds / N_TIMED_ITERATIONS, peer_seconds / N_TIMED_ITERATIONS),
                _compute_coding_error(signals, atoms),
                _compute_coding_error(signals, peer_atoms),
            ]


def _measure_recovery():
    """Yield a table row for each learning method, with its counts of recovered atoms."""
    methods = {f"K-SVD, {update}": partial(_train_ksvd, update=update) for update in ATOM_UPDATES}
    methods["`spams.trainDL`"] = _train_spams
    for name, method in methods.items():
        counts = [_count_recovered_atoms(method, seed) for seed in range(N_RECOVERY_TRIALS)]
        yield [name, f"{np.mean(counts):.1f}", min(counts)]


def _count_recovered_atoms(method, seed):
    """Return how many of 50 random atoms `method` recovers from noisy combinations of three.

    This is the synthetic experiment of Aharon, Elad and Bruckstein (2006).
    """
    rng = np.random.default_rng(seed)
    true_atoms = normalize_rows(rng.standard_normal((50, 20)))[0]
    supports = rng.random((1500, 50)).argsort(axis=1)[:, :3]
    signals = np.einsum("sk,skj->sj", rng.standard_normal((1500, 3)), true_atoms[supports])
    signals += 0.1 * compute_rms(signals) * rng.standard_normal(signals.shape)  # 20 dB
    initial_atoms = normalize_rows(signals[:50])[0]
    atoms = normalize_rows(method(signals, initial_atoms, n_nonzero=3, n_passes=80))[0]
    distances = 1 - abs(true_atoms @ atoms.T).max(axis=1)
    return np.count_nonzero(distances < 0.01)


def _train_ksvd(signals, initial_atoms, n_nonzero, n_passes, update):
    """Return the atoms after `n_passes` K-SVD iterations."""
    return learn_dictionary(
        signals,
        len(initial_atoms),
        n_nonzero=n_nonzero,
        n_iterations=n_passes,
        initial_atoms=initial_atoms,
        update=update,
    ).atoms


def _train_spams(signals, initial_atoms, n_nonzero, n_passes):
    """Return the atoms after `n_passes` passes of SPAMS's online learner over `signals`."""
    atom_columns = spams.trainDL(
        signals.T,
        D=initial_atoms.T,
        mode=3,
        lambda1=n_nonzero,
        batchsize=SPAMS_BATCH_SIZE,
        iter=round(n_passes * len(signals) / SPAMS_BATCH_SIZE),
        numThreads=get_thread_count(),
        verbose=False,
    )
    return np.asarray(atom_columns.T)


def _sample_patches(images, sigma, rng, n_patches=N_PATCHES):
    """Return (n_patches, PATCH_SIZE²) noisy zero-mean patches, equally many from each image."""
    patches_per_image = math.ceil(n_patches / len(images))
    samples = []
    for image in images:
        windows = sliding_window_view(image, (PATCH_SIZE, PATCH_SIZE))
        rows, columns = rng.integers(windows.shape[:2], size=(patches_per_image, 2)).T
        samples.append(windows[rows, columns].reshape(-1, PATCH_SIZE**2))
    clean = rng.permutation(np.concatenate(samples))[:n_patches]
    noisy = clean + rng.normal(0, sigma, clean.shape)
    return noisy - noisy.mean(axis=1, keepdims=True)


def _create_dct_atoms():
    """Return the overcomplete separable DCT dictionary, shape (N_ATOMS, PATCH_SIZE²)."""
    n_frequencies = math.isqrt(N_ATOMS)
    phases = np.outer(np.arange(n_frequencies), np.arange(PATCH_SIZE)) * np.pi / n_frequencies
    basis = np.cos(phases)
    basis[1:] -= basis[1:].mean(axis=1, keepdims=True)
    return normalize_rows(np.kron(basis, basis))[0]


def _compute_coding_error(signals, atoms):
    """Return the RMS residual of `signals` when each is coded with N_NONZERO of `atoms`."""
    return compute_rms(signals - sparse_code(signals, atoms, n_nonzero=N_NONZERO) @ atoms)


def _format_timings(seconds, peer_seconds):
    """Return both times in milliseconds and the speed-up over the peer, as text."""
    return [f"{1000 * seconds:.1f}", f"{1000 * peer_seconds:.1f}", f"{peer_seconds / seconds:.1f}×"]
