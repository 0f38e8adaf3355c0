"""The preset `classic`, compared with the published algorithm on scikit-learn's OMP."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import orthogonal_mp
from stage_helpers import extract_all_patches

from ksvd_denoise import denoise
from ksvd_denoise.dictionaries.builtin import get_builtin_dictionary

IMAGE_PATH = Path(__file__).parents[2] / "sample_images" / "grey_clean.png"


@pytest.mark.parametrize("name", ["dct", "natural"])
def test_classic_is_the_algorithm_of_elad_and_aharon(name):
    sigma, dictionary = 20, get_builtin_dictionary(name, "grey")
    atoms = dictionary.atoms.astype(float)
    clean = np.array(Image.open(IMAGE_PATH), float)[108:148, 108:148]
    noisy = np.random.default_rng(0).normal(clean, sigma)

    patches = extract_all_patches(noisy[None, None], (1, 8, 8))[0]
    means = patches.mean(axis=2, keepdims=True)
    details, estimates = patches - means, means.repeat(64, axis=2)
    tolerance = 64 * (1.15 * sigma) ** 2
    needs_atoms = (details**2).sum(axis=2) > tolerance
    codes = orthogonal_mp(atoms.T, details[needs_atoms].T, tol=tolerance, precompute=True)
    estimates[needs_atoms] += codes.T @ atoms
    sums, weight_sums = 30 / sigma * noisy, np.full(noisy.shape, 30 / sigma)
    for top, left in np.ndindex(patches.shape[:2]):
        sums[top : top + 8, left : left + 8] += estimates[top, left].reshape(8, 8)
        weight_sums[top : top + 8, left : left + 8] += 1

    result = denoise(noisy, sigma, preset="classic", dictionary=dictionary)
    # The input's relative weight is constant here, while in the paper it rises near the border.
    errors = abs(result - sums / weight_sums)[7:-7, 7:-7]
    assert errors.mean() < 0.1 and errors.max() < 2
