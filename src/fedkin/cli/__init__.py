"""The command line. It imports torch only inside the commands that train."""

import atexit
import gc
import io
import logging
import re
import sys
from typing import Annotated

import typer

import fedkin
from fedkin.cli import flare, inference, planning, server, site, training
from fedkin.core.version import VERSION
from fedkin.errors import InputError, RunError

app = typer.Typer(
    help=fedkin.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedkin {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Holds the options that come before a command."""


for command in (
    training.demo,
    planning.init,
    planning.check,
    training.run,
    inference.predict,
    inference.review,
    inference.suggest,
    inference.doubts,
    inference.score,
    inference.embed,
    inference.export,
    inference.join,
    inference.refit,
    inference.report,
    inference.audit,
    training.compare,
):
    app.command()(command)
app.command("recipes")(training.show_recipes)
app.add_typer(server.app, name="server")
app.add_typer(site.app, name="site")
app.add_typer(flare.app, name="flare")


class _Notes(logging.Handler):
    """This handler prints fedkin's notes and warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because the progress bar redirects standard error while it runs.
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    atexit.register(gc.freeze)  # searching the libraries' objects for garbage only delays the exit
    for stream in (sys.stdout, sys.stderr):  # a name may hold what the terminal's encoding lacks
        if isinstance(stream, io.TextIOWrapper):
            # Windows would write a redirected table in its code page, which lacks most letters.
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    log = logging.getLogger("fedkin")
    log.handlers = [_Notes()]
    log.setLevel(logging.INFO)
    try:
        app(prog_name="fedkin")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (MemoryError, RuntimeError) as error:
        # torch raises a plain RuntimeError for want of memory.
        if not (isinstance(error, MemoryError) or re.search("allocate|out of memory", str(error))):
            raise
        advice = "Lower data.size, batch_size or local_steps, or take a smaller model"
        print(f"Error: There is not enough memory ({error}). {advice}.", file=sys.stderr)
        sys.exit(1)
    except SystemExit as stop:
        if stop.code == 130:
            print(
                "\nInterrupted. A run with a folder resumes with the same command.", file=sys.stderr
            )
        raise
