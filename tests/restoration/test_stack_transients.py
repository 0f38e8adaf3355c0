"""Joint denoising of stacks whose planes have content that their neighbours lack."""

import numpy as np
import pytest
import tifffile
from restoration_helpers import add_noise, compute_psnr_gain, load_photo
from scipy.ndimage import gaussian_filter

from ksvd_denoise import denoise, denoise_file

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SIZE = 96
SIGMA = 15


def create_background():
    """Return a slightly blurred photograph of `SIZE`×`SIZE` pixels."""
    return gaussian_filter(load_photo(SIZE), 0.7) * 0.7 + 30


def create_spots(plane_amplitudes, spot_sigma, step=0):
    """Return nine Gaussian spots per plane, which move by `step` columns from plane to plane."""
    spots = np.zeros((len(plane_amplitudes), SIZE, SIZE))
    for index, amplitude in enumerate(plane_amplitudes):
        spots[index, 16::32, 16::32] = amplitude * 2 * np.pi * spot_sigma**2
        spots[index] = np.roll(spots[index], step * index, axis=1)
    return gaussian_filter(spots, (0, spot_sigma, spot_sigma), mode="wrap")


def create_lines():
    """Return seven planes, of which only the central one has faint thin lines."""
    lines = np.zeros((7, SIZE, SIZE))
    lines[3, 20::50] = 1
    np.fill_diagonal(lines[3], 1)
    return 45 * gaussian_filter(lines, (0, 0.7, 0.7))


def compute_retained_fraction(result, background, transients):
    """Return the least-squares amplitude of `transients` in `result` minus `background`."""
    return np.sum((result - background) * transients) / np.sum(transients**2)


TRANSIENTS = {
    "blinking spots": create_spots([0, 0, 0, 50, 0, 0, 0], 1.3),
    "moving spots": create_spots([30] * 7, 2, step=9),
    "three-plane flashes": create_spots([0, 0, 0, 45, 45, 45, 0, 0, 0], 1.5),
    "lines": create_lines(),
}


@pytest.mark.parametrize(
    ("name", "preset"), [*((name, "standard") for name in TRANSIENTS), ("blinking spots", "fast")]
)
def test_transients_are_retained_as_well_as_plane_by_plane(name, preset):
    background, transients = create_background(), TRANSIENTS[name]
    noisy = add_noise(background + transients, SIGMA)
    joint, separate = (
        compute_retained_fraction(
            denoise(noisy, SIGMA, neighbours=neighbours, preset=preset), background, transients
        )
        for neighbours in (4, 0)
    )
    assert joint > separate - 0.05


def test_faint_flash_retains_90_percent_of_its_amplitude():
    background, flashes = create_background(), create_spots([0, 0, 0, 30, 18, 0, 0, 0], 3)
    result = denoise(add_noise(background + flashes, SIGMA), SIGMA)
    assert 0.9 < compute_retained_fraction(result, background, flashes) < 1.1


def test_flash_in_the_chroma_is_retained():
    background = create_background()[..., None]
    flashes = create_spots([0, 0, 25, 0, 0], 2.5)[..., None] * [1, 0, -1]
    result = denoise(add_noise(background + flashes, SIGMA), SIGMA, channel_axis=-1)
    assert compute_retained_fraction(result, background, flashes) > 0.9


def test_cells_that_brighten_in_one_plane_retain_their_amplitude():
    rows, columns = np.indices((SIZE, SIZE)) % 32
    cells = np.hypot(rows - 16, columns - 16) < 6
    background, spikes = 30 + 70.0 * cells, np.zeros((9, SIZE, SIZE))
    spikes[4] = 8 * cells
    result = denoise(add_noise(background + spikes, 10), 10)
    assert compute_retained_fraction(result, background, spikes) > 0.85


def test_row_offsets_are_not_retained_as_transients():
    background = create_background()
    offsets = add_noise(np.zeros((9, SIZE, 1)), 5, seed=1).repeat(SIZE, axis=2)
    result = denoise(add_noise(background + offsets, SIGMA), SIGMA)
    assert compute_retained_fraction(result, background, offsets) < 0.3


def denoise_declared_volume(volume, directory):
    """Return `volume` after denoising it as a TIFF file that declares a Z axis."""
    source, destination = directory / "input.tif", directory / "output.tif"
    tifffile.imwrite(source, np.float32(volume), imagej=True, metadata={"axes": "ZYX"})
    denoise_file(source, destination)
    return tifffile.imread(destination)


def test_unrelated_pages_with_a_declared_axis_are_denoised_separately(tmp_path):
    photo = load_photo(256)
    noisy = np.float32(add_noise([photo[:128, :128], photo[128:, 128:], photo[:128, 128:].T]))
    expected = [denoise(page) for page in noisy]
    np.testing.assert_allclose(denoise_declared_volume(noisy, tmp_path), expected, atol=1e-3)


def test_spots_that_drift_by_more_than_their_width_are_denoised_jointly(tmp_path):
    impulses = np.random.default_rng(0).random((SIZE + 30, SIZE)) < 0.01
    scene = gaussian_filter(1000.0 * impulses, 1.3)
    clean = np.array([scene[4 * index : 4 * index + SIZE] for index in range(7)])
    noisy = add_noise(clean, SIGMA)
    result = denoise_declared_volume(noisy, tmp_path)
    assert compute_psnr_gain(result, denoise(noisy, neighbours=0), clean) > 1
