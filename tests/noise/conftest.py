"""Clean images and a seeded random generator for the noise tests."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_images"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def grey_photograph():
    return np.asarray(Image.open(SAMPLE_DIRECTORY / "grey_clean.png"), float)


@pytest.fixture
def colour_photograph():
    return np.asarray(Image.open(SAMPLE_DIRECTORY / "clean.png"), float)


@pytest.fixture
def smooth_image():
    """A noise-free 256×256 random field whose values are uniformly distributed from 0 to 1."""
    field = gaussian_filter(np.random.default_rng(1).standard_normal((256, 256)), 40)
    return field.argsort(axis=None).argsort().reshape(field.shape) / (field.size - 1)
