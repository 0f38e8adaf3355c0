"""The `convert` subcommand, and the output formats and the plot of `train`."""

from pathlib import Path

import numpy as np
import pytest
from scipy.io import loadmat

from ksvd_denoise import load_dictionary


def test_convert_passes_a_dictionary_through_every_format(run_cli):
    assert (
        "20 colour atoms of 5x5"
        in run_cli("convert dct --colour --patch-size 5 --atoms 20 -o d.mat").stderr
    )
    assert loadmat("d.mat")["D"].shape == (75, 20)
    assert run_cli("convert d.mat -o d.npy").status == 0
    assert run_cli("convert d.npy -o d.npz").status == 0
    expected = load_dictionary("dct", colour=True, patch_size=5, n_atoms=20)
    with np.load("d.npz") as fields:
        np.testing.assert_array_equal(fields["atoms"], expected.atoms)


@pytest.mark.parametrize(
    ("command_line", "message", "status"),
    [
        ("convert natural -o d.csv", ".npz, .mat, .npy", 2),
        ("convert natural --atoms 9 -o d.mat", "--atoms applies only to dct", 2),
        ("convert old.npz --colour -o d.mat", "--colour applies only", 2),
        ("convert natural -o old.npz", "already exists", 1),
        ("convert old.npz -o old.npz --force", "is also an input", 1),
        ("convert noisy.png -o d.mat", "noisy.png: not a dictionary", 1),
        ("train noisy.png -o d.npz --plot noisy.png --force", "is also an input", 1),
        ("train noisy.png -o d.npz --plot plot.txt", "--plot", 2),
    ],
)
def test_invalid_commands_write_nothing(run_cli, snapshot_files, command_line, message, status):
    Path("old.npz").touch()
    expected_files = snapshot_files()
    assert run_cli(command_line).has_error(message, status)
    assert snapshot_files() == expected_files


def test_only_save_dictionary_may_replace_the_dictionary(run_cli):
    run_cli("convert natural -o d.npy")
    command_line = "grey_noisy.png -o out.png --sigma 0 --dictionary d.npy --force"
    assert run_cli(f"{command_line} --residual d.npy").has_error("is also an input")
    assert run_cli(f"{command_line} --save-dictionary d.npy").status == 0


def test_train_starts_from_a_dct_dictionary_of_any_size(run_cli):
    options = "--dictionary dct --patch-size 5 --atoms 49 --sparsity 2 --iterations 1"
    assert run_cli(f"train grey_noisy.png -o d.npz {options}").status == 0
    assert load_dictionary("d.npz").atoms.shape == (49, 25)


def test_train_plots_one_marker_per_iteration(run_cli, read_pixels):
    options = "--sigma 25 --error-gain 1.15 --atoms 32 --patch-size 6 --iterations 5"
    assert run_cli(f"train grey_noisy.png -o d.mat --plot plot.png {options}").status == 0
    training = load_dictionary("d.mat").training
    is_curve = (read_pixels("plot.png") == (214, 39, 40)).all(axis=2)
    for chart, key in zip(np.split(is_curve, 2), ["errors", "atoms_per_patch"], strict=True):
        columns = np.flatnonzero(chart.any(axis=0))
        marker_columns = np.linspace(columns[0] + 3, columns[-1] - 3, 5).round().astype(int)
        marker_rows = [np.flatnonzero(chart[:, column]).mean() for column in marker_columns]
        assert np.corrcoef(marker_rows, training[key])[0, 1] < -0.99
