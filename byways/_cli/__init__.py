"""The `byways` command. Each subcommand loads JAX or Ray only once its options are checked."""

import sys

import typer

from byways._cli import diff, hunting, networking, results, running, serving, sizing
from byways._launcher.working_folder import reenter_working_folder
from byways.cluster.errors import BywaysError, ConfigError

app = typer.Typer(
    help="Run unmodified JAX on an emulated TPU fleet.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_interspersed_args": False})(running.run)
app.command()(running.demo)
app.command()(sizing.estimate)
app.command()(sizing.plan)
app.command()(networking.net)
app.command(context_settings={"allow_interspersed_args": False})(results.compare)
app.command(context_settings={"allow_interspersed_args": False})(hunting.hunt)
app.command()(results.report)
app.command()(diff.diff)
app.command()(serving.serve)
app.command()(serving.status)


def main() -> None:
    try:
        reenter_working_folder()
        app(prog_name="byways")
    except BywaysError as error:
        print(f"byways: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
