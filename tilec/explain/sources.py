"""The functions that a kernel's code came from. The rest of their files stays off the page."""

import ast
import linecache
import warnings
from collections.abc import Iterable

from tilec.explain.listings import Place


def source_lines(places: Iterable[Place]) -> dict[str, dict[int, str]]:
    """By file and line number, with the files in the order given."""
    wanted: dict[str, set[int]] = {}
    for file, line in places:
        wanted.setdefault(file, set()).add(line)
    found = {file: _functions_around(linecache.getlines(file), lines) for file, lines in wanted.items()}
    return {file: lines for file, lines in found.items() if lines}


def _functions_around(text: list[str], lines: set[int]) -> dict[int, str]:
    spans = _function_spans("".join(text))
    shown: set[int] = set()
    for line in lines:
        around = [span for span in spans if line in span] or [range(line, line + 1)]
        innermost: range = min(around, key=len)
        shown.update(innermost)
    return {line: text[line - 1].rstrip() for line in sorted(shown) if 0 < line <= len(text)}


def _function_spans(text: str) -> list[range]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file.
            tree = ast.parse(text)
    except SyntaxError:  # The file has been edited since it ran.
        return []
    return [
        range(
            node.decorator_list[0].lineno if node.decorator_list else node.lineno, (node.end_lineno or node.lineno) + 1
        )
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    ]
