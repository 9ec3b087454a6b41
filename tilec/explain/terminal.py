"""A report for the terminal."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from tilec.explain.report import Report
from tilec.explain.tables import Table, place_name, tables_of
from tilec.text import printable

_UNWRAPPED = 1000


def print_report(report: Report) -> None:
    print_tables(f"{report.compiled.name} for {report.compiled.options.target}", report.signature, tables_of(report))


def print_tables(heading: str, signature: str, tables: list[Table]) -> None:
    """In a pipe, each row stays on one line, for `grep`."""
    console = Console()
    if not console.is_terminal:
        console.width = _UNWRAPPED
    console.print(_text(heading, "bold"), _text(signature), sep="\n", soft_wrap=True)
    for table in tables:
        console.print(Text(), _text(table.title, "bold"), sep="\n")
        with console.capture() as captured:
            console.print(Padding(_grid(table), (0, 0, 0, 2), expand=False))
        console.file.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _text(text: str, style: str = "") -> Text:
    """As `Text`, so that rich reads no markup in it."""
    return Text(printable(text), style)


def _grid(table: Table) -> Grid:
    has_places = any(row.places for row in table.rows)
    grid = Grid.grid(padding=(0, 2))
    for _ in range(has_places):
        grid.add_column(no_wrap=True)
    for index in range(len(table.rows[0].cells)):
        grid.add_column(justify="right" if index < table.numeric_columns else "left", overflow="fold")
    if table.columns:
        grid.add_row(*(_text(name, "dim") for name in ("source",) * has_places + table.columns))
    for row in table.rows:
        place = [_text(place_name(row.places), "cyan")] * has_places
        grid.add_row(*place, *map(_text, row.cells))
    return grid
