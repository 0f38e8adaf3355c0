"""The command group, and the conversion of its errors to messages and exit statuses.

The commands import NumPy lazily, so that help and usage errors are immediate.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
lazy from difflib import get_close_matches

import click

from ksvd_denoise.cli.convert import convert
from ksvd_denoise.cli.demosaic import demosaic
from ksvd_denoise.cli.denoise import denoise
from ksvd_denoise.cli.inpaint import inpaint
from ksvd_denoise.cli.noise import noise
from ksvd_denoise.cli.settings import add_settings, describe_error_source
from ksvd_denoise.cli.show import show
from ksvd_denoise.cli.terminal import print_error
from ksvd_denoise.cli.train import train
from ksvd_denoise.errors import InputError, OptionError

PROGRAM = "ksvd-denoise"


class _DefaultGroup(click.Group):
    """A group that runs `denoise` unless the first argument names a command."""

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        """Parse `args` for the named command, or else for `denoise`."""
        if args and args[0] in self.commands:
            return super().make_context(info_name, args, parent, **extra)
        if args and not extra.get("resilient_parsing"):
            self._check_for_typo(args[0])
        return denoise.make_context(info_name, args, parent, **extra)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command that `make_context` chose."""
        return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)

    def _check_for_typo(self, word: str) -> None:
        """Raise a usage error if `word` is not a file, but resembles a command or file name."""
        if word.isalpha() and not os.path.lexists(word):
            names = [*self.commands, *(path.name for path in Path().glob(f"{word}.*"))]
            if matches := get_close_matches(word, names, n=1):
                raise click.UsageError(f"no command or file '{word}'; did you mean '{matches[0]}'?")


COMMAND_GROUP = _DefaultGroup(commands=[denoise, noise, train, show, convert, inpaint, demosaic])
add_settings(COMMAND_GROUP.commands.values(), default=denoise)


def run_command(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        status = COMMAND_GROUP.main(
            list(arguments), PROGRAM, standalone_mode=False, help_option_names=["-h", "--help"]
        )
    except SystemExit as error:  # click exits after shell completion, and on a broken pipe.
        return int(error.code or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        message = describe_error_source(error) + error.format_message()
        _print_usage_error(message, error.ctx.command_path if error.ctx else PROGRAM)
        return 2
    except OptionError as error:
        is_named = arguments[0] in COMMAND_GROUP.commands
        _print_usage_error(str(error), f"{PROGRAM} {arguments[0]}" if is_named else PROGRAM)
        return 2
    except InputError as error:
        print_error(str(error))
        return 1
    except OSError as error:
        print_error(f"{error.filename or 'stdout'}: {error.strerror}")
        return 1
    return int(status or 0)


def _print_usage_error(message: str, command_path: str) -> None:
    """Print `message` on one line, and where to find help."""
    print_error(" ".join(message.split()))
    click.echo(f"Try '{command_path} --help'.", err=True)
