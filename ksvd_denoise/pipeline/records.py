"""The fields of a `--json` line that say how a result was made, so that it can be repeated."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any
lazy from importlib.metadata import version

import numpy as np

from ksvd_denoise.options import DenoiseOptions
from ksvd_denoise.pipeline.task import FileOptions, Record
from ksvd_denoise.restoration.dictionary_selection import DictionaryChoice

_TOP_LEVEL_OPTIONS = "preset", "dictionary", "mode", "along"


def add_version(record: Record) -> Record:
    """Return `record` with the version of this package."""
    return {**record, "version": version("ksvd-denoise")}


def describe_options(values: Mapping[str, Any], file_options: FileOptions) -> Record:
    """Return the field "options", which has the `values` that are set, and the main ones alone."""
    nodata = file_options.nodata
    values = {
        **values,
        "format": file_options.format,
        "quality": file_options.quality,
        # Values that are not finite are always missing, and JSON cannot represent them.
        "nodata": float(nodata) if nodata is not None and math.isfinite(nodata) else None,
    }
    values = {name: _convert_to_json(value) for name, value in values.items()}
    return {
        **{name: values[name] for name in _TOP_LEVEL_OPTIONS if name in values},
        "options": {name: value for name, value in values.items() if value not in (None, [])},
    }


def get_option_values(options: DenoiseOptions) -> dict[str, Any]:
    """Return each of `options` by name."""
    values = {field.name: getattr(options, field.name) for field in fields(options)}
    if options.dtype is not None and str(options.dtype) != "same":
        values["dtype"] = np.dtype(options.dtype).name
    return values


def resolve_dictionary_options(
    options: DenoiseOptions, choices: Sequence[DictionaryChoice]
) -> dict[str, Any]:
    """Return the options that make the same `choices` without a test, if they agree."""
    if len({(choice.mode, bool(choice.rejection)) for choice in choices}) > 1:
        return {}
    choice = choices[0]
    given = None if choice.rejection else options.dictionary
    if choice.mode == "learn":
        return {"dictionary": given, "mode": "learn"}
    values: dict[str, Any] = {"dictionary": "natural" if given is None else given}
    if choice.mode == "fixed":  # An image may have too little detail to learn from.
        unused = "iterations", "seed", *(() if options.is_dct else ("patch_size", "atoms"))
        values |= dict.fromkeys(unused)
    return values | {"mode": choice.mode}


def describe_choices(options: DenoiseOptions, choices: Sequence[DictionaryChoice]) -> Record:
    """Return the fields that say which dictionaries were used, and why a given one was not."""
    given = _convert_to_json("natural" if options.dictionary is None else options.dictionary)
    name = given if isinstance(given, str) else "the given dictionary"
    descriptions = dict.fromkeys(_describe_choice(name, choice) for choice in choices)
    reasons = dict.fromkeys(choice.rejection for choice in choices if choice.rejection)
    record = {"dictionary_used": " and ".join(descriptions)}
    if reasons:
        record["dictionary_note"] = f"{name} was not used, because {'; '.join(reasons)}"
    return record


def _describe_choice(name: str, choice: DictionaryChoice) -> str:
    """Return `choice` as short text, given the `name` of the requested dictionary."""
    if choice.mode == "learn":
        n_atoms, (height, width) = len(choice.dictionary.atoms), choice.dictionary.patch_shape
        return f"learned from the image ({n_atoms} atoms of {width}×{height})"
    if choice.rejection:
        return "natural"
    return f"{name}, tuned" if choice.mode == "tune" else name


def _convert_to_json(value: Any) -> Any:
    """Return a path as a string and a tuple as a list. Other values are returned unchanged."""
    if isinstance(value, tuple):
        return list(map(_convert_to_json, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
