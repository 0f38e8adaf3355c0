"""Memory and time stay bounded for batches of stacks, and of missing files."""

from pathlib import Path

import numpy as np

from ksvd_denoise import errors
from ksvd_denoise.batch import local


def test_all_planes_count_towards_the_pixels_in_flight(run_cli, monkeypatch):
    worker_counts = []

    def map_serially(function, items, n_workers):
        worker_counts.append(n_workers)
        return map(function, items)

    monkeypatch.setattr(local, "map_parallel", map_serially)
    monkeypatch.setattr(local, "_MAX_CONCURRENT_PIXELS", 2 * 10 * 16 * 16)
    for name in "abcd":
        np.save(name, np.zeros((10, 16, 16), np.uint8))
    assert run_cli("a.npy b.npy c.npy d.npy -o out/ --jobs 4 --sigma 0").status == 0
    assert worker_counts == [2]


def test_missing_inputs_are_not_compared_with_a_large_directory(run_cli, monkeypatch):
    comparisons = []
    monkeypatch.setattr(errors, "get_close_matches", lambda _, names, n: comparisons.extend(names))
    for index in range(300):
        Path(f"frame{index}.png").touch()
    result = run_cli("frame300.png frame301.png -o out/")
    assert (result.stderr.count("no such file"), comparisons) == (2, [])
