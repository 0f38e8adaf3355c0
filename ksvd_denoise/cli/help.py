"""A command whose `--help` lists the options under headings, the common ones first."""

import click

_SECTIONS = {
    "Common options": "output strength preset overwrite",
    "Appearance": "colour_strength keep_grain crop comparison residual reference",
    "Noise": "sigma noise_from noise_region channels hot_pixels nodata",
    "Stacks": "series along neighbours",
    "Dictionary": "dictionary mode save_dictionary",
    "K-SVD parameters": "patch_size atoms iterations seed sparsity error_gain stride",
    "Files": "suffix format quality dtype recursive skip_existing preserve_times max_pixels",
}
_REMAINING_SECTION = "Execution"


class GroupedHelpCommand(click.Command):
    """A command that groups its options by `_SECTIONS`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write one section for each heading."""
        rows = {
            parameter.name: row
            for parameter in self.get_params(ctx)
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx))
        }
        sections = {
            heading: [rows.pop(name) for name in names.split()]
            for heading, names in _SECTIONS.items()
        }
        sections[_REMAINING_SECTION] = list(rows.values())
        for heading, section in sections.items():
            with formatter.section(heading):
                formatter.write_dl(section)
