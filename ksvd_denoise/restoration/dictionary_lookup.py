"""From the `dictionary` option, which is a name, a path or a `Dictionary`, to atoms."""

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ksvd_denoise.dictionaries.builtin import (
    get_builtin_dictionary,
    is_builtin,
    is_builtin_name,
)
from ksvd_denoise.dictionaries.model import COLOUR_SPACES, Dictionary
from ksvd_denoise.errors import OptionError, wrap_file_errors
from ksvd_denoise.io.dictionaries import load_dictionary
from ksvd_denoise.options import DictionaryLike
from ksvd_denoise.validation import describe_value


def load_named_dictionary(name: str | os.PathLike[str], n_channels: int) -> Dictionary:
    """Return the dictionary in the file `name`, or the built-in one for `n_channels` channels."""
    if is_builtin_name(name):
        return get_builtin_dictionary(name, COLOUR_SPACES[n_channels])
    return _load_dictionary_file(name)


def _load_dictionary_file(path: str | os.PathLike[str]) -> Dictionary:
    """Return `load_dictionary(path)`, with errors that name the file."""
    with wrap_file_errors(Path(path), role="dictionary"):
        return load_dictionary(path)


def load_if_path(dictionary: DictionaryLike | None) -> DictionaryLike | None:
    """Return the `Dictionary` in the file if `dictionary` is a path, and else the argument."""
    if isinstance(dictionary, str | os.PathLike) and not is_builtin_name(dictionary):
        return _load_dictionary_file(dictionary)
    return dictionary


def resolve_dictionary(dictionary: DictionaryLike | None, n_channels: int) -> Dictionary:
    """Return the atoms for 1 or 3 channels, by default the bundled ones.

    One channel uses the luma of colour atoms.
    """
    dictionary = "natural" if dictionary is None else dictionary
    if isinstance(dictionary, str | os.PathLike):
        dictionary = load_named_dictionary(dictionary, n_channels)
    if not isinstance(dictionary, Dictionary):
        raise OptionError(
            f"dictionary must be a Dictionary, a path or a name, got {describe_value(dictionary)}"
        )
    if dictionary.n_channels <= n_channels:
        return dictionary
    if (
        is_builtin(dictionary)
        and dictionary.atoms.shape == get_builtin_dictionary("natural", "opponent").atoms.shape
    ):
        return get_builtin_dictionary(dictionary.training["name"], "grey")
    return _extract_luma_atoms(dictionary)


@lru_cache(2)
def _extract_luma_atoms(dictionary: Dictionary) -> Dictionary:
    """Return the grey dictionary made of the first channel of each colour atom."""
    atoms = dictionary.patches[:, 0].reshape(len(dictionary.atoms), -1)
    return replace(dictionary, atoms=atoms, colour_space="grey")
