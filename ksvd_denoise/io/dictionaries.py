"""Dictionary files: this package's versioned `.npz`, and plain `.npy` and `.mat` matrices."""

import json
import math
import os
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np
lazy from scipy.io import matlab

from ksvd_denoise.dictionaries.builtin import (
    create_square_dct_dictionary,
    get_builtin_dictionary,
    is_builtin_name,
)
from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.errors import InputError, OptionError
from ksvd_denoise.io.atom_arrays import export_patches, import_array, import_patches
from ksvd_denoise.io.atomic import write_atomically
from ksvd_denoise.io.dictionary_paths import check_dictionary_path
from ksvd_denoise.options import ColourSpace
from ksvd_denoise.validation import describe_value

VERSION = 1
MAX_BYTES = 128 * 2**20  # The largest `Dictionary` takes 96 MiB as float64.

_FIELDS = ("version", "atoms", "patch_shape", "colour_space", "training")


def save_dictionary(
    dictionary: Dictionary, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write a dictionary in the format that the extension of `path` names. The write is atomic.

    Parameters
    ----------
    dictionary : Dictionary
        The dictionary to save.
    path : str or path-like
        The destination, in an existing directory. `.npz`, or no extension, is this package's
        format. `.mat` has the matrix `D`, with one column-major grey or RGB atom per column. `.npy`
        has a stack of shape (n_atoms, height, width[, 3]), and omits the training record.
    overwrite : bool, default False
        Whether to replace an existing file.

    Raises
    ------
    InputError
        If `path` has another extension, is a directory or a device, or exists while `overwrite` is
        false.
    OSError
        If the file cannot be written.
    """
    path = Path(path)
    if path.suffix:
        check_dictionary_path("path", path)
    writer = {".mat": _write_mat, ".npy": _write_npy}.get(path.suffix.lower(), _write_npz)
    with write_atomically(path, overwrite=overwrite) as stream:
        writer(stream, dictionary)


def _write_npz(stream: BinaryIO, dictionary: Dictionary) -> None:
    """Write this package's own format."""
    np.savez(
        stream,
        version=VERSION,
        atoms=dictionary.atoms,
        patch_shape=dictionary.patch_shape,
        colour_space=dictionary.colour_space,
        training=json.dumps(dict(dictionary.training)),
    )


def _write_npy(stream: BinaryIO, dictionary: Dictionary) -> None:
    """Write a stack of patches, whose shape, unlike that of a matrix, identifies the atoms."""
    np.save(stream, export_patches(dictionary))


def _write_mat(stream: BinaryIO, dictionary: Dictionary) -> None:
    """Write the double matrix `D` with one `patch(:)` per column, `patch_shape` and `training`."""
    patches = export_patches(dictionary).astype(np.float64)
    variables = {
        "D": patches.reshape(len(patches), -1, order="F").T,
        "patch_shape": np.array(patches.shape[1:], np.float64),
        "training": json.dumps(dict(dictionary.training)),
    }
    matlab.savemat(stream, variables)


def load_dictionary(
    path: str | os.PathLike[str],
    *,
    colour: bool = False,
    patch_size: int | None = None,
    n_atoms: int | None = None,
) -> Dictionary:
    """Return a bundled dictionary, or read one from an `.npz`, `.npy` or `.mat` file.

    Parameters
    ----------
    path : str or path-like
        The string "natural" or "dct", or a file. A file's content determines its format, and
        nothing is unpickled. A matrix has one flattened square patch, grey or RGB, per row or per
        column. A stack of patches has shape (n_atoms, height, width[, 3]) in `.npy`, and the atoms
        along the last axis in `.mat`.
    colour : bool, default False
        Return the colour form of "natural" or "dct". A file determines its own colour space.
    patch_size : int, optional
        For "dct" only: the height and width of an atom, from 2 to 32. The default is 8 for grey and
        6 for colour.
    n_atoms : int, optional
        For "dct" only: the number of atoms, up to 4,096. The default is 256 at the default
        `patch_size`, and proportional to the area of a patch.

    Returns
    -------
    Dictionary
        The atoms, normalized to unit norm. RGB atoms are converted to opponent colours.

    Raises
    ------
    InputError
        If the file is damaged, ambiguous, or larger than 128 MiB before or after decompression.
    OSError
        If the file cannot be opened.
    """
    colour_space: ColourSpace = "opponent" if colour else "grey"
    if path == "dct":
        return create_square_dct_dictionary(colour_space, patch_size, n_atoms)
    for name, value in ("patch_size", patch_size), ("n_atoms", n_atoms):
        if value is not None:
            raise OptionError(f"{name}={value} applies only to the dictionary dct, got '{path}'")
    if is_builtin_name(path):
        return get_builtin_dictionary(path, colour_space)
    readers = {b"PK": _read_npz, b"\x93NUMPY": _read_npy, b"MATLAB": _read_mat}
    with Path(path).open("rb") as stream:
        _check_size(os.fstat(stream.fileno()).st_size)
        header = stream.read(8)
        stream.seek(0)
        reader = next((readers[magic] for magic in readers if header.startswith(magic)), None)
        if reader is None:
            raise InputError("not a dictionary: expected .npz, .npy, or .mat of version 5 to 7")
        try:
            return reader(stream)
        except InputError:
            raise
        except Exception as error:  # NumPy, SciPy, zipfile and zlib raise unrelated types.
            raise InputError(f"damaged or unsupported dictionary file ({error})") from error


def _check_size(n_bytes: int) -> None:
    """Raise `InputError` if `n_bytes` exceeds `MAX_BYTES`."""
    if n_bytes > MAX_BYTES:
        raise InputError(
            f"too large for a dictionary: {n_bytes:,} bytes, the limit is {MAX_BYTES >> 20} MiB"
        )


def _read_npz(stream: BinaryIO) -> Dictionary:
    """Read the format of `_write_npz`."""
    _check_size(sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
    stream.seek(0)
    with np.load(stream, allow_pickle=False) as fields:
        if "version" in fields and (version := fields["version"].item()) != VERSION:
            raise InputError(
                f"unsupported dictionary version {describe_value(version)}, expected {VERSION}"
            )
        if missing := [name for name in _FIELDS if name not in fields]:
            raise InputError(
                f"not a ksvd-denoise dictionary: missing fields {', '.join(missing)}"
                " (save a plain matrix as .npy)"
            )
        patch_shape = fields["patch_shape"]
        if patch_shape.dtype.kind not in "iu":
            raise InputError(f"patch_shape must contain integers, got dtype {patch_shape.dtype}")
        if patch_shape.shape != (2,):
            raise InputError(f"patch_shape must contain two sizes, got shape {patch_shape.shape}")
        return Dictionary(
            fields["atoms"],
            tuple(patch_shape.tolist()),
            fields["colour_space"].item(),
            dict(json.loads(fields["training"].item())),
        )


def _read_npy(stream: BinaryIO) -> Dictionary:
    """Read a matrix or a stack of patches from a `.npy` file."""
    return import_array(np.load(stream, allow_pickle=False), column_major=False)


def _read_mat(stream: BinaryIO) -> Dictionary:
    """Read the format of `_write_mat`, or else the only dense numeric matrix or patch stack."""
    if matlab.matfile_version(stream)[0] > 1:
        raise InputError("MATLAB 7.3 files are not supported; save it with the -v7 flag")
    variables = matlab.whosmat(stream, chars_as_strings=False)
    shapes = {
        name: shape
        for name, shape, matlab_class in variables
        if matlab_class.startswith(("double", "single", "int", "uint"))
    }
    text_shapes = {name: shape for name, shape, matlab_class in variables if matlab_class == "char"}
    if (
        "D" in shapes
        and shapes.get("patch_shape") in [(1, 2), (1, 3)]
        and "training" in text_shapes
    ):
        _check_size(8 * math.prod(shapes["D"]) + math.prod(text_shapes["training"]))
        return _read_exported_mat(stream)
    shapes = {name: shape for name, shape in shapes.items() if min(shape) > 1}
    if not shapes:
        raise InputError("no dense numeric matrix found; save the atoms as a top-level variable")
    if len(shapes) > 1:
        raise InputError(f"ambiguous: found several matrices ({', '.join(shapes)}); save only one")
    [(name, shape)] = shapes.items()
    _check_size(8 * math.prod(shape))
    return import_array(matlab.loadmat(stream, variable_names=[name])[name], column_major=True)


def _read_exported_mat(stream: BinaryIO) -> Dictionary:
    """Read the variables of `_write_mat`."""
    variables = matlab.loadmat(stream, variable_names=["D", "patch_shape", "training"])
    columns, patch_shape = variables["D"], tuple(map(int, variables["patch_shape"][0]))
    if columns.ndim != 2 or len(columns) != math.prod(patch_shape):
        raise InputError(
            f"D must have {math.prod(patch_shape)} rows for patch_shape={patch_shape},"
            f" got shape {columns.shape}"
        )
    patches = columns.T.reshape((-1, *patch_shape), order="F")
    return import_patches(patches, dict(json.loads(variables["training"].item())))
