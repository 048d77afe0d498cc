"""The `mindsd` command. Commands import torch only when they run, so `--help` is quick."""

import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mindsd_kit import __version__
from mindsd_kit.cli import bench, calibrate, compare, generate, plan, serve, tune, verify
from mindsd_kit.cli.console import notes_shown, say
from mindsd_kit.errors import ArgumentError, MindsdError


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Refuses a flag of one value that is given twice. click would keep the last in silence."""
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            context = command.context_class(command, parent=ctx, info_name=name, resilient_parsing=True)
            _, _, given = command.make_parser(context).parse_args(list(rest))
            for flag, count in Counter(given).items():
                if count > 1 and not flag.multiple:
                    raise ArgumentError(f"{'/'.join(flag.opts + flag.secondary_opts)} is given {count} times; keep one")
        return name, command, rest


app = typer.Typer(
    cls=_Commands,
    help="Training-free sparse attention for diffusers pipelines.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(generate.generate)
app.command()(plan.plan)
app.command()(serve.serve)
app.command()(compare.compare)
app.command()(tune.tune)
app.command()(calibrate.calibrate)
app.command()(bench.bench)
app.command()(verify.verify)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mindsd {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main(args: list[str] | None = None) -> None:
    try:
        with notes_shown():
            app(args, prog_name="mindsd")
    except MindsdError as error:
        say(f"Error: {error}")
        sys.exit(2)
