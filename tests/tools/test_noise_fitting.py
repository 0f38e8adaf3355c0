"""The noise simulators and the training of the noise networks. They need the `train` extra."""

import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

from ksvd_denoise.data import DATA_DIRECTORY
from tools import fit_impulses, fit_noise, small_networks
from tools.simulate import noises
from tools.simulate.subjects import load_photographs
from tools.simulate.truth import get_true_model


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photographs")
    shutil.copy(Path(__file__).parents[2] / "sample_images" / "clean.png", directory)
    return load_photographs((directory,))


def get_shapes(arrays):
    return {name: array.shape for name, array in arrays.items()}


@pytest.mark.parametrize("network_name", ["impulses", "grey", "colour"])
def test_trained_weights_have_the_bundled_names_and_shapes(
    monkeypatch, tmp_path, photographs, network_name
):
    monkeypatch.setattr(small_networks, "DATA_DIRECTORY", tmp_path)
    (tmp_path / "noise").mkdir()
    if network_name == "impulses":
        fit_impulses.train_classifier(photographs, iteration_scale=0)
    else:
        fit_noise.train_estimator(
            3 if network_name == "colour" else 1, photographs, iteration_scale=0
        )
    with (
        np.load(tmp_path / f"noise/{network_name}.npz") as trained,
        np.load(DATA_DIRECTORY / f"noise/{network_name}.npz") as bundled,
    ):
        assert get_shapes(trained) == get_shapes(bundled)
        assert all(np.isfinite(matrix).all() for matrix in trained.values())


@pytest.mark.parametrize(
    "simulator",
    [
        noises.simulate_gaussian_noise,
        noises.simulate_photon_noise,
        noises.simulate_speckle,
        noises.simulate_camera_noise,
    ],
)
def test_simulated_noise_has_the_sigma_of_its_true_model(photographs, simulator):
    rng = np.random.default_rng(0)
    ratios = []
    for _ in range(5):
        sample = noises.simulate_sample(rng, 96, 3, photographs, {simulator: 1})
        model, mean = get_true_model(sample)
        ratios.append(np.std(sample.noisy - mean) / model.sigma)
    assert np.median(ratios) == pytest.approx(1, abs=0.06)
