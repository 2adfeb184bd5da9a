"""The command line. It imports torch only inside the commands that train."""

import logging
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

import fedkin
from fedkin import recipes
from fedkin.errors import InputError, RunError

app = typer.Typer(
    help=fedkin.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DEMO = """\
Ten sites hold three kinds of handwritten digit each, and only a few labels. The images are
scikit-learn's digits, each given a seeded random shift and rotation. The sites learn one encoder
without labels (FedSC); then each gets its own model (CGPFL).
"""


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedkin {version('fedkin')}")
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


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the run in this folder.")
    ] = None,
) -> None:
    """Run both stages on embedded data, offline."""
    print(DEMO, flush=True)
    _show(fedkin.run("demo", out), out)


@app.command()
def run(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A TOML file, or a recipe's name.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: runs/ and the config's name."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in split.sites=20."),
    ] = None,
) -> None:
    """Start a run, or resume the one in DIR."""
    overrides = dict(map(_setting, settings or []))
    out = out or Path("runs", Path(config).stem)
    _show(fedkin.run(config, out, overrides=overrides), out)


@app.command("recipes")
def show_recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the shipped recipes, or print one as TOML."""
    if name is not None:
        print(recipes.text(name), end="")
        return
    width = max(map(len, recipes.names()))
    for recipe in recipes.names():
        print(f"{recipe:{width}}  {recipes.summary(recipe)}")


def _setting(text: str) -> tuple[str, Any]:
    """The value is read as TOML, or else as a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set needs KEY=VALUE, such as split.sites=20, and got '{text}'.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return key, value.strip()


def _show(result: "fedkin.Result", out: Path | None) -> None:
    print(f"\n{result}")
    if out is not None:
        print(f"\nResults: {out / 'results.json'}")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because the progress bar redirects standard error while it runs.
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    log = logging.getLogger("fedkin")
    log.handlers = [_Notes()]
    log.setLevel(logging.INFO)
    try:
        app(prog_name="fedkin")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as stop:
        if stop.code == 130:
            print(
                "\nInterrupted. A run with a folder resumes with the same command.", file=sys.stderr
            )
        raise
