"""Saving and loading dictionaries, and importing atoms from `.npy` and `.mat` files."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.dictionaries import MAX_BYTES, load_dictionary, save_dictionary

VERSION_1 = Path(__file__).parent / "data" / "dictionary_v1.npz"


def generate_patches(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def normalize_patches(patches):
    return np.array([patch / np.linalg.norm(patch) for patch in patches])


def load_npy(directory, array):
    np.save(directory / "d.npy", array)
    return load_dictionary(directory / "d.npy")


def load_mat(directory, **variables):
    savemat(directory / "d.mat", variables, do_compression=True)
    return load_dictionary(directory / "d.mat")


def test_round_trip_keeps_every_bit(tmp_path):
    saved = Dictionary(generate_patches(20, 36), (3, 4), "opponent", {"seed": 3, "note": "σ"})
    save_dictionary(saved, str(tmp_path / "no-suffix"))
    loaded = load_dictionary(str(tmp_path / "no-suffix"))
    np.testing.assert_array_equal(loaded.atoms, saved.atoms)
    assert (loaded.patch_shape, loaded.colour_space) == ((3, 4), "opponent")
    assert loaded.training == saved.training


def test_saving_replaces_a_file_only_with_overwrite(tmp_path):
    dictionary, path = load_dictionary(VERSION_1), tmp_path / "d.npz"
    path.write_bytes(b"existing")
    with pytest.raises((InputError, FileExistsError)):
        save_dictionary(dictionary, path)
    assert path.read_bytes() == b"existing"
    save_dictionary(dictionary, path, overwrite=True)
    np.testing.assert_array_equal(load_dictionary(path).atoms, dictionary.atoms)


def test_version_1_files_stay_readable():
    dictionary = load_dictionary(VERSION_1)
    np.testing.assert_array_equal(dictionary.atoms, np.eye(6))
    assert (dictionary.patch_shape, dictionary.colour_space) == ((2, 3), "grey")
    assert dictionary.training == {"n_iterations": 0}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("n_atoms", "patch_size"), [(100, 8), (256, 8), (10, 4)])
def test_matrices_are_read_as_rows_or_columns(tmp_path, n_atoms, patch_size, transposed):
    patches = 7 * generate_patches(n_atoms, patch_size, patch_size)
    for order, load in [
        ("C", load_npy),
        ("F", lambda directory, atoms: load_mat(directory, D=atoms, k=4)),
    ]:
        rows = np.array([patch.ravel(order) for patch in patches])
        dictionary = load(tmp_path, rows.T if transposed else rows)
        np.testing.assert_allclose(dictionary.patches[:, 0], normalize_patches(patches), atol=1e-6)


def test_unit_norms_determine_the_atom_axis(tmp_path):
    patches = normalize_patches(generate_patches(64, 16, 16))
    assert load_npy(tmp_path, patches.reshape(64, 256)).patch_shape == (16, 16)


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 3)])
def test_stacks_and_matrices_of_both_formats_agree(tmp_path, shape):
    patches = normalize_patches(generate_patches(50, *shape))
    for dictionary in [
        load_npy(tmp_path, patches),
        load_npy(tmp_path, patches.reshape(50, -1)),
        load_mat(tmp_path, D=np.moveaxis(patches, 0, -1)),
        load_mat(tmp_path, D=np.stack([patch.ravel("F") for patch in patches], axis=1)),
    ]:
        loaded = np.moveaxis(dictionary.patches, 1, -1)
        loaded = loaded @ RGB_TO_OPPONENT if len(shape) == 3 else loaded[..., 0]
        np.testing.assert_allclose(loaded, patches, atol=1e-6)


@pytest.mark.parametrize(
    ("array", "expected_message"),
    [
        (generate_patches(64, 64), "ambiguous"),
        (0.01 * generate_patches(100, 144), "ambiguous"),
        (normalize_patches(generate_patches(100, 35)), "have 35 values"),
        (generate_patches(50, 70), "neither dimension of the 50×70"),
        (generate_patches(64), "neither a matrix"),
        (generate_patches(9, 4, 4, 2), "neither a matrix"),
        (generate_patches(20, 16) * 1j, "real numbers"),
        (np.full((20, 16), np.nan), "finite"),
        (np.zeros((20, 16)), "zero"),
        (np.array([{"pickled": True}]), "unsupported"),
    ],
)
def test_unusable_arrays_are_rejected_with_the_cause(tmp_path, array, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_npy(tmp_path, array)


def test_unusable_mat_files_are_rejected_with_the_cause(tmp_path):
    with pytest.raises(InputError, match=r"several matrices \(D, X\)"):
        load_mat(tmp_path, D=generate_patches(16, 20), X=generate_patches(20, 5))
    with pytest.raises(InputError, match="no dense numeric matrix"):
        load_mat(tmp_path, result={"D": generate_patches(16, 20)})
    (tmp_path / "new.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    with pytest.raises(InputError, match="-v7"):
        load_dictionary(tmp_path / "new.mat")


@pytest.mark.parametrize(
    ("changed_fields", "expected_message"),
    [
        ({"version": 2}, "version 2"),
        ({"atoms": None}, "missing fields atoms"),
        ({"patch_shape": (4, 4)}, "atoms must have shape"),
        ({"patch_shape": (2.0, 3.0)}, "must contain integers"),
        ({"patch_shape": np.zeros(100_000, np.uint8)}, r"two sizes, got shape \(100000,\)$"),
        ({"colour_space": "lab"}, "colour_space"),
        ({"training": "[1"}, "damaged"),
    ],
)
def test_npz_fields_are_checked(tmp_path, changed_fields, expected_message):
    with np.load(VERSION_1) as original:
        fields = {**original, **changed_fields}
    np.savez(
        tmp_path / "d.npz", **{name: value for name, value in fields.items() if value is not None}
    )
    with pytest.raises(InputError, match=expected_message):
        load_dictionary(tmp_path / "d.npz")


@pytest.mark.parametrize("fraction", [0, 0.05, 0.5, 0.95])
def test_truncated_files_are_rejected(tmp_path, fraction):
    load_npy(tmp_path, generate_patches(20, 16))
    load_mat(tmp_path, D=generate_patches(16, 20))
    for path in [VERSION_1, tmp_path / "d.npy", tmp_path / "d.mat"]:
        content = path.read_bytes()
        (tmp_path / "truncated").write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(InputError):
            load_dictionary(tmp_path / "truncated")


def test_size_limit_applies_before_decompression(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("atoms.npy", bytes(MAX_BYTES + 1))
    with pytest.raises(InputError, match="too large"):
        load_dictionary(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("name", "options", "expected_shape"),
    [
        ("natural", {}, (256, 1, 8, 8)),
        ("natural", {"colour": True}, (256, 3, 6, 6)),
        ("dct", {}, (256, 1, 8, 8)),
        ("dct", {"patch_size": 12}, (576, 1, 12, 12)),
        ("dct", {"patch_size": 32, "n_atoms": 3, "colour": True}, (3, 3, 32, 32)),
    ],
)
def test_bundled_names_are_loaded(name, options, expected_shape):
    assert load_dictionary(name, **options).patches.shape == expected_shape


def test_dct_dictionary_of_any_size_spans_all_patches():
    for patch_size in 2, 5, 12:
        atoms = load_dictionary("dct", patch_size=patch_size).atoms
        assert np.linalg.matrix_rank(atoms) == patch_size**2


def test_size_options_apply_only_to_dct():
    with pytest.raises(InputError, match="patch_size=12 applies only to the dictionary dct"):
        load_dictionary("natural", patch_size=12)


@pytest.mark.parametrize("suffix", [".npz", ".mat", ".NPY"])
@pytest.mark.parametrize(
    "saved",
    [
        load_dictionary("natural", colour=True),
        load_dictionary("dct", colour=True, patch_size=3),
        Dictionary(np.eye(64), (8, 8), training={"errors": [0.5, 0.25], "note": "σ"}),
        Dictionary(generate_patches(1, 18), (3, 2), "opponent"),
        Dictionary(generate_patches(5, 12), (4, 3)),
    ],
)
def test_every_format_reads_back_equal(tmp_path, saved, suffix):
    save_dictionary(saved, tmp_path / f"d{suffix}")
    loaded = load_dictionary(tmp_path / f"d{suffix}")
    np.testing.assert_array_equal(loaded.patches, saved.patches, strict=True)
    assert loaded.training == ({"imported_from": "npy"} if suffix == ".NPY" else saved.training)


def test_exported_atoms_follow_the_conventions_of_matlab_and_numpy(tmp_path):
    rgb = normalize_patches(generate_patches(5, 2, 4, 3))
    dictionary = load_npy(tmp_path, rgb)
    save_dictionary(dictionary, tmp_path / "out.mat")
    save_dictionary(dictionary, tmp_path / "out.npy")
    columns = np.stack([patch.ravel("F") for patch in rgb], axis=1)
    np.testing.assert_allclose(loadmat(tmp_path / "out.mat")["D"], columns, atol=1e-6, strict=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), rgb, atol=1e-6)


def test_unknown_extension_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"\.npz, \.mat, \.npy"):
        save_dictionary(load_dictionary("dct"), tmp_path / "d.csv")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("colour", [False, True])
def test_patches_attribute_can_be_imported(tmp_path, colour):
    original = load_dictionary("natural", colour=colour)
    np.testing.assert_array_equal(load_npy(tmp_path, original.patches).patches, original.patches)


@pytest.mark.parametrize("shape", [(100, 12, 12), (144, 10, 10), (64, 8, 8)])
def test_norms_of_at_most_one_determine_the_atom_axis(tmp_path, shape):
    patches = normalize_patches(generate_patches(*shape))
    components = patches.reshape(shape[0], -1) * np.linspace(0.3, 2, shape[0]).clip(max=1)[:, None]
    np.testing.assert_allclose(load_npy(tmp_path, components).patches[:, 0], patches, atol=1e-6)
