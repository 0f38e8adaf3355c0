"""Checks of scalar arguments. Each raises an `OptionError` with the argument's name and value."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real

from ksvd_denoise.errors import InputError, OptionError


def describe_value(value: object) -> str:
    """Return the `repr` of `value`, or its type if that would not fit in a one-line message."""
    text = repr(value)
    return (
        text if len(text) <= 60 and "\n" not in text else f"a value of type {type(value).__name__}"
    )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Require `value` to be one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise OptionError(
            f"{name} must be one of {', '.join(choices)}, got {describe_value(value)}"
        )


def check_integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> None:
    """Require `value` to be an integer from `minimum` to `maximum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise OptionError(
            f"{name} must be an integer of at least {minimum}, got {describe_value(value)}"
        )
    if int(value) > maximum:
        raise OptionError(f"{name} must be at most {maximum}, got {value}")


def check_non_negative(name: str, value: object, maximum: float = math.inf) -> None:
    """Require `value` to be a finite number from 0 to `maximum`."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise OptionError(
            f"{name} must be a finite number of at least 0, got {describe_value(value)}"
        )
    if float(value) > maximum:
        raise OptionError(f"{name} must be at most {maximum}, got {value}")


def check_optional_number(name: str, value: object) -> None:
    """Require `value` to be a real number or None."""
    if not isinstance(value, Real | None):
        raise OptionError(f"{name} must be a number, got {describe_value(value)}")


@contextmanager
def wrap_option_errors(option: str) -> Iterator[None]:
    """Raise an `InputError` of the block as an `OptionError` whose message starts with `option`."""
    try:
        yield
    except InputError as error:
        raise OptionError(f"{option}: {error}") from error
