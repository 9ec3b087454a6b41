"""Makes a failing case smaller: first by editing the choices that made it, then by cutting statements from its text."""

import ast
import dataclasses
import re
import time

from tests.fuzz.choices import Choices
from tests.fuzz.harness import Alias


def _simplify_choices(choices, make, fails):
    """Whatever the generator makes of edited choices is as valid and as exact as the original."""
    best = make(choices)

    def attempt(recording):
        nonlocal best, choices
        replay = Choices(recording=recording)
        case = make(replay)
        is_simpler = (len(replay.made), replay.made) < (len(choices.made), choices.made)
        if not is_simpler or (case != best and not fails(case)):
            return False
        best, choices = case, replay
        return True

    def cut_spans():
        position = 0
        while position < len(choices.spans):
            start, end = sorted(choices.spans, reverse=True)[position]
            position += not attempt(choices.made[:start] + choices.made[end:])

    def edit_windows(width, step, replacement):
        position = 0
        while position < len(choices.made):
            window = choices.made[position : position + width]
            if (edited := replacement(window)) != window:
                attempt(choices.made[:position] + edited + choices.made[position + width :])
            position += step

    before = None
    while choices is not before:
        before = choices
        cut_spans()
        for width in (8, 1):
            edit_windows(width, width, lambda window: [0] * len(window))
        cut_spans()
        for width in (8, 4, 2, 1):  # Dropping a few can lift a statement out of its loop.
            edit_windows(width, 1, lambda window: [])
    return best


def _removable(kernel):
    """Statements whose loss cannot add a race or leave a buffer: effects, and assignments that nothing reads."""
    read = {node.id for node in ast.walk(kernel) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}

    def is_needed(statement):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        # Atomics on flags order the programs.
        return any(
            name.id.startswith("flag") or (isinstance(name.ctx, ast.Store) and name.id in read) for name in names
        )

    kinds = (ast.Expr, ast.Assign, ast.AugAssign, ast.If, ast.For, ast.While)
    found = [node for node in ast.walk(kernel) if isinstance(node, kinds) and not is_needed(node)]
    return sorted(found, key=lambda node: -node.lineno)


def _without(source, statement):
    lines = source.splitlines(keepends=True)
    before, after = lines[: statement.lineno - 1], lines[statement.end_lineno :]
    indent = " " * statement.col_offset
    is_alone = before[-1].endswith(":\n") and not (after and after[0].startswith(indent))
    return "".join([*before, f"{indent}pass\n" if is_alone else "", *after])


def _cut_statements(case, fails):
    kept = set()
    while True:
        statements = _removable(ast.parse(case.source).body[-1])
        statement = next((node for node in statements if ast.unparse(node) not in kept), None)
        if not statement:
            return case
        smaller = dataclasses.replace(case, source=_without(case.source, statement))
        if fails(smaller):
            case = smaller
        else:
            kept.add(ast.unparse(statement))


def _drop_parameters(case):
    kernel = ast.parse(case.source).body[-1]
    used = {node.id for node in ast.walk(kernel) if isinstance(node, ast.Name)}
    used |= {given.of for name, given in case.launch.arguments.items() if name in used and isinstance(given, Alias)}
    parameters = ", ".join(ast.unparse(parameter) for parameter in kernel.args.args if parameter.arg in used)
    source = re.sub(r"def kernel\([^)]*\)", f"def kernel({parameters})", case.source)
    arguments = {name: given for name, given in case.launch.arguments.items() if name in used}
    return dataclasses.replace(case, source=source, launch=dataclasses.replace(case.launch, arguments=arguments))


def shrink(seed, make, fails, seconds):
    """`make` turns choices into a case, and `fails` says whether a case still shows the fault."""
    start = time.monotonic()

    def within(share):
        return lambda case: time.monotonic() - start < share * seconds and fails(case)

    case = _cut_statements(_simplify_choices(Choices(seed), make, within(0.7)), within(1))
    tidy = _drop_parameters(case)
    return tidy if tidy == case or fails(tidy) else case
