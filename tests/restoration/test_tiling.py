"""The bounds on the tiles and threads that `process_tiles` uses at once."""

import threading

import numpy as np
import pytest

from ksvd_denoise import limit_threads
from ksvd_denoise.parallel import get_thread_count
from ksvd_denoise.progress import ignore_progress
from ksvd_denoise.restoration.tiling import TILE_SIZE, process_tiles


@pytest.mark.parametrize(("n_channels", "expected_tile_count"), [(1, 4), (3, 2)])
def test_many_cores_do_not_add_tiles_or_threads(n_channels, expected_tile_count):
    barrier = threading.Barrier(expected_tile_count, timeout=30)
    thread_counts = {}

    def process_tile(tile, _):
        barrier.wait()
        thread_counts[threading.get_ident()] = get_thread_count()
        return np.ones([axis.stop - axis.start for axis in tile.padded], bool)

    output = np.zeros((2 * TILE_SIZE, 4 * TILE_SIZE), bool)
    with limit_threads(128):
        process_tiles(output, process_tile, ignore_progress, values_per_pixel=n_channels)
    assert output.all()
    assert len(thread_counts) == expected_tile_count
    assert sum(thread_counts.values()) == 8
