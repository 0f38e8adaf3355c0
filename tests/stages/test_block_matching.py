"""Block matching, compared with an exhaustive search in NumPy."""

import numpy as np
import pytest
from stage_helpers import GEOMETRIES, create_random_stack, extract_all_patches

from ksvd_denoise.patches.block_matching import MatchingGeometry, match_patches


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("n_channels", [1, 3])
def test_groups_are_the_nearest_patches_in_the_window(geometry, n_channels):
    stack = create_random_stack(n_channels, geometry)
    patches = extract_all_patches(stack, geometry.patch_shape)
    size, radius = geometry.window_size, geometry.plane_radius
    for group in np.concatenate(match_patches(stack, geometry, (2, 2))):
        reference = group[0]
        top, left = np.clip(reference[1:] - size // 2, 0, np.subtract(patches.shape[1:3], size))
        distances = ((patches - patches[*reference]) ** 2).sum(axis=3)
        planes = slice(max(0, reference[0] - radius), reference[0] + radius + 1)
        expected = np.sort(distances[planes, top : top + size, left : left + size], axis=None)
        np.testing.assert_allclose(np.sort(distances[*group.T]), expected[: len(group)], rtol=1e-4)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_groups_are_nearest_beside_a_large_step_and_along_stripes(offset):
    rng = np.random.default_rng(0)
    stack = (rng.standard_normal((1, 1, 64, 96)) + 10 * rng.standard_normal(96)).astype(np.float32)
    stack[..., 48:] += offset
    patches = extract_all_patches(stack, (1, 8, 8))[0]
    for group in np.concatenate(match_patches(stack, MatchingGeometry(8, 48, 8, 48)))[..., 1:]:
        top, left = np.clip(group[0] - 24, 0, np.subtract(patches.shape[:2], 48))
        distances = ((patches - patches[*group[0]]) ** 2).sum(axis=2)
        expected = np.sort(distances[top : top + 48, left : left + 48], axis=None)[:48]
        np.testing.assert_allclose(np.sort(distances[*group.T]), expected, rtol=0.01)


def test_search_tracks_motion_beyond_its_window():
    scene = np.random.default_rng(0).standard_normal((1, 40, 100), np.float32)
    stack = np.array([scene[..., 6 * time : 6 * time + 64] for time in range(7)])
    groups = np.concatenate(match_patches(stack, MatchingGeometry(8, 16, 8, 16, plane_radius=3)))
    [group] = groups[(groups[:, 0] == (3, 16, 24)).all(axis=1)]
    assert {(time, 16, 24 + 6 * (3 - time)) for time in range(7)} <= set(map(tuple, group))


def test_tied_distances_give_full_groups_of_distinct_patches():
    stack = np.zeros((1, 1, 40, 40), np.float32)
    stack[..., 20:, 25] = 1
    for group in np.concatenate(match_patches(stack, GEOMETRIES[1])):
        assert len(np.unique(group, axis=0)) == 32
        assert group.min() >= 0 and group.max() <= 32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((17, 32, 4, 16), "patch_size must .* got 17"),
        ((8, 20, 4, 16), "group_size must .* got 20"),
        ((8, 32, 0, 16), "stride must .* got 0"),
        ((8, 32, 4, 80), "window_size must .* got 80"),
        ((8, 32, 4, 16, 0), "patch_depth must .* got 0"),
        ((8, 32, 4, 16, 1, -1), "plane_radius must .* got -1"),
    ],
)
def test_geometry_that_would_overrun_the_kernels_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        MatchingGeometry(*arguments)


def test_stack_smaller_than_the_search_window_is_rejected():
    with pytest.raises(ValueError, match=r"shape \(1, 1, 20, 36\) is too small"):
        match_patches(np.zeros((1, 1, 20, 36), np.float32), GEOMETRIES[1])
