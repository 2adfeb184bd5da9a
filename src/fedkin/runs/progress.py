"""Progress on standard error: a bar on a terminal, and else a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fedkin.core.state import Values

SECONDS_BETWEEN_LINES = 10
FEW_IMAGES = 64  # too few for a bar over their embedding


@contextmanager
def reporting(
    title: str, done: int, rounds: int, visible: bool
) -> Iterator[Callable[[Values], None]]:
    """Yields a function to call with each round's metrics."""
    with _showing(title, done, rounds, visible) as show:

        def report(line: Values) -> None:
            loss = f"  loss {line['loss']:.4f}" if "loss" in line else ""
            show(line["round"], f"round {line['round']}/{rounds}{loss}")

        yield report


@contextmanager
def counting(title: str | None, total: int, things: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of things just done. No title shows nothing."""
    done = 0
    with _showing(title or "", 0, total, title is not None) as show:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            show(done, f"{done:,}/{total:,} {things}")

        yield advance


@contextmanager
def _showing(
    title: str, start: int, total: int, visible: bool
) -> Iterator[Callable[[int, str], None]]:
    """Yields a function to call with the steps done so far, and a few words on them."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=not visible)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
    )
    started, last_line = time.monotonic(), None
    is_live = visible and console.is_terminal and start < total
    bar = Progress(*columns, console=console)
    with bar if is_live else nullcontext():
        task = bar.add_task(f"{title:20}", total=total, completed=start, status="")

        def show(done: int, words: str) -> None:
            nonlocal last_line
            now = time.monotonic()
            left = timedelta(seconds=int((now - started) / (done - start) * (total - done)))
            status = f"{words}  {left} left"
            bar.update(task, completed=done, status=status)
            is_due = last_line is None or done == total or now - last_line > SECONDS_BETWEEN_LINES
            if is_due and not is_live:
                console.print(f"{title:20} {status}")
                last_line = now

        yield show
