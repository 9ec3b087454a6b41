"""A progress bar for long waits. It shows only on a terminal, and leaves nothing behind."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(description: str, steps: int) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each step, or with a number of steps, from any thread."""
    if steps < 2 or not (sys.stderr and sys.stderr.isatty()):
        yield lambda done=1: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # It draws only between steps: a thread of its own would disturb what is being timed.
    columns = description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task(description, total=steps)
        yield lambda done=1: bar.update(task, advance=done, refresh=True)
