"""The extensions of dictionary files. Imports no NumPy, so that usage errors are immediate."""

from pathlib import Path

from ksvd_denoise.errors import OptionError

DICTIONARY_SUFFIXES = ".npz", ".mat", ".npy"


def check_dictionary_path(name: str, path: Path) -> None:
    """Raise `OptionError` unless the option `name` has the extension of a dictionary format."""
    if path.suffix.lower() not in DICTIONARY_SUFFIXES:
        raise OptionError(
            f"{name} must have one of the extensions {', '.join(DICTIONARY_SUFFIXES)}, got '{path}'"
        )
