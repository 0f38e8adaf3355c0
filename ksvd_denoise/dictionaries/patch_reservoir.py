"""A bounded random sample of the patches of any number of images."""

import math
from collections.abc import Sequence

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, Shape2D
from ksvd_denoise.dictionaries.planes import TrainingPlane
from ksvd_denoise.errors import InputError
from ksvd_denoise.patches.extraction import extract_padded_patches, remove_means
from ksvd_denoise.patches.grid import sample_corners

MAX_SAMPLE_VALUES = 2**25  # 128 MiB of patches, which limits the number of large ones.
MIN_CONTRAST = 0.06  # Relative to the image's standard deviation. Flatter patches are skipped.
NOISE_MARGIN = 3  # Standard deviations by which a patch's energy must exceed that of pure noise


class PatchReservoir:
    """Keeps up to `capacity` patches, equally many from each image that has enough.

    With `noise_units`, each patch is divided by its image's `sigma`, so that one error bound
    applies to all.
    """

    def __init__(
        self, capacity: int, rng: np.random.Generator, *, noise_units: bool = False
    ) -> None:
        self._n_planes = 0
        self._noise_units = noise_units
        self._capacity, self._rng = capacity, rng
        self._batches: list[FloatArray] = []
        self._ranks: list[FloatArray] = []  # Of each patch within its image; the lowest are kept.

    def add_plane(self, plane: TrainingPlane, patch_shape: Shape2D, n_expected: int = 1) -> None:
        """Sample zero-mean patches with detail from `plane`, one of at least `n_expected` planes.

        Patches are not denoised, because an atom averages many of them, and their noise cancels.
        """
        self._n_planes += 1
        image, sigma = plane.values[None], plane.sigma
        n_channels, shape_3d = image.shape[1], (1, *patch_shape)
        length = n_channels * math.prod(patch_shape)
        self._capacity = min(self._capacity, MAX_SAMPLE_VALUES // length)
        max_count = -(-self._capacity // max(self._n_planes, n_expected))  # Kept from this plane
        corners = sample_corners(image.shape, patch_shape, 2 * max_count, self._rng)
        patches = extract_padded_patches(image, corners, shape_3d)
        remove_means(patches, n_channels, shape_3d)
        patches = patches[:, :length]

        contrasts = np.sqrt(np.einsum("ij,ij->i", patches, patches) / length)
        noise_contrast = sigma * (1 + NOISE_MARGIN * (2 / length) ** 0.5) ** 0.5
        has_detail = contrasts > np.hypot(MIN_CONTRAST, noise_contrast)
        selected = self._rng.permutation(np.flatnonzero(has_detail))[:max_count]
        if self._noise_units and len(selected) and not sigma:
            raise InputError("error_gain needs a positive sigma, but an image has none; pass sigma")
        # Halfway to equal norms, since the strongest edges would otherwise dominate the atoms.
        divisors = np.float32(sigma) if self._noise_units else np.sqrt(contrasts[selected, None])
        self._batches.append(patches[selected] / divisors)
        self._ranks.append(np.arange(len(selected)) + self._rng.random())
        if sum(map(len, self._batches)) > 2 * self._capacity:
            self._discard_excess()

    def get_patches(self) -> FloatArray:
        """Return the sample, one patch per row. At least one image must have been added."""
        self._discard_excess()
        return self._batches[0]

    def _discard_excess(self) -> None:
        """Keep only the `capacity` patches of lowest rank."""
        ranks = np.concatenate(self._ranks)
        kept = np.argsort(ranks, kind="stable")[: self._capacity]
        self._batches, self._ranks = [np.concatenate(self._batches)[kept]], [ranks[kept]]


def sample_patches(
    planes: Sequence[TrainingPlane],
    patch_shape: Shape2D,
    max_count: int,
    rng: np.random.Generator,
    *,
    noise_units: bool = False,
) -> FloatArray:
    """Return what a `PatchReservoir` with the capacity `max_count` keeps of `planes`."""
    reservoir = PatchReservoir(max_count, rng, noise_units=noise_units)
    for plane in planes:
        reservoir.add_plane(plane, patch_shape, len(planes))
    return reservoir.get_patches()
