"""The `cilbench` command: Typer commands that wrap the Python API."""

import sys
from io import TextIOWrapper

import typer

from cilbench.cli import listing, models, reports, runs, sweeps
from cilbench.errors import format_error
from cilbench.progress import log_message
from cilbench.runtime.memory import configure_cli_memory, skip_final_collection

app = typer.Typer(
    help="Class-incremental learning on pre-trained Vision Transformers: prepare, run, report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(runs.prepare)
app.command()(runs.run)
app.command()(sweeps.sweep)
app.command()(reports.report)
app.command()(reports.plot)
app.command()(models.export)
app.command()(models.predict)
app.command()(models.learn)
app.command("list")(listing.list_topics)
app.command()(runs.clean)


def main() -> None:
    """Run the CLI. An expected error is printed without a traceback, and the exit code is 1."""
    configure_cli_memory()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # legacy code pages cannot encode Ā
    try:
        app(prog_name="cilbench")
    except Exception as error:
        if (message := format_error(error)) is None:
            raise
        log_message(f"Error: {message}", "red")
        sys.exit(1)
    finally:
        skip_final_collection()
