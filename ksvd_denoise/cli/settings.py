"""Option values from environment variables and from the `--config` file."""

import json
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, get_args
lazy import tomllib
lazy from difflib import get_close_matches

import click
from click.core import ParameterSource

from ksvd_denoise.cli.options import PATH
from ksvd_denoise.errors import InputError, OptionError, wrap_file_errors
from ksvd_denoise.options import DictionaryName
from ksvd_denoise.validation import describe_value

MAX_CONFIG_BYTES = 2**20
_PREFIX = "KSVD_DENOISE"
# These mean the same in every command and cannot lose data, so one variable serves all commands.
_SHARED_OPTIONS = {"jobs", "max_pixels", "quiet"}
_ACTION_OPTIONS = {"config", "version"}
_PATH_OPTIONS = {"output", "dictionary"}  # Besides those of the type `click.Path`
# In each group, an option from a source of higher precedence cancels the others.
_EXCLUSIVE_OPTIONS = [("overwrite", "skip_existing"), ("sigma", "noise_from", "noise_region")]


def add_settings(commands: Iterable[click.Command], default: click.Command) -> None:
    """Give each command `--config`, and each option a variable.

    The variables of the `default` command are named as KSVD_DENOISE_FORCE, and those of the others
    as KSVD_DENOISE_TRAIN_FORCE.
    """
    names = {str(command.name): command for command in commands}
    for name, command in names.items():
        prefix = _PREFIX if command is default else f"{_PREFIX}_{name.upper()}"
        command.params.append(
            click.Option(
                ["--config"],
                type=PATH,
                metavar="FILE.toml",
                is_eager=True,
                expose_value=False,
                callback=partial(_load_config, command_names=set(names)),
                help=f"Option values, as name = value. Variables named {prefix}_NAME override the"
                " file, and the command line overrides both.",
            )
        )
        for option in command.params:
            if isinstance(option, click.Option) and option.name != "version":
                keys = [key.upper() for key in _get_keys(option)]
                prefixes = [prefix, _PREFIX] if option.name in _SHARED_OPTIONS else [prefix]
                option.envvar = [f"{start}_{key}" for start in prefixes for key in keys]


def has_precedence(name: str, other_name: str) -> bool:
    """Return whether the option `name` has a source of higher precedence than `other_name`."""
    source, other_source = map(click.get_current_context().get_parameter_source, (name, other_name))
    # Click orders the sources by falling precedence.
    return source is not None and other_source is not None and source < other_source


def resolve_exclusive_options(values: dict[str, Any]) -> None:
    """Unset those `values` that contradict an option from a source of higher precedence."""
    for group in _EXCLUSIVE_OPTIONS:
        names = [
            name
            for name in group
            if values.get(name) is not False and values.get(name) not in (None, ())
        ]
        for name in names:
            if any(has_precedence(other_name, name) for other_name in names):
                values[name] = False if values[name] is True else None


def describe_error_source(error: click.UsageError) -> str:
    """Return the variable or file that has the invalid value, as the start of a message."""
    if not (isinstance(error, click.BadParameter) and error.ctx and error.param):
        return ""
    match error.ctx.get_parameter_source(error.param.name):
        case ParameterSource.ENVIRONMENT:
            return f"{next(filter(os.environ.get, error.param.envvar or ()))}: "
        case ParameterSource.DEFAULT_MAP:
            return f"{error.ctx.meta[__name__]}: "
    return ""


def _get_keys(option: click.Option) -> list[str]:
    """Return the long names of `option`, with underscores."""
    return [_normalize_key(flag) for flag in option.opts if flag.startswith("--")]


def _normalize_key(key: str) -> str:
    """Return `key` without leading hyphens, and with underscores for the others."""
    return key.lstrip("-").replace("-", "_")


def _load_config(
    context: click.Context, _parameter: object, path: Path | None, *, command_names: set[str]
) -> None:
    """Set the default map of `context` from the file at `path`.

    A table with the name of a command applies to that command alone.
    """
    if path is None or context.resilient_parsing:
        return
    document = _read_toml(path)
    tables = {
        name: document.pop(name) for name in command_names if isinstance(document.get(name), dict)
    }
    try:
        context.default_map = {
            **_convert_table(document, context.command, path.parent),
            **_convert_table(
                tables.get(str(context.command.name), {}), context.command, path.parent
            ),
        }
    except OptionError as error:
        raise click.UsageError(f"{path}: {error}", context) from error
    context.meta[__name__] = path


def _read_toml(path: Path) -> dict[str, Any]:
    """Return the content of a TOML file in any Unicode encoding, or raise `FileError`."""
    with wrap_file_errors(path):
        with path.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"too large for --config: the limit is {MAX_CONFIG_BYTES} bytes")
        try:
            return tomllib.loads(content.decode(json.detect_encoding(content)))
        except (ValueError, RecursionError) as error:
            raise InputError(f"invalid TOML: {error}") from error


def _convert_table(
    table: dict[str, Any], command: click.Command, directory: Path
) -> dict[str, Any]:
    """Return the values of `table` by parameter name. Paths are relative to `directory`."""
    options = {
        key: option
        for option in command.params
        if isinstance(option, click.Option) and option.name not in _ACTION_OPTIONS
        for key in _get_keys(option)
    }
    values: dict[str, Any] = {}
    for key, value in table.items():
        if not (option := options.get(_normalize_key(key))):
            matches = get_close_matches(_normalize_key(key), options, n=1)
            hint = f"; did you mean '{matches[0]}'?" if matches else ""
            raise OptionError(f"unknown key {describe_value(key)} for {command.name}{hint}")
        if option.name in values:
            raise OptionError(f"key {describe_value(key)} sets {option.opts[-1]} a second time")
        if option.multiple:
            is_repeated = isinstance(value, list) and not any(
                isinstance(item, int) for item in value
            )
            items = value if is_repeated else [value]
            values[option.name] = [_convert_value(key, item, option, directory) for item in items]
        else:
            values[option.name] = _convert_value(key, value, option, directory)
    return values


def _convert_value(key: str, value: Any, option: click.Option, directory: Path) -> str:
    """Return `value` as it would be typed, so that click checks it as it does the command line."""
    is_rectangle = option.metavar == "X,Y,W,H" and isinstance(value, list)
    if is_rectangle:
        return ",".join(map(str, value))
    if option.is_flag:
        return str(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise OptionError(f"{key} must be a string or a number, got {describe_value(value)}")
    text = str(value)
    if "\0" in text:
        raise OptionError(f"{key} contains a null character")
    is_path = isinstance(option.type, click.Path) or option.name in _PATH_OPTIONS
    is_name = text in ("", "-") or (
        option.name == "dictionary" and text in get_args(DictionaryName)
    )
    if not is_path or is_name:
        return text
    # `Path` would drop the separator that marks a directory, and the ./ before a built-in name.
    return os.path.join(directory if directory.parts else "", os.path.expanduser(text))  # noqa: PTH111, PTH118
